"""What a tool gets for its injected parameters when it runs outside its framework, as under `run.call` or a probe."""

import inspect
from collections.abc import Mapping
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

from backstay.core.keys import MISSING_FIELD
from backstay.manifest.frameworks import injected_kind, is_a, is_context

GIVEN_CONTEXT: ContextVar[Any] = ContextVar("backstay_context", default=None)
"""The context that the caller of the running tool gave."""

RETURNS, AWAITED = "returns", "awaited"
"""A mapping with one of these keys stands for a method, plain or async, that gives that value."""


class _Fields(dict[str, Any]):
    """A context that was given as a mapping. The tool may read a field as an item or as an attribute."""

    def __init__(self, fields: Mapping[str, Any], path: str = "") -> None:
        super().__init__(
            (name, _Fields(value, f"{path}{name}.") if type(value) is dict else value) for name, value in fields.items()
        )
        self.__path = path

    def __missing__(self, name: str) -> Any:
        raise KeyError(f"{MISSING_FIELD}{self.__path}{name}")

    def __getattr__(self, name: str) -> Any:
        if name in self:
            return self[name]
        raise AttributeError(name if name.startswith("_") else f"{MISSING_FIELD}{self.__path}{name}")

    def __call__(self, *args: Any, **options: Any) -> Any:
        async def later() -> Any:
            return self[AWAITED]

        return later() if AWAITED in self else self[RETURNS]


def stand_ins(injected: list[inspect.Parameter]) -> dict[str, Any]:
    """A value for each injected parameter. With no context, one that has a default keeps it."""
    given = GIVEN_CONTEXT.get()
    context = _Fields(given or {}) if given is None or type(given) is dict else given
    values = {}
    for parameter in injected:
        is_optional = parameter.default is not parameter.empty
        if not is_optional or (given is not None and is_context(injected_kind(parameter.annotation))):
            values[parameter.name] = _stand_in(parameter, context)
    return values


def receiver_stand_in(owner: type | None) -> Any:
    """The `self` of a decorated method: the context if it is an instance, or else one built from its fields."""
    given = GIVEN_CONTEXT.get()
    if given is not None and type(given) is not dict:
        return given
    fields = _Fields(given or {})
    if owner is None:
        return fields
    named = [each for each in inspect.signature(owner).parameters.values() if "VAR_" not in each.kind.name]
    return owner(
        **{each.name: fields[each.name] for each in named if each.name in fields or each.default is each.empty}
    )


def _stand_in(parameter: inspect.Parameter, context: Any) -> Any:
    kind = injected_kind(parameter.annotation)
    if is_a(kind, "RunContext"):
        return SimpleNamespace(deps=context)
    if is_a(kind, "RunContextWrapper"):
        return SimpleNamespace(context=context)
    if is_a(kind, "ToolRuntime"):
        config, discard = {"configurable": context}, lambda chunk: None
        return SimpleNamespace(
            context=context, state=context, config=config, tool_call_id="call", store=None, stream_writer=discard
        )
    if is_a(kind, "RunnableConfig"):
        return {"configurable": context}
    if is_a(kind, "InjectedToolCallId"):
        return "call"
    if not is_context(kind):
        return None
    given = GIVEN_CONTEXT.get()
    # A parameter that `@backstay.tool` names gets the caller's own object, since the tool may change it.
    if kind is None and type(given) is dict and parameter.name in given:
        return given[parameter.name]
    if kind is None and given is not None and type(given) is not dict:
        return getattr(given, parameter.name, given)
    name = getattr(kind, "field", None) if is_a(kind, "InjectedState") else parameter.name
    if name is None:
        return context
    return getattr(context, name) if parameter.default is parameter.empty else getattr(context, name, parameter.default)
