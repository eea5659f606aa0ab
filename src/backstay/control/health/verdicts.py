"""Judges a canary against the active release, and a newly active release against the one that it replaced."""

from typing import Any

import msgspec
from msgspec.structs import replace

from backstay.core.events import Event
from backstay.core.health import DAY, Counts, add, slice_start, slice_width
from backstay.core.policy import seconds_in
from backstay.core.record import Record
from backstay.core.runs import RunStatus
from backstay.core.snapshot import CanaryScope, LiveRelease, Snapshot
from backstay.core.verdicts import ComparisonSettings, HealthVerdict, Margins, Measure, Rate, judge, with_failed_runs
from backstay.engine.catalog import Catalog
from backstay.store import events, health, runs
from backstay.store.transaction import Transaction

ACCEPTED = "health_accepted"
# A transaction's clock may be read before it gets the lock. The epoch decides; the time only narrows the search.
_CLOCK_SLACK = 60.0
_TREND_POINTS = 24
_MOST_VERDICTS = 100
_BASELINE_SECONDS = 7 * DAY
# Two periods always differ a little, and enough runs would make that significant.
LEAST_GAP = 0.03


def _with_decisions(tx: Transaction, release: LiveRelease, how: ComparisonSettings) -> ComparisonSettings:
    """Returns the comparison, with what was noticed and accepted since the release last went live."""
    noticed: set[str] = set()
    accepted: dict[str, float] = {}
    for event in events.of_agent(tx, ("canary_verdict", "health_verdict", ACCEPTED)):
        if event.facts["release"] == release.id and event.facts.get("step", 0) >= release.since:
            if event.kind == ACCEPTED:
                noticed, accepted = set(), accepted | event.facts["differences"]
            else:
                noticed.update(event.facts.get("changed", ()))
    return replace(how, noticed=frozenset(noticed), accepted=accepted)


def changes_in(rates: list[Rate]) -> dict[str, Any]:
    """Returns the facts by which a verdict's event keeps the rates that it found changed."""
    return {"changed": [rate.name for rate in rates if rate.changed]}


class RampStep(Record, frozen=True):
    """One step of a canary, read from the event that promoted it."""

    release: str
    epoch: int
    scope: CanaryScope
    since: float
    waivers: list[str]
    reason: str | None


class TrendPoint(Record, frozen=True):
    """The runs of this step that began before `at`."""

    at: float
    verdict: HealthVerdict
    measures: list[Measure]


class PastVerdict(Record, frozen=True):
    """A verdict on the canary that is on the ledger."""

    at: float
    step: int
    percent: float
    verdict: HealthVerdict
    reason: str


class CanaryReport(Record, frozen=True):
    """How the canary compares with the active release in its current step."""

    release: str
    active: str
    scope: CanaryScope
    step: int
    """The epoch at which this step began. Only runs since then are compared."""
    since: float
    waivers: list[str]
    verdict: HealthVerdict
    reason: str
    measures: list[Measure]
    waits_for: str | None
    """What keeps a ramp from moving on, the verdict and the gates aside."""
    trend: list[TrendPoint]
    history: list[PastVerdict]
    """The verdicts on record, since the release last became the canary."""
    share: float | None = None
    """The part of this step's runs that it really got, from 0 to 1. With other code, that follows its workers."""
    rates: list[Rate] = []
    noticed: list[str] = []
    """The rates that are on record as changed, and that nobody has accepted."""

    @property
    def is_due(self) -> bool:
        """Whether its ramp may take the next step, if the gates allow."""
        return bool(self.scope.ramp) and self.verdict in ("better", "no worse") and self.waits_for is None


def report_on_canary(tx: Transaction, catalog: Catalog) -> CanaryReport | None:
    """Judges the canary, if there is one. It changes nothing."""
    snapshot = catalog.snapshot(tx)
    if snapshot.canary is None or snapshot.active is None:
        return None
    step = current_step(tx, snapshot.canary.id)
    rules = snapshot.policy.canary
    margins = Margins(rules.failed_margin, rules.unknown_margin, rules.score_margin)
    how = _with_decisions(tx, snapshot.canary, ComparisonSettings(margins, _steps_of(tx, snapshot.canary, step)))
    new: Counts = {}
    old: Counts = {}
    sides, trend = {step.release: new, snapshot.active.id: old}, []
    # Half of a backlog would give wrong rates.
    is_counted = not health.progress(tx).is_behind
    for at, parts in _periods(tx, step) if is_counted else ():
        for release, counts in parts:
            add(sides.get(release, {}), counts)
        so_far = judge(new, old, msgspec.structs.replace(how, noticed=frozenset()))
        trend.append(TrendPoint(at, so_far.verdict, so_far.measures))
    both = new.get("runs", 0) + old.get("runs", 0)
    share = new.get("runs", 0) / both if both else None
    if is_counted:
        for failed in (
            health.abandoned_runs(tx, step.epoch),
            runs.count_refused_or_blamed(tx, step.epoch, step.release),
        ):
            new = with_failed_runs(new, failed.get(step.release, 0))
            old = with_failed_runs(old, failed.get(snapshot.active.id, 0))
    judgement = judge(new, old, how)
    if trend or new.get("ended") or old.get("ended"):
        trend[-1:] = [TrendPoint(tx.now, judgement.verdict, judgement.measures)]
    return CanaryReport(
        release=step.release,
        active=snapshot.active.id,
        scope=step.scope,
        step=step.epoch,
        since=step.since,
        waivers=step.waivers,
        verdict=judgement.verdict,
        reason=judgement.reason,
        measures=judgement.measures,
        waits_for=_waits_for(snapshot, new, tx.now - step.since),
        trend=trend,
        history=past_verdicts(tx, snapshot.canary)[-_MOST_VERDICTS:],
        share=share,
        rates=judgement.rates,
        noticed=sorted(how.noticed),
    )


