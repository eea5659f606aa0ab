"""The workers of this process. Calls of `connect` with the same settings share one."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Hashable

from backstay.control.releases import has_releases
from backstay.core.errors import InvalidInput, StoreUnavailable
from backstay.runtime.worker import Worker

MOST_WORKERS = 256

_lock = threading.Lock()
_workers: dict[Hashable, Worker] = {}
_users: Counter[Worker] = Counter()


def _acquire_worker(settings: Hashable, create: Callable[[], Worker]) -> Worker:
    """Return the worker for these settings, creating it if it isn't open. Pass it to `release` afterwards."""
    with _lock:
        worker = _workers.get(settings)
        if worker is None or not _is_open(worker):
            worker = _workers[settings] = _reopened(worker, create) if worker else _added(create)
        _users[worker] += 1
        return worker


def _release_worker(worker: Worker, users: int) -> None:
    """Close the worker if these were its last users. One that has yet to tell the store something keeps running."""
    with _lock:
        _users[worker] -= users
        if _users[worker] > 0:
            return
        del _users[worker]
    # Whatever waits for the store is done outside the lock, and nobody can acquire the worker while it closes.
    if not worker.has_reported_all():
        return
    with _lock:
        if worker in _users:
            return
        keys = [settings for settings, other in _workers.items() if other is worker]
        for settings in keys:
            del _workers[settings]
    worker.disconnect()
    with _lock:
        for settings in keys:
            _workers.setdefault(settings, worker)


def open_workers() -> list[Worker]:
    """Return the workers that this process has open."""
    return [worker for worker in list(_workers.values()) if worker.started]


def _is_open(worker: Worker) -> bool:
    return worker in _users or worker.started


def _added(create: Callable[[], Worker]) -> Worker:
    for settings in [settings for settings, worker in _workers.items() if not _is_open(worker)]:
        del _workers[settings]
    if len(_workers) >= MOST_WORKERS:
        raise InvalidInput(
            f"this process has {MOST_WORKERS} connections to Backstay open, each with other settings",
            hint="Give connect() the same arguments each time, or close each connection when you are done with it.",
        )
    return create()


def _reopened(closed: Worker, create: Callable[[], Worker]) -> Worker:
    """Start afresh, since the store may have been replaced. In an outage, only the closed worker knows a release."""
    try:
        worker = create()
        worker.backend.call(has_releases)
    except StoreUnavailable as outage:
        closed.start(outage)
        return closed
    worker.id = closed.id
    return worker


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
