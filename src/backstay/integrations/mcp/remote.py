"""An MCP server at a URL, spoken to over streamable HTTP."""

import asyncio
from codecs import BOM_UTF8
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

import httpx

from backstay.core.errors import InvalidInput
from backstay.integrations.mcp.connection import (
    BackgroundTasks,
    NeverSent,
    NoAnswer,
    ServerConnection,
    ServerRequest,
    log,
)
from backstay.integrations.mcp.messages import (
    MAX_MESSAGE_BYTES,
    NO_ANSWER_CODES,
    TOO_LARGE,
    Message,
    from_server,
    header_value,
    routing_headers,
)

_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout, httpx.ProxyError)
_NOT_CARRIED_OUT = frozenset({307, 308, 400, 401, 403, 404, 405, 406, 413, 415, 429})
_RECONNECT_SECONDS = 1.0
_MOST_RESUMPTIONS = 100


class HttpConnection(ServerConnection):
    """The client side of streamable HTTP, with or without a session."""

    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        super().__init__()
        try:
            self._url = httpx.URL(url)
        except httpx.InvalidURL as error:
            raise InvalidInput(f"the MCP server's URL is not valid: {error}") from None
        # httpx trusts only certifi's authorities, and a company's own is usually among the system's.
        tls = httpx.create_ssl_context()
        tls.load_default_certs()
        self._client = httpx.AsyncClient(
            verify=tls,
            headers={"accept": "application/json, text/event-stream", **headers},
            timeout=httpx.Timeout(None, connect=10),
            # A server may close an idle connection just as a write goes out on it, which would leave that unknown.
            limits=httpx.Limits(max_connections=None, keepalive_expiry=1),
        )
        self._session: dict[str, str] = {}
        self._in_order = asyncio.Lock()
        self._tasks = BackgroundTasks()
        self._posts: dict[int, asyncio.Task[None]] = {}

    async def open(self) -> None:
        """There is nothing to do until the first request."""

    def post(self, message: Message, pending: ServerRequest | None = None) -> None:
        """Posts a message in a task of its own, which also reads the response."""
        task = self._tasks.start(self._post_in_order(message, pending))
        if pending:
            self._posts[message.id] = task
            pending.answer.add_done_callback(lambda _: self._hang_up(message.id))

    def cancel(self, pending: ServerRequest, notice: Message | None = None) -> None:
        """Cancels a request: by a notification in a session, and by hanging up without one."""
        if pending.request.is_stateless:
            self.finish(pending, NoAnswer("it was cancelled"))
        else:
            super().cancel(pending, notice)

    def _hang_up(self, own_id: int) -> None:
        """Closes a request's response, after a moment in which an answered one can end its stream."""
        asyncio.get_running_loop().call_later(0.05, self._posts.pop(own_id).cancel)

    async def _post_in_order(self, message: Message, pending: ServerRequest | None) -> None:
        # Requests run side by side, but none overtakes the handshake or a notification.
        async with self._in_order:
            if pending is None or message.method == "initialize":
                await self._post(message, pending)
                return
        await self._post(message, pending)

    async def _post(self, message: Message, pending: ServerRequest | None) -> None:
        headers = {"content-type": "application/json"} | self._session
        headers.update(routing_headers(message, pending.schema if pending else None))
        timeout = httpx.USE_CLIENT_DEFAULT if pending else 10
        stream = _EventStream()
        lost = NoAnswer("the MCP server's stream ended with no answer")
        try:
            sending = self._client.stream("POST", self._url, content=message.line(), headers=headers, timeout=timeout)
            async with sending as response:
                if message.method == "initialize" and (session := response.headers.get("mcp-session-id")):
                    self._session["mcp-session-id"] = session
                if not response.is_success:
                    lost = self._http_failure(response)
                await self._read(response, stream, pending)
        except _NEVER_SENT as error:
            lost = NeverSent(f"the MCP server at {self._url.host} can't be reached: {_cause(error)}")
        except (httpx.HTTPError, ValueError, RecursionError) as error:
            lost = NoAnswer(f"the connection to the MCP server broke: {_cause(error)}")
        if pending:
            await self._resume(stream, pending)
            self.finish(pending, lost)
        elif message.method == "notifications/initialized" and "mcp-session-id" in self._session:
            self._tasks.start(self._listen())

    def _http_failure(self, response: httpx.Response) -> NoAnswer:
        why = f"the MCP server answered HTTP {response.status_code}"
        if response.status_code == 404 and "mcp-session-id" in self._session and not self.ended.done():
            self.ended.set_result("the MCP server ended the session")
        if response.status_code in (401, 403):
            why += "; give the gateway its credential with --header"
        elif response.has_redirect_location:
            why += f"; give the gateway the URL that it points to, {response.headers['location']}"
        return NeverSent(why) if response.status_code in _NOT_CARRIED_OUT else NoAnswer(why)

    async def _read(self, response: httpx.Response, stream: "_EventStream", pending: ServerRequest | None) -> None:
        async for data in stream.bodies(response):
            try:
                messages = from_server(data)
            except ValueError:
                continue
            for message in messages:
                if pending and not response.is_success and message.error:
                    if response.status_code in _NOT_CARRIED_OUT and message.error.get("code") in NO_ANSWER_CODES:
                        # The TypeScript SDK gives these codes for a session that it doesn't know.
                        continue
                    message = message.with_value("id", value=pending.request.id)
                if pending and pending.request.method == "initialize" and message.method is None:
                    self._session["mcp-protocol-version"] = header_value(message.result.get("protocolVersion", ""))
                self._received(message, pending)

    async def _resume(self, stream: "_EventStream", pending: ServerRequest) -> None:
        """Reads the rest of a stream that the server closed early, by GET. The request is not sent again."""
        for _ in range(_MOST_RESUMPTIONS):
            if pending.answer.done() or not stream.last_id:
                return
            await asyncio.sleep(stream.retry)
            if not await self._get(stream, pending):
                return

    async def _listen(self) -> None:
        stream = _EventStream()
        while await self._get(stream, None):
            await asyncio.sleep(stream.retry)

    async def _get(self, stream: "_EventStream", pending: ServerRequest | None) -> bool:
        """Reads a stream by GET. Returns whether it is worth asking again."""
        headers = self._session | ({"last-event-id": stream.last_id} if stream.last_id else {})
        try:
            async with self._client.stream("GET", self._url, headers=headers) as response:
                if response.is_success:
                    await self._read(response, stream, pending)
                return response.is_success or response.is_server_error
        except (httpx.HTTPError, ValueError, RecursionError) as error:
            log.debug("the MCP server's stream broke: %s", error)
            return pending is None

    async def close(self) -> None:
        """Ends the open requests, and then the session."""
        await self._tasks.finish(0.1)
        self._end("the gateway stopped")
        if "mcp-session-id" in self._session:
            with suppress(httpx.HTTPError):
                await self._client.delete(self._url, headers=self._session, timeout=1)
        await self._client.aclose()


