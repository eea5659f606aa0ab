"""The ledger of effects, what allowed each, and the decisions that wait for a person."""

from typing import Any

import msgspec

from backstay.control.approvals import approve, reject
from backstay.control.compensation.items import close_items, list_items
from backstay.control.compensation.ledger import plan_compensation
from backstay.control.effects import list_effects, why
from backstay.control.settling import ask_providers, list_unknown, resolve
from backstay.core.calls import Outcome
from backstay.core.errors import InvalidInput, Refused
from backstay.core.undoing import Selection
from backstay.core.values import decode
from backstay.server.console.visit import Done, Page, Visit, field
from backstay.server.limits import check_nesting

PAGE = 50


def index(visit: Visit) -> Page:
    filters: dict[str, Any] = {name: field(visit.query, name, str) for name in ("release", "tool", "run")}
    filters["outcome"] = field(visit.query, "outcome", Outcome)
    newer_than = field(visit.query, "newer", str)
    beyond = newer_than or field(visit.query, "older", str)
    found = visit.backend.call(list_effects, limit=PAGE + 1, newest_first=not newer_than, beyond=beyond, **filters)
    effects, has_more = sorted(found[:PAGE], key=lambda effect: effect.id, reverse=True), len(found) > PAGE
    has_newer, has_older = (has_more, True) if newer_than else (bool(beyond), has_more)
    values = {
        "effects": effects,
        "filters": filters,
        "outcomes": list(Outcome),
        "newer": effects[0].id if effects and has_newer else None,
        "older": effects[-1].id if effects and has_older else None,
    }
    return Page("effects.html", values, live=True)


def show(visit: Visit) -> Page:
    """It can be live, since an intent's arguments never change."""
    effect = visit.backend.call(why, visit.path["effect"])
    standing = None
    if effect.outcome == Outcome.SUCCEEDED and not effect.compensates:
        try:
            standing = next(iter(visit.backend.call(plan_compensation, Selection(ids=(effect.id,))).counts), None)
        except InvalidInput:
            standing = None  # A read, which changed nothing.
    return Page("effect.html", {"effect": effect, "standing": standing}, live=True)


def items(visit: Visit) -> Page:
    found = visit.backend.call(list_items, limit=PAGE + 1, beyond=field(visit.query, "beyond", str))
    values = {"items": found[:PAGE], "beyond": found[PAGE - 1].id if len(found) > PAGE else None}
    return Page("items.html", values, live=True)


def decide(visit: Visit) -> Done:
    match visit.form.get("decision"):
        case "approve":
            visit.backend.call(approve, visit.path["effect"], visit.reason)
            return _done(visit, "Approved. It is sent when its run next makes the call.")
        case "reject":
            visit.backend.call(reject, visit.path["effect"], visit.reason)
            return _done(visit, "Rejected. It will not be sent.")
    raise InvalidInput("say whether to approve it or reject it")


def reconcile(visit: Visit) -> Done:
    visit.backend.require(resolve)
    answers = list(ask_providers(visit.with_code(), visit.backend.call(list_unknown, (visit.path["effect"],))))
    if not answers:
        return _done(visit, "It had been settled already.")
    if answers[0].outcome == Outcome.UNKNOWN:
        raise Refused(f"it is still unknown: {answers[0].detail}", hint="Look at the provider, and settle it by hand.")
    return _done(visit, f"The provider has settled it as {answers[0].outcome}.")


def settle(visit: Visit) -> Done:
    outcome = field(visit.form, "outcome", Outcome)
    if outcome is None:
        raise InvalidInput("say how it ended")
    text = visit.form.get("receipt", "").strip()
    check_nesting(text.encode())
    try:
        receipt = decode(text) if text else None
    except msgspec.DecodeError as error:
        raise InvalidInput(f"the receipt is not JSON: {error}", hint='Write it like {"id": 42}.') from None
    visit.backend.call(resolve, (visit.path["effect"],), outcome, visit.reason, receipt)
    return _done(visit, f"Settled as {outcome}.")


def close(visit: Visit) -> Done:
    visit.backend.call(close_items, (visit.path["effect"],), visit.reason)
    return _done(visit, "Closed, with your note on the ledger.")


def _done(visit: Visit, message: str) -> Done:
    return Done(visit.url("effects", visit.path["effect"]), message)
