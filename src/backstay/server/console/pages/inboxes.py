"""What waits for a person, oldest first: approvals, unknown effects and open items."""

from typing import Any

from backstay.control.approvals import approve
from backstay.control.compensation.items import close_items, list_items
from backstay.control.effects import list_effects, why
from backstay.control.settling import resolve
from backstay.core.calls import Effect, Outcome
from backstay.core.errors import InvalidInput, Refused
from backstay.core.wording import plural
from backstay.server.console.pages import decisions
from backstay.server.console.pages.lists import PAGE
from backstay.server.console.visit import Done, Page, Visit, field

INBOXES = ("approvals", "unknown", "items")


def waiting(visit: Visit, inbox: str, limit: int, beyond: str | None) -> list[Effect]:
    """Returns the oldest effects of an inbox after `beyond` or, if none is left there, the oldest of all."""
    if inbox == "items":
        found = [item.effect for item in visit.backend.call(list_items, limit=limit, beyond=beyond)]
    else:
        outcome = Outcome.UNKNOWN if inbox == "unknown" else Outcome.AWAITING_APPROVAL
        found = visit.backend.call(list_effects, outcome=outcome, limit=limit, newest_first=False, beyond=beyond)
    return waiting(visit, inbox, limit, None) if beyond and not found else found


def show(inbox: str, visit: Visit) -> Page:
    """Like effects, which are those of one tool and release, are grouped so that they can be decided together."""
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


def decide(visit: Visit) -> Done:
    """Each is decided by itself, so one that someone else has decided holds up no other."""
    visit.backend.require(approve)
    made, refusals = [], []
    for effect_id in _chosen(visit):
        try:
            made.append(decisions.decide_call(visit, effect_id))
        except Refused as refusal:
            refusals.append(refusal)
    if not made:
        raise refusals[0]
    message = f"You {made[0]} {plural(len(made), 'call')}."
    if refusals:
        message += f" {len(refusals):,} no longer awaited a decision. Of the first: {refusals[0].message}."
    return _done(visit, "approvals", message, is_partial=bool(refusals))


def reconcile(visit: Visit) -> Done:
    visit.backend.require(resolve)
    answers = decisions.ask_about(visit, _chosen(visit))
    left = [answer for answer in answers if answer.outcome == Outcome.UNKNOWN]
    message = f"The provider settled {plural(len(answers) - len(left), 'effect')}."
    if left:
        message += f" It could not settle {len(left):,}. Of the first: {left[0].detail}."
    return _done(visit, "unknown", message if answers else "They had been settled already.", is_partial=bool(left))


def settle(visit: Visit) -> Done:
    visit.backend.require(resolve)
    outcome = decisions.settle_effects(visit, ids := _chosen(visit))
    return _done(visit, "unknown", f"You settled {plural(len(ids), 'effect')} as {outcome}.")


def close(visit: Visit) -> Done:
    visit.backend.require(close_items)
    closed = visit.backend.call(close_items, _chosen(visit), visit.reason)
    return _done(visit, "items", f"You closed {plural(len(closed), 'item')}, with your note on the ledger.")


def _chosen(visit: Visit) -> tuple[str, ...]:
    ids = tuple(dict.fromkeys(visit.form.getlist("effect")))
    if not 0 < len(ids) <= PAGE:
        raise InvalidInput("tick those that you mean", hint=f"One form takes from 1 to {PAGE}.")
    return ids


def _done(visit: Visit, inbox: str, message: str, *, is_partial: bool = False) -> Done:
    return Done(visit.url(inbox, beyond=visit.query.get("beyond")), message, is_partial=is_partial)
