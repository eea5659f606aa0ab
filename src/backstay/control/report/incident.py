"""An incident, as the ledger tells it. A rollback, a restore and compensation are three separate findings."""

import math
from typing import Literal, NamedTuple

from backstay.control.compensation.items import Item, items_of
from backstay.control.compensation.ledger import CompensationPlan, plan_of
from backstay.control.health.counting import count_new
from backstay.control.health.report import ReleaseHealth, of_releases
from backstay.control.upkeep import apply_deadlines
from backstay.core.events import Event
from backstay.core.mixes import changed_components
from backstay.core.record import Record
from backstay.core.release import Release
from backstay.core.undoing import Selection, Standing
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


class Incident(Record, frozen=True):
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
        story = _service_of(found, events.of_agent(tx, (*_OF_A_RELEASE, *_OF_THE_AGENT)))
        restores = [event for event in story.timeline if event.kind == "state_restored"]
        before = context.catalog.release(tx, story.replaced).spec if story.replaced else None
        plan = plan_of(tx, context.catalog, Selection(found.id), MOST_LISTED)
        return Incident(
            agent=context.agent,
            release=found.id,
            digest=found.digest,
            written_at=tx.now,
            rolled_back=_rolled_back(story),
            state_restored="yes" if restores else "no",
            effects_undone=_undone(plan),
            replaced=story.replaced,
            changed=changed_components(before, found.spec) if before else [],
            promotion=story.promotion,
            departure=story.departure,
            restores=restores[-MOST_LISTED:],
            effects=plan,
            closed=items_of(
                tx, context.catalog, compensations.page_of_items(tx, "closed", found.id, None, MOST_LISTED)
            ),
            timeline=story.timeline[-_MOST_EVENTS:],
            events_left_out=max(len(story.timeline) - _MOST_EVENTS, 0),
            health=[each for each in of_releases(tx) if each.release in (found.id, story.replaced)],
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
    # What the operators did after the next promotion belongs to that release's story.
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


def _rolled_back(story: _Service) -> Answer:
    if story.promotion is None:
        return "not needed"
    return "yes" if story.departure and story.departure.kind == "rolled_back" else "no"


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
    undone = plan.count(Standing.UNDONE)
    if not plan.counts:
        return "not needed"
    return "yes" if undone == sum(plan.counts.values()) else "partly" if undone else "no"
