"""Awaiting a tool that its framework runs in a thread, which nothing can interrupt."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from msgspec.structs import replace

from backstay.runtime.invoking import AsyncInvoker, Ending

_running: set["asyncio.Task[Any]"] = set()
"""A loop keeps only weak references to its tasks."""


class _Outlasting(AsyncInvoker):
    """At its deadline the tool is left to finish, so that its receipt is still recorded."""

    async def invoke(self, function: Callable[[], Any], is_async: bool, timeout: float) -> Ending:
        if not is_async:
            return await super().invoke(function, is_async, timeout)  # A reconciler.
        task = asyncio.ensure_future(function())
        ending = await super().invoke(partial(asyncio.shield, task), True, timeout)
        if task.done():
            return ending
        late: Future[Any] = Future()
        _running.add(task)
        task.add_done_callback(partial(_pass_on, late))
        return replace(ending, still_running=late)


def _pass_on(late: "Future[Any]", task: "asyncio.Task[Any]") -> None:
    _running.discard(task)
    if task.cancelled():
        return  # Its thread may yet be running.
    if error := task.exception():
        late.set_exception(error)
    else:
        late.set_result(task.result())


OUTLASTING = _Outlasting()
