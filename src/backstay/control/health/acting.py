"""Acts on a verdict: policy for an active release that is worse, and a person for what was intended."""

from typing import Literal

from backstay.control.canary.verdict import report_on_canary
from backstay.control.health.counting import count_new
from backstay.control.health.decisions import ACCEPTED, changes_in
from backstay.control.health.judging import ActiveReport, report_on_active
from backstay.control.rollback.automatic import roll_back_or_halt
from backstay.control.upkeep import SYSTEM_ACTOR
from backstay.core.errors import Refused
from backstay.core.events import Event
from backstay.core.record import Record
from backstay.core.sequential import Verdict
from backstay.core.values import checked_reason
from backstay.core.verdicts import difference
from backstay.engine.catalog import find_release
from backstay.engine.operations import Context, Role, operation
from backstay.store import agents, events
from backstay.store.transaction import Transaction

_COUNTING_SECONDS2 = 3.0


class Alert(Record, frozen=True):
    """That the active release is worse or has changed, and what was done about it."""

    release: str
    verdict: Verdict
    detail: str
    action: Literal["alerted", "rolled back", "halted"] = "alerted"


class Acceptance(Record, frozen=True):
    """What a person has accepted of a release."""

    release: str
    accepted: str


@operation(Role.OPERATOR)
def judge_active(context: Context) -> Alert | None:
    """Judge a newly active release once: record a new verdict, and roll it back or halt if the policy says so."""
    count_new(context, _COUNTING_SECONDS2)
    with context.read() as tx:
        report = report_on_active(tx, context.catalog)
        if report is None or not report.needs_a_person:
            return None
        then = context.catalog.snapshot(tx).policy.health.then
        if report.verdict != "worse" or tx.now >= report.until:
            then = "alert"
        is_news = _recorded(tx, report) is None
    if is_news:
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
def accept_health(context: Context, release: str, reason: str) -> Acceptance:
    """Accept that a release has changed, or that the active one is worse. A ramp then goes on."""
    reason = checked_reason(reason)
    count_new(context, _COUNTING_SECONDS2)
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
        facts = {"step": report.step, "differences": differences, "accepted": report.reason, "reason": reason}
        events.record(tx, ACCEPTED, release=release, **facts)
    return Acceptance(release, report.reason)
