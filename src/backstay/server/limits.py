"""Bounds on what one caller can use: a request's size and nesting, a token's rate, and each role's threads."""

import asyncio
import time
from array import array
from collections.abc import Awaitable, Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import cache, partial
from itertools import accumulate

from backstay.client.wire import AnyOperation, RateLimited, signature_of
from backstay.core.errors import InvalidInput
from backstay.core.release import Bundle
from backstay.core.values import MAX_DEPTH, MIB
from backstay.engine.async_io import AsyncIo
from backstay.engine.operations import P, Role, T

REQUESTS_PER_SECOND = 1000
_HOT_OPERATION_COST = 0.05
MAX_BATCH_BYTES = 8 * MIB
MAX_NESTING = MAX_DEPTH + 10
"""The depth of a user's deepest value, plus that of the records which carry it."""

_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
"""A bracket becomes a signed byte: one level down, or one up."""
_NEITHER_BRACKET_NOR_QUOTE = bytes(set(range(256)) - set(b'[{]}"'))
_NOR_IN_AN_ESCAPE = bytes(set(_NEITHER_BRACKET_NOR_QUOTE) - set(b"\\/bfnrtu"))
_THREADS = 4


@cache
def max_body_bytes(operation: AnyOperation) -> int:
    """Returns the largest request that the operation accepts."""
    if Bundle in signature_of(operation).request.__annotations__.values():
        return 384 * MIB  # The largest release, in base64.
    return {Role.VIEWER: 4 * MIB, Role.AGENT: 40 * MIB}.get(operation.role, 128 * MIB)


def check_nesting(text: bytes, limit: int = MAX_NESTING) -> None:
    """Refuses JSON that is nested too deeply, before a parser recurses into it.

    It strips the text to its brackets with a few passes in C, and then adds up their depth.
    """
    if text.count(b"[") + text.count(b"{") <= limit:
        return
    if b"\\" in text:
        # An escaped quote ends no string, but a quote after an escaped backslash does.
        text = text.translate(None, _NOR_IN_AN_ESCAPE).replace(b"\\\\", b"__").replace(b'\\"', b"__")
    steps_and_quotes = text.translate(_STEPS, _NEITHER_BRACKET_NOR_QUOTE).replace(b'""', b"")
    outside_strings = b"".join(steps_and_quotes.split(b'"')[::2])
    if limit + 1 in accumulate(array("b", outside_strings)):
        raise InvalidInput(f"the JSON is nested deeper than {limit} levels")


class RateLimiter:
    """A token bucket for each API token, which holds one second's requests. Only the event loop uses it."""

    def __init__(self, per_second: float) -> None:
        self._per_second = per_second
        self._buckets: dict[str, tuple[float, float]] = {}

    def spend(self, token_id: str, *, hot: bool = False) -> None:
        """Counts a request, or raises `RateLimited`. A hot operation counts as a twentieth of one."""
        cost = _HOT_OPERATION_COST if hot else 1
        now = time.monotonic()
        left, then = self._buckets.get(token_id, (self._per_second, now))
        left = min(self._per_second, left + (now - then) * self._per_second)
        if left < cost:
            raise RateLimited(
                f"token {token_id} makes more than {self._per_second:g} requests a second",
                hint="Slow down, give workers tokens of their own, or raise `backstay serve --rate`.",
            )
        self._buckets[token_id] = left - cost, now


class ThreadPool(AsyncIo):
    """An `Io` that runs blocking work on threads of its own."""

    def __init__(self, name: str, threads: int) -> None:
        self.threads = ThreadPoolExecutor(threads, f"backstay-{name}")

    def blocking(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Awaitable[T]:
        """Runs a function on one of the threads, in the caller's context."""
        return asyncio.wrap_future(self.threads.submit(copy_context().run, partial(function, *args, **kwargs)))


class ThreadPools(dict[str, ThreadPool]):
    """A pool of threads for each kind of request, so that a flood of one kind delays no other."""

    def __init__(self, names: Iterable[str], other_sizes: Mapping[str, int]) -> None:
        sizes = dict.fromkeys(names, _THREADS) | dict(other_sizes)
        super().__init__({name: ThreadPool(name, threads) for name, threads in sizes.items()})

    def close(self) -> None:
        """Drops the work that is queued, and waits for the work that has begun."""
        for pool in self.values():
            pool.threads.shutdown(cancel_futures=True)
