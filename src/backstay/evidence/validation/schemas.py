"""What can be wrong with a release's schemas, beyond what stopped it from being stored."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import jsonschema_rs

from backstay.core.checks import Check, CheckStatus
from backstay.core.release import Schema, Spec, Tool
from backstay.core.schemas import refuse_to_fetch, violation

_HOLD_MANY = ("properties", "patternProperties", "$defs", "definitions", "allOf", "anyOf", "oneOf", "prefixItems")
_HOLD_ONE = ("items", "additionalProperties", "then", "else")
_URI = "urn:backstay:tool"

_Keys = tuple[str, ...]


def schema_findings(spec: Spec) -> Iterator[Check]:
    for name, tool in spec.tools.items():
        for path, default, problem in _bad_defaults(tool.schema):
            place = ".".join(step for step in path if step != "properties")
            status: CheckStatus = "warning" if default is None and not _is_written_out(tool) else "failed"
            yield Check("schemas", status, f"tools.{name}: the default of {place} breaks its own rule: {problem}")
    for name, form in (("state", spec.contract.state), ("queue", spec.contract.queue)):
        if form.writes not in form.reads:
            yield Check("schemas", "warning", f"contract.{name} writes version {form.writes}, and does not read it")


def _is_written_out(tool: Tool) -> bool:
    """In a signature, or from an MCP server, a default of null only says that the argument is optional."""
    return bool(tool.python and (tool.schema_path or tool.schema_inline))


def _bad_defaults(schema: Schema) -> Iterator[tuple[_Keys, Any, str]]:
    defaults = list(_defaults(schema, ()))
    if not defaults:
        return
    # Through a registry, so that each $ref still resolves against the whole schema.
    registry = jsonschema_rs.Registry([(_URI, schema)])
    for path, default in defaults:
        pointer = "".join("/" + quote(step.replace("~", "~0").replace("/", "~1"), safe="") for step in path)
        rule = {"$ref": f"{_URI}#{pointer}"}
        validator = jsonschema_rs.validator_for(
            rule, registry=registry, validate_formats=False, retriever=refuse_to_fetch
        )
        if problem := violation(validator, default):
            yield path, default, problem


def _defaults(schema: Any, path: _Keys) -> Iterator[tuple[_Keys, Any]]:
    if not isinstance(schema, dict):
        return
    if path and "default" in schema:
        yield path, schema["default"]
    for keyword in _HOLD_ONE:
        yield from _defaults(schema.get(keyword), (*path, keyword))
    for keyword in _HOLD_MANY:
        held = schema.get(keyword)
        members = held.items() if isinstance(held, dict) else enumerate(held) if isinstance(held, list) else ()
        for key, member in members:
            yield from _defaults(member, (*path, keyword, str(key)))
