"""Users' values as JSON, within stated limits."""

import math
import re
from typing import Any

import msgspec

from backstay.core.errors import InvalidInput

MIB = 2**20
MAX_ARGUMENTS_BYTES = 4 * MIB
MAX_STATE_BYTES = 16 * MIB
MAX_RECEIPT_BYTES = MIB
MAX_DEPTH = 100
MAX_NAME_LENGTH = 256
MAX_TEXT_LENGTH = 4000

_SCALARS = frozenset({str, int, bool, type(None)})
_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")

encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder().decode
_encode_sorted = msgspec.json.Encoder(order="sorted").encode


def _whole_as_integer(text: str) -> float | int:
    number = float(text)
    return int(number) if number.is_integer() else number


_decode_whole_numbers = msgspec.json.Decoder(float_hook=_whole_as_integer).decode


def to_text(value: Any) -> str:
    """Returns the value as JSON text."""
    return encode(value).decode()


def checked_json(value: Any, what: str, limit: int) -> bytes:
    """Returns the value as JSON that reads back equal, or raises `InvalidInput` with the reason why it can't."""
    try:
        check_json(value)
        text = encode(value)
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"{what} can't be stored as JSON: {error}") from None
    if len(text) > limit:
        raise InvalidInput(f"{what} can be at most {limit // MIB} MiB of JSON, not {len(text) / MIB:.1f} MiB")
    return text


def canonical(text: bytes) -> bytes:
    """Respells JSON so that equal values have equal text. Unlike RFC 8785, it keeps 64-bit integers exact."""
    return _encode_sorted(_decode_whole_numbers(text))


def canonical_json(value: Any) -> bytes:
    """Returns the value as JSON, in the spelling that `canonical` gives."""
    return canonical(encode(value))


def check_json(value: Any, depth: int = MAX_DEPTH) -> None:
    """Raises TypeError or ValueError for a value that is not plain JSON."""
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                raise TypeError(f"a key is of type {type(key).__name__}, not a string")
        items: Any = value.values()
    elif isinstance(value, list | tuple):
        items = value
    elif isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{value} is not a JSON number")
    elif value is None or isinstance(value, str | int | float):
        return
    else:
        raise TypeError(f"a value is of type {type(value).__name__}")
    if not depth:
        raise ValueError(f"the nesting is deeper than {MAX_DEPTH} levels")
    for item in items:
        if type(item) not in _SCALARS and not (type(item) is float and math.isfinite(item)):
            check_json(item, depth - 1)


def storable(text: str) -> str:
    """Returns the text with a replacement for what a database refuses: NUL and lone surrogates."""
    return _UNSTORABLE.sub("\ufffd", text)


def checked_name(name: Any, what: str) -> str:
    """Returns a name or an id that a user gave, or raises `InvalidInput` if it can't be stored."""
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH or _CONTROL.search(name):
        raise InvalidInput(f"{what} must be text of 1 to {MAX_NAME_LENGTH} characters, with no control characters")
    return name


def checked_reason(reason: str | None, what: str = "a reason") -> str:
    """Returns an operator's reason with its secrets redacted. Raises `InvalidInput` if it is empty or too long."""
    if not reason or not reason.strip():
        raise InvalidInput(f"{what} is needed, for the record", hint="Add --reason TEXT.")
    if len(reason) > MAX_TEXT_LENGTH:
        raise InvalidInput(f"{what} can be at most {MAX_TEXT_LENGTH} characters")
    return _without_keys(reason)


def note(text: str) -> str:
    """Returns free text redacted and cut to fit, for a place where a long text must not cause a refusal."""
    return _without_keys(text).strip()[:MAX_TEXT_LENGTH]


def _without_keys(text: str) -> str:
    """Redacts a reason. It may hold a provider's error, and it can't be erased and goes out in webhooks."""
    # Imported here, since most commands never need its regular expressions.
    from backstay.core.secrets import in_data, without

    return storable(without(text, in_data(text)))
