"""A client's open request, and the tool results that the gateway writes itself."""

import asyncio
import time
from contextlib import suppress
from typing import Any

from backstay.core import model_messages
from backstay.core.calls import Result
from backstay.core.receipts import is_whole
from backstay.core.release import Tool
from backstay.core.values import to_text
from backstay.engine.secrets import Secrets
from backstay.integrations.mcp.connection import Outlet
from backstay.integrations.mcp.messages import Message, as_object

_secrets = Secrets()


class Request:
    def __init__(self, message: Message, outlet: Outlet) -> None:
        loop = asyncio.get_running_loop()
        self.message = message
        self.outlet = outlet
        self.arrived_at = time.monotonic()
        self.done: asyncio.Future[None] = loop.create_future()
        self.cancelled: asyncio.Future[Message | None] = loop.create_future()
        """With the client's notice, if it sent one."""
        self.effect: str | None = None
        """The write that its answer tells of."""

    def answer(self, message: Message) -> bool:
        """Whether the answer reached the client, as far as we can tell."""
        if self.done.done():
            return False
        self.done.set_result(None)
        return self.outlet(_redacted(message).with_value("id", value=self.message.raw("id")))

    def reply(self, result: dict[str, Any]) -> bool:
        kind = {"resultType": "complete"} if self.message.is_stateless else {}
        return self.answer(Message.of(id=None, result=result | kind))

    def cancel(self, notice: Message | None = None) -> None:
        if not self.done.done():
            self.done.set_result(None)
            self.cancelled.set_result(notice)


def _redacted(answer: Message) -> Message:
    """The answer without secrets, since a model may read it. One that holds none keeps its own bytes."""
    member, value = ("result", answer.result) if answer.error is None else ("error", answer.error)
    with suppress(RecursionError):
        shown = _secrets.error_for_model(value) if answer.is_error else _secrets.for_model(value)
        if shown is not value and shown != value:
            return answer.with_value(member, value=shown)
    return answer


OUTCOME = "backstay/outcome"


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _note(text: str) -> dict[str, str]:
    return _text(f"Backstay: {text}")


def _meta(result: Result) -> dict[str, Any]:
    meta = {OUTCOME: result.outcome, "backstay/effect": result.intent_id, "backstay/replayed": result.replayed}
    return meta | {"backstay/code": result.code} if result.code else meta


def refusal(result: Result) -> dict[str, Any]:
    """Returns the tool result for a call that has no answer from the server."""
    return {"content": [_note(model_messages.tell(result))], "isError": True, "_meta": _meta(result)}


def recorded(result: Result, has_output_schema: bool, tool: Tool | None) -> dict[str, Any]:
    """A success from the ledger. A receipt that was cut, or came from an operator or reconciler, is no tool result."""
    receipt = as_object(result.receipt)
    notes = [_note(model_messages.replay_note(result, tool))] if result.replayed else []
    if not isinstance(receipt.get("content"), list) or not is_whole(receipt):
        # Clients throw away a result that lacks the structured content which its tool declares, unless it is an error.
        receipt = {"content": [_text(to_text(result.receipt))], "isError": has_output_schema}
    meta = as_object(receipt.get("_meta")) | _meta(result)
    return {**receipt, "content": [*receipt["content"], *notes], "_meta": meta}


def error_text(answer: Message) -> str:
    if answer.error is not None:
        return f"{answer.error.get('message')} (code {answer.error.get('code')})"
    content = answer.result.get("content")
    texts = [as_object(part).get("text") for part in content] if isinstance(content, list) else []
    return " ".join(text for text in texts if isinstance(text, str)) or "the server answered with an error"


def with_hold(answer: Message, result: Result) -> Message:
    """The server's own error, and what it means for the next call."""
    hold = _note(model_messages.error_note(result))
    if answer.error is not None:
        return answer.with_value("error", "message", value=f"{answer.error.get('message')}\n{hold['text']}")
    content = answer.result.get("content")
    answer = answer.with_value("result", "content", value=[*(content if isinstance(content, list) else []), hold])
    return answer.with_value("result", "_meta", value=as_object(answer.result.get("_meta")) | _meta(result))
