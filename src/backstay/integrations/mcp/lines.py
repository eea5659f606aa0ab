"""Reading and writing lines on the event loop's own thread, since a hop to another costs more than the line."""

import asyncio
import os
import select
import stat
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from backstay.integrations.mcp.messages import MAX_MESSAGE_BYTES

_CHUNK_BYTES = 2**16


def is_pipe(descriptor: int) -> bool:
    """Whether an event loop can wait for it. Node.js gives its children sockets for pipes."""
    mode = os.fstat(descriptor).st_mode
    return sys.platform != "win32" and (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode))


class LineReader:
    """Gives `take` each line, and then None. Of a line that is too long, it gets enough to tell that it is."""

    def __init__(self, descriptor: int, take: Callable[[bytes | None], None]) -> None:
        self._descriptor = descriptor
        self._take = take
        self._loop = asyncio.get_running_loop()
        self._chunks: deque[bytes] = deque()
        self._line = bytearray()
        self._is_skipping = False
        self._is_watched = is_pipe(descriptor)
        if self._is_watched:
            os.set_blocking(descriptor, False)
            self._loop.add_reader(descriptor, self._on_readable)
        else:
            threading.Thread(target=self._read_blocking, name="backstay-lines", daemon=True).start()

    def close(self) -> None:
        if self._is_watched:
            self._is_watched = False
            self._loop.remove_reader(self._descriptor)
            os.close(self._descriptor)

    def write_back(self, descriptor: int, data: bytes) -> None:
        """Returns once all is written. It reads on meanwhile: the other side may not read until it has written."""
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(descriptor, rest) :]
            except BlockingIOError:
                if select.select([self._descriptor] if self._is_watched else [], [descriptor], [])[0]:
                    self._read()
                    self._loop.call_soon(self._split)

    def _on_readable(self) -> None:
        self._read()
        self._split()

    def _read_blocking(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            while self._read():
                self._loop.call_soon_threadsafe(self._split)
            os.close(self._descriptor)
            self._loop.call_soon_threadsafe(self._split)

    def _read(self) -> bool:
        """False at the end."""
        try:
            chunk = os.read(self._descriptor, _CHUNK_BYTES)
        except BlockingIOError:
            return True
        except OSError:
            chunk = b""
        self._chunks.append(chunk)
        if not chunk:
            self.close()
        return bool(chunk)

    def _split(self) -> None:
        while self._chunks:
            chunk = self._chunks.popleft()
            *ends, rest = (chunk or b"\n").split(b"\n")
            for end in ends:
                if not self._is_skipping:
                    self._give(end)
                self._is_skipping = False
            if not self._is_skipping:
                self._line += rest
                if len(self._line) > MAX_MESSAGE_BYTES:
                    self._is_skipping = True
                    self._give(b"")
            if not chunk:
                self._take(None)

    def _give(self, end: bytes) -> None:
        line = b"".join((self._line, end)) if self._line else end
        self._line.clear()
        if line and not line.isspace():
            self._take(line)
