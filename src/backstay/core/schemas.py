"""Reads values by their JSON Schema: validating, converting, filling defaults and spelling equal values alike.

It needs only the schema, so a worker, the fence and a caller in another language all come to the same result. It never
fetches anything.
"""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, time
from decimal import Decimal
from functools import cached_property
from itertools import islice
from operator import is_
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias
from urllib.parse import unquote
from uuid import UUID

from backstay.core.calls import short_digest
from backstay.core.errors import InvalidInput
from backstay.core.values import canonical_json, encode

if TYPE_CHECKING:
    import jsonschema_rs

Validator: TypeAlias = "jsonschema_rs.Validator"

_MOST_BYTES_EXPLAINED = 2**14

_BOUNDS = frozenset({"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"})
_NUMBERS = frozenset({"integer", "number"})
_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
# The words that pydantic takes, and so all three frameworks.
_BOOLEANS = dict.fromkeys(("1", "on", "t", "true", "y", "yes"), True)
_BOOLEANS |= dict.fromkeys(("0", "off", "f", "false", "n", "no"), False)
_INTEGER = re.compile(r"\s*[+-]?\d[\d_]*(\.0+)?\s*", re.ASCII)
_FINER_THAN_MICROSECONDS = re.compile(r"[.,]\d{6}0*[1-9]")
_MOST_DIGITS = 400
_MOST_SHAPES_KEPT = 4096

ANY_VALUE: dict[str, Any] = {}
"""The schema that says nothing."""


def compile_schema(schema: Any) -> Validator:
    """Returns a validator, or raises `InvalidInput` if the schema is not valid. `format` is not asserted."""
    import jsonschema_rs  # Most commands validate nothing.

    try:
        return jsonschema_rs.validator_for(schema, validate_formats=False, retriever=refuse_to_fetch)
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        raise InvalidInput(f"not a valid JSON Schema: {str(error).splitlines()[0]}") from None


def violation(validator: Validator, value: Any) -> str | None:
    """Describes the first few things wrong with the value, each with its place. It returns None for a valid value."""
    if validator.is_valid(value):
        return None
    problems = []
    for error in _first_errors(validator, value):
        place = ".".join(str(step) for step in error.instance_path)
        message = error.message if len(error.message) <= 300 else f"{error.message[:150]}…{error.message[-150:]}"
        problems.append(f"{place}: {message}" if place else message)
    return "; ".join(problems)


def _first_errors(validator: Validator, value: Any) -> "list[jsonschema_rs.ValidationError]":
    import jsonschema_rs

    # iter_errors builds every error before it yields one, which for a large value can take gigabytes.
    if len(encode(value)) <= _MOST_BYTES_EXPLAINED:
        return list(islice(validator.iter_errors(value), 3))
    try:
        validator.validate(value)
    except jsonschema_rs.ValidationError as error:
        return [error]
    return []


def defaults_of(schema: dict[str, Any]) -> dict[str, Any]:
    """Returns the default of each top-level argument that has one."""
    properties = schema.get("properties", {})
    return {name: rule["default"] for name, rule in properties.items() if isinstance(rule, dict) and "default" in rule}


def refuse_to_fetch(uri: str) -> NoReturn:
    """Stands in for the library's retriever, which would download a `$ref`."""
    raise ValueError("a $ref must point inside the schema")


class NotANumber(Exception):
    """A rule sets a numeric bound on text that is no number."""


