"""Serves one MCP client on standard input and output."""

import asyncio
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

from backstay.core.errors import BackstayError
from backstay.integrations.mcp.messages import Malformed, from_client
from backstay.integrations.mcp.pipes import read_lines
from backstay.integrations.mcp.session import GatewaySession
from backstay.integrations.mcp.upstream import Upstream
from backstay.runtime.worker import Worker

_SECONDS_AFTER_HANG_UP = 10.0


def take_standard_streams() -> tuple[int, int]:
    """Returns copies of standard input and output, for MCP alone. Whatever else prints goes to standard error."""
    streams = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    if sys.platform != "win32":
        for stream in streams:
            os.set_blocking(stream, True)  # The parent may have left a pipe non-blocking.
    return streams


def serve_stdio(worker: Worker, upstream: Upstream, streams: tuple[int, int]) -> None:
    """Serves one client until it hangs up, a signal comes or the server exits."""
    asyncio.run(_serve(worker, upstream, *streams))


def _write_all(descriptor: int, data: bytes) -> None:
    """Blocks until all is written, so that the caller knows that it was. The client's input is read meanwhile."""
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


async def _serve(worker: Worker, upstream: Upstream, source: int, output: int) -> None:
    loop = asyncio.get_running_loop()
    hung_up, stopped = asyncio.Event(), asyncio.Event()
    # A signal spoils this copy. The original stays open, so that the client sees its end only once the gateway exits.
    output = os.dup(output)

    def write(line: bytes) -> bool:
        try:
            _write_all(output, line + b"\n")
        except OSError:
            stopped.set()
            return False
        return not hung_up.is_set()

    def take(line: bytes | None) -> None:
        if line is None:
            hung_up.set()
        elif not stopped.is_set():
            try:
                session.submit(from_client(line), write)
            except Malformed as malformed:
                write(malformed.answer.line())

    async def after_hang_up() -> None:
        await hung_up.wait()
        with suppress(TimeoutError):
            await asyncio.wait_for(session.answer_open_requests(), _SECONDS_AFTER_HANG_UP)
        stopped.set()

    def stop(*_: object) -> None:
        # The loop may be stuck in a write to a client that doesn't read. That write now fails, and so is undelivered.
        with Path(os.devnull).open("rb") as unwritable:
            os.dup2(unwritable.fileno(), output, inheritable=False)
        loop.call_soon_threadsafe(stopped.set)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    connection = await upstream.connect()
    session = GatewaySession(worker, connection, lambda message: write(message.line()))
    connection.ended.add_done_callback(lambda _: stopped.set())
    read_lines(source, take)
    ending = asyncio.create_task(after_hang_up())
    await stopped.wait()
    ending.cancel()
    died = connection.ended.done() and not hung_up.is_set()
    await session.close()
    if died:
        raise BackstayError(
            connection.ended.result(), hint="`backstay effects --outcome UNKNOWN` lists what it left open."
        )
