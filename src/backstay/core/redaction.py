"""Keeping the values of declared credentials out of the ledger."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, partial
from typing import Any
from urllib.parse import quote, quote_plus

from backstay.core.values import decode, encode, storable

# A shorter value is no secret, and would match all over an ordinary receipt.
MIN_SECRET_LENGTH = 4

_HAS_PASSWORD = re.compile(r"://[^/]*:[^/]*@|[?&]password=")


def own_credentials(environment: Mapping[str, str]) -> list[str]:
    """The variables that let this process into the store. No manifest declares them."""
    names = ["BACKSTAY_TOKEN"] if environment.get("BACKSTAY_TOKEN") else []
    if _HAS_PASSWORD.search(environment.get("BACKSTAY_URL", "")):
        names.append("BACKSTAY_URL")
    return names


class Redactor:
    """Reads the values anew each time, so a credential can be rotated in a running process."""

    def __init__(self, names: Iterable[str], environment: Mapping[str, str]) -> None:
        self._names = tuple(sorted(set(names)))
        self._environment = environment

    def text(self, text: str) -> str:
        return _replace(text, self._spellings())

    def for_texts(self, shortest: int = MIN_SECRET_LENGTH) -> Callable[[str], str]:
        """As `text`, for very many at once."""
        return partial(_replace, spellings=[pair for pair in self._spellings() if len(pair[0]) >= shortest])

    def json(self, text: bytes) -> bytes:
        """Returns the same object when there is nothing to hide."""
        if not self._names:
            return text
        found = [(secret, mark) for secret, mark in self._spellings() if encode(secret)[1:-1] in text]
        return encode(_replace_within(decode(text), found)) if found else text

    def _spellings(self) -> list[tuple[str, str]]:
        return _marks_by_spelling(self._names, tuple(map(self._environment.get, self._names)))


@lru_cache(maxsize=256)
def _marks_by_spelling(names: tuple[str, ...], values: tuple[str | None, ...]) -> list[tuple[str, str]]:
    """The longest first, so that a secret within another leaves nothing of it."""
    pairs = zip(names, values, strict=True)
    marks = {spelling: f"[redacted {name}]" for name, value in pairs for spelling in _spellings_of(value or "")}
    return sorted(marks.items(), key=lambda pair: -len(pair[0]))


def _spellings_of(value: str) -> set[str]:
    """As it appears in a URL, in a form, in a repr and in JSON inside a string, too."""
    value = storable(value).strip()
    if len(value) < MIN_SECRET_LENGTH:
        return set()
    quoted = (repr(value), encode(value).decode(), json.dumps(value))
    return {value, quote(value), quote(value, safe=""), quote_plus(value), *(text[1:-1] for text in quoted)}


def _replace(text: str, spellings: list[tuple[str, str]]) -> str:
    for secret, mark in spellings:
        text = text.replace(secret, mark)
    return text


def _replace_within(value: Any, spellings: list[tuple[str, str]]) -> Any:
    if isinstance(value, dict):
        return {_replace(key, spellings): _replace_within(item, spellings) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_within(item, spellings) for item in value]
    if isinstance(value, str):
        return _replace(value, spellings)
    return next((mark for secret, mark in spellings if secret == str(value)), value)
