"""What a model is told when the gateway, not the server, answers its call."""

from typing import Any

from backstay.core.calls import Effect, Outcome, Result
from backstay.core.release import Tool
from backstay.core.values import to_text
from backstay.integrations.mcp.messages import Message, as_object

OUTCOME = "backstay/outcome"

_ADVICE = {
    **dict.fromkeys((Outcome.BLOCKED, Outcome.STALE, Outcome.NOT_SENT), "This call was not sent: {reason}."),
    Outcome.FAILED: "This call failed: {reason}.",
    Outcome.AWAITING_APPROVAL: (
        "This call was not sent yet: {reason}. Tell the user. Once it is approved, make exactly the same call again."
    ),
    Outcome.UNKNOWN: (
        "The outcome is not known: {reason}. Don't repeat or reword this call. Check with a read, or tell the user."
    ),
}
_REPLAYED = (
    "Backstay: this call was not sent again. It had already succeeded as effect {effect}, and this is that answer."
)
_TO_REPEAT = " Call again only if you want it done a second time."
_MOST_QUOTED = 1000


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _meta(result: Result) -> dict[str, Any]:
    return {OUTCOME: result.outcome, "backstay/effect": result.intent_id, "backstay/replayed": result.replayed}


def _quote(value: Any) -> str:
    text = to_text(value)
    return text if len(text) <= _MOST_QUOTED else f"{text[:_MOST_QUOTED]}…"


def refusal(result: Result) -> dict[str, Any]:
    text = _ADVICE[result.outcome].format(reason=(result.reason or "no reason was given").rstrip("."))
    return {"content": [_text(f"Backstay: {result.outcome}. {text}")], "isError": True, "_meta": _meta(result)}


def after_unseen(successes: list[Effect]) -> str:
    told = "; ".join(f"{effect.id} with {_quote(effect.args)} gave {_quote(effect.receipt)}" for effect in successes)
    return (
        f"it may be a reworded retry of a call that succeeded without your seeing it ({told}). "
        "If you still want this one as well, make it again"
    )


def redefined(name: str, release: str, tool: Tool | None) -> str:
    if tool is None:
        return f"release {release} is now in service, and it has no tool {name}"
    return (
        f"release {release} is now in service, and it changes {name}. Make the call again to fit its description "
        f"({tool.description or 'none'}) and its input schema: {to_text(tool.schema)}"
    )


def recorded(result: Result, has_output_schema: bool, may_repeat: bool) -> dict[str, Any]:
    """A success from the ledger. A receipt that an operator or a reconciler gave is no tool result as it stands."""
    receipt = as_object(result.receipt)
    notes = [_text(_REPLAYED.format(effect=result.intent_id) + _TO_REPEAT * may_repeat)] if result.replayed else []
    if not isinstance(receipt.get("content"), list):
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
    hold = (
        "Backstay: this error doesn't show that nothing was applied, so exactly this call is now held. A corrected "
        f"call will be sent. To make this one again, ask the user to run `backstay resolve {result.intent_id} "
        "--as FAILED --reason TEXT`."
    )
    if answer.error is not None:
        return answer.with_value("error", "message", value=f"{answer.error.get('message')}\n{hold}")
    content = answer.result.get("content")
    answer = answer.with_value(
        "result", "content", value=[*(content if isinstance(content, list) else []), _text(hold)]
    )
    return answer.with_value("result", "_meta", value=as_object(answer.result.get("_meta")) | _meta(result))
