"""Reads the files in which a project keeps its secrets, and keeps those secrets out of a release.

A release is kept for ever and shown to many, so it must hold no secret.
"""

import json
import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from backstay.core.errors import InvalidInput
from backstay.core.redaction import secrets_in
from backstay.core.release import Runtime, Spec
from backstay.core.secrets import RedactionScope, in_message, is_secret_name, keys_in, looks_random, scope_of
from backstay.manifest import openclaw

_ENV_FILE = re.compile(r".*\.env|\.envrc|\.env\..*", re.IGNORECASE)
_TEMPLATE_SUFFIXES = (".example", ".sample", ".template", ".dist")
_DATA_SUFFIXES = ("", ".txt", ".json", ".toml", ".yaml", ".yml", ".ini", ".cfg")
_SECRET_FOLDERS = ("secrets", ".secrets")
_LOCATIONS = ("_FILE", "_PATH", "_DIR", "_CREDENTIALS")
# One setting of a .env, TOML, YAML, JSON or INI file. Only names and values matter here, not the structure.
_SETTING = re.compile(
    r"""(?<![\w.-])([\w.-]{1,128})["']?[ \t]*[:=][ \t]*"""
    r"""(?:("(?:[^"\\]|\\.)*+")|'([^']*+)'|([^\s"'{\[#](?:[^\s]|[ \t](?![ \t#]))*+))"""
)
_MAX_BYTES = 2**18
_MAX_FILES = 200

PLACEHOLDER = "backstay-placeholder"

_SHORTEST_KEY = 32
# What people type in place of a key's random part.
_FILLER = re.compile(r"(.)\1{5,}|0?12345(?:67?8?9?0?)?|abcdef(?:g[h-z]*)?|^.*example.*|\byour\w*", re.IGNORECASE)
_HINT = "Keep secrets in the environment, and give only their names, under a tool's credentials."

MODEL_KEYS = tuple(
    f"{provider}_API_KEY"
    for provider in (
        "ANTHROPIC",
        "AZURE_OPENAI",
        "DEEPSEEK",
        "GOOGLE",
        "GROQ",
        "MISTRAL",
        "OPENAI",
        "OPENROUTER",
        "XAI",
    )
)
"""The keys of model providers. No tool declares these, yet a module that builds an agent raises without one."""


def _is_env_file(name: str) -> bool:
    """Says whether a file of this name is a `.env` file with real values, and no template for one."""
    return bool(_ENV_FILE.fullmatch(name)) and not name.endswith(_TEMPLATE_SUFFIXES)


def is_secrets_path(path: Path) -> bool:
    """Says whether the path is named like a file or a folder of secrets."""
    if _is_env_file(path.name) or path.name in (*_SECRET_FOLDERS, ".streamlit"):
        return True
    is_named = path.stem in _SECRET_FOLDERS or path.parent.name in _SECRET_FOLDERS or is_secret_name(path.stem)
    return is_named and path.suffix in _DATA_SUFFIXES


def paths_named_by(variables: Iterable[tuple[str, str]]) -> Iterator[Path]:
    """Yields the files of secrets that variables such as `DB_PASSWORD_FILE` and `SECRETS_DIR` point to."""
    for name, value in variables:
        if value and name.endswith(_LOCATIONS):
            stem = name.rpartition("_")[0].removesuffix("S")
            if is_secret_name(stem) or name.endswith("_CREDENTIALS"):
                yield Path(value)


def settings_in(folders: Iterable[Path], paths: Iterable[Path] = ()) -> list[tuple[str, str]]:
    """Returns the names and values in the folders' files of secrets, and in the files or folders at `paths`."""
    named = [path for folder in folders for path in _entries(folder, only_secrets=True)]
    files = [file for path in dict.fromkeys([*named, *paths]) for file in _entries(path, only_secrets=False) or [path]]
    settings: list[tuple[str, str]] = []
    for file in files[:_MAX_FILES]:
        with suppress(OSError, ValueError):
            found = file.stat()
            # Some secret managers make `.env` a pipe, and reading it would block.
            if stat.S_ISREG(found.st_mode) and found.st_size <= _MAX_BYTES:
                settings += _read(file, (found.st_ino, found.st_mtime_ns, found.st_size))
    return settings


def _entries(folder: Path, only_secrets: bool) -> list[Path]:
    try:
        return _list(folder.absolute(), folder.stat().st_mtime_ns, only_secrets)
    except (OSError, ValueError):
        return []


@lru_cache(maxsize=64)
def _list(folder: Path, version: int, only_secrets: bool) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not only_secrets or is_secrets_path(path))


