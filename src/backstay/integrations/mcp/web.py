"""Serves MCP clients over streamable HTTP."""

import asyncio
import hmac
import secrets
import signal
import socket
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import uvicorn
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from backstay.client.wire import is_loopback
from backstay.core.calls import short_digest
from backstay.core.errors import BackstayError, InvalidInput
from backstay.core.values import encode
from backstay.integrations.mcp import messages
from backstay.integrations.mcp.connection import Link, Tasks
from backstay.integrations.mcp.messages import (
    MAX_MESSAGE_BYTES,
    TOO_LARGE,
    Malformed,
    Message,
    from_client,
    routing_headers,
)
from backstay.integrations.mcp.replies import Request
from backstay.integrations.mcp.session import Session, submit
from backstay.integrations.mcp.upstream import Upstream
from backstay.runtime.worker import Worker

_MOST_QUEUED = 10_000
_MOST_HELD_BACK = 100
_KEEP_ALIVE_SECONDS = 15.0


class Channel:
    """The messages of one HTTP response."""

    def __init__(self) -> None:
        self.lines: asyncio.Queue[bytes | None] = asyncio.Queue()
        self.is_open = True

    def write(self, line: bytes) -> bool:
        if not self.is_open or self.lines.qsize() >= _MOST_QUEUED:
            return False
        self.lines.put_nowait(line)
        return True

    def end(self, _: object = None) -> None:
        self.lines.put_nowait(None)

    async def next(self) -> bytes | None:
        """Empty after a silence, so that no proxy takes the stream for dead."""
        try:
            async with asyncio.timeout(_KEEP_ALIVE_SECONDS):
                return await self.lines.get()
        except TimeoutError:
            return b""

    async def events(self, line: bytes | None) -> AsyncIterator[bytes]:
        while line is not None:
            yield b"data: " + line + b"\n\n" if line else b":\n\n"
            line = await self.next()


class Client:
    """A session, and the responses on which the server's own messages can reach its client."""

    def __init__(self, worker: Worker, link: Link, is_shared: bool) -> None:
        self.session = Session(worker, link, self._unasked, is_shared)
        self.is_shared = is_shared
        self.standing: Channel | None = None
        """The response to its GET, which stays open."""
        self.answering: list[Channel] = []
        self.used_at = time.monotonic()
        self._held_back: deque[bytes] = deque(maxlen=_MOST_HELD_BACK)

    def _unasked(self, message: Message) -> bool:
        if self.is_shared:
            # There is no telling which client it is for.
            return False
        if channel := self.standing or next(reversed(self.answering), None):
            return channel.write(message.line())
        self._held_back.append(message.line())
        return True

    def listen(self) -> Channel:
        if self.standing:
            self.standing.end()
        self.standing = channel = Channel()
        while self._held_back:
            channel.write(self._held_back.popleft())
        return channel

    def hung_up(self, channel: Channel, requests: list[Request]) -> None:
        """The response to these requests is over, whether or not it answered them."""
        self.answering.remove(channel)
        channel.is_open = False
        undelivered = any(channel.lines.get_nowait() for _ in range(channel.lines.qsize()))
        for request in requests:
            if not request.done.done():
                # Without sessions, hanging up is how a client cancels. With them, the call goes on.
                if self.is_shared:
                    request.cancel()
            elif undelivered and request.effect:
                self.session.note_undelivered(request.effect)


PATH = "/mcp"
MAX_SESSIONS = 100
IDLE_SECONDS = 3600.0

_SESSION_HEADER = "mcp-session-id"
_STATELESS = "\n"
"""Starts the key of a client that has no session, so that no header can name it."""
_STATUS_OF = {messages.METHOD_NOT_FOUND: 404} | dict.fromkeys(messages.ENVELOPE_ERRORS, 400)


class _Refusal(Exception):
    def __init__(self, status: int, reason: str) -> None:
        self.response = _json(messages.error(None, messages.INVALID_REQUEST, reason).line(), status)


