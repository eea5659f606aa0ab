"""What a model is told of a call that gave it no result. Every entry point uses these words."""

from backstay.core.calls import Effect, Outcome, RefusalCode, Result
from backstay.core.release import Tool
from backstay.core.values import to_text

_EFFECTS_SHOWN = 20
_VALUE_LENGTH = 1000
_BY_OUTCOME = {
    Outcome.FAILED: "The call failed: {reason}.",
    Outcome.NOT_SENT: "The call was not sent: {reason}. You may make it again.",
    Outcome.UNKNOWN: "Nobody knows whether this call took effect: {reason}. Don't report it as done or as failed, "
    "and don't try it another way. Repeating it with exactly the same arguments is safe, and checks on it.",
    Outcome.STALE: "The call was not sent: {reason}.",
    Outcome.BLOCKED: "The call was not sent: {reason}.",
    Outcome.AWAITING_APPROVAL: "The call is not sent yet, as {reason}. Once it is approved, the same call sends it.",
}
_BY_CODE: dict[RefusalCode | None, str] = {
    RefusalCode.SUPERSEDED: "The call was not sent, because your instructions or tools have changed since you planned "
    "it. Plan it again from those that you have now.",
    RefusalCode.UNSEEN_SUCCESS: "The call was not sent: earlier calls succeeded, and you have not seen their results. "
    "If you still need it, make it again.",
    RefusalCode.STUTTER: "The call was not sent: you made an equal call at the same time, and only that one counts. "
    "Read its result. If you want it done once more, make the call again.",
    RefusalCode.REPEATS: "The call was not sent: {reason}. Don't make it again. Tell the user what has been done.",
    RefusalCode.BUDGET: "The call was not sent: {reason}. Don't split it up or try it another way. Tell the user "
    "what was not done.",
}
_STALE_SUB_AGENT = (
    "The call was not sent, because your instructions or tools have changed. Stop, and report that it was not done."
)
_SHOWS_SUCCESSES = (RefusalCode.UNSEEN_SUCCESS, RefusalCode.UNKNOWN_EFFECT, RefusalCode.KEY_TAKEN)


def tell(result: Result, *, to_sub_agent: bool = False) -> str:
    """Returns the outcome of a call that did not succeed, the reason, and what to do next."""
    advice = _BY_CODE.get(result.code) or _BY_OUTCOME[result.outcome]
    if to_sub_agent and result.outcome == Outcome.STALE:
        advice = _STALE_SUB_AGENT  # It keeps its caller's release, so planning again would not help.
    lines = [f"{result.outcome}. " + advice.format(reason=(result.reason or "no reason was given").rstrip("."))]
    for effect in shown_successes(result):
        lines.append(f"Already done: {effect.tool}({_brief(effect.args)}) gave {_brief(effect.receipt)}")
    return "\n".join(lines)


def shown_successes(result: Result) -> list[Effect]:
    """Returns the earlier successes that `tell` shows. They are confirmed once the model has been given its text."""
    if result.code not in _SHOWS_SUCCESSES:
        return []
    return [effect for effect in result.held_by if effect.outcome == Outcome.SUCCEEDED][:_EFFECTS_SHOWN]


def is_refusal(output: object) -> bool:
    """Returns whether `tell` wrote this, for a history that keeps no status with a tool's output."""
    return isinstance(output, str) and output.partition(". ")[0] in _BY_OUTCOME


def replay_note(result: Result, tool: Tool | None) -> str:
    """Returns what goes with a replayed receipt, where the caller can't hand it over as the tool's own result."""
    note = f"This call was not sent again. It had already succeeded as effect {result.intent_id}."
    return note if tool is None or tool.key else f"{note} Call again only if you want it done a second time."


def error_note(result: Result) -> str:
    """Returns what goes with a tool's own error answer, which leaves its effect unknown."""
    return (
        "This error doesn't show that nothing was applied, so exactly this call is now held. A corrected call will be "
        f"sent. To make this one again, ask the user to run `backstay resolve {result.intent_id} --as FAILED "
        "--reason TEXT`."
    )


def tool_changed(name: str, release: str, tool: Tool | None) -> str:
    """Returns the reason for a stale call, for a model that still has the tool's old definition."""
    if tool is None:
        return f"release {release} is now in service, and it has no tool {name}"
    return (
        f"release {release} is now in service, and it changes {name}. Make the call again to fit its description "
        f"({tool.description or 'none'}) and its input schema: {to_text(tool.schema)}"
    )


def _brief(value: object) -> str:
    text = to_text(value)
    return text if len(text) <= _VALUE_LENGTH else f"{text[:_VALUE_LENGTH]}..."
