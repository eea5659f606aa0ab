"""A worker: the releases that this process can serve, and the lease that tells the store so."""

import atexit
import logging
import os
import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import cached_property
from typing import Any

from backstay.client import EVAL_STORE
from backstay.control.leases import Renewal, renew_lease
from backstay.core.errors import BackstayError, Refused, StoreUnavailable
from backstay.core.offline import OfflineRecord
from backstay.core.release import Release, Spec, Tool
from backstay.core.schemas import Validator, compile_schema, defaults_of
from backstay.core.snapshot import Snapshot
from backstay.core.workers import Attestation, by_problem
from backstay.engine.drift import FILES
from backstay.engine.operations import Backend, new_id
from backstay.engine.releases import get_release
from backstay.engine.secrets import Secrets
from backstay.manifest.checkout import digests_of
from backstay.runtime.attesting import Attester
from backstay.runtime.live_files import CHECKOUT, SUPERVISOR, DriftWatch, LiveFiles, ask_supervisor
from backstay.runtime.outage import Backlog, GuardedBackend, LastKnown, Outbox
from backstay.store.backups import era_of
from backstay.store.commits import Committer

log = logging.getLogger("backstay")

_RETRY_SECONDS = 0.25
_CLOSING_SECONDS = 5.0


class ServedRelease:
    """A release, with what each of its runs would otherwise work out again."""

    def __init__(self, release: Release) -> None:
        self.release = release
        self.secrets = Secrets(release.spec)

    @cached_property
    def tools(self) -> dict[str, tuple[Tool, float, dict[str, Any]]]:
        """Each tool by its name, with its timeout and its schema's defaults."""
        spec = self.release.spec
        return {name: (tool, spec.timeout_of(name), defaults_of(tool.schema)) for name, tool in spec.tools.items()}

    @cached_property
    def state_schema(self) -> "Validator | None":
        """The validator of saved state, if the release has a schema for it."""
        schema = self.release.spec.contract.state.schema
        return None if schema is None else compile_schema(schema)


