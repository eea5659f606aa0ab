"""An agent's connection to Backstay, and the workers that a process's connections share."""

import os
import socket
import sys
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, Self

from backstay.client import TOKEN, open_backend, store_url
from backstay.control.halting import has_releases
from backstay.control.leases import MAX_LEASE_SECONDS
from backstay.core.errors import InvalidInput, StoreUnavailable
from backstay.core.runs import Again, TurnMessage
from backstay.core.values import MAX_STATE_BYTES, checked_json, checked_name
from backstay.engine.environment import Source, checked_sources
from backstay.engine.operations import Io, run_blocking
from backstay.engine.processes.eval_scope import join_eval
from backstay.engine.releases import get_file
from backstay.engine.run_state import Submission, Submitted, check_score, score_run, submit
from backstay.manifest.reading import agent_name, find_manifest
from backstay.runtime.attesting import Attester
from backstay.runtime.invoking import ASYNC, BLOCKING
from backstay.runtime.live_files import CHECKOUT, SUPERVISOR
from backstay.runtime.outage import unchanged
from backstay.runtime.readiness import is_ready
from backstay.runtime.run import Run
from backstay.runtime.worker import Worker

MOST_WORKERS = 256

# Calls of `connect` with the same settings share a worker.
_lock = threading.Lock()
_workers: dict[Hashable, Worker] = {}
_users: Counter[Worker] = Counter()
LEASE_SECONDS = 30.0


class Agent:
    """A connection to Backstay. Threads, tasks and forked children can share it, and it closes at exit."""

    def __init__(self, worker: Worker) -> None:
        self.name = worker.backend.agent
        self.worker = worker
        self._is_closed = False

    def run(
        self, run_id: str, *, tenant: str | None = None, again: Again | None = None, message: str | int | None = None
    ) -> Run:
        """Returns one unit of work, to enter with `with` or `async with`. Entering an unfinished run retries it.

        For a chat, give the id of the user's `message`. A new id starts a new turn, whatever became of the last one,
        and an id that has come before replays its turn.
        """
        if message is None:
            return Run(self.worker, run_id, tenant, again)
        if message == "" or again == "replay":
            raise InvalidInput(
                'a message needs an id that is not empty, and no again="replay"',
                hint="Pass the id that your chat or queue gave the message. The same id again replays its turn.",
            )
        return Run(self.worker, run_id, tenant, "continue", TurnMessage.with_id(message))

    def submit(self, run_id: str, payload: Any = None, *, tenant: str | None = None) -> Submitted:
        """Labels queued work with its release. Your own queue carries the id to a worker."""
        return run_blocking(self._submit(BLOCKING, Submission(run_id, payload, tenant, self.worker.serves)))

    async def asubmit(self, run_id: str, payload: Any = None, *, tenant: str | None = None) -> Submitted:
        """`submit`, for an event loop."""
        return await self._submit(ASYNC, Submission(run_id, payload, tenant, self.worker.serves))

    async def _submit(self, io: Io, work: Submission) -> Submitted:
        checked_json(work.payload, "a payload", MAX_STATE_BYTES)
        return await self.worker.store.perform(io, submit, work, unchanged)

    def score(self, run_id: str, score: float) -> None:
        """Records how well a run went, from 0 to 1, at any time after it began. It replaces an earlier score."""
        check_score(score)
        self.worker.backend.call(score_run, run_id, score)

    async def ascore(self, run_id: str, score: float) -> None:
        """`score`, for an event loop."""
        await ASYNC.blocking(self.score, run_id, score)

    def ready(self) -> bool:
        """Says whether this process can take a turn now. Answer your load balancer's readiness check with it.

        It is false while this code is of no release that takes work: before it is promoted, or after a rollback.
        """
        return not self._is_closed and is_ready(self.worker)

    async def aready(self) -> bool:
        """`ready`, for an event loop."""
        return await ASYNC.blocking(self.ready)

    def close(self) -> None:
        """Closes this connection. The last one of a worker delivers what the ledger lacks, and ends the lease."""
        was_closed, self._is_closed = self._is_closed, True
        _release_worker(self.worker, users=0 if was_closed else 1)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a connection to Backstay can't be pickled; call backstay.connect() in the other process")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def connect(
    agent: str | None = None,
    *,
    url: str | None = None,
    token: str | None = None,
    manifest: str | Path | None = None,
    name: str | None = None,
    lease: float | None = None,
    environment: Mapping[str, Source] | None = None,
    migrations: Sequence[str] | None = None,
    worker: bool = True,
) -> Agent:
    """Connects this process as a worker, which holds a lease and attests the code that it has loaded.

    Calls with the same arguments share one worker, so it can be called for each request.
    A process that only submits work passes `worker=False`. `environment` takes what `backstay.attest` does.
    `url` and `token` outrank `BACKSTAY_URL` and `BACKSTAY_TOKEN`.
    """
    join_eval()
    path = _manifest_path(manifest)
    if agent is None:
        if path is None:
            raise InvalidInput(
                "there is no backstay.yaml here to name the agent",
                hint="Draft one with `backstay init`, or pass the agent's name to connect().",
            )
        agent = agent_name(path)
    if migrations is None:
        migrations = migrations_done()
    name, seconds, sources = worker_name(name), lease_seconds(lease), checked_sources(environment or {})
    url, root = store_url(path, url), path.parent if path else Path.cwd()

    def create() -> Worker:
        backend = open_backend(agent, url, token, for_workers=True)
        attester = Attester(root, lambda digest: backend.call(get_file, digest), sources, migrations)
        return Worker(backend, attester, name, seconds)

    # A lambda in a request's handler is a new function each time, so a function counts by its code.
    attested = frozenset(
        (part, getattr(source, "__code__", type(source)) if callable(source) else source)
        for part, source in sources.items()
    )
    variables = tuple(map(os.environ.get, (TOKEN, "BACKSTAY_ACTOR", SUPERVISOR, CHECKOUT)))
    settings = (agent, url, token, root, name, seconds, attested, tuple(migrations), variables)
    connected = Agent(_acquire_worker(settings, create))
    connected.worker.attester.sources = sources
    try:
        if worker:
            connected.worker.start()
    except BaseException:
        connected.close()
        raise
    return connected


