"""A client's open request, and the tool results that the gateway writes itself."""

import asyncio
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from backstay.core import model_messages
from backstay.core.calls import Result
from backstay.core.receipts import is_whole
from backstay.core.release import Tool
from backstay.core.values import to_text
from backstay.engine.operations import new_id
from backstay.engine.secrets import Secrets
from backstay.integrations.mcp.connection import ToClient
from backstay.integrations.mcp.messages import INVALID_PARAMS, RESERVED, Message, as_object, error

_secrets = Secrets()
_MOST_TASKS = 1000


class ClientRequest:
    """A client's request, from its arrival until it is answered or cancelled."""

    def __init__(self, message: Message, to_client: ToClient) -> None:
        loop = asyncio.get_running_loop()
        self.message = message
        self.to_client = to_client
        self.arrived_at = time.monotonic()
        self.done: asyncio.Future[None] = loop.create_future()
        self.cancelled: asyncio.Future[Message | None] = loop.create_future()
        """Its result is the client's notice of cancellation, if it sent one."""
        self.effect: str | None = None
        """The id of the write that the answer reports."""

    def answer(self, message: Message) -> bool:
        """Answers with this message, once. Returns whether it reached the client, as far as we can tell."""
        if self.done.done():
            return False
        self.done.set_result(None)
        return self.to_client(_redacted(message).with_value("id", value=self.message.raw("id")))

    def reply(self, result: dict[str, Any]) -> bool:
        """Answers with a result of the gateway's own. Returns whether it reached the client."""
        kind = {"resultType": "complete"} if self.message.is_stateless else {}
        return self.answer(Message.of(id=None, result=result | kind))

    def cancel(self, notice: Message | None = None) -> None:
        """Gives the request up, unless it has been answered."""
        if not self.done.done():
            self.done.set_result(None)
            self.cancelled.set_result(notice)


def _redacted(answer: Message) -> Message:
    """Returns the answer without secrets, since a model may read it. One that holds none keeps its own bytes."""
    member, value = ("result", answer.result) if answer.error is None else ("error", answer.error)
    with suppress(RecursionError):
        shown = _secrets.error_for_model(value) if answer.is_error else _secrets.for_model(value)
        if shown is not value and shown != value:
            return answer.with_value(member, value=shown)
    return answer


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _note(text: str) -> dict[str, str]:
    return _text(f"Backstay: {text}")


def _meta(result: Result) -> dict[str, Any]:
    meta = {
        "backstay/outcome": result.outcome,
        "backstay/effect": result.intent_id,
        "backstay/replayed": result.replayed,
    }
    return meta | {"backstay/code": result.code} if result.code else meta


def refusal_result(result: Result) -> dict[str, Any]:
    """Returns the tool result for a call that has no answer from the server."""
    return {"content": [_note(model_messages.tell(result))], "isError": True, "_meta": _meta(result)}


def recorded_result(result: Result, has_output_schema: bool, tool: Tool | None) -> dict[str, Any]:
    """Returns the tool result for a success that was read from the ledger.

    A receipt that was cut, or that came from an operator or a reconciler, is no tool result and is given as text.
    """
    receipt = as_object(result.receipt)
    notes = [_note(model_messages.replay_note(result, tool))] if result.replayed else []
    if not isinstance(receipt.get("content"), list) or not is_whole(receipt):
        # Clients throw away a result that lacks the structured content which its tool declares, unless it is an error.
        receipt = {"content": [_text(to_text(result.receipt))], "isError": has_output_schema}
    meta = as_object(receipt.get("_meta")) | _meta(result)
    return {**receipt, "content": [*receipt["content"], *notes], "_meta": meta}


def error_text(answer: Message) -> str:
    """Returns the text of a protocol error or of a tool's error."""
    if answer.error is not None:
        return f"{answer.error.get('message')} (code {answer.error.get('code')})"
    content = answer.result.get("content")
    texts = [as_object(part).get("text") for part in content] if isinstance(content, list) else []
    return " ".join(text for text in texts if isinstance(text, str)) or "the server answered with an error"


def with_hold_note(answer: Message, result: Result) -> Message:
    """Returns the server's own error, with a note that equal calls are now held."""
    hold = _note(model_messages.error_note(result))
    if answer.error is not None:
        return answer.with_value("error", "message", value=f"{answer.error.get('message')}\n{hold['text']}")
    content = answer.result.get("content")
    answer = answer.with_value("result", "content", value=[*(content if isinstance(content, list) else []), hold])
    return answer.with_value("result", "_meta", value=as_object(answer.result.get("_meta")) | _meta(result))


class GatewayTasks:
    """Gives the gateway's own results as finished tasks. Under MCP 2025-11-25, a call for a task takes no other."""

    def __init__(self) -> None:
        self._tasks: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {}
        """Each task's handle and result, by its id."""

    def reply(self, call: ClientRequest, result: dict[str, Any]) -> bool:
        """Answers a call, with a task if it asked for one. Returns whether the answer reached the client."""
        if call.message.is_stateless or call.message.params.get("task") is None:
            return call.reply(result)
        task, now = f"backstay-{new_id()}", datetime.now(UTC).isoformat()
        # A refusal is "completed" too. The SDK never fetches a failed task's result, so the model would not read why.
        handle = {"taskId": task, "status": "completed", "ttl": None, "createdAt": now, "lastUpdatedAt": now}
        self._tasks[task] = handle, result
        if len(self._tasks) > _MOST_TASKS:
            del self._tasks[next(iter(self._tasks))]
        # A client whose server has no tasks reads the result in place.
        return call.reply(result | {"task": handle})

    def answer(self, request: ClientRequest) -> bool:
        """Answers a request about one of these tasks. Returns False if it is about none of them."""
        method, task = request.message.method, request.message.params.get("taskId")
        if not isinstance(task, str) or task not in self._tasks:
            return False
        handle, result = self._tasks[task]
        if method == "tasks/get":
            request.reply(handle)
        elif method == "tasks/result":
            request.reply(result | {"_meta": result["_meta"] | {f"{RESERVED}related-task": {"taskId": task}}})
        else:
            request.answer(error(None, INVALID_PARAMS, f"the task {task} has ended"))
        return True
