"""What a worker did during an outage of the store, kept in bounded memory until the store has it."""

import threading
import time
from collections import deque

import msgspec
from msgspec.structs import replace

from backstay.core.errors import BackstayError, StoreUnavailable
from backstay.core.offline import OfflineBatch, OfflineRead, OfflineRecord
from backstay.core.values import MIB, encode, to_text
from backstay.engine.ids import new_id
from backstay.engine.offline import record_offline
from backstay.engine.operations import Backend
from backstay.runtime.outage import log

MOST_BYTES = 32 * MIB
"""Past half of this, reads are kept without their content. Past all of it, records are only counted."""
_BATCH_RECORDS = 50
"""A batch holds the agent's lock, which live calls then wait for."""
_BATCH_BYTES = MIB // 2
_NO_ARGUMENTS = to_text({"args": None})
_NO_ANSWER = to_text({"reason": "the worker had no room to keep its arguments and answer during an outage"})
_decode = msgspec.json.Decoder(OfflineRecord).decode


class Backlog:
    """Any thread may add to it, and one delivers it."""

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
        """Keep as much of the record as there is room for."""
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
        """Record the oldest batch, or raise `StoreUnavailable` and keep it."""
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
