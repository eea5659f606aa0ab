"""A function's parameters as a JSON Schema, and JSON arguments as the types that it asks for."""

import inspect
import typing
from collections.abc import Callable, Container
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, Union

import msgspec

from backstay.core.errors import InvalidInput
from backstay.core.release import Schema
from backstay.manifest.functions import parameters

if TYPE_CHECKING:
    from pydantic import TypeAdapter

Converter = Callable[[dict[str, Any]], dict[str, Any]]
_PLAIN = (Any, object, str, int, float, bool, NoneType, list, dict)


def signature_schema(function: Callable[..., Any]) -> Schema:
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
    """What turns JSON arguments into the annotated types. `None` if they are those types already."""
    try:
        declared = parameters(function)
    except ValueError:
        return None  # Some functions written in C have no signature.
    adapters, factories = {}, {}
    for parameter in declared:
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY) or parameter.name in skip:
            continue
        if not is_plain(parameter.annotation) and (adapter := adapter_of(parameter.annotation)):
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
    """`limit: int = Field(10)`, where Python alone would pass the Field itself."""
    return type(parameter.default).__module__ == "pydantic.fields" and not parameter.default.is_required()


def adapter_of(annotation: Any) -> "TypeAdapter[Any] | None":
    """pydantic's adapter for a type, if it knows the type."""
    from pydantic import PydanticUserError, TypeAdapter

    try:
        return TypeAdapter(annotation)
    except PydanticUserError:
        return None  # The manifest gave this tool's schema, and the function gets the JSON.


def is_plain(annotation: Any) -> bool:
    """Whether JSON has values of this type as they are."""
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
