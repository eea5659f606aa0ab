"""Business key templates, such as `rerun:{run.id}:{case_ids}` or `block:{context.customer}`."""

from collections.abc import Mapping
from functools import lru_cache
from string import Formatter
from typing import Any

from backstay.core.errors import InvalidInput
from backstay.core.release import Tool
from backstay.core.schemas import ANY_VALUE, Shape, shape_of
from backstay.core.values import canonical_json

RUN_FIELDS = ("run.id", "run.tenant")
CONTEXT = "context"
MISSING_FIELD = "the call's context has no field "

Key = tuple[str, list[str]]
"""A key as people read it, and its parts, which tell `a:b` + `c` from `a` + `b:c`."""


class Contexts(tuple[Any, ...]):
    """Several objects that a framework gives a tool. A field is read from the first that has it."""


@lru_cache(maxsize=1024)
def _parse(template: str) -> list[tuple[str, str | None]]:
    try:
        parts = list(Formatter().parse(template))
    except ValueError as error:
        raise InvalidInput(f"the key template can't be read: {error}") from None
    if any(name == "" or spec or conversion for _, name, spec, conversion in parts):
        raise InvalidInput("a key template takes only names in braces, such as {order_id} or {run.id}")
    return [(text, name) for text, name, _, _ in parts]


def key_fields(template: str) -> list[str]:
    """Returns the names in a template's braces."""
    return [name for _, name in _parse(template) if name is not None]


def context_fields(template: str | None, schema: dict[str, Any]) -> list[str]:
    """Returns the paths in a tool's context that its key names. An argument called `context` takes precedence."""
    if not template or f"{{{CONTEXT}." not in template or CONTEXT in schema.get("properties", ()):
        return []
    return [path for first, _, path in (name.partition(".") for name in key_fields(template)) if first == CONTEXT]


def read_context(context: Any, paths: list[str]) -> dict[str, Any]:
    """Returns the part of a context that these paths name, as nested dicts."""
    found: dict[str, Any] = {}
    sources = context if isinstance(context, Contexts) else (context,)
    # The longer of two paths comes first, so that nothing is written into the context's own values.
    for path in sorted(paths, reverse=True):
        value = next((value for source in sources if (value := _field(source, path)) is not None), None)
        if value is None:
            raise InvalidInput(f"{MISSING_FIELD}{path}, which the business key needs")
        *parents, last = path.split(".")
        level = found
        for step in parents:
            level = level.setdefault(step, {})
        level[last] = value
    return found


def key_of(tool: Tool, args: dict[str, Any], run_id: str, tenant: str | None, context: Any = None) -> Key:
    """Returns a call's business key, from the normal form of its arguments and the recorded part of its context."""
    return _render(
        tool.key or "", args | {CONTEXT: context} if context else args, shape_of(tool.schema), run_id, tenant
    )


def render_key(template: str, args: dict[str, Any], run_id: str, tenant: str | None) -> Key:
    """Fills a template with arguments as they are spelt."""
    return _render(template, args, shape_of(ANY_VALUE), run_id, tenant)


def _render(template: str, args: dict[str, Any], shape: Shape, run_id: str, tenant: str | None) -> Key:
    run = {"run.id": run_id, "run.tenant": tenant}
    parts = []
    for text, name in _parse(template):
        parts.append(text)
        if name is not None:
            value = run[name] if name in run else _look_up(args, shape, name)
            parts.append(value if isinstance(value, str) else canonical_json(value).decode())
    return "".join(parts), parts


def _look_up(value: Any, shape: Shape, path: str) -> Any:
    for step in path.split("."):
        if not isinstance(value, dict) or (step not in value and step not in shape.defaults):
            raise InvalidInput(f"the business key needs the argument {path}")
        value, shape = value[step] if step in value else shape.defaults[step], shape.member(step)
    return shape.identity(value)


def _field(value: Any, path: str) -> Any:
    for step in path.split("."):
        value = value.get(step) if isinstance(value, Mapping) else getattr(value, step, None)
    return value
