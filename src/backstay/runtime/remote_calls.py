"""The fence for callers in other languages: begin a call, make it, end it.

These callers keep nothing between calls. Each request builds a `CallTracker` from the ledger and is one transaction,
so any replica can answer it.
"""

import time
from collections.abc import Mapping
from typing import Any, Literal

from msgspec.structs import replace

from backstay.control.rollback.procedure import roll_back_for_budgets
from backstay.core import model_messages
from backstay.core.calls import AttemptReport, Call, Cleared, IntentRow, Outcome, RefusalCode, Result, Unsettled
from backstay.core.errors import Failed, InvalidInput, NotSent, Refused, Unclear
from backstay.core.receipts import shorten_read
from backstay.core.record import Record
from backstay.core.redaction import Redactor
from backstay.core.release import Tool
from backstay.core.runs import Entered, Place, RunEntry, RunExit, RunStatus, TurnFailure, Unchecked
from backstay.core.schemas import digest_of
from backstay.core.tracker import Caller, CallTracker
from backstay.core.values import checked_name, encode, note, to_text
from backstay.engine import routing
from backstay.engine.effects import effect_of, find_intent, result_of
from backstay.engine.fencing import clear_in, is_on_the_wire
from backstay.engine.operations import Context, Role, new_id, operation
from backstay.engine.outgoing.conclusion import outcome_of
from backstay.engine.routing import record_refused_turn, refused_by
from backstay.engine.runs import check_names, enter_in, leave_in
from backstay.engine.settlement import expire_if_overdue, record_report
from backstay.runtime.dispatch import identify_call
from backstay.store import intents, runs
from backstay.store.transaction import Transaction

ReportedOutcome = Literal["SUCCEEDED", "FAILED", "NOT_SENT", "UNKNOWN", "ERROR"]

# All such callers of a run hold it together, so that parallel calls don't displace each other.
_HOLDER = "caller"
_SHORTEST_CALL_ID = 16
_WAIT_SECONDS = 5.0
_POLL_SECONDS = 0.05


class Begun(Record, frozen=True):
    """The answer to `begin_call`."""

    send: bool
    """Make the call, once, only if this is true."""
    outcome: Outcome
    intent_id: str | None = None
    message: str | None = None
    """Why not, in words for the model."""
    receipt: Any = None
    """Of the earlier effect that this call repeats."""
    idempotency_key: str | None = None
    is_write: bool = True
    code: RefusalCode | None = None
    """Why it was refused, for a program."""
    args: dict[str, Any] | None = None
    """The arguments to send, if some were converted to the types of the tool's schema."""
    send_within: float = 0.0
    """Seconds, from when the caller asked. After that the call may be found absent, and must not be made."""


class _CallRequest(Record, frozen=True):
    call: str
    run: str
    tool: str
    args: Any
    tenant: str | None
    release: str | None
    worker: str
    place: Place
    variables: Mapping[str, str]
    context: dict[str, Any] | None
    stutter: bool = False


@operation(Role.AGENT)
def begin_call(
    access: Context,
    call: str,
    run: str,
    tool: str,
    args: Any,
    tenant: str | None = None,
    release: str | None = None,
    worker: str | None = None,
    place: Place | None = None,
    variables: dict[str, str] | None = None,
    context: dict[str, Any] | None = None,
) -> Begun:
    """Ask whether a tool call may be made. `call` is a new random id; asking again with it clears nothing twice."""
    if len(checked_name(call, "a call's id")) < _SHORTEST_CALL_ID:
        raise InvalidInput(f"a call's id has at least {_SHORTEST_CALL_ID} characters", hint="Use a random UUID.")
    check_names(run, tenant)
    checked_name(tool, "a tool's name")
    worker = checked_name(worker or _HOLDER, "a worker id")
    request = _CallRequest(call, run, tool, args, tenant, release, worker, place or Place(), variables or {}, context)
    began = time.monotonic()
    give_up_at = began + _WAIT_SECONDS
    while True:
        waited = time.monotonic() - began
        try:
            with access.write() as tx:
                answer = _begin(access, tx, request)
        except Refused as refusal:
            if found := refused_by(refusal):
                record_refused_turn.function(access, run, worker, *found)
            return _not_sent(Result(Outcome.BLOCKED, None, reason=refusal.message, code=RefusalCode.RUN_REFUSED))
        if isinstance(answer, Begun):
            if answer.code == RefusalCode.BUDGET:
                roll_back_for_budgets.function(access)
            return replace(answer, send_within=answer.send_within + waited) if answer.send else answer
        equal_call = answer.effect
        if equal_call.run == run:
            request = replace(request, stutter=True)
        while time.monotonic() < give_up_at and is_on_the_wire.function(access, equal_call.id):
            time.sleep(_POLL_SECONDS)
        if time.monotonic() >= give_up_at:
            reason = f"the equal call {equal_call.id} has not returned yet"
            return _not_sent(Result(Outcome.BLOCKED, None, reason=reason, code=RefusalCode.EQUAL_UNSETTLED))


