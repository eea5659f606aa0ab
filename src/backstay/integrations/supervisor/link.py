"""The supervisor's side of the store. It has threads of its own, so a store that hangs holds up no signal."""

import platform
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from backstay.control.following import Following, follow_release
from backstay.control.leases import Renewal, renew_lease
from backstay.core.errors import BackstayError
from backstay.core.release import Bundle, Environment, Release
from backstay.core.runs import Place
from backstay.core.workers import Attestation, pinned_packages
from backstay.engine.ids import new_id
from backstay.engine.operations import Backend
from backstay.engine.releases import get_bundle, get_release
from backstay.engine.worker_drift import EXEC
from backstay.integrations.supervisor.checkout import Checkout, Contents, contents_of
from backstay.integrations.supervisor.command import Command
from backstay.integrations.supervisor.places import places_of
from backstay.manifest.checkout import checkout
from backstay.manifest.packages import installed_version
from backstay.runtime.agent import migrations_done
from backstay.runtime.live_files import DriftWatch

_POLL_SECONDS = 0.25
_CLOSING_SECONDS = 3.0


@dataclass(frozen=True)
class Running:
    release: str
    environment: Environment
    watch: DriftWatch


class Link:
    def __init__(
        self, backend: Backend, command: Command, name: str, lease: float, canary: bool, say: Callable[[str], None]
    ) -> None:
        self.id = new_id()
        self.backend = backend
        self.running: Running | None = None
        self.latest: tuple[Following, Bundle | None] = (Following(None, None), None)
        """With the files of its target, so that a switch needs nothing more from the store."""
        self._command = command
        self._name = name
        self._lease = lease
        self._canary = canary
        self._say = say
        self.place = Place(name)
        self._releases: dict[str, Release] = {}
        self._available: dict[str, frozenset[str]] = {}
        self._left: list[DriftWatch] = []
        self._renew_at = 0.0
        self._renewed_for: Running | None = None
        self._attested: Attestation | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._keep_up, name="backstay-exec", daemon=True)

    @property
    def following(self) -> Following:
        return self.latest[0]

    def start(self) -> None:
        """The first look is made here, so that a store which can't be reached is an error."""
        self._look()
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(_CLOSING_SECONDS)

    def released(self) -> Contents:
        """What the recent releases hold."""
        return contents_of(release.spec for release in list(self._releases.values()))

    def began(self, running: Checkout, environment: Environment) -> None:
        advice = (
            f"in {running.root} on {self._name}; in {self._command.project}, `backstay drift capture --reason TEXT` "
            "makes that a candidate, and `backstay drift restore` undoes it"
        )
        watch = DriftWatch(self.backend, running.about.release, EXEC + self.id, running.files, advice)
        self.place = Place(self._name, environment.workspace)
        self.running = Running(running.about.release, environment, watch)

    def ended(self) -> None:
        running, self.running = self.running, None
        if running:
            running.watch.abandon()
            self._left.append(running.watch)

    def before_call(self, running: Running) -> None:
        """Any drift is on record when this returns."""
        if running.watch.check():
            self._lease_as(running.release, self._attested)
            running.watch.check(again=True)

    def _keep_up(self) -> None:
        is_down = False
        while not self._stopping.wait(_POLL_SECONDS):
            try:
                self._look()
                if is_down:
                    self._say("the store answers again")
                is_down = False
            except Exception as error:
                if not is_down:
                    cause = error.message if isinstance(error, BackstayError) else repr(error)
                    self._say(f"carrying on without the store: {cause}")
                is_down = True
        with suppress(BackstayError):
            self._end_what_was_left()
            self.backend.call(renew_lease, self.id, self._name, 0)

    def _look(self) -> None:
        running = self.running
        release = running.release if running else None
        due = time.monotonic() >= self._renew_at or running is not self._renewed_for
        if due:
            self._renew(running)
        self._end_what_was_left()
        if running:
            before = running.watch.reported
            running.watch.check(again=due)
            if running.watch.reported != before:
                found = running.watch.reported
                self._say(
                    f"{release} has drifted, so its writes are blocked: {found}" if found else "the drift is over"
                )
        following = self.backend.call(follow_release, release, self.place, self._canary)
        earlier, bundle = self.latest
        if following.target and following.target != earlier.target:
            self._release(following.target)
            bundle = self.backend.call(get_bundle, following.target)
        self.latest = following, bundle

    def _end_what_was_left(self) -> None:
        """Takes back the drift of each checkout that is no longer in use. If the store is down, it is tried again."""
        while self._left:
            self._left[0].check()
            self._left.pop(0)

    def _renew(self, running: Running | None) -> None:
        release = running.release if running else None
        renewal = self._lease_as(release)
        attestation = self._attestation(running, [self._release(other) for other in renewal.relevant])
        if attestation != self._attested or not renewal.known:
            self._lease_as(release, attestation)
        self._attested = attestation
        self._renew_at, self._renewed_for = time.monotonic() + self._lease / 3, running

    def _lease_as(self, release: str | None, attestation: Attestation | None = None) -> Renewal:
        return self.backend.call(renew_lease, self.id, self._name, self._lease, release, attestation)

    def _release(self, release_id: str) -> Release:
        if release_id not in self._releases:
            self._releases[release_id] = self.backend.call(get_release, release_id)
        return self._releases[release_id]

    def _attestation(self, running: Running | None, releases: list[Release]) -> Attestation:
        """It names no files, since it can have any release's."""
        refusals: dict[str, dict[str, str]] = {}
        credentials: set[str] = set()
        for release in releases:
            component = "files"
            try:
                self._command.arguments(release.id, release.spec)
                component = "environment"
                credentials |= release.spec.credential_names() & self._variables_for(release)
            except BackstayError as error:
                refusals[release.digest] = {component: error.message}
        same_python = self._command.uses_this_python()
        packages = {name for release in releases for _, name, _ in pinned_packages(release.spec) if same_python}
        return Attestation(
            python=platform.python_version() if same_python else "",
            packages={name: installed_version(name) or "" for name in sorted(packages)},
            environment=running.environment if running else Environment(),
            migrations=migrations_done(),
            credentials=sorted(credentials),
            refusals=refusals,
            supervises=True,
        )

    def _variables_for(self, release: Release) -> frozenset[str]:
        """Raises if the release can't run here. Only then, or if a variable is lacking, is it worked out again."""
        known = self._available.get(release.id)
        if known is None or not known.issuperset(release.spec.runtime.credentials):
            with TemporaryDirectory(prefix="backstay-") as scratch:
                if release.spec.runtime.openclaw:
                    checkout(self.backend.call(get_bundle, release.id), Path(scratch))
                known = places_of(release.spec, self._command.project, Path(scratch)).available
            self._available[release.id] = known
        return known
