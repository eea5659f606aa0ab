"""An MCP server that is a child process, spoken to over its standard input and output."""

import asyncio
import os
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

from backstay.core.errors import InvalidInput
from backstay.core.values import MIB
from backstay.integrations.mcp.link import Exchange, Link, NeverLeft, Tasks, log
from backstay.integrations.mcp.messages import MAX_MESSAGE_BYTES, Message, from_server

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
        try:
            self._process = await asyncio.create_subprocess_exec(
                # On Windows `npx` is `npx.cmd`.
                (shutil.which(program) if sys.platform == "win32" else None) or program,
                *arguments,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                cwd=self._cwd,
                env={name: value for name, value in os.environ.items() if name not in _WITHHELD},
                limit=MAX_MESSAGE_BYTES,
                start_new_session=True,
            )
        except OSError as error:
            raise InvalidInput(
                f"the MCP server {program} can't be started: {error.strerror}",
                hint="After `--`, give the command that starts it, one argument a word.",
            ) from None
        self._tasks.start(self._read())

    def post(self, message: Message, exchange: Exchange | None = None) -> None:
        stdin = self._process.stdin
        assert stdin is not None
        if not stdin.is_closing():
            stdin.write(message.line() + b"\n")
        elif exchange:
            self.end_exchange(exchange, NeverLeft("the MCP server has closed its input"))

    async def _read(self) -> None:
        assert self._process.stdout is not None
        try:
            while line := await self._process.stdout.readline():
                self._take(line)
        except ValueError:
            self._end(f"the MCP server sent a message of more than {MAX_MESSAGE_BYTES // MIB} MiB")
            return
        await self._exits()
        status = self._process.returncode
        self._end("the MCP server " + ("closed its output" if status is None else f"exited with status {status}"))

    def _take(self, line: bytes) -> None:
        try:
            for message in from_server(line):
                self._received(message)
        except (ValueError, RecursionError):
            if line.strip():
                log.warning("the MCP server printed %r", line.strip()[:500].decode(errors="replace"))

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
        await self._tasks.finish(_SECONDS_TO_EXIT)
        self._end("the gateway stopped")
