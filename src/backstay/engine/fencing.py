"""Decides whether a call may be sent, and records that before anything is sent.

`clear` first assumes that the call is new, and records it in one statement. If that fails, `clear_in` decides it again
under the agent's lock, with what the store really holds. Both ask `core/fence.py` for the verdict.
"""

import time
from typing import Any

from msgspec.structs import replace

from backstay.core.calls import (
    PENDING,
    UNSETTLED,
    Call,
    Cleared,
    IntentRow,
    Outcome,
    Planned,
    PlannedAt,
    RefusalCode,
    Result,
    Unsettled,
)
from backstay.core.errors import InvalidInput
from backstay.core.fence import NO_HISTORY, Admit, Await, History, Refuse, Repeat, decide, recheck
from backstay.core.runs import RunStatus
from backstay.core.schemas import digest_of, is_digest_of
from backstay.core.snapshot import Snapshot
from backstay.core.values import to_text
from backstay.engine.call_history import history_of, note_overruns, other_identities, overruns, run_of
from backstay.engine.effects import approval_reason, effect_of, effects_of, find_intent, result_of
from backstay.engine.operations import Context, Io, Role, hot_operation, operation
from backstay.engine.settlement import withdraw
from backstay.store import budgets, events, intents, runs
from backstay.store.cas_statements import (
    ADMIT,
    ADMIT_AND_SPEND,
    ADMIT_IF_NEW,
    ADMIT_UNLESS_HELD,
    CHECK_ADMIT_AND_SPEND,
    CLEAR_PLAN,
    CLEAR_PLAN_AND_SPEND,
)
from backstay.store.transaction import Transaction

FenceAnswer = Cleared | Planned | Unsettled | Result

_EVENT_KINDS = {
    Outcome.SENDING: "cleared",
    Outcome.AUTHORIZED: "planned",
    Outcome.AWAITING_APPROVAL: "approval_wanted",
    Outcome.BLOCKED: "refused",
    Outcome.STALE: "refused",
}
_OVERTAKEN = Result(
    Outcome.BLOCKED,
    None,
    reason="the store's answer to this call was lost, and a later attempt has overtaken it; make the call again",
    code=RefusalCode.STORE_UNAVAILABLE,
)
NOT_NEW = Result(Outcome.BLOCKED, None, reason="an equal call may have left something open")
"""The answer to a call that is `only_if_new`, and may not be new. Nothing is recorded."""


@hot_operation
async def clear(context: Context, io: Io, call: Call) -> FenceAnswer:
    """Decide whether a call may be sent, and record it."""
    snapshot = context.catalog.cached
    # The statement can't weigh the call against earlier effects.
    if snapshot and not (call.unconfirmed_effects or call.asked or other_identities(context.catalog, call)):
        without_lock = _clear_plan_without_lock if call.intent else _admit_without_lock
        if answer := await without_lock(context, io, snapshot, call):
            return answer
    return await io.blocking(_clear_with_history, context, call)


async def _admit_without_lock(context: Context, io: Io, snapshot: Snapshot, call: Call) -> FenceAnswer | None:
    """Records a call that the cached rules admit, if it is new. Returns None if it needs a closer look."""
    verdict = decide(snapshot, call, NO_HISTORY)
    if not isinstance(verdict, Admit) or verdict.outcome == Outcome.AWAITING_APPROVAL:
        return None
    params = _new_intent(context, snapshot, call, verdict)
    statement = ADMIT_IF_NEW if call.only_if_new else ADMIT
    if call.as_given and call.only_if_new:
        return None
    if call.as_given:
        statement, params["other_hold"] = ADMIT_UNLESS_HELD, call.as_given.fingerprint
    if verdict.rules.meters:
        if not (bill := verdict.rules.bill(call)).is_complete:
            return None
        params |= bill.columns()
        if statement is ADMIT:
            statement = ADMIT_AND_SPEND
        else:
            statement = CHECK_ADMIT_AND_SPEND
            params |= {"other_hold": params.get("other_hold"), "only_if_new": int(call.only_if_new)}
    if not await io.commit(context.store, (statement, params)):
        return None
    return _answer_to(snapshot, call, verdict, params["hash"], call.token)


