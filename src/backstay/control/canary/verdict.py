"""Judging the canary against the active release."""

from collections import Counter
from itertools import chain

import msgspec

from backstay.core.canary import Scope
from backstay.core.record import Record
from backstay.core.sequential import Margins, Measure, Observed, Verdict, judge
from backstay.core.snapshot import LiveRelease, Snapshot
from backstay.engine.catalog import Catalog
from backstay.store import events, failed_turns, outcomes
from backstay.store.transaction import Transaction

_TREND_POINTS = 24
_MOST_VERDICTS = 100


class Step(Record, frozen=True):
    """From the event that last promoted the canary."""

    release: str
    epoch: int
    scope: Scope
    since: float
    waivers: list[str]
    reason: str | None


class TrendPoint(Record, frozen=True):
    """The runs of this step that began before `at`."""

    at: float
    verdict: Verdict
    measures: list[Measure]


class PastVerdict(Record, frozen=True):
    at: float
    step: int
    percent: float
    verdict: Verdict
    reason: str


class CanaryReport(Record, frozen=True):
    release: str
    active: str
    scope: Scope
    step: int
    """The epoch at which this step began. Only runs since then are compared."""
    since: float
    waivers: list[str]
    verdict: Verdict
    reason: str
    measures: list[Measure]
    waits_for: str | None
    """What keeps a ramp from moving on, the verdict and the gates aside."""
    trend: list[TrendPoint]
    history: list[PastVerdict]
    """The verdicts on record, since the release last became the canary."""
    share: float | None = None
    """The part of this step's runs that it really got, from 0 to 1. With other code, that follows its workers."""

    @property
    def is_due(self) -> bool:
        return bool(self.scope.ramp) and self.verdict in ("better", "no worse") and self.waits_for is None


def report_on_canary(tx: Transaction, catalog: Catalog) -> CanaryReport | None:
    snapshot = catalog.snapshot(tx)
    if snapshot.canary is None or snapshot.active is None:
        return None
    step = current_step(tx, snapshot.canary.id)
    rules = snapshot.policy.canary
    margins = Margins(rules.failed_margin, rules.unknown_margin, rules.score_margin)
    width = max(tx.now - step.since, 1.0) / _TREND_POINTS
    slices: dict[int, list[tuple[str, Observed]]] = {}
    for release, index, observed in outcomes.by_slice(tx, step.epoch, step.since, width):
        slices.setdefault(min(max(index, 0), _TREND_POINTS - 1), []).append((release, observed))
    ended = Counter[str]()
    for release, observed in chain.from_iterable(slices.values()):
        ended[release] += observed.runs
    for release, count in failed_turns.count_runs(tx, step.epoch, step.release).items():
        slices.setdefault(_TREND_POINTS - 1, []).append((release, Observed(runs=count, failed=count)))
    sides = {step.release: Observed(), snapshot.active.id: Observed()}
    judgement, trend = judge(Observed(), Observed(), margins), []
    for index in sorted(slices):
        for release, observed in slices[index]:
            sides[release] = sides.get(release, Observed()) + observed
        judgement = judge(sides[step.release], sides[snapshot.active.id], margins)
        trend.append(TrendPoint(min(step.since + (index + 1) * width, tx.now), judgement.verdict, judgement.measures))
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
        waits_for=_waits_for(snapshot, sides[step.release], tx.now - step.since),
        trend=trend,
        history=past_verdicts(tx, snapshot.canary)[-_MOST_VERDICTS:],
        share=ended[step.release] / ended.total() if ended.total() else None,
    )


def current_step(tx: Transaction, canary: str) -> Step:
    promotions = [event.facts for event in events.of_agent(tx, ["promoted"]) if event.facts["release"] == canary]
    return msgspec.convert(promotions[-1], Step)


def past_verdicts(tx: Transaction, canary: LiveRelease) -> list[PastVerdict]:
    """Since it last became the canary."""
    return [
        msgspec.convert(event.facts | {"at": event.at}, PastVerdict)
        for event in events.of_agent(tx, ["canary_verdict"])
        if event.facts["release"] == canary.id and event.facts["step"] >= canary.since
    ]


def _waits_for(snapshot: Snapshot, canary: Observed, seconds: float) -> str | None:
    if snapshot.halted is not None:
        return "all writes are halted"
    if snapshot.canary and snapshot.canary.drift:
        return "the canary has drifted"
    if not canary.runs:
        return "no run has ended on the canary"
    if 2 * canary.failed > canary.runs:
        # In an outage both sides fail alike, which shows nothing about the canary.
        return "most of the canary's runs fail"
    if (left := snapshot.policy.canary.min_seconds - seconds) > 0:
        return f"the policy gives this step another {left:.0f} s"
    return None
