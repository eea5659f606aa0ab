"""The commands that evaluate and compare releases: `eval`, `matrix`, `bisect` and `schema`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from msgspec.structs import replace

from backstay.cli import ids, options, output, progress
from backstay.cli.invocation import Group, Invocation, pass_invocation
from backstay.control.evals import (
    EvalComparison,
    RecordedEval,
    compare_evals,
    record_eval,
    run_eval,
    run_suite,
    withdraw_eval,
)
from backstay.core.evidence import EvalReport
from backstay.core.mixes import Conflict
from backstay.core.release import Schema
from backstay.core.wording import first_few, plural

if TYPE_CHECKING:
    from backstay.compat import SchemaCheck
    from backstay.control.bisection import Bisection, BisectionTrial, Matrix, Mix

_SCREENFUL = 32
_MOST_COLUMNS = 6
_MOST_CONFLICTS = 8
_MOST_NAMES = 8
_SCHEMA: Any = Schema | bool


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


@click.command("matrix")
@click.argument("before", type=ids.RELEASE)
@click.argument("after", type=ids.RELEASE)
@pass_invocation
def matrix_command(cli: Invocation, before: str, after: str) -> None:
    """List the mixes of two releases' components: evaluated, incompatible or untested."""
    from backstay.control.bisection import matrix

    found = cli.call(matrix, before, after)
    cli.show(found.mixes, lambda _: _render_matrix(found))
    if cli.as_json and len(found.mixes) < found.total:
        output.line(f"{_summary(found)} Only those that are stored releases are listed.", err=True)


def _render_matrix(found: Matrix) -> None:
    if not found.components and not found.independent:
        output.line(f"{found.first} and {found.second} are the same release, so there is nothing to mix.")
        return
    output.line(
        f"{found.first} and {found.second} differ in {_names(found.components + found.independent)}.", bold=True
    )
    if found.independent:
        output.line(f"Declared independent, so left out of the mixes: {_names(found.independent)}.")
    output.line()
    whole = found.total <= _SCREENFUL
    _render_mixes(found, found.mixes if whole else [mix for mix in found.mixes if mix.release][:_SCREENFUL])
    output.line()
    output.line(_summary(found) + ("" if whole else " The table has only those that are stored releases."), bold=True)
    _render_conflicts("Incompatible:", found.conflicts, "red")
    _render_conflicts("Hazards, which only an eval can settle:", found.hazards, "yellow")
    if found.total > 2:
        output.line()
        output.next_step(
            f"`backstay bisect {found.first} {found.second} -- COMMAND` finds the change at fault; "
            f"`backstay release compose {found.second} --take {found.components[0]}={found.first}` makes a mix."
        )


def _render_mixes(found: Matrix, mixes: list[Mix]) -> None:
    if len(found.components) <= _MOST_COLUMNS:
        rows = [(*mix.components.values(), mix.verdict, mix.release) for mix in mixes]
        output.table((*found.components, "verdict", "release"), rows, "  ")
        return
    taken = [[name for name, source in mix.components.items() if source == found.second] for mix in mixes]
    output.table(
        ("release", "verdict", f"taken from {found.second}"),
        [
            (mix.release, mix.verdict, "everything" if names == found.components else _names(names) or "nothing")
            for mix, names in zip(mixes, taken, strict=True)
        ],
        "  ",
    )


def _summary(found: Matrix) -> str:
    never = found.total - found.passed - found.failed
    counts = f"{found.passed} passed, {found.failed} failed" if found.failed else f"{found.passed} passed"
    if found.total.bit_length() > 40:
        return f"2^{len(found.components)} tuples: {counts}, the rest never evaluated."
    some = "some" if found.incompatible is None else f"{found.incompatible:,}"
    which = f", of which {some} can't work" if found.incompatible != 0 else ""
    return f"{plural(found.total, 'tuple')}: {counts}, {never:,} never evaluated{which}."


def _render_conflicts(title: str, conflicts: list[Conflict], colour: str) -> None:
    if conflicts:
        output.line()
        output.line(title, colour)
    for one in conflicts[:_MOST_CONFLICTS]:
        first, second = (_names(names, " or ") for names in (one.first_components, one.second_components))
        output.line(f"  {one.first}'s {first} with {one.second}'s {second}")
        output.line(f"    {one.reason}")
        if one.call:
            output.line(f"    It would reject a real call: `backstay why {one.call}`.")
    output.and_more(len(conflicts) - _MOST_CONFLICTS, None)


