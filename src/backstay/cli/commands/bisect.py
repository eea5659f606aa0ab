from pathlib import Path

import click

from backstay.cli import ids, options, output, progress
from backstay.cli.shell import Invocation, pass_invocation
from backstay.control.bisection import Bisection, BisectionTrial, bisect
from backstay.control.evals import run_suite
from backstay.core.evidence import EvalReport
from backstay.core.wording import plural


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
