"""All that `backstay exec` asks and tells the store. It has its own thread, so a store that hangs delays no signal."""

import platform
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from backstay.control.leases import ReleaseTarget, Renewal, end_process, follow_release, renew_lease
from backstay.core.errors import BackstayError
from backstay.core.release import Bundle, Environment, Release
from backstay.core.runs import Place
from backstay.core.workers import Attestation, pinned_packages
from backstay.engine.drift import EXEC
from backstay.engine.operations import Backend, new_id
from backstay.engine.releases import get_bundle, get_release
from backstay.integrations.supervisor.checkout import Contents, ServingFolder, contents_of
from backstay.integrations.supervisor.launch import ProcessSetup, SupervisedCommand, process_setup
from backstay.manifest.checkout import checkout
from backstay.manifest.modules import installed_version
from backstay.runtime.agent import migrations_done
from backstay.runtime.live_files import DriftWatch

_POLL_SECONDS = 0.25
_CLOSING_SECONDS = 3.0


@dataclass(eq=False)
class Installation:
    """A release that is checked out and ready to run. A process that crashes is started on the same one."""

    checkout: ServingFolder
    setup: ProcessSetup
    watch: DriftWatch
    connects: bool = False
    """A process on it has connected to Backstay."""
    says_ready: bool = False
    """A process on it has called `agent.ready()`."""

    @property
    def release(self) -> str:
        """The release's id."""
        return self.checkout.info.release


@dataclass(frozen=True)
class StoreView:
    """One answer of the store."""

    releases: ReleaseTarget
    bundle: Bundle | None
    """The files of the target, so that a change of release needs nothing more from the store."""
    asked_at: float


class ReleaseWatcher:
    """Holds the lease of `backstay exec`, reports drift, and polls for the release to run."""

    def __init__(
        self,
        backend: Backend,
        command: SupervisedCommand,
        name: str,
        lease: float,
        canary: bool,
        say: Callable[[str], None],
    ) -> None:
        self.id = new_id()
        self.backend = backend
        self.place = Place(name)
        self.view = StoreView(ReleaseTarget(None, None), None, 0.0)
        self._command = command
        self._name = name
        self._lease = lease
        self._canary = canary
        self._say = say
        self._running: Installation | None = None
        self._installations: list[Installation] = []
        self._processes: list[str] = []
        self._pending: list[Callable[[], object]] = []
        """Reports that the store has yet to get. If it is down, they are tried again."""
        self._releases: dict[str, Release] = {}
        self._available: dict[str, frozenset[str]] = {}
        self._renew_at = 0.0
        self._renewed_for: Installation | None = None
        self._attested: Attestation | None = None
        self._is_stopping = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._keep_polling, name="backstay-exec", daemon=True)

    def start(self) -> None:
        """Polls once here, so that a store which can't be reached is an error, and then in the background."""
        self._poll()
        self._thread.start()

    def stop(self) -> None:
        """Ends the lease, unless the store takes too long."""
        self._is_stopping = True
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join(_CLOSING_SECONDS)

    def poll_now(self) -> None:
        """Has the next poll begin at once."""
        self._wake.set()

    def released(self) -> Contents:
        """Returns the content of the recent releases."""
        return contents_of(release.spec for release in list(self._releases.values()))

    def watch(self, checkout: ServingFolder, setup: ProcessSetup) -> Installation:
        """Starts to watch a checkout for drift."""
        advice = (
            f"in {checkout.root} on {self._name}; in {self._command.project}, `backstay drift capture --reason TEXT` "
            "makes that a candidate, and `backstay drift restore` undoes it"
        )
        watch = DriftWatch(self.backend, checkout.info.release, EXEC + self.id, checkout.files, advice)
        installation = Installation(checkout, setup, watch)
        self._installations.append(installation)
        return installation

    def unwatch(self, installation: Installation) -> None:
        """Stops watching a checkout, and takes back its drift."""
        self._installations.remove(installation)
        installation.watch.abandon()
        self._pending.append(installation.watch.check)

    def set_running(self, installation: Installation | None) -> None:
        """Names the release that the lease is held under, and that `view` describes."""
        if installation:
            self.place = Place(self._name, installation.setup.environment.workspace)
        self._running = installation
        self.poll_now()

    def process_started(self, address: str) -> None:
        """Adds a process to those that `view` describes."""
        self._processes.append(address)

    def process_ended(self, address: str) -> None:
        """Ends the leases of a process's workers, which a signal gives no time to do so themselves."""
        self._processes.remove(address)
        self._pending.append(lambda: self.backend.call(end_process, address))
        self.poll_now()

    def record_drift(self, installation: Installation) -> None:
        """Looks at the files now. Any drift is on record when this returns."""
        if installation.watch.check():
            self._lease_as(self._running.release if self._running else None, self._attested)
            installation.watch.check(again=True)

    def _keep_polling(self) -> None:
        is_down = False
        while True:
            self._wake.wait(_POLL_SECONDS)
            self._wake.clear()
            if self._is_stopping:
                break
            try:
                self._poll()
                if is_down:
                    self._say("the store answers again")
                is_down = False
            except Exception as error:
                if not is_down:
                    cause = error.message if isinstance(error, BackstayError) else repr(error)
                    self._say(f"carrying on without the store: {cause}")
                is_down = True
        with suppress(BackstayError):
            self._send_pending()
            self.backend.call(renew_lease, self.id, self._name, 0)

    def _poll(self) -> None:
        asked_at, running = time.monotonic(), self._running
        due = asked_at >= self._renew_at or running is not self._renewed_for
        if due:
            self._renew(running)
        self._send_pending()
        for installation in list(self._installations):
            before = installation.watch.reported
            installation.watch.check(again=due)
            if (found := installation.watch.reported) != before:
                drifted = f"{installation.release} has drifted, so its writes are blocked: {found}"
                self._say(drifted if found else "the drift is over")
        release = running.release if running else None
        releases = self.backend.call(follow_release, release, self.place, self._canary, tuple(self._processes))
        bundle = self.view.bundle
        if releases.target and releases.target != self.view.releases.target:
            self._release(releases.target)
            bundle = self.backend.call(get_bundle, releases.target)
        self.view = StoreView(releases, bundle, asked_at)

    def _send_pending(self) -> None:
        while self._pending:
            self._pending[0]()
            self._pending.pop(0)

    def _renew(self, running: Installation | None) -> None:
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

    def _attestation(self, running: Installation | None, releases: list[Release]) -> Attestation:
        """The attestation names no files, since `exec` can check out any release."""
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
            environment=running.setup.environment if running else Environment(),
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
                known = process_setup(release.spec, self._command.project, Path(scratch)).available
            self._available[release.id] = known
        return known
