"""The socket of `backstay exec --listen`: an HTTP/1.1 proxy that sends each request to the process that is serving.

The socket is not simply shared with the processes. A server that is told to stop closes its idle connections, and those
that it has accepted but not yet read, so some requests would be lost. Here a client's connection outlives any process.
"""

import asyncio
import socket
import threading
import time
from collections.abc import Coroutine
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from typing import Any

import h11

from backstay.core.errors import InvalidInput

_LOOPBACK = "127.0.0.1"
_BACKLOG = 2048
_READ_BYTES = 64 * 1024
_HOLD_SECONDS = 60.0
_IDLE_SECONDS = 620.0
"""Longer than load balancers keep an idle connection, so that it is they who close it."""


def private_socket() -> socket.socket:
    """Returns a listening socket for one process, on a free port of the loopback interface."""
    listener = socket.create_server((_LOOPBACK, 0), backlog=_BACKLOG)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def wait_for_answer(port: int) -> bool:
    """Waits for the server on a private socket to answer a request, with any status. False if it went away."""
    with closing(HTTPConnection(_LOOPBACK, port)) as connection:
        try:
            connection.request("GET", "/.backstay-ready")
            connection.getresponse().read()
        except (OSError, HTTPException):
            return False
    return True


class _Connection:
    """One HTTP connection, to a client or to a process."""

    def __init__(self, http: h11.Connection, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.http, self.reader, self.writer = http, reader, writer

    async def receive(self) -> Any:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(await self.reader.read(_READ_BYTES))
        return event

    async def send(self, event: h11.Event) -> None:
        self.writer.write(self.http.send(event) or b"")
        await self.writer.drain()

    async def fail(self, status: int, text: str) -> None:
        """Answers with an error, unless a response has begun."""
        body = f"backstay exec: {text}\n".encode()
        headers = [("content-type", "text/plain"), ("content-length", str(len(body))), ("connection", "close")]
        with suppress(OSError, h11.LocalProtocolError):
            await self.send(h11.Response(status_code=status, headers=headers))
            await self.send(h11.Data(body))


class Proxy:
    """Listens on a thread of its own. While no process is serving, requests wait."""

    def __init__(self, host: str, port: int) -> None:
        self._lock = threading.Lock()
        self._target: int | None = None
        self._requests: dict[_Connection, int | None] = {}
        """Each unanswered request, with the private socket that it was sent to."""
        self._clients: set[asyncio.Task[None]] = set()
        self._loop = asyncio.new_event_loop()
        try:
            starting = asyncio.start_server(self._accept, host, port, backlog=_BACKLOG, limit=_READ_BYTES)
            self._server = self._loop.run_until_complete(starting)
        except OSError as error:
            self._loop.close()
            raise InvalidInput(f"can't listen on {host}:{port}: {error.strerror}") from None
        self.port: int = self._server.sockets[0].getsockname()[1]
        self._thread = threading.Thread(target=self._loop.run_forever, name="backstay-proxy", daemon=True)
        self._thread.start()

    def route_to(self, port: int | None) -> None:
        """Sends every further request to this private socket, or holds them if it is None."""
        with self._lock:
            self._target = port

    def is_busy(self, port: int | None = None) -> bool:
        """Returns whether a private socket has an unanswered request or, with no port, whether the proxy has."""
        with self._lock:
            return port in self._requests.values() if port else bool(self._requests)

    def stop_accepting(self) -> None:
        """Closes the listening socket. Each open connection is closed after its next response."""
        self._loop.call_soon_threadsafe(self._server.close)

    def close(self) -> None:
        """Drops every connection, and ends the thread."""
        asyncio.run_coroutine_threadsafe(self._drop_connections(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _drop_connections(self) -> None:
        self._server.close()
        for task in self._clients:
            task.cancel()
        await asyncio.gather(*self._clients, return_exceptions=True)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        client = _Connection(h11.Connection(h11.SERVER, _READ_BYTES), reader, writer)
        task = self._loop.create_task(self._serve(client))
        self._clients.add(task)
        task.add_done_callback(self._clients.discard)

    async def _serve(self, client: _Connection) -> None:
        with closing(client.writer):
            try:
                while isinstance(request := await asyncio.wait_for(client.receive(), _IDLE_SECONDS), h11.Request):
                    await self._forward(client, request)
                    if set(client.http.states.values()) != {h11.DONE}:
                        return
                    client.http.start_next_cycle()
            except h11.RemoteProtocolError as error:
                await client.fail(error.error_status_hint, "the request is not valid HTTP/1.1")
            except OSError:
                pass  # The client has gone, or was idle for too long.

    async def _forward(self, client: _Connection, request: h11.Request) -> None:
        forwarded, give_up_at = _forwarded(request, client), time.monotonic() + _HOLD_SECONDS
        try:
            while (process := await _connect(self._assign(client))) is None:
                if time.monotonic() > give_up_at:
                    await client.fail(503, "no process is ready")
                    return
                await asyncio.sleep(0.02)
            with closing(process.writer):
                await process.send(forwarded)
                await _until_one_ends(_copy_body(client, process), self._copy_response(process, client))
                if client.http.our_state is h11.SWITCHED_PROTOCOL:
                    # A WebSocket may never end, so nothing waits for it. Its server closes it as it stops.
                    self._unassign(client)
                    await _until_one_ends(_copy_bytes(client, process), _copy_bytes(process, client))
        except (OSError, h11.ProtocolError):
            # It is never sent again, since the process may have acted on it.
            await client.fail(502, "the request was cut off")
        finally:
            self._unassign(client)

    def _assign(self, client: _Connection) -> int | None:
        with self._lock:
            self._requests[client] = self._target
            return self._target

    def _unassign(self, client: _Connection) -> None:
        with self._lock:
            self._requests.pop(client, None)

    async def _copy_response(self, process: _Connection, client: _Connection) -> None:
        while isinstance(head := await process.receive(), h11.InformationalResponse):
            await client.send(
                h11.InformationalResponse(status_code=head.status_code, headers=head.headers, reason=head.reason)
            )
            if head.status_code == 101:
                return
        headers = [pair for pair in head.headers.raw_items() if pair[0].lower() not in (b"connection", b"keep-alive")]
        if client.http.their_state is h11.SEND_BODY or not self._server.is_serving():
            headers.append((b"connection", b"close"))
        await client.send(h11.Response(status_code=head.status_code, headers=headers, reason=head.reason))
        while isinstance(event := await process.receive(), h11.Data):
            await client.send(event)
        await client.send(h11.EndOfMessage())


async def _connect(port: int | None) -> _Connection | None:
    """Each request gets a connection of its own, so the process never closes one that is about to be used."""
    if port is None:
        return None
    try:
        reader, writer = await asyncio.open_connection(_LOOPBACK, port)
    except OSError:
        return None  # The process has just died. Nothing was sent, so the request can wait for the next one.
    return _Connection(h11.Connection(h11.CLIENT, _READ_BYTES), reader, writer)


def _forwarded(request: h11.Request, client: _Connection) -> h11.Request:
    """Returns the request to send on, with the client's address added to `X-Forwarded-For`."""
    given = dict(request.headers)
    # Gunicorn takes the last two as settings when they come from the loopback interface.
    dropped = {b"x-forwarded-for", b"script_name", b"path_info"}
    if b"transfer-encoding" in given:
        dropped.add(b"content-length")
    headers = [pair for pair in request.headers.raw_items() if pair[0].lower() not in dropped]
    hops = [value for name, value in request.headers if name == b"x-forwarded-for"]
    headers.append((b"X-Forwarded-For", b", ".join([*hops, client.writer.get_extra_info("peername")[0].encode()])))
    if b"host" not in given:
        headers.append((b"Host", b"localhost"))
    return h11.Request(method=request.method, target=request.target, headers=headers)


async def _copy_body(client: _Connection, process: _Connection) -> None:
    """Sends the request's body on, and then returns only if the client hangs up."""
    while True:
        event = await client.receive()
        # The process may have answered and hung up without reading it all.
        with suppress(OSError, h11.LocalProtocolError):
            await process.send(event)
        if isinstance(event, h11.EndOfMessage):
            break
    if early := await client.reader.read(_READ_BYTES):
        client.http.receive_data(early)
        await asyncio.Event().wait()


async def _copy_bytes(source: _Connection, sink: _Connection) -> None:
    sink.writer.write(source.http.trailing_data[0])
    while data := await source.reader.read(_READ_BYTES):
        sink.writer.write(data)
        await sink.writer.drain()


async def _until_one_ends(*work: Coroutine[Any, Any, None]) -> None:
    tasks = [asyncio.create_task(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
