"""The ledger of effects, what allowed each, and what a person can decide about one."""

from typing import Any

import msgspec

from backstay.control.approvals import withdraw_approval
from backstay.control.compensation.plan import plan_compensation
from backstay.control.effects import list_effects, why
from backstay.core.calls import Effect, Outcome
from backstay.core.errors import InvalidInput, Refused
from backstay.core.events import Search
from backstay.core.undoing import Selection
from backstay.core.values import decode
from backstay.server.console.pages import inboxes
from backstay.server.console.visit import FormResult, Page, Visit, field, last_event, list_page
from backstay.server.limits import check_nesting


def index(visit: Visit) -> Page:
    """Lists effects, newest first."""
    filters: dict[str, Any] = {name: field(visit.query, name, str) for name in ("release", "tool", "run")}
    filters["outcome"] = field(visit.query, "outcome", Outcome)

    def fetch(search: Search, size: int, newest_first: bool, beyond: str | None) -> list[Effect]:
        return visit.backend.call(
            list_effects, search=search, limit=size, newest_first=newest_first, beyond=beyond, **filters
        )

    return list_page(visit, "effects.html", fetch, filters, outcomes=list(Outcome))


def show(visit: Visit) -> Page:
    """Shows one effect. The page can be live even while it asks for approval, since arguments never change."""
    effect = visit.backend.call(why, visit.path["effect"])
    standing = None
    if effect.outcome == Outcome.SUCCEEDED and not effect.compensates:
        try:
            standing = next(iter(visit.backend.call(plan_compensation, Selection(ids=(effect.id,))).counts), None)
        except InvalidInput:
            standing = None  # A read, which changed nothing.
    return Page("effect.html", {"effect": effect, "standing": standing, "inbox": _inbox(visit)}, live=True)


def decide(visit: Visit) -> FormResult:
    """Approves or rejects the call."""
    if inboxes.decide_call(visit, visit.path["effect"]) == "approved":
        return _done(visit, "Approved. It is sent when its run next makes the call, and can be withdrawn until then.")
    return _done(visit, "Rejected. It will not be sent.")


def withdraw(visit: Visit) -> FormResult:
    """Withdraws the call's approval."""
    effect = visit.backend.call(withdraw_approval, visit.path["effect"], visit.reason).id
    # The operation also succeeds if someone else has withdrawn it, and then records nothing.
    event = last_event(visit.backend.call(why, effect).events, "approval_withdrawn")
    if event and not visit.is_author_of(event):
        raise visit.too_late("this approval was already withdrawn", event)
    return FormResult(visit.url("effects", effect), "Withdrawn. It is not sent unless it is approved again.", effect)


def reconcile(visit: Visit) -> FormResult:
    """Asks the provider about the effect."""
    answers = inboxes.ask_about(visit, (visit.path["effect"],))
    if not answers:
        return _done(visit, "It had been settled already.")
    if answers[0].outcome == Outcome.UNKNOWN:
        uncertainty = visit.backend.call(why, answers[0].id).uncertainty
        is_early = uncertainty and uncertainty.may_land
        hint = "Wait, and ask again." if is_early else "Look at the provider, and settle it by hand."
        raise Refused(f"it is still unknown: {answers[0].detail}", hint=hint)
    return _done(visit, f"The provider has settled it as {answers[0].outcome}.")


def settle(visit: Visit) -> FormResult:
    """Settles the effect as the operator says, with an optional receipt."""
    text = visit.form.get("receipt", "").strip()
    check_nesting(text.encode())
    try:
        receipt = decode(text) if text else None
    except msgspec.DecodeError as error:
        raise InvalidInput(f"the receipt is not JSON: {error}", hint='Write it like {"id": 42}.') from None
    return _done(visit, f"Settled as {inboxes.settle_effects(visit, (visit.path['effect'],), receipt)}.")


def close(visit: Visit) -> FormResult:
    """Closes the effect's open item."""
    inboxes.close_effects(visit, (visit.path["effect"],))
    return _done(visit, "Closed, with your note on the ledger.")


def _inbox(visit: Visit) -> str | None:
    """Returns the inbox that the effect was opened from."""
    return next((inbox for inbox in inboxes.INBOXES if inbox == visit.query.get("inbox")), None)


def _done(visit: Visit, message: str) -> FormResult:
    """For an effect that was opened from an inbox, it leads to the next one there."""
    effect, inbox = visit.path["effect"], _inbox(visit)
    if inbox is None:
        return FormResult(visit.url("effects", effect), message, effect)
    following = inboxes.waiting(visit, inbox, 1, effect)
    url = visit.url("effects", following[0].id, inbox=inbox) if following else visit.url(inbox)
    return FormResult(url, message, effect)
