"""Deciding a call that awaits approval, and settling an unknown effect, for an effect's page and the inboxes."""

from typing import Any

from backstay.control.approvals import approve, reject
from backstay.control.effects import Why, why
from backstay.control.settling import ask_providers, list_unknown, resolve
from backstay.core.calls import Outcome
from backstay.core.errors import InvalidInput, Refused
from backstay.core.events import Event
from backstay.core.values import note
from backstay.engine.reconcile import Reconciled
from backstay.server.console.visit import Visit, field

_SINCE = {
    Outcome.AUTHORIZED: "It has not been sent yet, so the approval can still be withdrawn.",
    Outcome.SENDING: "It is being sent.",
    Outcome.SUCCEEDED: "It has since been sent, and succeeded.",
    Outcome.FAILED: "It has since been sent, and failed.",
    Outcome.UNKNOWN: "It has since been sent, and its outcome is unknown.",
    Outcome.STALE: "It has since gone stale, and will not be sent.",
}


def decide_call(visit: Visit, effect_id: str) -> str:
    """Approves or rejects a call as the form says, and returns which. Refuses if someone else has decided it."""
    visit.backend.require(approve)
    operation = {"approve": approve, "reject": reject}.get(visit.form.get("decision", ""))
    if operation is None:
        raise InvalidInput("say whether to approve it or reject it")
    before = _last_decision(found := visit.backend.call(why, effect_id))
    if found.approver:
        raise _decided_by_another(visit, found)
    try:
        visit.backend.call(operation, effect_id, visit.reason)
    except Refused:
        if not visit.backend.call(why, effect_id).approver:
            raise
    # Of two people who decide at once, the operation records the first and answers both.
    ours = _last_decision(found := visit.backend.call(why, effect_id))
    if ours and ours != before and (ours.actor, _note_of(ours)) == (visit.session.token.actor, note(visit.reason)):
        return ours.kind
    raise _decided_by_another(visit, found)


def _last_decision(effect: Why) -> Event | None:
    return next((event for event in reversed(effect.events) if event.kind in ("approved", "rejected")), None)


def _note_of(decision: Event | None) -> str:
    payload = (decision and decision.payload) or {}
    return str(payload.get("note") or payload.get("reason") or "")


def _decided_by_another(visit: Visit, effect: Why) -> Refused:
    said = f": “{theirs}”" if (theirs := _note_of(_last_decision(effect))) else ""
    since = _SINCE.get(effect.outcome, "It has not been sent.")
    lost = f" Your note was not recorded: “{visit.reason}”" if visit.reason else ""
    return Refused(f"this call was already {effect.approval} by {effect.approver}{said}", hint=since + lost)


def ask_about(visit: Visit, ids: tuple[str, ...]) -> list[Reconciled]:
    """Asks the providers about those of the effects that are still unknown."""
    visit.backend.require(resolve)
    return list(ask_providers(visit.with_code(), visit.backend.call(list_unknown, ids)))


def settle_effects(visit: Visit, ids: tuple[str, ...], receipt: Any = None) -> Outcome:
    """Settles all of the effects as the form says, or none."""
    visit.backend.require(resolve)
    outcome = field(visit.form, "outcome", Outcome)
    if outcome is None:
        raise InvalidInput("say how it ended")
    for effect in (visit.backend.call(why, effect_id) for effect_id in ids):
        if effect.outcome != Outcome.UNKNOWN and not effect.conflict:
            last = next((each for each in effect.events[::-1] if each.kind in ("resolved", "reconciled")), None)
            by = f", settled by {last.actor}" if last else ""
            raise Refused(f"{effect.id} is already {effect.outcome}{by}, so nothing was changed")
        if outcome == Outcome.NOT_SENT and effect.uncertainty and effect.uncertainty.may_land:
            raise Refused(
                f"{effect.id} could still land, so it is too early to say that it never got there",
                hint="Wait. If the call were made again now, it could be applied twice.",
            )
    visit.backend.call(resolve, ids, outcome, visit.reason, receipt)
    return outcome
