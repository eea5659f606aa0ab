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
from backstay.integrations.openai_agents.invocation import CURRENT, RunnerInvocation, copy_tool, parse_arguments
from backstay.manifest.tool_objects import function_of_tool
from backstay.manifest.tool_types import ToolTypes
from backstay.runtime.invoking import ASYNC


class ErrorAnswer(Exception):
    """An MCP server marked its answer `isError`."""


@dataclass
class _McpCalls:
    """What the MCP requests of one fenced call came to."""

    may_resend: bool
    error: str | None = None
    """The text of the latest answer, if the server marked it `isError`."""
    unanswered: list[tuple[object, Exception]] = field(default_factory=list)
    """Each request that raised, and so may have been applied."""


_MCP_CALLS: ContextVar[_McpCalls | None] = ContextVar("backstay_mcp_calls", default=None)


@contextmanager
def _watching_mcp(tool: Tool, servers: Iterable[Any]) -> Iterator[_McpCalls]:
    """Watches the MCP requests made inside the block, whose errors the SDK hides and which it may resend."""
    if client := sys.modules.get("mcp.client.session"):
        _wrap_call_tool(client.ClientSession, is_class=True)
    for server in servers:
        _wrap_call_tool(server, is_class=False)  # A server of the user's own need not use the MCP client.
    token = _MCP_CALLS.set(calls := _McpCalls(may_resend=tool.effect == "read" or tool.idempotent))
    try:
        yield calls
    finally:
        _MCP_CALLS.reset(token)


def _wrap_call_tool(owner: Any, *, is_class: bool) -> None:
    original: Callable[..., Awaitable[Any]] = owner.call_tool
    if hasattr(original, "backstay"):
        return

    @wraps(original)
    async def call_tool(*args: Any, **options: Any) -> Any:
        calls = _MCP_CALLS.get()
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
        # Version 1 of the MCP SDK spells it `isError`.
        is_error = result.is_error if hasattr(result, "is_error") else getattr(result, "isError", False)
        calls.error = _text_of(result) if is_error else None
        return result

    vars(call_tool)["backstay"] = True
    owner.call_tool = call_tool


def _text_of(result: Any) -> str:
    return " ".join(part.text for part in result.content if part.type == "text") or "the server answered with an error"


class _Refusal(str):
    """The text that a model gets in place of a tool's output."""


def _let_refusal_skip_output_schema(data: ToolOutputGuardrailData) -> ToolGuardrailFunctionOutput:
    if isinstance(data.output, _Refusal):
        return ToolGuardrailFunctionOutput.reject_content(str(data.output))
    return ToolGuardrailFunctionOutput.allow()


def fenced_tool(tool: FunctionTool) -> FunctionTool:
    """Returns a copy whose calls go through the fence."""
    fence, invocation = _FencedTool(tool), CURRENT.get()
    changes: dict[str, Any] = {"on_invoke_tool": fence.invoke}
    if invocation and tool.name in invocation.under_approval:
        changes["needs_approval"] = fence.needs_approval
    if tool.output_json_schema is not None:
        changes["tool_output_guardrails"] = [
            ToolOutputGuardrail(_let_refusal_skip_output_schema),
            *(tool.tool_output_guardrails or ()),
        ]
    return copy_tool(tool, **changes)


def _invocation() -> RunnerInvocation:
    invocation = CURRENT.get()
    if invocation is None or not invocation.chat.is_open:
        raise Refused(
            "a fenced agent's tool was called outside a fenced run",
            hint="Start the run with Runner.run, run_sync or run_streamed, and pass its first agent to fence().",
        )
    return invocation


class _FencedTool:
    def __init__(self, tool: FunctionTool) -> None:
        self._tool = tool

    async def needs_approval(self, context: RunContextWrapper[Any], args: dict[str, Any], call_id: str) -> bool:
        invocation, tool = _invocation(), self._tool
        own = await _private.asks_approval(tool, context, json.dumps(args), call_id)
        call = ToolCall(
            call_id, tool.name, args, invocation.checkpoint, message=invocation.message, context=context.context
        )
        ours = await invocation.chat.needs_approval(ASYNC, call)
        return ours or own

    async def invoke(self, context: ToolContext[Any], text: str) -> Any:
        invocation, tool, args = _invocation(), self._tool, parse_arguments(text)
        chat = invocation.chat
        outputs: list[Any] = []

        async def run() -> Any:
            filled = chat.arguments_to_send(call)
            with _watching_mcp(chat.release.spec.tools[tool.name], getattr(context.agent, "mcp_servers", ())) as mcp:
                output = await self._raising(context, text if filled == args else json.dumps(filled))
            if mcp.error and live.function is None:
                raise chat.tool_error(tool.name, ErrorAnswer(mcp.error))
            outputs.append(output)
            return _receipt(outputs[-1])

        live = LiveTool(function_of_tool(tool), lambda: tool.params_json_schema)
        call = ToolCall(
            context.tool_call_id, tool.name, args, invocation.checkpoint, live, invocation.message, context.context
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
    """Returns the output as data, with the text that the model is shown if the data alone wouldn't give that."""
    if isinstance(output, str):
        return output
    data, shown = decode(receipt_json(output)), _private.shown_as(output)
    if not isinstance(shown, str) or shown == str(data):
        return data
    return with_text(data, shown)


class _DictWithText(dict[Any, Any]):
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
    shown = _DictWithText(data)
    shown.text = text
    return shown
