"""The fence for callers in other languages: begin a call, make it, end it.

They keep nothing between calls. What a holder would remember is read from the ledger, and each request is one
transaction around the very operations that a worker uses, so any replica can answer it.
"""

import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

from msgspec.structs import asdict, replace

from backstay.core.calls import Outcome, Result
from backstay.core.errors import Failed, InvalidInput, NotSent, Refused, Unclear
from backstay.core.intents import Call, Cleared, IntentRow, Report, Unsettled
from backstay.core.record import Record
from backstay.core.redaction import Redactor
from backstay.core.runs import Entry, Exit, Place, RunRow, RunStatus, Unchecked
from backstay.core.tracker import CallTracker
from backstay.core.values import checked_name, note, to_text
from backstay.engine import runs as entering
from backstay.engine.clearance import clear, is_on_the_wire
from backstay.engine.effects import effect_of, result_of
from backstay.engine.endings import outcome_of
from backstay.engine.ids import new_id
from backstay.engine.io import BlockingIo, run_blocking
from backstay.engine.operations import Context, Role, operation
from backstay.engine.settlement import expire_if_overdue, settle
from backstay.runtime.forming import form_call
from backstay.store import intents, runs
from backstay.store.swaps import LEAVE_RUN
from backstay.store.transaction import Transaction

Ending = Literal["SUCCEEDED", "FAILED", "NOT_SENT", "UNKNOWN", "ERROR"]

# All such callers of a run hold it together, so that parallel calls don't displace each other.
_HOLDER = "caller"
# An intent's checkpoint says whether the caller has seen it succeed, as a save would.
_SEEN, _UNSEEN = 0, 1
_SHORTEST_CALL_ID = 16
_WAIT_SECONDS = 5.0
_POLL_SECONDS = 0.05


class Begun(Record, frozen=True):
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


class _Request(Record, frozen=True):
    call: str
    run: str
    tool: str
    args: Any
    tenant: str | None
    release: str | None
    worker: str
    place: Place
    variables: Mapping[str, str]


@operation(Role.AGENT)
def begin_call(
    context: Context,
    call: str,
    run: str,
    tool: str,
    args: Any,
    tenant: str | None = None,
    release: str | None = None,
    worker: str | None = None,
    place: Place | None = None,
    variables: dict[str, str] | None = None,
) -> Begun:
    """Ask whether a tool call may be made. `call` is a new random id; asking again with it clears nothing twice."""
    if len(checked_name(call, "a call's id")) < _SHORTEST_CALL_ID:
        raise InvalidInput(f"a call's id has at least {_SHORTEST_CALL_ID} characters", hint="Use a random UUID.")
    checked_name(run, "a run id")
    checked_name(tool, "a tool's name")
    worker = checked_name(worker or _HOLDER, "a worker id")
    request = _Request(call, run, tool, args, tenant, release, worker, place or Place(), variables or {})
    give_up_at = time.monotonic() + _WAIT_SECONDS
    while True:
        try:
            with context.write() as tx:
                begun, equal_call = _begin(_Within(context, tx), request)
        except Refused as refusal:
            return _not_sent(Result(Outcome.BLOCKED, None, reason=refusal.message))
        while equal_call and time.monotonic() < give_up_at and is_on_the_wire.function(context, equal_call):
            time.sleep(_POLL_SECONDS)
        if not equal_call or time.monotonic() >= give_up_at:
            return begun


