"""What a tool returned, as the JSON that the ledger keeps. A part that can't be kept is replaced by a marker."""

import dataclasses
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from backstay.core.values import MAX_DEPTH, MAX_RECEIPT_BYTES, check_json, decode, encode, storable

_LONGEST_START = 2**16
_LONGEST_READ = 2000
_RECEIPT = '{"receipt":'
_MARKER_BYTES = 100
_FEW_ITEMS = 100
_DEEPEST_CUT = 10
_MOST_REVISITS = 100_000
_LONGEST_INTEGER_BITS = 14_000
"""Python refuses to write an integer of more than 4,300 digits."""


def receipt_json(receipt: Any) -> bytes:
    """Returns whatever a tool returned as JSON. It never raises, since the effect has already happened."""
    with suppress(Exception):
        check_json(receipt)
        return encode(receipt)
    try:
        return encode(_Copier().copy(receipt, MAX_DEPTH))
    except Exception:
        return encode(_described(receipt))


def cut_receipt(text: bytes) -> bytes:
    """Returns the receipt within the ledger's limit, with markers in place of its largest values."""
    if len(text) <= MAX_RECEIPT_BYTES:
        return text
    return encode(_cut(decode(text), text, MAX_RECEIPT_BYTES, _DEEPEST_CUT))


def shorten_read(payload: str) -> str:
    """Returns a read's payload with only the start of a long answer. A read is never replayed, so that is enough."""
    if len(payload) <= _LONGEST_READ or not payload.startswith(_RECEIPT):
        return payload
    answer = payload[len(_RECEIPT) : -1]
    marker = {"$truncated": True, "bytes": len(answer.encode()), "start": answer[: _LONGEST_READ // 2]}
    return encode({"receipt": marker}).decode()


def is_whole(receipt: Any) -> bool:
    """Says whether a stored receipt has no marker in it."""
    text = encode(receipt)
    return b'"$truncated":true' not in text and b'{"$repr":' not in text


def with_floats(receipt: Any) -> Any:
    """Returns a stored receipt with its NaNs and infinities back in place of their markers."""
    return receipt if is_whole(receipt) else _with_floats(receipt)


def with_text(output: Any, shown: str) -> Any:
    """Returns the receipt of a value that a model was shown as text: data for a compensator, text for a replay."""
    data = decode(receipt_json(output))
    if data == shown:
        return shown
    return data | {"$text": shown} if isinstance(data, dict) else {"$value": data, "$text": shown}


def split_text(receipt: Any) -> tuple[Any, str | None]:
    """Returns a receipt's data, and the text that `with_text` put beside it unless that was too long to keep."""
    match receipt:
        case {"$value": data, "$text": text} | {"$text": text, **data}:
            return data, text if isinstance(text, str) else None
    return receipt, None


def _with_floats(value: Any) -> Any:
    match value:
        case {"$repr": "nan" | "inf" | "-inf" as name}:
            return float(name)
        case dict():
            return {name: _with_floats(item) for name, item in value.items()}
        case list():
            return [_with_floats(item) for item in value]
    return value


class _Copier:
    """Copies a value to plain JSON, with `{"$repr": …}` in place of each part that has none."""

    def __init__(self) -> None:
        self._ancestors: set[int] = set()
        self._visited: dict[int, Any] = {}
        self._revisits = 0

    def copy(self, value: Any, depth: int) -> Any:
        if value is None or type(value) in (str, int, float, bool):
            return value if _is_storable(value) else _described(value)
        # Values that refer to each other have more paths than can be followed.
        self._revisits += id(value) in self._visited
        is_tangled = id(value) in self._visited and self._revisits > _MOST_REVISITS
        if depth <= 1 or id(value) in self._ancestors or is_tangled:
            return {"$repr": "..."}
        self._visited[id(value)] = value
        self._ancestors.add(id(value))
        try:
            if isinstance(value, Mapping):
                return {_key(name): self.copy(item, depth - 1) for name, item in value.items()}
            if isinstance(value, list | tuple):
                return [self.copy(item, depth - 1) for item in value]
            try:
                data = msgspec.to_builtins(value, enc_hook=_as_data, str_keys=True)
            except (TypeError, RecursionError):
                data = _as_data(value)  # It has keys that JSON lacks, or contains itself.
            return self.copy(data, depth)
        except Exception:
            return _described(value)
        finally:
            self._ancestors.discard(id(value))


def _is_storable(value: str | float | None) -> bool:
    if isinstance(value, str):
        return value.isascii() or value.encode(errors="ignore").decode() == value
    if isinstance(value, float):
        return math.isfinite(value)
    return value is None or value.bit_length() <= _LONGEST_INTEGER_BITS


def _key(name: Any) -> str:
    if isinstance(name, str) and _is_storable(name):
        return str.__str__(name)
    try:
        [text] = msgspec.to_builtins({name: None}, str_keys=True)
    except TypeError:
        text = name
    return storable(str(text))


def _as_data(value: Any) -> Any:
    """Returns the data of a value that msgspec doesn't know: a pydantic model, an SDK's object, a NumPy value."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, str):
        return str.__str__(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    # Looked up on the class, since some SDKs answer for any attribute, or fetch it.
    if hasattr(type(value), "model_dump"):
        try:
            return value.model_dump(mode="json")
        except Exception:
            return dict(value)
    for method in ("to_dict", "tolist"):
        if hasattr(type(value), method):
            with suppress(Exception):
                return getattr(value, method)()
    return _described(value)


def _described(value: Any) -> dict[str, Any]:
    try:
        marker: dict[str, Any] = {"$repr": storable(repr(value))}
    except Exception:
        marker = {"$repr": f"<{type(value).__name__}>"}
    own_id = None
    with suppress(Exception):  # A proxy may raise anything for an attribute that it lacks.
        own_id = vars(value).get("id")  # Its other attributes may hold a client and its keys.
    return marker | {"id": own_id} if type(own_id) in (str, int) and _is_storable(own_id) else marker


def _cut(value: Any, text: bytes, room: int, depth: int) -> Any:
    if len(text) <= room:
        return value
    marker = {"$truncated": True, "bytes": len(text)}
    room -= _MARKER_BYTES
    if not isinstance(value, dict | list) or not depth:
        # Escaping may double its length.
        return marker | {"start": text[: min(_LONGEST_START, room // 2)].decode(errors="ignore")}
    members = value if isinstance(value, dict) else dict(enumerate(value))
    texts = {name: encode(item) for name, item in members.items()}
    labels = {name: len(encode(name)) + 2 if isinstance(value, dict) else 1 for name in members}
    is_long_list = isinstance(value, list) and len(value) > _FEW_ITEMS
    order = list(members) if is_long_list else sorted(members, key=lambda name: (name != "id", len(texts[name])))
    kept, reserve = {}, room // 16
    for name in order:
        if (size := labels[name] + len(texts[name])) <= room - reserve:
            kept[name], room = members[name], room - size
        elif is_long_list:
            return [*kept.values(), marker]
    large = [name for name in members if name not in kept]
    for name in large:
        if (share := room // len(large) - labels[name]) >= _MARKER_BYTES:
            kept[name] = _cut(members[name], texts[name], share, depth - 1)
    is_complete = len(kept) == len(members)
    if isinstance(value, list):
        return [kept[index] for index in sorted(kept)] + ([] if is_complete else [marker])
    return {name: kept[name] for name in members if name in kept} | ({} if is_complete else marker)
