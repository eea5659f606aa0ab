"""An agent's overview, and the halt switch that is on every page."""

import shlex
from collections.abc import Sized

from starlette.responses import Response

from backstay.control.compensation.plan import CompensationPlan, plan_compensation
from backstay.control.effects import list_effects
from backstay.control.halting import halt, resume
from backstay.control.health.actions import accept_health
from backstay.control.health.report import health, release_rows
from backstay.control.health.verdicts import ActiveReport, CanaryReport
from backstay.control.releases import show_release
from backstay.control.status import Attention, history
from backstay.core.calls import Outcome
from backstay.core.errors import Refused
from backstay.core.undoing import Selection, UndoStatus
from backstay.core.wording import plural
from backstay.engine.operations import Backend
from backstay.server.console import browser
from backstay.server.console.charts import trend_charts, writes_chart
from backstay.server.console.visit import FormResult, Page, Visit, field

_CHANGES = ("promoted", "rolled_back")
_LATEST = 6
_MOST_REVOKED = 3
_PERIODS = {"1h": 3600, "24h": 86400, "30d": 30 * 86400}


def show(visit: Visit) -> Page:
    """Shows what needs a person, how the live releases are doing, and what has changed lately."""
    status, call = visit.status, visit.backend.call
    period = next((name for name in _PERIODS if name == visit.query.get("last")), "1h")
    found, changes = call(health, timeline=_PERIODS[period]), call(history, _CHANGES)
    # The release before the active one, or the one that was rolled back from, is what to compare it with.
    arrivals = (each.facts for each in changes if each.facts["release"] == status.active)
    before = next((facts["previous"] for facts in arrivals if facts.get("previous") not in (None, status.active)), None)
    compared = [each for each in found.releases if each.stage != "retired" or each.release == before]
    reports = [report for report in (status.active_verdict, status.verdict) if report]
    values = {
        "needs": needs_a_person(visit),
        "standing": still_standing(visit.backend),
        "verdicts": [(report, _differences(report)) for report in reports],
        "compared": compared,
        "figures": [row for row in release_rows(compared) if set(row[1:]) - {"0", "-"}],
        "is_counted": found.is_complete,
        "chart": writes_chart(found.timeline, changes),
        "period": period,
        "periods": _PERIODS,
        "releases": [call(show_release, release) for release in (status.active, status.canary) if release],
        "charts": trend_charts(status.verdict) if status.verdict else [],
        "events": call(history, limit=_LATEST),
        "effects": call(list_effects, limit=_LATEST),
    }
    return Page("overview.html", values, live=True)


def accept(visit: Visit) -> FormResult:
    """Accepts only the differences that the page showed."""
    visit.backend.require(accept_health)
    release = visit.form.get("release", "")
    try:
        visit.backend.call(accept_health, release, visit.reason, tuple(visit.form.getlist("shown")))
    except Refused:
        reports = (visit.status.active_verdict, visit.status.verdict)
        if not any(each and each.release == release and _differences(each) for each in reports):
            for event in visit.backend.call(history, ("health_accepted", "promoted", "rolled_back"), 1):
                if event.kind == "health_accepted" and event.facts["release"] == release:
                    raise visit.too_late(f"what changed in {release} was already accepted", event) from None
        raise
    return FormResult(visit.url(), f"You accepted what had changed in {release}.")


def pulse(visit: Visit) -> Page | Response:
    """Returns only the header, for live updates of a `page` that is not live. A browser is redirected to that page."""
    page = visit.query.get("page") or visit.url()
    return Page("base.html", {"here": page}) if visit.is_poll else browser.redirect(page)


def halt_writes(visit: Visit) -> FormResult:
    """Halts all writes, and returns to the page that the form was on."""
    done = visit.backend.call(halt, visit.reason)
    what = "Halted." if done.earlier is None else "It was halted already, and the earlier reason is kept."
    return FormResult(
        visit.form.get("next") or visit.url(), f"{what} No new write will be sent.{had_left(done.on_the_wire)}"
    )


def resume_writes(visit: Visit) -> FormResult:
    """Lifts the halt that the page showed, and no later one."""
    done = visit.backend.call(resume, visit.reason, shown=field(visit.form, "halt", int) or 0)
    what = "Resumed. Writes are sent again."
    if done.earlier is None:
        by = "".join(f", by {event.actor}" for event in visit.backend.call(history, ("resumed",), 1))
        what = f"Writes had been resumed already{by}."
    return FormResult(visit.form.get("next") or visit.url(), what)


def had_left(on_the_wire: Sized) -> str:
    """Returns a sentence about the requests that it was too late to stop, if there are any."""
    return f" {plural(len(on_the_wire), 'request')} had already left." if on_the_wire else ""


def needs_a_person(visit: Visit) -> list[tuple[Attention, tuple[str, str] | None]]:
    """Returns what needs a person, each with a link. A halt is left out, since every page shows it."""
    items = [item for item in visit.status.attention if item.command != "backstay resume"]
    return [(item, _link_for(visit, item.command)) for item in items]


def _link_for(visit: Visit, command: str) -> tuple[str, str] | None:
    """Returns the label and address of the page that does what the command would, if there is one."""
    if command.startswith("backstay runs unblock "):
        return "See the run", visit.url("run", id=shlex.split(command)[3])
    match command.split()[1:]:
        case ["reconcile"]:
            return "Settle", visit.url("unknown")
        case ["effects", "--outcome", Outcome.AWAITING_APPROVAL]:
            return "Review", visit.url("approvals")
        case ["effects", "--outcome", outcome]:
            return "See them", visit.url("effects", outcome=outcome)
        case ["items", "list"]:
            return "Open items", visit.url("items")
        case ["why", effect]:
            return "Settle", visit.url("effects", effect)
        case ["accept", release, *_]:
            return "Compare", f"{visit.url()}#verdict-{release}"
        case ["promote" | "validate", release, *_]:
            return f"Review {release}", visit.url("releases", release)
        case ["rollback", *options]:
            return "Plan a rollback", visit.url("rollback", rolling="--rolling" in options)
        case ["watch", "--once"]:
            return "End the canary", visit.url("rollback")
    return None


def still_standing(backend: Backend) -> list[CompensationPlan]:
    """Returns the compensation plans of the latest revoked releases, where something is left to undo."""
    revoked: dict[str, bool] = {}
    for event in backend.call(history, _CHANGES):
        revoked.setdefault(event.facts["release"], False)
        for release in event.facts.get("revoked", ()):
            revoked.setdefault(release, True)
    latest = [release for release, is_revoked in revoked.items() if is_revoked][:_MOST_REVOKED]
    plans = (backend.call(plan_compensation, Selection(release)) for release in latest)
    return [plan for plan in plans if plan.counts.keys() - {UndoStatus.UNDONE, UndoStatus.CLOSED}]


def _differences(report: ActiveReport | CanaryReport) -> list[str]:
    """Returns the names of what an operator who accepts this verdict accepts."""
    worse = [measure.name for measure in report.measures if measure.verdict == "worse"]
    return [*worse, *(rate.name for rate in report.rates if rate.changed)]
