"""What still stands of a release's effects, and undoing it."""

from backstay.control.compensation.ledger import announce_compensation, plan_compensation
from backstay.control.compensation.procedure import compensate, missing_credentials
from backstay.control.history import history
from backstay.core.errors import Refused
from backstay.core.undoing import SENDABLE, Selection, Standing
from backstay.core.values import checked_reason
from backstay.core.wording import plural
from backstay.engine.releases import get_release
from backstay.server.console.pages.overview import needs_a_person
from backstay.server.console.visit import Done, Page, Visit, field


def show_compensation(visit: Visit) -> Page:
    selection, subject = _selection(visit)
    # Before the counts, so that a job which has ended is never shown beside counts from before its end.
    job = visit.jobs.latest(visit.backend.agent, subject)
    plan = visit.backend.call(plan_compensation, selection)
    rollbacks = visit.backend.call(history, ("rolled_back",))
    values = {
        "plan": plan,
        "subject": subject,
        "selected": _query(selection),
        "job": job,
        "needs": needs_a_person(visit),
        "rollback": next((event for event in rollbacks if subject in event.facts["revoked"] and not plan.live), None),
        "to_send": plan.count(*SENDABLE),
        "to_hand_over": plan.count(Standing.IRREVERSIBLE),
        "to_ask": plan.count(Standing.UNKNOWN),
        "missing": missing_credentials(plan),
    }
    return Page("compensation.html", values, live=True)


def start_compensation(visit: Visit) -> Done:
    visit.backend.require(announce_compensation)
    selection, subject = _selection(visit)
    # A release that is still live makes more effects, which nobody has been shown.
    shown, now = (
        field(visit.form, "effects", int) or 0,
        visit.backend.call(plan_compensation, selection).count(*Standing),
    )
    if now > shown:
        hint = "Look again. If they keep coming, roll back or halt first."
        more = plural(now - shown, "more effect")
        raise Refused(f"there have been {more} since the page was drawn, so nothing was undone", hint=hint)
    steps = compensate(visit.with_code(), selection, checked_reason(visit.reason))
    visit.jobs.start(visit.session.token, visit.backend.agent, subject, steps)
    return Done(visit.url("compensation", **_query(selection)))


def stop_compensation(visit: Visit) -> Done:
    visit.backend.require(announce_compensation)
    selection, subject = _selection(visit)
    visit.jobs.stop(visit.session.token, visit.backend.agent, subject)
    return Done(visit.url("compensation", **_query(selection)))


def _selection(visit: Visit) -> tuple[Selection, str]:
    if effect := field(visit.query, "effect", str):
        return visit.backend.call(plan_compensation, Selection(ids=(effect,))).selection, effect
    release = visit.backend.call(get_release, visit.query.get("release", "")).id
    return Selection(release), release


def _query(selection: Selection) -> dict[str, object]:
    return {"release": selection.release, "effect": selection.ids}
