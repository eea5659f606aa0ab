"""Keeps a worker going while the store is down, and delivers what it missed afterwards."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from copy import copy
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from backstay.core.errors import BackstayError, Refused, StoreUnavailable
from backstay.core.offline import OfflineBatch, OfflineRead, OfflineRecord, OfflineRules
from backstay.core.release import Spec
from backstay.core.snapshot import Snapshot
from backstay.core.values import MIB, encode, to_text
from backstay.engine.offline import record_offline
from backstay.engine.operations import (
    Backend,
    BlockingIo,
    HotOperation,
    Io,
    Operation,
    P,
    RequestT,
    T,
    new_id,
    run_blocking,
)
from backstay.store.dialect import QUICK_FAILURE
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

LATE_COMMIT_SECONDS = 30.0
"""For how long a request that got no answer may yet be carried out."""
_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 4.0

MOST_BYTES = 32 * MIB
"""Past half of this, reads are kept without their content. Past all of it, records are only counted."""
_BATCH_RECORDS = 50
"""A batch holds the agent's lock, which live calls then wait for."""
_BATCH_BYTES = MIB // 2
_NO_ARGUMENTS = to_text({"args": None})
_NO_ANSWER = to_text({"reason": "the worker had no room to keep its arguments and answer during an outage"})
_decode = msgspec.json.Decoder(OfflineRecord).decode


def unchanged(request: RequestT) -> RequestT:
    """The `repeat` of a request that can be made again as it is."""
    return request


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
        """Carries out an operation, unless the store is down."""
        if self.error:
            self._raise_if_still_down(False)
        began = time.monotonic()
        try:
            return self._backend.call(operation, *args, **kwargs)
        except StoreUnavailable as error:
            self.note_failure(error, began)
            raise

    async def perform(
        self,
        io: Io,
        operation: HotOperation[RequestT, T],
        request: RequestT,
        repeat: Callable[[RequestT], RequestT] | None = None,
    ) -> T:
        """Carries out a hot operation, unless the store is down.

        With `repeat`, which makes the second request from the first, a quick failure is tried once more. A connection
        that died while idle fails once, and asking again reads back a commit whose answer was lost. The first request
        may yet be carried out, after the second.
        """
        asked_at = sent_at = time.monotonic()
        try:
            if self.error:
                await self.check(io)
                sent_at = time.monotonic()
            try:
                return await self._backend.perform(io, operation, request)
            except StoreUnavailable as error:
                self.note_failure(error, sent_at)
                raise
        except StoreUnavailable:
            if repeat is None or time.monotonic() - asked_at > QUICK_FAILURE:
                raise
        await self.check(io, patient=True)
        return await self.perform(io, operation, repeat(request))

    async def check(self, io: Io, *, patient: bool = False) -> None:
        """Raises `StoreUnavailable` if the store is down. A `patient` caller gives a slow probe a moment to end."""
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
        """Counts the store as down, because a request that began at this monotonic time has failed."""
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
        """Makes sure that a thread is waiting for the store, and then delivers the backlog."""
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
        """Stops waiting for the store. The backend itself stays open."""
        self.is_watching, self.error = False, None
        self._wake.set()


class _Report(NamedTuple):
    operation: HotOperation[Any, bool]
    request: Any
    patience: float
    pause: float = 0.0
    due_at: float = 0.0


class Outbox:
    """Holds the reports that the ledger could not take yet. Their callers have their answers already.

    Its length counts the reports that the store has yet to answer once. Only those are worth a caller's wait.
    """

    def __init__(self, store: GuardedBackend) -> None:
        self._store = store
        self._waiting: deque[_Report] = deque()
        self._flushing = threading.Lock()
        self.repeating: deque[_Report] = deque()
        """Reports on requests that had not reached the store, and may yet."""
        self.filled = threading.Event()

    def __len__(self) -> int:
        return len(self._waiting)

    def put(self, operation: HotOperation[Any, bool], request: Any, patience: float = 0) -> None:
        """Queues a report. For `patience` seconds after its first delivery, an answer of False means "not yet"."""
        self._waiting.append(_Report(operation, request, patience))
        self.filled.set()

    def flush(self) -> bool:
        """Delivers in order, so a run is left only after its receipts are in. Returns False if the store is down."""
        if not self._waiting:
            return True
        try:
            run_blocking(self._store.check(BlockingIo()))
            with self._flushing:
                for _ in range(len(self._waiting)):
                    self._deliver(self._waiting[0])
                    self._waiting.popleft()
        except StoreUnavailable:
            return False
        return True

    def repeat_due(self) -> None:
        """Delivers again those that were answered "not yet". Only the worker's own thread calls this."""
        for _ in range(len(self.repeating)):
            if self.repeating[0].due_at <= time.monotonic():
                self._deliver(self.repeating[0])
            else:
                self.repeating.append(self.repeating[0])
            self.repeating.popleft()

    def _deliver(self, report: _Report) -> None:
        try:
            done = run_blocking(self._store.perform(BlockingIo(), report.operation, report.request))
        except StoreUnavailable:
            raise
        except BackstayError as error:
            log.error("the ledger refused a late %s: %s", report.operation.name, error)
            return
        if not done and report.patience > 0:
            pause = min(report.pause * 2 or _FIRST_PAUSE, _LONGEST_PAUSE)
            again = report._replace(patience=report.patience - pause, pause=pause, due_at=time.monotonic() + pause)
            self.repeating.append(again)
            self.filled.set()


