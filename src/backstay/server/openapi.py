"""The operations that the API serves, and the OpenAPI document that is made from their annotations."""

import inspect
import pkgutil
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from importlib.metadata import version
from typing import Any, NamedTuple

import msgspec

from backstay.client.wire import BATCH, ERROR_OF_STATUS, PATH, AnyOperation, Part, Problem, Reply, signature_of
from backstay.engine.operations import OPERATIONS, HotOperation, Role

_DECLARING_PACKAGES = ("backstay.engine", "backstay.control", "backstay.runtime")
_AGENT = {
    "name": "agent",
    "in": "path",
    "required": True,
    "schema": {"type": "string", "pattern": "^[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}$"},
}


@cache
def all_operations() -> dict[str, AnyOperation]:
    """Imports every module that can declare an operation, and returns the operations by name."""
    for package in map(import_module, _DECLARING_PACKAGES):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            import_module(module.name)
    return OPERATIONS


class _Endpoint(NamedTuple):
    name: str
    role: Role
    text: str
    request: Any
    result: Any


def _endpoints() -> Iterator[_Endpoint]:
    operations = sorted(all_operations().items())
    hot = ", ".join(name for name, operation in operations if isinstance(operation, HotOperation))
    yield _Endpoint(BATCH, Role.AGENT, f"Several of these at once: {hot}.", list[Part], list[Reply])
    for name, operation in operations:
        shape = signature_of(operation)
        yield _Endpoint(name, operation.role, inspect.getdoc(operation.function) or "", shape.request, shape.result)


@cache
def document() -> dict[str, Any]:
    """Returns the OpenAPI document."""
    endpoints = list(_endpoints())
    (problem, *schemas), components = msgspec.json.schema_components(
        [Problem, *(kind for each in endpoints for kind in (each.request, each.result))],
        schema_hook=lambda kind: {"description": "Any JSON value."},
        ref_template="#/components/schemas/{name}",
    )
    paths = {
        PATH.replace("{operation}", endpoint.name): {"post": _post(endpoint, request, result)}
        for endpoint, request, result in zip(endpoints, schemas[::2], schemas[1::2], strict=True)
    }
    errors = {kind.__name__: {"description": kind.__name__, **_json(problem)} for kind in ERROR_OF_STATUS.values()}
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


def _post(endpoint: _Endpoint, request: dict[str, Any], result: dict[str, Any]) -> dict[str, Any]:
    roles = ", ".join(role for role in Role if role.includes(endpoint.role))
    errors = {str(code): {"$ref": f"#/components/responses/{kind.__name__}"} for code, kind in ERROR_OF_STATUS.items()}
    return {
        "operationId": endpoint.name,
        "tags": [endpoint.role.value],
        "description": f"{endpoint.text}\n\nRoles: {roles}.".strip(),
        "parameters": [_AGENT],
        "requestBody": _json(request),
        "responses": {"200": {"description": "Done.", **_json(result)}, **errors},
    }


def _json(schema: dict[str, Any]) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema}}}
