"""MCP over pipes: reading and writing lines, and the connection to a server that is a child process."""

import asyncio
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from backstay.core.errors import InvalidInput
from backstay.engine.secrets import Secrets
from backstay.integrations.mcp.connection import BackgroundTasks, NeverSent, ServerConnection, ServerRequest, log
from backstay.integrations.mcp.messages import MAX_MESSAGE_BYTES, TOO_LARGE, Message, from_server

_BUFFER_BYTES = 2**16
# With these the server could promote a release, or call past the fence as the gateway's own client.
_HIDDEN_VARIABLES = ("BACKSTAY_TOKEN", "BACKSTAY_URL", "BACKSTAY_MCP_TOKEN")
_SECONDS_TO_EXIT = 1.0


def read_lines(descriptor: int, take: Callable[[bytes | None], None]) -> None:
    """Calls `take` on the running loop with each line that is not blank, and then with None.

    Of a line that is too long, `take` gets enough to tell that it is. A thread does the reading, because a loop can't
    wait for a file, nor on Windows for a pipe. It closes the descriptor at the end.
    """
    loop = asyncio.get_running_loop()

    def read() -> None:
        with suppress(RuntimeError):  # The loop has closed.
            with suppress(OSError), os.fdopen(descriptor, "rb", _BUFFER_BYTES) as file:
                while line := file.readline(MAX_MESSAGE_BYTES + 1):
                    if not line.isspace():
                        loop.call_soon_threadsafe(take, line.removesuffix(b"\n"))
                    while line and not line.endswith(b"\n"):
                        line = file.readline(_BUFFER_BYTES)
            loop.call_soon_threadsafe(take, None)

    threading.Thread(target=read, name="backstay-lines", daemon=True).start()


class ProcessConnection(ServerConnection):
    """An MCP server that is a child process, spoken to over its standard input and output."""

    def __init__(self, command: list[str], cwd: Path | None = None) -> None:
        super().__init__()
        self._command = command
        self._cwd = cwd
        self._tasks = BackgroundTasks()

    async def open(self) -> None:
        """Starts the server, in a process group of its own."""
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
                env={name: value for name, value in os.environ.items() if name not in _HIDDEN_VARIABLES},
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
        read_lines(output, self._take)

    def post(self, message: Message, pending: ServerRequest | None = None) -> None:
        """Writes a message to the server's input."""
        stdin = self._process.stdin
        assert stdin is not None
        if not stdin.is_closing():
            stdin.write(message.line() + b"\n")
        elif pending:
            self.finish(pending, NeverSent("the MCP server has closed its input"))

    def _take(self, line: bytes | None) -> None:
        if self.ended.done():
            return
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
        """Closes the server's input, and signals its process group if it doesn't exit."""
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
        await self._tasks.finish(0)
        self._end("the gateway stopped")
