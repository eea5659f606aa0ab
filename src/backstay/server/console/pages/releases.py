"""The timeline, one release with its evidence and gates, and two releases compared."""

from typing import Any

from msgspec.structs import replace
from starlette.responses import PlainTextResponse, Response

from backstay.control.bisection import Mix, matrix
from backstay.control.incident import as_markdown, report_incident
from backstay.control.promotion import NAMED_SCOPES, WAIVABLE_GATES, promote, review_promotion
from backstay.control.releases import diff_releases, list_releases, show_release
from backstay.control.status import history
from backstay.core.errors import InvalidInput, Refused
from backstay.core.snapshot import CanaryScope
from backstay.server.console.side_by_side import tables
from backstay.server.console.visit import FormResult, Page, Visit, field

_TIMELINE_PAGE = 30
_MOST_MIXES_DRAWN = 64


def index(visit: Visit) -> Page:
    """Lists the releases, beside the agent's timeline."""
    every = visit.backend.call(list_releases)[::-1]
    start = max(field(visit.query, "skip", int) or 0, 0)
    events = visit.backend.call(history, limit=_TIMELINE_PAGE + 1, before=field(visit.query, "before", int))
    values = {
        "releases": every[start : start + _TIMELINE_PAGE],
        "skip": start + _TIMELINE_PAGE if len(every) > start + _TIMELINE_PAGE else None,
        "events": events[:_TIMELINE_PAGE],
        "before": events[_TIMELINE_PAGE - 1].id if len(events) > _TIMELINE_PAGE else None,
    }
    return Page("releases.html", values, live=True)


def show(visit: Visit) -> Page:
    """Shows a release with its diff, evidence and gates.

    The gates are read first, so that nothing on the page is older than what its form says was reviewed.
    """
    promotion = visit.backend.call(review_promotion, visit.path["release"])
    release = visit.backend.call(show_release, promotion.release)
    # Whoever proposes a release names its parent, so a review compares it with what is really live.
    base = release.parent if release.id == promotion.previous else promotion.previous or release.parent
    values = {
        "release": release,
        "promotion": promotion,
        "waivable": WAIVABLE_GATES,
        # A waiver that was given for other evidence has to be given again.
        "waived": visit.form.getlist("waive") if _reviewed(visit) == promotion.basis else [],
    }
    return Page("release.html", values | (_diff(visit, base, release.id) if base else {"diff": None}))


def promote_release(visit: Visit) -> FormResult:
    """Promotes a release on the evidence that is on record, since gathering more would run a candidate's code."""
    visit.backend.require(promote)
    release, waive = visit.path["release"], tuple(visit.form.getlist("waive"))
    scope = _scope(visit) if visit.form.get("to") == "canary" else None
    if visit.status.active == release:
        changes = visit.backend.call(history, ("promoted", "rolled_back"))
        who = next((each.actor for each in changes if each.facts["release"] == release), "someone")
        raise Refused(f"{release} is active already: {who} made it so", hint="Nothing more was changed.")
    done = visit.backend.call(promote, release, waive, visit.reason or None, scope, reviewed=_reviewed(visit))
    what = f"the canary, on {done.scope.describe()}" if done.scope else "active"
    return FormResult(visit.url(), f"{done.release} is {what}{', and rolling out' if done.outgoing else ''}.")


def _reviewed(visit: Visit) -> dict[str, str]:
    return dict(text.partition("=")[::2] for text in visit.form.getlist("reviewed"))


def _scope(visit: Visit) -> CanaryScope:
    """Returns the canary's scope. It keeps its tenants, workers and workspaces unless the form says not to."""
    kept = visit.status.scope if "keep" in visit.form and visit.status.canary == visit.path["release"] else None
    try:
        steps = [float(step) for step in visit.form.get("ramp", "").replace("%", " ").replace(",", " ").split()]
    except ValueError:
        steps = None
    if steps is None or not (steps or kept):
        raise InvalidInput("a canary needs its share of runs", hint="Write 5, or a ramp such as 5, 25, 100.")
    scope = replace(kept or CanaryScope(), percent=steps[0] if steps else 0, ramp=steps[1:])
    if not any(getattr(scope, name) for name in ("percent", *NAMED_SCOPES)):
        raise InvalidInput("a canary's share of runs must be above 0%")
    return scope


def compare(visit: Visit) -> Page:
    """Shows the diff of two releases, and the ways to mix them."""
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
    """Returns a release's incident report as Markdown."""
    return PlainTextResponse(as_markdown(visit.backend.call(report_incident, visit.path["release"]), None))
