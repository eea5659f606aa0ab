"""From `module:name` to something that can be called, and the parameters that it takes."""

import inspect
import typing
from collections.abc import Callable
from functools import partial, wraps
from types import ModuleType, SimpleNamespace
from typing import Any

from backstay.core.errors import InvalidInput
from backstay.manifest.decorated import decorated
from backstay.manifest.frameworks import function_of_tool, injected_kind, is_context, is_injected
from backstay.manifest.graph_runtime import asks_its_graph, in_a_graph
from backstay.manifest.mistakes import suggest
from backstay.manifest.stand_ins import receiver_stand_in, stand_ins


def find_function(module: ModuleType, reference: str) -> Callable[..., Any]:
    module_name, _, name = reference.partition(":")
    found: Any = module
    for step in name.split("."):
        if not hasattr(found, step):
            public = [other for other, value in inspect.getmembers_static(found, callable) if other[0] != "_"]
            raise InvalidInput(f"{module_name} has no {name}", hint=suggest(step, public))
        found = getattr(found, step)
    return as_function(found, reference)


def as_function(found: Any, reference: str) -> Callable[..., Any]:
    """The plain function behind a tool, taking only what a model gives it."""
    function = function_of_tool(found)
    if function is None:
        raise InvalidInput(f"{reference} is not a function, but of type {type(found).__name__}")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise InvalidInput(f"{reference} is a generator, so calling it would do nothing", hint="Return a value.")
    plain = _without_injected(function)
    return in_a_graph(plain, is_async(function)) if asks_its_graph(function) else plain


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
        first = [receiver_stand_in(record.owner)] if record and receiver else []
        return function(*first, **({"args": args} if one_dict else args) | stand_ins(injected))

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


def takes_context(function: Callable[..., Any]) -> bool:
    """Whether a function that `as_function` returned is given context by its framework."""
    return bool(getattr(function, "backstay_takes_context", False))


def is_async(function: Callable[..., Any]) -> bool:
    layers = (function, type(function).__call__)
    return any(inspect.iscoroutinefunction(layer) for layer in layers)


def parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Each parameter, with its annotation evaluated, or left as a string if it can't be."""
    scope = _scope_of(function)
    return [
        parameter.replace(annotation=_evaluate(parameter.annotation, scope))
        for parameter in inspect.signature(function).parameters.values()
    ]


def return_type(function: Callable[..., Any]) -> Any:
    """The type that a function declares it returns, or `Any` if that can't be read."""
    try:
        return _evaluate(inspect.signature(function).return_annotation, _scope_of(function))
    except Exception:
        return Any


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _scope_of(function: Callable[..., Any]) -> dict[str, Any]:
    inner = inspect.unwrap(function.func if isinstance(function, partial) else function)
    return getattr(inner, "__globals__", None) or getattr(inspect.getmodule(inner), "__dict__", {})


def _evaluate(annotation: Any, scope: dict[str, Any]) -> Any:
    if annotation is inspect.Parameter.empty:
        return Any
    # One at a time, so that a return type imported only for type checkers does no harm.
    holder = SimpleNamespace(__annotations__={"value": annotation})
    try:
        return typing.get_type_hints(holder, scope, include_extras=True)["value"]
    except NameError:
        return str(annotation)
