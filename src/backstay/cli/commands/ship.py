from pathlib import Path

import click

from backstay.cli import options, output, progress
from backstay.cli.commands.eval import render_eval
from backstay.cli.commands.promote import canary_options, render_promotion
from backstay.cli.shell import Invocation, pass_invocation
from backstay.control.evals import RecordedEval, run_eval
from backstay.control.promotion import WAIVABLE_GATES
from backstay.control.shipping import Shipment, headline, ship, shipment_markdown
from backstay.core.snapshot import CanaryScope


@click.command("ship")
@click.argument("words", metavar="[-- COMMAND...]", nargs=-1, type=click.UNPROCESSED)
@options.labels
@click.option("--markdown", type=options.FILE, help="Write the checklist and the diff here, for a pull request.")
@options.eval_report
@options.eval_suite
@options.kept_credentials
@options.probes
@options.waive(WAIVABLE_GATES, "gate")
@options.outside_state
@options.dry_run
@options.optional_reason
@options.uncontained
@pass_invocation
@canary_options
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

    def evaluate(release: str) -> RecordedEval:
        progress.end()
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
    if shipment.diff:
        output.line(f"{shipment.release.id} differs from {shipment.diff.before} in: {', '.join(shipment.diff.changed)}")
    if shipment.eval:
        render_eval(shipment.eval)
    if shipment.promotion:
        render_promotion(shipment.promotion)
    else:
        output.checklist(shipment.checks)
        output.line(headline(shipment), "red" if shipment.status == "refused" else None, bold=True)
