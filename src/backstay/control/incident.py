"""Reports an incident from the ledger, as a record and as Markdown in which users' text stays in code spans."""

import math
import time
from collections.abc import Iterator
from itertools import starmap
from typing import Any, Literal, NamedTuple

import msgspec

from backstay.control.compensation.plan import CompensationPlan, Item, items_of, plan_of
from backstay.control.deadlines import apply_deadlines
from backstay.control.health.counting import count_new
from backstay.control.health.report import TOOL_HEADERS, ReleaseHealth, of_releases, release_rows, tool_rows
from backstay.control.markdown import code, table
from backstay.control.verification import Verification
from backstay.core.events import Event
from backstay.core.mixes import changed_components
from backstay.core.record import Record
from backstay.core.release import Release
from backstay.core.snapshot import CanaryScope
from backstay.core.undoing import Selection, UndoStatus
from backstay.core.wording import plural
from backstay.engine.operations import Context, Role, operation
from backstay.store import compensations, events

MOST_LISTED = 50
_MOST_EVENTS = 200
_COUNTING_SECONDS = 10.0
_OF_A_RELEASE = (
    "release_created",
    "evidence",
    "promoted",
    "canary_verdict",
    "health_verdict",
    "health_accepted",
    "rolled_back",
    "retired",
    "drift",
    "compensation_started",
)
_OF_THE_AGENT = ("halted", "resumed", "policy_set", "bridge_added", "state_restored", "erasure")

Answer = Literal["yes", "partly", "no", "not needed"]
_NOT_SHOWN = ("epoch", "digest", "store_time", "since", "checks", "reason", "differences")
_FOLLOWED_BY_THE_RELEASE = (
    "release_created",
    "promoted",
    "canary_verdict",
    "rolled_back",
    "retired",
    "drift",
    "health_verdict",
    "health_accepted",
)
_HAPPENINGS = {
    "release_created": "Created",
    "promoted": "Promoted",
    "rolled_back": "Rolled back to",
    "canary_verdict": "Judged the canary",
    "health_verdict": "Judged",
    "health_accepted": "Accepted the health of",
    "bridge_added": "Added a bridge",
    "retired": "Retired",
    "drift": "Drift in",
    "halted": "Halted all writes",
    "resumed": "Resumed writes",
    "policy_set": "Set the policy",
    "state_restored": "Restored state",
    "erasure": "Erased payloads",
    "compensation_started": "Began to undo effects",
}


class Incident(Record, frozen=True):
    """What a release did, and what was done about it. A rollback, a restore and an undo are separate findings."""

    agent: str
    release: str
    digest: str
    written_at: float
    rolled_back: Answer
    state_restored: Answer
    effects_undone: Answer
    replaced: str | None
    """The release that was active before it."""
    changed: list[str]
    promotion: Event | None
    """What last put it into service."""
    departure: Event | None
    """What took it out of service after that."""
    restores: list[Event]
    effects: CompensationPlan
    closed: list[Item]
    """The first few."""
    timeline: list[Event]
    events_left_out: int
    health: list[ReleaseHealth] = []
    """Its own, and that of the release that it replaced."""


class _Service(NamedTuple):
    """A release's latest period in service, with the events that concern it."""

    timeline: list[Event]
    promotion: Event | None = None
    departure: Event | None = None
    replaced: str | None = None


@operation(Role.VIEWER)
def report_incident(context: Context, release: str) -> Incident:
    """What a release did, and what has been done about it."""
    apply_deadlines(context)
    count_new(context, _COUNTING_SECONDS)
    with context.read() as tx:
        found = context.catalog.release(tx, release)
        service = _service_of(found, events.of_agent(tx, (*_OF_A_RELEASE, *_OF_THE_AGENT)))
        restores = [event for event in service.timeline if event.kind == "state_restored"]
        before = context.catalog.release(tx, service.replaced).spec if service.replaced else None
        plan = plan_of(tx, context.catalog, Selection(found.id), MOST_LISTED)
        return Incident(
            agent=context.agent,
            release=found.id,
            digest=found.digest,
            written_at=tx.now,
            rolled_back=_rolled_back(service),
            state_restored="yes" if restores else "no",
            effects_undone=_undone(plan),
            replaced=service.replaced,
            changed=changed_components(before, found.spec) if before else [],
            promotion=service.promotion,
            departure=service.departure,
            restores=restores[-MOST_LISTED:],
            effects=plan,
            closed=items_of(
                tx, context.catalog, compensations.page_of_items(tx, "closed", found.id, None, MOST_LISTED)
            ),
            timeline=service.timeline[-_MOST_EVENTS:],
            events_left_out=max(len(service.timeline) - _MOST_EVENTS, 0),
            health=[each for each in of_releases(tx) if each.release in (found.id, service.replaced)],
        )


