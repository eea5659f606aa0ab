"""The timeline, one release with its evidence and gates, and two releases compared."""

from typing import Any

from starlette.responses import PlainTextResponse, Response

from backstay.control.diffs import diff_releases
from backstay.control.history import history
from backstay.control.mixes.matrix import Mix, matrix
from backstay.control.promotion.gates import WAIVABLE_GATES
from backstay.control.promotion.procedure import promote
from backstay.control.releases import list_releases, show_release
from backstay.control.report.incident import report_incident
from backstay.control.report.markdown import as_markdown
from backstay.core.canary import Scope
from backstay.core.errors import InvalidInput, Refused
from backstay.server.console.side_by_side import tables
from backstay.server.console.visit import Done, Page, Visit, field

_PAGE = 30
_MOST_MIXES_DRAWN = 64


def index(visit: Visit) -> Page:
    every = visit.backend.call(list_releases)[::-1]
    start = max(field(visit.query, "skip", int) or 0, 0)
    events = visit.backend.call(history, limit=_PAGE + 1, before=field(visit.query, "before", int))
    values = {
        "releases": every[start : start + _PAGE],
        "skip": start + _PAGE if len(every) > start + _PAGE else None,
        "events": events[:_PAGE],
        "before": events[_PAGE - 1].id if len(events) > _PAGE else None,
    }
    return Page("releases.html", values, live=True)


def show(visit: Visit) -> Page:
    release = visit.backend.call(show_release, visit.path["release"])
    is_active = release.id == visit.status.active
    # Whoever proposes a release names its parent, so a review compares it with what is really live.
    base = release.parent if is_active else visit.status.active or release.parent
    can_promote = visit.may("promote") and not is_active
    values = {
        "release": release,
        "promotion": visit.backend.call(promote, release.id, dry_run=True) if can_promote else None,
        "waivable": WAIVABLE_GATES,
    }
    return Page("release.html", values | (_diff(visit, base, release.id) if base else {"diff": None}))


def promote_release(visit: Visit) -> Done:
    """On the evidence that is on record. Gathering more would run the candidate's code."""
    visit.backend.require(promote)
    if visit.form.get("against", "") != (visit.status.active or ""):
        raise Refused(
            f"{visit.status.active} became active while you were reading, so nothing was promoted",
            hint="This page now compares with that release.",
        )
    scope = _scope(visit) if visit.form.get("to") == "canary" else None
    waive = tuple(visit.form.getlist("waive"))
    done = visit.backend.call(promote, visit.path["release"], waive, visit.reason or None, scope)
    what = f"the canary, on {done.scope.describe()}" if done.scope else "active"
    return Done(visit.url(), f"{done.release} is {what}{', and rolling out' if done.outgoing else ''}.")


def _scope(visit: Visit) -> Scope:
    try:
        first, *ramp = map(float, visit.form.get("ramp", "").replace("%", " ").replace(",", " ").split())
    except ValueError:
        raise InvalidInput("a canary needs its share of runs", hint="Write 5, or a ramp such as 5, 25, 100.") from None
    return Scope(percent=first, ramp=ramp)


def compare(visit: Visit) -> Page:
    diff = _diff(visit, visit.query.get("before", "").strip(), visit.query.get("after", "").strip())
    found = visit.backend.call(matrix, diff["diff"].before, diff["diff"].after)

    def taken(mix: Mix) -> list[bool]:
        return [source == found.second for source in mix.components.values()]

    # Of too many, those that something is known about come first.
    drawn = sorted(found.mixes, key=lambda mix: (not mix.release, sum(taken(mix))))[:_MOST_MIXES_DRAWN]
    drawn.sort(key=lambda mix: (sum(taken(mix)), [not each for each in taken(mix)]))
    return Page("compare.html", diff | {"matrix": found, "mixes": drawn})


def _diff(visit: Visit, before: str, after: str) -> dict[str, Any]:
    diff = visit.backend.call(diff_releases, before, after)
    return {"diff": diff, "tables": tables(diff.components)}


def report(visit: Visit) -> Response:
    return PlainTextResponse(as_markdown(visit.backend.call(report_incident, visit.path["release"]), None))
