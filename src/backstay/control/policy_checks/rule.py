"""Reads the JSON Schemas of rules and tools, and finds the faults that a rule has whatever tool it is for."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from backstay.compat.document import SchemaDocument
from backstay.compat.keywords import Interpretation, Subschemas
from backstay.compat.logic import KIND_OF, ONLY, Node, StepBudget, Undecided
from backstay.compat.search import WitnessSearch
from backstay.compat.witnesses import NO_VALUE
from backstay.core.errors import InvalidInput
from backstay.core.schemas import compile_schema
from backstay.manifest.reading import Keys, suggest

ITEM = "[]"
ALL_KINDS = frozenset(ONLY)
_STEPS = 200_000
_MOST_ARGUMENTS = 2_000

Subschema = tuple[SchemaDocument, Any]
Path = tuple[str, ...]
"""An argument: its name, then those of its fields. `ITEM` stands for any item of a list."""
KEYWORDS_BY_KIND = {
    "number": "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
    "string": "minLength maxLength pattern",
    "array": "items prefixItems additionalItems unevaluatedItems contains minContains maxContains minItems maxItems "
    "uniqueItems",
    "object": "properties required additionalProperties patternProperties unevaluatedProperties propertyNames "
    "minProperties maxProperties dependentRequired dependentSchemas dependencies",
}
KIND_OF_KEYWORD = {keyword: kind for kind, keywords in KEYWORDS_BY_KIND.items() for keyword in keywords.split()}
LOGIC = frozenset({"type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf", "not", "if", "then", "else"})
NOUNS = {"number": "a number", "string": "text", "array": "a list", "object": "a mapping", "boolean": "true or false"}
_ANNOTATIONS = frozenset(
    {"title", "description", "examples", "default", "deprecated", "readOnly", "writeOnly", "definitions"}
    | {"$comment", "$schema", "$id", "$anchor", "$defs"}
)
_SYNONYMS = {
    "maximum": "max le lte max_value at_most",
    "minimum": "min ge gte min_value at_least",
    "exclusiveMaximum": "lt below",
    "exclusiveMinimum": "gt above",
    "pattern": "regex regexp matches",
    "const": "eq equals",
    "enum": "in choices allowed values",
}
_NEEDS = {"then": "if", "else": "if", "minContains": "contains", "maxContains": "contains"}
_SINCE = {
    **dict.fromkeys(("const", "contains", "propertyNames"), 6),
    **dict.fromkeys(("if", "then", "else"), 7),
    **dict.fromkeys(("dependentRequired", "dependentSchemas", "minContains", "maxContains"), 2019),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), 2019),
    "prefixItems": 2020,
}
_MOST_PARTS = 20_000


class Solver:
    """Decides questions about a rule and a tool's schema. One that it can't decide is answered with False."""

    def __init__(self, rule: SchemaDocument, tool: SchemaDocument | None = None) -> None:
        self._schemas = Subschemas(tool or rule, rule, StepBudget(_STEPS))
        self._is_readable = 4 not in (rule.draft, (tool or rule).draft)
        self._tool = tool and tool.root

    def is_empty(self, *schemas: Subschema, kind: str | None = None, failing: Subschema | None = None) -> bool:
        """Returns whether it is proved that no value of this kind meets all the schemas, and fails `failing`."""
        if self._is_readable:
            with suppress(Undecided, RecursionError):
                goal = [*map(self._node, schemas), *([ONLY[kind]] if kind else [])]
                goal += [~self._node(failing)] if failing else []
                search = WitnessSearch(self._schemas.budget)
                return search.find(tuple(goal)) is NO_VALUE and not search.gaps
        return False

    def _node(self, subschema: Subschema) -> Node:
        document, schema = subschema
        # A tool that lists its arguments is called with those alone.
        return self._schemas.get(
            schema, document, Interpretation.CLOSED if schema is self._tool else Interpretation.PLAIN
        )

    def rejects(self, document: SchemaDocument, schema: Any, value: Any) -> bool:
        """Returns whether it is proved that the value fails the schema."""
        if self._is_readable:
            with suppress(Undecided, RecursionError):
                return not self._schemas.get(schema, document, Interpretation.PLAIN).holds(value)
        return False


class Argument:
    """What a schema says of one value. It has several `schemas` if branches of a union each describe it."""

    def __init__(self, document: SchemaDocument, schemas: list[Any]) -> None:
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
        """Returns whether a field must be given."""
        return any(name in member.get("required", ()) for member in self.members)

    def child(self, step: str) -> "Argument | None":
        """Returns a field, or with `ITEM` a list's items. None if it has no such field."""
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
        """Returns the value at a path below this one, if there is one."""
        found: Argument | None = self
        for step in path:
            found = found and found.child(step)
        return found

    def paths(self) -> list[Path]:
        """Returns the fields that it lists, at any depth, shallowest first."""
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
    """Returns a path as messages show it, such as `lines[].cents`."""
    return ".".join(path).replace(f".{ITEM}", ITEM)


