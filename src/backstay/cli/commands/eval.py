from pathlib import Path

import click
from msgspec.structs import replace

from backstay.cli import output
from backstay.cli.shell import Shell, with_shell
from backstay.control.evals import RecordedEval, record_eval


@click.group("eval")
def command() -> None:
    """Record eval results against a release's digest."""


@command.command("import")
@click.argument("release")
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--attest", is_flag=True, help="Vouch that a report with no release_digest tested this release.")
@click.option("--suite", metavar="NAME", help="The suite's name, if not the report's own.")
@with_shell
def import_(shell: Shell, release: str, file: Path, attest: bool, suite: str | None) -> None:
    """Record a report. A failing one is recorded too, and exits with 1."""
    from backstay.evidence.reports import read_report

    report = read_report(file)
    recorded = shell.call(record_eval, release, replace(report, suite=suite or report.suite), attest)
    shell.show(recorded, _render, ok=recorded.passed)


def _render(recorded: RecordedEval) -> None:
    tally = recorded.tally
    counts = f"{tally.passed} passed, {tally.failed} failed, {tally.errored} errored, {tally.skipped} skipped"
    verdict = "passes" if recorded.passed else f"fails ({recorded.shortfall})"
    output.line(f"{recorded.release} {verdict} {recorded.suite}: {counts}", "green" if recorded.passed else "red")
