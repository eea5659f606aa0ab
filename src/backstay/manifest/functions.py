"""Turns `module:name` into a function that can be called outside its framework, and reads its parameters.

Under `run.call` or a probe no framework injects a tool's context, so each such parameter gets a stand-in that is built
from the context that the caller gave.
"""

import inspect
import sys
import typing
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import partial, wraps
from types import ModuleType, SimpleNamespace
from typing import Any

from backstay.core.errors import InvalidInput
from backstay.core.keys import MISSING_FIELD
from backstay.manifest.reading import suggest
from backstay.manifest.tool_objects import decorated, function_of_tool, injected_kind, is_a, is_context, is_injected

GIVEN_CONTEXT: ContextVar[Any] = ContextVar("backstay_context", default=None)
"""The context that the caller of the running tool gave."""

RETURNS, AWAITED = "returns", "awaited"
"""A mapping with one of these keys stands for a method, plain or async, that gives that value."""

_GETTERS = ("get_runtime", "get_config", "get_store", "get_stream_writer")


def find_function(module: ModuleType, reference: str) -> Callable[..., Any]:
    """Returns the function that `module:name` names in its module, as `as_function` gives it."""
    module_name, _, name = reference.partition(":")
    found: Any = module
    for step in name.split("."):
        if not hasattr(found, step):
            public = [other for other, value in inspect.getmembers_static(found, callable) if other[0] != "_"]
            raise InvalidInput(f"{module_name} has no {name}", hint=suggest(step, public))
        found = getattr(found, step)
    return as_function(found, reference)


def as_function(found: Any, reference: str) -> Callable[..., Any]:
    """Returns the plain function behind a tool, which takes only the arguments that a model gives."""
    function = function_of_tool(found)
    if function is None:
        raise InvalidInput(f"{reference} is not a function, but of type {type(found).__name__}")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise InvalidInput(f"{reference} is a generator, so calling it would do nothing", hint="Return a value.")
    plain = _without_injected(function)
    return _in_a_graph(plain, is_async(function)) if _asks_its_graph(function) else plain


def takes_context(function: Callable[..., Any]) -> bool:
    """Says whether a function that `as_function` returned is given context by its framework."""
    return bool(getattr(function, "backstay_takes_context", False))


def is_async(function: Callable[..., Any]) -> bool:
    """Says whether calling a function, or a callable object, gives a coroutine."""
    layers = (function, type(function).__call__)
    return any(inspect.iscoroutinefunction(layer) for layer in layers)


def parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Returns each parameter, with its annotation evaluated, or left as a string if it can't be."""
    scope = _scope_of(function)
    return [
        parameter.replace(annotation=_evaluate(parameter.annotation, scope))
        for parameter in inspect.signature(function).parameters.values()
    ]


def return_type(function: Callable[..., Any]) -> Any:
    """Returns the type that a function declares it returns, or `Any` if that can't be read."""
    try:
        return _evaluate(inspect.signature(function).return_annotation, _scope_of(function))
    except Exception:
        return Any


def describe_error(error: BaseException) -> str:
    """Returns an error's class and message."""
    return f"{type(error).__name__}: {error}"


def _scope_of(function: Callable[..., Any]) -> dict[str, Any]:
    inner = inspect.unwrap(function.func if isinstance(function, partial) else function)
    return getattr(inner, "__globals__", None) or getattr(inspect.getmodule(inner), "__dict__", {})


def _evaluate(annotation: Any, scope: dict[str, Any]) -> Any:
    if annotation is inspect.Parameter.empty:
        return Any
    # One at a time, so that a return type imported only for type checkers does no harm.
    annotated = SimpleNamespace(__annotations__={"value": annotation})
    try:
        return typing.get_type_hints(annotated, scope, include_extras=True)["value"]
    except NameError:
        return str(annotation)


def _without_injected(function: Callable[..., Any]) -> Callable[..., Any]:
    try:
        declared = parameters(function)
    except Exception:
        return function  # Whoever needs its signature says why there is none.
    record = decorated(function)
    context, one_dict = (record.context, record.takes_one_dict) if record else ((), False)
    injected = [each for each in declared if is_injected(each.annotation) or each.name in context]
    # A bound method has its receiver already.
    receiver = [each for each in declared if record and each.name == record.receiver]
    if not (injected or receiver or one_dict):
        return function

    @wraps(function)
    def call(**args: Any) -> Any:
        first = [_receiver_stand_in(record.owner)] if record and receiver else []
        return function(*first, **({"args": args} if one_dict else args) | _stand_ins(injected))

    @wraps(function)
    async def acall(**args: Any) -> Any:
        return await call(**args)

    wrapper: Any = acall if is_async(function) else call
    own = [parameter for parameter in declared if parameter not in (*injected, *receiver)]
    if one_dict:
        own = [inspect.Parameter("args", inspect.Parameter.VAR_KEYWORD)]
    wrapper.__signature__ = inspect.signature(function).replace(parameters=own)
    wrapper.backstay_takes_context = any(is_context(injected_kind(each.annotation)) for each in (*injected, *receiver))
    return typing.cast(Callable[..., Any], wrapper)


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


def _stand_ins(injected: list[inspect.Parameter]) -> dict[str, Any]:
    """Returns a value for each injected parameter. With no context, one that has a default keeps it."""
    given = GIVEN_CONTEXT.get()
    context = _Fields(given or {}) if given is None or type(given) is dict else given
    values = {}
    for parameter in injected:
        is_optional = parameter.default is not parameter.empty
        if not is_optional or (given is not None and is_context(injected_kind(parameter.annotation))):
            values[parameter.name] = _stand_in(parameter, context)
    return values


def _receiver_stand_in(owner: type | None) -> Any:
    """Returns the `self` of a decorated method: the context if it is an instance, or one built from its fields."""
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


def _asks_its_graph(function: Callable[..., Any]) -> bool:
    """Says whether the function calls one of LangGraph's that work only in a graph, such as `get_runtime()`."""
    inner = inspect.unwrap(function)
    names = getattr(getattr(inner, "__code__", None), "co_names", ())
    getters = (inner.__globals__.get(name) for name in _GETTERS if name in names and "langgraph" in sys.modules)
    return any(getattr(getter, "__module__", "").startswith("langgraph.") for getter in getters)


def _in_a_graph(function: Callable[..., Any], is_async: bool) -> Callable[..., Any]:
    """Returns a function that runs this one as the only node of a graph, whose context is the caller's."""
    from langgraph.graph import START, StateGraph

    def start(method: str, node: Callable[..., Any]) -> Any:
        builder: Any = StateGraph(dict)
        graph, context = builder.add_node("tool", node).add_edge(START, "tool").compile(), _receiver_stand_in(None)
        settings = dict(context) if isinstance(context, dict) else {}
        if context == {}:
            context[""] = None  # LangGraph drops an empty context, which could then not name the fields that it lacks.
        return getattr(graph, method)({}, {"configurable": settings}, context=context)

    @wraps(function)
    def call(**args: Any) -> Any:
        return start("invoke", lambda _: {"value": function(**args)})["value"]

    @wraps(function)
    async def acall(**args: Any) -> Any:
        async def node(_: Any) -> Any:
            return {"value": await function(**args)}

        return (await start("ainvoke", node))["value"]

    wrapper: Any = acall if is_async else call
    wrapper.backstay_takes_context = True
    return wrapper  # type: ignore[no-any-return]