class Gateway:
    """An ASGI application. Each client has a server connection and a run of its own."""

    def __init__(self, worker: Worker, upstream: Upstream, token: str | None) -> None:
        self._worker = worker
        self._upstream = upstream
        self._token = token
        self._clients: dict[str, Client] = {}
        self._opening = asyncio.Lock()
        self._closing = Tasks()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = HttpRequest(scope, receive)
        try:
            self._admit(request)
            if request.method == "POST":
                await self._post(request, send)
            elif request.method == "GET":
                await self._get(request, send)
            else:
                self._drop(self._session_id(request))
                await Response(status_code=204)(scope, receive, send)
        except _Refusal as refusal:
            await refusal.response(scope, receive, send)
        except Malformed as malformed:
            await _json(malformed.answer.line(), 400)(scope, receive, send)
        except ClientDisconnect:
            pass

    def _admit(self, request: HttpRequest) -> None:
        headers = request.headers
        if self._token:
            if not hmac.compare_digest(headers.get("authorization", "").encode(), f"Bearer {self._token}".encode()):
                raise _Refusal(401, "send the gateway's BACKSTAY_MCP_TOKEN as a bearer token")
        elif not _names_loopback(f"//{headers.get('host', '')}"):
            # A web page can point a name of its own at this machine.
            raise _Refusal(403, "the Host header must name this machine's loopback")
        if "origin" in headers and not _names_loopback(headers["origin"]):
            raise _Refusal(403, "web pages of other origins may not use the gateway")
        if request.scope["path"].rstrip("/") != PATH:
            raise _Refusal(404, f"the gateway is at {PATH}")
        if request.method not in ("POST", "GET", "DELETE"):
            raise _Refusal(405, "the methods are POST, GET and DELETE")

    def _session_id(self, request: HttpRequest) -> str:
        session_id = request.headers.get(_SESSION_HEADER)
        if not session_id:
            raise _Refusal(400 if request.method == "POST" else 405, "there is no session; send initialize first")
        if session_id not in self._clients:
            raise _Refusal(404, "the session has ended; send initialize again")
        self._clients[session_id].used_at = time.monotonic()
        return session_id

    async def _open(self, session_id: str) -> Client:
        async with self._opening:
            if session_id in self._clients:
                return self._clients[session_id]
            # Many clients never end their session.
            for other, client in sorted(self._clients.items(), key=lambda item: item[1].used_at):
                is_due = len(self._clients) >= MAX_SESSIONS or time.monotonic() - client.used_at > IDLE_SECONDS
                if is_due and not (client.standing or client.session.open):
                    self._drop(other)
            if len(self._clients) >= MAX_SESSIONS:
                raise _Refusal(503, f"{MAX_SESSIONS} sessions are open; end one with DELETE")
            try:
                link = await self._upstream.connect()
            except BackstayError as error:
                raise _Refusal(502, error.message) from None
            client = Client(self._worker, link, session_id.startswith(_STATELESS))
            self._clients[session_id] = client

            def drop(_: object) -> None:
                # A stateless client that was dropped may be back by now, under the same key.
                if self._clients.get(session_id) is client:
                    self._drop(session_id)

            link.ended.add_done_callback(drop)
            return client

    def _drop(self, session_id: str) -> None:
        client = self._clients.pop(session_id)
        if client.standing:
            client.standing.end()
        self._closing.start(client.session.close())

    async def close(self) -> None:
        for session_id in list(self._clients):
            self._drop(session_id)
        await self._closing.finish(30)

    async def _get(self, request: HttpRequest, send: Send) -> None:
        client = self._clients[self._session_id(request)]
        channel = client.listen()
        try:
            await _stream(channel.events(b""), {})(request.scope, request.receive, send)
        finally:
            if client.standing is channel:
                client.standing = None

    async def _post(self, request: HttpRequest, send: Send) -> None:
        sent = from_client(await _body(request))
        headers = {}
        if isinstance(sent, Message) and sent.is_request and sent.is_stateless:
            _check_routing(request, sent)
            client = await self._open(_stateless_client(request, sent))
            client.used_at = time.monotonic()
        elif isinstance(sent, Message) and sent.method == "initialize":
            headers[_SESSION_HEADER] = session_id = secrets.token_urlsafe(24)
            client = await self._open(session_id)
        else:
            client = self._clients[self._session_id(request)]
        channel = Channel()
        requests = submit(client.session, sent, channel.write)
        if not requests:
            await Response(status_code=202)(request.scope, request.receive, send)
            return
        asyncio.gather(*(asyncio.shield(each.done) for each in requests)).add_done_callback(channel.end)
        client.answering.append(channel)
        try:
            await self._respond(request, send, channel, client, headers)
        finally:
            client.hung_up(channel, requests)

    async def _respond(
        self, request: HttpRequest, send: Send, channel: Channel, client: Client, headers: dict[str, str]
    ) -> None:
        """Plain JSON if the answer comes first, and otherwise a stream."""
        gone = asyncio.ensure_future(request.receive())
        gone.add_done_callback(channel.end)
        line = await channel.next()
        gone.remove_done_callback(channel.end)
        if not gone.cancel():
            if line:
                channel.write(line)  # Put back, to count as undelivered.
            return
        if line and (answer := messages.from_server(line)[0]).method is None:
            code = (answer.error or {}).get("code")
            status = _STATUS_OF.get(code, 200) if client.is_shared and isinstance(code, int) else 200
            response = _json(line, status, headers)
        else:
            response = _stream(channel.events(line), headers)
        await response(request.scope, request.receive, send)


