"""Reading the files in which a project keeps its secrets, to know which values to redact."""

import json
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from backstay.core.secrets import is_secret_name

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


def is_env_file(name: str) -> bool:
    """Whether a file of this name is a `.env` file with real values, and no template for one."""
    return bool(_ENV_FILE.fullmatch(name)) and not name.endswith(_TEMPLATE_SUFFIXES)


def is_secrets_path(path: Path) -> bool:
    """Whether the path is named like a file or a folder of secrets."""
    if is_env_file(path.name) or path.name in (*_SECRET_FOLDERS, ".streamlit"):
        return True
    is_named = path.stem in _SECRET_FOLDERS or path.parent.name in _SECRET_FOLDERS or is_secret_name(path.stem)
    return is_named and path.suffix in _DATA_SUFFIXES


def paths_named_by(variables: Iterable[tuple[str, str]]) -> Iterator[Path]:
    """The files of secrets that variables such as `DB_PASSWORD_FILE` and `SECRETS_DIR` point to."""
    for name, value in variables:
        if value and name.endswith(_LOCATIONS):
            stem = name.rpartition("_")[0].removesuffix("S")
            if is_secret_name(stem) or name.endswith("_CREDENTIALS"):
                yield Path(value)


def settings_in(folders: Iterable[Path], paths: Iterable[Path] = ()) -> list[tuple[str, str]]:
    """The names and values in the folders' files of secrets, and in the files or folders at `paths`."""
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
    if len(text.split()) == 1 and path.suffix in ("", ".txt") and not is_env_file(path.name) and text[0] != "{":
        # The file is one secret, as Docker and Kubernetes mount them. Those folders hold user names too.
        return [(path.stem if is_secret_name(path.stem) else f"{path.stem}_key", text)]
    return [(name, _unquoted(quoted) if quoted else raw or bare) for name, quoted, raw, bare in _SETTING.findall(text)]


def _unquoted(text: str) -> str:
    try:
        return str(json.loads(text, strict=False))
    except ValueError:
        return text[1:-1]
