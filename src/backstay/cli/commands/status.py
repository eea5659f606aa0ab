import click

from backstay.cli import output
from backstay.cli.shell import Invocation, pass_invocation
from backstay.control.budgets import BudgetUse
from backstay.control.health.report import summary
from backstay.control.health.verdicts import ActiveReport, CanaryReport
from backstay.control.labels import describe_labels
from backstay.control.rollouts import Rollout
from backstay.control.status import Status, WorkerStatus, status
from backstay.core.wording import first_few, plural

_MOST_CANDIDATES = 10


@click.command("status")
@pass_invocation
def status_command(cli: Invocation) -> None:
    """Show what is live, who serves it, and what needs a person."""
    cli.show(cli.call(status), _render_status)


def _render_status(found: Status) -> None:
    output.line(f"{found.agent}: HALTED" if found.halted else found.agent, "red" if found.halted else None, bold=True)
    drains = [
        f"{drain.release} ({plural(drain.runs, 'run')}, {plural(drain.workers, 'worker')}, "
        f"{drain.seconds_left:.0f} s left)"
        for drain in found.draining
    ]
    candidates = [release for release, stage in found.stages.items() if stage == "candidate"]
    observing = ", in observe mode: it records refusals and sends anyway" if found.mode == "observe" else ""
    output.fields(
        {
            "active": found.active or "none",
            "judged": found.active_verdict and _against(found.active_verdict),
            "rollout": found.rollout and _progress(found.rollout),
            "waits for": found.rollout and found.rollout.waits_for,
            "deploy": (found.rollout and describe_labels(found.rollout.labels)) or None,
            "canary": found.scope and f"{found.canary} ({found.scope.describe()})",
            "true share": found.verdict and _share(found.verdict, found.workers),
            "verdict": found.verdict and _verdict(found.verdict),
            "draining": ", ".join(drains) or None,
            "candidates": first_few(candidates[::-1], _MOST_CANDIDATES) or None,
            "policy": f"{found.policy}{observing}",
            "refused": ", ".join(f"{plural(n, 'run')} under {release}" for release, n in found.refused.items()) or None,
            **{f"{each.release} so far": summary(each) for each in found.health if each.runs},
            "queued": found.queued,
            "effects": f"{found.sending} on the wire, {found.unknown} unknown, "
            f"{found.awaiting_approval} awaiting approval",
        }
    )
    output.line()
    if found.verdict:
        _render_measures(found.verdict, f"canary {found.verdict.release}", f"active {found.verdict.active}")
    if (report := found.active_verdict) and report.needs_a_person:
        _render_measures(report, f"active {report.release}", f"before it, {report.previous}")
    if found.budgets:
        _render_budgets(found.budgets)
        output.line()
    if found.workers:
        output.table(
            ("id", "worker", "release", "can't serve"),
            [(worker.id, worker.name, worker.release, _problems(worker.cannot_serve)) for worker in found.workers],
        )
    else:
        output.line("No live workers.")
    if found.runs:
        output.line()
        output.table(
            ("release", "unfinished runs", "count"),
            [(release, status, count) for release, counts in found.runs.items() for status, count in counts.items()],
        )
    if found.attention:
        output.line()
    for item in found.attention:
        output.warning(f"{item.problem}")
        output.line(f"    {item.command}", "cyan")


def _progress(rollout: Rollout) -> str:
    return (
        f"{'back ' if rollout.backwards else ''}from {', '.join(rollout.outgoing)}: {rollout.moved:,} of "
        f"{plural(rollout.workers, 'worker')} on {rollout.release}, {rollout.seconds_left:.0f} s left"
    )


def _share(report: CanaryReport, workers: list[WorkerStatus]) -> str:
    share = "no runs yet" if report.share is None else f"{report.share:.0%} of runs"
    able = sum(report.release in worker.serves for worker in workers)
    return f"{share}; {able:,} of {plural(len(workers), 'worker')} can serve it"


def _verdict(report: CanaryReport) -> str:
    waits = f"; it waits, since {report.waits_for}" if report.waits_for and report.scope.ramp else ""
    return f"{report.verdict}, on runs since {output.when(report.since)}{waits}"


def _against(report: ActiveReport) -> str:
    return f"{report.verdict}, against {report.previous}, on runs up to {output.when(report.until)}"


def _render_measures(report: CanaryReport | ActiveReport, *sides: str) -> None:
    rows = [(measure.label, *measure.sides(), measure.verdict) for measure in report.measures]
    rows += [(rate.label, *rate.sides(), "changed" if rate.changed else "") for rate in report.rates]
    output.table(("measure", *sides, "verdict"), rows)
    output.line()


def _render_budgets(uses: list[BudgetUse]) -> None:
    rows: list[tuple[object, ...]] = []
    for use in uses:
        name = use.budget if use.then == "block" else f"{use.budget}, then {use.then}"
        for each in use.fullest:
            frees = each.frees_at and output.when(each.frees_at)
            rows.append((name, each.owner, f"{each.spent:,f}", f"{int(each.share * 100)}%", frees))
            name = ""
        if not use.fullest:
            rows.append((name, None, 0, "0%", None))
    output.table(("budget", "of", "spent", "full", "frees"), rows)


def _problems(by_release: dict[str, dict[str, str]]) -> str | None:
    return "; ".join(f"{release} ({', '.join(found)})" for release, found in by_release.items()) or None