@operation(Role.AGENT)
def end_call(
    context: Context,
    call: str,
    outcome: ReportedOutcome,
    intent_id: str | None = None,
    receipt: Any = None,
    reason: str | None = None,
    variables: dict[str, str] | None = None,
) -> bool:
    """Say how a call ended. `ERROR` is the tool's own error answer. False if no such call was cleared."""
    checked_name(call, "a call's id")
    with context.write() as tx:
        row = intents.get(tx, checked_name(intent_id, "an id")) if intent_id else intents.unsettled_by_token(tx, call)
        if row is None or row.run is None or row.token != call or row.id == call:
            intents.undo_delivery(tx, call)
            return False
        spec = context.catalog.release(tx, row.release).spec
        error = _error(outcome, reason or "no reason was given", spec.tools[row.tool])
        payload = Redactor(spec.credential_names(), variables or {}).payload(receipt, error)
        payload = payload if row.is_write else shorten_read(payload)
        report = AttemptReport(
            row.id, call, "", outcome_of(error, row.is_write), payload, True, isinstance(error, Unclear)
        )
        recorded = record_report(tx, row, report)
        if error is None and row.was_unknown:
            intents.set_delivered(tx, row.id, True)
        _leave_if_idle(tx, row.run)
        return recorded


def _begin(context: Context, tx: Transaction, request: _CallRequest) -> Begun | Unsettled:
    """Returns the answer, or the equal call to wait for."""
    intents.undo_delivery(tx, request.call)
    for intent in intents.open_ones(tx, request.run):
        row = expire_if_overdue(tx, intent) or intent
        if row.token == request.call:
            return _asked_again(context, tx, request, row)
    # Kept even with no budget per turn, since a new one has to count the calls of the turn under way.
    runs.note_pause(tx, request.run)
    entered = _enter(context, tx, request)
    if request.release not in (None, entered.release):
        snapshot = context.catalog.snapshot(tx)
        cause: TurnFailure = "turn" if request.release in snapshot.live else "code"
        runs.add_refused_turn(tx, entered.release, request.run, cause, None, snapshot.epoch)
        reason = f"this process runs {request.release}, and run {request.run} belongs to {entered.release}"
        return _not_sent(Result(Outcome.STALE, None, reason=reason, code=RefusalCode.WRONG_RELEASE))
    assert isinstance(entered, Entered)
    call = _build(context, tx, request, entered)
    call = replace(call, first_turn=runs.first_turn_since_pause(tx, request.run))
    answer = clear_in(context, tx, call)
    while isinstance(answer, Unsettled) and answer.effect.outcome == Outcome.UNKNOWN:
        # Only a worker can run a reconciler.
        call = replace(call, asked=(*call.asked, answer.effect.id))
        answer = clear_in(context, tx, call)
    if isinstance(answer, Cleared):
        intents.update(tx, answer.intent_id, token=request.call)
        return _to_send(tx, request, call.args, find_intent(tx, answer.intent_id))
    if isinstance(answer, Result):
        shown = [answer.intent_id] if answer.replayed else [each.id for each in model_messages.shown_successes(answer)]
        for effect in entered.earlier:
            if effect.id in shown and not effect.delivered:
                intents.deliver_to(tx, effect.id, request.call)
    _leave_if_idle(tx, request.run)
    if isinstance(answer, Unsettled):
        return answer
    assert isinstance(answer, Result)
    return _not_sent(answer, context.catalog.release(tx, entered.release).spec.tools.get(request.tool))