class Shape:
    """What a schema says of one place in a value, with its alternatives merged and its references followed.

    A method that changes nothing returns the very object that it was given.
    """

    def __init__(self, root: Any, schemas: list[Any], shapes: dict[tuple[int, ...], "Shape"]) -> None:
        self._root = root
        self._shapes = shapes
        self._branches = list(_reachable(root, schemas, _alternatives))

    @cached_property
    def validator(self) -> Validator:
        """The validator of the whole schema."""
        return compile_schema(self._root)

    @cached_property
    def types(self) -> set[str]:
        """The JSON types that the schema names for this place."""
        types = {name for branch in self._branches for name in _listed(branch.get("type", []))}
        return types | {_TYPE_NAMES.get(type(constant), "object") for constant in self._constants}

    def member(self, name: str) -> "Shape":
        """Returns the shape of one member of an object."""
        return self._members.get(name) or self._other_members

    def converted(self, args: dict[str, Any]) -> dict[str, Any]:
        """Returns the arguments with text turned into the numbers and booleans asked for, unless they are valid."""
        converted: dict[str, Any] = args if self.validator.is_valid(args) else self._converted(args)
        return converted

    def _converted(self, value: Any) -> Any:
        if isinstance(value, dict | list):
            return self._map(value, Shape._converted)
        if isinstance(value, str) and "string" not in self.types and (number := as_decimal(value)) is not None:
            if self.types & _NUMBERS and _INTEGER.fullmatch(value):
                return int(number)
            if "number" in self.types and math.isfinite(number):
                return float(number)
        if "boolean" in self.types and self.types <= {"boolean", "null"} and type(value) in (str, int):
            return _BOOLEANS.get(str(value).lower(), value)
        return value

    def filled(self, value: Any) -> Any:
        """Returns the value with the defaults of what it leaves out, at any depth."""
        if not self._has_defaults:
            return value
        if self._has_inner_defaults:
            value = self._map(value, Shape.filled)
        return self.defaults | value if self.defaults and isinstance(value, dict) else value

    def normal(self, value: Any) -> Any:
        """Returns the value with one spelling for equal decimals, UUIDs and times."""
        if not self.has_spellings:
            return value
        if isinstance(value, str) and self._respell:
            with suppress(ValueError, OverflowError):
                return value if (normal := self._respell(value)) == value else normal
        return self._map(value, Shape.normal)

    def without_defaults(self, value: Any) -> Any:
        """Returns a normal value less each member that equals its default.

        Defaults are left out, not filled in, so that a release which adds an optional argument changes no call.
        """
        if not self._has_defaults:
            return value
        if isinstance(value, dict) and not self.defaults.keys().isdisjoint(value):
            defaults = self._normal_defaults
            same = [name for name in defaults if name in value and _is_same(value[name], defaults[name])]
            value = {name: item for name, item in value.items() if name not in same} if same else value
        return self._map(value, Shape.without_defaults) if self._has_inner_defaults else value

    def identity(self, value: Any) -> Any:
        """Returns a value that is the same for all arguments that give a tool equal values."""
        return self.without_defaults(self.normal(value))

    def comparable(self, value: Any, tool: "Shape") -> Any:
        """Returns a tool's arguments as this shape, which is a rule of the policy, must judge them.

        JSON Schema's bounds pass all text, so text that spells a number becomes that number. Its constants match by
        spelling, so a value that equals one takes that constant's spelling.
        """
        if not self._branches:
            return value
        if isinstance(value, dict):
            return {name: self.member(name).comparable(item, tool.member(name)) for name, item in value.items()}
        if isinstance(value, list) and self._compares_items:
            return [self._item(index).comparable(item, tool._item(index)) for index, item in enumerate(value)]
        if self._constants and tool._respell and value not in self._constants:
            normal = tool.normal(value)
            value = next((each for each in self._constants if _is_same(tool.normal(each), normal)), value)
        return self._as_number(value) if isinstance(value, str) and value not in self._constants else value

    def _as_number(self, text: str) -> Decimal | str:
        if (self._has_bounds or self.types & _NUMBERS) and (number := as_decimal(text)) is not None:
            return number
        if self._has_bounds and not any(map(_accepts_text, self._branches)):
            raise NotANumber(f"{encode(text[:100]).decode()} is not a number")
        return text

    def _map(self, value: Any, change: Callable[["Shape", Any], Any]) -> Any:
        if isinstance(value, dict) and self._branches:
            changed = {name: new for name, old in value.items() if (new := change(self.member(name), old)) is not old}
            return value | changed if changed else value
        if isinstance(value, list) and self._branches:
            items = [change(self._item(index), item) for index, item in enumerate(value)]
            return value if all(map(is_, items, value)) else items
        return value

    def _item(self, index: int) -> "Shape":
        return self._items[min(index, len(self._items) - 1)]

    def _shape(self, schemas: list[Any]) -> "Shape":
        # Shared, so that a recursive schema has a finite number of shapes.
        schemas = [schema for schema in schemas if isinstance(schema, dict)]
        key = tuple(map(id, schemas))
        return self._shapes.get(key) or self._shapes.setdefault(key, Shape(self._root, schemas, self._shapes))

    @cached_property
    def _members(self) -> dict[str, "Shape"]:
        names = {name: None for branch in self._branches for name in branch.get("properties", ())}
        return {name: self._shape([_member_schema(branch, name) for branch in self._branches]) for name in names}

    @cached_property
    def _other_members(self) -> "Shape":
        patterned = [schema for branch in self._branches for schema in branch.get("patternProperties", {}).values()]
        return self._shape([*patterned, *(branch.get("additionalProperties") for branch in self._branches)])

    @cached_property
    def _items(self) -> list["Shape"]:
        """The shapes of a tuple's items, and then that of all further items."""
        layouts = [_item_schemas(branch) for branch in self._branches]
        contained = [branch.get("contains") for branch in self._branches]
        return [
            self._shape([*(layout[min(index, len(layout) - 1)] for layout in layouts), *contained])
            for index in range(max(map(len, layouts), default=1))
        ]

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """The members' defaults, where all alternatives that have the member agree."""
        rules: dict[str, list[Any]] = {}
        for branch in self._branches:
            for name, rule in branch.get("properties", {}).items():
                rules.setdefault(name, []).append(rule if isinstance(rule, dict) else {})
        return {
            name: each[0]["default"]
            for name, each in rules.items()
            if all("default" in rule and rule["default"] == each[0]["default"] for rule in each)
        }

    @cached_property
    def _normal_defaults(self) -> dict[str, Any]:
        return {name: self.member(name).normal(default) for name, default in self.defaults.items()}

    @cached_property
    def _constants(self) -> list[Any]:
        listed = [constant for branch in self._branches for constant in branch.get("enum", ())]
        return listed + [branch["const"] for branch in self._branches if "const" in branch]

    @cached_property
    def _respell(self) -> Callable[[str], Any] | None:
        if any(map(_is_decimal, self._branches)):
            return _normal_decimal
        formats = {branch.get("format") for branch in self._branches if "string" in _listed(branch.get("type"))}
        return _NORMAL_FORMS.get(formats.pop()) if len(formats) == 1 else None

    @cached_property
    def _has_bounds(self) -> bool:
        return any(not _BOUNDS.isdisjoint(branch) for branch in self._branches)

    @cached_property
    def _has_defaults(self) -> bool:
        return any(
            isinstance(rule, dict) and "default" in rule
            for schema in self._within()
            for rule in schema.get("properties", {}).values()
        )

    @cached_property
    def _has_inner_defaults(self) -> bool:
        return any(shape._has_defaults for shape in (*self._members.values(), self._other_members, *self._items))

    @cached_property
    def has_spellings(self) -> bool:
        """Whether `normal` can change a value."""
        return any(_is_decimal(schema) or schema.get("format") in _NORMAL_FORMS for schema in self._within())

    @cached_property
    def _compares_items(self) -> bool:
        return any(item._branches for item in self._items)

    def _within(self) -> Iterator[dict[str, Any]]:
        return _reachable(self._root, self._branches, _subschemas)