def _manifest_path(given: str | Path | None) -> Path | None:
    if given is None:
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        return find_manifest(Path.cwd()) or (find_manifest(Path(script).parent) if script else None)
    path = Path(given).resolve()
    path = path / "backstay.yaml" if path.is_dir() else path
    if not path.is_file():
        raise InvalidInput(f"there is no manifest at {path}")
    return path


def migrations_done() -> list[str]:
    """Returns the migrations that `BACKSTAY_MIGRATIONS` says this process has had."""
    return sorted(os.environ.get("BACKSTAY_MIGRATIONS", "").replace(",", " ").split())


def worker_name(given: str | None = None) -> str:
    """Returns the name that was given, or else that in `BACKSTAY_WORKER`, or else the host's."""
    return checked_name(given or os.environ.get("BACKSTAY_WORKER") or socket.gethostname(), "a worker's name")


def lease_seconds(given: float | None = None) -> float:
    """Returns the length of a lease: what was given, or else `BACKSTAY_LEASE`, or else the default."""
    value = os.environ.get("BACKSTAY_LEASE") or LEASE_SECONDS if given is None else given
    try:
        if 0 < float(value) <= MAX_LEASE_SECONDS:
            return float(value)
    except ValueError:
        pass
    raise InvalidInput(f"a lease is a number of seconds above 0 and up to {MAX_LEASE_SECONDS}, not {value!r}")


def _acquire_worker(settings: Hashable, create: Callable[[], Worker]) -> Worker:
    """Returns the worker for these settings, and creates it if it isn't open. `_release_worker` gives it back."""
    with _lock:
        worker = _workers.get(settings)
        if worker is None or not _is_open(worker):
            worker = _workers[settings] = _reopened(worker, create) if worker else _added(create)
        _users[worker] += 1
        return worker


def _release_worker(worker: Worker, users: int) -> None:
    """Closes the worker if these were its last users, unless it has yet to tell the store something."""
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
    """Returns the workers that this process has open."""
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
    """Returns a new worker, as the store may have been replaced. In an outage, only the old one knows a release."""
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
