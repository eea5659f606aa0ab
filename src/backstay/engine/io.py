"""How logic waits. It is written once, as coroutines, and an `Io` makes it blocking or not."""

import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, ParamSpec, Protocol, TypeVar

from backstay.store import Store
from backstay.store.statement import Answer, Swap

P = ParamSpec("P")
T = TypeVar("T")


class Io(Protocol):
    def commit(self, store: Store, swap: Swap) -> Awaitable[Answer]: ...

    def blocking(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Awaitable[T]: ...

    def sleep(self, seconds: float) -> Awaitable[None]: ...


class BlockingIo:
    """Never suspends, so `run_blocking` needs no event loop."""

    async def commit(self, store: Store, swap: Swap) -> Answer:
        return store.committer.commit(swap)

    async def blocking(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return function(*args, **kwargs)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


def run_blocking(logic: Coroutine[Any, Any, T]) -> T:
    try:
        logic.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    logic.close()
    raise RuntimeError("logic that runs on BlockingIo may await nothing else")