class LastKnown:
    """The releases and the policy that a worker last heard of, and for how long it may go on under them.

    It outlives a fork and a `close`, so that a worker which starts during an outage can serve too.
    """

    def __init__(self) -> None:
        self._rules: OfflineRules | None = None
        self._snapshot: Snapshot | None = None
        self._clock_offset = 0.0
        self._confirmed_at = 0.0
        self._is_outdated = False

    @property
    def longest_silence(self) -> float:
        """How long the worker may go without asking, and still have most of its `offline` seconds left."""
        seconds = self._rules.policy.offline if self._rules else 0
        return max(seconds / 3, 1) if seconds else math.inf

    def learn(self, rules: OfflineRules | None, asked_at: float) -> None:
        """Takes the rules of a renewal that was asked for at this monotonic time."""
        self._rules, self._confirmed_at, self._is_outdated = rules, asked_at, False
        if rules:
            self._clock_offset = rules.now - time.monotonic()

    def confirm(self, epoch: int, asked_at: float) -> None:
        """Notes the epoch that the store gave in answer to a request that was made at this monotonic time."""
        if self._rules and epoch == self._rules.epoch:
            self._confirmed_at = max(self._confirmed_at, asked_at)
        elif self._rules and epoch > self._rules.epoch:
            self._is_outdated = True

    def store_time(self) -> float:
        """Estimates the store's clock. The estimate is early, if anything."""
        return time.monotonic() + self._clock_offset

    def snapshot(
        self, outage: StoreUnavailable, spec_of: Callable[[str], Spec | None], unrecorded_since: float | None
    ) -> Snapshot:
        """Returns what reads are judged by during this outage, or raises it if they may not go on."""
        if isinstance(outage, Refused):
            # The server is up and has turned this worker away, as when its token is revoked.
            self._rules = None
        rules = self._rules
        if rules is None or self._is_outdated:
            raise outage
        # A store that renews leases but takes no records is down too.
        since = min(self._confirmed_at, unrecorded_since or math.inf)
        if time.monotonic() - since >= rules.policy.offline:
            limit = f"the policy lets this worker go on without it for {rules.policy.offline:g} s, which have passed"
            raise StoreUnavailable(f"{outage.message}; {limit}", hint=outage.hint)
        snapshot = self._snapshot
        if snapshot is None or snapshot.epoch != rules.epoch:
            specs = {release: spec for release in rules.live if (spec := spec_of(release))}
            if len(specs) < len(rules.live):
                raise outage
            snapshot = self._snapshot = rules.snapshot(specs)
        return snapshot


class Backlog:
    """Holds what a worker did during an outage, in bounded memory. Any thread may add to it, and one delivers it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._records: deque[bytes] = deque()
        self._bytes = 0
        self._dropped = 0
        self._batch: OfflineBatch | None = None
        """It is sent again unchanged until it is answered."""
        self.waiting_since: float | None = None
        """By the monotonic clock, since when nothing could be delivered. None if there is nothing to deliver."""

    def __len__(self) -> int:
        batch = self._batch
        return len(self._records) + self._dropped + (len(batch.records) + batch.dropped if batch else 0)

    def add(self, record: OfflineRecord) -> None:
        """Keeps as much of the record as there is room for."""
        text = encode(record)
        with self._lock:
            if isinstance(record, OfflineRead) and self._bytes + len(text) > MOST_BYTES // 2:
                text = encode(replace(record, request=_NO_ARGUMENTS, answer=_NO_ANSWER))
            if self._bytes + len(text) > MOST_BYTES:
                self._dropped += 1
            else:
                self._records.append(text)
                self._bytes += len(text)
            if self.waiting_since is None:
                self.waiting_since = time.monotonic()

    def deliver_some(self, backend: Backend, worker: str) -> None:
        """Records the oldest batch, or raises `StoreUnavailable` and keeps it."""
        batch = self._batch = self._batch or self._next_batch(worker)
        try:
            backend.call(record_offline, batch)
        except StoreUnavailable:
            raise
        except BackstayError as error:
            log.error("the ledger refused %d records of an outage: %s", len(batch.records), error)
        with self._lock:
            self._batch = None
            self.waiting_since = time.monotonic() if len(self) else None

    def _next_batch(self, worker: str) -> OfflineBatch:
        with self._lock:
            texts: list[bytes] = []
            size = 0
            while self._records and len(texts) < _BATCH_RECORDS and size < _BATCH_BYTES:
                texts.append(self._records.popleft())
                size += len(texts[-1])
            self._bytes -= size
            dropped, self._dropped = self._dropped, 0
        return OfflineBatch(new_id(), worker, [_decode(text) for text in texts], dropped)
