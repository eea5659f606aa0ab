"""The `Io` of an asyncio event loop. It has a module of its own because asyncio is slow to import."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

from backstay.engine.operations import P, T
from backstay.store.commits import Answer, Item, Sharing


@cache
def threads() -> ThreadPoolExecutor:
    """Returns the pool in which async callers run blocking work."""
    # The loop's own pool is small: slow tools would fill it, and keep receipts from the ledger.
    return ThreadPoolExecutor(max_workers=1024, thread_name_prefix="backstay")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=threads.cache_clear)


class AsyncIo:
    """An `Io` that never blocks the running event loop."""

    def commit(self, target: Sharing[Item, Answer], item: Item) -> Awaitable[Answer]:
        """Has the writer thread commit the item."""
        return target.committer.commit_soon(item, asyncio.get_running_loop())

    def blocking(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Awaitable[T]:
        """Calls the function in another thread."""
        return asyncio.wrap_future(threads().submit(partial(function, *args, **kwargs)))

    def sleep(self, seconds: float) -> Awaitable[None]:
        """Suspends for this long."""
        return asyncio.sleep(seconds)
