"""Shared commits, with no timer: a lone caller commits for itself, and those who arrive meanwhile share the next."""

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from backstay.core.errors import StoreUnavailable
from backstay.store.dialect import QUICK_FAILURE

if TYPE_CHECKING:
    import asyncio

MAX_BATCH = 512
_FEWEST_TO_SPLIT = 32
_IDLE_SECONDS = 30.0

Item = TypeVar("Item")
Answer = TypeVar("Answer")


class _Failure:
    """The failure of a shared commit, which gives each caller an exception of its own."""

    def __init__(self, cause: Exception) -> None:
        self._cause = cause

    def error(self) -> StoreUnavailable:
        if isinstance(self._cause, StoreUnavailable):
            return StoreUnavailable(self._cause.message, hint=self._cause.hint)
        return StoreUnavailable(str(self._cause))


class _Waiting(Generic[Answer]):
    """A thread's place in the queue."""

    __slots__ = ("answer", "answered", "has_left")
    answer: Answer | _Failure

    def __init__(self) -> None:
        self.has_left = False
        self.answered = threading.Lock()
        self.answered.acquire()


class Committer(Generic[Item, Answer]):
    """Groups the items of concurrent callers into calls of `commit`, which returns an answer for each item."""

    def __init__(self, commit: Callable[[Sequence[Item]], Sequence[Answer]]) -> None:
        self._commit = commit
        self._reset()
        _committers.add(self)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._queue: list[tuple[Item, _Waiting[Answer] | asyncio.Future[Answer]]] = []
        self._busy = False
        self._answered: deque[_Waiting[Answer]] = deque()
        self._work: SimpleQueue[None] = SimpleQueue()
        self._last_commit = (0.0, 0.0)
        """When the writer began it, and when it ended."""
        self._has_writer = False
        self._kicked: asyncio.AbstractEventLoop | None = None

    def commit(self, item: Item) -> Answer:
        """Commits an item and returns its answer. It blocks the calling thread."""
        waiting: _Waiting[Answer] | None = None
        try:
            with self._lock:
                if self._busy:
                    waiting = _Waiting()
                    self._queue.append((item, waiting))
                self._busy = True
            if waiting is None:
                return self._commit_or_give_up((item,))[0]
            # It looks for itself now and then, since the thread that was to wake it may have been interrupted.
            while not (waiting.answered.acquire(timeout=1) or hasattr(waiting, "answer")):
                pass
        finally:
            if waiting is None:
                try:
                    self._hand_over()
                except BaseException:
                    # Interrupted, as by Ctrl-C. Left busy, it would keep every later caller waiting for good.
                    self._hand_over()
                    raise
            else:
                waiting.has_left = True
                self._wake_a_thread()
        if isinstance(waiting.answer, _Failure):
            raise waiting.answer.error()
        return waiting.answer

    def commit_soon(self, item: Item, loop: "asyncio.AbstractEventLoop") -> "asyncio.Future[Answer]":
        """Queues an item for the writer thread, since an event loop must not wait for a disk or a lock."""
        future: asyncio.Future[Answer] = loop.create_future()
        with self._lock:
            self._queue.append((item, future))
            if not self._busy and self._kicked is not loop:
                # Once this pass of the loop is over, so that all its callers share the commit.
                self._kicked = loop
                loop.call_soon(self._kick)
        return future

    def _commit_or_give_up(self, items: Sequence[Item]) -> Sequence[Answer]:
        began = time.monotonic()
        try:
            return self._commit(items)
        except StoreUnavailable as error:
            if time.monotonic() - began > QUICK_FAILURE:
                # Those in the queue have been behind the same lock, and would wait for it all over again.
                with self._lock:
                    queued, self._queue = self._queue, []
                self._answer([waiter for _, waiter in queued], [_Failure(error)] * len(queued))
            raise

    def _kick(self) -> None:
        with self._lock:
            self._kicked = None
            if self._busy:
                return
            self._busy = True
        self._hand_over()

    def _hand_over(self) -> None:
        with self._lock:
            self._busy = bool(self._queue)
            if not self._busy:
                return None
            if self._has_writer:
                return self._work.put(None)
            self._has_writer = True
        try:
            threading.Thread(target=self._write, name="backstay-commits", daemon=True).start()
        except RuntimeError:
            # The interpreter is shutting down, and starts no more threads.
            self._has_writer = False
            self._drain()

    def _write(self) -> None:
        while True:
            self._drain()
            if not self._wait_for_work():
                return

    def _wait_for_work(self) -> bool:
        while True:
            with suppress(Empty):
                self._work.get(timeout=_IDLE_SECONDS)
                return True
            with self._lock:
                if not self._busy:
                    self._has_writer = False
                    return False

    def _drain(self) -> None:
        size = self._size_of_first_batch()
        while True:
            with self._lock:
                batch, self._queue = self._queue[:size], self._queue[size:]
                self._busy = bool(batch)
            if not batch:
                return
            answers: Sequence[Answer | _Failure]
            size, began = MAX_BATCH, time.monotonic()
            try:
                answers = self._commit_or_give_up([item for item, _ in batch])
            except Exception as error:
                answers = [_Failure(error)] * len(batch)
            self._last_commit = (began, time.monotonic())
            self._answer([waiter for _, waiter in batch], answers)

    def _size_of_first_batch(self) -> int:
        """Returns half the queue's length if two smaller commits would be faster than one, or else the most allowed.

        An event loop's callers all arrive together and all wait together, so the loop and the writer never work at the
        same time. In two halves they do. That costs one more sync, so it is done only when the writer has just been
        idle for about as long as a commit takes.
        """
        began, ended = self._last_commit
        commit, idled = ended - began, time.monotonic() - ended
        if len(self._queue) >= _FEWEST_TO_SPLIT and commit / 4 < idled < commit * 4:
            return min(len(self._queue) // 2, MAX_BATCH)
        return MAX_BATCH

    def _answer(
        self, waiters: list["_Waiting[Answer] | asyncio.Future[Answer]"], answers: Sequence[Answer | _Failure]
    ) -> None:
        by_loop: dict[asyncio.AbstractEventLoop, list[tuple[asyncio.Future[Answer], Answer | _Failure]]] = {}
        for waiter, answer in zip(waiters, answers, strict=True):
            if isinstance(waiter, _Waiting):
                waiter.answer = answer
                self._answered.append(waiter)
            else:
                by_loop.setdefault(waiter.get_loop(), []).append((waiter, answer))
        # Two, since the main thread may be in a signal handler, and wake nobody for a while.
        self._wake_a_thread()
        self._wake_a_thread()
        for loop, futures in by_loop.items():
            with suppress(RuntimeError):  # The loop has closed, and nobody waits.
                loop.call_soon_threadsafe(_resolve, futures)

    def _wake_a_thread(self) -> None:
        """Wakes one answered thread, which then wakes the next. Woken at once, they would all fight for the GIL."""
        while self._answered:
            try:
                waiting = self._answered.popleft()
            except IndexError:
                return
            waiting.answered.release()
            if not waiting.has_left:
                return


class Sharing(Protocol[Item, Answer]):
    """A store, or anything else whose concurrent callers are served together."""

    @property
    def committer(self) -> Committer[Item, Answer]:
        """The committer that its callers share."""


def _resolve(futures: list[tuple["asyncio.Future[Answer]", Answer | _Failure]]) -> None:
    for future, answer in futures:
        if future.done():
            continue
        if isinstance(answer, _Failure):
            future.set_exception(answer.error())
        else:
            future.set_result(answer)


_committers: "weakref.WeakSet[Committer[Any, Any]]" = weakref.WeakSet()


def _forget_the_parents_callers() -> None:
    for committer in list(_committers):
        committer._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_parents_callers)
