"""Changes that leave a value valid but alter what the reader makes of it."""

from collections import deque
from collections.abc import Iterator
from itertools import product
from typing import Any, Literal

from backstay.compat.document import spell
from backstay.compat.keywords import Subschema
from backstay.compat.logic import KIND_OF, json_key, matching
from backstay.core.record import Record

HazardKind = Literal["ignored_field", "default_added", "default_changed", "narrower_format", "removed_tool"]

_FORWARDING_KEYWORDS = {"$ref", "anyOf", "oneOf", "discriminator", "default", "title", "description"}
_WIDER_FORMATS = {
    "uri": {"uri-reference", "iri", "iri-reference"},
    "uri-reference": {"iri-reference"},
    "iri": {"iri-reference"},
    "email": {"idn-email"},
    "hostname": {"idn-hostname"},
    "int32": {"int64"},
    "float": {"double"},
    **{f"uuid{version}": {"uuid"} for version in range(1, 9)},
}


class Hazard(Record, frozen=True):
    """A change at one place of a value that no validator would notice."""

    kind: HazardKind
    path: str
    message: str


class _Shape:
    """One branch of a schema's unions, with its `allOf` and `$ref` merged in."""

    def __init__(self, parts: tuple[Subschema, ...]) -> None:
        self.kinds = set(KIND_OF.values())
        self.fields: dict[str, tuple[Subschema, ...]] = {}
        self.required: set[str] = set()
        self.sometimes: set[str] = set()  # Keys listed only under a condition.
        self.children: dict[str, tuple[Subschema, ...]] = {}  # By the step in a path: [0], [*] or .*
        self.patterns: dict[str, Subschema] = {}
        self.keywords: dict[str, Any] = {}
        for part in parts:
            found = part.keywords
            self.keywords = found | self.keywords
            self.kinds &= part.kinds
            self.required.update(found.get("required", ()))
            for raw in (found.get("then"), found.get("else"), *found.get("dependentSchemas", {}).values()):
                self.sometimes.update(raw.get("properties", ()) if isinstance(raw, dict) else ())
            for name, raw in found.get("properties", {}).items():
                self.fields[name] = (*self.fields.get(name, ()), part.child(raw))
            self.patterns |= {text: part.child(raw) for text, raw in found.get("patternProperties", {}).items()}
            first, rest = part.tuple_and_rest(found)
            steps = {f"[{index}]": raw for index, raw in enumerate(first)}
            for step, raw in (steps | {"[*]": rest, ".*": found.get("additionalProperties")}).items():
                if isinstance(raw, dict) and raw:
                    self.children[step] = (*self.children.get(step, ()), part.child(raw))
        self.tags = {name: tag for name, field in self.fields.items() if (tag := _values(field[0].keywords))}

    def likeness(self, other: "_Shape") -> tuple[bool, bool, int, int]:
        """Returns a key that ranks how surely a value of the `other` shape is read as this one."""
        return (
            self.agrees_with(other),
            self.keywords.get("format") in (None, other.keywords.get("format")),
            len(self.fields.keys() & other.fields.keys()),
            -len(self.fields),
        )

    def agrees_with(self, other: "_Shape") -> bool:
        return all(tag & other.tags.get(name, tag) for name, tag in self.tags.items())

    def unlisted(self, name: str) -> tuple[Subschema, ...]:
        """Returns the schemas for a key that `properties` doesn't list."""
        matched = tuple(schema for text, schema in self.patterns.items() if matching(text).holds(name))
        return matched or self.children.get(".*", ())


_Pair = tuple[tuple[Subschema, ...], tuple[Subschema, ...]]


def find_hazards(writer: Subschema, reader: Subschema) -> Iterator[Hazard]:
    """Walks both schemas side by side. A definition used in many places is reported at the nearest one."""
    queue: deque[tuple[str, _Pair]] = deque([("$", ((writer,), (reader,)))])
    seen: set[_Pair] = set()
    while queue:
        path, (ours_at, theirs_at) = queue.popleft()
        pair = tuple(dict.fromkeys(ours_at)), tuple(dict.fromkeys(theirs_at))
        if pair[0] == pair[1] or pair in seen:
            continue
        seen.add(pair)
        ours, theirs = (_branches(side) for side in pair)
        shared = {branch[-1] for branch in theirs if len(branch) > 1}
        changed = [branch for branch in ours if not _is_among(branch, theirs, shared)]
        candidates = [_Shape(branch) for branch in theirs] if changed else []
        if not any(s.children or s.patterns or s.keywords.keys() & {"properties", "format"} for s in candidates):
            continue
        for written in map(_Shape, changed):
            writer.schemas.budget.spend(len(candidates))
            fitting = [shape for shape in candidates if shape.kinds & written.kinds]
            read = max(fitting, key=lambda shape: shape.likeness(written), default=None)
            if read and (len(fitting) == 1 or read.agrees_with(written)):
                yield from _compare(written, read, path)
                queue.extend((path + step, inner) for step, inner in _inner_pairs(written, read))


