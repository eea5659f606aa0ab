"""Recognising the tool objects of agent frameworks, by name, so that none of them is imported."""

import inspect
import typing
from collections.abc import Callable
from functools import lru_cache
from typing import Annotated, Any

from backstay.manifest.decorated import decorated_in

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


def is_a(value: Any, *names: str) -> bool:
    """Whether this is one of a framework's classes, a subclass or an instance."""
    kind = value if isinstance(value, type) else type(value)
    return not _framework_bases(kind).isdisjoint(names)


@lru_cache(maxsize=1024)
def _framework_bases(kind: type) -> frozenset[str]:
    return frozenset(base.__name__ for base in kind.__mro__ if base.__module__.partition(".")[0] in _PACKAGES)


def function_of_tool(tool: Any) -> Callable[..., Any] | None:
    """The function that a tool runs. None for a tool object that has none, such as an MCP server's."""
    function = tool
    if is_a(tool, "BaseTool"):
        function = (tool.func or tool.coroutine) if is_a(tool, "StructuredTool", "Tool") else tool._run
    elif is_a(tool, "Tool"):
        function = tool.function
    elif is_a(tool, "FunctionTool"):
        function = getattr(tool, "__wrapped__", None)
    elif not inspect.isroutine(tool):
        function = decorated_in(tool) or tool
    return function if callable(function) else None


def code_of(function: Callable[..., Any]) -> object:
    """What is the same for a function and for each wrapper around it."""
    inner = inspect.unwrap(function)
    return getattr(inner, "__code__", inner)


def is_injected(annotation: Any) -> bool:
    """Whether the framework, and not the model, gives a parameter of this type."""
    return injected_kind(annotation) is not None


def injected_kind(annotation: Any) -> Any:
    """The framework's class, or its marker, by which a parameter of this type is injected."""
    origin, inner = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated or type(None) in inner:
        return next((kind for each in reversed(inner) if (kind := injected_kind(each)) is not None), None)
    return (origin or annotation) if is_a(origin or annotation, *_INJECTED) else None


def is_context(kind: Any) -> bool:
    """Whether what is injected can say whom or what a call is for. A call's id and its callbacks can't."""
    return not is_a(kind, "InjectedToolCallId", "CallbackManagerForToolRun", "AsyncCallbackManagerForToolRun")
