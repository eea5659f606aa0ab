"""Connections that are shared between threads and never cross a fork."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

from backstay.core.errors import StoreUnavailable
from backstay.store.dialect import LOCK_TIMEOUT


class Closable(Protocol):
    def close(self) -> None: ...


C = TypeVar("C", bound=Closable)


class Pool(Generic[C]):
    def __init__(self, connect: Callable[[], C], size: int) -> None:
        self._connect = connect
        self._size = size
        self._reset()
        _pools.add(self)

    def _reset(self) -> None:
        self._idle: list[C] = []
        self._lent = 0
        self._waiting = 0
        self._paused = False
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)

    def take(self) -> C:
        with self._lock:
            # Joining the queue even when one is free keeps a busy committer from starving a halt.
            if self._waiting or not self._has_room():
                self._wait_for_room()
            self._lent += 1
            if self._idle:
                return self._idle.pop()
        try:
            return self._connect()
        except BaseException:
            self.give_back(None)
            raise

    def give_back(self, connection: C | None) -> None:
        """None stands for a connection that broke."""
        with self._lock:
            self._lent -= 1
            if connection is not None:
                self._idle.append(connection)
            if self._paused:
                self._changed.notify_all()
            elif self._waiting:
                self._changed.notify()

    def close_idle(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()

    def _has_room(self) -> bool:
        return self._lent < self._size and not self._paused

    def _wait_for_room(self) -> None:
        self._waiting += 1
        try:
            self._changed.wait(0.005 if self._has_room() else LOCK_TIMEOUT)
            if not self._changed.wait_for(self._has_room, LOCK_TIMEOUT):
                raise StoreUnavailable("the store is busy: no connection came free")
        finally:
            self._waiting -= 1
            if self._waiting and self._lent + 1 < self._size:
                self._changed.notify()

    def _pause(self) -> None:
        # SQLite tracks its file locks per process, so a child must inherit no open connection at all.
        with self._lock:
            self._paused = True
            self._changed.wait_for(lambda: not self._lent, LOCK_TIMEOUT)
        self.close_idle()

    def _resume(self) -> None:
        with self._lock:
            self._paused = False
            self._changed.notify_all()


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
