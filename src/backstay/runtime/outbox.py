"""Reports that the ledger could not take yet. The caller has its answer already; the ledger gets it later."""

import logging
import threading
import time
from collections import deque
from typing import Any

from backstay.core.errors import BackstayError, StoreUnavailable
from backstay.engine.io import BlockingIo, run_blocking
from backstay.engine.operations import Backend, HotOperation

log = logging.getLogger("backstay")


class Outbox:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._waiting: deque[tuple[HotOperation[Any, bool], Any, float]] = deque()
        self._flushing = threading.Lock()
        self.filled = threading.Event()

    def __len__(self) -> int:
        return len(self._waiting)

    def put(self, operation: HotOperation[Any, bool], request: Any, patience: float = 0) -> None:
        """For `patience` seconds, an answer of False is taken to mean "not yet"."""
        self._waiting.append((operation, request, time.monotonic() + patience))
        self.filled.set()

    def flush(self) -> bool:
        """In order, so a run is left only after its receipts are in. False while the store is unavailable."""
        with self._flushing:
            for _ in range(len(self._waiting)):
                item = operation, request, give_up_at = self._waiting[0]
                try:
                    done = run_blocking(self._deliver(operation, request))
                except StoreUnavailable:
                    return False
                except BackstayError as error:
                    log.error("the ledger refused a late %s: %s", operation.name, error)
                    done = True
                self._waiting.popleft()
                if not done and time.monotonic() < give_up_at:
                    self._waiting.append(item)
            return True

    async def _deliver(self, operation: HotOperation[Any, bool], request: Any) -> bool:
        return await self._backend.perform(BlockingIo(), operation, request)
