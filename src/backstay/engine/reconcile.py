"""Settles an unknown effect by asking the provider, through the code that made the effect."""

from typing import TYPE_CHECKING, Any, Literal

import msgspec

from backstay.core.calls import Absent, Effect, Found, IntentRow, Outcome, Unsettled
from backstay.core.errors import BackstayError
from backstay.core.record import Record
from backstay.core.release import Spec
from backstay.core.values import to_text
from backstay.engine.current import SENDING, Sending
from backstay.engine.effects import find_intent
from backstay.engine.operations import Context, Role, operation
from backstay.engine.readers import answer_of
from backstay.engine.secrets import Secrets
from backstay.engine.settlement import record_outcome
from backstay.store import events, workers
from backstay.store.transaction import Transaction

if TYPE_CHECKING:
    from backstay.engine.processes.release_process import ReleaseProcess


class Finding(Record, frozen=True):
    """What a reconciler said about an effect."""

    answer: Literal["found", "absent", "cannot_tell"]
    receipt: Any = None
    detail: str | None = None


class Reconciled(Record, frozen=True):
    """Where an effect stands after its reconciler was asked."""

    id: str
    tool: str
    outcome: Outcome
    detail: str
    retry_in: float | None = None
    """Seconds until an absent effect can no longer land."""


def finding_from(secrets: Secrets, answer: Any, error: BaseException | None) -> Finding:
    """Turns what a reconciler returned or raised into a finding, with secrets redacted."""
    if error is not None:
        return Finding("cannot_tell", detail=f"the reconciler raised {secrets.describe(error)}")
    if isinstance(answer, Found):
        return Finding("found", msgspec.json.decode(secrets.receipt(answer.receipt)))
    if isinstance(answer, Absent):
        return Finding("absent")
    return Finding("cannot_tell", detail="the reconciler can't tell")


def cannot_ask(spec: Spec, effect: Effect) -> Finding | None:
    """Returns a finding that says why the tool's own reconciler can't be asked, or None if it can."""
    if effect.compensates:
        return Finding("cannot_tell", detail=f"{effect.tool} has no reconcile_compensation in {effect.release}")
    if not spec.tools[effect.tool].reconcile:
        return Finding("cannot_tell", detail=f"{effect.tool} has no reconciler in {effect.release}")
    if effect.erased:
        return Finding("cannot_tell", detail="its arguments were erased")
    return None


def ask_child(process: "ReleaseProcess", spec: Spec, effect: Effect, undoes: Effect | None = None) -> Finding:
    """Runs the reconciler in a child. A compensation's reconciler is given the effect that it `undoes`."""
    try:
        # The first call also starts the process and imports the release's code.
        timeout = spec.timeout_of(effect.tool) + 30
        answer = process.call(f"{__name__}:_ask_in_child", effect, undoes, timeout=timeout)
    except BackstayError as error:
        return Finding("cannot_tell", detail=Secrets(spec).text(f"the reconciler could not run: {error.message}"))
    return msgspec.convert(answer, Finding)


def _ask_in_child(child: Any, *effects: Any) -> Any:
    effect, undoes = msgspec.convert(effects, tuple[Effect, Effect | None])
    answer, error = None, None
    SENDING.set(Sending(child.spec, lambda: effect))
    try:
        tool = child.loader.tool(child.spec, effect.tool)
        answer = answer_of(tool.compensation_reconciler if undoes else tool.reconciler, undoes or effect)
    except Exception as raised:
        error = raised
    return msgspec.to_builtins(finding_from(Secrets(child.spec), answer, error))


@operation(Role.AGENT)
def record_finding(context: Context, asked: Unsettled, finding: Finding) -> Reconciled:
    """Settle an unknown effect by what its reconciler found, if that is conclusive."""
    with context.write() as tx:
        intent = find_intent(tx, asked.effect.id)
        detail, retry_in = finding.detail or "", None
        if intent.outcome != Outcome.UNKNOWN:
            detail = "it is no longer unknown"
        elif finding.answer == "found":
            detail, payload = "the provider has it", to_text({"receipt": finding.receipt})
            intent = record_outcome(tx, intent, "reconciled", Outcome.SUCCEEDED, payload=payload)
        elif finding.answer == "absent" and _has_redacted_arguments(tx, intent):
            detail = "the reconciler didn't find it, but was given arguments with a secret redacted"
        elif finding.answer == "absent":
            landed_by = cannot_land_after(tx, intent)
            if landed_by is None:
                detail = "the provider doesn't have it, but its worker is still sending it"
            elif intent.token != asked.token or min(asked.as_of, tx.now) < landed_by:
                retry_in = max(landed_by - tx.now, 0.0)
                detail = f"the provider doesn't have it yet, but it could land for another {retry_in:.0f} s"
            else:
                detail = "the provider doesn't have it, and it can no longer land"
                intent = record_outcome(tx, intent, "reconciled", Outcome.NOT_SENT, payload=to_text({"reason": detail}))
        return Reconciled(intent.id, intent.tool, intent.outcome, detail, retry_in)


def _has_redacted_arguments(tx: Transaction, intent: IntentRow) -> bool:
    """Says whether the ledger hid an argument. A search by those misses an effect that was applied."""
    chain = events.of_subjects(tx, [intent.id]).get(intent.id, [])
    return any(event.payload and event.payload.get("redacted") for event in chain)


def cannot_land_after(tx: Transaction, intent: IntentRow) -> float | None:
    """Returns the time after which no attempt can still reach the provider, or None while one is running.

    That is one tool timeout after each attempt returned, or after its worker's lease ended.
    """
    last_moves = [] if intent.returned_at is None else [intent.returned_at]
    for worker in intent.under_way.values():
        lease_end = workers.lease_end(tx, worker) or 0.0
        if lease_end > tx.now:
            return None
        # A worker with no lease may still send a cleared call until its deadline.
        last_moves += [lease_end, intent.deadline]
    return max(last_moves) + intent.timeout
