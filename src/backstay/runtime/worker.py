"""A worker: the releases that this process can serve, and the lease that says so."""

import atexit
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from backstay.client import EVAL_STORE
from backstay.control.leases import Renewal, renew_lease
from backstay.core.errors import BackstayError, Refused, StoreUnavailable
from backstay.core.release import Release, Spec
from backstay.core.schemas import Validator, compile_schema, defaults_of
from backstay.core.workers import Attestation
from backstay.engine.ids import new_id
from backstay.engine.io import Io, T
from backstay.engine.operations import Backend, HotOperation, Request
from backstay.engine.releases import get_release
from backstay.engine.secrets import Secrets
from backstay.engine.worker_drift import FILES
from backstay.manifest.checkout import digests_of
from backstay.runtime.attesting import Attester
from backstay.runtime.live_files import CHECKOUT, SUPERVISOR, DriftWatch, LiveFiles, ask_supervisor
from backstay.runtime.outbox import Outbox
from backstay.store.commits import Committer
from backstay.store.dialect import QUICK_FAILURE
from backstay.store.restores import era_of

log = logging.getLogger("backstay")

_RETRY_SECONDS = 0.25
_CLOSING_SECONDS = 5.0


class Served:
    """A release, with what each of its runs would otherwise work out again."""

    def __init__(self, release: Release) -> None:
        self.release = release
        self.secrets = Secrets(release.spec)

    @cached_property
    def defaults(self) -> dict[str, dict[str, Any]]:
        return {name: defaults_of(tool.schema) for name, tool in self.release.spec.tools.items()}

    @cached_property
    def state_schema(self) -> "Validator | None":
        schema = self.release.spec.contract.state.schema
        return None if schema is None else compile_schema(schema)


