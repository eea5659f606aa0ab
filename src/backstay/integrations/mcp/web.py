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
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from backstay.client.wire import is_loopback
from backstay.core.calls import short_digest
from backstay.core.errors import BackstayError, InvalidInput
from backstay.core.values import encode
from backstay.integrations.mcp import messages
from backstay.integrations.mcp.connection import BackgroundTasks, ServerConnection
from backstay.integrations.mcp.messages import (
    MAX_MESSAGE_BYTES,
    TOO_LARGE,
    Malformed,
    Message,
    from_client,
    routing_headers,
)
from backstay.integrations.mcp.replies import ClientRequest
from backstay.integrations.mcp.session import GatewaySession
from backstay.integrations.mcp.upstream import Upstream
from backstay.runtime.worker import Worker

_MOST_QUEUED = 10_000
_MOST_HELD_BACK = 100
_KEEP_ALIVE_SECONDS = 15.0
PATH = "/mcp"
_MOST_SESSIONS = 100
_IDLE_SECONDS = 3600.0
_SESSION_HEADER = "mcp-session-id"
_STATELESS = "\n"
"""The key of a client that has no session starts with this, so that no header can name it."""
_STATUS_OF = {messages.METHOD_NOT_FOUND: 404} | dict.fromkeys(messages.ENVELOPE_ERRORS, 400)


class _ResponseQueue:
    """The messages that wait to go out in one HTTP response."""

    def __init__(self) -> None:
        self.lines: asyncio.Queue[bytes | None] = asyncio.Queue()
        self.is_open = True

    def write(self, line: bytes) -> bool:
        """Queues a message. Returns False if the response is over or too far behind."""
        if not self.is_open or self.lines.qsize() >= _MOST_QUEUED:
            return False
        self.lines.put_nowait(line)
        return True

    def end(self, _: object = None) -> None:
        """Ends the response after what is queued."""
        self.lines.put_nowait(None)

    async def next(self) -> bytes | None:
        """Returns the next message, or None at the end. After a silence it returns b"", to keep the stream alive."""
        try:
            async with asyncio.timeout(_KEEP_ALIVE_SECONDS):
                return await self.lines.get()
        except TimeoutError:
            return b""

    async def events(self, line: bytes | None) -> AsyncIterator[bytes]:
        """Yields this message and all that follow, as server-sent events."""
        while line is not None:
            yield b"data: " + line + b"\n\n" if line else b":\n\n"
            line = await self.next()


class _HttpSession:
    """A session, and the responses on which the server's own messages can reach its client."""

    def __init__(self, worker: Worker, connection: ServerConnection, is_shared: bool) -> None:
        self.session = GatewaySession(worker, connection, self._send_unprompted, is_shared)
        self.is_shared = is_shared
        self.listening: _ResponseQueue | None = None
        """The response to its GET, which stays open."""
        self.answering: list[_ResponseQueue] = []
        self.used_at = time.monotonic()
        self._held_back: deque[bytes] = deque(maxlen=_MOST_HELD_BACK)

    def _send_unprompted(self, message: Message) -> bool:
        if self.is_shared:
            # There is no telling which client it is for.
            return False
        if queue := self.listening or next(reversed(self.answering), None):
            return queue.write(message.line())
        self._held_back.append(message.line())
        return True

    def listen(self) -> _ResponseQueue:
        """Opens the response for the server's own messages, in place of any earlier one."""
        if self.listening:
            self.listening.end()
        self.listening = queue = _ResponseQueue()
        while self._held_back:
            queue.write(self._held_back.popleft())
        return queue

    def hung_up(self, queue: _ResponseQueue, requests: list[ClientRequest]) -> None:
        """Notes that the response to these requests is over, whether or not it answered them."""
        self.answering.remove(queue)
        queue.is_open = False
        undelivered = any(queue.lines.get_nowait() for _ in range(queue.lines.qsize()))
        for request in requests:
            if not request.done.done():
                # Without sessions, hanging up is how a client cancels. With them, the call goes on.
                if self.is_shared:
                    request.cancel()
            elif undelivered and request.effect:
                self.session.note_undelivered(request.effect)


class _HttpError(Exception):
    def __init__(self, status: int, reason: str) -> None:
        self.response = _json(messages.error(None, messages.INVALID_REQUEST, reason).line(), status)


