"""Planning and applying a rollback, and compensating the effects that still stand afterwards."""

from typing import Any, get_args

from msgspec.structs import replace

from backstay.control.compensation.plan import announce_compensation, plan_compensation
from backstay.control.compensation.procedure import compensate, missing_credentials
from backstay.control.evals import KNOWN_GOOD_PARTS
from backstay.control.releases import list_releases
from backstay.control.rollback.plan import MayRun, RollbackPlan, RollbackRequest
from backstay.control.rollback.procedure import apply_rollback, preview_rollback, roll_back
from backstay.control.status import history
from backstay.core.errors import InvalidInput, Refused
from backstay.core.events import Event
from backstay.core.release import InFlight
from backstay.core.undoing import SENDABLE, Selection, UndoStatus
from backstay.core.values import checked_reason
from backstay.core.wording import plural
from backstay.engine.releases import get_release
from backstay.server.console.pages.overview import had_left, needs_a_person
from backstay.server.console.visit import FormResult, Page, Visit, field


def show(visit: Visit) -> Page:
    """Shows the plan for the options in the address, or why there is none."""
    request = _request(visit)
    values: dict[str, Any] = {
        "request": request,
        "options": _options(request),
        "parts": KNOWN_GOOD_PARTS,
        "targets": [each for each in visit.backend.call(list_releases)[::-1] if each.stage != "candidate"],
        "last": _rollback_in_force(visit),
    }
    try:
        preview = preview_rollback(visit.backend, request, _may_run(visit))
    except Refused as refusal:
        return Page("rollback.html", values | {"preview": None, "nowhere": refusal})
    return Page("rollback.html", values | {"preview": preview, "nowhere": None})


def rehearse(visit: Visit) -> FormResult:
    """Runs the target's readers and bridges on today's records, and shows the plan again."""
    visit.backend.require(apply_rollback)
    request = _request(visit)
    plan, rehearses = preview_rollback(visit.backend, request, _may_run(visit))
    if not rehearses:
        hint = f"Run `backstay rehearse {plan.target}`."
        raise Refused(f"{plan.target} can't be rehearsed on this server", hint=hint)
    roll_back(visit.with_code(), replace(request, release=plan.target), dry_run=True, may_run=_may_run(visit))
    return FormResult(visit.url("rollback", **_options(request)), f"Rehearsed {plan.target}. The plan is below.")


def apply(visit: Visit) -> FormResult:
    """Applies the plan that was shown. It names that plan's target, so a late confirmation goes no further back."""
    visit.backend.require(apply_rollback)
    request = replace(_request(visit), release=visit.form.get("target"), confirmed=tuple(visit.form.getlist("term")))
    plan = roll_back(visit.with_code(), request, visit.reason, may_run=_may_run(visit))
    if plan.applied:
        release = plan.effects[0].release if plan.effects else plan.revoked[-1]
        return FormResult(visit.url("compensation", release=release), _what_it_did(plan, request))
    last = _rollback_in_force(visit)
    if last and last.facts["release"] == plan.target:
        message = f"Already rolled back to {plan.target}, by {last.actor}. Nothing more was changed."
        return FormResult(visit.url("compensation", release=last.facts["revoked"][-1]), message)
    return FormResult(visit.url(), f"{plan.target} was active already: {plan.done_already}.")


def show_compensation(visit: Visit) -> Page:
    """Shows what still stands of a release, or of one effect, and the progress of undoing it."""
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
        "to_hand_over": plan.count(UndoStatus.IRREVERSIBLE),
        "to_ask": plan.count(UndoStatus.UNKNOWN),
        "missing": missing_credentials(plan),
    }
    return Page("compensation.html", values, live=True)


def start_compensation(visit: Visit) -> FormResult:
    """Starts undoing in the background, unless there are more effects than the page showed."""
    visit.backend.require(announce_compensation)
    selection, subject = _selection(visit)
    # A release that is still live makes more effects, which nobody has been shown.
    shown = field(visit.form, "effects", int) or 0
    now = visit.backend.call(plan_compensation, selection).count(*UndoStatus)
    if now > shown:
        hint = "Look again. If they keep coming, roll back or halt first."
        more = plural(now - shown, "more effect")
        raise Refused(f"there have been {more} since the page was drawn, so nothing was undone", hint=hint)
    steps = compensate(visit.with_code(), selection, checked_reason(visit.reason))
    visit.jobs.start(visit.session.token, visit.backend.agent, subject, steps)
    return FormResult(visit.url("compensation", **_query(selection)))


def stop_compensation(visit: Visit) -> FormResult:
    """Stops the undo after the compensation in flight."""
    visit.backend.require(announce_compensation)
    selection, subject = _selection(visit)
    visit.jobs.stop(visit.session.token, visit.backend.agent, subject)
    return FormResult(visit.url("compensation", **_query(selection)))


def _what_it_did(plan: RollbackPlan, request: RollbackRequest) -> str:
    revoked = ", ".join(plan.revoked)
    message = f"Rolled back: {plan.target} is active, and {revoked} can send nothing new."
    if request.in_flight == "drain":
        message = f"Rolled back: {plan.target} is active, and the unfinished runs of {revoked} drain."
    if plan.outgoing:
        old = ", ".join(plan.outgoing)
        message = f"Rolling back: {plan.target} is active, and {old} still sends until its workers are replaced."
    if plan.handed_over:
        message = f"Rolled back: {plan.target} is active. Requests in flight under {revoked} got a moment to finish."
    if plan.parked:
        message += f" {plural(plan.parked, 'run')} parked."
    return message + had_left(plan.on_the_wire)


def _rollback_in_force(visit: Visit) -> Event | None:
    """Returns the last rollback, unless a promotion has followed it."""
    latest = visit.backend.call(history, ("promoted", "rolled_back"), 1)
    return next((event for event in latest if event.kind == "rolled_back"), None)


def _may_run(visit: Visit) -> MayRun:
    return "readers" if visit.runs_code else "nothing"


def _request(visit: Visit) -> RollbackRequest:
    in_flight: Any = visit.query.get("in_flight", "replan")
    if in_flight not in get_args(InFlight):
        raise InvalidInput(f"unfinished runs can be told to {', '.join(get_args(InFlight))}")
    waive = tuple(visit.query.getlist("waive"))
    park, rolling = "park" in visit.query, "rolling" in visit.query
    return RollbackRequest(visit.query.get("release") or None, in_flight, waive, park, rolling=rolling)


def _options(request: RollbackRequest) -> dict[str, object]:
    return {name: getattr(request, name) for name in ("release", "in_flight", "waive", "park", "rolling")}


def _selection(visit: Visit) -> tuple[Selection, str]:
    if effect := field(visit.query, "effect", str):
        return visit.backend.call(plan_compensation, Selection(ids=(effect,))).selection, effect
    release = visit.backend.call(get_release, visit.query.get("release", "")).id
    return Selection(release), release


def _query(selection: Selection) -> dict[str, object]:
    return {"release": selection.release, "effect": selection.ids}
