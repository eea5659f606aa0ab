"""How logic waits. It is written once, as coroutines, and an `Io` makes it blocking or not."""

import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, ParamSpec, Protocol, TypeVar

from backstay.store.commits import Answer, Item, Sharing

P = ParamSpec("P")
T = TypeVar("T")


class Io(Protocol):
    def commit(self, target: Sharing[Item, Answer], item: Item) -> Awaitable[Answer]: ...

    def blocking(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Awaitable[T]: ...

    def sleep(self, seconds: float) -> Awaitable[None]: ...


class BlockingIo:
    """Never suspends, so `run_blocking` needs no event loop."""

    async def commit(self, target: Sharing[Item, Answer], item: Item) -> Answer:
        return target.committer.commit(item)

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
