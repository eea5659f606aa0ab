"""Runs a user's function, `def` or `async def`, for a caller of either kind, within a deadline."""

import asyncio
import contextvars
import inspect
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import cache
from typing import Any, Protocol

from msgspec import Struct

from backstay.core.errors import NotSent
from backstay.engine.async_io import AsyncIo, threads
from backstay.engine.operations import BlockingIo, Io


class FunctionResult(Struct, frozen=True):
    """What a function returned or raised."""

    value: Any = None
    error: BaseException | None = None
    still_running: "Future[Any] | None" = None
    """Work in a thread that the function has left running, and that nothing can interrupt."""


class Invoker(Io, Protocol):
    """An `Io` that can also run a user's function."""

    async def invoke(self, function: Callable[[], Any], is_async: bool, timeout: float) -> FunctionResult:
        """Runs the function. It raises nothing: a cancellation or Ctrl-C comes back as the error, to be recorded."""


class BlockingInvoker(BlockingIo):
    """Runs functions for a blocking caller."""

    async def invoke(self, function: Callable[[], Any], is_async: bool, timeout: float) -> FunctionResult:
        """Runs a `def` in this thread, where nothing can interrupt it, and an `async def` on a background loop."""
        try:
            return FunctionResult(_call_and_wait(function, timeout))
        except BaseException as error:
            return FunctionResult(error=error)


class AsyncInvoker(AsyncIo):
    """Runs functions for a caller on an event loop."""

    async def invoke(self, function: Callable[[], Any], is_async: bool, timeout: float) -> FunctionResult:
        """Awaits an `async def`, and runs a `def` in a thread, which is left running at the deadline."""
        thread = None
        deadline = asyncio.timeout(timeout)
        try:
            async with deadline:
                if is_async:
                    return FunctionResult(await function())
                loop = asyncio.get_running_loop()
                thread = threads().submit(contextvars.copy_context().run, _call_and_wait, function, timeout, loop)
                return FunctionResult(await asyncio.wrap_future(thread))
        except BaseException as error:
            cause = _overdue(timeout) if deadline.expired() and isinstance(error, TimeoutError) else error
            interrupted = cause is not error or isinstance(error, asyncio.CancelledError)
            return FunctionResult(error=cause, still_running=thread if interrupted else None)


def _call_and_wait(function: Callable[[], Any], timeout: float, loop: asyncio.AbstractEventLoop | None = None) -> Any:
    value = function()
    if type(value) in (dict, str, type(None)):
        return value
    if inspect.isgenerator(value) or inspect.isasyncgen(value):
        raise NotSent("the tool is a generator, so calling it ran none of its code")
    if not inspect.isawaitable(value):
        return value
    # Also reached by a plain decorator around an `async def`, which has sent nothing yet.
    future = asyncio.run_coroutine_threadsafe(_within(value, timeout), loop or _background_loop())
    try:
        return future.result()
    finally:
        future.cancel()


async def _within(awaitable: Awaitable[Any], timeout: float) -> Any:
    deadline = asyncio.timeout(timeout)
    try:
        async with deadline:
            return await awaitable
    except TimeoutError:
        if deadline.expired():
            raise _overdue(timeout) from None
        raise
    except SystemExit as error:
        # It would stop the loop, which other tools share.
        raise RuntimeError(f"the tool exited with {error.code}") from error


def _overdue(timeout: float) -> TimeoutError:
    return TimeoutError(f"no answer within {timeout:g} s")


_starting = threading.Lock()


def _background_loop() -> asyncio.AbstractEventLoop:
    """Returns the one loop of all blocking callers, since an async client is bound to the loop that it first met."""
    with _starting:
        return _start_loop()


@cache
def _start_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    # In an empty context, or the loop's thread would count as one that the first tool left running.
    contextvars.Context().run(threading.Thread(target=loop.run_forever, name="backstay-tools", daemon=True).start)
    return loop


def _forget_the_parents_loop() -> None:
    global _starting
    _starting = threading.Lock()
    _start_loop.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_parents_loop)

BLOCKING = BlockingInvoker()
ASYNC = AsyncInvoker()