def _is_among(branch: tuple[Subschema, ...], others: list[tuple[Subschema, ...]], ends: set[Subschema]) -> bool:
    """Says whether the branch only leads to a subschema that a branch of the other side leads to as well."""

    def only_leads(parts: tuple[Subschema, ...]) -> bool:
        return all(part.raw.keys() <= _FORWARDING_KEYWORDS for part in parts[:-1] if isinstance(part.raw, dict))

    return (
        branch[-1] in ends
        and only_leads(branch)
        and any(other[-1] is branch[-1] and only_leads(other) for other in others)
    )


def _branches(schemas: tuple[Subschema, ...]) -> list[tuple[Subschema, ...]]:
    """Returns the subschemas that apply together, for each way through the unions."""
    branches: list[tuple[Subschema, ...]] = [()]
    for schema in schemas:
        found = schema.keywords
        target = schema.referred() if "$ref" in found else None
        factors = [_branches((*filter(None, [target]), *map(schema.child, found.get("allOf", ()))))]
        for union in found.keys() & {"anyOf", "oneOf"}:
            factors.append([way for raw in found[union] for way in _branches((schema.child(raw),))])
        grown = []
        for start, *ways in product(branches, *factors):
            grown.append(sum(ways, (*start, schema)))
            schema.schemas.budget.spend(len(grown[-1]))
        branches = grown
    return branches


def _inner_pairs(written: _Shape, read: _Shape) -> Iterator[tuple[str, _Pair]]:
    for name, field in written.fields.items():
        yield _step(name), (field, read.fields.get(name) or read.unlisted(name))
    for step in written.children | read.children:
        rest = step if step == ".*" else "[*]"
        ours, theirs = (shape.children.get(step) or shape.children.get(rest) for shape in (written, read))
        if ours and theirs:
            yield step, (ours, theirs)
    for text, schema in written.patterns.items():
        if text in read.patterns:
            yield ".*", ((schema,), (read.patterns[text],))


def _compare(written: _Shape, read: _Shape, path: str) -> Iterator[Hazard]:
    promised, expected = written.keywords.get("format"), read.keywords.get("format")
    if expected not in (None, promised, *_WIDER_FORMATS.get(promised or "", ())) and (
        written.kinds & read.kinds & {"string", "number"}
    ):
        promise = f"the writer emits {promised}" if promised else "the writer promises none"
        yield Hazard("narrower_format", path, f"The reader expects the format {expected} at {path}; {promise}.")
    if "object" not in written.kinds & read.kinds:
        return
    if "properties" in read.keywords and read.keywords.get("additionalProperties") is not False:
        for name in written.fields:
            if name not in read.fields and name not in read.sometimes and not read.unlisted(name):
                at = path + _step(name)
                yield Hazard("ignored_field", at, f"The writer emits {at}, which the reader ignores.")
    for name, field in read.fields.items():
        if name in written.required or field == written.fields.get(name):
            continue
        at, old, new = path + _step(name), _default(written.fields.get(name, ())), _default(field)
        if new and not old:
            sends = "doesn't always send" if name in written.fields else "doesn't list"
            message = f"The reader would invent {_show(new)} for {at}, which the writer {sends}."
            yield Hazard("default_added", at, message)
        elif json_key(old) != json_key(new):
            message = f"The default of {at} is {_show(old)} for the writer and {_show(new)} for the reader."
            yield Hazard("default_changed", at, message)


def _default(field: tuple[Subschema, ...]) -> list[Any]:
    """Returns the field's default in a list, which is empty if it has none."""
    # Read from the raw schema: generators for draft 7 put a default beside a `$ref` too.
    first, *others = _branches(field)
    everywhere = [part for part in first if all(part in branch for branch in others)]
    return [part.raw["default"] for part in everywhere if isinstance(part.raw, dict) and "default" in part.raw][:1]


def _values(keywords: dict[str, Any]) -> set[Any]:
    return set(map(json_key, [keywords["const"]] if "const" in keywords else keywords.get("enum", ())))


def _show(default: list[Any]) -> str:
    text = spell(default[0]).decode() if default else "unset"
    return text if len(text) <= 80 else text[:77] + "..."


def _step(key: str) -> str:
    return f".{key}" if key.isidentifier() else f"[{spell(key).decode()}]"
