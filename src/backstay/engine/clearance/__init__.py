"""Clearing a call: the fence's verdict, put on disk before anything is sent."""

from msgspec.structs import replace

from backstay.core.calls import Call, Cleared, Outcome, Result
from backstay.core.fence import NO_HISTORY, Admit, History, Repeat, decide, recheck
from backstay.core.snapshot import Snapshot
from backstay.core.values import to_text
from backstay.engine.clearance.recording import FenceAnswer, admitted, authority, columns_of, new_intent
from backstay.engine.clearance.spellings import other_identities
from backstay.engine.clearance.under_lock import clear_under_lock, run_of
from backstay.engine.effects import effect_of, find_intent, result_of
from backstay.engine.io import Io
from backstay.engine.operations import Context, Role, hot_operation, operation
from backstay.store import events, intents, runs
from backstay.store.cas_statements import (
    ADMIT,
    ADMIT_AND_SPEND,
    ADMIT_IF_NEW,
    ADMIT_UNLESS_HELD,
    CHECK_ADMIT_AND_SPEND,
    CLEAR_PLAN,
    CLEAR_PLAN_AND_SPEND,
)

NOT_NEW = Result(Outcome.BLOCKED, None, reason="an equal call may have left something open")
"""For a call that is `only_if_new`. Nothing is recorded."""


@hot_operation
async def clear(context: Context, io: Io, call: Call) -> FenceAnswer:
    """Decide whether a call may be sent, and record it."""
    snapshot = context.catalog.cached
    # A swap can't weigh the call against earlier effects.
    if snapshot and not (call.unconfirmed_effects or call.asked or other_identities(context.catalog, call)):
        by_swap = _clear_plan_by_swap if call.intent else _admit_by_swap
        if clearance := await by_swap(context, io, snapshot, call):
            return clearance
    return await io.blocking(_clear_with_history, context, call)


async def _admit_by_swap(context: Context, io: Io, snapshot: Snapshot, call: Call) -> FenceAnswer | None:
    verdict = decide(snapshot, call, NO_HISTORY)
    if not isinstance(verdict, Admit) or verdict.outcome == Outcome.AWAITING_APPROVAL:
        return None
    params = new_intent(context, snapshot, call, verdict)
    statement = ADMIT_IF_NEW if call.only_if_new else ADMIT
    if call.as_given and call.only_if_new:
        return None
    if call.as_given:
        statement, params["other_hold"] = ADMIT_UNLESS_HELD, call.as_given.fingerprint
    if verdict.rules.meters:
        if not (bill := verdict.rules.bill(call)).is_complete:
            return None
        statement = ADMIT_AND_SPEND if statement is ADMIT else CHECK_ADMIT_AND_SPEND
        params |= bill.columns() | {"other_hold": params.get("other_hold"), "only_if_new": int(call.only_if_new)}
    if not await io.commit(context.store, (statement, params)):
        return None
    return admitted(snapshot, call, verdict, params["hash"], call.token)


async def _clear_plan_by_swap(context: Context, io: Io, snapshot: Snapshot, call: Call) -> Cleared | None:
    """A plan of a write that nothing has happened to is cleared if the same call, made anew, would be."""
    if not (call.intent and call.head and call.slot) or call.as_given:
        return None
    verdict = decide(snapshot, replace(call, intent=None), NO_HISTORY)
    if not isinstance(verdict, Admit) or verdict.outcome != Outcome.SENDING or verdict.observed:
        return None
    facts = to_text(authority(snapshot, call, verdict))
    params = events.new_event(context.agent, context.actor, call.intent, call.head, "cleared", facts, None)
    params |= columns_of(snapshot, call) | {"previous": call.head, "token": call.token}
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


def _clear_with_history(context: Context, call: Call) -> FenceAnswer:
    if call.only_if_new:
        with context.read() as tx:
            # A request that was repeated on its way must get the clearance that it got before.
            if intents.get(tx, call.token) is None:
                return NOT_NEW
    return _replay(context, call) or clear_under_lock(context, call)


def _replay(context: Context, call: Call) -> Result | None:
    """The success that the call repeats. Finding it writes nothing, so a long run's retry keeps nobody waiting."""
    snapshot = context.catalog.cached
    if snapshot is None or call.slot is None or call.intent:
        return None
    with context.read() as tx:
        same = intents.by_request(tx, call.run, call.turn, call.slot)
        holder = intents.by_hold(tx, call.fingerprint) if call.key is not None and same is None else None
        earlier = same or holder
        if earlier is None or (earlier.outcome, earlier.tool) != (Outcome.SUCCEEDED, call.tool):
            return None
        verdict = decide(snapshot, call, History(run_of(tx, call), same, holder))
        return result_of(effect_of(tx, context.catalog, earlier)) if isinstance(verdict, Repeat) else None
