"""Converts between JSON and the types that a tool's function declares: its schema, its arguments and its receipts."""

import dataclasses
import inspect
import typing
from collections.abc import Callable, Container
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cache, cached_property
from pathlib import PurePath
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, Union
from uuid import UUID

import msgspec

from backstay.core.errors import InvalidInput
from backstay.core.receipts import with_floats
from backstay.core.release import Schema
from backstay.core.schemas import shape_of
from backstay.core.values import MAX_DEPTH, canonical_json, check_json, encode
from backstay.manifest.functions import parameters, return_type, takes_context

if TYPE_CHECKING:
    from pydantic import TypeAdapter

Converter = Callable[[dict[str, Any]], dict[str, Any]]
_PLAIN = (Any, object, str, int, float, bool, NoneType, list, dict)

_WRITTEN_AS_TEXT = (Decimal, UUID, date, time, timedelta, PurePath)


def signature_schema(function: Callable[..., Any]) -> Schema:
    """Returns the JSON Schema of a function's parameters, or raises `InvalidInput` if they have none."""
    from pydantic import ConfigDict, Field, PydanticUserError, create_model
    from pydantic.json_schema import GenerateJsonSchema

    class Generator(GenerateJsonSchema):
        ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}

        def field_title_should_be_set(self, schema: Any) -> bool:
            return False

        def encode_default(self, dft: Any) -> Any:
            # A set's order differs from one process to the next, and the digest must not.
            encoded = super().encode_default(dft)
            return sorted(encoded, key=repr) if isinstance(dft, set | frozenset) else encoded

    fields: dict[str, Any] = {}
    takes_others = False
    for parameter in parameters(function):
        name, annotation = parameter.name, parameter.annotation
        if parameter.kind is parameter.VAR_KEYWORD:
            takes_others = True
        elif parameter.kind is parameter.POSITIONAL_ONLY and parameter.default is parameter.empty:
            raise InvalidInput(f"its parameter {name} is positional-only, and tools are called by keyword")
        elif parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            if isinstance(annotation, str):
                raise InvalidInput(f"the type of {name}, {annotation}, is not defined when the module runs")
            if parameter.default is None:
                annotation = annotation | None
            default = ... if parameter.default is parameter.empty else parameter.default
            # By alias, because a model's field can't be called `schema`, `json` or `_id`.
            fields[f"field_{len(fields)}"] = (Annotated[annotation, Field(alias=name)], default)
    try:
        model = create_model("Arguments", __config__=ConfigDict(extra="forbid"), **fields)
        schema: Schema = model.model_json_schema(schema_generator=Generator)
    except PydanticUserError as error:
        raise InvalidInput(f"its signature has no JSON Schema: {error.message.split('. ')[0]}") from None
    del schema["title"]
    return schema | {"additionalProperties": takes_others}


def converter(function: Callable[..., Any], skip: Container[str | None] = ()) -> Converter | None:
    """Returns a function that turns JSON arguments into the annotated types, or None if they are those already."""
    try:
        declared = parameters(function)
    except ValueError:
        return None  # Some functions written in C have no signature.
    adapters, factories = {}, {}
    for parameter in declared:
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY) or parameter.name in skip:
            continue
        if not is_plain(parameter.annotation) and (adapter := _adapter_of(parameter.annotation)):
            adapters[parameter.name] = adapter.validate_json
        if _has_field_default(parameter):
            factories[parameter.name] = parameter.default
    if not adapters and not factories:
        return None

    def convert(args: dict[str, Any]) -> dict[str, Any]:
        converted = dict(args)
        for name, adapter in adapters.items():
            if args.get(name) is not None:
                converted[name] = adapter(msgspec.json.encode(args[name]))
        for name, field in factories.items():
            if name not in args:
                converted[name] = field.get_default(call_default_factory=True, validated_data=converted)
        return converted

    return convert


def _has_field_default(parameter: inspect.Parameter) -> bool:
    """Says whether the default is as in `limit: int = Field(10)`, where Python alone would pass the Field itself."""
    return type(parameter.default).__module__ == "pydantic.fields" and not parameter.default.is_required()


