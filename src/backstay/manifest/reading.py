"""What every reader of a user's files shares: limits, errors that say where, reading text, and finding the manifest.

Every command imports this, so it imports no parser. Each limit is far above what real agents need.
"""

import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path

from backstay.core.errors import InvalidInput
from backstay.core.record import Record
from backstay.core.values import MIB

MAX_DOCUMENT_BYTES = 2 * MIB
MAX_DEPTH = 64
MAX_VALUES = 200_000
"""In one document, counting a YAML alias each time that it is used."""
MAX_EXPANDED_TEXT = 16 * MIB
"""Characters in one document, counted likewise."""
MAX_TOOLS = 2_000
MAX_FILES = 20_000
MAX_FILE_BYTES = 32 * MIB
MAX_SPEC_BYTES = 64 * MIB
"""Prompts and schema files, counted at each use, since each use is a copy in every worker's memory."""
MAX_RELEASE_BYTES = 256 * MIB
MAX_PATH_LENGTH = 1024
MAX_SECONDS = 10 * 365 * 86_400
MAX_COUNT = 2**31 - 1

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")

Keys = tuple[str | int, ...]

_BYTE_ORDER_MARKS = re.compile(rb"\A(?:\xef\xbb\xbf)++")

MANIFEST_NAME = "backstay.yaml"

_AGENT_FIRST = re.compile(r"(?: *(?:#.*)?\n)*+agent: +(\w[\w.-]{0,127})(?: +#.*| *)\n(?: *(?:#.*)?\n)*+\w", re.ASCII)


def check_name(name: str) -> None:
    """Raises `InvalidInput` unless the name of an agent, tool, prompt or check is safe in commands, URLs and paths."""
    if not _NAME.fullmatch(name):
        raise InvalidInput(
            f"{name[:140]!r} is not a valid name",
            hint="Use 1 to 128 ASCII letters, digits, '_', '-' or '.', and don't start with '-' or '.'.",
        )


class Mistake(InvalidInput):
    """Wrong input under a key. `documents.locating` adds the file and the line."""

    def __init__(self, keys: Keys, problem: str, *, hint: str | None = None) -> None:
        where = dotted(keys)
        super().__init__(f"{where}: {problem}" if where else problem, hint=hint)
        self.keys = keys


@contextmanager
def under(*keys: str | int) -> Iterator[None]:
    """Turns any `InvalidInput` that is raised in the block into a `Mistake` under these keys."""
    try:
        yield
    except Mistake:
        raise
    except InvalidInput as error:
        raise Mistake(keys, error.message, hint=error.hint) from None


def error_at(path: Path, line: int, problem: str, hint: str | None = None, keys: Keys = ()) -> InvalidInput:
    """Returns the error for a problem at one line of a file."""
    details = {"file": str(path), "line": line, "key": dotted(keys)}
    return InvalidInput(f"{path}, line {line}: {problem}", hint=hint, details=details)


def dotted(keys: Keys) -> str:
    """Returns keys as a person writes them, such as `budgets[0].tool`."""
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key[:140]}" for key in keys).removeprefix(".")


def suggest(word: str, choices: Iterable[str]) -> str | None:
    """Returns a hint that names the choice nearest to a word, or else all the choices if they are few."""
    names = list(choices)
    if near := get_close_matches(word[:140].lower(), names, n=1) or get_close_matches(word[:140], names, n=1):
        return f"Did you mean {near[0]}?"
    return f"Choose from: {', '.join(names)}." if 0 < len(names) <= 25 else None


def read_bytes(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    """Returns a regular file's content, or raises `InvalidInput` if it is too large or can't be read."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise InvalidInput(f"{path} is not a regular file")
        if status.st_size > limit:
            raise InvalidInput(f"{path} is larger than the limit of {limit // MIB} MiB")
        return path.read_bytes()
    except OSError as error:
        raise InvalidInput(f"{path} can't be read: {error.strerror}") from None


def read_text(path: Path, limit: int = MAX_FILE_BYTES) -> str:
    """Returns a UTF-8 file's text, with LF line ends and no byte-order mark."""
    text = as_text(_plain(read_bytes(path, limit)))
    if text is None:
        raise InvalidInput(f"{path} is not UTF-8 text", hint="Save it as UTF-8.")
    return text


def read_stored_form(path: Path) -> bytes:
    """Returns a file as a release stores it: text with LF line ends and no byte-order mark, anything else as it is."""
    content = read_bytes(path)
    # A PDF can be pure ASCII, yet it holds byte offsets.
    if path.suffix == ".py" or (as_text(content) is not None and not content.startswith(b"%PDF-")):
        return _plain(content)
    return content


def as_text(content: bytes) -> str | None:
    """Returns the content as text, or None if it is binary or not UTF-8."""
    try:
        return None if b"\0" in content else content.decode()
    except UnicodeDecodeError:
        return None


def _plain(content: bytes) -> bytes:
    return _BYTE_ORDER_MARKS.sub(b"", content).replace(b"\r\n", b"\n").replace(b"\r", b"\n")


class _Head(Record, frozen=True):
    agent: str


def find_manifest(start: Path) -> Path | None:
    """Returns the `backstay.yaml` in this folder, or in the nearest parent that has one."""
    start = start.resolve()
    candidates = (folder / MANIFEST_NAME for folder in (start, *start.parents))
    return next((path for path in candidates if path.is_file()), None)


def agent_name(manifest: Path) -> str:
    """Returns the name of a manifest's agent, without checking the rest of the manifest."""
    text = read_text(manifest, MAX_DOCUMENT_BYTES)
    # The usual spelling needs no parser, so a half-edited draft further down can't stop a rollback.
    if (match := _AGENT_FIRST.match(text)) and text.count("\nagent:", match.end(1)) == 0:
        return match[1]

    from backstay.manifest.documents import load_document, locating

    document = load_document(manifest, _Head, partial=True)
    with locating(manifest, document.lines), under("agent"):
        check_name(document.value.agent)
    return document.value.agent