async def _clear_plan_without_lock(context: Context, io: Io, snapshot: Snapshot, call: Call) -> Cleared | None:
    """Clears the untouched plan of a write, if the same call made anew would be cleared."""
    if not (call.intent and call.head and call.slot) or call.as_given:
        return None
    verdict = decide(snapshot, replace(call, intent=None), NO_HISTORY)
    if not isinstance(verdict, Admit) or verdict.outcome != Outcome.SENDING or verdict.observed:
        return None
    facts = to_text(_facts_of(snapshot, call, verdict))
    params = events.new_event(context.agent, context.actor, call.intent, call.head, "cleared", facts, None)
    params |= _columns_of(snapshot, call) | {"previous": call.head, "token": call.token}
    statement = CLEAR_PLAN
    if verdict.rules.meters:
        if not (bill := verdict.rules.bill(call)).is_complete:
            return None
        statement = CLEAR_PLAN_AND_SPEND
        params |= bill.columns()
    match await io.commit(context.store, (statement, params)):
        case [created_at]:
            return Cleared(
                call.intent, params["hash"], snapshot.policy_id, call.intent, created_at, verdict.rules.retries
            )
    return None


def _clear_with_history(context: Context, call: Call) -> FenceAnswer:
    """Decides a call that was not cleared without the lock."""
    if call.only_if_new:
        with context.read() as tx:
            # A request that was repeated on its way must get the answer that it got before.
            if intents.get(tx, call.token) is None:
                return NOT_NEW
    return _replay(context, call) or _clear_under_lock(context, call)


def _replay(context: Context, call: Call) -> Result | None:
    """Returns the success that the call repeats. It only reads, so a long run's retry keeps nobody waiting."""
    snapshot = context.catalog.cached
    if snapshot is None or call.slot is None or call.intent:
        return None
    with context.read() as tx:
        same = intents.by_request(tx, call.run, call.turn, call.slot)
        owner = intents.by_hold(tx, call.fingerprint) if call.key is not None and same is None else None
        earlier = same or owner
        if earlier is None or (earlier.outcome, earlier.tool) != (Outcome.SUCCEEDED, call.tool):
            return None
        verdict = decide(snapshot, call, History(run_of(tx, call), same, owner))
        return result_of(effect_of(tx, context.catalog, earlier)) if isinstance(verdict, Repeat) else None


def _clear_under_lock(context: Context, call: Call) -> FenceAnswer:
    """Decides a call in a transaction of its own."""
    is_unconverted = call.problem or call.digest == digest_of(call.args)
    with context.write() as tx:
        # An approval binds the digest, so it must be that of the arguments which the approver is shown.
        if not is_unconverted:
            tool = context.catalog.release(tx, call.release).spec.tools.get(call.tool)
            if not (tool and is_digest_of(call.digest, call.args, tool.schema)):
                raise InvalidInput("the call's digest is not that of its arguments")
        return clear_in(context, tx, call)


def clear_in(context: Context, tx: Transaction, call: Call) -> FenceAnswer:
    """Decides a call, and records the verdict."""
    snapshot = context.catalog.snapshot(tx)
    history = history_of(tx, context.catalog, call)
    if answer := _already_answered(context, tx, snapshot, call, history):
        return answer
    verdict = decide(snapshot, call, replace(history, overruns=list(overruns(tx, snapshot, call))))
    if isinstance(verdict, Admit | Refuse):
        note_overruns(tx, snapshot, call, verdict.overruns)
    match verdict:
        case Await(intent):
            return Unsettled(effect_of(tx, context.catalog, intent), intent.token, tx.now)
        case Repeat(intent):
            return _repeat(context, tx, history, intent)
        case Refuse() as refusal:
            return _refuse(context, tx, snapshot, call, history, refusal)
        case Admit(outcome=Outcome.AWAITING_APPROVAL, resumes=IntentRow() as plan) as admission:
            return _put_to_approval(tx, snapshot, call, admission, plan)
        case Admit(resumes=IntentRow() as intent) as admission:
            return _resume(tx, snapshot, call, history, admission, intent)
        case admission:
            return _admit(context, tx, snapshot, call, history, admission)


