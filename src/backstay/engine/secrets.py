"""Finds the secrets that this process has, so that they can be redacted.

It also looks in a tool's own variables, which covers secrets that came from a vault or any other source. Objects are
read through their `__dict__`, so no property or proxy of the user's is run.
"""

import os
import sys
import time
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from traceback import walk_tb
from types import FunctionType, MappingProxyType, ModuleType
from typing import Any

from backstay.core.redaction import KnownSecrets, Redactor, Secret, secrets_in
from backstay.core.release import Spec
from backstay.core.secrets import is_credential_field, is_secret_name
from backstay.manifest.secrets import is_secrets_path, paths_named_by, settings_in

_MAX_VALUES = 2000
_MAX_ITEMS = 100
_MAX_DEPTH = 4
_MAX_CHAINED_ERRORS = 8
_MAX_LENGTH = 8192
_OPAQUE = (type, FunctionType, int, float, type(None))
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
        """Returns the secrets whose values are known now."""
        size, names, values = self._environment
        is_current = len(os.environ) == size and list(map(os.environ.get, names)) == values
        return self._known if is_current and time.monotonic() < self._rescan_at else self._scan()

    def _known_at(self, error: BaseException | None) -> KnownSecrets:
        known = self._scan()
        at_hand = secrets_in(_held_at(error)) if error else []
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
            modules = _modules_of(self._files)
            self._in_modules = (
                [secret for module, _ in modules for secret in secrets_in(_held_by(module))],
                sorted({each for module, root in modules for each in (root, Path(module.__file__ or "").parent)}),
                [path for module, _ in modules for path in _paths_in(module)],
            )
            self._module_count = count
        return self._in_modules


def _modules_of(paths: Collection[str]) -> list[tuple[ModuleType, Path]]:
    """Returns the loaded modules at these relative paths, each with the folder that its path starts from."""
    suffixes = {os.sep + os.path.normpath(path) for path in paths if path.endswith(".py")}
    names = {suffix.rpartition(os.sep)[2] for suffix in suffixes}
    found = []
    for name, module in sys.modules.copy().items():
        file = _attributes(module).get("__file__")
        if isinstance(file, str) and file.rpartition(os.sep)[2] in names:
            for suffix in filter(file.endswith, suffixes):
                # A library may have a `tools.py` too, deeper in its package.
                if not file.startswith((sys.prefix, sys.base_prefix)) or name.count(".") < suffix.count(os.sep):
                    found.append((module, Path(file.removesuffix(suffix))))
    return found


def _held_by(module: ModuleType) -> Iterator[tuple[str, str]]:
    """Yields the secret-named values in a module's globals, such as a constant, settings or a client's headers."""
    return _search(vars(module).copy().items())


def _paths_in(module: ModuleType) -> Iterator[Path]:
    """Yields the files of secrets that a module's globals and functions name, such as `/run/secrets/stripe`."""
    for value in vars(module).copy().values():
        # A framework's decorator keeps the function in an attribute.
        functions = [each for each in (value, *_attributes(value).copy().values()) if type(each) is FunctionType]
        own = (each for each in functions if each.__globals__ is vars(module))
        for constant in (value, *(constant for each in own for constant in each.__code__.co_consts)):
            text = str(constant) if issubclass(type(constant), str | Path) else ""
            if os.sep in text and len(text) < 256 and is_secrets_path(Path(text)):
                yield Path(os.path.expanduser(text))  # noqa: PTH111 - ~nobody must not raise


def _held_at(error: BaseException) -> Iterator[tuple[str, str]]:
    """Yields the secret-named values that the code which raised an error had at hand."""
    variables: list[tuple[str, Any]] = []
    cause: BaseException | None = error
    for _ in range(_MAX_CHAINED_ERRORS):
        if cause is None:
            break
        for frame, _line in walk_tb(cause.__traceback__):
            scope = frame.f_globals
            if not str(scope.get("__name__")).startswith("backstay."):
                variables += list(frame.f_locals.items())
                variables += [(name, scope[name]) for name in frame.f_code.co_names if name in scope]
        cause = cause.__cause__ or cause.__context__
    return _search(variables)


def _search(variables: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, str]]:
    """Searches breadth first, within a fixed budget. Deep inside data, only an unmistakable name counts."""
    queue = deque((name, value, 0, False) for name, value in variables if type(name) is str and name[:2] != "__")
    seen: set[int] = set()
    while queue:
        name, value, depth, is_data = queue.popleft()
        kind = type(value)
        if kind is str or kind is bytes:
            is_secret = is_secret_name(name)
            if is_secret and is_data:
                is_secret = is_credential_field(name) or name.isupper() or _is_header(name, value)
            if is_secret and len(value) <= _MAX_LENGTH:
                yield name, _text(value)
        elif kind.__name__ in ("SecretStr", "SecretBytes"):
            with suppress(Exception):
                yield name if is_secret_name(name) else f"{name}_secret", _text(value.get_secret_value())
        elif depth < _MAX_DEPTH and id(value) not in seen and len(seen) + len(queue) < _MAX_VALUES:
            seen.add(id(value))
            is_data = is_data or depth > 0 or issubclass(kind, dict | list | tuple)
            # Another thread may change the object meanwhile.
            with suppress(RuntimeError):
                queue += [(key, item, depth + 1, is_data) for key, item in _children(name, value, depth)]


def _children(name: str, value: Any, depth: int) -> list[tuple[str, Any]]:
    kind = type(value)
    if kind is tuple and len(value) in (2, 3) and type(value[0]) in (str, bytes):
        # A login, or a header as HTTP clients keep it.
        return [("password" if name.lower().endswith("auth") else _text(value[0][:128]), value[-1])]
    if kind is list or kind is tuple:
        return [(name, item) for item in value[:_MAX_ITEMS]]
    if issubclass(kind, dict):
        items: Iterable[tuple[Any, Any]] = islice(dict.items(value), _MAX_ITEMS)
    elif issubclass(kind, ModuleType | type):
        # As in `stripe.api_key = …` and `class Config: API_KEY = …`.
        items = [pair for pair in _attributes(value).items() if type(pair[1]) is str] if depth == 0 else []
    else:
        items = [] if issubclass(kind, _OPAQUE) else islice(_attributes(value).items(), _MAX_ITEMS)
    return [(key, item) for key, item in items if type(key) is str and len(key) <= 128 and not key.startswith("__")]


def _is_header(name: str, value: str | bytes) -> bool:
    return name.lower().startswith("x-") or (name.lower() == "authorization" and " " in _text(value))


def _attributes(value: Any) -> Any:
    try:
        found = object.__getattribute__(value, "__dict__")
    except Exception:
        return {}
    return found if type(found) in (dict, MappingProxyType) else {}


def _text(value: str | bytes) -> str:
    return value if isinstance(value, str) else value.decode(errors="replace")
