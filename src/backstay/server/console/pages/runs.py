"""The list of runs, and one run's story."""

from backstay.control.runs import RunSummary, cancel_runs, list_runs, show_run, unblock_run, unpark_runs
from backstay.core.errors import Refused
from backstay.core.events import Search
from backstay.core.runs import RunStatus
from backstay.server.console.visit import FormResult, Page, Visit, field, last_event, list_page


def index(visit: Visit) -> Page:
    """Lists runs, newest first."""
    release, status = field(visit.query, "release", str), field(visit.query, "status", RunStatus)

    def fetch(search: Search, size: int, newest_first: bool, beyond: str | None) -> list[RunSummary]:
        last = visit.backend.call(show_run, beyond, 1).run if beyond else None
        return visit.backend.call(list_runs, release, status, size, newest_first, last, search)

    return list_page(visit, "runs.html", fetch, {"status": status, "release": release}, statuses=list(RunStatus))


def show(visit: Visit) -> Page:
    """Shows one run's turns and calls. Its id is in the query, since it may hold a slash."""
    story = visit.backend.call(show_run, _run(visit), before=field(visit.query, "earlier", str))
    return Page("run.html", {"story": story, "run": story.run}, live=True)


def cancel(visit: Visit) -> FormResult:
    """Cancels the run."""
    if not visit.backend.call(cancel_runs, (_run(visit),), reason=visit.reason):
        raise _too_late(visit, "this run was already cancelled", "runs_cancelled")
    return _done(visit, "Cancelled. What it had done still stands.")


def unblock(visit: Visit) -> FormResult:
    """Lifts the hold that the page showed, and no other."""
    visit.backend.require(unblock_run)
    try:
        visit.backend.call(unblock_run, _run(visit), visit.reason, visit.form.get("held_for", ""))
    except Refused:
        if visit.backend.call(show_run, _run(visit), 1).run.blocked:
            raise
        raise _too_late(visit, "this run's hold was already lifted", "run_unblocked") from None
    return _done(visit, "You lifted its hold.")


def unpark(visit: Visit) -> FormResult:
    """Unparks the run, if its release can read it."""
    visit.backend.require(unpark_runs)
    if (status := visit.backend.call(show_run, _run(visit), 1).run.status) != RunStatus.PARKED:
        if status == RunStatus.CANCELLED:
            raise _too_late(visit, "this run was cancelled", "runs_cancelled")
        raise _too_late(visit, "this run was already unparked", "runs_unparked")
    done = visit.backend.call(unpark_runs, (_run(visit),), visit.reason)
    for problem in done.refused.values():
        raise Refused(problem, hint=done.hint)
    return _done(visit, "You unparked it.")


def _too_late(visit: Visit, what: str, kind: str) -> Refused:
    return visit.too_late(what, last_event(visit.backend.call(show_run, _run(visit), 1).actions, kind))


def _run(visit: Visit) -> str:
    return visit.query.get("id", "")


def _done(visit: Visit, message: str) -> FormResult:
    return FormResult(visit.url("run", id=_run(visit)), message)
