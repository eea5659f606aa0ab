"""Finds the hosted tools that a request gets from its settings, and not from the agent's list of tools."""

from collections.abc import Iterator, Mapping
from typing import Any

_TOOL_LISTS = ("tools", "openai_native_tools", "openai_builtin_tools")
_SWITCHES = ("mcp_servers", "web_search_options")
_NESTED = ("extra_body", "extra_args")


def hosted_in(settings: Any) -> Iterator[str]:
    """Yields the name under which `unfenced` accepts each."""
    if not isinstance(settings, Mapping):
        return
    yield from (key for key in _SWITCHES if settings.get(key) not in (None, []))
    for key in _TOOL_LISTS:
        for tool in settings.get(key) or ():
            kind = tool.get("type", key) if isinstance(tool, Mapping) else key
            if kind != "function":  # The framework runs a function, or doesn't know it.
                yield str(kind)
    for key in _NESTED:
        yield from hosted_in(settings.get(key))
