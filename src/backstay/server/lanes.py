"""Threads for each kind of caller, so that a flood of one kind queues behind itself alone."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial

from backstay.engine.async_io import AsyncIo
from backstay.engine.io import P, T

_THREADS = 4


class Lane(AsyncIo):
    def __init__(self, name: str, threads: int) -> None:
        self.threads = ThreadPoolExecutor(threads, f"backstay-{name}")

    def blocking(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Awaitable[T]:
        return asyncio.wrap_future(self.threads.submit(copy_context().run, partial(function, *args, **kwargs)))


class Lanes(dict[str, Lane]):
    def __init__(self, *names: str, wider: Mapping[str, int] = {}) -> None:
        super().__init__({name: Lane(name, wider.get(name, _THREADS)) for name in names})

    def close(self) -> None:
        for lane in self.values():
            lane.threads.shutdown(cancel_futures=True)