def _periods(tx: Transaction, step: RampStep) -> list[tuple[float, list[tuple[str, Counts]]]]:
    """Returns the step's counts by release, in a few periods, each with the time at which it ends."""
    width = max(tx.now - step.since, 1.0) / _TREND_POINTS
    periods: dict[float, list[tuple[str, Counts]]] = {}
    for key, counts in health.slices(tx, slice_start(step.since - _CLOCK_SLACK, tx.now)).items():
        if key.epoch >= step.epoch:
            index = (key.at + slice_width(key.at, tx.now) - step.since) // width
            periods.setdefault(min(step.since + max(index + 1, 1) * width, tx.now), []).append((key.release, counts))
    return list(periods.items())


def _steps_of(tx: Transaction, canary: LiveRelease, step: RampStep) -> int:
    """Returns how many steps its ramp has in which it is judged: those taken, and those to come short of 100%."""
    taken = [event for event in events.of_agent(tx, ["promoted"]) if event.facts["epoch"] >= canary.since]
    return max(len(taken), 1) + sum(percent < 100 for percent in step.scope.ramp)


def current_step(tx: Transaction, canary: str) -> RampStep:
    """Returns the step that the canary is in."""
    promotions = [event.facts for event in events.of_agent(tx, ["promoted"]) if event.facts["release"] == canary]
    return msgspec.convert(promotions[-1], RampStep)


def past_verdicts(tx: Transaction, canary: LiveRelease) -> list[PastVerdict]:
    """Returns the verdicts on record since the release last became the canary."""
    return [
        msgspec.convert(event.facts | {"at": event.at}, PastVerdict)
        for event in events.of_agent(tx, ["canary_verdict"])
        if event.facts["release"] == canary.id and event.facts["step"] >= canary.since
    ]


def _waits_for(snapshot: Snapshot, canary: Counts, seconds: float) -> str | None:
    if snapshot.halted is not None:
        return "all writes are halted"
    if snapshot.canary and snapshot.canary.drift:
        return "the canary has drifted"
    if not canary.get("ended"):
        return "no run has ended on the canary"
    if 2 * canary.get("failed", 0) > canary["ended"]:
        # In an outage both sides fail alike, which shows nothing about the canary.
        return "most of the canary's runs fail"
    if 2 * (canary.get("failed_calls", 0) + canary.get("blocked_calls", 0)) > canary.get("runs", 0):
        return "most of the canary's calls fail"
    if (left := snapshot.policy.canary.min_seconds - seconds) > 0:
        return f"the policy gives this step another {left:.0f} s"
    return None


class ActiveReport(Record, frozen=True):
    """How the active release compares with the one before it. In `measures` and `rates` it is the `canary` side."""

    release: str
    previous: str
    step: int
    """The epoch at which it became active."""
    since: float
    until: float
    """Runs that begin later are not judged, and policy no longer acts on the verdict."""
    verdict: HealthVerdict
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
    under_way = 0
    if tx.now < until:
        lost = health.abandoned_runs(tx, active.since).get(active.id, 0)
        under_way = max(runs.count_unfinished(tx).get(active.id, {}).get(RunStatus.RUNNING, 0) - lost, 0)
        new = with_failed_runs(new, lost + runs.count_unserved(tx, active.since, active.id))
    rules = snapshot.policy.canary
    how = ComparisonSettings(
        Margins(rules.failed_margin, rules.unknown_margin, rules.score_margin),
        least_gap=LEAST_GAP,
        with_rates=not _passed_as_canary(history, active.id, active.since),
        names=(active.id, previous),
        under_way=under_way,
    )
    found = judge(new, old, _with_decisions(tx, active, how))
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
    """Returns whether the release's last verdict as a canary was a pass.

    Its rates were then compared over the same period, which is better evidence than one period against another.
    """
    verdicts = [
        event.facts["verdict"]
        for event in history
        if event.kind == "canary_verdict" and event.facts["release"] == release and event.facts["step"] >= epoch
    ]
    return bool(verdicts) and verdicts[-1] in ("better", "no worse")