_shapes: dict[int, Shape] = {}


def shape_of(schema: Any) -> Shape:
    """Returns the shape of a whole schema. It is kept for the next call, so the schema must not change."""
    shape = _shapes.get(id(schema))
    if shape is None:
        if len(_shapes) >= _MOST_SHAPES_KEPT:
            _shapes.clear()
        # The shape holds the schema, so no other object can take its id.
        shape = _shapes[id(schema)] = Shape(schema, [schema], {})
    return shape


def digest_of(args: Any) -> str:
    """Returns the digest of arguments as they are spelt."""
    return short_digest(canonical_json(args))


def is_digest_of(digest: str, args: Any, schema: Any) -> bool:
    """Says whether the digest is that of these arguments, as they are spelt or in their normal form."""
    return digest == digest_of(args) or digest == digest_of(shape_of(schema).identity(args))


def _is_same(one: Any, other: Any) -> bool:
    # To Python, True equals 1.
    return one is other or (one == other and canonical_json(one) == canonical_json(other))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _reachable(root: Any, schemas: list[Any], step: Callable[[dict[str, Any]], list[Any]]) -> Iterator[dict[str, Any]]:
    waiting, seen = schemas[::-1], set()
    while waiting:
        if isinstance(schema := waiting.pop(), dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            waiting += [*step(schema), _referent(root, schema.get("$ref"))][::-1]


def _referent(root: Any, reference: Any) -> Any:
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    return follow_pointer(root, reference)


def follow_pointer(value: Any, fragment: str) -> Any:
    """Returns the part of a value that a URI fragment such as `#/$defs/Order` points to, or None if there is none."""
    try:
        for step in unquote(fragment).split("/")[1:]:
            value = value[int(step) if isinstance(value, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return value


def _alternatives(schema: dict[str, Any]) -> list[Any]:
    """Returns the subschemas that apply to the same place as the schema."""
    combined = [each for keyword in ("allOf", "anyOf", "oneOf") for each in schema.get(keyword, ())]
    return [*combined, *map(schema.get, ("not", "if", "then", "else")), *schema.get("dependentSchemas", {}).values()]


def _subschemas(schema: dict[str, Any]) -> list[Any]:
    members = [*schema.get("properties", {}).values(), *schema.get("patternProperties", {}).values()]
    return [*_alternatives(schema), *members, schema.get("additionalProperties"), *_item_schemas(schema)]


def _member_schema(schema: dict[str, Any], name: str) -> Any:
    return schema.get("properties", {}).get(name, schema.get("additionalProperties"))


def _item_schemas(schema: dict[str, Any]) -> list[Any]:
    items = schema.get("items")
    # Before draft 2020-12, a tuple was a list under `items`.
    return (
        [*items, schema.get("additionalItems")] if isinstance(items, list) else [*schema.get("prefixItems", ()), items]
    )


def _accepts_text(schema: dict[str, Any]) -> bool:
    return "pattern" in schema or ("string" in _listed(schema.get("type")) and _BOUNDS.isdisjoint(schema))


def _is_decimal(schema: dict[str, Any]) -> bool:
    """Says whether the schema is of a Decimal, which pydantic writes as a number or a string, in that order."""
    types = [branch.get("type") for branch in schema.get("anyOf", ()) if isinstance(branch, dict)]
    return types in (["number", "string"], ["number", "string", "null"]) or schema.get("format") == "decimal"


def as_decimal(text: str) -> Decimal | None:
    """Returns the finite number that a text spells, if it spells one."""
    try:
        number = Decimal(text) if len(text) <= _MOST_DIGITS else None
    except ArithmeticError:
        return None
    return number if number is not None and number.is_finite() and abs(number.adjusted()) <= _MOST_DIGITS else None


def _normal_decimal(text: str) -> int | float | str:
    number = as_decimal(text)
    if number is None:
        return text
    if number == int(number):
        return int(number)
    return float(number) if Decimal(repr(float(number))) == number else f"{number:f}".rstrip("0")


def _normal_datetime(text: str) -> str:
    if _FINER_THAN_MICROSECONDS.search(text):
        return text
    moment = datetime.fromisoformat(text.upper())
    return (moment.astimezone(UTC) if moment.tzinfo else moment).isoformat().replace("+00:00", "Z")


_NORMAL_FORMS: dict[Any, Callable[[str], str]] = {
    "date-time": _normal_datetime,
    "time": lambda text: time.fromisoformat(text).isoformat(),
    **dict.fromkeys(("uuid", "uuid1", "uuid4", "uuid7"), lambda text: str(UUID(text))),
}
