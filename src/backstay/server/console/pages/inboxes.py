"""What waits for a person (approvals, unknown effects and open items), and deciding it."""

from typing import Any

from backstay.control.approvals import approve, reject
from backstay.control.compensation.plan import close_items, list_items
from backstay.control.effects import ask_providers, list_effects, list_unknown, resolve, why
from backstay.core.calls import Effect, Outcome
from backstay.core.errors import InvalidInput, Refused
from backstay.core.wording import plural
from backstay.engine.reconcile import Reconciled
from backstay.server.console.visit import PAGE, FormResult, Page, Visit, field, last_event

_DECISIONS = ("approved", "rejected")
_SINCE = {
    Outcome.AUTHORIZED: "It has not been sent yet, so the approval can still be withdrawn.",
    Outcome.SENDING: "It is being sent.",
    Outcome.SUCCEEDED: "It has since been sent, and succeeded.",
    Outcome.FAILED: "It has since been sent, and failed.",
    Outcome.UNKNOWN: "It has since been sent, and its outcome is unknown.",
    Outcome.STALE: "It has since gone stale, and will not be sent.",
}
INBOXES = ("approvals", "unknown", "items")


def show(inbox: str, visit: Visit) -> Page:
    """Shows an inbox. Effects of one tool and release are grouped, so that they can be decided together."""
    found = waiting(visit, inbox, PAGE + 1, field(visit.query, "beyond", str))
    groups: dict[tuple[str, str, bool], list[Effect]] = {}
    for effect in found[:PAGE]:
        like = groups.setdefault((effect.tool, effect.release, bool(effect.compensates)), [])
        like.append(visit.backend.call(why, effect.id) if inbox == "unknown" else effect)
    values: dict[str, Any] = {"inbox": inbox, "groups": list(groups.values()), "approved": []}
    if inbox == "approvals":
        planned = visit.backend.call(list_effects, outcome=Outcome.AUTHORIZED, limit=4 * PAGE)
        values["approved"] = [effect for effect in planned if effect.approver][:PAGE]
    return Page("inbox.html", values | {"beyond": found[PAGE - 1].id if len(found) > PAGE else None}, live=True)


def decide(visit: Visit) -> FormResult:
    """Approves or rejects the ticked calls one by one, so that one which is decided already holds up no other."""
    visit.backend.require(approve)
    made, refusals = [], []
    for effect_id in _chosen(visit):
        try:
            made.append(decide_call(visit, effect_id))
        except Refused as refusal:
            refusals.append(refusal)
    if not made:
        raise refusals[0]
    message = f"You {made[0]} {plural(len(made), 'call')}."
    if refusals:
        message += f" {len(refusals):,} no longer awaited a decision. Of the first: {refusals[0].message}."
    return _done(visit, "approvals", message, is_partial=bool(refusals))


def reconcile(visit: Visit) -> FormResult:
    """Asks the providers about the ticked effects."""
    visit.backend.require(resolve)
    answers = ask_about(visit, _chosen(visit))
    left = [answer for answer in answers if answer.outcome == Outcome.UNKNOWN]
    message = f"The provider settled {plural(len(answers) - len(left), 'effect')}."
    if left:
        message += f" It could not settle {len(left):,}. Of the first: {left[0].detail}."
    return _done(visit, "unknown", message if answers else "They had been settled already.", is_partial=bool(left))


def settle(visit: Visit) -> FormResult:
    """Settles the ticked effects as the operator says."""
    visit.backend.require(resolve)
    outcome = settle_effects(visit, ids := _chosen(visit))
    return _done(visit, "unknown", f"You settled {plural(len(ids), 'effect')} as {outcome}.")


def close(visit: Visit) -> FormResult:
    """Closes the ticked items."""
    visit.backend.require(close_items)
    close_effects(visit, ids := _chosen(visit))
    return _done(visit, "items", f"You closed {plural(len(ids), 'item')}, with your note on the ledger.")


def waiting(visit: Visit, inbox: str, limit: int, beyond: str | None) -> list[Effect]:
    """Returns the oldest effects of an inbox after `beyond` or, if none is left there, the oldest of all."""
    if inbox == "items":
        found = [item.effect for item in visit.backend.call(list_items, limit=limit, beyond=beyond)]
    else:
        outcome = Outcome.UNKNOWN if inbox == "unknown" else Outcome.AWAITING_APPROVAL
        found = visit.backend.call(list_effects, outcome=outcome, limit=limit, newest_first=False, beyond=beyond)
    return waiting(visit, inbox, limit, None) if beyond and not found else found


def decide_call(visit: Visit, effect_id: str) -> str:
    """Approves or rejects a call as the form says, and returns which. Refuses if someone else has decided it."""
    visit.backend.require(approve)
    operation = {"approve": approve, "reject": reject}.get(visit.form.get("decision", ""))
    if operation is None:
        raise InvalidInput("say whether to approve it or reject it")
    found = visit.backend.call(why, effect_id)
    if not found.approver:
        before = last_event(found.events, *_DECISIONS)
        try:
            visit.backend.call(operation, effect_id, visit.reason)
        except Refused:
            if not visit.backend.call(why, effect_id).approver:
                raise
        # If two people decide at once, the operation records the first decision and succeeds for both.
        found = visit.backend.call(why, effect_id)
        latest = last_event(found.events, *_DECISIONS)
        if latest and latest != before and visit.is_author_of(latest):
            return latest.kind
    since = _SINCE.get(found.outcome, "It has not been sent.")
    decision = last_event(found.events, *_DECISIONS)
    raise visit.too_late(f"this call was already {found.approval}", decision, since, found.approver)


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
            event = last_event(effect.events, "resolved", "reconciled")
            raise visit.too_late(f"{effect.id} was already settled as {effect.outcome}", event, "Nothing was changed.")
        if outcome == Outcome.NOT_SENT and effect.uncertainty and effect.uncertainty.may_land:
            raise Refused(
                f"{effect.id} could still land, so it is too early to say that it never got there",
                hint="Wait. If the call were made again now, it could be applied twice.",
            )
    visit.backend.call(resolve, ids, outcome, visit.reason, receipt)
    return outcome


def close_effects(visit: Visit, ids: tuple[str, ...]) -> None:
    """Closes all of the items with the form's note, or none. Refuses if someone else has closed one."""
    visit.backend.require(close_items)
    try:
        visit.backend.call(close_items, ids, visit.reason)
    except Refused:
        for effect_id in ids:
            if event := last_event(visit.backend.call(why, effect_id).events, "item_closed"):
                raise visit.too_late(f"{effect_id} was already closed", event, "Nothing was changed.") from None
        raise


def _chosen(visit: Visit) -> tuple[str, ...]:
    ids = tuple(dict.fromkeys(visit.form.getlist("effect")))
    if not 0 < len(ids) <= PAGE:
        raise InvalidInput("tick those that you mean", hint=f"One form takes from 1 to {PAGE}.")
    return ids


def _done(visit: Visit, inbox: str, message: str, *, is_partial: bool = False) -> FormResult:
    return FormResult(visit.url(inbox, beyond=visit.query.get("beyond")), message, is_partial=is_partial)
