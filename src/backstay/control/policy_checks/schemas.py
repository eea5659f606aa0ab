"""Questions about a JSON Schema: which arguments it has, of which types, and whether any value meets it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from backstay.compat.budget import Budget, Undecided
from backstay.compat.document import Document
from backstay.compat.keywords import Reading, Schemas
from backstay.compat.logic import KIND_OF, ONLY, Node
from backstay.compat.scalars import NO_VALUE
from backstay.compat.search import Search

ITEM = "[]"
ALL_KINDS = frozenset(ONLY)
_STEPS = 200_000
_MOST_ARGUMENTS = 2_000

Subschema = tuple[Document, Any]
Path = tuple[str, ...]
"""An argument: its name, then those of its fields. `ITEM` stands for any item of a list."""


class Solver:
    """Decides questions about a rule and a tool's schema. One that it can't decide is answered with False."""

    def __init__(self, rule: Document, tool: Document | None = None) -> None:
        self._schemas = Schemas(tool or rule, rule, Budget(_STEPS))
        self._is_readable = 4 not in (rule.draft, (tool or rule).draft)
        self._tool = tool and tool.root

    def is_empty(self, *schemas: Subschema, kind: str | None = None, failing: Subschema | None = None) -> bool:
        """Whether it is proved that no value of this kind meets all the schemas, and fails `failing`."""
        if self._is_readable:
            with suppress(Undecided, RecursionError):
                goal = [*map(self._node, schemas), *([ONLY[kind]] if kind else [])]
                goal += [~self._node(failing)] if failing else []
                search = Search(self._schemas.budget)
                return search.find(tuple(goal)) is NO_VALUE and not search.gaps
        return False

    def _node(self, subschema: Subschema) -> Node:
        document, schema = subschema
        # A tool that lists its arguments is called with those alone.
        return self._schemas.get(schema, document, Reading.CLOSED if schema is self._tool else Reading.PLAIN)

    def rejects(self, document: Document, schema: Any, value: Any) -> bool:
        """Whether it is proved that the value fails the schema."""
        if self._is_readable:
            with suppress(Undecided, RecursionError):
                return not self._schemas.get(schema, document, Reading.PLAIN).holds(value)
        return False


class Argument:
    """What a schema says of one value. It has several `schemas` if branches of a union each describe it."""

    def __init__(self, document: Document, schemas: list[Any]) -> None:
        self.document = document
        self.schemas = schemas
        self.members = list(_members(document, schemas))
        self.kinds = frozenset[str]().union(*(kinds_of(document, schema) for schema in schemas))
        self.fields = list(dict.fromkeys(name for member in self.members for name in member.get("properties", ())))
        self.values = [value for member in self.members for value in listed_values(member)]

    @property
    def takes_other_fields(self) -> bool:
        """Whether it says that it takes fields that it doesn't list, or describes no fields at all."""
        others = [member["additionalProperties"] for member in self.members if "additionalProperties" in member]
        lists_fields = any("properties" in member for member in self.members)
        return any(other is not False for other in others) or not (others or lists_fields)

    def requires(self, name: str) -> bool:
        """Whether a field must be given."""
        return any(name in member.get("required", ()) for member in self.members)

    def child(self, step: str) -> "Argument | None":
        """A field, or with `ITEM` a list's items. None if it has no such field."""
        if step == ITEM:
            found = [schema for member in self.members for schema in _items(member)]
            return Argument(self.document, found or [True]) if "array" in self.kinds else None
        if "object" not in self.kinds:
            return None
        found = [member["properties"][step] for member in self.members if step in member.get("properties", ())]
        for member in self.members:
            found += [schema for text, schema in member.get("patternProperties", {}).items() if _matches(text, step)]
        if not found and self.takes_other_fields:
            found = [other for member in self.members if (other := member.get("additionalProperties"))] or [True]
        return Argument(self.document, found) if found else None

    def at(self, path: Path) -> "Argument | None":
        """The value at a path below this one, if there is one."""
        found: Argument | None = self
        for step in path:
            found = found and found.child(step)
        return found

    def paths(self) -> list[Path]:
        """The fields that it lists, at any depth, shallowest first."""
        found: list[Path] = []
        queue: list[tuple[Path, Argument, frozenset[int]]] = [((), self, frozenset())]
        for path, argument, above in queue:
            here = {id(member) for member in argument.members}
            if above.isdisjoint(here) and len(queue) < _MOST_ARGUMENTS:
                found += [(*path, name) for name in argument.fields]
                for step in (*argument.fields, ITEM) if here else ():
                    if child := argument.child(step):
                        queue.append(((*path, step), child, above | here))
        return found


def name_of(path: Path) -> str:
    """A path as messages show it, such as `lines[].cents`."""
    return ".".join(path).replace(f".{ITEM}", ITEM)


def listed_values(schema: dict[str, Any]) -> list[Any]:
    """The values of a schema's `const` or `enum`."""
    return [schema["const"]] if "const" in schema else list(schema.get("enum", ()))


def declared_kinds(schema: dict[str, Any]) -> frozenset[str]:
    """The kinds of value that a schema's own `type` allows. An integer is a number."""
    names = schema.get("type", ALL_KINDS)
    return frozenset("number" if name == "integer" else name for name in ([names] if isinstance(names, str) else names))


def kinds_of(document: Document, schema: Any, above: frozenset[int] = frozenset()) -> frozenset[str]:
    """The kinds of value that a schema allows, following its references and unions."""
    if not isinstance(schema, dict) or id(schema) in above:
        return frozenset() if schema is False else ALL_KINDS
    above |= {id(schema)}
    kinds = declared_kinds(schema)
    if values := listed_values(schema):
        kinds &= {KIND_OF[type(value)] for value in values}
    for part in (*schema.get("allOf", ()), _target(document, schema)):
        kinds &= kinds_of(document, part, above)
    for keyword in schema.keys() & {"anyOf", "oneOf"}:
        kinds &= frozenset[str]().union(*(kinds_of(document, branch, above) for branch in schema[keyword]))
    return kinds


def _members(document: Document, schemas: list[Any]) -> Iterator[dict[str, Any]]:
    """The schemas, and each of their subschemas that describes the same value."""
    queue, seen = list(schemas), set()
    for schema in queue:
        if isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            queue += [_target(document, schema), schema.get("then"), schema.get("else")]
            queue += [part for keyword in ("allOf", "anyOf", "oneOf") for part in schema.get(keyword, ())]


def _target(document: Document, schema: dict[str, Any]) -> Any:
    return document.target(schema["$ref"], schema) if "$ref" in schema else None


def _items(schema: dict[str, Any]) -> list[Any]:
    items = schema.get("items", [])
    return [*schema.get("prefixItems", ()), *(items if isinstance(items, list) else [items])]


def _matches(pattern: str, name: str) -> bool:
    try:
        return re.search(pattern, name) is not None
    except re.error:
        return True  # JSON Schema has patterns that Python lacks.