def _already_answered(
    context: Context, tx: Transaction, snapshot: Snapshot, call: Call, history: History
) -> FenceAnswer | None:
    """Returns the answer to a request that was carried out before, whose answer was lost or whose copy came late.

    Nobody waits for the answer to a late copy, so it must not clear anything.
    """
    same = history.same_request
    row = same if same and call.token in (same.token, *same.under_way) else intents.get(tx, call.token)
    if row is None:
        return _OVERTAKEN if runs.was_entry_repeated(tx, call.token) else None
    if (row.run, row.tool, row.digest) != (call.run, call.tool, call.digest):
        raise InvalidInput("the call's token belongs to another call")
    if row.outcome == Outcome.SENDING and row.token == call.token:
        retries = snapshot.policy.limit(context.catalog.release(tx, row.release).spec, "retries")
        return _cleared(row, row.policy, retries)
    if row.outcome == Outcome.AUTHORIZED:
        # Unless it made a plan, this request asked for the approval that has since been given.
        return row.as_planned() if call.plan_only else _awaiting_approval(row.id)
    if row.outcome in UNSETTLED and call.token in row.under_way:
        return Unsettled(effect_of(tx, context.catalog, row), call.token, tx.now)
    if row.outcome == Outcome.SENDING:
        return None
    result = result_of(effect_of(tx, context.catalog, row))
    if held_by := events.of_subjects(tx, [row.id])[row.id][0].facts.get("held_by"):
        return replace(result, held_by=effects_of(tx, context.catalog, intents.among(tx, held_by)))
    return result


def _repeat(context: Context, tx: Transaction, history: History, intent: IntentRow) -> FenceAnswer:
    """Answers a call that is an earlier intent."""
    if intent.outcome == Outcome.AUTHORIZED:
        return intent.as_planned()
    plan = history.same_request
    if plan and plan.id != intent.id and plan.outcome in PENDING and intent.outcome == Outcome.SUCCEEDED:
        withdraw(tx, plan, Outcome.NOT_SENT, f"effect {intent.id} has its business key, and was replayed instead")
    return result_of(effect_of(tx, context.catalog, intent))


def _refuse(
    context: Context, tx: Transaction, snapshot: Snapshot, call: Call, history: History, refusal: Refuse
) -> Result:
    """Records a refusal, on the call's plan if it has one."""
    stale = refusal.outcome == Outcome.STALE
    if stale and history.run and history.run.status == RunStatus.RUNNING:
        runs.update(tx, call.run, status=RunStatus.REPLAN_REQUIRED)
    plan = history.same_request
    if plan and (plan.outcome in PENDING or (plan.id == call.intent and plan.outcome == refusal.outcome)):
        # A plan that is only held up stays pending, so that a halt doesn't cost it its approval.
        intent_id, payload = plan.id, to_text({"reason": refusal.reason})
        is_final = stale or (refusal.code == RefusalCode.BUDGET and plan.approval is None)
        outcome = refusal.outcome if is_final else None
        intents.advance(tx, plan, "refused", outcome, facts=_facts_of_refusal(refusal), payload=payload)
    else:
        intent_id = call.token
        tool = context.catalog.release(tx, call.release).spec.tools.get(call.tool)
        params = _new_intent(context, snapshot, call, refusal)
        intents.insert(tx, params | {"is_write": tool is None or tool.effect == "write"})
    held_by = effects_of(tx, context.catalog, refusal.held_by)
    return Result(refusal.outcome, intent_id, reason=refusal.reason, held_by=held_by, code=refusal.code)


def _admit(
    context: Context, tx: Transaction, snapshot: Snapshot, call: Call, history: History, admission: Admit
) -> FenceAnswer:
    """Records a new intent, which takes the request key from any earlier attempt that came to nothing."""
    if history.same_request:
        intents.update(tx, history.same_request.id, slot=None)
        _remember_token(tx, history.same_request)
    if admission.outcome == Outcome.SENDING:
        _take_over_key(tx, history)
    extra: dict[str, Any] = {}
    if history.same_request and history.same_request.carried_to:
        extra["carried_to"] = history.same_request.carried_to
    if admission.follows:
        extra["idempotency_key"] = admission.follows.idempotency_key
    if admission.approver:
        extra |= {"approval": "approved", "approver": admission.approver}
    elif admission.outcome == Outcome.AWAITING_APPROVAL:
        extra["approval"] = "wanted"
    if admission.outcome == Outcome.SENDING and admission.rules.meters:
        bill = admission.rules.bill(call)
        budgets.spend(tx, ((charge, tx.now) for charge in bill.charges))
        extra |= bill.columns() | {"first_sent_at": tx.now}
    params = _new_intent(context, snapshot, call, admission)
    intents.insert(tx, params, **extra)
    return _answer_to(snapshot, call, admission, params["hash"], extra.get("idempotency_key", call.token))


