"""Judging the canary against the active release, and moving it on or revoking it."""

from typing import Literal

import msgspec

from backstay.control.gates import gates
from backstay.control.promotion import carry_out, plan_promotion
from backstay.control.stages import supersede
from backstay.control.upkeep import catch_up
from backstay.core.canary import Scope
from backstay.core.checks import Check
from backstay.core.record import Record
from backstay.core.sequential import Margins, Measure, Observed, Verdict, judge
from backstay.core.snapshot import Snapshot
from backstay.engine.catalog import Catalog, find_release
from backstay.engine.operations import Context, Role, operation
from backstay.store import agents, events, outcomes, releases
from backstay.store.transaction import Transaction

_TREND_POINTS = 24
_MOST_VERDICTS = 100


class _Step(Record, frozen=True):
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

    @property
    def is_due(self) -> bool:
        return bool(self.scope.ramp) and self.verdict in ("better", "no worse") and self.waits_for is None


class Steering(Record, frozen=True):
    release: str
    action: Literal["watching", "held", "widened", "promoted", "revoked"]
    verdict: Verdict
    detail: str
    checks: list[Check] = []
    """When it is held: the gates that refuse its next step."""


@operation(Role.VIEWER)
def canary_report(context: Context) -> CanaryReport | None:
    """The canary's verdict as of now, with its trend. None if there is no canary."""
    catch_up(context)
    with context.read() as tx:
        return report_on_canary(tx, context.catalog)


def report_on_canary(tx: Transaction, catalog: Catalog) -> CanaryReport | None:
    snapshot = catalog.snapshot(tx)
    if snapshot.canary is None or snapshot.active is None:
        return None
    step, history = _recorded(tx, snapshot.canary.id, snapshot.canary.since)
    rules = snapshot.policy.canary
    margins = Margins(rules.failed_margin, rules.unknown_margin, rules.score_margin)
    width = max(tx.now - step.since, 1.0) / _TREND_POINTS
    slices: dict[int, list[tuple[str, Observed]]] = {}
    for release, index, observed in outcomes.by_slice(tx, step.epoch, step.since, width):
        slices.setdefault(min(max(index, 0), _TREND_POINTS - 1), []).append((release, observed))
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
        history=history[-_MOST_VERDICTS:],
    )


@operation(Role.OPERATOR)
def steer_canary(context: Context) -> Steering | None:
    """Judge the canary once: record a new verdict, revoke it if it is worse, or take its ramp's next step."""
    with context.read() as tx:
        report = report_on_canary(tx, context.catalog)
        epoch = context.catalog.snapshot(tx).epoch
    if report is None:
        return None
    watching = Steering(report.release, "watching", report.verdict, report.waits_for or report.reason)
    if not (report.verdict == "worse" or report.is_due or _is_news(report, report.history)):
        return watching
    with context.write() as tx:
        snapshot = context.catalog.snapshot(tx)
        if snapshot.canary is None:
            return None
        step, history = _recorded(tx, snapshot.canary.id, snapshot.canary.since)
        if step.epoch != report.step:
            return None  # Another watcher, or an operator, got there first.
        if _is_news(report, history):
            facts = {"step": step.epoch, "percent": step.scope.percent, "measures": report.measures}
            events.record(
                tx, "canary_verdict", release=step.release, verdict=report.verdict, reason=report.reason, **facts
            )
        if report.verdict == "worse":
            return _revoke(tx, report)
        # A halt, a new policy or drift may have come since the report.
        return _advance(tx, context.catalog, report, step) if report.is_due and snapshot.epoch == epoch else watching


def next_gates(tx: Transaction, catalog: Catalog, report: CanaryReport) -> list[Check]:
    """Those that refuse the ramp's next step."""
    checks = gates(tx, catalog, catalog.release(tx, report.release), report.scope.widened(), report.waivers)
    return [check for check in checks if check.blocks]


def _recorded(tx: Transaction, release: str, live_since: int) -> tuple[_Step, list[PastVerdict]]:
    own = [event for event in events.of_agent(tx, ("promoted", "canary_verdict")) if event.facts["release"] == release]
    step = msgspec.convert(next(event.facts for event in reversed(own) if event.kind == "promoted"), _Step)
    return step, [
        msgspec.convert(event.facts | {"at": event.at}, PastVerdict)
        for event in own
        if event.kind == "canary_verdict" and event.facts["step"] >= live_since
    ]


def _is_news(report: CanaryReport, history: list[PastVerdict]) -> bool:
    latest = history[-1].verdict if history and history[-1].step == report.step else "inconclusive"
    return report.verdict != latest


def _waits_for(snapshot: Snapshot, canary: Observed, seconds: float) -> str | None:
    if snapshot.halted is not None:
        return "all writes are halted"
    if snapshot.canary and snapshot.canary.drift:
        return "the canary has drifted"
    if 2 * canary.failed > canary.runs:
        # In an outage both sides fail alike, which shows nothing about the canary.
        return "most of the canary's runs fail"
    if (left := snapshot.policy.canary.min_seconds - seconds) > 0:
        return f"the policy gives this step another {left:.0f} s"
    return None


def _advance(tx: Transaction, catalog: Catalog, report: CanaryReport, step: _Step) -> Steering:
    scope = step.scope.widened()
    plan = plan_promotion(tx, catalog, catalog.release(tx, step.release), scope, step.waivers)
    if not plan.allowed:
        failed = [check for check in plan.checks if check.blocks]
        names = ", ".join(dict.fromkeys(check.name for check in failed))
        return Steering(step.release, "held", report.verdict, f"its next step is refused by: {names}", failed)
    carry_out(tx, catalog, plan, step.waivers, step.reason)
    if scope:
        return Steering(step.release, "widened", report.verdict, f"it now takes {scope.describe()}")
    return Steering(step.release, "promoted", report.verdict, f"it is active, after {report.active}")


def _revoke(tx: Transaction, report: CanaryReport) -> Steering:
    """No gate can refuse this: the active release was serving all along, and stays as it is."""
    epoch = agents.raise_epoch(tx)
    replanned = supersede(tx, find_release(tx, report.release), "replan", 0)
    releases.update(tx, report.release, revoked=True)
    reason = f"the canary was {report.reason}"
    facts = {"revoked": [report.release], "epoch": epoch, "waived": [], "reason": reason, "runs": replanned}
    events.record(tx, "rolled_back", release=report.active, **facts)
    next_step = f"`backstay effects --release {report.release}` lists what it did"
    return Steering(report.release, "revoked", report.verdict, f"{report.reason}; {next_step}")