def listed_values(schema: dict[str, Any]) -> list[Any]:
    """Returns the values of a schema's `const` or `enum`."""
    return [schema["const"]] if "const" in schema else list(schema.get("enum", ()))


def declared_kinds(schema: dict[str, Any]) -> frozenset[str]:
    """Returns the kinds of value that a schema's own `type` allows. An integer is a number."""
    names = schema.get("type", ALL_KINDS)
    return frozenset("number" if name == "integer" else name for name in ([names] if isinstance(names, str) else names))


def kinds_of(document: SchemaDocument, schema: Any, above: frozenset[int] = frozenset()) -> frozenset[str]:
    """Returns the kinds of value that a schema allows, following its references and unions."""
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


def _members(document: SchemaDocument, schemas: list[Any]) -> Iterator[dict[str, Any]]:
    """Yields the schemas, and each of their subschemas that describes the same value."""
    queue, seen = list(schemas), set()
    for schema in queue:
        if isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            queue += [_target(document, schema), schema.get("then"), schema.get("else")]
            queue += [part for keyword in ("allOf", "anyOf", "oneOf") for part in schema.get(keyword, ())]


def _target(document: SchemaDocument, schema: dict[str, Any]) -> Any:
    return document.target(schema["$ref"], schema) if "$ref" in schema else None


def _items(schema: dict[str, Any]) -> list[Any]:
    items = schema.get("items", [])
    return [*schema.get("prefixItems", ()), *(items if isinstance(items, list) else [items])]


def _matches(pattern: str, name: str) -> bool:
    try:
        return re.search(pattern, name) is not None
    except re.error:
        return True  # JSON Schema has patterns that Python lacks.


@dataclass(frozen=True)
class RuleFinding:
    """Something wrong at one place in a rule."""

    keys: Keys
    problem: str
    hint: str | None = None
    blocks: bool = True


@dataclass(frozen=True)
class RulePart:
    """One subschema of a rule."""

    keys: Keys
    schema: Any
    path: Path | None
    """The argument that it judges, or None if that is no one argument."""
    allows: bool
    """True if matching it lets a call through. In `approval`, `not` and `if`, matching is what catches a call."""
    always: bool = True
    """False if it is one of several subschemas that judge the same value."""
    parent: "RulePart | None" = None


