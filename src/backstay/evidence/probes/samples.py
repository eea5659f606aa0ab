"""Arguments for a tool's first probe, from its schema."""

from typing import Any

from backstay.core.release import Schema
from backstay.core.schemas import compile_schema, defaults_of

_MAX_DEPTH = 6
_FORMATS = {
    "date": "2025-01-31",
    "date-time": "2025-01-31T09:00:00Z",
    "time": "09:00:00",
    "duration": "PT1H",
    "email": "probe@example.com",
    "uri": "https://example.com/probe",
    "uuid": "00000000-0000-4000-8000-000000000001",
}


def sample_arguments(schema: Schema, rule: Schema | None = None) -> dict[str, Any]:
    """Readable ones if they fit the schema and the policy's rule, else any that do."""
    readable = _sample(schema, schema, "probe", 0)
    readable = readable if isinstance(readable, dict) else {}
    both = schema | {"type": "object", "allOf": [*schema.get("allOf", []), rule or {}]}
    validator = compile_schema(both if not rule or "$ref" not in str(rule) else schema)
    if validator.is_valid(defaults_of(schema) | readable):
        return readable
    from backstay.compat import check_schemas

    # No value fits `false`, so the witness is simply one that fits the tool.
    witness = check_schemas(both, False).witness
    if not isinstance(witness, dict):
        return readable
    arguments = witness
    for name, value in readable.items():
        if validator.is_valid(defaults_of(schema) | arguments | {name: value}):
            arguments = arguments | {name: value}
    return arguments


def _sample(schema: Any, root: Schema, name: str, depth: int) -> Any:
    if not isinstance(schema, dict) or depth > _MAX_DEPTH:
        return f"{name}-1" if depth <= _MAX_DEPTH else None
    for keyword in ("examples", "enum"):
        if schema.get(keyword):
            return schema[keyword][0]
    if "const" in schema:
        return schema["const"]
    if isinstance(reference := schema.get("$ref"), str):
        section, _, key = reference.removeprefix("#/").partition("/")
        return _sample(root.get(section, {}).get(key), root, name, depth + 1)
    if "properties" not in schema and (options := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")):
        return _sample(options[0], root, name, depth + 1)
    kind = schema.get("type", "object" if "properties" in schema else "string")
    match kind if isinstance(kind, str) else kind[0]:
        case "object":
            rules = schema.get("properties", {})
            return {key: _sample(rules.get(key), root, key, depth + 1) for key in schema.get("required", [])}
        case "array":
            return [_sample(schema.get("items"), root, name.removesuffix("s"), depth + 1)]
        case "integer" | "number":
            return schema.get("minimum", 1) or 1
        case "boolean":
            return True
        case "null":
            return None
    return _FORMATS.get(schema.get("format", ""), f"{name}-1")