def _service_of(release: Release, history: list[Event]) -> _Service:
    arrivals = [event for event in history if _puts_in(event) == release.id]
    if not arrivals:
        return _Service([event for event in history if _concerns(event, release)])
    first, last = arrivals[0], arrivals[-1]
    departures = [event for event in history if _takes_out(event, release.id)]
    # A canary's steps, and a rollback that only ends another's canary, are one spell of service.
    last_spell_after = max((event.id for event in departures if event.id < last.id), default=0)
    promotion = next(event for event in arrivals if event.id > last_spell_after)
    since = [event for event in departures if event.id > promotion.id]
    # A release that was left to drain can still be rolled back from.
    departure = next((event for event in since if event.kind == "rolled_back"), since[0] if since else None)
    # What the operators did after the next promotion belongs to that release's report.
    next_promotions = (
        event.id for event in history if departure and event.id > departure.id and event.kind == "promoted"
    )
    end = next(next_promotions, math.inf)
    timeline = [
        event
        for event in history
        if event is departure or _concerns(event, release) or (first.id < event.id < end and _is_general(event))
    ]
    active_before = [_puts_in(event) for event in history if event.id < first.id and _makes_active(event)]
    return _Service(timeline, promotion, departure, active_before[-1] if active_before else None)


def _rolled_back(service: _Service) -> Answer:
    if service.promotion is None:
        return "not needed"
    return "yes" if service.departure and service.departure.kind == "rolled_back" else "no"


def _puts_in(event: Event) -> str | None:
    return event.facts["release"] if event.kind in ("promoted", "rolled_back") else None


def _makes_active(event: Event) -> bool:
    return _puts_in(event) is not None and event.facts.get("stage", "active") == "active"


def _takes_out(event: Event, release: str) -> bool:
    if event.kind == "rolled_back":
        return release in event.facts["revoked"]
    if event.kind == "promoted":
        return _makes_active(event) and event.facts["release"] != release
    return event.kind == "retired" and event.facts["release"] == release


def _concerns(event: Event, release: Release) -> bool:
    if event.kind == "evidence":
        return bool(event.facts["digest"] == release.digest)
    if event.kind == "promoted" and _makes_active(event) and event.facts.get("previous") == release.id:
        return True
    return event.facts.get("release") == release.id or (event.kind != "promoted" and _takes_out(event, release.id))


def _is_general(event: Event) -> bool:
    return event.kind in _OF_THE_AGENT or (event.kind == "compensation_started" and not event.facts["release"])


def _undone(plan: CompensationPlan) -> Answer:
    undone = plan.count(UndoStatus.UNDONE)
    if not plan.counts:
        return "not needed"
    return "yes" if undone == sum(plan.counts.values()) else "partly" if undone else "no"


def as_markdown(incident: Incident, verification: Verification | None) -> str:
    """Returns the incident report. `verification` is None if the ledger was not verified."""
    return "\n\n".join(_blocks(incident, verification)) + "\n"


def _blocks(incident: Incident, verification: Verification | None) -> Iterator[str]:
    yield f"# Incident report: {code(incident.agent)} {incident.release}"
    yield f"Written from the ledger at {_when(incident.written_at)}. {_integrity(verification)}"
    changed = ", ".join(map(code, incident.changed))
    since = f" It replaced {incident.replaced}, and changed {changed}." if incident.replaced else ""
    yield f"{incident.release} is {code(incident.digest)}.{since}"
    yield "## Findings"
    yield "Each stands alone: none of them implies another."
    yield "\n".join(
        (
            f"1. **Release rolled back: {incident.rolled_back}.** {_about_the_release(incident)}",
            f"2. **State restored: {incident.state_restored}.** {_about_state(incident)}",
            f"3. **Effects undone: {incident.effects_undone}.** {_about_effects(incident)}",
        )
    )
    yield from _health(incident)
    yield from _effects(incident)
    yield "## Timeline"
    if incident.events_left_out:
        yield f"{plural(incident.events_left_out, 'earlier event')} left out; `backstay ledger export` has them."
    rows = [(_when(e.at), code(e.actor), _happening(e), code(e.facts.get("reason"))) for e in incident.timeline]
    yield table(("When", "Who", "What", "Why"), rows)


def _integrity(verification: Verification | None) -> str:
    if verification is None:
        return "The ledger was not verified."
    if verification.ok:
        return f"Its {plural(verification.events, 'event')} verify, up to the head {code(verification.head)}."
    return f"**The ledger does not verify, so this report can't be trusted:** {code(verification.problems[0])}"


def _about_the_release(incident: Incident) -> str:
    promotion, departure = incident.promotion, incident.departure
    if promotion is None:
        return f"{incident.release} was never put into service."
    if departure is None:
        return f"{incident.release} has been in service since {_when(promotion.at)}."
    did = {
        "rolled_back": f"rolled back to {departure.facts['release']}",
        "promoted": f"replaced it by promoting {departure.facts['release']}",
        "retired": "retired it",
    }[departure.kind]
    waived = f" Waived: {code(departure.facts['waived'])}." if departure.facts.get("waived") else ""
    rollout = ""
    if incident.release in departure.facts.get("outgoing", ()):
        ends = (event for event in incident.timeline if event.id > departure.id and _stops(event, incident.release))
        until = f"until {_when(end.at)}" if (end := next(ends, None)) else "and still do"
        rollout = f" It was a rollout: the workers of {incident.release} went on serving {until}."
    return (
        f"{code(departure.actor)} {did} at {_when(departure.at)}, "
        f"after {_duration(departure.at - promotion.at)} in service.{rollout}{waived}"
    )


