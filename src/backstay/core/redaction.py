"""Replacing secrets in arguments, receipts and errors with markers."""

import base64
import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property, lru_cache
from typing import Any, NamedTuple
from urllib.parse import quote, quote_plus, unquote

from backstay.core.errors import Failed, InvalidInput, NotSent
from backstay.core.receipts import cut_receipt, receipt_json
from backstay.core.secrets import (
    RedactionScope,
    in_data,
    in_message,
    is_secret_field,
    is_secret_name,
    looks_random,
    may_hold_secret,
    redaction_marker,
    scope_of,
    without,
)
from backstay.core.values import MAX_TEXT_LENGTH, decode, encode, storable, to_text

_SCHEME = re.compile(r"(?:bearer|basic|token|bot) +(\S+)", re.IGNORECASE)
_REDACTED_SETTING = re.compile(rb"""(?:"|\\n)(?:export )?([A-Z][A-Z0-9_]{0,99}) ?= ?[^\s\[]{0,200}?\[redacted \1\]""")
_LOGIN = re.compile(r"(?<=Basic )[A-Za-z0-9+/]+=*")
_URL_TAIL = re.compile(r"https?://[^/]+/(?:[^?#]*/)?([^/?#]+)/?")


class Secret(NamedTuple):
    """A value to redact, and the name that its marker shows."""

    name: str
    value: str
    scope: RedactionScope


def secrets_in(variables: Iterable[tuple[str, str]], declared: Collection[str] = ()) -> list[Secret]:
    """Returns the secrets among named values: those declared or named like one, and those inside any value."""
    return [secret for name, value in variables for secret in _secrets_of(name, value, name in declared)]


@lru_cache(maxsize=4096)
def _secrets_of(name: str, value: str, declared: bool) -> tuple[Secret, ...]:
    value = storable(value).strip()
    found = []
    if declared or is_secret_name(name):
        bare = scheme[1] if (scheme := _SCHEME.fullmatch(value)) else value
        found.append(Secret(name, bare, scope_of(name, bare, declared=declared)))
        # A webhook's secret is the end of its path, and HTTP clients quote the path without the host.
        if (url := _URL_TAIL.fullmatch(value)) and looks_random(url[1]):
            found.append(Secret(name, url[1], RedactionScope.EVERYWHERE))
    for span in in_message(value):
        inner = value[span.start : span.end]
        # In `postgresql://shop:shop@db/shop`, the password is also a name that errors must be able to show.
        if value.count(inner) == 1 or looks_random(inner):
            found += [Secret(name, each, scope_of("password", each)) for each in (inner, unquote(inner))]
    return tuple(secret for secret in found if secret.scope)


class KnownSecrets:
    """A fixed set of secrets, prepared for searching."""

    def __init__(self, secrets: Iterable[Secret]) -> None:
        self.secrets = list(secrets)

    @cached_property
    def in_data(self) -> list[tuple[str, str]]:
        """Each spelling and its marker. The longest is first, so that a secret within another leaves nothing of it."""
        return self._markers(RedactionScope.EVERYWHERE, _spellings)

    @cached_property
    def in_json(self) -> list[bytes]:
        """The same spellings, as they appear in encoded JSON."""
        return [encode(spelling)[1:-1] for spelling, _ in self.in_data]

    @cached_property
    def _encoded(self) -> list[tuple[str, str]]:
        return self._markers(RedactionScope.EVERYWHERE, _in_base64)

    @cached_property
    def _words(self) -> list[tuple[str, str]]:
        return self._markers(RedactionScope.MESSAGES, _spellings)

    def _markers(self, scope: RedactionScope, spell: Callable[[str], set[str]]) -> list[tuple[str, str]]:
        # Of two names for one value, the first is shown.
        wanted = (secret for secret in reversed(self.secrets) if secret.scope == scope)
        markers = {spelling: redaction_marker(secret.name) for secret in wanted for spelling in spell(secret.value)}
        return sorted(markers.items(), key=lambda pair: -len(pair[0]))

    def replace(self, text: str) -> str:
        """Redacts these secrets, and nothing else."""
        if "Basic " in text:
            text = _LOGIN.sub(lambda login: self._marker_of_login(login[0]), text)
        return _replace(text, self.in_data)

    def _marker_of_login(self, encoded: str) -> str:
        return next((marker for spelling, marker in self._encoded if spelling in encoded), encoded)

    def data(self, text: str) -> str:
        """Redacts text that code may depend on."""
        text = self.replace(text)
        return without(text, in_data(text))

    def message(self, text: str) -> str:
        """Redacts text that is only read."""
        text = _replace(self.replace(text), self._encoded)
        for word, marker in self._words:
            if word in text:
                text = re.sub(rf"(?<!\w)(?<!\[redacted ){re.escape(word)}(?!\w)", marker, text)
        return without(text, in_message(text))


