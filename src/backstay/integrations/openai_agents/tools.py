"""Sends the calls of function tools, including those of MCP servers, through the fence."""

import json
import sys
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

from agents import (
    FunctionTool,
    ModelBehaviorError,
    RunContextWrapper,
    ToolGuardrailFunctionOutput,
    ToolOutputGuardrail,
    ToolOutputGuardrailData,
)
from agents.tool_context import ToolContext

from backstay.core.calls import Outcome
from backstay.core.errors import Failed, Refused
from backstay.core.receipts import receipt_json, split_text, with_text
from backstay.core.release import Tool
from backstay.core.values import decode
from backstay.integrations.chats.chat import ToolCall
from backstay.integrations.chats.serving import LiveTool
from backstay.integrations.openai_agents import _private
from backstay.integrations.openai_agents.invocation import CURRENT, Invocation, altered, arguments
from backstay.manifest.tool_objects import function_of_tool
from backstay.manifest.tool_types import ToolTypes
from backstay.runtime.invoking import ASYNC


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


class _Refusal(str):
    pass


def _past_the_output_schema(data: ToolOutputGuardrailData) -> ToolGuardrailFunctionOutput:
    if isinstance(data.output, _Refusal):
        return ToolGuardrailFunctionOutput.reject_content(str(data.output))
    return ToolGuardrailFunctionOutput.allow()


def fenced_tool(tool: FunctionTool) -> FunctionTool:
    """Returns a copy whose calls go through the fence."""
    fence, invocation = _Fence(tool), CURRENT.get()
    changes: dict[str, Any] = {"on_invoke_tool": fence.invoke}
    if invocation and tool.name in invocation.under_approval:
        changes["needs_approval"] = fence.needs_approval
    if tool.output_json_schema is not None:
        changes["tool_output_guardrails"] = [
            ToolOutputGuardrail(_past_the_output_schema),
            *(tool.tool_output_guardrails or ()),
        ]
    return altered(tool, **changes)


def _invocation() -> Invocation:
    invocation = CURRENT.get()
    if invocation is None or not invocation.chat.is_open:
        raise Refused(
            "a fenced agent's tool was called outside a fenced run",
            hint="Start the run with Runner.run, run_sync or run_streamed, and pass its first agent to fence().",
        )
    return invocation


class _Fence:
    def __init__(self, tool: FunctionTool) -> None:
        self._tool = tool

    async def needs_approval(self, context: RunContextWrapper[Any], args: dict[str, Any], call_id: str) -> bool:
        invocation, tool = _invocation(), self._tool
        own = await _private.asks_approval(tool, context, json.dumps(args), call_id)
        call = ToolCall(call_id, tool.name, args, invocation.mark, message=invocation.message, context=context.context)
        ours = await invocation.chat.needs_approval(ASYNC, call)
        return ours or own

    async def invoke(self, context: ToolContext[Any], text: str) -> Any:
        invocation, tool, args = _invocation(), self._tool, arguments(text)
        chat = invocation.chat
        outputs: list[Any] = []

        async def run() -> Any:
            filled = chat.arguments_to_send(call)
            with watching(chat.release.spec.tools[tool.name], getattr(context.agent, "mcp_servers", ())) as mcp:
                output = await self._raising(context, text if filled == args else json.dumps(filled))
            if mcp.error and live.function is None:
                raise chat.meant_for_the_model(tool.name, ErrorAnswer(mcp.error))
            outputs.append(output)
            return _receipt(outputs[-1])

        live = LiveTool(function_of_tool(tool), lambda: tool.params_json_schema)
        call = ToolCall(
            context.tool_call_id, tool.name, args, invocation.mark, live, invocation.message, context.context
        )
        result = await chat.acall(call, run)
        if result.outcome != Outcome.SUCCEEDED and not result.returned:
            return _Refusal(chat.tell(result))
        invocation.has_new_write |= chat.is_write(tool.name)
        shown = chat.worker.served(chat.release.id).secrets.for_model(result.receipt)
        return outputs[-1] if outputs and shown is result.receipt else _replay(shown, chat.session.types_of(tool.name))

    async def _raising(self, context: ToolContext[Any], text: str) -> Any:
        try:
            return await _private.raising(self._tool).on_invoke_tool(context, text)
        except ModelBehaviorError as error:
            # It may instead be from an agent that the tool ran.
            if _private.refuses_arguments(self._tool, text):
                raise Failed(f"invalid arguments: {error.message}") from error
            raise


def _receipt(output: Any) -> Any:
    """The model is shown `str(output)`, which is kept too if the data alone wouldn't give it again."""
    if isinstance(output, str):
        return output
    data, shown = decode(receipt_json(output)), _private.shown_as(output)
    if not isinstance(shown, str) or shown == str(data):
        return data
    return with_text(data, shown)


class _Shown(dict[Any, Any]):
    text: str

    def __str__(self) -> str:
        return self.text


def _replay(receipt: Any, types: ToolTypes) -> Any:
    """The first call's output, as its declared type if the model is then shown the same text."""
    data, text = split_text(receipt)
    output = types.restored(data)
    if text in (None, str(output)):
        return output
    if not isinstance(data, dict):
        return text
    shown = _Shown(data)
    shown.text = text
    return shown
