"""Turns the keywords of a schema into constraints, as far as a search asks for them."""

from collections.abc import Hashable, Iterable, Iterator
from enum import IntEnum, auto
from fractions import Fraction
from itertools import product
from typing import Any, NamedTuple

from backstay.compat import logic
from backstay.compat.document import SchemaDocument, references, spell, unchanged_references
from backstay.compat.logic import (
    AllOf,
    AnyOf,
    Branch,
    Emits,
    Entries,
    Goal,
    Items,
    Node,
    Opposite,
    Required,
    StepBudget,
    Undecided,
    Unknown,
    union,
)

_MOST_COVERS = 256
_INTEGER = logic.MultipleOf(Fraction(1))
_SIZES = {"Length": "string", "Items": "array", "Properties": "object"}
_SINCE_2019 = {
    *("dependentRequired", "dependentSchemas", "minContains", "maxContains"),
    *("unevaluatedItems", "unevaluatedProperties", "$recursiveRef"),
}
_SINCE_2020 = {"prefixItems", "$dynamicRef"}
_IGNORED = {
    4: {"if", *_SINCE_2019, *_SINCE_2020},
    6: {"if", *_SINCE_2019, *_SINCE_2020},
    7: _SINCE_2019 | _SINCE_2020,
    2019: _SINCE_2020,
    2020: {"$recursiveRef"},
}


class Interpretation(IntEnum):
    """How a subschema is read: as a validator reads it, or as the description of what a writer emits."""

    PLAIN = auto()  # As a validator reads it.
    CLOSED = auto()  # As a writer: `properties` lists all that is emitted.
    CONDITIONAL = auto()  # A writer's `then` or the like: it may add keys, but it isn't the whole list.


class Subschemas:
    """The subschemas of one comparison. Those that read the same in both documents are one object."""

    def __init__(self, writer: SchemaDocument, reader: SchemaDocument, budget: StepBudget) -> None:
        self.budget = budget
        self._unchanged = unchanged_references(writer, reader)
        self._by_place: dict[Hashable, Subschema] = {}
        self._by_text: dict[Hashable, Subschema] = {}

    def get(self, raw: Any, document: SchemaDocument, reading: Interpretation) -> "Subschema":
        """Returns the one object for a part of a document, read in this way."""
        place = (id(raw), document, reading)
        if place not in self._by_place:
            text = spell(raw)
            if self._unchanged.issuperset(references(text)):
                scope: Hashable = document.draft
            else:
                scope = document if document.has_one_base else place[:2]
            if (key := (text, scope, reading)) not in self._by_text:
                self._by_text[key] = Subschema(raw, document, reading, self)
            self._by_place[place] = self._by_text[key]
        return self._by_place[place]