def _stops(event: Event, release: str) -> bool:
    """Returns whether this event, which follows the start of a rollout, ended the outgoing release's service."""
    if event.kind == "retired":
        return bool(event.facts["release"] == release)
    return event.kind in ("promoted", "rolled_back") and release not in event.facts.get("outgoing", ())


def _about_state(incident: Incident) -> str:
    if not incident.restores:
        return f"The ledger has no restore, so nothing took back what {incident.release} saved."
    return " ".join(f"By {code(event.actor)} at {_when(event.at)}{_facts(event)}." for event in incident.restores)


def _about_effects(incident: Incident) -> str:
    counts = incident.effects.counts
    if not counts:
        return f"{incident.release} changed nothing outside."
    return f"Of {plural(sum(counts.values()), 'effect')}: {_counts(counts)}."


def _counts(counts: dict[UndoStatus, int]) -> str:
    return ", ".join(f"{count:,} {standing.words}" for standing, count in reversed(counts.items()))


def _health(incident: Incident) -> Iterator[str]:
    if not any(each.runs for each in incident.health):
        return
    yield "## Health"
    rows = [(code(name) if name.startswith("sum of") else name, *row) for name, *row in release_rows(incident.health)]
    yield table(("", *(each.release for each in incident.health)), rows)
    if tools := [(release, code(tool), *row) for release, tool, *row in tool_rows(incident.health)]:
        yield table([header.capitalize() for header in TOOL_HEADERS], tools)


def _effects(incident: Incident) -> Iterator[str]:
    plan = incident.effects
    if plan.tools:
        yield "## Effects"
        yield table(
            ("Tool", "Owner", "Compensator", "Effects"),
            [(code(t.tool), code(t.owner), code(t.compensator), _counts(t.counts)) for t in plan.tools],
        )
    if standing := sum(plan.counts.values()) - plan.count(UndoStatus.UNDONE, UndoStatus.CLOSED):
        left = [one for one in plan.newest if one.standing != UndoStatus.CLOSED]
        yield "### Still to be dealt with"
        rows = [
            (
                code(one.effect.id),
                code(one.effect.run),
                code(one.effect.tool),
                "erased" if one.effect.erased else code(one.effect.args),
                one.standing.words,
                code((one.compensation or one.effect).reason or one.effect.receipt),
            )
            for one in left
        ]
        yield table(("Effect", "Run", "Tool", "Arguments", "Standing", "Receipt or reason"), rows)
        if standing > len(left):
            yield f"And {standing - len(left):,} more: `backstay effects --release {incident.release} --json`."
    if incident.closed:
        yield "### Closed with a note"
        yield table(
            ("Effect", "Tool", "Closed", "By", "Note"),
            [(code(i.id), code(i.effect.tool), _when(i.since), code(i.by), code(i.note)) for i in incident.closed],
        )
        if (more := plan.count(UndoStatus.CLOSED) - len(incident.closed)) > 0:
            yield f"And {more:,} more: `backstay items list --closed --json`."


def _happening(event: Event) -> str:
    facts = event.facts
    if event.kind == "evidence":
        name = f" {code(facts['name'])}" if facts["name"] not in ("", facts["kind"]) else ""
        summary = facts["summary"] if isinstance(facts["summary"], dict) else {}
        shown = ("passed", "withdrawn")
        counts = {key: value for key, value in summary.items() if key in shown or (isinstance(value, int) and value)}
        return f"Recorded {code(facts['kind'])}{name}{_listed(counts)}"
    if event.kind in _FOLLOWED_BY_THE_RELEASE:
        return f"{_HAPPENINGS[event.kind]} {facts['release']}{_facts(event, 'release')}"
    return f"{_HAPPENINGS[event.kind]}{_facts(event)}"


def _facts(event: Event, *said: str) -> str:
    shown = {key: value for key, value in event.facts.items() if value and key not in (*_NOT_SHOWN, *said)}
    if "scope" in shown:
        shown["scope"] = msgspec.convert(shown["scope"], CanaryScope).describe()
    return _listed(shown)


def _listed(facts: dict[str, Any]) -> str:
    def words(key: str, value: Any) -> str:
        if value is True:
            return key
        return f"{key} {', '.join(map(str, value)) if isinstance(value, list) else value}"

    return f": {code('; '.join(starmap(words, facts.items())))}" if facts else ""


def _when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%SZ", time.gmtime(seconds))


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"