def _adapter_of(annotation: Any) -> "TypeAdapter[Any] | None":
    """Returns pydantic's adapter for a type, if it knows the type."""
    from pydantic import PydanticUserError, TypeAdapter

    try:
        return TypeAdapter(annotation)
    except PydanticUserError:
        return None  # The manifest gave this tool's schema, and the function gets the JSON.


def is_plain(annotation: Any) -> bool:
    """Says whether JSON has values of this type as they are."""
    if isinstance(annotation, str) or annotation in _PLAIN:
        return True
    origin, inner = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        return all(type(value) in _PLAIN for value in inner)
    if origin is Annotated:
        return is_plain(inner[0]) and all(isinstance(note, str) for note in inner[1:])
    if origin is dict and inner and inner[0] not in (str, Any):
        return False
    return origin in (list, dict, Union, UnionType) and all(map(is_plain, inner))


class ToolTypes:
    """What one tool's function declares. Without a function, only the tool's schema is known."""

    def __init__(self, function: Callable[..., Any] | None, schema: Schema) -> None:
        self._function = function
        self._schema = schema
        self.shape = shape_of(schema)
        self.takes_context = function is not None and takes_context(function)
        try:
            self._parameters = None if function is None else parameters(function)
        except ValueError:
            self._parameters = None  # Some functions written in C have no signature.
        self._adapters: dict[str, TypeAdapter[Any]] = {}
        for each in self._parameters or ():
            if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY) or each.annotation is Any:
                continue
            # The schema alone converts to a plain type, unless it leaves the type open.
            is_needed = not (is_plain(each.annotation) and self.shape.member(each.name).types)
            if is_needed and not isinstance(each.annotation, str) and (adapter := _adapter_of(each.annotation)):
                self._adapters[each.name] = adapter

    def spares(self, args: dict[str, Any]) -> set[str]:
        """Returns the names of the arguments that the schema forbids and the function doesn't take."""
        return set() if self._names is None else args.keys() - self._names

    def from_python(self, args: dict[str, Any]) -> dict[str, Any]:
        """Returns the arguments with each Decimal, UUID, date, model and the like written as JSON."""
        return {name: self._from_python(name, value) for name, value in args.items()}

    def converted(self, args: dict[str, Any]) -> dict[str, Any]:
        """Returns JSON arguments as the tool will receive them, or the same object if they are that already.

        An argument that doesn't fit is left as it is, for the fence or the tool's own validation to refuse.
        """
        shape = self.shape
        args = shape.converted(args)
        for name, adapter in self._adapters.items():
            if args.get(name) is None:
                continue
            try:
                received = _as_received(adapter, args[name])
            except Exception:
                continue
            place = shape.member(name)
            # A value that is only spelt otherwise stays as it was given: a provider may want "5.00".
            if received is not args[name] and canonical_json(place.identity(received)) != canonical_json(
                place.identity(args[name])
            ):
                changed = args | {name: received}
                if shape.validator.is_valid(changed) or not shape.validator.is_valid(args):
                    args = changed
        return args

    def restored(self, receipt: Any) -> Any:
        """Returns a stored receipt as the type that the tool declares, or as it is if it doesn't fit that."""
        return _restored(self._returns, with_floats(receipt))

    @cached_property
    def _returns(self) -> Any:
        return Any if self._function is None else return_type(self._function)

    @cached_property
    def _names(self) -> set[str] | None:
        declared = self._parameters
        if declared is None or any(each.kind is each.VAR_KEYWORD for each in declared):
            return None
        if self._schema.get("additionalProperties") is not False or "patternProperties" in self._schema:
            return None
        return {*(each.name for each in declared), *self._schema.get("properties", ())}

    def _from_python(self, name: str, value: Any) -> Any:
        with suppress(TypeError, ValueError):
            check_json(value)
            return value
        adapter = self._adapters.get(name)
        try:
            typed = value if adapter is None else adapter.validate_python(value)
        except ValueError:
            adapter = None
        if adapter is None:
            with suppress(TypeError, ValueError):
                return as_json(value)
            return value
        # A field that was left unset is left out, unless its default is new each time.
        for exclude_unset in (True, False):
            with suppress(ValueError, TypeError):
                written = _dump(adapter, typed, exclude_unset)
                if adapter.validate_json(encode(written)) == typed:
                    return written
        raise InvalidInput(f"the argument {name} has no JSON that reads back as the same {type(value).__name__}")