class Subschema(Node):
    """One subschema as a constraint. Its keywords are translated when they are first needed."""

    def __init__(self, raw: Any, document: SchemaDocument, reading: Interpretation, schemas: Subschemas) -> None:
        self.raw, self.document, self.reading, self.schemas = raw, document, reading, schemas
        self.emits = reading is not Interpretation.PLAIN
        self._plain = None if self.emits else self
        self._body: Node | None = None
        self._building = False
        self.keywords = _in_force(raw, document.draft)
        if "type" in self.keywords:
            self.types = {raw["type"]} if isinstance(raw["type"], str) else set(raw["type"])
            self.kinds = frozenset("number" if name == "integer" else name for name in self.types)

    @property
    def plain(self) -> "Subschema":
        """The same subschema, as a validator reads it."""
        if self._plain is None:
            self._plain = self.child(self.raw, Interpretation.PLAIN)
        return self._plain

    @property
    def body(self) -> Node:
        """The constraint that its keywords come to."""
        if self._body is None:
            if self._building:
                raise Undecided("a $ref leads back to itself without entering the value")
            self._building = True
            found = self.keywords
            nodes = [*self._values(found), *self._logic(found)]
            if "object" in self.kinds or "array" in self.kinds:
                nodes += [*self._object(found), *self._array(found), *self._unevaluated(found)]
            self._body = nodes[0] if len(nodes) == 1 else AllOf(nodes)
        return self._body

    def holds(self, value: Any) -> bool:
        self.schemas.budget.spend()
        return self.body.holds(value)

    def parts(self, wanted: bool) -> Iterable[Node]:
        return (self.body if wanted else ~self.body,)

    def child(self, raw: Any, reading: Interpretation | None = None) -> "Subschema":
        """Returns a subschema within this one, which by default is read in the same way."""
        return self.schemas.get(raw, self.document, reading or self.reading)

    def referred(self) -> "Subschema | None":
        """Returns what its `$ref` leads to, or None if that is outside the document."""
        target = self.document.target(self.raw["$ref"], self.raw)
        return None if target is None else self.child(target)

    def tuple_and_rest(self, found: dict[str, Any]) -> tuple[list[Any], Any]:
        """Returns the schemas of an array's first items and that of the rest, in any draft's spelling."""
        if isinstance(found.get("items"), list):
            return found["items"], found.get("additionalItems")
        return found.get("prefixItems", []), found.get("items")

    @property
    def _conditional(self) -> Interpretation:
        return Interpretation.CONDITIONAL if self.emits else Interpretation.PLAIN

    def _in_place(self, raw: Any, reading: Interpretation | None = None) -> "Subschema":
        """Returns a subschema of the same value. It is built at once, which exposes a loop of references."""
        schema = self.child(raw, reading)
        _ = schema.body
        return schema

    def _values(self, found: dict[str, Any]) -> Iterator[Node]:
        if "type" in found:
            yield logic.Kinds(self.kinds)
            if "integer" in self.types and "number" not in self.types:
                yield _INTEGER
        if self.document.draft <= 7 and (content := found.keys() & {"contentEncoding", "contentMediaType"}):
            yield logic.TextRule(**{keyword: found[keyword] for keyword in sorted(content)})
        literal = (Emits(opens=True),) if self.emits else ()
        for keyword, value in found.items():
            match keyword:
                case "const" | "enum":
                    yield logic.one_of_values([value] if keyword == "const" else value, literal)
                case "minimum" | "exclusiveMinimum":
                    yield logic.Above(value, inclusive=keyword == "minimum")
                case "maximum" | "exclusiveMaximum":
                    yield Opposite(logic.Above(value, inclusive=keyword != "maximum"))
                case "multipleOf":
                    yield logic.MultipleOf(Fraction(repr(value)))
                case "minLength" | "minItems" | "minProperties":
                    yield logic.AtLeast(int(value), _SIZES[keyword[3:]])
                case "maxLength" | "maxItems" | "maxProperties":
                    yield logic.at_most(int(value), _SIZES[keyword[3:]])
                case "pattern":
                    yield logic.matching(value)
                case "$dynamicRef" | "$recursiveRef":
                    yield Unknown(keyword)

    def _object(self, found: dict[str, Any]) -> Iterator[Node]:
        listed = found.get("properties", {})
        named = {*listed, *found.get("required", ())}
        if "required" in found:
            # Tags come first, because they tell the branches of a union apart at once.
            yield Required(sorted(found["required"], key=lambda name: not _is_tag(listed.get(name))))
        if listed:
            yield logic.Fields({name: self.child(raw) for name, raw in listed.items()})
        patterns = {logic.matching(text): raw for text, raw in found.get("patternProperties", {}).items()}
        for pattern, raw in patterns.items():
            yield Entries(pattern, self.child(raw))
        if "additionalProperties" in found:
            yield Entries(logic.other_keys(listed, patterns), self.child(found["additionalProperties"]))
        if "propertyNames" in found:
            yield Entries(~self.child(found["propertyNames"]), logic.NOTHING)
        for name, needs in _dependencies(found):
            if isinstance(needs, list):
                named.update(needs)
            then = Required(needs) if isinstance(needs, list) else self._in_place(needs, self._conditional)
            yield AnyOf((Opposite(Required([name])), then))
        closes = "properties" in found and self.reading is Interpretation.CLOSED
        # One that asks for more keys than it names would otherwise emit nothing, and so fit any reader.
        opens = found.get("minProperties", 0) > len(named) and closes
        opens |= "additionalProperties" in found or "unevaluatedProperties" in found
        if self.emits and (named or patterns or closes or opens):
            yield Emits(frozenset(named), tuple(patterns), closes, opens)

    def _array(self, found: dict[str, Any]) -> Iterator[Node]:
        first, rest = self.tuple_and_rest(found)
        for index, raw in enumerate(first):
            yield Items(self.child(raw), index, index + 1)
        if rest is not None:
            yield Items(self.child(rest), len(first))
        if found.get("uniqueItems"):
            yield logic.Unique()
        if "contains" in found:
            wanted = self.child(found["contains"], self._conditional)
            yield logic.Contains(wanted, int(found.get("minContains", 1)))
            if "maxContains" in found:
                yield Opposite(logic.Contains(wanted.plain, int(found["maxContains"]) + 1))

    def _logic(self, found: dict[str, Any]) -> Iterator[Node]:
        if "$ref" in found:
            target = self.referred()
            yield self._in_place(target.raw) if target else Unknown(f"the $ref to {found['$ref']}")
        yield from map(self._in_place, found.get("allOf", ()))
        for keyword in ("anyOf", "oneOf"):
            if keyword in found:
                branches = [self._in_place(raw)._as_branch() for raw in found[keyword]]
                yield union(branches, exclusive=keyword == "oneOf")
        if "not" in found:
            yield ~self._in_place(found["not"], Interpretation.PLAIN)
        if "if" in found:
            test, then, otherwise = self._if_then_else(found, self._conditional)
            yield AnyOf((AllOf((test, then)), AllOf((~test, otherwise))))

    def _as_branch(self) -> Branch:
        found = self.keywords
        if "$ref" in found and (target := self.referred()):
            return target._as_branch()._replace(node=self)
        tags = {}
        if found.get("type") == "object":
            for name in found.get("required", ()):
                if _is_tag(raw := found.get("properties", {}).get(name)):
                    tags[name] = _scalars(self.child(raw).keywords)
        return Branch(self, _scalars(found), {name: values for name, values in tags.items() if values})

    def _if_then_else(self, found: dict[str, Any], reading: Interpretation) -> list["Subschema"]:
        return [self._in_place(found.get(keyword, True), reading) for keyword in ("if", "then", "else")]

    def _unevaluated(self, found: dict[str, Any]) -> Iterator[Node]:
        for keyword, kind in (("unevaluatedProperties", "object"), ("unevaluatedItems", "array")):
            if keyword not in found:
                continue
            rest = self.child(found[keyword])
            try:
                covers = self.plain._covers(kind, outermost=True)
            except _Unlisted:
                yield Unknown(f"{keyword} in this form", kind)
            else:
                yield AnyOf((~logic.ONLY[kind], *(cover.leaving(rest, kind) for cover in covers)))

    def _covers(self, kind: str, outermost: bool = False) -> list["_Cover"]:
        """Returns each way in which the subschemas that hold can have evaluated a value's keys or items."""
        self.schemas.budget.spend()
        found = self.keywords
        if kind == "object":
            total = "additionalProperties" in found or ("unevaluatedProperties" in found and not outermost)
            own = _Cover((), tuple(found.get("properties", ())), tuple(found.get("patternProperties", ())))
        else:
            first, rest = self.tuple_and_rest(found)
            total = rest is not None or ("unevaluatedItems" in found and not outermost)
            own = _Cover(items=len(first))
        if total:
            return [_Cover(total=True)]
        if found.keys() & {"$dynamicRef", "$recursiveRef"} or (kind == "array" and "contains" in found):
            raise _Unlisted

        def given(schema: Subschema | None, *conditions: Node) -> list[_Cover]:
            if schema is None:
                raise _Unlisted
            return _combine([[_Cover((schema, *conditions))], schema._covers(kind)])

        factors = [[own], *(given(self.child(raw)) for raw in found.get("allOf", ()))]
        factors += [[_Cover(), *given(self.child(raw))] for raw in found.get("anyOf", ())]
        if "$ref" in found:
            factors.append(given(self.referred()))
        if "oneOf" in found:
            factors.append([cover for raw in found["oneOf"] for cover in given(self.child(raw))])
        if "if" in found:
            test, then, otherwise = self._if_then_else(found, Interpretation.PLAIN)
            factors.append([*_combine([given(test), given(then)]), *given(otherwise, ~test)])
        if kind == "object":
            if "dependencies" in found:
                raise _Unlisted
            for name, raw in found.get("dependentSchemas", {}).items():
                factors.append([_Cover(), *given(self.child(raw), Required([name]))])
        return _combine(factors)


