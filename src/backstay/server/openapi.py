"""The OpenAPI document, from the operations' annotations."""

import inspect
from functools import cache
from importlib.metadata import version
from typing import Any

import msgspec

from backstay.client.wire import BATCH, ERROR_OF_STATUS, Part, Problem, Reply, shape_of
from backstay.engine.operations import Role
from backstay.server.routes import routes

_AGENT = {
    "name": "agent",
    "in": "path",
    "required": True,
    "schema": {"type": "string", "pattern": "^[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}$"},
}


@cache
def document() -> dict[str, Any]:
    described = {BATCH: (Role.AGENT, "Several of clear, settle, enter, leave and save_state, at once.")}
    types: list[Any] = [list[Part], list[Reply]]
    for name, operation in sorted(routes().items()):
        described[name] = operation.role, inspect.getdoc(operation.function) or ""
        types += shape_of(operation).request, shape_of(operation).result
    found, components = msgspec.json.schema_components(
        [Problem, *types],
        schema_hook=lambda kind: {"description": "Any JSON value."},
        ref_template="#/components/schemas/{name}",
    )
    schemas = iter(found)
    problem = _json(next(schemas))
    errors = {kind.__name__: {"description": kind.__name__, **problem} for kind in ERROR_OF_STATUS.values()}
    failures = {
        str(code): {"$ref": f"#/components/responses/{kind.__name__}"} for code, kind in ERROR_OF_STATUS.items()
    }
    paths = {}
    for name, (needed, text) in described.items():
        roles = ", ".join(role for role in Role if role.includes(needed))
        paths[f"/v1/agents/{{agent}}/{name}"] = {
            "post": {
                "operationId": name,
                "tags": [needed.value],
                "description": f"{text}\n\nRoles: {roles}.".strip(),
                "parameters": [_AGENT],
                "requestBody": _json(next(schemas)),
                "responses": {"200": {"description": "Done.", **_json(next(schemas))}, **failures},
            }
        }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Backstay", "version": version("backstay")},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": components,
            "responses": errors,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _json(schema: dict[str, Any]) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema}}}
