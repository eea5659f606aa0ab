"""Recognises functions under `@backstay.tool`, and the tool objects of frameworks, without importing a framework."""

import inspect
import re
import sys
import typing
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from types import FunctionType, MethodType, ModuleType
from typing import Annotated, Any, is_typeddict

ATTRIBUTE = "backstay_tool"
"""Where the record is kept. `functools.wraps` copies it to each wrapper."""

_FUNCTION_FIELDS = ("func", "fn", "function", "handler", "_run")
"""Where the tool objects of frameworks keep their function."""
_GENERIC_METHODS = ("__call__", "_run", "_arun", "execute", "forward", "invoke", "run")

_PACKAGES = ("agents", "langchain", "langchain_core", "langgraph", "pydantic_ai")
_INJECTED = (
    "CallbackManagerForToolRun",
    "AsyncCallbackManagerForToolRun",
    "InjectedToolArg",
    "RunContext",
    "RunContextWrapper",
    "RunnableConfig",
    "ToolRuntime",
)


@dataclass(frozen=True, eq=False)
class Decorated:
    """A function under `@backstay.tool`."""

    function: Callable[..., Any]
    name: str
    context: tuple[str, ...]
    """The parameters that the program gives, and the model doesn't."""
    receiver: str | None
    """The name of its `self` or `cls`."""
    takes_one_dict: bool
    """It gets all the model's arguments in one dict, as a tool of the Claude Agent SDK does."""

    @property
    def owner(self) -> type | None:
        """The class that defines the function, if that is at the top of a module."""
        found: Any = sys.modules.get(self.function.__module__)
        for step in self.function.__qualname__.split(".")[:-1]:
            found = getattr(found, step, None)
        return found if isinstance(found, type) else None


def describe(function: Any, name: str | None, context: tuple[str, ...]) -> Decorated:
    """Returns the record for a function under `@backstay.tool`, or raises `TypeError` if it can't be fenced."""
    if not inspect.isroutine(function) or isinstance(function, staticmethod | classmethod):
        raise TypeError(
            f"@backstay.tool needs a function, not a {type(function).__name__}. "
            "Put it directly above the `def`, under any other decorator."
        )
    title = function.__qualname__
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"{title} is a generator, so its code would run after its call has ended. Return a value.")
    declared = inspect.signature(function).parameters
    if unknown := [each for each in context if each not in declared]:
        raise TypeError(f"{title} has no parameter {unknown[0]}, which `context` names")
    receiver = next((each for each in list(declared)[:1] if each in ("self", "cls")), None)
    # Google ADK injects this parameter by its name.
    context = tuple(each for each in declared if each in (*context, "tool_context") and each != receiver)
    own = [each for each in declared.values() if each.name not in (*context, receiver)]
    if unnamed := [each.name for each in own if each.kind in (each.VAR_POSITIONAL, each.POSITIONAL_ONLY)]:
        raise TypeError(f"the parameter {unnamed[0]} of {title} can't be given by name, as a tool's arguments are")
    takes_one_dict = inspect.iscoroutinefunction(function) and len(own) == 1 and _is_dict_of_arguments(own[0])
    return Decorated(function, name or _default_name(function), context, receiver, takes_one_dict)


def _is_dict_of_arguments(parameter: inspect.Parameter) -> bool:
    kind = parameter.annotation
    is_dict = kind is parameter.empty or is_typeddict(kind) or re.match(r"[\w.]*(?i:dict|any)\b", _written(kind))
    return parameter.name == "args" and parameter.kind is parameter.POSITIONAL_OR_KEYWORD and bool(is_dict)


def _written(annotation: Any) -> str:
    return annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)


def _default_name(function: Callable[..., Any]) -> str:
    """Returns a tool's name. A method such as `CancelOrder.invoke` is named after its class: `cancel_order`."""
    owner, _, name = function.__qualname__.rpartition("<locals>.")[2].rpartition(".")
    if not owner or name not in _GENERIC_METHODS:
        return function.__name__
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", owner.rpartition(".")[2]).lower()


def decorated(function: Any) -> Decorated | None:
    """Returns the record of a decorated function, or of a wrapper or a bound method of one."""
    found = getattr(function, ATTRIBUTE, None) if type(function) in (FunctionType, MethodType) else None
    return found if isinstance(found, Decorated) else None


def _decorated_in(tool: Any) -> Callable[..., Any] | None:
    """Returns the decorated function that a framework's tool object holds."""
    for field in () if isinstance(tool, type | ModuleType) else _FUNCTION_FIELDS:
        # Statically first, because reading an attribute of a proxy may run any code.
        if decorated(inspect.getattr_static(tool, field, None)):
            function: Callable[..., Any] = getattr(tool, field)
            return function
    return None


def decorated_members(module: ModuleType) -> Iterator[tuple[str, Any, Decorated]]:
    """Yields each decorated function, tool object and method that a module defines, with its name and record."""
    for name, value in list(vars(module).items()):
        members = [(name, value)]
        if issubclass(type(value), type) and value.__module__ == module.__name__:
            members = [(f"{name}.{each}", _unbound(member)) for each, member in vars(value).items()]
        for path, member in members:
            record = decorated(_decorated_in(member) or member)
            if record and record.function.__module__ == module.__name__:
                yield path, member, record


def _unbound(member: Any) -> Any:
    return member.__func__ if isinstance(member, staticmethod | classmethod) else member


def is_a(value: Any, *names: str) -> bool:
    """Says whether the value is one of a framework's classes of these names, a subclass or an instance."""
    kind = value if isinstance(value, type) else type(value)
    return not _framework_bases(kind).isdisjoint(names)


@lru_cache(maxsize=1024)
def _framework_bases(kind: type) -> frozenset[str]:
    return frozenset(base.__name__ for base in kind.__mro__ if base.__module__.partition(".")[0] in _PACKAGES)


def function_of_tool(tool: Any) -> Callable[..., Any] | None:
    """Returns the function that a tool runs, or None for a tool object that has none, such as an MCP server's."""
    function = tool
    if is_a(tool, "BaseTool"):
        function = (tool.func or tool.coroutine) if is_a(tool, "StructuredTool", "Tool") else tool._run
    elif is_a(tool, "Tool"):
        function = tool.function
    elif is_a(tool, "FunctionTool"):
        function = getattr(tool, "__wrapped__", None)
    elif not inspect.isroutine(tool):
        function = _decorated_in(tool) or tool
    return function if callable(function) else None


def code_of(function: Callable[..., Any]) -> object:
    """Returns an object that is the same for a function and for each wrapper around it."""
    inner = inspect.unwrap(function)
    return getattr(inner, "__code__", inner)


def is_injected(annotation: Any) -> bool:
    """Says whether the framework, and not the model, gives a parameter of this type."""
    return injected_kind(annotation) is not None


def injected_kind(annotation: Any) -> Any:
    """Returns the framework's class, or its marker, by which a parameter of this type is injected."""
    origin, inner = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated or type(None) in inner:
        return next((kind for each in reversed(inner) if (kind := injected_kind(each)) is not None), None)
    return (origin or annotation) if is_a(origin or annotation, *_INJECTED) else None


def is_context(kind: Any) -> bool:
    """Says whether what is injected can tell whom or what a call is for. A call's id and its callbacks can't."""
    return not is_a(kind, "InjectedToolCallId", "CallbackManagerForToolRun", "AsyncCallbackManagerForToolRun")
