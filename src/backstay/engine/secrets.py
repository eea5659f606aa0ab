"""Keeping track of the secrets that this process has, so that they can be redacted."""

import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path

from backstay.core.redaction import KnownSecrets, Redactor, Secret, secrets_in
from backstay.core.release import Spec
from backstay.engine.secret_variables import held_at, held_by, modules_of, paths_in
from backstay.manifest.secrets import paths_named_by, settings_in

_RESCAN_SECONDS = 1.0
_MOST_FORMER_SECRETS = 32

_all_declared: set[str] = set()
_given: dict[Secret, None] = {}
_given_folders: set[Path] = set()


def add_secrets(secrets: Iterable[Secret], folder: Path | None = None) -> None:
    """Tells this process of secrets that it passes on, and of a folder whose files of secrets a child may read."""
    _given.update(dict.fromkeys(secrets))
    if folder:
        _given_folders.add(folder)


class Secrets(Redactor):
    """Redacts the secrets in the environment, in the project's files of secrets and in the release's variables.

    A call only checks that no variable was added and that no secret one changed. Everything is scanned again once a
    second, and for each error.
    """

    def __init__(self, spec: Spec | None = None) -> None:
        super().__init__((), {})
        # With no release given, it takes the credentials of every release that this process has met.
        self._declared = spec.credential_names() if spec else _all_declared
        _all_declared.update(self._declared)
        self._files = set(spec.stored_files()) if spec else set()
        self._rescan_at = 0.0
        self._environment: tuple[int, list[str], list[str | None]] = (0, [], [])
        """Its size, and the names and values of the variables that hold secrets."""
        self._module_count = 0
        self._in_modules: tuple[list[Secret], list[Path], list[Path]] = ([], [], [])
        """The secrets that the release's modules hold, their folders, and the files of secrets that they name."""

    def known(self) -> KnownSecrets:
        """The secrets whose values are known now."""
        size, names, values = self._environment
        is_current = len(os.environ) == size and list(map(os.environ.get, names)) == values
        return self._known if is_current and time.monotonic() < self._rescan_at else self._scan()

    def _known_at(self, error: BaseException | None) -> KnownSecrets:
        known = self._scan()
        at_hand = secrets_in(held_at(error)) if error else []
        return KnownSecrets([*known.secrets, *at_hand]) if at_hand else known

    def _scan(self) -> KnownSecrets:
        # Unlike a copy, this survives another thread's removing a variable meanwhile.
        environment = {name: value for name in os.environ if (value := os.environ.get(name)) is not None}
        in_environment = secrets_in(environment.items(), self._declared)
        in_modules, folders, paths = self._scan_modules()
        in_files = settings_in([Path(), *folders, *_given_folders], [*paths_named_by(environment.items()), *paths])
        found = dict.fromkeys([*in_environment, *_given, *secrets_in(in_files, self._declared), *in_modules])
        # A tool may still hold a key that has since been rotated.
        former = [secret for secret in self._known.secrets if secret not in found][:_MOST_FORMER_SECRETS]
        if (secrets := [*found, *former]) != self._known.secrets:
            self._known = KnownSecrets(secrets)
        names = list({*self._declared, *(secret.name for secret in in_environment)})
        self._environment = (len(environment), names, list(map(environment.get, names)))
        self._rescan_at = time.monotonic() + _RESCAN_SECONDS
        return self._known

    def _scan_modules(self) -> tuple[list[Secret], list[Path], list[Path]]:
        if self._files and (count := len(sys.modules)) != self._module_count:
            modules = modules_of(self._files)
            self._in_modules = (
                [secret for module, _ in modules for secret in secrets_in(held_by(module))],
                sorted({each for module, root in modules for each in (root, Path(module.__file__ or "").parent)}),
                [path for module, _ in modules for path in paths_in(module)],
            )
            self._module_count = count
        return self._in_modules
