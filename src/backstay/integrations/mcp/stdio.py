"""Serving one client on standard input and output."""

import asyncio
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress

from backstay.core.errors import BackstayError
from backstay.integrations.mcp.batches import submit
from backstay.integrations.mcp.messages import MAX_MESSAGE_BYTES, Malformed, from_client
from backstay.integrations.mcp.session import Session
from backstay.integrations.mcp.upstream import Upstream
from backstay.runtime.worker import Worker

_SECONDS_AFTER_HANG_UP = 10.0


def take_standard_streams() -> tuple[int, int]:
    """From here on, whatever else prints to standard output, such as a reconciler, goes to standard error."""
    streams = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return streams


async def serve_stdio(worker: Worker, upstream: Upstream, streams: tuple[int, int]) -> None:
    loop = asyncio.get_running_loop()
    hung_up, stopped = asyncio.Event(), asyncio.Event()
    output = os.fdopen(streams[1], "wb")

    def write(line: bytes) -> bool:
        try:
            output.write(line + b"\n")
            output.flush()
        except OSError:
            stopped.set()
            return False
        return not hung_up.is_set()

    def take(line: bytes | None) -> None:
        if line is None:
            hung_up.set()
        elif line.strip() and not stopped.is_set():
            try:
                submit(session, from_client(line), write)
            except Malformed as malformed:
                write(malformed.answer.line())

    async def after_hang_up() -> None:
        await hung_up.wait()
        with suppress(TimeoutError):
            await asyncio.wait_for(session.answer_open_requests(), _SECONDS_AFTER_HANG_UP)
        stopped.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(stopped.set))
    link = await upstream.connect()
    session = Session(worker, link, lambda message: write(message.line()))
    link.ended.add_done_callback(lambda _: stopped.set())

    def deliver(line: bytes | None) -> None:
        loop.call_soon_threadsafe(take, line)

    # A thread reads files and Windows consoles as well as pipes, and never waits for our own writes.
    threading.Thread(target=_read_lines, args=(streams[0], deliver), name="backstay-stdin", daemon=True).start()
    ending = asyncio.create_task(after_hang_up())
    await stopped.wait()
    ending.cancel()
    died = link.ended.done() and not hung_up.is_set()
    await session.close()
    with suppress(OSError):
        output.close()
    if died:
        raise BackstayError(link.ended.result(), hint="`backstay effects --outcome UNKNOWN` lists what it left open.")


def _read_lines(descriptor: int, deliver: Callable[[bytes | None], object]) -> None:
    # The loop may have closed.
    with suppress(RuntimeError), os.fdopen(descriptor, "rb") as source:
        with suppress(OSError):
            while line := source.readline(MAX_MESSAGE_BYTES + 1):
                deliver(line)
                while line and not line.endswith(b"\n"):
                    line = source.readline(2**20)
        deliver(None)