@dataclass
class _EventStream:
    """Reads a request's responses, and remembers where and when to resume them."""

    last_id: str = ""
    retry: float = _RECONNECT_SECONDS

    async def bodies(self, response: httpx.Response) -> AsyncIterator[bytes]:
        """Yields the data of each server-sent event, or else the whole body."""
        if not response.headers.get("content-type", "").lower().startswith("text/event-stream"):
            yield await _whole(response)
            return
        data, event_id = bytearray(), ""
        async for line in _lines(response):
            name, _, value = line.partition(b":")
            value = value.removeprefix(b" ")
            if not line:
                # The id counts only once its event is whole, or a resumed stream would skip that event.
                self.last_id = event_id or self.last_id
                yield bytes(data)
                data.clear()
            elif name == b"data":
                data += value + b"\n"
                _check_size(data)
            elif name == b"id":
                event_id = value.decode(errors="replace")
            elif name == b"retry" and value.isdigit():
                self.retry = int(value) / 1000


async def _lines(response: httpx.Response) -> AsyncIterator[bytes]:
    """Yields an event stream's lines. httpx's own would also end one at U+2028, which JSON text may hold."""
    line, after_cr = bytearray(), False
    async for chunk in response.aiter_bytes():
        for piece in chunk.removeprefix(b"\n" if after_cr else b"").splitlines(keepends=True):
            line += piece
            _check_size(line)
            if piece.endswith((b"\r", b"\n")):
                yield bytes(line).rstrip(b"\r\n").removeprefix(BOM_UTF8)
                line.clear()
        after_cr = chunk.endswith(b"\r")


async def _whole(response: httpx.Response) -> bytes:
    body = bytearray()
    async for chunk in response.aiter_bytes():
        body += chunk
        _check_size(body)
    return bytes(body)


def _cause(error: Exception) -> str:
    return str(error) or type(error).__name__


def _check_size(data: bytearray) -> None:
    if len(data) > MAX_MESSAGE_BYTES:
        raise ValueError(TOO_LARGE)