class Worker:
    """Loads releases, keeps its lease alive in a thread, and watches the releases' data files for drift."""

    def __init__(self, backend: Backend, attester: Attester, name: str, lease: float) -> None:
        self.backend = backend
        self.attester = attester
        self.name = name
        self.lease = lease
        self.sends_writes = not os.environ.get(EVAL_STORE)
        self._loaded: dict[str, Spec] = {}
        self.cannot_serve: tuple[str, ...] = ()
        """The releases that it last failed to load. Each renewal of the lease tries those that take work again."""
        self.holds: str | None = None
        self._releases: dict[str, ServedRelease] = {}
        self.last_known = LastKnown()
        # `backstay exec` watches every file of its checkout, and speaks for the process that runs in it.
        self._supervisor = os.environ.get(SUPERVISOR)
        self._is_in_checkout = bool(self._supervisor) and os.environ.get(CHECKOUT) == str(attester.root)
        self.committer = Committer(self._record_drift)
        """Concurrent writes share one look at the disk, which begins after each has asked."""
        self._become_a_new_worker()
        _workers.add(self)

    def _become_a_new_worker(self) -> None:
        """Takes a new id. A forked child does so too, and leaves the lease and the outbox to its parent."""
        self.id = new_id()
        self._lock = threading.RLock()
        self._reset()

    def _reset(self) -> None:
        self.store = GuardedBackend(self.backend, self._refresh, self._deliver_backlog)
        """What runs use, so that none waits for a store that is known to be down."""
        self.outbox = Outbox(self.store)
        self._backlog = Backlog()
        self.offline_turns: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        """By run, the latest turn to begin here, if it has yet to reach the store."""
        self.started = self._is_starting = False
        self.leased_until = 0.0
        """By the monotonic clock, how long the store surely counts it as alive."""
        self._renew_at = 0.0
        self._stopping = threading.Event()
        self._attested: Attestation | None = None
        self._latest = Renewal(False, 0, None, None, [])
        self._watches: dict[str, DriftWatch | None] = {}

    @property
    def serves(self) -> tuple[str, ...]:
        """The releases that it has loaded, and that still fit its environment."""
        return tuple(release for release, spec in self._loaded.copy().items() if self.attester.fits(spec))

    @property
    def serving(self) -> list[str]:
        """The releases that take new work, as of the last renewal, the most preferred first."""
        latest = self._latest
        return [release for release in (latest.active, latest.canary, *latest.outgoing) if release]

    def start(self, outage: StoreUnavailable | None = None) -> None:
        """Takes a lease and loads the live releases, once. In an outage it goes on with those that it knows."""
        if self.started:
            return
        with self._lock:
            # Loading a tool imports its module, which may call `connect` in its turn.
            if self.started or self._is_starting:
                return
            self._is_starting = True
            try:
                if outage is None:
                    self._refresh()
            except StoreUnavailable as error:
                outage = error
            finally:
                self._is_starting = False
            if outage:
                self.offline_snapshot(outage)
            self.started = self.store.is_watching = True
            if outage:
                self.store.note_failure(outage, time.monotonic())
            threading.Thread(target=self._keep_lease, name="backstay-lease", daemon=True).start()

    def served(self, release_id: str) -> ServedRelease:
        """Returns a release, which is fetched from the store only once."""
        if (served := self._releases.get(release_id)) is None:
            served = self._releases[release_id] = ServedRelease(self.backend.call(get_release, release_id))
        return served

    def offline_snapshot(self, outage: StoreUnavailable) -> Snapshot:
        """Returns what reads are judged by during this outage, or raises it if they may not go on."""

        def spec_of(release: str) -> Spec | None:
            served = self._releases.get(release)
            return served.release.spec if served else None

        return self.last_known.snapshot(outage, spec_of, self._backlog.waiting_since)

    def record_later(self, record: OfflineRecord) -> None:
        """Has the record delivered in the background, once the store is back."""
        self._backlog.add(record)
        self.store.start_recovery()

    def _deliver_backlog(self) -> bool:
        if not self._backlog:
            return False
        # The outbox may have to leave a run before a turn of it can be recorded as finished.
        self.outbox.flush()
        self._backlog.deliver_some(self.backend, self.id)
        return True

    def has_live_files(self, release_id: str) -> bool:
        """Says whether the release has files that may drift. If so, a write first has `committer` look at them."""
        return bool(self._supervisor or self._watch(release_id))

    def check(self, release_id: str) -> None:
        """Loads the release, or raises `Refused` naming each component that differs here."""
        if problems := self.load(release_id):
            with suppress(BackstayError):
                self._renew()
            raise Refused(
                f"this worker can't serve {release_id}: "
                + "; ".join(f"{component}: {why}" for component, why in by_problem(problems).items()),
                hint="If this code is new, release it: `backstay ship`. Otherwise restart the worker on that release's "
                f"files; `backstay release checkout {release_id} DIR` writes them.",
                details={"release": release_id, "components": problems, "cause": "code"},
            )

    def is_behind(self, epoch: int) -> bool:
        """Says whether the worker has yet to hear of this epoch."""
        return epoch > self._latest.epoch

    def catch_up(self) -> None:
        """Renews the lease now, so that `status` names the release that new work runs under."""
        with suppress(BackstayError):
            self._refresh()

    def renew_soon(self) -> None:
        """Has the lease renewed in the background, since a refusal shows that the worker's rules may be old."""
        self._renew_at = 0.0
        self.outbox.filled.set()

    def _refresh(self) -> None:
        stopping = self._stopping
        with self._lock:
            if stopping.is_set() or not (self.started or self._is_starting):
                return
            began = time.monotonic()
            try:
                self._renew()
                self._follow_releases()
            except StoreUnavailable as error:
                self.store.note_failure(error, began)
                raise

    def load(self, release_id: str) -> dict[str, str]:
        """Loads the release. Returns why this process can't serve each component, if there are any such."""
        release = self.served(release_id).release
        problems = {} if release_id in self.serves else self.attester.mismatches(release)
        if not problems:
            self._loaded[release_id] = release.spec
        others = tuple(other for other in self.cannot_serve if other != release_id)
        self.cannot_serve = (*others, release_id) if problems else others
        return problems

    def _watch(self, release_id: str) -> DriftWatch | None:
        """Returns the watch on a release's data files. Code and prompts need none, since they aren't read from disk."""
        watches = self._watches
        if release_id not in watches:
            spec, root = self.served(release_id).release.spec, self.attester.root
            data = self.attester.data_files(spec)
            watch = None
            if (data or spec.runtime.watch) and not self._is_in_checkout:
                files = LiveFiles(root, data, spec.runtime.watch, list(digests_of(spec)))
                advice = f"in {root} on {self.name}; put that back, or release it and restart the worker"
                watch = DriftWatch(self.backend, release_id, FILES + self.id, files, advice)
            watches.setdefault(release_id, watch)
        return watches[release_id]

    def _record_drift(self, releases: Sequence[str]) -> Sequence[str]:
        """Looks at the files of these releases before their writes are cleared, so that a recent edit counts."""
        if self._supervisor:
            ask_supervisor(self._supervisor)
        for release in set(releases):
            if (watch := self._watch(release)) and watch.check():
                self._renew()
                watch.check(again=True)
                self.outbox.filled.set()
        return releases

    def _look_for_drift(self, *, renewed: bool) -> bool:
        """Says whether a release that takes work has drifted. It is then looked at often, to see the drift end."""
        found = False
        for release in self._loaded.copy():
            is_live = release in self.serving
            if (watch := self._watch(release)) and (is_live or watch.reported is not None):
                found |= watch.check(again=renewed) and is_live
        return found

    def _follow_releases(self) -> None:
        live = [release for release in self.serving if not self.load(release)]
        holds = next(iter(live), self.holds)
        changed, self.holds = holds != self.holds, holds
        if changed or self._attestation() != self._attested:
            self._renew()

    def _attestation(self) -> Attestation:
        return self.attester.attestation(self.served(release).release.spec for release in self._latest.relevant)

    def _renew(self) -> None:
        with self._lock:
            attestation = self._attestation()
            news = None if self._latest.known and attestation == self._attested else attestation
            era = era_of(self._latest.epoch)
            asked_at = time.monotonic()
            self._latest = self.backend.call(renew_lease, self.id, self.name, self.lease, self.holds, news)
            self.leased_until = asked_at + self.lease
            self.last_known.learn(self._latest.rules, asked_at)
            self._attested = attestation
            if era_of(self._latest.epoch) != era:
                # The store was restored, so an id may now name another release.
                self._releases, self._loaded, self._watches, self.cannot_serve = {}, {}, {}, ()

    def _next_renewal(self) -> float:
        return time.monotonic() + min(self.lease / 3, self.last_known.longest_silence)

    def _keep_lease(self) -> None:
        outbox, stopping, store = self.outbox, self._stopping, self.store
        self._renew_at = self._next_renewal()
        drifted = False
        while True:
            is_busy = outbox or outbox.repeating or drifted or store.error
            outbox.filled.wait(_RETRY_SECONDS if is_busy else max(self._renew_at - time.monotonic(), 0))
            outbox.filled.clear()
            if stopping.is_set():
                return
            if store.error:
                # Each probe of the store is a renewal.
                continue
            try:
                outbox.flush()
                if renewed := time.monotonic() >= self._renew_at:
                    self._renew_at = self._next_renewal()
                    self._refresh()
                outbox.repeat_due()
                if not stopping.is_set():
                    drifted = self._look_for_drift(renewed=renewed)
            except Exception as error:
                log.warning("worker %s could not renew its lease: %s", self.name, error)

    def has_reported_all(self) -> bool:
        """Tries once to deliver the outbox, and says whether the store is up and lacks nothing."""
        return self.outbox.flush() and not self._backlog and not self.store.error

    def disconnect(self) -> None:
        """Closes the worker, and gives up its files and connections."""
        self.close()
        self.attester.loader.close()
        self.backend.close()

    def close(self) -> None:
        """Delivers what the ledger still lacks, and ends the lease. The next run starts the worker again."""
        if not self.started:
            return
        self._wait_for_reports()
        store, stopping = self.store, self._stopping
        is_down = store.error is not None
        stopping.set()
        store.close()
        self.outbox.filled.set()
        # A probe of a frozen store holds the lock, and the process must be able to exit.
        with nullcontext() if is_down else self._lock:
            if self._stopping is stopping:
                self._reset()
                with suppress(BackstayError):
                    if not is_down:
                        self.backend.call(renew_lease, self.id, self.name, 0, self.holds)

    def _wait_for_reports(self) -> None:
        give_up_at, left = time.monotonic() + _CLOSING_SECONDS, len(self._backlog)
        while not self.outbox.flush() or self._backlog:
            if len(self._backlog) < left:
                give_up_at, left = time.monotonic() + _CLOSING_SECONDS, len(self._backlog)
            if time.monotonic() > give_up_at:
                if self.outbox:
                    log.error("the ledger never got %d reports; their effects will be UNKNOWN", len(self.outbox))
                if left:
                    log.error("the ledger never got %d records of turns and reads during the outage", left)
                return
            time.sleep(_RETRY_SECONDS)


_workers: "weakref.WeakSet[Worker]" = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for worker in list(_workers):
        worker.close()


def _leave_the_leases_to_the_parent() -> None:
    for worker in list(_workers):
        worker._become_a_new_worker()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_the_leases_to_the_parent)
