"""Reads an intent's row and events back as the effect or the result that callers see."""

from collections.abc import Sequence
from typing import Any

from backstay.core.calls import Effect, IntentRow, Outcome, RefusalCode, Result, request_key
from backstay.core.errors import InvalidInput
from backstay.core.events import Event
from backstay.core.fence import how_to_settle
from backstay.core.values import storable
from backstay.engine.catalog import Catalog
from backstay.store import events, intents
from backstay.store.transaction import Transaction


def find_intent(tx: Transaction, intent_id: str) -> IntentRow:
    """Returns an intent's row, or raises `InvalidInput`."""
    row = intents.get(tx, storable(intent_id))
    if row is None:
        raise InvalidInput(f"{tx.agent} has no intent {intent_id}", hint="`backstay effects` lists them.")
    return row


def effects_of(tx: Transaction, catalog: Catalog, rows: Sequence[IntentRow]) -> list[Effect]:
    """Returns the effect of each row, with its arguments and its receipt from its events."""
    chains = events.of_subjects(tx, (row.id for row in rows))
    return [_effect(tx, catalog, row, chains.get(row.id, [])) for row in rows]


def effect_of(tx: Transaction, catalog: Catalog, row: IntentRow) -> Effect:
    """Returns the effect of one row."""
    return effects_of(tx, catalog, [row])[0]


def _effect(tx: Transaction, catalog: Catalog, row: IntentRow, chain: list[Event]) -> Effect:
    known: dict[str, Any] = {}
    for event in chain:
        if event.kind in ("cleared", "approved", "settled", "reconciled"):
            known.pop("reason", None)
        known |= event.payload or {}
    args = known.get("args")
    tool = catalog.release(tx, row.release).spec.tools.get(row.tool)
    return Effect(
        id=row.id,
        tool=row.tool,
        release=row.release,
        policy=row.policy,
        outcome=row.outcome,
        run=row.run,
        tenant=row.tenant,
        args=known["defaults"] | args if known.get("defaults") else args,
        request_key=request_key(row.run, row.turn, row.slot, known.get("key"), row.id),
        idempotency_key=row.idempotency_key,
        reversible=bool(tool and tool.compensate and not row.compensates),
        owner=tool.owner if tool else None,
        created_at=row.created_at,
        receipt=known.get("receipt"),
        reason=known.get("reason"),
        approval=row.approval,
        approver=row.approver,
        compensates=row.compensates,
        compensated_by=row.compensated_by,
        conflict=row.conflict,
        erased=any(event.kind == "erased" for event in chain) or bool(chain and chain[0].payload is None),
        context=known.get("context"),
        code=_code(row, chain),
    )


def _code(row: IntentRow, chain: list[Event]) -> RefusalCode | None:
    """Returns why an intent is not sent. A call that 0.2.0 blocked has no code."""
    if row.approval == "rejected":
        return RefusalCode.REJECTED
    if row.outcome == Outcome.BLOCKED:
        return next((RefusalCode(event.facts["code"]) for event in reversed(chain) if "code" in event.facts), None)
    return {Outcome.STALE: RefusalCode.SUPERSEDED, Outcome.AWAITING_APPROVAL: RefusalCode.NEEDS_APPROVAL}.get(
        row.outcome
    )


def result_of(effect: Effect) -> Result:
    """Returns the answer to a call that turns out to be this effect."""
    if effect.outcome == Outcome.SUCCEEDED:
        return Result(effect.outcome, effect.id, effect.receipt, replayed=True)
    if effect.outcome == Outcome.UNKNOWN:
        return Result(effect.outcome, effect.id, reason=unknown_reason(effect.id, effect.reason), held_by=[effect])
    if effect.outcome == Outcome.AWAITING_APPROVAL:
        return Result(effect.outcome, effect.id, reason=approval_reason(effect.id, effect.reason), code=effect.code)
    if effect.approval == "rejected":
        why = f": {effect.reason}" if effect.reason else ""
        return Result(Outcome.BLOCKED, effect.id, reason=f"{effect.approver} rejected it{why}", code=effect.code)
    return Result(effect.outcome, effect.id, reason=effect.reason, code=effect.code)


def unknown_reason(intent_id: str, cause: str | None) -> str:
    """Tells a caller why an effect is unknown, and how to settle it."""
    return f"it may have been applied ({cause or 'no answer came'}); {how_to_settle(intent_id)}"


def approval_reason(intent_id: str, why: str | None = None) -> str:
    """Tells a caller that a call awaits approval, and how to give it."""
    because = f" ({why})" if why else ""
    return f"it needs approval{because}: `backstay approve {intent_id}` or `backstay reject {intent_id}`"
