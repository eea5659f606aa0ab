"""JSON Schema validation that never fetches anything."""

from itertools import islice
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

from backstay.core.errors import InvalidInput
from backstay.core.values import encode

if TYPE_CHECKING:
    import jsonschema_rs

Validator: TypeAlias = "jsonschema_rs.Validator"

_MOST_BYTES_EXPLAINED = 2**14


def compile_schema(schema: Any) -> Validator:
    import jsonschema_rs  # Most commands validate nothing.

    try:
        return jsonschema_rs.validator_for(schema, validate_formats=False, retriever=refuse_to_fetch)
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        raise InvalidInput(f"not a valid JSON Schema: {str(error).splitlines()[0]}") from None


def violation(validator: Validator, value: Any) -> str | None:
    """The first few things wrong with the value, each with its place."""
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
    """What a call that leaves an argument out is given."""
    properties = schema.get("properties", {})
    return {name: rule["default"] for name, rule in properties.items() if isinstance(rule, dict) and "default" in rule}


def refuse_to_fetch(uri: str) -> NoReturn:
    """Stands in for the library's retriever, which would download a `$ref`."""
    raise ValueError("a $ref must point inside the schema")
