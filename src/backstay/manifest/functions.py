"""From `module:name` to something that can be called, and the parameters that it takes."""

import inspect
import typing
from collections.abc import Callable
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

from backstay.core.errors import InvalidInput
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
    """The plain function behind a tool. Recognise a framework's tool objects here."""
    if not callable(found):
        raise InvalidInput(f"{reference} is not a function, but of type {type(found).__name__}")
    if inspect.isgeneratorfunction(found) or inspect.isasyncgenfunction(found):
        raise InvalidInput(f"{reference} is a generator, so calling it would do nothing", hint="Return a value.")
    return typing.cast(Callable[..., Any], found)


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