@operation(Role.AGENT)
def end_call(
    context: Context,
    call: str,
    outcome: Ending,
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
            return False
        within, spec = _Within(context, tx), context.catalog.release(tx, row.release).spec
        error = _error(outcome, reason or "no reason was given", spec.tools[row.tool].on_error)
        payload = Redactor(spec.credential_names(), variables or {}).payload(receipt, error)
        report = Report(row.id, call, "", outcome_of(error, row.is_write), payload, True, isinstance(error, Unclear))
        recorded = run_blocking(settle.function(within, within.io, report))
        if error is None:
            intents.update(tx, row.id, checkpoint=_SEEN)
        _leave_if_idle(within, row.run)
        return recorded


class _OneTransaction(BlockingIo):
    def __init__(self, tx: Transaction) -> None:
        self._tx = tx

    async def commit(self, target: object, item: Any) -> Any:
        """Declining a swap sends its operation down its path under the lock, which only leaving lacks."""
        statement, params = item
        return statement is LEAVE_RUN and bool(self._tx.execute(statement.sql, **params))


class _Within(Context):
    """A context whose reads and writes all join one transaction."""

    def __init__(self, context: Context, tx: Transaction) -> None:
        vars(self).update(vars(context))
        self.tx = tx
        self.io = _OneTransaction(tx)

    def read(self) -> AbstractContextManager[Transaction]:
        return nullcontext(self.tx)

    def write(self, actor: str | None = None) -> AbstractContextManager[Transaction]:
        return nullcontext(self.tx)


def _begin(context: _Within, request: _Request) -> tuple[Begun, str | None]:
    """The answer and, if it is only for now, the equal call that it waits for."""
    tx = context.tx
    for intent in intents.open_ones(tx, request.run):
        row = expire_if_overdue(tx, intent) or intent
        if row.token == request.call:
            return _asked_again(context, request, row), None
    run = _hold(context, request)
    if isinstance(run, Begun):
        return run, None
    call = _form(context, request, run)
    answer = run_blocking(clear.function(context, context.io, call))
    while isinstance(answer, Unsettled) and answer.effect.outcome == Outcome.UNKNOWN:
        # Only a worker can run a reconciler.
        call = replace(call, asked=(*call.asked, answer.effect.id))
        answer = run_blocking(clear.function(context, context.io, call))
    if isinstance(answer, Cleared):
        intents.update(tx, answer.intent_id, token=request.call)
        is_write = call.slot is not None
        return Begun(True, Outcome.SENDING, answer.intent_id, None, None, answer.idempotency_key, is_write), None
    _leave_if_idle(context, run.id)
    if isinstance(answer, Unsettled):
        reason = f"the equal call {answer.effect.id} has not returned yet"
        return _not_sent(Result(Outcome.BLOCKED, None, reason=reason)), answer.effect.id
    assert isinstance(answer, Result)
    if answer.outcome == Outcome.SUCCEEDED and (same := intents.get(tx, str(answer.intent_id))) and same.run == run.id:
        intents.update(tx, same.id, checkpoint=_SEEN)
    return _not_sent(answer), None


def _asked_again(context: _Within, request: _Request, row: IntentRow) -> Begun:
    spec = context.catalog.release(context.tx, row.release).spec
    secrets = Redactor(spec.credential_names(), {})
    form = form_call(request.tool, spec.tools.get(request.tool), request.args, None, request.run, row.tenant, secrets)
    if (row.tool, row.digest) != (request.tool, form.digest):
        raise InvalidInput("that id belongs to another call", hint="Give each call a new random id.")
    if row.outcome == Outcome.SENDING:
        return Begun(True, row.outcome, row.id, None, None, row.idempotency_key, row.is_write)
    return _not_sent(result_of(effect_of(context.tx, context.catalog, row)))


def _hold(context: _Within, request: _Request) -> RunRow | Begun:
    run = runs.get(context.tx, request.run)
    if run and (run.holder, run.status) == (_HOLDER, RunStatus.RUNNING) and request.tenant in (None, run.tenant):
        release = run.release
    else:
        serves = (request.release,) if request.release else tuple(context.catalog.snapshot(context.tx).live)
        entry = Entry(request.run, request.tenant, "continue", _HOLDER, request.worker, request.place, serves)
        entered = run_blocking(entering.enter.function(context, context.io, entry))
        if isinstance(entered, Unchecked) and entered.release in serves:
            raise Refused(f"run {request.run} has saved state or a payload that only a Python worker can read")
        release = entered.release
    if request.release not in (None, release):
        reason = f"this process runs {request.release}, and run {request.run} belongs to {release}"
        return _not_sent(Result(Outcome.STALE, None, reason=reason))
    return entering.find_run(context.tx, request.run)


def _form(context: _Within, request: _Request, run: RunRow) -> Call:
    spec = context.catalog.release(context.tx, run.release).spec
    tool, secrets = spec.tools.get(request.tool), Redactor(spec.credential_names(), request.variables)
    form = form_call(request.tool, tool, request.args, None, run.id, run.tenant, secrets)
    slot, doubts = None, []
    if tool and tool.effect == "write" and not form.problem:
        tracker = CallTracker(run.turn, intents.earlier(context.tx, run.id, run.turn))
        tracker.resume(_UNSEEN, ())
        slot = f"{form.fingerprint}:{form.digest}" if form.key else tracker.claim(form.fingerprint)
        doubts = [] if form.key else [doubt.intent_id for doubt in tracker.unconfirmed_effects(request.tool)]
    return Call(
        token=new_id(),
        run=run.id,
        holder=_HOLDER,
        worker=request.worker,
        release=run.release,
        tenant=run.tenant,
        tool=request.tool,
        turn=run.turn,
        slot=slot,
        checkpoint=_UNSEEN,
        unconfirmed_effects=tuple(doubts),
        **asdict(form),
    )


def _leave_if_idle(context: _Within, run: str) -> None:
    """With nothing pending or unknown that finishes the run, and its next call begins a new turn."""
    if not any(intent.outcome == Outcome.SENDING for intent in intents.open_ones(context.tx, run)):
        run_blocking(entering.leave.function(context, context.io, Exit(run, _HOLDER, raised=False, failed=False)))


def _error(outcome: Ending, reason: str, on_error: str) -> Exception | None:
    answered = Failed if on_error == "failed" else Unclear
    kind = {"FAILED": Failed, "NOT_SENT": NotSent, "ERROR": answered, "UNKNOWN": Exception}.get(outcome)
    return kind(reason) if kind else None


def _not_sent(result: Result) -> Begun:
    if result.outcome == Outcome.SUCCEEDED:
        message = f"SUCCEEDED earlier, so it was not sent again. Its result: {to_text(result.receipt)}"
    else:
        message = f"{result.outcome}: not sent{' again' * (result.outcome == Outcome.UNKNOWN)}: {result.reason}"
    return Begun(False, result.outcome, result.intent_id, note(message), result.receipt)
