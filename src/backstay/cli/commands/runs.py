from collections.abc import Sequence
from functools import partial

import click

from backstay.cli import ids, options, output
from backstay.cli.groups import Group
from backstay.cli.listing import show_pages
from backstay.cli.searching import with_search
from backstay.cli.shell import Shell, with_shell
from backstay.control.runs import (
    RunDetail,
    RunSummary,
    Unparked,
    cancel_runs,
    list_runs,
    park_runs,
    show_run,
    unblock_run,
    unpark_runs,
)
from backstay.core.errors import InvalidInput
from backstay.core.events import Search
from backstay.core.runs import RunStatus
from backstay.core.wording import plural
from backstay.engine.holders import score_run


@click.group("runs", cls=Group)
def command() -> None:
    """List and show runs, and score, cancel, park or unblock them."""


@command.command("list")
@options.only_release
@click.option(
    "--status",
    type=options.Words(list(RunStatus)),
    metavar="STATUS",
    help=f"Only those that are: {', '.join(RunStatus)}.",
)
@options.limit
@with_shell
@with_search
def list_(shell: Shell, release: str | None, status: RunStatus | None, limit: int | None, search: Search) -> None:
    """List the runs."""
    show_pages(shell, partial(shell.call, list_runs, release, status, search=search), limit, _render, "No runs.")


def _render(runs: Sequence[RunSummary]) -> None:
    output.table(
        ("id", "release", "status", "tenant", "updated", "held"),
        [(run.id, run.release, run.status, run.tenant, output.when(run.updated_at), run.blocked) for run in runs],
    )


@command.command()
@click.argument("run", type=ids.RUN)
@click.option("--before", type=ids.EFFECT, help="Show the calls that came before this one.")
@with_shell
def show(shell: Shell, run: str, before: str | None) -> None:
    """Show a run's turns, with their reads and writes."""
    shell.show(shell.call(show_run, run, before=before), _render_story)


def _render_story(story: RunDetail) -> None:
    _render([story.run])
    if story.earlier:
        output.line(f"--before {story.earlier} shows its earlier calls.")
    for turn in story.turns:
        output.line()
        output.line(f"Turn {turn.number}, under {turn.release}", bold=True)
        output.effects(turn.calls, indent="  ")
    for failed in story.failed_turns:
        output.line(f"Under {failed.release}, {plural(failed.count, 'turn')} {failed.problem}", "red")
    for action in story.actions:
        reason = f": {action.facts['reason']}" if action.facts.get("reason") else ""
        output.line(f"{output.when(action.at)}  {action.kind.partition('_')[2]} by {action.actor}{reason}")


@command.command("score")
@click.argument("run", type=ids.RUN)
@click.argument("score", type=float)
@with_shell
def score_(shell: Shell, run: str, score: float) -> None:
    """Record how well a run went, from 0 to 1. It replaces an earlier score."""
    shell.call(score_run, run, score)
    shell.show({"run": run, "score": score}, lambda _: output.line(f"Run {run} has a score of {score:g}."))


@command.command()
@click.argument("runs", metavar="[RUN]...", nargs=-1, type=ids.RUN)
@click.option("--release", type=ids.RELEASE, help="Every unfinished run of this release.")
@options.optional_reason
@with_shell
def cancel(shell: Shell, runs: tuple[str, ...], release: str | None, reason: str) -> None:
    """Give up unfinished runs. What they have already done stands."""
    cancelled = shell.call(cancel_runs, runs, release, reason)
    shell.show({"cancelled": cancelled}, lambda _: output.line(f"Cancelled {plural(len(cancelled), 'run')}."))


@command.command()
@click.argument("run", type=ids.RUN)
@options.required_reason
@with_shell
def unblock(shell: Shell, run: str, reason: str) -> None:
    """Let a held run write again."""
    shell.show(shell.call(unblock_run, run, reason), lambda found: output.line(f"Run {found.id} may write again."))


@command.command()
@click.argument("runs", metavar="[RUN]...", nargs=-1, type=ids.RUN)
@click.option("--unreadable-by", type=ids.RELEASE, help="Every run whose state or payload this release can't read.")
@options.required_reason
@with_shell
def park(shell: Shell, runs: tuple[str, ...], unreadable_by: str | None, reason: str) -> None:
    """Set runs aside, with their state and payload, until they are brought back."""
    shell.show(
        shell.call(park_runs, reason, runs, unreadable_by),
        lambda done: output.line(f"Parked {plural(done.count, 'run')}. `backstay runs unpark` brings a run back."),
    )


@command.command()
@click.argument("runs", metavar="[RUN]...", nargs=-1, type=ids.PARKED_RUN)
@click.option("--all", "every", is_flag=True, help="Every parked run.")
@options.optional_reason
@with_shell
def unpark(shell: Shell, runs: tuple[str, ...], every: bool, reason: str) -> None:
    """Bring back parked runs that the active release can read. The rest stay parked."""
    if every == bool(runs):
        raise InvalidInput("say which runs to bring back", hint="Give their ids, or --all.")
    batches = [shell.call(unpark_runs, runs, reason)]
    while after := batches[-1].after:
        batches.append(shell.call(unpark_runs, runs, reason, after))
    refused = {run: why for batch in batches for run, why in batch.refused.items()}
    hint = next((batch.hint for batch in batches if batch.hint), None)
    done = Unparked([run for batch in batches for run in batch.runs], refused, hint, None)
    shell.show(done, _render_unparked, ok=not refused)


def _render_unparked(done: Unparked) -> None:
    output.line(f"Brought back {plural(len(done.runs), 'run')}.")
    if done.refused:
        first = list(done.refused.values())[:3]
        output.error("\n".join([f"{plural(len(done.refused), 'run')} still parked", *first]), done.hint)
