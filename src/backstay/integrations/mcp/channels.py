"""A client on HTTP, which can be reached only through the responses that it has open."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator

from backstay.integrations.mcp.link import Link
from backstay.integrations.mcp.messages import Message
from backstay.integrations.mcp.request import Request
from backstay.integrations.mcp.runner import Runner
from backstay.integrations.mcp.session import Session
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

    def __init__(self, worker: Worker, runner: Runner, link: Link, is_shared: bool) -> None:
        self.session = Session(worker, runner, link, self._unasked, is_shared)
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
