"""Connections that are shared between threads and never cross a fork."""

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

from backstay.core.errors import StoreUnavailable
from backstay.store.dialect import LOCK_TIMEOUT


class Closable(Protocol):
    """A connection, as far as a pool knows it."""

    def close(self) -> None:
        """Closes it."""


C = TypeVar("C", bound=Closable)

_IDLE_SECONDS = 10.0
_NO_ROOM_SECONDS = 5.0


class NoRoom(StoreUnavailable):
    """The database has no further connection to give."""


class Pool(Generic[C]):
    """Lends up to `size` connections. It closes those that a burst left idle, so that other processes can have them."""

    def __init__(self, connect: Callable[[], C], size: int, *, delays_forks: bool = True) -> None:
        """With `delays_forks`, a fork waits for every connection to come back, so that the child inherits none."""
        self._connect = connect
        self._fork_wait = LOCK_TIMEOUT if delays_forks else 0
        self._size = size
        self._reset()
        _pools.add(self)

    def _reset(self) -> None:
        self._idle: list[tuple[C, float]] = []
        """Each with the time when it was given back, the latest last."""
        self._reduced = (self._size, 0.0)
        """How many connections the database had room for, and until when to ask it for no more."""
        self._lent = 0
        """Places that are taken, including those of callers who are still connecting."""
        self._in_use = 0
        self._forks = 0
        self._queue: deque[threading.Event] = deque()
        self._lock = threading.Lock()
        self._all_back = threading.Condition(self._lock)

    def take(self) -> C:
        """Lends a connection. Callers are served in order, so that a busy committer can't starve a halt."""
        while True:
            try:
                connection = self._take()
            except NoRoom:
                with self._lock:
                    if not (opened := self._in_use + len(self._idle)):
                        raise
                    self._reduced = (opened, time.monotonic() + _NO_ROOM_SECONDS)
            else:
                with self._lock:
                    self._in_use += 1
                return connection

    def _take(self) -> C:
        with self._lock:
            if self._has_room():
                self._lent += 1
                if self._idle:
                    return self._idle.pop()[0]
                turn = None
            else:
                self._queue.append(turn := threading.Event())
        try:
            if turn and not turn.wait(LOCK_TIMEOUT):
                raise StoreUnavailable("the store is busy: no connection came free")
            with self._lock:
                if self._idle:
                    return self._idle.pop()[0]
            return self._connect()
        except BaseException:
            with self._lock:
                if turn and not turn.is_set():
                    self._queue.remove(turn)
                    raise
                self._free_a_place()
            raise

    def give_back(self, connection: C | None) -> None:
        """Takes a connection back. None stands for one that broke."""
        now = time.monotonic()
        with self._lock:
            self._in_use -= 1
            if connection is not None:
                self._idle.append((connection, now))
            while self._idle and now - self._idle[0][1] > _IDLE_SECONDS:
                # Under the lock, so that no fork can inherit it.
                self._idle.pop(0)[0].close()
            self._free_a_place()

    def _free_a_place(self) -> None:
        self._lent -= 1
        if self._forks:
            self._all_back.notify_all()
        self._serve_the_queue()

    def close_idle(self) -> None:
        """Closes the connections that are not lent."""
        with self._lock:
            idle, self._idle = self._idle, []
        for connection, _ in idle:
            connection.close()

    def _has_room(self) -> bool:
        room, until = self._reduced
        return self._lent < (room if until and time.monotonic() < until else self._size) and not self._forks

    def _serve_the_queue(self) -> None:
        while self._queue and self._has_room():
            self._lent += 1
            self._queue.popleft().set()

    def _pause(self) -> None:
        # SQLite tracks its file locks per process, so a child must inherit no open connection at all.
        with self._lock:
            self._forks += 1
            self._all_back.wait_for(lambda: not self._lent, self._fork_wait)
        self.close_idle()

    def _resume(self) -> None:
        with self._lock:
            # A pool that was made during the fork was never paused.
            self._forks = max(self._forks - 1, 0)
            self._serve_the_queue()


_pools: "weakref.WeakSet[Pool[Any]]" = weakref.WeakSet()


def _for_each_pool(action: Callable[[Pool[Any]], None]) -> Callable[[], None]:
    def run() -> None:
        for pool in list(_pools):
            action(pool)

    return run


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_for_each_pool(Pool._pause),
        after_in_parent=_for_each_pool(Pool._resume),
        after_in_child=_for_each_pool(Pool._reset),
    )
