"""A rollback: its plan, and applying that plan or none."""

from typing import Any, get_args

from msgspec.structs import replace

from backstay.control.history import history
from backstay.control.known_good import KNOWN_GOOD_PARTS
from backstay.control.releases import list_releases
from backstay.control.rollback.plan import MayRun, Plan, Request
from backstay.control.rollback.procedure import apply_rollback, preview_rollback, roll_back
from backstay.core.errors import InvalidInput, Refused
from backstay.core.events import Event
from backstay.core.release import InFlight
from backstay.core.wording import plural
from backstay.server.console.pages.halting import had_left
from backstay.server.console.visit import Done, Page, Visit


def show(visit: Visit) -> Page:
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


def rehearse(visit: Visit) -> Done:
    visit.backend.require(apply_rollback)
    request = _request(visit)
    plan, rehearses = preview_rollback(visit.backend, request, _may_run(visit))
    if not rehearses:
        hint = f"Run `backstay rehearse {plan.target}`."
        raise Refused(f"{plan.target} can't be rehearsed on this server", hint=hint)
    roll_back(visit.with_code(), replace(request, release=plan.target), dry_run=True, may_run=_may_run(visit))
    return Done(visit.url("rollback", **_options(request)), f"Rehearsed {plan.target}. The plan is below.")


def apply(visit: Visit) -> Done:
    """It names the target that was shown, so a late confirmation goes no step further back."""
    visit.backend.require(apply_rollback)
    request = replace(_request(visit), release=visit.form.get("target"), confirmed=tuple(visit.form.getlist("term")))
    plan = roll_back(visit.with_code(), request, visit.reason, may_run=_may_run(visit))
    if plan.applied:
        release = plan.effects[0].release if plan.effects else plan.revoked[-1]
        return Done(visit.url("compensation", release=release), _what_it_did(plan, request))
    last = _rollback_in_force(visit)
    if last and last.facts["release"] == plan.target:
        message = f"Already rolled back to {plan.target}, by {last.actor}. Nothing more was changed."
        return Done(visit.url("compensation", release=last.facts["revoked"][-1]), message)
    return Done(visit.url(), f"{plan.target} was active already: {plan.done_already}.")


def _what_it_did(plan: Plan, request: Request) -> str:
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


def _request(visit: Visit) -> Request:
    in_flight: Any = visit.query.get("in_flight", "replan")
    if in_flight not in get_args(InFlight):
        raise InvalidInput(f"unfinished runs can be told to {', '.join(get_args(InFlight))}")
    waive = tuple(visit.query.getlist("waive"))
    park, rolling = "park" in visit.query, "rolling" in visit.query
    return Request(visit.query.get("release") or None, in_flight, waive, park, rolling=rolling)


def _options(request: Request) -> dict[str, object]:
    return {name: getattr(request, name) for name in ("release", "in_flight", "waive", "park", "rolling")}
