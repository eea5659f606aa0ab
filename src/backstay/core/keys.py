"""Business key templates, such as `rerun:{run.id}:{case_ids}`."""

from functools import lru_cache
from string import Formatter
from typing import Any

import msgspec

from backstay.core.errors import InvalidInput

RUN_FIELDS = ("run.id", "run.tenant")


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
    return [name for _, name in _parse(template) if name is not None]


def render_key(template: str, args: dict[str, Any], run_id: str, tenant: str | None) -> tuple[str, list[str]]:
    """The key as people read it, and its parts, which tell `a:b` + `c` from `a` + `b:c`."""
    scope = args | {"run": {"id": run_id, "tenant": tenant}}
    parts = []
    for text, name in _parse(template):
        parts.append(text)
        if name is not None:
            value = _look_up(scope if name in RUN_FIELDS else args, name)
            parts.append(value if isinstance(value, str) else msgspec.json.encode(value, order="sorted").decode())
    return "".join(parts), parts


def _look_up(value: Any, path: str) -> Any:
    for step in path.split("."):
        if not isinstance(value, dict) or step not in value:
            raise InvalidInput(f"the business key needs the argument {path}")
        value = value[step]
    return value