class _Gateway:
    """An ASGI application. Each client has a server connection and a run of its own."""

    def __init__(self, worker: Worker, upstream: Upstream, token: str | None) -> None:
        self._worker = worker
        self._upstream = upstream
        self._token = token
        self._clients: dict[str, _HttpSession] = {}
        self._opening = asyncio.Lock()
        self._closing = BackgroundTasks()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            self._admit(request)
            if request.method == "POST":
                await self._post(request, send)
            elif request.method == "GET":
                await self._get(request, send)
            else:
                self._drop(self._session_id(request))
                await Response(status_code=204)(scope, receive, send)
        except _HttpError as refusal:
            await refusal.response(scope, receive, send)
        except Malformed as malformed:
            await _json(malformed.answer.line(), 400)(scope, receive, send)
        except ClientDisconnect:
            pass

    def _admit(self, request: Request) -> None:
        headers = request.headers
        if self._token:
            if not hmac.compare_digest(headers.get("authorization", "").encode(), f"Bearer {self._token}".encode()):
                raise _HttpError(401, "send the gateway's BACKSTAY_MCP_TOKEN as a bearer token")
        elif not _names_loopback(f"//{headers.get('host', '')}"):
            # A web page can point a name of its own at this machine.
            raise _HttpError(403, "the Host header must name this machine's loopback")
        if "origin" in headers and not _names_loopback(headers["origin"]):
            raise _HttpError(403, "web pages of other origins may not use the gateway")
        if request.scope["path"].rstrip("/") != PATH:
            raise _HttpError(404, f"the gateway is at {PATH}")
        if request.method not in ("POST", "GET", "DELETE"):
            raise _HttpError(405, "the methods are POST, GET and DELETE")

    def _session_id(self, request: Request) -> str:
        session_id = request.headers.get(_SESSION_HEADER)
        if not session_id:
            raise _HttpError(400 if request.method == "POST" else 405, "there is no session; send initialize first")
        if session_id not in self._clients:
            raise _HttpError(404, "the session has ended; send initialize again")
        self._clients[session_id].used_at = time.monotonic()
        return session_id

    async def _open(self, session_id: str) -> _HttpSession:
        async with self._opening:
            if session_id in self._clients:
                return self._clients[session_id]
            # Many clients never end their session.
            for other, client in sorted(self._clients.items(), key=lambda item: item[1].used_at):
                is_due = len(self._clients) >= _MOST_SESSIONS or time.monotonic() - client.used_at > _IDLE_SECONDS
                if is_due and not (client.listening or client.session.open):
                    self._drop(other)
            if len(self._clients) >= _MOST_SESSIONS:
                raise _HttpError(503, f"{_MOST_SESSIONS} sessions are open; end one with DELETE")
            try:
                connection = await self._upstream.connect()
            except BackstayError as error:
                raise _HttpError(502, error.message) from None
            client = _HttpSession(self._worker, connection, session_id.startswith(_STATELESS))
            self._clients[session_id] = client

            def drop(_: object) -> None:
                # A stateless client that was dropped may be back by now, under the same key.
                if self._clients.get(session_id) is client:
                    self._drop(session_id)

            connection.ended.add_done_callback(drop)
            return client

    def _drop(self, session_id: str) -> None:
        client = self._clients.pop(session_id)
        if client.listening:
            client.listening.end()
        self._closing.start(client.session.close())

    async def close(self) -> None:
        """Ends every session."""
        for session_id in list(self._clients):
            self._drop(session_id)
        await self._closing.finish(30)

    async def _get(self, request: Request, send: Send) -> None:
        client = self._clients[self._session_id(request)]
        queue = client.listen()
        try:
            await _event_stream(queue.events(b""), {})(request.scope, request.receive, send)
        finally:
            if client.listening is queue:
                client.listening = None

    async def _post(self, request: Request, send: Send) -> None:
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
        queue = _ResponseQueue()
        requests = client.session.submit(sent, queue.write)
        if not requests:
            await Response(status_code=202)(request.scope, request.receive, send)
            return
        asyncio.gather(*(asyncio.shield(each.done) for each in requests)).add_done_callback(queue.end)
        client.answering.append(queue)
        try:
            await self._respond(request, send, queue, client, headers)
        finally:
            client.hung_up(queue, requests)

    async def _respond(
        self, request: Request, send: Send, queue: _ResponseQueue, client: _HttpSession, headers: dict[str, str]
    ) -> None:
        """Responds with plain JSON if the answer is the first message, and otherwise with a stream."""
        gone = asyncio.ensure_future(request.receive())
        gone.add_done_callback(queue.end)
        line = await queue.next()
        gone.remove_done_callback(queue.end)
        if not gone.cancel():
            if line:
                queue.write(line)  # Put back, to count as undelivered.
            return
        if line and (answer := messages.from_server(line)[0]).method is None:
            code = (answer.error or {}).get("code")
            status = _STATUS_OF.get(code, 200) if client.is_shared and isinstance(code, int) else 200
            response = _json(line, status, headers)
        else:
            response = _event_stream(queue.events(line), headers)
        await response(request.scope, request.receive, send)


def _json(body: bytes, status: int, headers: dict[str, str] | None = None) -> Response:
    return Response(body, status, headers, "application/json")


def _event_stream(events: AsyncIterator[bytes], headers: dict[str, str]) -> Response:
    return StreamingResponse(events, headers=headers | {"cache-control": "no-cache"}, media_type="text/event-stream")


async def _body(request: Request) -> bytes:
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise _HttpError(415, "the body must be application/json")
    if int(request.headers.get("content-length", 0)) > MAX_MESSAGE_BYTES:
        raise _HttpError(413, TOO_LARGE)
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_MESSAGE_BYTES:
            raise _HttpError(413, TOO_LARGE)
    return bytes(body)


def _stateless_client(request: Request, message: Message) -> str:
    """Returns the key for a client with no session. It leaves out the port, which changes when a client retries."""
    address = request.client.host if request.client else None
    return _STATELESS + short_digest(encode([address, message.meta.get(messages.CLIENT)]))


def _check_routing(request: Request, message: Message) -> None:
    """Refuses headers that contradict the body, since a proxy in front may have trusted them."""
    for header, value in routing_headers(message):
        if any(given != value for given in request.headers.getlist(header)):
            raise Malformed(messages.ENVELOPE_ERRORS[0], f"the {header} header contradicts the body", message.id)


def _names_loopback(url: str) -> bool:
    with suppress(ValueError):
        return is_loopback(urlsplit(url).hostname or "")
    return False


def listen(host: str, port: int, token: str | None) -> socket.socket:
    """Opens the gateway's socket. Any address but loopback needs a token."""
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
    """Serves clients until a signal comes."""
    gateway = _Gateway(worker, upstream, token)

    class Server(uvicorn.Server):
        @contextmanager
        def capture_signals(self) -> Iterator[None]:
            # uvicorn's own raises the signal again once it has stopped, which would end the process before its lease.
            yield

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            # This comes first, or uvicorn would wait for streams that never end.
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
