"""Records how an attempt ended, whether its answer came on time, late or never."""

from typing import Any

from backstay.core.calls import UNSETTLED, AttemptReport, IntentRow, Outcome
from backstay.core.errors import InvalidInput
from backstay.core.values import to_text
from backstay.engine.operations import Context, Io, hot_operation
from backstay.store import events, intents
from backstay.store.cas_statements import SETTLE
from backstay.store.transaction import Transaction

SETTLED = (Outcome.SUCCEEDED, Outcome.FAILED, Outcome.NOT_SENT)
_FACTS = {outcome: to_text({"outcome": outcome}) for outcome in SETTLED}


@hot_operation
async def settle(context: Context, io: Io, report: AttemptReport) -> bool:
    """Record how an attempt ended. False if the ledger knows of no such attempt."""
    if report.outcome in _FACTS and report.head and report.returned:
        params = events.new_event(
            context.agent,
            context.actor,
            report.intent_id,
            report.head,
            "settled",
            _FACTS[report.outcome],
            report.payload,
        )
        params |= {"outcome": str(report.outcome), "previous": report.head, "token": report.token}
        if await io.commit(context.store, (SETTLE, params)):
            return True
    return await io.blocking(_settle_under_lock, context, report)


def _settle_under_lock(context: Context, report: AttemptReport) -> bool:
    if report.outcome not in (*SETTLED, Outcome.UNKNOWN):
        raise InvalidInput(f"an attempt can't end as {report.outcome}")
    with context.write() as tx:
        # A caller that never heard whether it was cleared knows only its token.
        intent = intents.get(tx, report.intent_id) or intents.unsettled_by_token(tx, report.token)
        # A compensation is the operator's to answer for.
        return intent is not None and not intent.compensates and record_report(tx, intent, report)


def record_report(tx: Transaction, intent: IntentRow, report: AttemptReport) -> bool:
    """Applies a report to its intent, whatever has happened since. Returns False if it is of no such attempt."""
    current = intent.token == report.token
    if not intent.attempts or not (current or intent.attempts > 1):
        return False
    if current and intent.returned_at is not None:
        return True
    if not current and report.returned and report.token in intent.under_way:
        _note_overtaken_return(tx, intent, report.token)
    succeeded = report.outcome == Outcome.SUCCEEDED
    if not current and not succeeded:
        return True
    changes: dict[str, Any] = {"returned_at": tx.now} if current and report.returned else {}
    facts = {} if intent.outcome == Outcome.SENDING else {"late": True}

    if intent.outcome in UNSETTLED or not intent.is_write:
        # A resend that is refused, or never leaves, says nothing about the attempts before it.
        outcome = report.outcome if succeeded or intent.attempts == 1 else Outcome.UNKNOWN
        changes["holds_only_equal"] = report.holds_only_equal
        changes["resend_refused"] = (report.outcome, outcome) == (Outcome.FAILED, Outcome.UNKNOWN)
        record_outcome(tx, intent, "settled", outcome, facts=facts, payload=report.payload, **changes)
    elif report.outcome == Outcome.UNKNOWN:
        if changes:
            intents.update(tx, intent.id, **changes)
    else:
        if succeeded != (intent.outcome == Outcome.SUCCEEDED) and (succeeded or intent.attempts == 1):
            facts["contradicts"] = changes["conflict"] = True
        # A success always stands: calling it anything else could get the effect sent again.
        outcome = Outcome.SUCCEEDED if succeeded else intent.outcome
        answer = facts | {"answer": report.outcome}
        record_outcome(tx, intent, "late_answer", outcome, facts=answer, payload=report.payload, **changes)
    return True


def _note_overtaken_return(tx: Transaction, intent: IntentRow, token: str) -> None:
    """Notes that an attempt has returned which a resend had overtaken."""
    others = {other: worker for other, worker in intent.under_way.items() if other not in (token, intent.token)}
    changes: dict[str, Any] = {"overtaken": to_text(others) if others else None}
    if intent.outcome in UNSETTLED:
        # Its request may land for one more timeout, so the wait before `Absent` starts again.
        changes |= {"returned_at": tx.now} if intent.returned_at else {"deadline": max(intent.deadline, tx.now)}
    intents.update(tx, intent.id, **changes)


def record_outcome(tx: Transaction, intent: IntentRow, kind: str, outcome: Outcome, **details: Any) -> IntentRow:
    """Gives an intent its outcome. A compensation that succeeds also marks the effect that it undid."""
    row = intents.advance(tx, intent, kind, outcome, **details)
    if outcome == Outcome.SUCCEEDED and row.compensates:
        undone = intents.get(tx, row.compensates)
        if undone and not undone.compensated_by:
            intents.advance(tx, undone, "compensated", facts={"by": row.id}, compensated_by=row.id)
    return row


def withdraw(tx: Transaction, plan: IntentRow, outcome: Outcome, reason: str) -> None:
    """Ends an intent that was never cleared."""
    intents.advance(tx, plan, "withdrawn", outcome, payload=to_text({"reason": reason}))


def expire(tx: Transaction, intent: IntentRow, cause: str) -> IntentRow:
    """Gives up waiting for an answer. Its attempt may still be running."""
    outcome = Outcome.UNKNOWN if intent.is_write else Outcome.FAILED
    return intents.advance(tx, intent, "expired", outcome, payload=to_text({"reason": cause}))


def expire_overdue(tx: Transaction, intent: IntentRow) -> IntentRow:
    """Gives up on an attempt that is overdue, and records why."""
    # A compensation's deadline is its sender's lease.
    passed = intent.deadline <= tx.now and not intent.compensates
    return expire(tx, intent, f"no answer within {intent.timeout:g} s" if passed else "its worker's lease ended")


def expire_if_overdue(tx: Transaction, intent: IntentRow | None) -> IntentRow | None:
    """Gives up on an attempt if it is overdue, and returns the intent as it then is."""
    if intent and intent.outcome == Outcome.SENDING and intents.is_overdue(tx, intent.id):
        return expire_overdue(tx, intent)
    return intent
