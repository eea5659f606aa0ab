"""Errors that say where in a document the mistake is."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path

from backstay.core.errors import InvalidInput

Keys = tuple[str | int, ...]


class Mistake(InvalidInput):
    """Wrong input under a key. `documents.locating` adds the file and the line."""

    def __init__(self, keys: Keys, problem: str, *, hint: str | None = None) -> None:
        where = dotted(keys)
        super().__init__(f"{where}: {problem}" if where else problem, hint=hint)
        self.keys = keys


@contextmanager
def under(*keys: str | int) -> Iterator[None]:
    """Blame this key for any bad input found in the block."""
    try:
        yield
    except Mistake:
        raise
    except InvalidInput as error:
        raise Mistake(keys, error.message, hint=error.hint) from None


def error_at(path: Path, line: int, problem: str, hint: str | None = None, keys: Keys = ()) -> InvalidInput:
    details = {"file": str(path), "line": line, "key": dotted(keys)}
    return InvalidInput(f"{path}, line {line}: {problem}", hint=hint, details=details)


def dotted(keys: Keys) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key[:140]}" for key in keys).removeprefix(".")


def suggest(word: str, choices: Iterable[str]) -> str | None:
    """The near match, or else the choices."""
    names = list(choices)
    if near := get_close_matches(word[:140].lower(), names, n=1) or get_close_matches(word[:140], names, n=1):
        return f"Did you mean {near[0]}?"
    return f"Choose from: {', '.join(names)}." if 0 < len(names) <= 25 else None
