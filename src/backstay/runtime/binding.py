"""Splits a Python call of a decorated tool into the arguments that the fence judges and the context."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from backstay.core.keys import Contexts
from backstay.core.release import Tool
from backstay.core.values import check_json
from backstay.manifest.functions import parameters
from backstay.manifest.tool_objects import Decorated, injected_kind, is_a, is_context, is_injected
from backstay.manifest.tool_types import converter


class Binder:
    """What a decorated function's signature says of its calls."""

    def __init__(self, record: Decorated) -> None:
        self.record = record
        self.signature = inspect.signature(record.function)
        declared = parameters(record.function)
        self.injected = {
            each.name: injected_kind(each.annotation)
            for each in declared
            if is_injected(each.annotation) or each.name in (*record.context, record.receiver)
        }
        self.rest = "args" if record.takes_one_dict else None
        """The parameter that holds a dict of arguments."""
        self.rest = next((each.name for each in declared if each.kind is each.VAR_KEYWORD), self.rest)
        self.convert = converter(record.function, skip=[*self.injected, self.rest])

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "BoundCall":
        """Raises `TypeError` for a call that Python would not take either."""
        try:
            return BoundCall(self, self.signature.bind(*args, **kwargs))
        except TypeError as error:
            raise TypeError(f"{self.record.function.__qualname__}() {error}") from None


class BoundCall:
    """One call of a decorated function."""

    def __init__(self, binder: Binder, bound: inspect.BoundArguments) -> None:
        self._binder = binder
        self._injected = {name: value for name, value in bound.arguments.items() if name in binder.injected}
        self.arguments = {name: value for name, value in bound.arguments.items() if name not in binder.injected}
        """What the fence judges and the ledger records."""
        if binder.rest:
            self.arguments.update(self.arguments.pop(binder.rest, {}))

    @property
    def context(self) -> Contexts | None:
        """What `{context.FIELD}` in a key reads: a context parameter by its name, or a field of what is injected."""
        kinds = self._binder.injected
        given = {name: value for name, value in self._injected.items() if is_context(kinds[name])}
        return Contexts((given, *(_users_part(value, kinds[name]) for name, value in given.items()))) if given else None

    def with_arguments(self, judged: dict[str, Any], tool: Tool | None) -> Callable[[], Any]:
        """Returns the function with the arguments that the fence judged. The caller's own objects stand for equals."""
        binder, given = self._binder, self.arguments
        typed = {name: value for name, value in given.items() if not _is_json(value)}
        # The function knows the defaults of its own signature, but not those of a schema in the manifest.
        has_own_defaults = tool is not None and tool.python and not (tool.schema_path or tool.schema_inline)
        values = {
            name: value
            for name, value in judged.items()
            if name not in typed and (name in given or not has_own_defaults)
        }
        if binder.convert:
            values = binder.convert(values)
        values |= {name: value for name, value in given.items() if name in typed or _is_same(value, values.get(name))}
        if binder.record.takes_one_dict:
            values = {"args": values}
        injected = self._injected.copy()
        first = [injected.pop(binder.record.receiver)] if binder.record.receiver else []
        return partial(binder.record.function, *first, **values, **injected)


def _users_part(value: Any, kind: Any) -> Any:
    """Returns the user's own context from within a framework's object."""
    if is_a(kind, "RunContext"):
        return getattr(value, "deps", None)
    if is_a(kind, "RunContextWrapper", "ToolRuntime"):
        return getattr(value, "context", None)
    return value.get("configurable") if is_a(kind, "RunnableConfig") and isinstance(value, dict) else value


def _is_json(value: Any) -> bool:
    try:
        check_json(value)
    except (TypeError, ValueError):
        return False
    return not isinstance(value, tuple)


def _is_same(given: Any, judged: Any) -> bool:
    """`5` and `5.0` are equal, but a tool that is declared to take an int must get one."""
    return isinstance(given, type(judged)) and bool(given == judged)
