"""Watches the MCP requests that a fenced call makes. The SDK hides their errors, and may resend them by itself."""

import sys
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

from backstay.core.release import Tool


class ErrorAnswer(Exception):
    """An MCP server marked its answer `isError`."""


@dataclass
class McpCalls:
    """What the MCP requests of one fenced call came to."""

    may_resend: bool
    error: str | None = None
    """The text of the latest answer, if the server marked it `isError`."""
    unanswered: list[tuple[object, Exception]] = field(default_factory=list)
    """Each request that raised, and so may have been applied."""


_CURRENT: ContextVar[McpCalls | None] = ContextVar("backstay_mcp_calls", default=None)


@contextmanager
def watching(tool: Tool, servers: Iterable[Any]) -> Iterator[McpCalls]:
    """Watches the requests made inside the block, through the MCP client or through these servers' `call_tool`."""
    if client := sys.modules.get("mcp.client.session"):
        _wrap_call_tool(client.ClientSession, is_class=True)
    for server in servers:
        _wrap_call_tool(server, is_class=False)  # A server of the user's own need not use the MCP client.
    token = _CURRENT.set(calls := McpCalls(may_resend=tool.effect == "read" or tool.idempotent))
    try:
        yield calls
    finally:
        _CURRENT.reset(token)


def _wrap_call_tool(owner: Any, *, is_class: bool) -> None:
    original: Callable[..., Awaitable[Any]] = owner.call_tool
    if hasattr(original, "backstay"):
        return

    @wraps(original)
    async def call_tool(*args: Any, **options: Any) -> Any:
        calls = _CURRENT.get()
        if calls is None:
            return await original(*args, **options)
        # A retry may come on a new session, so the session is no part of what makes two requests equal.
        request = (args[is_class:][:2], options.get("name"), options.get("arguments"))
        for earlier, error in calls.unanswered:
            if earlier == request:
                raise error
        try:
            result = await original(*args, **options)
        except Exception as error:
            if not calls.may_resend:
                calls.unanswered.append((request, error))
            raise
        calls.error = _text_of(result) if getattr(result, "is_error", False) else None
        return result

    vars(call_tool)["backstay"] = True
    owner.call_tool = call_tool


def _text_of(result: Any) -> str:
    return " ".join(part.text for part in result.content if part.type == "text") or "the server answered with an error"