def _json(body: bytes, status: int, headers: dict[str, str] | None = None) -> Response:
    return Response(body, status, headers, "application/json")


def _stream(events: AsyncIterator[bytes], headers: dict[str, str]) -> Response:
    return StreamingResponse(events, headers=headers | {"cache-control": "no-cache"}, media_type="text/event-stream")


async def _body(request: HttpRequest) -> bytes:
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise _Refusal(415, "the body must be application/json")
    if int(request.headers.get("content-length", 0)) > MAX_MESSAGE_BYTES:
        raise _Refusal(413, TOO_LARGE)
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_MESSAGE_BYTES:
            raise _Refusal(413, TOO_LARGE)
    return bytes(body)


def _stateless_client(request: HttpRequest, message: Message) -> str:
    """Not its port, since a client that times out asks again on a new connection."""
    address = request.client.host if request.client else None
    return _STATELESS + short_digest(encode([address, message.meta.get(messages.CLIENT)]))


def _check_routing(request: HttpRequest, message: Message) -> None:
    """A proxy in front may have let the request through on the strength of these headers."""
    for header, value in routing_headers(message):
        if any(given != value for given in request.headers.getlist(header)):
            raise Malformed(messages.ENVELOPE_ERRORS[0], f"the {header} header contradicts the body", message.id)


def _names_loopback(url: str) -> bool:
    with suppress(ValueError):
        return is_loopback(urlsplit(url).hostname or "")
    return False


def listen(host: str, port: int, token: str | None) -> socket.socket:
    if not token and not is_loopback(host):
        raise InvalidInput(
            f"anyone who can reach {host} could call the tools",
            hint="Set BACKSTAY_MCP_TOKEN to a secret that clients send as a bearer token, or leave --host out.",
        )
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InvalidInput(
            f"can't listen on {host} port {port}: {error.strerror}", hint="Try another --port."
        ) from None


def serve_http(worker: Worker, upstream: Upstream, listener: socket.socket, token: str | None) -> None:
    gateway = Gateway(worker, upstream, token)

    class Server(uvicorn.Server):
        @contextmanager
        def capture_signals(self) -> Iterator[None]:
            # uvicorn's own raises the signal again once it has stopped, which would end the process before its lease.
            yield

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            # First, or uvicorn would wait for streams that never end.
            await gateway.close()
            await super().shutdown(sockets)

    config = uvicorn.Config(
        gateway, lifespan="off", ws="none", log_level="warning", proxy_headers=False, timeout_graceful_shutdown=5
    )
    server = Server(config)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    asyncio.run(server.serve([listener]))
