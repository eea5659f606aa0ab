"""Starts a contained worker, and reports what it did and what was stopped."""

import os
import re
import shutil
import site
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from backstay.child_process import DEFAULT_TIMEOUT, ChildProcess
from backstay.child_process.fork_server import ForkServer
from backstay.child_process.sandbox import Sandbox, why_unavailable
from backstay.core.errors import BackstayError, InvalidInput
from backstay.core.release import Bundle
from backstay.engine.processes.release_process import ReleaseProcess
from backstay.evidence.contained.databases import OpenDatabase, ScratchDatabases
from backstay.evidence.contained.fake_api import Answer, FakeApi
from backstay.evidence.contained.guard import STAND_IN, GuardRules
from backstay.manifest.secrets import MODEL_KEYS

# All that is inherited: what it takes to start Python and find programs.
_INHERITED = ("PATH", "LANG", "LC_ALL", "TZ", "PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH", "SYSTEMROOT", "PATHEXT")
_PROXIES = ("http_proxy", "https_proxy", "all_proxy", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY")
_TRUST = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS")
# No user, no query, and no path such as a webhook's, which is itself a secret.
_BASE_URL = re.compile(r"https?://[\w.-]+(:\d+)?(/(api|rest|v\d+))*/?", re.ASCII)
_DATABASE_HINT = (
    "Give it a scratch database under databases in probes.yaml. Or add --uncontained, which lets a C driver such as "
    "psycopg reach the real one."
)


class Connections(NamedTuple):
    """Where a worker connected."""

    faked: list[str]
    """Each `HOST:PORT` that led to the fake API."""
    databases: list[str]
    """The variable of each scratch database. Those on one server can't be told apart."""


class ContainedProcess(ReleaseProcess):
    """A release's process that can change only its scratch folder, and reach only a fake API and scratch databases.

    `env` adds variables, `hosts` destinations, and `programs` what it may start. Unless it `runs_code` of the user's,
    it also works on a machine that can't contain it.
    """

    def __init__(
        self,
        bundle: Bundle,
        *,
        env: Mapping[str, str] | None = None,
        answers: Sequence[Answer] = (),
        hosts: Sequence[str] = (),
        programs: Sequence[str] = (),
        databases: ScratchDatabases | None = None,
        forks: ForkServer | None = None,
        runs_code: bool = True,
        files: dict[str, bytes] | None = None,
    ) -> None:
        super().__init__(bundle, files=files)
        self._given = dict(env or {})
        self._answers = answers
        self._programs = list(programs)
        self._source_of_databases = databases
        self._forks = forks
        self._runs_code = runs_code
        self._destinations = sorted({*hosts, *(host for t in bundle.spec.tools.values() for host in t.destinations)})
        self._stopped_by_fake: list[str] = []
        self._connections_forgotten = 0

    def _make_child(self) -> ChildProcess:
        self.api = api = FakeApi(self._destinations, self._answers, self._stopped_by_fake.append)
        self._exits.callback(api.close)
        source = self._source_of_databases
        self._databases: dict[str, OpenDatabase] = (
            self._exits.enter_context(source.open(self.scratch)) if source else {}
        )
        self._journal = self.scratch / "journal"
        self._journal.touch()
        addresses = [opened.address for opened in self._databases.values() if opened.address]
        scratch, journal = str(self.scratch), str(self._journal)
        self._rules = GuardRules(
            scratch, journal, api.port, self._destinations, self._programs, api.certificate, addresses
        )
        sandbox = Sandbox([scratch], [api.address, *addresses]) if self._runs_code or not why_unavailable() else None
        return ChildProcess(self.scratch, self._environment(), self.root, sandbox, self._forks)

    def call(self, function: str, *args: Any, timeout: float = DEFAULT_TIMEOUT) -> Any:
        """Calls the function as `ReleaseProcess.call` does. An error also names what was stopped meanwhile."""
        before = self.stopped()
        try:
            guarded = "backstay.evidence.contained.guard:guarded"
            return super().call(guarded, self._rules, function, *args, timeout=timeout)
        except BackstayError as error:
            if what := next((what for what in self.stopped() if what not in before), None):
                error.message += "" if what in error.message else f" (Backstay stopped {what})"
                error.hint = _DATABASE_HINT if what.startswith(("a connection", "a DNS lookup")) else error.hint
            raise

    def stopped(self) -> list[str]:
        """Describes each action that was stopped, even if the release's code caught the error."""
        denied = self._child.activity.stopped
        # A C driver connects to the address that Python resolved for it, which would mean nothing to a reader.
        for resolved in reversed(self._noted("resolved") if denied else ()):
            denied = [what.replace(f"{STAND_IN}:{resolved.rpartition(':')[2]}", resolved) for what in denied]
        return list(dict.fromkeys(self._noted("stopped") + denied + self._stopped_by_fake))

    def connections(self) -> Connections:
        """Lists the connections that were allowed, since the last `forget_traffic`."""
        reached = self._child.activity.reached
        faked = self._noted("connected")[self._connections_forgotten :]
        if not faked and self.api.address in reached:
            faked = ["the fake API"]
        sharing: dict[str | None, list[str]] = {}
        for name, opened in self._databases.items():
            sharing.setdefault(opened.address, []).append(name)
        return Connections(faked, [" or ".join(names) for address, names in sharing.items() if address in reached])

    def forget_traffic(self) -> None:
        """Drops the requests, and the connections to the fake API, that were made so far."""
        self.api.requests.clear()
        reached = self._child.activity.reached
        reached[:] = [address for address in reached if address != self.api.address]
        self._connections_forgotten = len(self._noted("connected"))

    def browser(self) -> list[str]:
        """Lists what the mock browser was told to do."""
        return self._noted("browser")

    def copy_in(self, source: Path, target: str) -> None:
        """Copies a folder into the checkout. The release's own files win."""
        source = source.resolve()
        for path in source.rglob("*"):
            leaves = path.is_symlink() and (path.readlink().is_absolute() or not path.resolve().is_relative_to(source))
            if leaves or (path == source / ".git" and path.is_file()):
                raise InvalidInput(
                    f"{path} leads out of the fixture, so a copy could change the original",
                    hint="Use a full clone, with no link that is absolute or leaves it.",
                )

        def copy(origin: str, destination: str) -> None:
            if not Path(destination).exists():
                shutil.copy2(origin, destination)

        shutil.copytree(source, self.root / target, symlinks=True, copy_function=copy, dirs_exist_ok=True)

    def _noted(self, kind: str) -> list[str]:
        lines = msgspec.json.Decoder(tuple[str, str]).decode_lines(self._journal.read_bytes())
        return [text for noted, text in lines if noted == kind]

    def _environment(self) -> dict[str, str]:
        home, temporary, authority = self.scratch / "home", self.scratch / "tmp", self.scratch / "authority.pem"
        home.mkdir()
        temporary.mkdir()
        keys = (name for name in os.environ if name.endswith("_API_KEY"))
        credentials = (*self._bundle.spec.credential_names(), *MODEL_KEYS, *keys)
        env = {name: os.environ[name] for name in _INHERITED if name in os.environ} | self._base_urls()
        env |= {name: f"fake-{name.lower().replace('_', '-')}" for name in credentials} | self._given
        env |= {name: opened.value for name, opened in self._databases.items()}
        env |= dict.fromkeys(("HOME", "USERPROFILE"), str(home)) | dict.fromkeys(("TMPDIR", "TEMP"), str(temporary))
        env |= dict.fromkeys(_PROXIES, f"http://{self.api.address}") | {"no_proxy": "", "NO_PROXY": ""}
        if certificate := self.api.certificate:
            authority.write_text(certificate)
            env |= dict.fromkeys(_TRUST, str(authority))
        return env | {"PYTHONUSERBASE": site.getuserbase(), "BACKSTAY_URL": str(self.scratch / "backstay.db")}

    def _base_urls(self) -> dict[str, str]:
        """Returns the variables that the release's files name and that hold a bare URL, such as `https://host/v1`."""
        return {
            name: value
            for name, value in os.environ.items()
            if _BASE_URL.fullmatch(value) and any(os.fsencode(name) in blob for blob in self._bundle.blobs.values())
        }
