"""From `module:name` to something that can be called, and the parameters that it takes."""

import inspect
import typing
from collections.abc import Callable
from functools import partial, wraps
from types import ModuleType, SimpleNamespace
from typing import Any

from backstay.core.errors import InvalidInput
from backstay.manifest.frameworks import behind, is_injected
from backstay.manifest.mistakes import suggest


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
    function = behind(found)
    if function is None:
        raise InvalidInput(f"{reference} is not a function, but of type {type(found).__name__}")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise InvalidInput(f"{reference} is a generator, so calling it would do nothing", hint="Return a value.")
    return _without_injected(function)


class _NoContext:
    """Stands in for what a framework injects, when a tool runs outside it, as in a probe."""

    def __init__(self, name: str) -> None:
        self.__name = name

    def __getattr__(self, attribute: str) -> Any:
        raise RuntimeError(f"the tool uses its parameter {self.__name}, which only its framework can give")

    __getitem__ = __getattr__


def _without_injected(function: Callable[..., Any]) -> Callable[..., Any]:
    try:
        declared = parameters(function)
    except Exception:
        return function  # Whoever needs its signature says why there is none.
    injected = [parameter for parameter in declared if is_injected(parameter.annotation)]
    if not injected:
        return function
    absent = {each.name: _NoContext(each.name) for each in injected if each.default is each.empty}

    @wraps(function)
    def call(**args: Any) -> Any:
        return function(**args | absent)

    @wraps(function)
    async def acall(**args: Any) -> Any:
        return await call(**args)

    wrapper: Any = acall if is_async(function) else call
    wrapper.__signature__ = inspect.Signature([parameter for parameter in declared if parameter not in injected])
    return typing.cast(Callable[..., Any], wrapper)


def is_async(function: Callable[..., Any]) -> bool:
    layers = (function, type(function).__call__)
    return any(inspect.iscoroutinefunction(layer) for layer in layers)


def parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Each parameter, with its annotation evaluated, or left as a string if it can't be."""
    inner = inspect.unwrap(function.func if isinstance(function, partial) else function)
    scope = getattr(inner, "__globals__", None) or getattr(inspect.getmodule(inner), "__dict__", {})
    return [
        parameter.replace(annotation=_evaluate(parameter.annotation, scope))
        for parameter in inspect.signature(function).parameters.values()
    ]


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _evaluate(annotation: Any, scope: dict[str, Any]) -> Any:
    if annotation is inspect.Parameter.empty:
        return Any
    # One at a time, so that a return type imported only for type checkers does no harm.
    holder = SimpleNamespace(__annotations__={"value": annotation})
    try:
        return typing.get_type_hints(holder, scope, include_extras=True)["value"]
    except NameError:
        return str(annotation)
