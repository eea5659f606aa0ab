"""Keeping the values of declared credentials out of the ledger."""

from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import quote

from backstay.core.values import decode, encode, storable

# A shorter value is no secret, and would match all over an ordinary receipt.
MIN_SECRET_LENGTH = 4


class Redactor:
    """Reads the values anew each time, so a credential can be rotated in a running process."""

    def __init__(self, names: Iterable[str], environment: Mapping[str, str]) -> None:
        self._names = sorted(set(names))
        self._environment = environment

    def text(self, text: str) -> str:
        return _replace(text, self._spellings())

    def json(self, text: bytes) -> bytes:
        """Returns the same object when there is nothing to hide."""
        if not self._names:
            return text
        found = [(secret, mark) for secret, mark in self._spellings() if encode(secret)[1:-1] in text]
        return encode(_replace_within(decode(text), found)) if found else text

    def _spellings(self) -> list[tuple[str, str]]:
        spellings = {}
        for name in self._names:
            value = storable(self._environment.get(name, "")).strip()
            if len(value) >= MIN_SECRET_LENGTH:
                # As it appears in a URL, in a repr and in JSON inside a string, too.
                for spelling in (
                    value,
                    quote(value, safe=""),
                    repr(value)[1:-1],
                    encode(value).decode()[1:-1],
                ):
                    spellings[spelling] = f"[redacted {name}]"
        return sorted(spellings.items(), key=lambda pair: -len(pair[0]))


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
