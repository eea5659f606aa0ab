"""Digests that stay the same for any spelling of the same content."""

import hashlib
from functools import cache
from typing import Any

import msgspec
import rfc8785

_LARGEST_EXACT_INTEGER = 2**53 - 1


def digest_bytes(content: bytes) -> str:
    """Returns the content's SHA-256, written as `sha256:HEX`."""
    return "sha256:" + hashlib.sha256(content).hexdigest()


def digest_value(value: Any) -> str:
    """Returns the digest of the value's RFC 8785 form."""
    return digest_bytes(rfc8785.dumps(_with_exact_integers(without_defaults(value))))


def without_defaults(value: Any) -> Any:
    """Returns the value as JSON data, less each field of a record that equals its default."""
    if isinstance(value, msgspec.Struct):
        return {
            name: without_defaults(item)
            for name, default in _defaults(type(value))
            if (item := getattr(value, name)) != default
        }
    if isinstance(value, dict):
        return {key: without_defaults(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_defaults(item) for item in value]
    return value


@cache
def _defaults(record: type[msgspec.Struct]) -> list[tuple[str, Any]]:
    # msgspec's own omit_defaults compares by identity, so it keeps a default that was written out.
    return [
        (field.name, field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory())
        for field in msgspec.structs.fields(record)
    ]


def _with_exact_integers(value: Any) -> Any:
    # RFC 8785 has only doubles, and schemas often bound a field by 2**63 - 1.
    if isinstance(value, dict):
        return {key: _with_exact_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_exact_integers(item) for item in value]
    if isinstance(value, int) and abs(value) > _LARGEST_EXACT_INTEGER:
        return {"$integer": str(value)}
    return value
