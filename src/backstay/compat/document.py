"""One schema document: its draft, its limits and where its references lead."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any
from urllib.parse import urldefrag, urljoin

import jsonschema_rs
import msgspec

from backstay.compat.logic import Undecided
from backstay.core.errors import InvalidInput
from backstay.core.schemas import compile_schema, follow_pointer

_MAX_BYTES = 4_000_000
MAX_NESTING = 128

_DRAFTS: dict[type, int] = {
    jsonschema_rs.Draft6Validator: 6,
    jsonschema_rs.Draft7Validator: 7,
    jsonschema_rs.Draft201909Validator: 2019,
    jsonschema_rs.Draft202012Validator: 2020,
}
_DATA = {"const", "enum", "default", "examples"}
_BY_NAME = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies"}
_REFERENCE = re.compile(rb'"\$(?:ref|dynamicRef|recursiveRef)":"(?:[^"\\]|\\.)*"')
_ROOT_ADDRESS = "file:///"  # Never opened: any base will do for joining relative ids.

spell = msgspec.json.Encoder(order="sorted").encode


def references(text: bytes) -> list[bytes]:
    """Returns each reference in a schema's JSON, as `"$ref":"..."`."""
    return _REFERENCE.findall(text)


class SchemaDocument:
    """A whole schema, checked and indexed. `role` is what its errors call it, such as `writer`."""

    def __init__(self, schema: Any, role: str) -> None:
        try:
            self.text = text = _as_json(schema)
            # A copy, in which no subschema stands in two places.
            self.root = msgspec.json.decode(text)
            if not isinstance(self.root, dict | bool):
                raise InvalidInput("not an object, true or false")
            self.validator = compile_schema(self.root)
        except InvalidInput as error:
            raise InvalidInput(f"The {role}'s schema is {error.message}", hint=error.hint) from None
        self.draft = _DRAFTS.get(jsonschema_rs.validator_cls_for(self.root), 4)
        self._resources: dict[str, Any] = {_ROOT_ADDRESS: self.root}
        self._bases: dict[int, str] = {}
        self._mixes_drafts = False
        # Most schemas name none of their parts and have one draft, which saves a walk.
        has_names = any(keyword in text for keyword in (b'"$id"', b'"$anchor"', b'"$dynamicAnchor"'))
        declares_draft = isinstance(self.root, dict) and "$schema" in self.root
        if has_names or text.count(b'"$schema"') > int(declares_draft):
            self._index(self.root, _ROOT_ADDRESS)

    @cached_property
    def has_one_base(self) -> bool:
        """Whether a reference means the same wherever it stands."""
        return len(set(self._bases.values())) <= 1

    def require_known_draft(self) -> None:
        """Raises `Undecided` if the schema's draft can't be compared."""
        if self.draft == 4:
            raise Undecided("draft 4 can't be compared")
        if self._mixes_drafts:
            raise Undecided("a schema that mixes drafts can't be compared")

    def target(self, reference: str, parent: Any) -> Any:
        """Returns the subschema that a `$ref` in `parent` leads to, or None if it is not in this document."""
        address, fragment = _join(self._bases.get(id(parent), _ROOT_ADDRESS), reference)
        if fragment and not fragment.startswith("/"):
            return self._resources.get(f"{address}#{fragment}")
        found = follow_pointer(self._resources.get(address), fragment)
        return found if isinstance(found, dict | bool) else None

    def _index(self, schema: Any, base: str) -> None:
        anchors = [schema.get("$anchor"), schema.get("$dynamicAnchor")] if self.draft > 7 else []
        if isinstance(schema.get("$id"), str) and (self.draft > 7 or "$ref" not in schema):
            base, fragment = _join(base, schema["$id"])
            if not fragment:
                self._name(base, schema)
            anchors.append(fragment)
        for anchor in filter(None, anchors):
            self._name(f"{base}#{anchor}", schema)
        self._bases[id(schema)] = base
        if isinstance(schema.get("$schema"), str):
            self._mixes_drafts |= _DRAFTS.get(jsonschema_rs.validator_cls_for(schema)) != self.draft
        for child in _subschemas(schema):
            self._index(child, base)

    def _name(self, address: str, schema: Any) -> None:
        if self._resources.setdefault(address, schema) is not schema:
            self._resources[address] = None  # Validators differ on which of the two is meant.


def unchanged_references(first: SchemaDocument, second: SchemaDocument) -> set[bytes]:
    """Returns the references that lead to the same text in both documents, all the way down."""
    if first.draft != second.draft or not (first.has_one_base and second.has_one_base):
        return set()
    written = set(references(first.text))
    same: set[bytes] = set()
    users: dict[bytes, list[bytes]] = {}
    for reference in written:
        if address := msgspec.json.decode(b"{%s}" % reference).get("$ref"):
            ours, theirs = (spell(document.target(address, document.root)) for document in (first, second))
            if ours == theirs != b"null":
                same.add(reference)
                for used in references(ours):
                    users.setdefault(used, []).append(reference)
    changed = list(written - same)
    while changed:
        spoiled = same.intersection(users.get(changed.pop(), ()))
        same -= spoiled
        changed += spoiled
    return same


def _join(base: str, reference: str) -> tuple[str, str]:
    if reference.startswith("#"):
        return base, reference[1:]
    address, fragment = urldefrag(urljoin(base, reference))
    return address, fragment


def _subschemas(schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for keyword, value in schema.items():
        if keyword in _BY_NAME and isinstance(value, dict):
            value = list(value.values())
        if keyword not in _DATA:
            yield from (item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict))


def _as_json(schema: Any) -> bytes:
    _check_nesting(schema)
    try:
        text = msgspec.json.encode(schema)
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"not JSON: {error}") from None
    if len(text) > _MAX_BYTES:
        raise InvalidInput(f"larger than the limit of {_MAX_BYTES:,} bytes")
    return text


def _check_nesting(schema: Any) -> None:
    level, seen = [schema], 0
    for _ in range(MAX_NESTING + 1):
        nested = [value for value in level if isinstance(value, dict | list | tuple)]
        if not nested:
            return
        # Counted here too, since shared parts (YAML aliases) can spell out to any size.
        if (seen := seen + sum(map(len, nested))) > _MAX_BYTES // 2:
            raise InvalidInput(f"larger than the limit of {_MAX_BYTES:,} bytes")
        level = [item for value in nested for item in (value.values() if isinstance(value, dict) else value)]
    raise InvalidInput(f"nested deeper than the limit of {MAX_NESTING} levels")
