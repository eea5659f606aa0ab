"""A rollback: its plan, and applying that plan or none."""

from typing import Any, NamedTuple, get_args

from msgspec.structs import replace

from backstay.control.history import history
from backstay.control.known_good import KNOWN_GOOD_PARTS
from backstay.control.releases import list_releases
from backstay.control.rollback.plan import Choice, Plan, Request
from backstay.control.rollback.procedure import apply_rollback, plan_rollback, roll_back
from backstay.control.rollback.target import choose_target
from backstay.control.takeover.rehearser import rehearsal_needs
from backstay.core.errors import InvalidInput, Refused
from backstay.core.release import InFlight
from backstay.core.wording import plural
from backstay.server.console.pages.overview import may_still_land
from backstay.server.console.visit import Done, Page, Visit


class _Proposal(NamedTuple):
    request: Request
    choice: Choice
    plan: Plan
    rehearses: bool
    """The target has readers or bridges, and this server can run them."""

    def terms(self) -> set[str]:
        """What an operator agrees to. Counts move all the time on a busy agent, so only their size is a term."""
        plan = self.plan
        lost = sum(move.count for move in plan.runs if move.becomes == "cancelled") + plan.parked
        return {
            f"to {plan.target} from {', '.join(self.choice.serving)}, revoking {', '.join(plan.revoked)}",
            *(f"{old} {'goes on' if old in plan.outgoing else 'stops'}" for old in plan.revoked),
            *(f"{check.name} {check.status}" for check in plan.checks if check.status != "passed"),
            *(f"sets aside {10**power} or more runs" for power in range(10) if lost >= 10**power),
        }


def show(visit: Visit) -> Page:
    request = _request(visit)
    values: dict[str, Any] = {
        "request": request,
        "options": _options(request),
        "parts": KNOWN_GOOD_PARTS,
        "targets": [each for each in visit.backend.call(list_releases)[::-1] if each.stage != "candidate"],
        "last": next(iter(visit.backend.call(history, ("rolled_back",), 1)), None),
    }
    try:
        return Page("rollback.html", values | {"proposal": _propose(visit, request), "nowhere": None})
    except Refused as refusal:
        return Page("rollback.html", values | {"proposal": None, "nowhere": refusal})


def rehearse(visit: Visit) -> Done:
    visit.backend.require(apply_rollback)
    request = _request(visit)
    proposal = _propose(visit, request)
    _rehearse(visit, proposal)
    return Done(visit.url("rollback", **_options(request)), f"Rehearsed {proposal.plan.target}. The plan is below.")


def apply(visit: Visit) -> Done:
    visit.backend.require(apply_rollback)
    request = _request(visit)
    proposal = _propose(visit, request)
    if request.park and proposal.rehearses:
        # Parking takes whatever the readers reject, so they speak before the plan is compared.
        _rehearse(visit, proposal)
        proposal = _propose(visit, request)
    if proposal.plan.done_already or not proposal.terms() <= set(visit.form.getlist("term")):
        raise Refused(
            "the plan changed while you were reading, so nothing was rolled back", hint="This is the new one."
        )
    if proposal.rehearses:
        plan = roll_back(visit.with_code(proposal.choice), proposal.request, visit.reason)
    else:
        plan = visit.backend.call(apply_rollback, proposal.request, proposal.choice, visit.reason)
    if not plan.applied:
        return Done(visit.url(), f"{plan.target} was active already: {plan.done_already}.")
    message = f"Rolled back: {plan.target} is active, and {', '.join(plan.revoked)} can send nothing new."
    if request.in_flight == "drain":
        message = f"Rolled back: {plan.target} is active, and the unfinished runs of {', '.join(plan.revoked)} drain."
    if plan.outgoing:
        old = ", ".join(plan.outgoing)
        message = f"Rolling back: {plan.target} is active, and {old} still sends until its workers are replaced."
    if plan.parked:
        message += f" {plural(plan.parked, 'run')} parked."
    message += may_still_land(plan.on_the_wire)
    release = plan.effects[0].release if plan.effects else plan.revoked[-1]
    return Done(visit.url("compensation", release=release), message)


def _request(visit: Visit) -> Request:
    in_flight: Any = visit.query.get("in_flight", "replan")
    if in_flight not in get_args(InFlight):
        raise InvalidInput(f"unfinished runs can be told to {', '.join(get_args(InFlight))}")
    waive = tuple(visit.query.getlist("waive"))
    park, rolling = "park" in visit.query, "rolling" in visit.query
    return Request(visit.query.get("release") or None, in_flight, waive, park, rolling=rolling)


def _options(request: Request) -> dict[str, object]:
    return {
        "release": request.release,
        "in_flight": request.in_flight,
        "waive": request.waive,
        "park": request.park,
        "rolling": request.rolling,
    }


def _propose(visit: Visit, request: Request) -> _Proposal:
    choice = visit.backend.call(choose_target, request)
    needs = visit.backend.call(rehearsal_needs, choice.target)
    # State outside Backstay is on the workers' machines. A check of it here would replace a real result with none.
    can_run = visit.runs_code and not (needs.outside or choice.unvalidated)
    rehearses = can_run and bool(needs.readers or needs.bridges)
    plan = visit.backend.call(plan_rollback, replace(request, unread="defer") if rehearses else request, choice)
    return _Proposal(replace(request, release=choice.target), choice, plan, rehearses)


def _rehearse(visit: Visit, proposal: _Proposal) -> None:
    if not proposal.rehearses:
        target = proposal.plan.target
        raise Refused(f"{target} can't be rehearsed on this server", hint=f"Run `backstay rehearse {target}`.")
    roll_back(visit.with_code(proposal.choice), proposal.request, dry_run=True)