class _Unlisted(Exception):
    """The covers are too many to list, or depend on more than which subschemas hold."""


class _Cover(NamedTuple):
    """If the conditions hold, these keys or first items count as evaluated; with `total`, all do."""

    conditions: Goal = ()
    names: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()
    items: int = 0
    total: bool = False

    def leaving(self, rest: Node, kind: str) -> Node:
        if self.total:
            return AllOf(self.conditions)
        keys = logic.other_keys(self.names, map(logic.matching, self.patterns))
        return AllOf((*self.conditions, Entries(keys, rest) if kind == "object" else Items(rest, self.items)))


def _combine(factors: list[list[_Cover]]) -> list[_Cover]:
    covers = [_Cover()]
    for factor in factors:
        if len(covers) * len(factor) > _MOST_COVERS:
            raise _Unlisted
        covers = [
            _Cover(
                a.conditions + b.conditions,
                a.names + b.names,
                a.patterns + b.patterns,
                max(a.items, b.items),
                a.total or b.total,
            )
            for a, b in product(covers, factor)
        ]
    return covers


def _in_force(raw: dict[str, Any] | bool, draft: int) -> dict[str, Any]:
    """Returns the keywords that count in this draft."""
    if isinstance(raw, bool):
        return {} if raw else {"enum": []}
    if draft <= 7 and "$ref" in raw:
        return {"$ref": raw["$ref"]}
    ignored = _IGNORED[draft]
    return raw if ignored.isdisjoint(raw) else {key: value for key, value in raw.items() if key not in ignored}


def _dependencies(found: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    # The validator honours `dependencies` in every draft.
    for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
        yield from found.get(keyword, {}).items()


def _scalars(found: dict[str, Any]) -> list[Any] | None:
    values = [found["const"]] if "const" in found else found.get("enum")
    return None if values is None or any(isinstance(value, list | dict) for value in values) else values


def _is_tag(raw: Any) -> bool:
    return isinstance(raw, dict) and ("const" in raw or "enum" in raw)
