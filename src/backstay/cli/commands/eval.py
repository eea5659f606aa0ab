from pathlib import Path

import click
from msgspec.structs import replace

from backstay.cli import ids, options, output, progress
from backstay.cli.groups import Group
from backstay.cli.shell import Invocation, pass_invocation
from backstay.control.evals import EvalComparison, RecordedEval, compare_evals, record_eval, run_eval, withdraw_eval
from backstay.core.wording import plural


@click.group("eval", cls=Group)
def eval_command() -> None:
    """Record eval results against a release's digest."""


@eval_command.command("import")
@click.argument("release", type=ids.RELEASE)
@click.argument("file", type=options.FILE)
@click.option("--attest", is_flag=True, help="Vouch that a report with no release_digest tested this release.")
@options.eval_suite
@pass_invocation
def eval_import(cli: Invocation, release: str, file: Path, attest: bool, suite: str | None) -> None:
    """Record a report. A failing one is recorded too, and exits with 1."""
    from backstay.engine.releases import get_release
    from backstay.engine.secrets import Secrets
    from backstay.evidence.reports import read_report

    report = read_report(file, Secrets(cli.call(get_release, release).spec))
    recorded = cli.call(record_eval, release, replace(report, suite=suite or report.suite), attest)
    cli.show(recorded, render_eval, ok=recorded.passed)


@eval_command.command("run")
@click.argument("release", type=ids.RELEASE)
@options.eval_command
@options.eval_report
@options.eval_suite
@options.kept_credentials
@options.uncontained
@pass_invocation
def eval_run(
    cli: Invocation, release: str, words: tuple[str, ...], report: Path | None, suite: str | None, keep: tuple[str, ...]
) -> None:
    """Run your eval on a checkout of the release, with writes recorded but not sent, and record the result.

    COMMAND may write its report to $BACKSTAY_EVAL_REPORT. With no report, its exit status is the one case.
    """
    progress.end()
    recorded = run_eval(cli.backend, release, words, project=cli.project, report=report, suite=suite, keep=keep)
    cli.show(recorded, render_eval, ok=recorded.passed)


@eval_command.command("compare")
@click.argument("before", type=ids.RELEASE)
@click.argument("after", type=ids.RELEASE)
@click.option("--strict", is_flag=True, help="Exit with 1 if a case regressed.")
@pass_invocation
def eval_compare(cli: Invocation, before: str, after: str, strict: bool) -> None:
    """List the cases that regressed, were fixed or went missing between two releases."""
    found = cli.call(compare_evals, before, after)
    cli.show(found, _render_comparison, ok=not (strict and found.regressed))


@eval_command.command("withdraw")
@click.argument("release", type=ids.RELEASE)
@click.argument("suite")
@options.required_reason
@pass_invocation
def eval_withdraw(cli: Invocation, release: str, suite: str, reason: str) -> None:
    """Stop counting the result of a suite that can't be run again. The ledger keeps it, and the reason."""
    counted = cli.call(withdraw_eval, release, suite, reason)
    cli.show(
        {"release": release, "withdrawn": suite, "suites": counted},
        lambda _: output.line(f"{suite} no longer counts for {release}. These do: {', '.join(counted) or 'none'}."),
    )


def _render_comparison(found: EvalComparison) -> None:
    output.line(f"{found.before} → {found.after}: {plural(found.regressed, 'case')} regressed", bold=True)
    most = output.MOST_LISTED
    for suite in found.suites:
        output.line(f"{suite.suite}: " + ", ".join(f"{count:,} {kind}" for kind, count in suite.counts.items()))
        rows: list[tuple[str, str, str, str]] = []
        rows += [("regressed", change.name, change.after, change.detail) for change in suite.regressed[:most]]
        rows += [("fixed", change.name, change.after, "") for change in suite.fixed[:most]]
        rows += [("missing", case.name, f"was {case.status}", "") for case in suite.missing[:most]]
        output.table((), [(*row[:3], output.brief(row[3], 72)) for row in rows], "  ")
        if len(rows) < sum(suite.counts.values()) - suite.counts["added"]:
            output.line("  and more; --json lists up to 1,000 of each kind")


def render_eval(recorded: RecordedEval) -> None:
    """Prints a suite's verdict, after the first cases that didn't pass."""
    tally = recorded.tally
    counts = f"{tally.passed:,} passed, {tally.failed:,} failed, {tally.errored:,} errored, {tally.skipped:,} skipped"
    verdict = "passes" if recorded.passed else f"fails ({recorded.shortfall})"
    output.table((), [(case.status, case.name, output.brief(case.detail, 72)) for case in recorded.gaps], "  ")
    if recorded.unsent:
        output.line(f"{plural(recorded.unsent, 'write')} recorded and not sent.")
    output.line(f"{recorded.release} {verdict} {recorded.suite}: {counts}", "green" if recorded.passed else "red")