class Rule:
    """A schema from a policy's `arguments` or `approval`. If it has `faults`, it can't be compared with a tool."""

    def __init__(self, schema: dict[str, Any], *, allows: bool) -> None:
        self.allows = allows
        self.parts: list[RulePart] = []
        try:
            compile_schema(schema)
            self.document = SchemaDocument(schema, "rule")
        except InvalidInput as error:
            self.faults = [RuleFinding(tuple(getattr(error.__context__, "instance_path", ())), error.message)]
            return
        self.parts = list(islice(self._walk(RulePart((), self.document.root, (), allows)), _MOST_PARTS + 1))
        if len(self.parts) > _MOST_PARTS:
            self.faults = [RuleFinding((), f"has more than {_MOST_PARTS:,} subschemas, with references expanded")]
            return
        parts = list({part.keys: part for part in self.parts if isinstance(part.schema, dict)}.values())
        self.faults = [fault for part in parts for fault in self._ignored_keywords(part)] or self._trivial(parts)

    def _walk(self, part: RulePart) -> Iterator[RulePart]:
        yield part
        if isinstance(part.schema, dict):
            for child in self._children(part):
                yield from self._walk(replace(child, parent=part))

    def _children(self, part: RulePart) -> Iterator[RulePart]:
        def inside(step: str) -> Path | None:
            return None if part.path is None else (*part.path, step)

        for keyword, value in part.schema.items():
            here = replace(part, keys=(*part.keys, keyword), schema=value)
            match keyword:
                case "properties":
                    yield from (replace(child, path=inside(str(child.keys[-1]))) for child in _entries(here))
                case "items" | "prefixItems" | "additionalItems" | "unevaluatedItems" | "contains":
                    here = replace(here, path=inside(ITEM), always=part.always and keyword == "items")
                    yield from _entries(replace(here, always=False)) if isinstance(value, list) else [here]
                case "allOf" | "anyOf" | "oneOf" | "dependentSchemas" | "dependencies":
                    yield from _entries(replace(here, always=False))
                case "not" | "if" | "then" | "else":
                    allows = {"not": not part.allows, "if": False}.get(keyword, part.allows)
                    yield replace(here, allows=allows, always=False)
                case "additionalProperties" | "unevaluatedProperties" | "propertyNames":
                    yield replace(here, path=None)
                case "patternProperties" | "$defs" | "definitions":
                    yield from _entries(replace(here, path=None))
                case "$ref":
                    target = self.document.target(value, part.schema)
                    if not any(above.schema is target for above in ancestry(part)):
                        keys = tuple(value.split("/")[1:]) if value.startswith("#/") else here.keys
                        yield replace(here, keys=keys, schema=target, always=part.always and len(part.schema) == 1)

    def _ignored_keywords(self, part: RulePart) -> Iterator[RuleFinding]:
        schema, draft = part.schema, self.document.draft
        for keyword, value in schema.items():
            keys, kind = (*part.keys, keyword), KIND_OF_KEYWORD.get(keyword)
            if keyword in _ANNOTATIONS or keyword.startswith("x-"):
                continue
            if keyword == "format":
                yield RuleFinding(keys, "formats are not checked, so this would be ignored", "Use pattern or enum.")
            elif not kind and keyword not in LOGIC:
                yield RuleFinding(keys, "unknown keyword, which would be ignored", _meant(keyword, value))
            elif draft < _SINCE.get(keyword, 0) or (draft <= 7 and "$ref" in schema and keyword != "$ref"):
                yield RuleFinding(keys, f"would be ignored here in draft {draft}", "Remove $schema from the rule.")
            elif keyword in _NEEDS and _NEEDS[keyword] not in schema:
                yield RuleFinding(keys, f"would be ignored, as there is no {_NEEDS[keyword]} beside it")
            elif keyword == "if" and not schema.keys() & {"then", "else"}:
                yield RuleFinding(keys, "would be ignored, as there is no then or else beside it")
            elif keyword == "additionalItems" and not isinstance(schema.get("items"), list):
                yield RuleFinding(keys, "would be ignored", "Use items.")
            elif kind and kind != "object" and part.path == ():
                hint = f"Put it under an argument: properties: {{NAME: {{{keyword}: …}}}}"
                yield RuleFinding(keys, f"applies to {NOUNS[kind]}, and here it is given all the arguments", hint)
            elif kind and kind not in declared_kinds(schema):
                yield RuleFinding(keys, f"applies only to {NOUNS[kind]}, which the type beside it rules out")

    def _trivial(self, parts: list[RulePart]) -> list[RuleFinding]:
        """Returns the innermost subschemas that match every value or none."""
        solver, found = Solver(self.document), list[RuleFinding]()
        for part in reversed(parts):
            if _is_deliberate(part) or any(fault.keys[: len(part.keys)] == part.keys for fault in found):
                continue
            schema, is_root = (self.document, part.schema), part.parent is None
            kind, what = ("object", "call") if is_root else (None, "value")
            bounded = {KIND_OF_KEYWORD[keyword] for keyword in part.schema if keyword in KIND_OF_KEYWORD}
            if solver.is_empty(kind=kind, failing=schema):
                hint: str | None = (
                    "If that is meant, write true." if is_root and not self.allows else "Give it a bound."
                )
                found.append(RuleFinding(part.keys, f"matches every {what}", hint))
            elif any(solver.is_empty(schema, kind=each) for each in bounded or [kind]):
                hint = "To forbid a tool, leave it out of `tools`." if self.allows and is_root else None
                found.append(RuleFinding(part.keys, f"matches no {what}: its conditions contradict each other", hint))
        return found[::-1]


def ancestry(part: RulePart | None) -> Iterator[RulePart]:
    """Yields a part, and then each part that it is inside."""
    while part:
        yield part
        part = part.parent


def _entries(part: RulePart) -> Iterator[RulePart]:
    for key, schema in enumerate(part.schema) if isinstance(part.schema, list) else part.schema.items():
        yield replace(part, keys=(*part.keys, key), schema=schema)


def _is_deliberate(part: RulePart) -> bool:
    """Returns whether it is a usual way to write "anything" or "nothing", as `true` and `false` are."""
    if part.parent is None:
        return False
    if part.schema in ({"not": {}}, {"not": True}):
        return True
    is_argument = part.keys[-2:-1] == ("properties",)
    lists_allowed = bool(part.parent.schema.keys() & {"additionalProperties", "unevaluatedProperties"})
    return part.schema.keys() <= _ANNOTATIONS and (lists_allowed or not is_argument)


def _meant(keyword: str, value: Any) -> str | None:
    known = [*KIND_OF_KEYWORD, *sorted(LOGIC)]
    if meant := next((name for name, others in _SYNONYMS.items() if keyword.lower() in others.split()), None):
        return f"Did you mean {meant}?"
    near = suggest(keyword, known)
    if isinstance(value, dict) and (not near or not value.keys().isdisjoint(known)):
        nested = f"If {keyword[:140]} is an argument, put it under properties: {{properties: {{{keyword[:140]}: …}}}}"
        return f"{near} {nested}" if near else nested
    return near
