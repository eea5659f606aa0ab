"""Acts on verdicts: moves a ramp on, revokes a canary, stops a worse release, or records a person's acceptance."""

from typing import Literal

from backstay.control.deadlines import SYSTEM_ACTOR
from backstay.control.health.counting import count_new
from backstay.control.health.verdicts import (
    ACCEPTED,
    ActiveReport,
    CanaryReport,
    PastVerdict,
    RampStep,
    changes_in,
    current_step,
    past_verdicts,
    report_on_active,
    report_on_canary,
)
from backstay.control.promotion import apply_promotion, gates, plan_promotion
from backstay.control.rollback.procedure import roll_back_or_halt
from backstay.control.runs import park_unreadable
from backstay.control.stages import supersede
from backstay.control.state_compat.survey import Survey, survey_forward
from backstay.core.checks import Check
from backstay.core.errors import Refused
from backstay.core.events import Event
from backstay.core.record import Record
from backstay.core.values import checked_reason
from backstay.core.verdicts import HealthVerdict, difference
from backstay.core.wording import plural
from backstay.engine.catalog import Catalog, find_release
from backstay.engine.operations import Context, Role, operation
from backstay.store import agents, events, releases
from backstay.store.transaction import Transaction

_COUNTING_SECONDS = 3.0


class CanaryAction(Record, frozen=True):
    """What one round of `watch` did about the canary."""

    release: str
    action: Literal["watching", "held", "widened", "promoted", "revoked"]
    verdict: HealthVerdict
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
    """Returns the gates that refuse the ramp's next step."""
    checks = gates(tx, catalog, catalog.release(tx, report.release), report.scope.widened(), report.waivers)
    return [check for check in checks if check.blocks]


def _detail(report: CanaryReport) -> str:
    if report.verdict == "changed":
        return f"{report.reason}; if that is intended, `backstay accept {report.release} --reason TEXT`"
    return report.waits_for or report.reason


def _is_new_verdict(report: CanaryReport, history: list[PastVerdict]) -> bool:
    latest = history[-1].verdict if history and history[-1].step == report.step else "inconclusive"
    # A change after an acceptance is a new verdict, though the last verdict on record is the same.
    is_another_change = report.verdict == "changed" and not report.noticed and history == report.history
    return report.verdict != latest or is_another_change


def _advance(tx: Transaction, catalog: Catalog, report: CanaryReport, step: RampStep, survey: Survey) -> CanaryAction:
    scope = step.scope.widened()
    plan = plan_promotion(tx, catalog, survey.target, scope, step.waivers, survey)
    if not plan.allowed:
        failed = [check for check in plan.checks if check.blocks]
        names = ", ".join(dict.fromkeys(check.name for check in failed))
        return CanaryAction(step.release, "held", report.verdict, f"its next step is refused by: {names}", failed)
    apply_promotion(tx, catalog, plan, step.waivers, step.reason)
    if scope:
        return CanaryAction(step.release, "widened", report.verdict, f"it now takes {scope.describe()}")
    return CanaryAction(step.release, "promoted", report.verdict, f"it is active, after {report.active}")


def _revoke(tx: Transaction, catalog: Catalog, report: CanaryReport) -> CanaryAction:
    """Takes the canary out of service.

    No gate can refuse this: the active release was serving all along, and stays as it is.
    """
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


class Alert(Record, frozen=True):
    """That the active release is worse or has changed, and what was done about it."""

    release: str
    verdict: HealthVerdict
    detail: str
    action: Literal["alerted", "rolled back", "halted"] = "alerted"


class Acceptance(Record, frozen=True):
    """What a person has accepted of a release."""

    release: str
    accepted: str


@operation(Role.OPERATOR)
def judge_active(context: Context) -> Alert | None:
    """Judge a newly active release once: record a new verdict, and roll it back or halt if the policy says so."""
    count_new(context, _COUNTING_SECONDS)
    with context.read() as tx:
        report = report_on_active(tx, context.catalog)
        if report is None or not report.needs_a_person:
            return None
        then = context.catalog.snapshot(tx).policy.health.then
        if report.verdict != "worse" or tx.now >= report.until:
            then = "alert"
        is_new = _recorded(tx, report) is None
    if is_new:
        with context.write(SYSTEM_ACTOR) as tx:
            # Another watcher may have recorded it, or a person accepted it.
            latest = report_on_active(tx, context.catalog)
            if latest and (latest.step, latest.verdict) == (report.step, report.verdict) and not _recorded(tx, latest):
                facts = {"previous": report.previous, "step": report.step, "then": then} | changes_in(latest.rates)
                events.record(
                    tx, "health_verdict", release=report.release, verdict=report.verdict, reason=latest.reason, **facts
                )
    action = "alerted" if then == "alert" else _stop(context, report, rolls_back=then == "rollback")
    return Alert(report.release, report.verdict, report.reason, action)


def _recorded(tx: Transaction, report: ActiveReport) -> Event | None:
    """Returns the event of this verdict, if one follows the last acceptance. A wavering verdict gets only one."""
    for event in reversed(events.of_agent(tx, ("health_verdict", ACCEPTED))):
        if event.facts["release"] == report.release and event.facts["step"] >= report.step:
            if event.kind == ACCEPTED:
                return None
            if event.facts["verdict"] == report.verdict:
                return event
    return None


def _stop(context: Context, report: ActiveReport, *, rolls_back: bool) -> Literal["alerted", "rolled back", "halted"]:
    """Halts or rolls back for a `worse` verdict, and returns what it did."""
    with context.write(SYSTEM_ACTOR) as tx:
        verdict = _recorded(tx, report)
        # Policy halts once for a verdict, so that a person who resumes has the last word.
        if verdict is None or any(event.id > verdict.id for event in events.of_agent(tx, ("halted",))):
            return "alerted"
        reason = f"{report.release} was {verdict.facts['reason']}"
        if not rolls_back:
            if agents.get(tx).halted is None:
                agents.halt(tx, reason)
            return "halted"
    return "rolled back" if roll_back_or_halt(context, report.release, reason) else "halted"


@operation(Role.OPERATOR)
def accept_health(context: Context, release: str, reason: str, shown: tuple[str, ...] | None = None) -> Acceptance:
    """Accept that a release has changed, or that the active one is worse. A ramp then goes on.

    `shown` names the measures and rates that the operator saw differ. If another differs too, nothing is accepted.
    """
    reason = checked_reason(reason)
    count_new(context, _COUNTING_SECONDS)
    with context.write() as tx:
        release = find_release(tx, release).id
        canary, active = report_on_canary(tx, context.catalog), report_on_active(tx, context.catalog)
        report = next((each for each in (canary, active) if each and each.release == release), None)
        if report is None or report.verdict not in ("worse", "changed"):
            raise Refused(f"{release} has nothing to accept", hint="`backstay status` shows the verdicts.")
        if report is canary and report.verdict == "worse":
            hint = f"To make it active all the same: `backstay promote {release}`."
            raise Refused(f"canary {release} is {report.reason}, which can't be accepted", hint=hint)
        differences: dict[str, float] = {}
        differences |= {each.name: difference(each) for each in report.measures if each.verdict == "worse"}
        differences |= {each.name: difference(each) for each in report.rates if each.changed}
        if shown is not None and differences.keys() - shown:
            raise Refused(f"more has changed in {release} than was shown, so nothing was accepted", hint="Look again.")
        facts = {"step": report.step, "differences": differences, "accepted": report.reason, "reason": reason}
        events.record(tx, ACCEPTED, release=release, **facts)
    return Acceptance(release, report.reason)
