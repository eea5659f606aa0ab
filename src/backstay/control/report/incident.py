"""An incident, as the ledger tells it. A rollback, a restore and compensation are three separate findings."""

from typing import Literal

from backstay.control.compensation.items import Item, items_of
from backstay.control.compensation.ledger import Plan, plan_of
from backstay.control.upkeep import catch_up
from backstay.core.events import Event
from backstay.core.mixes import changed_components
from backstay.core.record import Record
from backstay.core.undoing import Selection, Standing
from backstay.engine.operations import Context, Role, operation
from backstay.store import events, items

MOST_LISTED = 50
_MOST_EVENTS = 200
_OF_A_RELEASE = (
    "release_created",
    "evidence",
    "promoted",
    "canary_verdict",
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
    effects: Plan
    closed: list[Item]
    """The first few."""
    timeline: list[Event]
    events_left_out: int


@operation(Role.VIEWER)
def report_incident(context: Context, release: str) -> Incident:
    """What a release did, and what has been done about it."""
    catch_up(context)
    with context.read() as tx:
        found = context.catalog.release(tx, release)
        history = events.of_agent(tx, (*_OF_A_RELEASE, *_OF_THE_AGENT))
        arrivals = [event for event in history if _puts_in(event) == found.id]
        # A canary's steps, and a rollback that only ends another's canary, are one spell of service.
        left = [
            event.id for event in history if arrivals and event.id < arrivals[-1].id and _takes_out(event, found.id)
        ]
        promotion = next((event for event in arrivals if event.id > max(left, default=0)), None)
        later = [event for event in history if promotion and event.id > promotion.id]
        departures = [event for event in later if _takes_out(event, found.id)]
        # A release that was left to drain can still be rolled back from.
        departure = next((event for event in departures if event.kind == "rolled_back"), next(iter(departures), None))
        # What the operators did after the next promotion belongs to that release's story.
        end = next((e.id for e in later if departure and e.id > departure.id and e.kind == "promoted"), float("inf"))
        during = {event.id for event in history if arrivals and arrivals[0].id < event.id < end}
        timeline = [
            event
            for event in history
            if event is departure
            or _concerns(event, found.id, found.digest)
            or (event.id in during and _is_general(event))
        ]
        restores = [event for event in timeline if event.kind == "state_restored"]
        actives = [event for event in history if arrivals and event.id < arrivals[0].id and _makes_active(event)]
        replaced = _puts_in(actives[-1]) if actives else None
        plan = plan_of(tx, context.catalog, Selection(found.id), MOST_LISTED)
        return Incident(
            context.agent,
            found.id,
            found.digest,
            tx.now,
            "yes" if departure and departure.kind == "rolled_back" else "no" if promotion else "not needed",
            "yes" if restores else "no",
            _undone(plan),
            replaced,
            changed_components(context.catalog.release(tx, replaced).spec, found.spec) if replaced else [],
            promotion,
            departure,
            restores[-MOST_LISTED:],
            plan,
            items_of(tx, context.catalog, items.page(tx, "closed", found.id, None, MOST_LISTED)),
            timeline[-_MOST_EVENTS:],
            max(len(timeline) - _MOST_EVENTS, 0),
        )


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


def _concerns(event: Event, release: str, digest: str) -> bool:
    if event.kind == "evidence":
        return bool(event.facts["digest"] == digest)
    if event.kind == "promoted":
        return event.facts["release"] == release or (_makes_active(event) and event.facts.get("previous") == release)
    return event.facts.get("release") == release or _takes_out(event, release)


def _is_general(event: Event) -> bool:
    return event.kind in _OF_THE_AGENT or (event.kind == "compensation_started" and not event.facts["release"])


def _undone(plan: Plan) -> Answer:
    undone = plan.count(Standing.UNDONE)
    if not plan.counts:
        return "not needed"
    return "yes" if undone == sum(plan.counts.values()) else "partly" if undone else "no"