def _put_to_approval(tx: Transaction, snapshot: Snapshot, call: Call, admission: Admit, plan: IntentRow) -> Result:
    """Asks for approval of a plan whose budget has filled up since it was made."""
    facts, payload = _facts_of(snapshot, call, admission), to_text({"reason": _why_approval(admission)})
    intents.advance(tx, plan, "approval_wanted", admission.outcome, facts=facts, payload=payload, approval="wanted")
    return _awaiting_approval(plan.id, _why_approval(admission))


def _resume(
    tx: Transaction, snapshot: Snapshot, call: Call, history: History, admission: Admit, intent: IntentRow
) -> Cleared:
    """Clears a plan, or the next attempt at an idempotent effect."""
    if history.fingerprint_owner and history.fingerprint_owner.id != intent.id:
        _take_over_key(tx, history)
    _remember_token(tx, intent)
    idempotency_key = intent.idempotency_key
    if intent.keyed and not intent.attempts:
        # Since it was planned, another run may have spent the key that it was to inherit.
        idempotency_key = admission.follows.idempotency_key if admission.follows else intent.id
    # A resend is the same effect, which has been charged already.
    is_charged = admission.rules.meters and not intent.attempts
    row = intents.advance(
        tx,
        intent,
        "cleared",
        Outcome.SENDING,
        facts=_facts_of(snapshot, call, admission),
        payload=to_text({"observed": admission.observed}) if admission.observed else None,
        hold=call.fingerprint if call.slot else None,
        idempotency_key=idempotency_key,
        token=call.token,
        worker=call.worker,
        checkpoint=call.checkpoint,
        attempts=intent.attempts + 1,
        first_sent_at=intent.first_sent_at if intent.attempts else tx.now,
        deadline=tx.now + intent.timeout,
        returned_at=None,
        overtaken=to_text(intent.under_way) if intent.under_way else None,
        **admission.rules.bill(call).columns() if is_charged else {},
    )
    return _cleared(row, snapshot.policy_id, admission.rules.retries)


def _remember_token(tx: Transaction, intent: IntentRow) -> None:
    """Keeps the token of an attempt that is being replaced, unless the intent's id is that token."""
    if intent.token != intent.id:
        runs.note_repeated_entry(tx, intent.token)


def _take_over_key(tx: Transaction, history: History) -> None:
    # A business key stays with its last effect even if that failed, so that the next can learn from it.
    if history.fingerprint_owner:
        intents.update(tx, history.fingerprint_owner.id, hold=None)


def _cleared(row: IntentRow, policy: str, retries: int) -> Cleared:
    return Cleared(row.id, row.head, policy, row.idempotency_key, row.created_at, retries, row.attempts > 1)


def _answer_to(snapshot: Snapshot, call: Call, admission: Admit, head: str, idempotency_key: str) -> FenceAnswer:
    """Returns what the caller of a newly admitted call is told."""
    if admission.outcome == Outcome.SENDING:
        return Cleared(call.token, head, snapshot.policy_id, idempotency_key, time.time(), admission.rules.retries)
    if admission.outcome == Outcome.AUTHORIZED:
        return Planned(call.token, PlannedAt(call.release, snapshot.epoch), head)
    return _awaiting_approval(call.token, _why_approval(admission))


def _awaiting_approval(intent_id: str, why: str | None = None) -> Result:
    """Returns the answer to a call that was put to an approver."""
    reason = approval_reason(intent_id, why)
    return Result(Outcome.AWAITING_APPROVAL, intent_id, reason=reason, code=RefusalCode.NEEDS_APPROVAL)


def _why_approval(admission: Admit) -> str | None:
    """Returns the budget for which a call awaits approval, in words, if that is why it does."""
    return str(admission.overruns[0]) if admission.overruns and admission.outcome == Outcome.AWAITING_APPROVAL else None


def _new_intent(context: Context, snapshot: Snapshot, call: Call, verdict: Admit | Refuse) -> dict[str, Any]:
    """Returns the parameters of `ADMIT`. A refusal is recorded too, but takes no request key."""
    payload, columns = payload_of(call, verdict), _columns_of(snapshot, call)
    if isinstance(verdict, Admit):
        columns["timeout"] = verdict.rules.timeout
    else:
        columns |= {"slot": None, "is_write": 0, "timeout": 0.0}
    if verdict.outcome != Outcome.SENDING:
        columns |= {"outcome": verdict.outcome.value, "hold": None, "attempts": 0}
    kind, facts = _EVENT_KINDS[verdict.outcome], to_text(_facts_of(snapshot, call, verdict))
    columns |= events.new_event(context.agent, context.actor, call.token, "", kind, facts, to_text(payload))
    return columns


