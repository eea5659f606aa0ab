"""The list of runs, and one run's story."""

from backstay.control.runs import RunSummary, cancel_runs, list_runs, show_run, unblock_run, unpark_runs
from backstay.core.errors import Refused
from backstay.core.runs import RunStatus
from backstay.server.console.visit import Done, Page, Visit, field, listing, search_of


def index(visit: Visit) -> Page:
    """A search stands still, since it may read the whole ledger."""
    release, status = field(visit.query, "release", str), field(visit.query, "status", RunStatus)
    search, typed = search_of(visit)

    def fetch(size: int, newest_first: bool, beyond: str | None) -> list[RunSummary]:
        last = visit.backend.call(show_run, beyond, 1).run if beyond else None
        return visit.backend.call(list_runs, release, status, size, newest_first, last, search)

    filters = {"status": status, "release": release} | typed
    values = {"found": listing(visit, fetch), "filters": filters, "statuses": list(RunStatus)}
    return Page("runs.html", values, live=not any(typed.values()))


def show(visit: Visit) -> Page:
    """The run's id is in the query, since it may hold a slash."""
    story = visit.backend.call(show_run, _run(visit), before=field(visit.query, "earlier", str))
    return Page("run.html", {"story": story, "run": story.run}, live=True)


def cancel(visit: Visit) -> Done:
    if not visit.backend.call(cancel_runs, (_run(visit),), reason=visit.reason):
        raise Refused("this run had been cancelled already")
    return _done(visit, "Cancelled. What it had done still stands.")


def unblock(visit: Visit) -> Done:
    visit.backend.call(unblock_run, _run(visit), visit.reason, visit.form.get("held_for", ""))
    return _done(visit, "You lifted its hold.")


def unpark(visit: Visit) -> Done:
    done = visit.backend.call(unpark_runs, (_run(visit),), visit.reason)
    for problem in done.refused.values():
        raise Refused(problem, hint=done.hint)
    return _done(visit, "You brought it back.")


def _run(visit: Visit) -> str:
    return visit.query.get("id", "")


def _done(visit: Visit, message: str) -> Done:
    return Done(visit.url("run", id=_run(visit)), message)