class Worker:
    def __init__(self, backend: Backend, attester: Attester, name: str, lease: float) -> None:
        self.backend = backend
        self.attester = attester
        self.name = name
        self.lease = lease
        self.sends_writes = not os.environ.get(EVAL_STORE)
        self._loaded: dict[str, Spec] = {}
        self.holds: str | None = None
        self._releases: dict[str, Served] = {}
        # `backstay exec` watches every file of its checkout, and speaks for the process that runs in it.
        self._supervisor = os.environ.get(SUPERVISOR)
        self._is_in_checkout = bool(self._supervisor) and os.environ.get(CHECKOUT) == str(attester.root)
        self.committer = Committer(self._record_drift)
        """Concurrent writes share one look at the disk, which begins after each has asked."""
        self._become_a_new_worker()
        _workers.add(self)

    def _become_a_new_worker(self) -> None:
        """Also in a forked child, which leaves the lease and the outbox to its parent."""
        self.id = new_id()
        self._lock = threading.RLock()
        self._reset()

    def _reset(self) -> None:
        self.outbox = Outbox(self.backend)
        self.started = self._is_starting = False
        self.leased_until = 0.0
        """By the monotonic clock, how long the store surely counts it as alive."""
        self._stopping = threading.Event()
        self._attested: Attestation | None = None
        self._latest = Renewal(False, 0, None, None, [])
        self._watches: dict[str, DriftWatch | None] = {}

    @property
    def serves(self) -> tuple[str, ...]:
        """The releases that it has loaded, and that still fit its environment."""
        return tuple(release for release, spec in self._loaded.copy().items() if self.attester.fits(spec))

    def start(self) -> None:
        """Take a lease and load the live releases, unless that is done."""
        if self.started:
            return
        with self._lock:
            # Loading a tool imports its module, which may call `connect` in its turn.
            if self.started or self._is_starting:
                return
            self._is_starting = True
            try:
                self._renew()
                self._follow_the_active_release()
            finally:
                self._is_starting = False
            self.started = True
            threading.Thread(target=self._keep_lease, name="backstay-lease", daemon=True).start()

    def served(self, release_id: str) -> Served:
        if (served := self._releases.get(release_id)) is None:
            served = self._releases[release_id] = Served(self.backend.call(get_release, release_id))
        return served

    async def perform_twice(
        self,
        io: Io,
        operation: HotOperation[Request, T],
        request: Request,
        repeat: Callable[[Request], Request] | None = None,
    ) -> T:
        """A connection that died while idle fails once, and asking again reads back a commit whose answer was lost.

        The first request may yet be carried out, after the second. `repeat` makes the second, and can provide for that.
        """
        began = time.monotonic()
        try:
            return await self.backend.perform(io, operation, request)
        except StoreUnavailable:
            if time.monotonic() - began > QUICK_FAILURE:
                raise
            return await self.backend.perform(io, operation, repeat(request) if repeat else request)

    def has_live_files(self, release_id: str) -> bool:
        """If so, a write first asks `committer` to look at them."""
        return bool(self._supervisor or self._watch(release_id))

    def check(self, release_id: str) -> None:
        """Loads the release, or raises `Refused` naming each component that differs here."""
        if problems := self._load(release_id):
            with suppress(BackstayError):
                self._renew()
            raise Refused(
                f"this worker can't serve {release_id}: "
                + "; ".join(f"{component}: {why}" for component, why in problems.items()),
                hint=f"Restart it on that release's files; `backstay release checkout {release_id} DIR` writes them.",
                details={"release": release_id, "components": problems},
            )

    def is_behind(self, epoch: int) -> bool:
        return epoch > self._latest.epoch

    def catch_up(self) -> None:
        """Renews now, so that `status` names the release that new work runs under."""
        with self._lock, suppress(BackstayError):
            self._renew()
            self._follow_the_active_release()

    def _load(self, release_id: str) -> dict[str, str]:
        if release_id in self.serves:
            return {}
        problems = self.attester.mismatches(self.served(release_id).release)
        if not problems:
            self._loaded[release_id] = self.served(release_id).release.spec
        return problems

    def _watch(self, release_id: str) -> DriftWatch | None:
        """Code is held as it was loaded, and prompts come from the release. Any other file is read from disk."""
        if release_id not in self._watches:
            spec, root = self.served(release_id).release.spec, self.attester.root
            data = {path: digest for path, digest in spec.files.items() if not path.endswith(".py")}
            watch = None
            if (data or spec.runtime.watch) and not self._is_in_checkout:
                files = LiveFiles(root, data, spec.runtime.watch, list(digests_of(spec)))
                advice = f"in {root} on {self.name}; put that back, or release it and restart the worker"
                watch = DriftWatch(self.backend, release_id, FILES + self.id, files, advice)
            self._watches.setdefault(release_id, watch)
        return self._watches[release_id]

    def _record_drift(self, releases: Sequence[str]) -> Sequence[str]:
        """Before a write is cleared, so that an edit made just before it counts."""
        if self._supervisor:
            ask_supervisor(self._supervisor)
        for release in set(releases):
            if (watch := self._watch(release)) and watch.check():
                self._renew()
                watch.check(again=True)
                self.outbox.filled.set()
        return releases

    def _look_for_drift(self, *, renewed: bool) -> bool:
        """Whether the active release or the canary has any, which is then looked at often to see it end."""
        found = False
        for release in self._loaded.copy():
            is_live = release in (self._latest.active, self._latest.canary)
            if (watch := self._watch(release)) and (is_live or watch.reported is not None):
                found |= watch.check(again=renewed) and is_live
        return found

    def _follow_the_active_release(self) -> None:
        latest = self._latest
        live = [release for release in (latest.active, latest.canary) if release and not self._load(release)]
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
            self._attested = attestation
            if era_of(self._latest.epoch) != era:
                self._releases, self._loaded = {}, {}

    def _keep_lease(self) -> None:
        outbox, stopping = self.outbox, self._stopping
        renew_at = time.monotonic() + self.lease / 3
        drifted = False
        while True:
            outbox.filled.wait(_RETRY_SECONDS if outbox or drifted else max(renew_at - time.monotonic(), 0))
            outbox.filled.clear()
            if stopping.is_set():
                return
            try:
                outbox.flush()
                if renewed := time.monotonic() >= renew_at:
                    renew_at = time.monotonic() + self.lease / 3
                    with self._lock:
                        if not stopping.is_set():
                            self._renew()
                            self._follow_the_active_release()
                if not stopping.is_set():
                    drifted = self._look_for_drift(renewed=renewed)
            except Exception as error:
                log.warning("worker %s could not renew its lease: %s", self.name, error)

    def has_reported_all(self) -> bool:
        """Try once to deliver what the ledger lacks, and return whether nothing is left."""
        return self.outbox.flush()

    def disconnect(self) -> None:
        """Close the worker, and give up its files and connections."""
        self.close()
        self.attester.loader.close()
        self.backend.close()

    def close(self) -> None:
        """Deliver what the ledger still lacks, and end the lease. The next run starts it again."""
        with self._lock:
            if not self.started:
                return
            self._stopping.set()
            self.leased_until = 0.0
            self.outbox.filled.set()
            give_up_at = time.monotonic() + _CLOSING_SECONDS
            while not self.outbox.flush():
                if time.monotonic() > give_up_at:
                    log.error("the ledger never got %d reports; their effects will be UNKNOWN", len(self.outbox))
                    break
                time.sleep(_RETRY_SECONDS)
            else:
                with suppress(BackstayError):
                    self.backend.call(renew_lease, self.id, self.name, 0, self.holds)
            self._reset()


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
