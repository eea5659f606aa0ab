"""Reports that the ledger could not take yet. The caller has its answer already; the ledger gets it later."""

import threading
import time
from collections import deque
from typing import Any, NamedTuple

from backstay.core.errors import BackstayError, StoreUnavailable
from backstay.engine.io import BlockingIo, run_blocking
from backstay.engine.operations import HotOperation
from backstay.runtime.outage import GuardedBackend, log

LATE_COMMIT_SECONDS = 30.0
"""For how long a request that got no answer may yet be carried out."""
_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 4.0


class _Report(NamedTuple):
    operation: HotOperation[Any, bool]
    request: Any
    patience: float
    pause: float = 0.0
    due_at: float = 0.0


class Outbox:
    """Its length counts the reports that the store has yet to answer once. Only those are worth a caller's wait."""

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
        """Queue a report. For `patience` seconds after its first delivery, an answer of False means "not yet"."""
        self._waiting.append(_Report(operation, request, patience))
        self.filled.set()

    def flush(self) -> bool:
        """Deliver in order, so a run is left only after its receipts are in. False while the store is unavailable."""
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
        """Deliver again those that were answered "not yet". Only the worker's own thread calls this."""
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
