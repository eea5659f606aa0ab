"""An MCP server at a URL, spoken to over streamable HTTP."""

import asyncio
import ssl
from codecs import BOM_UTF8
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

import httpx

from backstay.core.errors import InvalidInput
from backstay.integrations.mcp.connection import Exchange, Link, Lost, NeverLeft, Tasks, log
from backstay.integrations.mcp.messages import (
    MAX_MESSAGE_BYTES,
    NO_ANSWERS,
    TOO_LARGE,
    Message,
    from_server,
    header_value,
    routing_headers,
)

_NEVER_LEFT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout, httpx.ProxyError)
_TURNED_AWAY = frozenset({307, 308, 400, 401, 403, 404, 405, 406, 413, 415, 429})
_RECONNECT_SECONDS = 1.0
_MOST_RESUMPTIONS = 100


class RemoteLink(Link):
    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        super().__init__()
        try:
            self._url = httpx.URL(url)
        except httpx.InvalidURL as error:
            raise InvalidInput(f"the MCP server's URL is not valid: {error}") from None
        self._client = httpx.AsyncClient(
            verify=ssl.create_default_context(),  # The system's authorities, where httpx would trust certifi's.
            headers={"accept": "application/json, text/event-stream", **headers},
            timeout=httpx.Timeout(None, connect=10),
            # A server may close an idle connection just as a write goes out on it, which would leave that unknown.
            limits=httpx.Limits(max_connections=None, keepalive_expiry=1),
        )
        self._session: dict[str, str] = {}
        self._in_order = asyncio.Lock()
        self._tasks = Tasks()
        self._posts: dict[int, asyncio.Task[None]] = {}

    async def open(self) -> None:
        """There is nothing to do until the first request."""

    def post(self, message: Message, exchange: Exchange | None = None) -> None:
        task = self._tasks.start(self._post_in_order(message, exchange))
        if exchange:
            self._posts[message.id] = task
            exchange.answer.add_done_callback(lambda _: self._hang_up(message.id))

    def cancel(self, exchange: Exchange, notice: Message | None = None) -> None:
        if exchange.request.is_stateless:
            self.end_exchange(exchange, Lost("it was cancelled"))
        else:
            super().cancel(exchange, notice)

    def _hang_up(self, own_id: int) -> None:
        """Without sessions, this is how a request is cancelled. An answered one gets a moment to end its stream."""
        asyncio.get_running_loop().call_later(0.05, self._posts.pop(own_id).cancel)

    async def _post_in_order(self, message: Message, exchange: Exchange | None) -> None:
        # Requests run side by side, but none overtakes the handshake or a notification.
        async with self._in_order:
            if exchange is None or message.method == "initialize":
                await self._post(message, exchange)
                return
        await self._post(message, exchange)

    async def _post(self, message: Message, exchange: Exchange | None) -> None:
        headers = {"content-type": "application/json"} | self._session
        headers.update(routing_headers(message, exchange.schema if exchange else None))
        timeout = httpx.USE_CLIENT_DEFAULT if exchange else 10
        stream = _Stream()
        lost = Lost("the MCP server's stream ended with no answer")
        try:
            sending = self._client.stream("POST", self._url, content=message.line(), headers=headers, timeout=timeout)
            async with sending as response:
                if message.method == "initialize" and (session := response.headers.get("mcp-session-id")):
                    self._session["mcp-session-id"] = session
                if not response.is_success:
                    lost = self._turned_away(response)
                await self._read(response, stream, exchange)
        except _NEVER_LEFT as error:
            lost = NeverLeft(f"the MCP server at {self._url.host} can't be reached: {error}")
        except (httpx.HTTPError, ValueError, RecursionError) as error:
            lost = Lost(f"the connection to the MCP server broke: {error or type(error).__name__}")
        if exchange:
            await self._resume(stream, exchange)
            self.end_exchange(exchange, lost)
        elif message.method == "notifications/initialized" and "mcp-session-id" in self._session:
            self._tasks.start(self._listen())

    def _turned_away(self, response: httpx.Response) -> Lost:
        why = f"the MCP server answered HTTP {response.status_code}"
        if response.status_code == 404 and "mcp-session-id" in self._session and not self.ended.done():
            self.ended.set_result("the MCP server ended the session")
        if response.status_code in (401, 403):
            why += "; give the gateway its credential with --header"
        elif response.has_redirect_location:
            why += f"; give the gateway the URL that it points to, {response.headers['location']}"
        return NeverLeft(why) if response.status_code in _TURNED_AWAY else Lost(why)

    async def _read(self, response: httpx.Response, stream: "_Stream", exchange: Exchange | None) -> None:
        async for data in stream.bodies(response):
            try:
                messages = from_server(data)
            except ValueError:
                continue
            for message in messages:
                if exchange and not response.is_success and message.error:
                    if response.status_code in _TURNED_AWAY and message.error.get("code") in NO_ANSWERS:
                        # The TypeScript SDK gives these codes for a session that it doesn't know.
                        continue
                    message = message.with_value("id", value=exchange.request.id)
                if exchange and exchange.request.method == "initialize" and message.method is None:
                    self._session["mcp-protocol-version"] = header_value(message.result.get("protocolVersion", ""))
                self._received(message, exchange)

    async def _resume(self, stream: "_Stream", exchange: Exchange) -> None:
        """A server may close a stream whose events have ids, and give the rest to a GET. That sends nothing again."""
        for _ in range(_MOST_RESUMPTIONS):
            if exchange.answer.done() or not stream.last_id:
                return
            await asyncio.sleep(stream.retry)
            if not await self._get(stream, exchange):
                return

    async def _listen(self) -> None:
        stream = _Stream()
        while await self._get(stream, None):
            await asyncio.sleep(stream.retry)

    async def _get(self, stream: "_Stream", exchange: Exchange | None) -> bool:
        """Whether it is worth asking again."""
        headers = self._session | ({"last-event-id": stream.last_id} if stream.last_id else {})
        try:
            async with self._client.stream("GET", self._url, headers=headers) as response:
                if response.is_success:
                    await self._read(response, stream, exchange)
                return response.is_success or response.is_server_error
        except (httpx.HTTPError, ValueError, RecursionError) as error:
            log.debug("the MCP server's stream broke: %s", error)
            return exchange is None

    async def close(self) -> None:
        await self._tasks.finish(0.1)
        self._end("the gateway stopped")
        if "mcp-session-id" in self._session:
            with suppress(httpx.HTTPError):
                await self._client.delete(self._url, headers=self._session, timeout=1)
        await self._client.aclose()


@dataclass
class _Stream:
    """What a request is answered with, and where to take that up again."""

    last_id: str = ""
    retry: float = _RECONNECT_SECONDS

    async def bodies(self, response: httpx.Response) -> AsyncIterator[bytes]:
        """Each server-sent event, or else the whole body."""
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


def _check_size(data: bytearray) -> None:
    if len(data) > MAX_MESSAGE_BYTES:
        raise ValueError(TOO_LARGE)
