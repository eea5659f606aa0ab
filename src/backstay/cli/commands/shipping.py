"""The commands that take a release through the gates: `ship`, `promote`, `validate` and `probe`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from backstay.cli import ids, options, output, progress
from backstay.cli.commands.evals import render_eval
from backstay.cli.invocation import Invocation, pass_invocation
from backstay.control.evals import RecordedEval, run_eval
from backstay.control.probes import ProbeReport, record_expectations, run_probes
from backstay.control.promotion import WAIVABLE_GATES, Promotion, prepare_and_promote
from backstay.control.releases import list_releases
from backstay.control.validation import Validated, validate_release
from backstay.core.errors import InvalidInput, Refused
from backstay.core.snapshot import CanaryScope
from backstay.core.wording import first_few, plural
from backstay.evidence.probes import PROBES_NAME, ProbeResult

if TYPE_CHECKING:
    from backstay.control.shipping import Shipment
    from backstay.evidence.probes.drafting import DraftedProbe

_FATES = {
    "replan": "is retired; {runs} will be replanned under {release}",
    "cancel": "is retired; {runs} cancelled",
    "drain": "is draining {runs}; keep a worker on its files until `backstay status` shows it retired",
}
_DECISIONS = {"allowed": "allowed", "approval": "needs approval", "blocked": "blocked"}


def _canary_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that make a canary, and passes the command their `scope`: None for the active release."""

    @click.option("--to", type=click.Choice(["active", "canary"]), help="The stage. A scope implies canary.")
    @click.option("--percent", type=float, metavar="N", help="Canary: this share of runs, picked by run id.")
    @click.option("--ramp", metavar="5,25,100", help="Canary: percentages that `backstay watch` steps through.")
    @click.option("--tenant", multiple=True, metavar="NAME", help="Canary: this tenant's runs. Repeats.")
    @click.option("--worker", multiple=True, metavar="NAME", help="Canary: runs that this worker starts. Repeats.")
    @click.option("--workspace", multiple=True, metavar="NAME", help="Canary: runs started in this workspace. Repeats.")
    @wraps(command)
    def with_scope(
        cli: Invocation,
        to: str | None,
        percent: float | None,
        ramp: str | None,
        tenant: tuple[str, ...],
        worker: tuple[str, ...],
        workspace: tuple[str, ...],
        **others: Any,
    ) -> None:
        scope = _scope(percent, _percentages(ramp), list(tenant), list(worker), list(workspace))
        if scope is not None and to == "active":
            raise InvalidInput("an active release takes all the work, so it has no scope", hint="Use --to canary.")
        command(cli, scope=CanaryScope() if scope is None and to == "canary" else scope, **others)

    return with_scope


def _scope(
    percent: float | None, ramp: list[float], tenants: list[str], workers: list[str], workspaces: list[str]
) -> CanaryScope | None:
    """Returns the canary's scope. A ramp alone starts at its first step, and otherwise follows the other options."""
    if percent is not None or tenants or workers or workspaces:
        return CanaryScope(percent or 0, tenants, workers, workspaces, ramp)
    return CanaryScope(ramp[0], ramp=ramp[1:]) if ramp else None


def _percentages(ramp: str | None) -> list[float]:
    try:
        return [] if ramp is None else [float(step.strip().removesuffix("%")) for step in ramp.split(",")]
    except ValueError:
        raise InvalidInput(f"--ramp takes percentages such as 5,25,100, not {ramp!r}") from None