def _columns_of(snapshot: Snapshot, call: Call) -> dict[str, Any]:
    """Returns the columns of the call's intent once it is cleared."""
    return {
        "run": call.run,
        "holder": call.holder,
        "worker": call.worker,
        "tenant": call.tenant,
        "turn": call.turn,
        "slot": call.slot,
        "hold": call.fingerprint if call.slot else None,
        "digest": call.digest,
        "keyed": int(call.key is not None),
        "is_write": int(call.slot is not None),
        "tool": call.tool,
        "release": call.release,
        "policy": snapshot.policy_id,
        "epoch": snapshot.epoch,
        "outcome": "SENDING",
        "checkpoint": call.checkpoint,
        "attempts": 1,
    }


def _facts_of(snapshot: Snapshot, call: Call, verdict: Admit | Refuse) -> dict[str, Any]:
    """Returns the facts of a call's event: who made the call, and under which release and policy."""
    facts = {
        "outcome": verdict.outcome,
        "run": call.run,
        "tool": call.tool,
        "release": call.release,
        "policy": snapshot.policy_id,
        "epoch": snapshot.epoch,
        "worker": call.worker,
    }
    if isinstance(verdict, Admit):
        if verdict.approver:
            facts["approver"] = verdict.approver
        if verdict.follows:
            facts["follows"] = verdict.follows.id
        if verdict.observed:
            facts["observed"] = True
    else:
        facts |= _facts_of_refusal(verdict)
    return facts


def _facts_of_refusal(refusal: Refuse) -> dict[str, Any]:
    """Returns the facts that say why a call was refused."""
    return {"code": refusal.code} | ({"held_by": [effect.id for effect in refusal.held_by]} if refusal.held_by else {})


def payload_of(call: Call, verdict: Admit | Refuse) -> dict[str, Any]:
    """Returns the payload of a call's first event."""
    payload: dict[str, Any] = {"args": call.args if call.redacted is None else call.redacted}
    if call.key is not None:
        payload["key"] = call.key
    if call.context is not None:
        payload["context"] = call.context
    if call.redacted is not None:
        payload["redacted"] = True
    if isinstance(verdict, Refuse):
        return payload | {"reason": verdict.reason}
    if verdict.rules.defaults:
        payload["defaults"] = verdict.rules.defaults
    if verdict.observed:
        payload["observed"] = verdict.observed
    if verdict.overruns and (reason := _why_approval(verdict)):
        payload["reason"] = reason
    return payload


@operation(Role.VIEWER)
def is_on_the_wire(context: Context, intent_id: str) -> bool:
    """Whether an equal call still has to wait for this one."""
    with context.read() as tx:
        row = intents.get(tx, intent_id)
        return bool(row and row.outcome == Outcome.SENDING and not intents.is_overdue(tx, intent_id))


@operation(Role.AGENT)
def recheck_call(context: Context, intent_id: str) -> Result | None:
    """Why a write that was cleared may not send a further request, or None if it may."""
    with context.read() as tx:
        intent = find_intent(tx, intent_id)
        refusal = recheck(context.catalog.snapshot(tx), intent, runs.get(tx, intent.run or ""))
    return Result(refusal.outcome, intent_id, reason=refusal.reason, code=refusal.code) if refusal else None


@operation(Role.AGENT)
def renew_clearance(context: Context, intent_id: str, token: str) -> str | None:
    """Give an attempt one more timeout, or say why it may change nothing more."""
    with context.write() as tx:
        intent, snapshot = intents.get(tx, intent_id), context.catalog.snapshot(tx)
        if intent is None or intent.compensates or intent.outcome not in UNSETTLED or intent.returned_at is not None:
            return "its effect has been settled meanwhile"
        if intent.token != token or intent.attempts > 1:
            return "its effect has been sent more than once, and the provider may have forgotten the key"
        if refusal := recheck(snapshot, intent, runs.get(tx, intent.run or "")):
            return refusal.reason
        # No reconciler's `Absent` is believed until a timeout after this.
        intents.update(tx, intent.id, deadline=tx.now + intent.timeout)
        return None
