"""Judges a newly active release against the one that it replaced."""

from backstay.control.health.decisions import with_decisions
from backstay.core.events import Event
from backstay.core.health import DAY, Counts, add, slice_start
from backstay.core.policy import seconds_in
from backstay.core.rates import Rate
from backstay.core.record import Record
from backstay.core.sequential import Margins, Measure, Verdict, with_failed_runs
from backstay.core.verdicts import Comparison, judge
from backstay.engine.catalog import Catalog
from backstay.store import events, health, runs
from backstay.store.transaction import Transaction

_BASELINE_SECONDS = 7 * DAY
# Two periods always differ a little, and enough runs would make that significant.
_LEAST_GAP = 0.03


class ActiveReport(Record, frozen=True):
    """How the active release compares with the one before it. In `measures` and `rates` it is the `canary` side."""

    release: str
    previous: str
    step: int
    """The epoch at which it became active."""
    since: float
    until: float
    """Runs that begin later are not judged, and policy no longer acts on the verdict."""
    verdict: Verdict
    reason: str
    measures: list[Measure]
    rates: list[Rate]

    @property
    def needs_a_person(self) -> bool:
        """Whether it is worse or has changed."""
        return self.verdict in ("worse", "changed")


def report_on_active(tx: Transaction, catalog: Catalog) -> ActiveReport | None:
    """Returns the verdict while the release is new, and after that only if it needs a person."""
    snapshot = catalog.snapshot(tx)
    active, history = snapshot.active, events.of_agent(tx, ("promoted", "rolled_back", "canary_verdict"))
    if active is None or not (arrival := _arrival(history, active.id)) or health.progress(tx).is_behind:
        return None
    previous, until = arrival.facts["previous"], arrival.at + (seconds_in(snapshot.policy.health.window) or 0)
    new: Counts = {}
    old: Counts = {}
    for key, counts in health.slices(tx, slice_start(arrival.at - _BASELINE_SECONDS, tx.now)).items():
        if key.release == previous:
            add(old, counts)
        elif key.release == active.id and key.epoch >= active.since and key.at < until:
            add(new, counts)
    if not old.get("runs"):
        return None
    if tx.now < until:
        lost = health.abandoned_runs(tx, active.since).get(active.id, 0)
        new = with_failed_runs(new, lost + runs.count_unserved(tx, active.since, active.id))
    rules = snapshot.policy.canary
    how = Comparison(
        Margins(rules.failed_margin, rules.unknown_margin, rules.score_margin),
        least_gap=_LEAST_GAP,
        with_rates=not _passed_as_canary(history, active.id, active.since),
        names=(active.id, previous),
    )
    found = judge(new, old, with_decisions(tx, active, how))
    when = (arrival.facts["epoch"], arrival.at, until)
    report = ActiveReport(active.id, previous, *when, found.verdict, found.reason, found.measures, found.rates)
    return report if tx.now < until or report.needs_a_person else None


def _arrival(history: list[Event], release: str) -> Event | None:
    """Returns the promotion that made the release active in place of another. A rollback's target has none."""
    for event in reversed(history):
        facts = event.facts
        is_arrival = facts["release"] == release and facts.get("previous", release) != release
        if is_arrival and facts.get("stage", "active") == "active":
            return event if event.kind == "promoted" and facts["previous"] else None
    return None


def _passed_as_canary(history: list[Event], release: str, epoch: int) -> bool:
    """Its rates were then compared over the same period, which is better evidence than one period against another."""
    verdicts = [
        event.facts["verdict"]
        for event in history
        if event.kind == "canary_verdict" and event.facts["release"] == release and event.facts["step"] >= epoch
    ]
    return bool(verdicts) and verdicts[-1] in ("better", "no worse")