def _names(names: list[str], joint: str = ", ") -> str:
    return first_few(names, _MOST_NAMES, joint)


@click.command("bisect")
@click.argument("good", type=ids.RELEASE)
@click.argument("bad", type=ids.RELEASE)
@options.eval_command
@options.eval_report
@options.eval_suite
@options.kept_credentials
@click.option("--fresh", is_flag=True, help="Reuse no recorded result, as after a change to the eval itself.")
@options.uncontained
@pass_invocation
def bisect_command(
    cli: Invocation,
    good: str,
    bad: str,
    words: tuple[str, ...],
    report: Path | None,
    suite: str | None,
    keep: tuple[str, ...],
    fresh: bool,
) -> None:
    """Find the smallest set of changes from release GOOD to release BAD that makes an eval fail.

    It runs COMMAND on a few mixes, as `eval run` does, and skips those that can't work. Its results count
    for no gate. It reuses any that the same COMMAND, or the same --suite, has recorded.
    """
    from backstay.control.bisection import BisectionTrial, bisect

    progress.end()

    def evaluate(release: str) -> EvalReport:
        return run_suite(cli.backend, release, words, cli.project, report, suite, keep)[0]

    for found in bisect(cli.backend, good, bad, words, evaluate, suite=suite, reuse=not fresh):
        if isinstance(found, BisectionTrial):
            cli.tell(found, lambda trial: _render_trial(trial, good, bad))
        else:
            cli.show(found, _render_bisection)


def _render_trial(trial: BisectionTrial, good: str, bad: str) -> None:
    changes = output.brief(", ".join(trial.changes), 80)
    mix = "" if trial.release in (good, bad) else f" ({good} with {bad}'s {changes})"
    verdict = f"fails ({trial.shortfall})" if trial.shortfall else "passes"
    recorded = ", as recorded" if trial.source == "recorded" else ""
    output.line(f"{trial.release}{mix} {verdict}{recorded}", "red" if trial.shortfall else "green")


def _render_bisection(found: Bisection) -> None:
    output.line()
    together = " together" if len(found.cause) > 1 else ""
    output.line(f"The regression comes from {found.bad}'s {' and '.join(found.cause)}{together}.", bold=True)
    for conflict in found.bound:
        names = dict.fromkeys((*conflict.first_components, *conflict.second_components))
        output.line(f"  {' and '.join(names)} can't be told apart: {conflict.reason}")
    mixes = f"{2 ** len(found.components):,}" if len(found.components) <= 40 else f"2^{len(found.components)}"
    output.line(f"It took {plural(found.runs, 'run')} of the eval, for {mixes} tuples.")
    steps = f"`backstay release diff {found.good} {found.release}` shows it."
    if len(found.revert) < len(found.components):
        take = " ".join(f"--take {name}={found.good}" for name in found.revert)
        steps += f" `backstay release compose {found.bad} {take}` keeps the rest."
    output.next_step(steps)


@click.group("schema", cls=Group)
def schema_command() -> None:
    """Compare JSON Schemas. It needs no agent and no store."""


@schema_command.command("check")
@click.argument("writer", type=options.FILE)
@click.argument("reader", type=options.FILE)
@pass_invocation
def schema_check(cli: Invocation, writer: Path, reader: Path) -> None:
    """Decide whether READER accepts everything that WRITER emits. It exits with 1 unless that is proved.

    A writer that lists `properties` and is silent on others emits only those.
    """
    from backstay.compat import check_schemas
    from backstay.manifest.documents import read_document

    found = check_schemas(read_document(writer, _SCHEMA), read_document(reader, _SCHEMA))
    cli.show(found, _render_schema_check, ok=found.verdict == "compatible")


def _render_schema_check(found: SchemaCheck) -> None:
    colour = {"compatible": "green", "incompatible": "red", "undecided": "yellow"}[found.verdict]
    output.line(found.verdict, colour, bold=True)
    output.line(f"  {found.reason}")
    if found.verdict == "incompatible":
        output.line(f"  Witness: {output.json_text(found.witness)}")
    for hazard in found.hazards:
        output.warning(f"{hazard.message}", "  ")
