"""What needs a person, what is live, and the halt switch."""

from collections.abc import Sized

from backstay.control.effects import list_effects
from backstay.control.halting import halt, resume
from backstay.control.history import history
from backstay.control.releases import show_release
from backstay.control.status import Attention
from backstay.core.calls import Outcome
from backstay.core.wording import plural
from backstay.server.console.trend import charts
from backstay.server.console.visit import Done, Page, Visit

_LATEST = 6


def show(visit: Visit) -> Page:
    status, call = visit.status, visit.backend.call
    values = {
        "needs": needs_a_person(visit),
        "releases": [call(show_release, release) for release in (status.active, status.canary) if release],
        "charts": charts(status.verdict) if status.verdict else [],
        "events": call(history, limit=_LATEST),
        "effects": call(list_effects, limit=_LATEST),
    }
    return Page("overview.html", values, live=True)


def needs_a_person(visit: Visit) -> list[tuple[Attention, tuple[str, str] | None]]:
    """Less a halt, which every page shows anyway."""
    items = [item for item in visit.status.attention if item.command != "backstay resume"]
    return [(item, _way_to(visit, item.command)) for item in items]


def _way_to(visit: Visit, command: str) -> tuple[str, str] | None:
    """The page that does what the command would, if there is one."""
    match command.split()[1:]:
        case ["reconcile"]:
            return "Settle", visit.url("effects", outcome=Outcome.UNKNOWN)
        case ["effects", "--outcome", outcome]:
            return "Review", visit.url("effects", outcome=outcome)
        case ["items", "list"]:
            return "Open items", visit.url("items")
        case ["why", effect]:
            return "Settle", visit.url("effects", effect)
        case ["promote" | "validate", release, *_]:
            return f"Review {release}", visit.url("releases", release)
        case ["rollback", "--rolling", *_]:
            return "Go back", visit.url("rollback", rolling=True)
        case ["watch", "--once"]:
            return "End the canary", visit.url("rollback")
    return None


def pulse(visit: Visit) -> Page:
    """Only the bar, for the pages that otherwise stand still."""
    return Page("base.html", {})


def halt_writes(visit: Visit) -> Done:
    sent = visit.backend.call(halt, visit.reason).on_the_wire
    return Done(visit.form.get("next") or visit.url(), f"Halted. No new write will be sent.{may_still_land(sent)}")


def may_still_land(on_the_wire: Sized) -> str:
    return f" {plural(len(on_the_wire), 'request')} left before that, and may still land." if on_the_wire else ""


def resume_writes(visit: Visit) -> Done:
    visit.backend.call(resume, visit.reason)
    return Done(visit.form.get("next") or visit.url(), "Resumed. Writes are sent again.")
