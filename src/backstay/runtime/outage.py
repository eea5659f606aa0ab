"""Notices that the store is down, so that callers fail at once while one thread waits for it to come back."""

import logging
import threading
import time
from collections.abc import Callable
from copy import copy

from backstay.core.errors import StoreUnavailable
from backstay.engine.io import Io, P, T
from backstay.engine.operations import Backend, HotOperation, Operation, RequestT
from backstay.store.pool import NoRoom

log = logging.getLogger("backstay")

_PROBE_SECONDS = 0.25
"""Between two probes. A failure that takes longer than this is slow."""
_NO_ROOM_SECONDS = 2.0
"""Each probe of a full database takes, for a moment, a connection that is kept for operators."""
_QUICK_WAIT_SECONDS = 1.0
_SLOW_WAIT_SECONDS = 0.5
_PAUSE_PER_DELIVERY = 2
"""A delivery holds the agent's lock. Pausing for this multiple of its length leaves the lock mostly to live calls."""


class GuardedBackend:
    """A `Backend` that sends nothing while the store is down.

    Where the store fails quickly, a caller waits for a new probe, and so finds it back at once. Where it hangs, a probe
    is always waiting for it, and only a caller who can't go on without the store gives that a moment to end.
    """

    def __init__(self, backend: Backend, probe: Callable[[], None], deliver: Callable[[], bool]) -> None:
        """`probe` writes to the store and notes a failure.

        `deliver` records some of the backlog, and returns whether there was any.
        """
        self.agent = backend.agent
        self.error: StoreUnavailable | None = None
        """Why the store is down, if it is."""
        self.is_watching = False
        """Without it, as before the worker starts, every request is sent."""
        self._backend = backend
        self._probe = probe
        self._deliver = deliver
        self._is_slow = False
        self._lock = threading.Lock()
        self._has_thread = False
        self._has_news = False
        self._wake = threading.Event()
        self._next_probe_ended = threading.Event()

    def call(self, operation: Operation[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Carry out an operation, unless the store is down."""
        if self.error:
            self._raise_if_still_down(False)
        began = time.monotonic()
        try:
            return self._backend.call(operation, *args, **kwargs)
        except StoreUnavailable as error:
            self.note_failure(error, began)
            raise

    async def perform(self, io: Io, operation: HotOperation[RequestT, T], request: RequestT) -> T:
        """Carry out a hot operation, unless the store is down."""
        if self.error:
            await self.check(io)
        began = time.monotonic()
        try:
            return await self._backend.perform(io, operation, request)
        except StoreUnavailable as error:
            self.note_failure(error, began)
            raise

    async def check(self, io: Io, *, patient: bool = False) -> None:
        """Raise `StoreUnavailable` if the store is down. Nothing has then been asked of it."""
        if self.error:
            await io.blocking(self._raise_if_still_down, patient)

    def _raise_if_still_down(self, patient: bool) -> None:
        ended = self._next_probe_ended
        if self.error and not self._is_slow:
            self._wake.set()
            if not ended.wait(_QUICK_WAIT_SECONDS):
                self._is_slow = True
        elif self.error and patient:
            ended.wait(_SLOW_WAIT_SECONDS)
        if error := self.error:
            raise copy(error)

    def note_failure(self, error: StoreUnavailable, began: float) -> None:
        """Count the store as down, because a request that began at this monotonic time has failed."""
        if not self.is_watching:
            return
        self._is_slow = isinstance(error, NoRoom) or time.monotonic() - began > _PROBE_SECONDS
        # A copy has no traceback, which would keep the caller's frames alive.
        self.error, was_up = copy(error), self.error is None
        if was_up:
            log.warning("writes are blocked until the store is back: %s", error.message)
            self._wake.set()
        self.start_recovery()

    def start_recovery(self) -> None:
        """Make sure that a thread is waiting for the store, and then delivers the backlog."""
        with self._lock:
            self._has_news = True
            if self._has_thread:
                return
            self._has_thread = True
        try:
            threading.Thread(target=self._recover, name="backstay-recovery", daemon=True).start()
        except RuntimeError:
            # The interpreter is shutting down, and starts no more threads.
            self._has_thread, self.error = False, None

    def _recover(self) -> None:
        while True:
            began = time.monotonic()
            self._has_news = False
            self._wake.clear()
            try:
                if self.error:
                    self._probe_once()
                    began = time.monotonic()
                has_more = self.is_watching and self._deliver()
                pause = 0.0 if self.error else min((time.monotonic() - began) * _PAUSE_PER_DELIVERY, 1.0)
            except Exception as error:
                if not isinstance(error, StoreUnavailable):
                    log.exception("the records of an outage could not be delivered")
                has_more = self.is_watching
                pause = (_NO_ROOM_SECONDS if isinstance(error, NoRoom) else _PROBE_SECONDS) + began - time.monotonic()
            with self._lock:
                if not (has_more or self._has_news):
                    self._has_thread = False
                    return
            self._wake.wait(max(pause, 0))

    def _probe_once(self) -> None:
        ended, self._next_probe_ended = self._next_probe_ended, threading.Event()
        try:
            try:
                self._probe()
            except StoreUnavailable:
                raise
            except Exception as error:
                log.warning("the store is back, but the worker could not renew its lease: %s", error)
            self.error = None
            waiting, self._next_probe_ended = self._next_probe_ended, threading.Event()
            waiting.set()
        finally:
            ended.set()

    def close(self) -> None:
        """Stop waiting for the store. The backend itself stays open."""
        self.is_watching, self.error = False, None
        self._wake.set()
