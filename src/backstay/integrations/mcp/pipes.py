"""MCP over pipes: reading and writing lines, and the connection to a server that is a child process."""

import asyncio
import os
import select
import shutil
import signal
import stat
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from backstay.core.errors import InvalidInput
from backstay.engine.secrets import Secrets
from backstay.integrations.mcp.connection import Exchange, Link, NeverLeft, Tasks, log
from backstay.integrations.mcp.messages import MAX_MESSAGE_BYTES, TOO_LARGE, Message, from_server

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


# With these the server could promote a release, or call past the fence as the gateway's own client.
_WITHHELD = ("BACKSTAY_TOKEN", "BACKSTAY_URL", "BACKSTAY_MCP_TOKEN")
_SECONDS_TO_EXIT = 1.0


class ProcessLink(Link):
    def __init__(self, command: list[str], cwd: Path | None = None) -> None:
        super().__init__()
        self._command = command
        self._cwd = cwd
        self._tasks = Tasks()

    async def open(self) -> None:
        program, *arguments = self._command
        output, servers_end = os.pipe()
        try:
            self._process = await asyncio.create_subprocess_exec(
                # On Windows `npx` is `npx.cmd`.
                (shutil.which(program) if sys.platform == "win32" else None) or program,
                *arguments,
                stdin=asyncio.subprocess.PIPE,
                stdout=servers_end,
                cwd=self._cwd,
                env={name: value for name, value in os.environ.items() if name not in _WITHHELD},
                start_new_session=True,
            )
        except OSError as error:
            os.close(output)
            raise InvalidInput(
                f"the MCP server {program} can't be started: {error.strerror}",
                hint="After `--`, give the command that starts it, one argument a word.",
            ) from None
        finally:
            os.close(servers_end)
        self._output = LineReader(output, self._take)

    def post(self, message: Message, exchange: Exchange | None = None) -> None:
        stdin = self._process.stdin
        assert stdin is not None
        if not stdin.is_closing():
            stdin.write(message.line() + b"\n")
        elif exchange:
            self.end_exchange(exchange, NeverLeft("the MCP server has closed its input"))

    def _take(self, line: bytes | None) -> None:
        if line is None:
            self._tasks.start(self._end_with_status())
        elif len(line) > MAX_MESSAGE_BYTES:
            self._end(f"the MCP server sent too much: {TOO_LARGE}")
        else:
            try:
                for message in from_server(line):
                    self._received(message)
            except (ValueError, RecursionError):
                log.warning("the MCP server printed %r", Secrets().text(line.strip().decode(errors="replace"))[:500])

    async def _end_with_status(self) -> None:
        await self._exits()
        status = self._process.returncode
        self._end("the MCP server " + ("closed its output" if status is None else f"exited with status {status}"))

    async def _exits(self) -> bool:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._process.wait(), _SECONDS_TO_EXIT)
        return self._process.returncode is not None

    async def close(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()
        for force in (False, True):
            if await self._exits():
                break
            with suppress(ProcessLookupError):
                if sys.platform == "win32":
                    self._process.kill()
                else:
                    # The whole group, since `npx` and `uvx` only start the real server.
                    os.killpg(self._process.pid, signal.SIGKILL if force else signal.SIGTERM)
        # What it wrote on its way out may be a write's late answer.
        await asyncio.wait([self.ended], timeout=_SECONDS_TO_EXIT)
        self._output.close()
        await self._tasks.finish(0)
        self._end("the gateway stopped")
