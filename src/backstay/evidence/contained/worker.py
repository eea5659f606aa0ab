"""The caller's side of a contained worker."""

import os
import re
import shutil
import site
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import msgspec

from backstay.child_process import DEFAULT_TIMEOUT
from backstay.core.errors import InvalidInput
from backstay.core.release import Bundle
from backstay.engine.release_process import ReleaseProcess
from backstay.evidence.contained.fake_api import Answer, FakeApi
from backstay.evidence.contained.guard import Rules
from backstay.manifest.secrets import MODEL_KEYS

# All that is inherited: what it takes to start Python and find programs.
_INHERITED = ("PATH", "LANG", "LC_ALL", "TZ", "PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH", "SYSTEMROOT", "PATHEXT")
_PROXIES = ("http_proxy", "https_proxy", "all_proxy", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY")
_TRUST = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS")
# No user, no query, and no path such as a webhook's, which is itself a secret.
_BASE_URL = re.compile(r"https?://[\w.-]+(:\d+)?(/(api|rest|v\d+))*/?", re.ASCII)


class Contained:
    """`ReleaseProcess`, with a fake API at the release's destinations and a guard against everything else.

    `env` adds variables, and `hosts` destinations. `programs` may be started, and the guard can't see inside them.
    """

    def __init__(
        self,
        bundle: Bundle,
        *,
        env: Mapping[str, str] | None = None,
        answers: Sequence[Answer] = (),
        hosts: Sequence[str] = (),
        programs: Sequence[str] = (),
    ) -> None:
        self._bundle = bundle
        self._given = dict(env or {})
        self._answers = answers
        self._programs = list(programs)
        self._destinations = sorted({*hosts, *(host for t in bundle.spec.tools.values() for host in t.destinations)})
        self._env: dict[str, str] = {}
        self._stopped_here: list[str] = []

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.api = FakeApi(self._destinations, self._answers, self._stopped_here.append)
            stack.callback(self.api.close)
            self._process = stack.enter_context(ReleaseProcess(self._bundle, self._env))
            self.root = self._process.root
            """The checkout, and the worker's current folder."""
            self.scratch = self.root.parent
            """All that the worker may write to. It holds the checkout."""
            self._journal = self.scratch / "journal"
            self._journal.touch()
            self._env.update(self._environment())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def call(self, function: str, *args: Any, timeout: float = DEFAULT_TIMEOUT) -> Any:
        """As `ReleaseProcess.call`."""
        api = self.api
        rules = Rules(
            str(self.scratch), str(self._journal), api.port, self._destinations, self._programs, api.certificate
        )
        return self._process.call("backstay.evidence.contained.guard:guarded", rules, function, *args, timeout=timeout)

    def stopped(self) -> list[str]:
        """What was kept from happening, even if the release's code caught the error."""
        return list(dict.fromkeys(self._noted("stopped") + self._stopped_here))

    def browser(self) -> list[str]:
        """What the mock browser was told to do."""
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
        env |= dict.fromkeys(("HOME", "USERPROFILE"), str(home)) | dict.fromkeys(("TMPDIR", "TEMP"), str(temporary))
        env |= dict.fromkeys(_PROXIES, f"http://127.0.0.1:{self.api.port}") | {"no_proxy": "", "NO_PROXY": ""}
        if certificate := self.api.certificate:
            authority.write_text(certificate)
            env |= dict.fromkeys(_TRUST, str(authority))
        return env | {"PYTHONUSERBASE": site.getuserbase(), "BACKSTAY_URL": str(self.scratch / "backstay.db")}

    def _base_urls(self) -> dict[str, str]:
        """The variables that the release's files name and that hold a bare URL, as in `API_URL=https://host/v1`."""
        return {
            name: value
            for name, value in os.environ.items()
            if _BASE_URL.fullmatch(value) and any(os.fsencode(name) in blob for blob in self._bundle.blobs.values())
        }
