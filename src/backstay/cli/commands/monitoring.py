"""The commands that show and judge what is live: `status`, `health`, `ready`, `watch` and `accept`."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import click
from msgspec.structs import replace

from backstay.cli import ids, options, output
from backstay.cli.invocation import Invocation, pass_invocation
from backstay.client import is_server
from backstay.control.budgets import BudgetUse
from backstay.control.health.report import TOOL_HEADERS, Health, Timeline, health, release_rows, summary, tool_rows
from backstay.control.health.verdicts import ActiveReport, CanaryReport
from backstay.control.labels import describe_labels
from backstay.control.rollouts import Rollout
from backstay.control.status import Status, WorkerStatus, status
from backstay.core.errors import BackstayError, StoreUnavailable
from backstay.core.health import DAY, HOUR, MINUTE
from backstay.core.wording import first_few, plural

if TYPE_CHECKING:
    from backstay.control.watch import WatchRound
    from backstay.runtime.readiness import Readiness

_MOST_CANDIDATES = 10
_MOST_RELEASES = 4
_BARS = "·▁▂▃▄▅▆▇█"
_MOST_BARS = 61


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


@click.command("health")
@click.argument("release", required=False, type=ids.RELEASE)
@click.option(
    "--last",
    metavar="PERIOD",
    callback=options.parse_duration,
    help="Count only this long back, such as 30m, 6h or 7d. By default, all time.",
)
@pass_invocation
def health_command(cli: Invocation, release: str | None, last: int | None) -> None:
    """Show what each release does: its runs, calls, writes, latency and cost."""
    found, before = cli.call(health, release, last, last or HOUR), None
    if not found.is_complete:
        output.line("Counting earlier calls. This is done once.", err=True)
    # Each call counts another page. If the counts stop changing, the store can't be written.
    while not found.is_complete and found.releases != before:
        before, found = found.releases, cli.call(health, release, last, last or HOUR)
    cli.show(found, _render_health)


def _render_health(found: Health) -> None:
    if not found.releases:
        output.line("No release has run yet.")
        return
    # Live releases come first, so that none is left out.
    shown = sorted(found.releases, key=lambda each: each.stage == "retired")[:_MOST_RELEASES]
    period = f"since {output.when(found.since)}" if found.since else "all time"
    output.table((period, *(f"{each.release} {each.stage}" for each in shown)), release_rows(shown))
    output.and_more(len(found.releases) - len(shown), "`backstay health RELEASE` shows one")
    if rows := tool_rows(shown):
        output.line()
        output.table(TOOL_HEADERS, rows)
    _render_timeline(found.timeline)
    if not found.is_complete:
        output.warning("The latest calls are not counted, because the store can't be written.")


def _render_timeline(timeline: Timeline) -> None:
    series = [each for each in timeline.series if any(each.writes)]
    if not series:
        return
    step = -(-len(series[0].writes) // _MOST_BARS)
    sums = [[sum(each.writes[at : at + step]) for at in range(0, len(each.writes), step)] for each in series]
    most = max(map(max, sums))
    unit = {MINUTE: "minute", HOUR: "hour", DAY: "day"}[timeline.width]
    output.line()
    output.line(f"Writes since {output.when(timeline.start)}. A full bar is {most:,} in {plural(step, unit)}.")
    for each, counts in zip(series, sums, strict=True):
        bars = "".join(_BARS[-(-count * (len(_BARS) - 1) // most)] for count in counts)
        output.line(f"{bars}  {each.release} {each.tool}")


@click.command("ready")
@click.option("--worker", metavar="NAME", help="The workers to ask about, if not BACKSTAY_WORKER or the host's name.")
@pass_invocation
def ready_command(cli: Invocation, worker: str | None) -> None:
    """Exit with 0 if this host's workers can take a turn, for a readiness probe.

    If none has connected yet, the code in this folder is judged instead.
    """
    from backstay.runtime.agent import connect
    from backstay.runtime.readiness import readiness_by_name

    with connect(cli.agent, url=cli.url, manifest=cli.manifest, name=worker, worker=False) as agent:
        found = readiness_by_name(agent.worker)
    cli.show(found, _render_readiness, ok=found.ready)


def _render_readiness(found: Readiness) -> None:
    output.line(f"Ready, under {', '.join(found.releases)}." if found.ready else f"Not ready: {found.reason}.")


@click.command("watch")
@click.option("--once", is_flag=True, help="Do one round and exit, as from cron.")
@click.option(
    "--every",
    type=options.Seconds(0.1, 86400),
    default=10,
    show_default=True,
    metavar="SECONDS",
    help="Between rounds.",
)
@options.notify
@options.console_url
@pass_invocation
def watch_command(cli: Invocation, once: bool, every: float, notify: tuple[str, ...], console_url: str | None) -> None:
    """Reconcile unknown effects, end drains and rollouts, and judge the canary and the active release.

    It is safe to run twice. Without --once it runs until it is stopped, and --json prints a line for each round
    with news.
    """
    from backstay.control.watch import Backoff, watch_step

    backend, backoff = cli.backend, Backoff()
    notifiers = options.notifiers(notify, console_url or (cli.url if is_server(cli.url) else None))

    def send_notifications() -> list[str]:
        errors = []
        for notifier in notifiers:
            try:
                notifier.step(backend)
            except BackstayError as error:
                errors.append(error.message)
        return errors

    def one_round() -> WatchRound:
        # Notifies before the round too: reconcilers may be slow, and a new recipient gets only later events.
        errors = send_notifications()
        watched = watch_step(backend, backoff)
        return replace(watched, errors=list(dict.fromkeys([*errors, *watched.errors, *send_notifications()])))

    if once:
        watched = one_round()
        cli.show(watched, _render_round, ok=not watched.errors)
        return
    with suppress(KeyboardInterrupt):
        _keep_watching(cli, every, one_round)


def _keep_watching(cli: Invocation, every: float, one_round: Callable[[], WatchRound]) -> None:
    from backstay.control.watch import WatchRound

    last = None
    output.line(f"Watching {cli.agent}, every {every:g} s.", err=True)
    while True:
        try:
            watched = one_round()
        except StoreUnavailable as error:
            watched = WatchRound([], None, [], 0, [error.message])
        canary = watched.canary
        gist: tuple[object, ...] = (
            canary and (canary.release, canary.action, canary.verdict),
            watched.unknown,
            watched.errors,
        )
        gist += (watched.alert and (watched.alert.release, watched.alert.verdict, watched.alert.action),)
        has_acted = watched.retired or watched.settled or (canary and canary.action == "widened")
        if has_acted or gist != last:
            cli.show(watched, _render_round)
        last = gist
        time.sleep(every)


def _render_round(watched: WatchRound) -> None:
    now = output.when(time.time())
    lines = [f"{release} is retired: its drain or rollout has ended" for release in watched.retired]
    lines += [f"{answer.id} ({answer.tool}) is {answer.outcome}" for answer in watched.settled]
    if watched.unknown:
        lines.append(f"{plural(watched.unknown, 'effect')} still UNKNOWN; `backstay reconcile` says why")
    if canary := watched.canary:
        state = canary.verdict if canary.action == "watching" else canary.action
        lines.append(f"canary {canary.release} is {state}: {canary.detail}")
    if alert := watched.alert:
        done = {"alerted": "", "rolled back": ". It was rolled back", "halted": ". All writes are halted"}[alert.action]
        lines.append(f"{alert.release} {'is' if alert.verdict == 'worse' else 'has'} {alert.detail}{done}")
    if not lines and not watched.errors:
        lines.append("nothing to do")
    for text in lines:
        output.line(f"{now}  {text}")
    if canary:
        output.checklist(canary.checks)
    for error in watched.errors:
        output.line(f"{now}  {error}", "red")


@click.command("accept")
@click.argument("release", type=ids.RELEASE)
@options.required_reason
@pass_invocation
def accept_command(cli: Invocation, release: str, reason: str) -> None:
    """Accept that a release behaves differently, so that its ramp goes on or its alert ends."""
    from backstay.control.health.actions import accept_health

    done = cli.call(accept_health, release, reason)
    cli.show(done, lambda _: output.line(f"Accepted that {done.release} is {done.accepted}."))