class Redactor:
    """Redacts the secrets among `variables`, and whatever has the shape or the label of a secret."""

    def __init__(self, declared: Collection[str], variables: Mapping[str, str]) -> None:
        self._known = KnownSecrets(secrets_in(variables.items(), declared))

    def known(self) -> KnownSecrets:
        """Returns the secrets whose values are known now."""
        return self._known

    def _known_at(self, error: BaseException | None) -> KnownSecrets:
        return self._known

    def text(self, text: str) -> str:
        """Redacts a message."""
        return self.known().message(text)

    def json(self, text: bytes) -> bytes:
        """Redacts arguments or a receipt. It returns the same object when there is nothing to hide."""
        known = self.known()
        if not (may_hold_secret(text) or _holds_any(text, known.in_json)):
            return text
        value = decode(text)
        redacted = _redact_within(value, known.data, is_secret_field)
        return text if redacted == value else encode(redacted)

    def error_for_model(self, error: Any) -> Any:
        """Returns an error that is JSON data, with each text in it redacted as a message."""
        return _redact_within(error, self._known_at(None).message, is_secret_field)

    def for_model(self, result: Any) -> Any:
        """Returns a tool's result without this process's secrets. The model may need those that a provider issued."""
        known = self.known()
        if known.in_json and _holds_any(text := receipt_json(result), [*known.in_json, b"Basic "]):
            value = decode(text)
            if (shown := _redact_within(value, known.replace, lambda name, value: False)) != value:
                return shown
        return result

    def receipt(self, receipt: Any) -> bytes:
        """Returns what the ledger keeps of a tool's result."""
        # Redacted before it is cut, or the cut could leave half a secret.
        return cut_receipt(self.json(receipt_json(receipt)))

    def describe(self, error: BaseException) -> str:
        """Returns what the ledger keeps of an error, and what a model is told of it."""
        try:
            message = str(error)
        except Exception:
            message = ""
        message = self._known_at(error).message(storable(message))
        if not message or not isinstance(error, Failed | NotSent):
            message = f"{type(error).__name__}: {message}".removesuffix(": ")
        return message[:MAX_TEXT_LENGTH]

    def payload(self, receipt: Any, error: BaseException | None) -> str:
        """Returns the payload of the event that records how an attempt ended."""
        if error is None:
            return f'{{"receipt":{self.receipt(receipt).decode()}}}'
        return to_text({"reason": self.describe(error)})


def refuse_redacted_settings(arguments: bytes) -> None:
    """Stops a model that was shown a redacted `.env` from writing it back over the real one."""
    if arguments.find(b"[redacted ") >= 0 and (found := _REDACTED_SETTING.search(arguments)):
        raise InvalidInput(
            f"the arguments set {found[1].decode()} to the mark that hides its value, which would destroy that secret. "
            "Leave that line as it is, and change only the others"
        )


def _holds_any(text: bytes, needles: list[bytes]) -> bool:
    return bool(needles) and max(map(text.find, needles)) >= 0


@lru_cache(maxsize=1024)
def _spellings(value: str) -> set[str]:
    """Returns the value as it appears in a URL, in a form, in a repr and in JSON inside a string."""
    quoted = (repr(value), encode(value).decode(), json.dumps(value), json.dumps(value).replace("/", "\\/"))
    return {value, quote(value), quote(value, safe=""), quote_plus(value), *(text[1:-1] for text in quoted)}


def _in_base64(value: str) -> set[str]:
    """Returns the base64 characters that the value alone decides, at each of the three offsets that it can have."""
    raw = value.encode()
    return {base64.b64encode(raw[skip : len(raw) - (len(raw) - skip) % 3]).decode() for skip in range(3)}


def _replace(text: str, markers: list[tuple[str, str]]) -> str:
    for spelling, marker in markers:
        text = text.replace(spelling, marker)
    return text


def _redact_within(value: Any, redact: Callable[[str], str], is_secret: Callable[[str, str], bool]) -> Any:
    if isinstance(value, str):
        return redact(value)
    if isinstance(value, list):
        return [_redact_within(item, redact, is_secret) for item in value]
    if isinstance(value, dict):
        fields: dict[str, Any] = {}
        for key, item in value.items():
            shown = _redact_within(item, redact, is_secret)
            if shown == item and isinstance(item, str) and is_secret(key, item):
                shown = redaction_marker(key)
            # Two keys may redact to the same text, and neither may be lost.
            name = redact(key)
            fields[redaction_marker(f"key_{len(fields)}") if name in fields else name] = shown
        return fields
    if type(value) is int and abs(value) > 9_999_999 and (shown := redact(str(value))).endswith("]"):
        return shown if shown.startswith("[") else value
    return value