def _promotion_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that `promote` and `ship` share, and passes the command an `Invocation`."""
    decorators = [
        options.probes,
        options.waive(WAIVABLE_GATES, "gate"),
        options.outside_state,
        options.dry_run,
        options.optional_reason,
        options.uncontained,
        pass_invocation,
        _canary_options,
    ]
    for decorate in reversed(decorators):
        command = decorate(command)
    return command


@click.command("promote")
@click.argument("release", type=ids.RELEASE)
@_promotion_options
def promote_command(
    cli: Invocation,
    release: str,
    scope: CanaryScope | None,
    probes_file: Path | None,
    waive: tuple[str, ...],
    dry_run: bool,
    states: dict[str, Path | None],
    reason: str,
) -> None:
    """Put a release into service, if it passes the gates. It runs those that it can, even in a dry run."""
    from backstay.client.wire import Forbidden

    try:
        done = prepare_and_promote(
            cli.backend,
            release,
            scope=scope,
            waive=waive,
            reason=reason,
            probes_file=cli.probes_file(probes_file),
            states=states,
            dry_run=dry_run,
        )
    except Forbidden as refusal:
        # The first step that is refused may be one that needs only the role ci.
        refusal.hint = "Promoting needs a token with the role operator, for this agent."
        raise
    cli.show(done, _render_dry_run if dry_run else _render_promotion, ok=done.allowed)


def _render_dry_run(plan: Promotion) -> None:
    output.checklist(plan.checks)
    fate = f"{plan.stage}{', by a rollout' if plan.outgoing else ''}" if plan.allowed else "refused"
    output.line(f"{plan.release} would be {fate}. No stage changed.", bold=True)


def _render_promotion(done: Promotion) -> None:
    """Prints the checklist, and what the promotion changed."""
    output.checklist(done.checks)
    already = "" if done.changed else " already"
    if done.scope:
        output.line(f"{done.release} is{already} the canary, for {done.scope.describe()}.", bold=True)
        widens = "follow the ramp and " if done.scope.ramp else ""
        output.next_step(f"keep `backstay watch` running, to {widens}end the canary if it is worse.")
        return
    output.line(f"{done.release} is{already} active{', and rolling out' if done.outgoing else ''}.", bold=True)
    for old, count in done.outgoing.items():
        output.line(f"{old} goes on serving on {plural(count, 'worker')}, and is retired when the last has gone.")
    for old, count in done.superseded.items():
        fate = _FATES[done.in_flight].format(runs=plural(count, "unfinished run"), release=done.release)
        output.line(f"{old} {fate if count else 'had no unfinished work, and is retired'}.")
    output.on_the_wire(done.on_the_wire)
    if done.outgoing:
        output.next_step("restart the workers on the new code, one at a time. `backstay status` shows the progress")


@click.command("ship")
@click.argument("words", metavar="[-- COMMAND...]", nargs=-1, type=click.UNPROCESSED)
@options.labels
@click.option("--markdown", type=options.FILE, help="Write the checklist and the diff here, for a pull request.")
@options.eval_report
@options.eval_suite
@options.kept_credentials
@_promotion_options
def ship_command(
    cli: Invocation,
    words: tuple[str, ...],
    labels: dict[str, str],
    markdown: Path | None,
    report: Path | None,
    suite: str | None,
    keep: tuple[str, ...],
    probes_file: Path | None,
    waive: tuple[str, ...],
    states: dict[str, Path | None],
    dry_run: bool,
    reason: str,
    scope: CanaryScope | None,
) -> None:
    """Create the release, gather its evidence, run the eval COMMAND, and promote it or say what is missing.

    It is safe to run twice, and does nothing when nothing changed.
    """
    from backstay.control.shipping import ship, shipment_markdown

    evaluated: list[str] = []

    def evaluate(release: str) -> RecordedEval:
        from backstay.evidence.evals import keeping_report

        progress.end()
        # The first is the new release, and its report is the one that the user's CI goes on to read.
        with keeping_report(words, report) if evaluated else nullcontext():
            evaluated.append(release)
            return run_eval(cli.backend, release, words, project=cli.project, report=report, suite=suite, keep=keep)

    if markdown:
        # A path that can't be written must fail before the promotion, and an old result must not outlive a failure.
        markdown.write_text("`backstay ship` did not finish. Its log says why.\n", encoding="utf-8")
    shipment = ship(
        cli.backend,
        cli.required_manifest,
        evaluate=evaluate if words else None,
        labels=labels,
        reason=reason,
        scope=scope,
        waive=waive,
        probes_file=cli.probes_file(probes_file),
        states=states,
        dry_run=dry_run,
    )
    if markdown:
        markdown.write_text(shipment_markdown(shipment), encoding="utf-8")
    cli.show(shipment, _render_shipment, ok=shipment.status != "refused")


def _render_shipment(shipment: Shipment) -> None:
    from backstay.control.shipping import headline

    if shipment.diff:
        output.line(f"{shipment.release.id} differs from {shipment.diff.before} in: {', '.join(shipment.diff.changed)}")
    if shipment.eval:
        render_eval(shipment.eval)
    if shipment.active_eval:
        output.line(f"{shipment.active_eval.release} had no eval, which a rollback to it needs, so it was run too:")
        render_eval(shipment.active_eval)
    if shipment.promotion:
        _render_promotion(shipment.promotion)
    else:
        output.checklist(shipment.checks)
        output.line(headline(shipment), "red" if shipment.status == "refused" else None, bold=True)


@click.command("validate")
@click.argument("release", type=ids.RELEASE)
@click.option("--download", is_flag=True, help="Fetch the declared tokenizer if it is not on this machine.")
@pass_invocation
def validate_command(cli: Invocation, release: str, download: bool) -> None:
    """Check that a release loads, fits its model and keeps to the policy. The result is recorded."""
    validated = validate_release(cli.backend, release, download=download)
    cli.show(validated, _render_validation, ok=validated.passed)


def _render_validation(validated: Validated) -> None:
    output.checklist(validated.checks)
    output.line(f"{validated.release} is {'valid' if validated.passed else 'not valid'}.", bold=True)


@click.command("probe")
@click.argument("release", required=False, type=ids.RELEASE)
@options.probes
@click.option("--record", is_flag=True, help="First draft the missing probes and expectations into the file.")
@click.option("--again", metavar="PROBE", multiple=True, help="Record this probe's expectations afresh. Repeats.")
@options.uncontained
@pass_invocation
def probe_command(
    cli: Invocation, release: str | None, probes_file: Path | None, record: bool, again: tuple[str, ...]
) -> None:
    """Run a release's real tools against a fake API, and record the result. By default, the latest release's."""
    release = release or _latest(cli)
    path = probes_file or cli.folder / PROBES_NAME
    if record or again:
        drafts = record_expectations(cli.backend, release, path, again)
        cli.tell(drafts, lambda _: _render_drafts(drafts, path))
        if not path.exists():
            return cli.show({"release": release, "results": []}, lambda _: None)
    report = run_probes(cli.backend, release, path)
    if report is None:
        error = InvalidInput if probes_file else Refused
        raise error(f"there is no {path}", hint=f"Draft it: `backstay probe {release} --record`.")
    return cli.show(report, _render_probes, ok=not report.check.blocks)


def _latest(cli: Invocation) -> str:
    if releases := cli.call(list_releases):
        return releases[-1].id
    raise Refused(f"{cli.agent} has no release yet", hint="Run `backstay release create --reason TEXT`.")


def _render_drafts(drafts: list[DraftedProbe], path: Path) -> None:
    if recorded := [draft for draft in drafts if not draft.problems]:
        output.line(f"Recorded {plural(len(recorded), 'probe')} in {path.name}. Read what it expects, then commit it.")
    if unrecorded := [draft.name for draft in drafts if draft.problems]:
        output.line(f"Nothing was recorded for {', '.join(unrecorded)}. Mend it, then record again.", "yellow")
    if not drafts:
        output.line("No write tool lacks a probe, and no probe its expectations. `--again PROBE` records one afresh.")


def _render_probes(report: ProbeReport) -> None:
    width = max((len(result.name) for result in report.results), default=0)
    for result in report.results:
        mark, colour = output.MARKS[result.status]
        first, *rest = result.problems or [_summary(result)]
        output.line(f"  {mark} {result.name:<{width}}  {first}", colour)
        for problem in rest:
            output.line(f"{'':<{width + 6}}{problem}", colour)
    check, failed = report.check, [result.name for result in report.results if result.status == "failed"]
    if failed:
        output.line(f"{report.release} fails {plural(len(failed), 'probe')}.", bold=True)
        again = f"backstay probe {report.release} --again {failed[0]}"
        output.next_step(f"mend the release or the probe. If only its expectations are old, `{again}` renews them.")
        return
    output.line(f"{report.release}: {check.detail}.", bold=True)
    if check.fix:
        output.next_step(check.fix)


def _summary(result: ProbeResult) -> str:
    seen = result.seen
    calls = [f"{call.effect or 'call'} {_DECISIONS[call.decision]}" for call in seen.calls]
    shown = first_few(seen.requests + seen.browser + [f"used {name}" for name in seen.databases], 2)
    unseen = "uncontained, so only what Python did was seen" if seen.uncontained else ""
    return "; ".join(filter(None, [", ".join(calls), shown, unseen, "" if shown or unseen else "no request"]))