@lru_cache(maxsize=_MAX_FILES)
def _read(path: Path, version: object) -> list[tuple[str, str]]:
    text = path.read_text(encoding="utf-8-sig", errors="replace").strip()
    if len(text.split()) == 1 and path.suffix in ("", ".txt") and not _is_env_file(path.name) and text[0] != "{":
        # The file is one secret, as Docker and Kubernetes mount them. Those folders hold user names too.
        return [(path.stem if is_secret_name(path.stem) else f"{path.stem}_key", text)]
    return [(name, _unquoted(quoted) if quoted else raw or bare) for name, quoted, raw, bare in _SETTING.findall(text)]


def _unquoted(text: str) -> str:
    try:
        return str(json.loads(text, strict=False))
    except ValueError:
        return text[1:-1]


def runtime_secrets(runtime: Runtime) -> list[str]:
    """Returns the runtime's credentials that are secrets. OpenClaw's are all its variables, so their names decide."""
    return [name for name in runtime.credentials if runtime.openclaw is None or openclaw.is_secret_key(name)]


def credentials_here(spec: Spec) -> list[str]:
    """Returns those of a release's credentials that its process would find set on this machine."""
    if spec.runtime.openclaw:
        saved = openclaw.variables_here(spec)
    else:
        # As python-dotenv and pydantic-settings would find them.
        saved = {name.upper(): value for name, value in settings_in([Path()])}
    return sorted(filter((saved | dict(os.environ)).get, spec.credential_names()))


def environment_for_imports(credentials: Iterable[str], scratch: Path) -> dict[str, str]:
    """Returns the environment for a process that only imports a release's modules.

    A module may read its key, or connect to Backstay, as it is imported. So a missing key gets a placeholder, and the
    store is a scratch one.
    """
    inherited = {name: value for name, value in os.environ.items() if name not in ("BACKSTAY_URL", "BACKSTAY_TOKEN")}
    # A placeholder would hide the value in `.env` from a module that parses its key.
    saved = dict(settings_in([Path()]))
    placeholders = {name: saved.get(name) or PLACEHOLDER for name in credentials if not inherited.get(name)}
    placeholders = {name: PLACEHOLDER for name in MODEL_KEYS if not inherited.get(name)} | placeholders
    return inherited | placeholders | {"BACKSTAY_EVAL_STORE": str(scratch / "backstay.db")}


class SecretGuard:
    """Refuses a file that holds a secret."""

    def __init__(self, credentials: Iterable[str], folder: Path | None = None) -> None:
        """Undeclared secrets count too, from the environment and the folder's files of secrets, if they look random."""
        # A list, since one name may have a value in `.env`, another in `.env.test` and a third in the environment.
        self._variables = [*settings_in([folder] if folder else []), *os.environ.items()]
        found = secrets_in(self._variables)
        self._names = {os.fsencode(secret.value): secret.name for secret in found if looks_random(secret.value)}
        self.add(credentials)

    def add(self, credentials: Iterable[str], environment: Mapping[str, str] | None = None) -> None:
        """Also refuses the values of these declared credentials."""
        declared = set(credentials)
        for name, value in self._variables if environment is None else environment.items():
            if name in declared and scope_of(name, value.strip(), declared=True) == RedactionScope.EVERYWHERE:
                self._names[os.fsencode(value.strip())] = name

    def check(self, path: str, content: bytes) -> None:
        """Raises `InvalidInput`, with the line, if the file can't be stored."""
        name = path.rpartition("/")[2]
        if _is_env_file(name) or name.lower() in (".netrc", ".pgpass"):
            raise InvalidInput(f"{path} is a file of secrets, which a release can't store", hint=_HINT)
        found = {f"the value of {name}": content.find(value) for value, name in self._names.items() if value in content}
        if not found:
            # This comes before the general search, because its message names the variable to use.
            openclaw.refuse_config_secrets(path, content)
            found = dict(_written_secrets(path, content.decode("latin-1")))
        if found:
            secret, position = next(iter(found.items()))
            line = content.count(b"\n", 0, position) + 1
            raise InvalidInput(f"{path}, line {line}, holds {secret}, and a release can't store a secret", hint=_HINT)


def _written_secrets(path: str, text: str) -> Iterator[tuple[str, int]]:
    """Yields the kind and start of each secret that is written out in a file. Examples and test keys pass."""
    for start, end, name in keys_in(text):
        if name == "private_key":
            yield "a private key", start
        elif end - start >= _SHORTEST_KEY and not _is_example(text[start:end]):
            yield "an API key", start
    for start, end, _ in in_message(text) if path.endswith(".py") else ():
        is_literal = text[start - 1] in "\"':" or text.endswith("Bearer ", 0, start)
        if is_literal and not re.search("[{ ]", value := text[start:end]) and not _is_example(value):
            yield "a password or a key", start


def _is_example(value: str) -> bool:
    return "_test_" in value or not looks_random(_FILLER.sub("", value))
