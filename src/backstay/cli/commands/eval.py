from pathlib import Path

import click
from msgspec.structs import replace

from backstay.cli import output
from backstay.cli.shell import Shell, required_reason, with_shell
from backstay.control.evals import EvalComparison, RecordedEval, compare_evals, record_eval, run_eval, withdraw_eval
from backstay.core.wording import plural

_MOST_LISTED = 20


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
    from backstay.engine.endings import Secrets
    from backstay.engine.releases import get_release
    from backstay.evidence.reports import read_report

    report = read_report(file, Secrets(shell.call(get_release, release).spec))
    recorded = shell.call(record_eval, release, replace(report, suite=suite or report.suite), attest)
    shell.show(recorded, _render, ok=recorded.passed)


@command.command()
@click.argument("release")
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
@click.option("--report", type=click.Path(dir_okay=False, path_type=Path), help="The report that COMMAND writes.")
@click.option("--suite", metavar="NAME", help="The suite's name, if not the report's own.")
@click.option("--keep", metavar="CREDENTIAL", multiple=True, help="Pass on a credential that only writes declare.")
@with_shell
def run(
    shell: Shell, release: str, words: tuple[str, ...], report: Path | None, suite: str | None, keep: tuple[str, ...]
) -> None:
    """Run your eval on a checkout of the release, with writes recorded but not sent, and record the result.

    COMMAND may write its report to $BACKSTAY_EVAL_REPORT. With no report, its exit status is the one case.
    """
    project = shell.manifest.parent if shell.manifest else None
    recorded = run_eval(shell.backend, release, words, project=project, report=report, suite=suite, keep=keep)
    shell.show(recorded, _render, ok=recorded.passed)


@command.command()
@click.argument("before")
@click.argument("after")
@click.option("--strict", is_flag=True, help="Exit with 1 if a case regressed.")
@with_shell
def compare(shell: Shell, before: str, after: str, strict: bool) -> None:
    """List the cases that regressed, were fixed or went missing between two releases."""
    found = shell.call(compare_evals, before, after)
    shell.show(found, _render_comparison, ok=not (strict and found.regressed))


@command.command()
@click.argument("release")
@click.argument("suite")
@required_reason
@with_shell
def withdraw(shell: Shell, release: str, suite: str, reason: str) -> None:
    """Stop counting the result of a suite that can't be run again. The ledger keeps it, and the reason."""
    counted = shell.call(withdraw_eval, release, suite, reason)
    shell.show(
        {"release": release, "withdrawn": suite, "suites": counted},
        lambda _: output.line(f"{suite} no longer counts for {release}. These do: {', '.join(counted) or 'none'}."),
    )


def _render_comparison(found: EvalComparison) -> None:
    output.line(f"{found.before} → {found.after}: {plural(found.regressed, 'case')} regressed", bold=True)
    for suite in found.suites:
        output.line(f"{suite.suite}: " + ", ".join(f"{count:,} {kind}" for kind, count in suite.counts.items()))
        rows: list[tuple[str, str, str, str]] = []
        rows += [("regressed", change.name, change.after, change.detail) for change in suite.regressed[:_MOST_LISTED]]
        rows += [("fixed", change.name, change.after, "") for change in suite.fixed[:_MOST_LISTED]]
        rows += [("missing", case.name, f"was {case.status}", "") for case in suite.missing[:_MOST_LISTED]]
        output.table((), [(*row[:3], output.brief(row[3], 72)) for row in rows], "  ")
        if len(rows) < sum(suite.counts.values()) - suite.counts["added"]:
            output.line("  and more; --json lists up to 1,000 of each kind")


def _render(recorded: RecordedEval) -> None:
    tally = recorded.tally
    counts = f"{tally.passed} passed, {tally.failed} failed, {tally.errored} errored, {tally.skipped} skipped"
    verdict = "passes" if recorded.passed else f"fails ({recorded.shortfall})"
    output.table((), [(case.status, case.name, output.brief(case.detail, 72)) for case in recorded.gaps], "  ")
    if recorded.unsent:
        output.line(f"{plural(recorded.unsent, 'write')} recorded and not sent.")
    output.line(f"{recorded.release} {verdict} {recorded.suite}: {counts}", "green" if recorded.passed else "red")
