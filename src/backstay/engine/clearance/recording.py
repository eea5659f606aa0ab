"""What a verdict puts in the ledger, and tells the caller."""

import time
from typing import Any

from backstay.core.calls import Call, Cleared, Outcome, Planned, PlannedAt, RefusalCode, Result, Unsettled
from backstay.core.fence import Admit, Refuse
from backstay.core.snapshot import Snapshot
from backstay.core.values import to_text
from backstay.engine.effects import approval_reason
from backstay.engine.operations import Context
from backstay.store import events

FenceAnswer = Cleared | Planned | Unsettled | Result

_EVENT_KINDS = {
    Outcome.SENDING: "cleared",
    Outcome.AUTHORIZED: "planned",
    Outcome.AWAITING_APPROVAL: "approval_wanted",
    Outcome.BLOCKED: "refused",
    Outcome.STALE: "refused",
}


def admitted(snapshot: Snapshot, call: Call, admission: Admit, head: str, idempotency_key: str) -> FenceAnswer:
    if admission.outcome == Outcome.SENDING:
        return Cleared(call.token, head, snapshot.policy_id, idempotency_key, time.time(), admission.rules.retries)
    if admission.outcome == Outcome.AUTHORIZED:
        return Planned(call.token, PlannedAt(call.release, snapshot.epoch), head)
    return awaiting_approval(call.token, why_approval(admission))


def awaiting_approval(intent_id: str, why: str | None = None) -> Result:
    """Returns the answer to a call that was put to an approver."""
    reason = approval_reason(intent_id, why)
    return Result(Outcome.AWAITING_APPROVAL, intent_id, reason=reason, code=RefusalCode.NEEDS_APPROVAL)


def why_approval(admission: Admit) -> str | None:
    """Returns the budget for which a call awaits approval, in words, if that is why it does."""
    return str(admission.overruns[0]) if admission.overruns and admission.outcome == Outcome.AWAITING_APPROVAL else None


def authority(snapshot: Snapshot, call: Call, verdict: Admit | Refuse) -> dict[str, Any]:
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
        facts |= grounds(verdict)
    return facts


def grounds(refusal: Refuse) -> dict[str, Any]:
    """Returns the facts that say why a call was refused."""
    return {"code": refusal.code} | ({"held_by": [effect.id for effect in refusal.held_by]} if refusal.held_by else {})


def payload_of(call: Call, verdict: Admit | Refuse) -> dict[str, Any]:
    """Return the payload of a call's first event."""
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
    if verdict.overruns and (reason := why_approval(verdict)):
        payload["reason"] = reason
    return payload


def new_intent(context: Context, snapshot: Snapshot, call: Call, verdict: Admit | Refuse) -> dict[str, Any]:
    """The parameters of `ADMIT`. A refusal is recorded too, but takes no request key."""
    payload, columns = payload_of(call, verdict), columns_of(snapshot, call)
    if isinstance(verdict, Admit):
        columns["timeout"] = verdict.rules.timeout
    else:
        columns |= {"slot": None, "is_write": 0, "timeout": 0.0}
    if verdict.outcome != Outcome.SENDING:
        columns |= {"outcome": verdict.outcome.value, "hold": None, "attempts": 0}
    kind, facts = _EVENT_KINDS[verdict.outcome], to_text(authority(snapshot, call, verdict))
    columns |= events.new_event(context.agent, context.actor, call.token, "", kind, facts, to_text(payload))
    return columns


def columns_of(snapshot: Snapshot, call: Call) -> dict[str, Any]:
    """Of the call's intent once it is cleared."""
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