def _asked_again(context: Context, tx: Transaction, request: _CallRequest, row: IntentRow) -> Begun:
    """Answers a caller whose first request was cleared, and whose answer was lost."""
    spec = context.catalog.release(tx, row.release).spec
    secrets = Redactor(spec.credential_names(), {})
    form = identify_call(
        request.tool, spec.tools.get(request.tool), request.args, None, request.run, row.tenant, secrets
    )
    if row.tool != request.tool or row.digest not in (form.digest, digest_of(request.args)):
        raise InvalidInput("that id belongs to another call", hint="Give each call a new random id.")
    if row.outcome == Outcome.SENDING:
        return _to_send(tx, request, form.args, row)
    return _not_sent(result_of(effect_of(tx, context.catalog, row)))


def _to_send(tx: Transaction, request: _CallRequest, args: Any, row: IntentRow) -> Begun:
    converted = None if encode(args) == encode(request.args) else args
    begun = Begun(True, Outcome.SENDING, row.id, None, None, row.idempotency_key, row.is_write, args=converted)
    return replace(begun, send_within=row.deadline - tx.now)


def _enter(context: Context, tx: Transaction, request: _CallRequest) -> Entered | Unchecked:
    """Enters the run, unless these callers hold it already: entering would make their open calls unknown."""
    snapshot, run = context.catalog.snapshot(tx), runs.get(tx, request.run)
    if run and (run.holder, run.status) == (_HOLDER, RunStatus.RUNNING) and request.tenant in (None, run.tenant):
        earlier = intents.earlier(tx, run.id, run.turn)
        rekeyed = routing.rekeyed(tx, context.catalog, context.catalog.release(tx, run.release), earlier)
        entered = Entered(run.release, snapshot.epoch, run.tenant, run.turn, earlier=earlier, rekeyed=rekeyed)
        return replace(entered, put_to_approval=intents.put_to_approval(tx, run.id, run.turn))
    serves = (request.release,) if request.release else tuple(snapshot.live)
    entry = RunEntry(request.run, request.tenant, "continue", _HOLDER, request.worker, request.place, serves)
    others = tuple(release for release in snapshot.live if release not in serves)
    answer = enter_in(context, tx, replace(entry, cannot_serve=others))
    if isinstance(answer, Unchecked) and answer.release in serves:
        raise Refused(f"run {request.run} has saved state or a payload that only a Python worker can read")
    return answer


def _build(context: Context, tx: Transaction, request: _CallRequest, entered: Entered) -> Call:
    """Builds the call as a worker's session would, from the run's earlier effects in the ledger."""
    release = context.catalog.release(tx, entered.release)
    tool, secrets = release.spec.tools.get(request.tool), Redactor(release.spec.credential_names(), request.variables)
    run, earlier = request.run, entered.identities()
    form = identify_call(
        request.tool, tool, request.args, None, run, entered.tenant, secrets, None, request.context, earlier
    )
    tracker = CallTracker(Caller(request.run, _HOLDER, request.worker, release, entered.tenant), entered)
    tracker.confirm(effect.id for effect in entered.earlier if effect.delivered)
    call = tracker.build(new_id(), request.tool, form, tx.now, stutter=request.stutter)
    if call.slot is None or call.key is not None:
        return call
    return replace(call, equal_before=intents.equal_since_pause(tx, run, call.tool, call.digest))


def _leave_if_idle(tx: Transaction, run: str) -> None:
    """Leaves the run if no call is being sent. With nothing left open it finishes, and its next call begins a turn."""
    if not any(intent.outcome == Outcome.SENDING for intent in intents.open_ones(tx, run)):
        row = runs.get(tx, run)
        earlier = intents.earlier(tx, run, row.turn) if row else []
        owes_answer = any(effect.outcome == Outcome.SUCCEEDED and not effect.delivered for effect in earlier)
        leave_in(tx, RunExit(run, _HOLDER, raised=owes_answer, failed=False))


def _error(outcome: ReportedOutcome, reason: str, tool: Tool) -> Exception | None:
    if outcome == "ERROR":
        return Failed(reason) if tool.error_is_failure else Unclear(reason)
    kind = {"FAILED": Failed, "NOT_SENT": NotSent, "UNKNOWN": Exception}.get(outcome)
    return kind(reason) if kind else None


def _not_sent(result: Result, tool: Tool | None = None) -> Begun:
    if result.outcome == Outcome.SUCCEEDED:
        message = f"SUCCEEDED. {model_messages.replay_note(result, tool)} Its result: {to_text(result.receipt)}"
    else:
        message = model_messages.tell(result)
    return Begun(False, result.outcome, result.intent_id, note(message), result.receipt, code=result.code)
