"""JSON Schema validation that never fetches anything."""

from typing import Any, NoReturn

import jsonschema_rs

from backstay.core.errors import InvalidInput

Validator = jsonschema_rs.Validator


def compile_schema(schema: Any) -> Validator:
    try:
        return jsonschema_rs.validator_for(schema, validate_formats=False, retriever=_refuse_to_fetch)
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        raise InvalidInput(f"not a valid JSON Schema: {str(error).splitlines()[0]}") from None


def violation(validator: Validator, value: Any) -> str | None:
    """The first few things wrong with the value, each with its place."""
    if validator.is_valid(value):
        return None
    problems = []
    for error, _ in zip(validator.iter_errors(value), range(3), strict=False):
        place = ".".join(str(step) for step in error.instance_path)
        message = error.message if len(error.message) <= 300 else f"{error.message[:150]}…{error.message[-150:]}"
        problems.append(f"{place}: {message}" if place else message)
    return "; ".join(problems)


def defaults_of(schema: dict[str, Any]) -> dict[str, Any]:
    """What a call that leaves an argument out is given."""
    properties = schema.get("properties", {})
    return {name: rule["default"] for name, rule in properties.items() if isinstance(rule, dict) and "default" in rule}


def _refuse_to_fetch(uri: str) -> NoReturn:
    raise ValueError("a $ref must point inside the schema")
