"""Telling a provider's own tools, which no fence reaches, from the functions that a request describes."""

from collections.abc import Iterator, Mapping
from typing import Any

from backstay.integrations.chats.hosted import hosted_in

_FUNCTION_TYPES = ("function", "custom", "namespace", "object")
_NOT_HOSTED = ("tool_search", "bash_", "text_editor_", "memory_")
"""The types of a search that only finds functions, and of the tools that Anthropic defines but the agent runs."""
_FUNCTION_KEYS = {
    "parameters",
    "input_schema",
    "function_declarations",
    "functionDeclarations",
    "toolSpec",
    "cachePoint",
}


def hosted_name(tool: Any) -> str | None:
    """Returns the name of a provider's own tool, or None for any other."""
    if not isinstance(tool, dict) or _FUNCTION_KEYS & tool.keys():
        return None
    kind = str(tool.get("type", ""))
    if kind in _FUNCTION_TYPES or kind.startswith(_NOT_HOSTED) or (not kind and {"name", "title"} & tool.keys()):
        return None
    return str(tool.get("name") or kind or next(iter(tool), ""))


def function_name(tool: Any) -> str | None:
    """Returns the name of the function that a dict or a class describes."""
    if not isinstance(tool, dict):
        return getattr(tool, "__name__", None)
    inner = tool.get("function") or tool.get("toolSpec") or tool
    name: str | None = inner.get("name") or inner.get("title")
    return name


def hosted_in_request(serialized: Mapping[str, Any], parameters: Mapping[str, Any]) -> Iterator[str]:
    """Yields the hosted tools of a request, from its model's serialized form and its own parameters."""
    fields = (serialized or {}).get("kwargs") or {}
    for settings in (fields, fields.get("model_kwargs"), parameters, parameters.get("model_kwargs")):
        if isinstance(settings, Mapping):
            yield from filter(None, map(hosted_name, settings.get("tools") or ()))
            yield from hosted_in({**settings, "tools": None})
