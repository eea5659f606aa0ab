"""The `Io` of an asyncio event loop."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

from backstay.engine.operations import P, T
from backstay.store.commits import Answer, Item, Sharing


@cache
def threads() -> ThreadPoolExecutor:
    # The loop's own pool is small: slow tools would fill it, and keep receipts from the ledger.
    return ThreadPoolExecutor(max_workers=1024, thread_name_prefix="backstay")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=threads.cache_clear)


class AsyncIo:
    def commit(self, target: Sharing[Item, Answer], item: Item) -> Awaitable[Answer]:
        return target.committer.commit_soon(item, asyncio.get_running_loop())

    def blocking(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Awaitable[T]:
        return asyncio.wrap_future(threads().submit(partial(function, *args, **kwargs)))

    def sleep(self, seconds: float) -> Awaitable[None]:
        return asyncio.sleep(seconds)
