"""Approves and rejects calls, and withdraws approvals. A decision binds one intent's release, policy and arguments."""

from backstay.core.calls import PENDING, Effect, IntentRow, Outcome
from backstay.core.errors import Refused
from backstay.core.values import note, to_text
from backstay.engine.effects import effect_of, find_intent
from backstay.engine.operations import Context, Role, operation
from backstay.store import intents
from backstay.store.transaction import Transaction


@operation(Role.APPROVER)
def approve(context: Context, intent_id: str, reason: str = "") -> Effect:
    """Allow an intent to be sent, when its run next makes the call."""
    with context.write() as tx:
        intent = find_intent(tx, intent_id)
        if intent.outcome == Outcome.AWAITING_APPROVAL:
            intent = _decide(tx, intent, "approved", Outcome.AUTHORIZED, reason)
        elif intent.approval != "approved" or intent.outcome == Outcome.STALE:
            state = "rejected" if intent.approval == "rejected" else intent.outcome
            raise Refused(
                f"{intent.id} is {state}, and not awaiting approval",
                hint="`backstay effects --outcome AWAITING_APPROVAL` lists those that are.",
            )
        return effect_of(tx, context.catalog, intent)


@operation(Role.APPROVER)
def reject(context: Context, intent_id: str, reason: str = "") -> Effect:
    """Forbid an intent. The equal call stays forbidden in its run, whatever release comes next."""
    with context.write() as tx:
        intent = find_intent(tx, intent_id)
        if intent.approval != "rejected":
            intent = _reject(tx, intent, reason)
        return effect_of(tx, context.catalog, intent)


@operation(Role.APPROVER)
def withdraw_approval(context: Context, intent_id: str, reason: str = "") -> Effect:
    """Take back an approval, if its call has not been sent. The call then needs a new one."""
    with context.write() as tx:
        intent = find_intent(tx, intent_id)
        if intent.approval != "wanted":
            intent = _withdraw(tx, intent, reason)
        return effect_of(tx, context.catalog, intent)


def _withdraw(tx: Transaction, intent: IntentRow, reason: str) -> IntentRow:
    why = f"`backstay why {intent.id}` shows what became of it."
    if intent.approval != "approved":
        raise Refused(f"{intent.id} has no approval to withdraw", hint=why)
    # A call that got no connection keeps its approval for the retry.
    if intent.outcome not in (Outcome.AUTHORIZED, Outcome.NOT_SENT):
        raise Refused(f"it is too late: {intent.id} is {intent.outcome}", hint=why)
    if intent.slot is None and (successor := intents.successor_of(tx, intent)):
        # A retry has taken the approval over.
        return successor if successor.approval == "wanted" else _withdraw(tx, successor, reason)
    outcome = Outcome.AWAITING_APPROVAL if intent.outcome == Outcome.AUTHORIZED else intent.outcome
    payload = to_text({"note": note(reason) or None})
    return intents.advance(tx, intent, "approval_withdrawn", outcome, payload=payload, approval="wanted", approver=None)


def _reject(tx: Transaction, intent: IntentRow, reason: str) -> IntentRow:
    if intent.approval is None or intent.outcome not in (*PENDING, Outcome.STALE, Outcome.NOT_SENT):
        raise Refused(
            f"{intent.id} is {intent.outcome}, and not awaiting approval",
            hint=f"`backstay why {intent.id}` shows what became of it.",
        )
    if intent.slot is None and (successor := intents.successor_of(tx, intent)):
        # The call was planned again meanwhile. The approver's "no" is meant for that one too.
        if successor.outcome not in (*PENDING, Outcome.STALE, Outcome.NOT_SENT):
            raise Refused(
                f"it is too late: the call was made again as {successor.id}, which is {successor.outcome}",
                hint=f"`backstay why {successor.id}` shows what allowed it.",
            )
        _decide(tx, successor, "rejected", Outcome.BLOCKED, reason)
    return _decide(tx, intent, "rejected", Outcome.BLOCKED, reason)


def _decide(tx: Transaction, intent: IntentRow, decision: str, outcome: Outcome, reason: str) -> IntentRow:
    facts = {"release": intent.release, "policy": intent.policy, "arguments": intent.digest}
    field = "reason" if decision == "rejected" else "note"
    payload = to_text({field: note(reason) or None})
    return intents.advance(
        tx, intent, decision, outcome, facts=facts, payload=payload, approval=decision, approver=tx.actor
    )
