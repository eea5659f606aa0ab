"""Tool results in MCP's form, for calls that the gateway answers or adds to."""

from typing import Any

from backstay.core import model_messages
from backstay.core.calls import Result
from backstay.core.receipts import is_whole
from backstay.core.release import Tool
from backstay.core.values import to_text
from backstay.integrations.mcp.messages import Message, as_object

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
