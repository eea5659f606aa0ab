"""What a worker says about itself."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from backstay.core.canonical import digest_bytes
from backstay.core.errors import InvalidInput
from backstay.core.release import Environment, Release, Spec
from backstay.core.workers import Attestation, environment_mismatches, pinned_packages
from backstay.engine.loading import CodeLoader
from backstay.manifest.text import read_stored_form


class Attester:
    def __init__(
        self, root: Path, stored: Callable[[str], bytes], environment: Environment, migrations: Sequence[str]
    ) -> None:
        self.root = root
        self.loader = CodeLoader(root, stored)
        self.environment = environment
        self._migrations = sorted(migrations)
        self._refusals: dict[str, dict[str, str]] = {}
        self._on_disk: dict[str, tuple[tuple[int, int], str]] = {}

    def mismatches(self, release: Release) -> dict[str, str]:
        """Loads the release. By component, why this process can't serve it."""
        own = Attestation(environment=self.environment, migrations=self._migrations)
        problems = self.loader.mismatches(release.spec) | environment_mismatches(own, release.spec)
        self._refusals = {digest: why for digest, why in self._refusals.items() if digest != release.digest}
        if problems:
            self._refusals[release.digest] = problems
        return problems

    def attestation(self, specs: Iterable[Spec]) -> Attestation:
        """Enough to tell, with no import, which of these releases it could serve."""
        specs = list(specs)
        loaded = self.loader.attest()
        paths = {path for spec in specs for path in spec.stored_files()}
        packages = {name for spec in specs for _, name, _ in pinned_packages(spec)}
        credentials = {name for spec in specs for tool in spec.tools.values() for name in tool.credentials}
        facts = self.loader.runtime_facts(packages)
        return Attestation(
            files={path: loaded.get(path) or self._digest_on_disk(path) for path in sorted(paths)},
            python=facts.python,
            packages={name: facts.packages.get(name) or "" for name in sorted(packages)},
            environment=self.environment,
            migrations=self._migrations,
            credentials=sorted(name for name in credentials if os.environ.get(name)),
            refusals=self._refusals,
        )

    def _digest_on_disk(self, path: str) -> str:
        try:
            stat = (self.root / path).stat()
            version = (stat.st_ctime_ns, stat.st_size)
            if self._on_disk.get(path, (None,))[0] != version:
                self._on_disk[path] = (version, digest_bytes(read_stored_form(self.root / path)))
        except (OSError, InvalidInput):
            return ""
        return self._on_disk[path][1]
