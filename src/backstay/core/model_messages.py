"""What a model is told of a call that gave it no result."""

from backstay.core.calls import Effect, Outcome, Result
from backstay.core.values import to_text

_EFFECTS_SHOWN = 20
_VALUE_LENGTH = 1000
_ADVICE = {
    Outcome.FAILED: "The call failed: {reason}.",
    Outcome.NOT_SENT: "The call was not sent: {reason}. You may make it again.",
    Outcome.UNKNOWN: "Nobody knows whether this call took effect: {reason}. Don't report it as done or as failed, "
    "and don't try it another way. Repeating it with exactly the same arguments is safe, and checks on it.",
    Outcome.STALE: "The call was not sent, because your instructions or tools have changed since you planned it. "
    "Plan it again from those that you have now.",
    Outcome.BLOCKED: "The call was not sent: {reason}.",
    Outcome.AWAITING_APPROVAL: "The call is not sent yet, as {reason}. Once it is approved, the same call sends it.",
}


def unseen_successes(result: Result) -> list[Effect]:
    """The successes that held a call back, and that the model is now shown."""
    if result.outcome != Outcome.BLOCKED:
        return []
    return [effect for effect in result.held_by if effect.outcome == Outcome.SUCCEEDED][:_EFFECTS_SHOWN]


def tell(result: Result) -> str:
    reason, shown = (result.reason or "").rstrip("."), unseen_successes(result)
    if len(shown) == len(result.held_by[:_EFFECTS_SHOWN]) > 0 and "succeeded unseen" in reason:
        reason = "earlier calls succeeded, and you have not seen their results. If you still need it, make it again"
    lines = [f"{result.outcome}. {_ADVICE[result.outcome].format(reason=reason)}"]
    lines += [f"Already done: {effect.tool}({_brief(effect.args)}) gave {_brief(effect.receipt)}" for effect in shown]
    return "\n".join(lines)


def _brief(value: object) -> str:
    text = to_text(value)
    return text if len(text) <= _VALUE_LENGTH else f"{text[:_VALUE_LENGTH]}..."


def is_refusal(output: object) -> bool:
    """Whether `tell` wrote this."""
    return isinstance(output, str) and output.startswith(tuple(f"{outcome}. " for outcome in _ADVICE))
