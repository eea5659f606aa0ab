"""Acting on the canary's verdict: moving its ramp on, or revoking it."""

from typing import Literal

from backstay.control.canary.verdict import (
    CanaryReport,
    PastVerdict,
    RampStep,
    current_step,
    past_verdicts,
    report_on_canary,
)
from backstay.control.health.counting import count_new
from backstay.control.health.decisions import changes_in
from backstay.control.parking import park_unreadable
from backstay.control.promotion.gates import gates
from backstay.control.promotion.procedure import carry_out, plan_promotion
from backstay.control.stages import supersede
from backstay.control.takeover.compatibility import survey_forward
from backstay.control.takeover.survey import Survey
from backstay.core.checks import Check
from backstay.core.record import Record
from backstay.core.sequential import Verdict
from backstay.core.wording import plural
from backstay.engine.catalog import Catalog, find_release
from backstay.engine.operations import Context, Role, operation
from backstay.store import agents, events, releases
from backstay.store.transaction import Transaction

_COUNTING_SECONDS = 3.0


class CanaryAction(Record, frozen=True):
    release: str
    action: Literal["watching", "held", "widened", "promoted", "revoked"]
    verdict: Verdict
    detail: str
    checks: list[Check] = []
    """When it is held: the gates that refuse its next step."""


@operation(Role.OPERATOR)
def steer_canary(context: Context) -> CanaryAction | None:
    """Judge the canary once: record a new verdict, revoke it if it is worse, or take its ramp's next step."""
    count_new(context, _COUNTING_SECONDS)
    with context.read() as tx:
        report = report_on_canary(tx, context.catalog)
        if report is None:
            return None
        epoch, release = context.catalog.snapshot(tx).epoch, context.catalog.release(tx, report.release)
    watching = CanaryAction(report.release, "watching", report.verdict, _detail(report))
    if not (report.verdict == "worse" or report.is_due or _is_new_verdict(report, report.history)):
        return watching
    survey = survey_forward(context.catalog, release)
    if report.is_due:
        survey.look_ahead(context)
    with context.write() as tx:
        snapshot = context.catalog.snapshot(tx)
        if snapshot.canary is None:
            return None
        step = current_step(tx, snapshot.canary.id)
        if step.epoch != report.step:
            return None  # Another watcher, or an operator, got there first.
        if _is_new_verdict(report, past_verdicts(tx, snapshot.canary)):
            facts = {"step": step.epoch, "percent": step.scope.percent, "measures": report.measures}
            facts |= changes_in(report.rates)
            events.record(
                tx, "canary_verdict", release=step.release, verdict=report.verdict, reason=report.reason, **facts
            )
        if report.verdict == "worse":
            return _revoke(tx, context.catalog, report)
        # A halt, a new policy or drift may have come since the report.
        is_due = report.is_due and snapshot.epoch == epoch
        return _advance(tx, context.catalog, report, step, survey) if is_due else watching


def next_gates(tx: Transaction, catalog: Catalog, report: CanaryReport) -> list[Check]:
    """Those that refuse the ramp's next step."""
    checks = gates(tx, catalog, catalog.release(tx, report.release), report.scope.widened(), report.waivers)
    return [check for check in checks if check.blocks]


def _detail(report: CanaryReport) -> str:
    if report.verdict == "changed":
        return f"{report.reason}; if that is intended, `backstay accept {report.release} --reason TEXT`"
    return report.waits_for or report.reason


def _is_new_verdict(report: CanaryReport, history: list[PastVerdict]) -> bool:
    latest = history[-1].verdict if history and history[-1].step == report.step else "inconclusive"
    # A change after an acceptance is news, though the last verdict on record is the same.
    is_another_change = report.verdict == "changed" and not report.noticed and history == report.history
    return report.verdict != latest or is_another_change


def _advance(tx: Transaction, catalog: Catalog, report: CanaryReport, step: RampStep, survey: Survey) -> CanaryAction:
    scope = step.scope.widened()
    plan = plan_promotion(tx, catalog, survey.target, scope, step.waivers, survey)
    if not plan.allowed:
        failed = [check for check in plan.checks if check.blocks]
        names = ", ".join(dict.fromkeys(check.name for check in failed))
        return CanaryAction(step.release, "held", report.verdict, f"its next step is refused by: {names}", failed)
    carry_out(tx, catalog, plan, step.waivers, step.reason)
    if scope:
        return CanaryAction(step.release, "widened", report.verdict, f"it now takes {scope.describe()}")
    return CanaryAction(step.release, "promoted", report.verdict, f"it is active, after {report.active}")


def _revoke(tx: Transaction, catalog: Catalog, report: CanaryReport) -> CanaryAction:
    """No gate can refuse this: the active release was serving all along, and stays as it is."""
    parked = park_unreadable(tx, catalog, catalog.release(tx, report.active))
    epoch = agents.raise_epoch(tx)
    replanned = supersede(tx, find_release(tx, report.release), "replan", 0)
    releases.update(tx, report.release, revoked=True)
    reason = f"the canary was {report.reason}"
    facts = {"revoked": [report.release], "epoch": epoch, "waived": [], "reason": reason, "runs": replanned}
    events.record(tx, "rolled_back", release=report.active, parked=parked, store_time=tx.now, **facts)
    next_step = f"`backstay effects --release {report.release}` lists what it did"
    moved = f"{plural(replanned, 'unfinished run')} to be replanned, {parked:,} parked"
    return CanaryAction(report.release, "revoked", report.verdict, f"{report.reason}; {moved}; {next_step}")