def as_json(value: Any, is_typed: bool = False, depth: int = MAX_DEPTH) -> Any:
    """Returns a value with its models, dataclasses, Decimals, dates and the like as JSON data. All else is kept.

    `is_typed` says that the reader knows the type, so sets, bytes and keys that are not text will read back too.
    """
    if value is None or type(value) in (str, int, float, bool):
        return value
    if not depth:
        raise ValueError(f"the nesting is deeper than {MAX_DEPTH} levels")
    if isinstance(value, Enum):
        return as_json(value.value, is_typed, depth - 1)
    if hasattr(type(value), "model_dump"):
        return as_json(value.model_dump(by_alias=True, round_trip=True), True, depth)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        has_other_keys = is_typed and any(type(name) is not str for name in value)
        names = _leaf_as_json(dict.fromkeys(value)) if has_other_keys else value
        return dict(zip(names, (as_json(item, is_typed, depth - 1) for item in value.values()), strict=True))
    if isinstance(value, list | tuple):
        return [as_json(item, is_typed, depth - 1) for item in value]
    if is_typed and isinstance(value, set | frozenset):
        # A set's own order differs from one process to the next.
        return sorted((as_json(item, is_typed, depth - 1) for item in value), key=encode)
    return _leaf_as_json(value) if is_typed or isinstance(value, _WRITTEN_AS_TEXT) else value


def _leaf_as_json(value: Any) -> Any:
    from pydantic_core import to_jsonable_python  # Most commands convert nothing.

    return to_jsonable_python(value)


def _dump(adapter: "TypeAdapter[Any]", value: Any, exclude_unset: bool) -> Any:
    data = adapter.dump_python(value, by_alias=True, exclude_unset=exclude_unset, round_trip=True, warnings=False)
    return as_json(data, is_typed=True)


def _as_received(adapter: "TypeAdapter[Any]", given: Any) -> Any:
    """Returns the JSON of the value that validation makes of `given`, if the tool would get that value from it."""
    text = encode(given)
    value = adapter.validate_json(text)
    written = _dump(adapter, value, exclude_unset=True)
    again = encode(written)
    # A secret is written as stars, and a validator may change a value each time that it runs.
    return given if again == text or adapter.validate_json(again) != value else written


def _restored(annotation: Any, value: Any) -> Any:
    if is_plain(annotation):
        return value
    for read in (_read_with_msgspec, _read_with_pydantic, _read_by_field):
        with suppress(Exception):
            typed = read(annotation, value)
            # A TypedDict drops the keys that it doesn't name.
            return value | typed if type(typed) is dict and type(value) is dict else typed
    return value


def _read_with_msgspec(annotation: Any, value: Any) -> Any:
    """Reverses how a receipt is stored, for all but pydantic's models."""
    return msgspec.convert(value, annotation, str_keys=True, dec_hook=_read_with_pydantic)


def _read_with_pydantic(annotation: Any, value: Any) -> Any:
    return _cached_adapter(annotation).validate_python(value, by_alias=True, by_name=True, strict=False)


@cache
def _cached_adapter(annotation: Any) -> Any:
    return _adapter_of(annotation)


def _read_by_field(annotation: Any, value: Any) -> Any:
    """Rebuilds a model or a dataclass of which a field could not be stored. That field holds its marker."""
    origin, inner = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (Union, UnionType):
        [annotation] = [each for each in inner if each is not NoneType]
    elif origin is list and isinstance(value, list):
        return [_restored(inner[0], item) for item in value]
    if hasattr(annotation, "model_construct"):
        build = annotation.model_construct
        fields = {name: field.annotation for name, field in annotation.model_fields.items()}
        required = {name for name, field in annotation.model_fields.items() if field.is_required()}
    elif dataclasses.is_dataclass(annotation):
        build, fields, required = annotation, typing.get_type_hints(annotation), set()
    else:
        return value
    if not required <= value.keys() or fields.keys().isdisjoint(value):
        return value
    return build(**{name: _restored(fields[name], item) for name, item in value.items() if name in fields})
