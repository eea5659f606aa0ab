"""An MCP server that is a child process, spoken to over its standard input and output."""

import asyncio
import os
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

from backstay.core.errors import InvalidInput
from backstay.engine.secrets import Secrets
from backstay.integrations.mcp.lines import LineReader
from backstay.integrations.mcp.link import Exchange, Link, NeverLeft, Tasks, log
from backstay.integrations.mcp.messages import MAX_MESSAGE_BYTES, TOO_LARGE, Message, from_server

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
