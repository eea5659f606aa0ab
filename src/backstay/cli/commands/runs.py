from collections.abc import Sequence
from functools import partial

import click

from backstay.cli import ids, options, output
from backstay.cli.groups import Group
from backstay.cli.listing import show_pages
from backstay.cli.searching import with_search
from backstay.cli.shell import Invocation, pass_invocation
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
def runs_command() -> None:
    """List and show runs, and score, cancel, park or unblock them."""


@runs_command.command("list")
@options.only_release
@click.option(
    "--status",
    type=options.Words(list(RunStatus)),
    metavar="STATUS",
    help=f"Only those that are: {', '.join(RunStatus)}.",
)
@options.limit
@pass_invocation
@with_search
def runs_list(
    cli: Invocation, release: str | None, status: RunStatus | None, limit: int | None, search: Search
) -> None:
    """List the runs."""
    show_pages(cli, partial(cli.call, list_runs, release, status, search=search), limit, _render_runs, "No runs.")


def _render_runs(runs: Sequence[RunSummary]) -> None:
    output.table(
        ("id", "release", "status", "tenant", "updated", "held"),
        [(run.id, run.release, run.status, run.tenant, output.when(run.updated_at), run.blocked) for run in runs],
    )


@runs_command.command("show")
@click.argument("run", type=ids.RUN)
@click.option("--before", type=ids.EFFECT, help="Show the calls that came before this one.")
@pass_invocation
def runs_show(cli: Invocation, run: str, before: str | None) -> None:
    """Show a run's turns, with their reads and writes."""
    cli.show(cli.call(show_run, run, before=before), _render_story)


def _render_story(story: RunDetail) -> None:
    _render_runs([story.run])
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


@runs_command.command("score")
@click.argument("run", type=ids.RUN)
@click.argument("score", type=float)
@pass_invocation
def runs_score(cli: Invocation, run: str, score: float) -> None:
    """Record how well a run went, from 0 to 1. It replaces an earlier score."""
    cli.call(score_run, run, score)
    cli.show({"run": run, "score": score}, lambda _: output.line(f"Run {run} has a score of {score:g}."))


@runs_command.command("cancel")
@click.argument("runs", metavar="[RUN]...", nargs=-1, type=ids.RUN)
@click.option("--release", type=ids.RELEASE, help="Every unfinished run of this release.")
@options.optional_reason
@pass_invocation
def runs_cancel(cli: Invocation, runs: tuple[str, ...], release: str | None, reason: str) -> None:
    """Give up unfinished runs. What they have already done stands."""
    cancelled = cli.call(cancel_runs, runs, release, reason)
    cli.show({"cancelled": cancelled}, lambda _: output.line(f"Cancelled {plural(len(cancelled), 'run')}."))


@runs_command.command("unblock")
@click.argument("run", type=ids.RUN)
@options.required_reason
@pass_invocation
def runs_unblock(cli: Invocation, run: str, reason: str) -> None:
    """Let a held run write again."""
    cli.show(cli.call(unblock_run, run, reason), lambda found: output.line(f"Run {found.id} may write again."))


@runs_command.command("park")
@click.argument("runs", metavar="[RUN]...", nargs=-1, type=ids.RUN)
@click.option("--unreadable-by", type=ids.RELEASE, help="Every run whose state or payload this release can't read.")
@options.required_reason
@pass_invocation
def runs_park(cli: Invocation, runs: tuple[str, ...], unreadable_by: str | None, reason: str) -> None:
    """Set runs aside, with their state and payload, until they are brought back."""
    cli.show(
        cli.call(park_runs, reason, runs, unreadable_by),
        lambda done: output.line(f"Parked {plural(done.count, 'run')}. `backstay runs unpark` brings a run back."),
    )


@runs_command.command("unpark")
@click.argument("runs", metavar="[RUN]...", nargs=-1, type=ids.PARKED_RUN)
@click.option("--all", "every", is_flag=True, help="Every parked run.")
@options.optional_reason
@pass_invocation
def runs_unpark(cli: Invocation, runs: tuple[str, ...], every: bool, reason: str) -> None:
    """Bring back parked runs that the active release can read. The rest stay parked."""
    if every == bool(runs):
        raise InvalidInput("say which runs to bring back", hint="Give their ids, or --all.")
    batches = [cli.call(unpark_runs, runs, reason)]
    while after := batches[-1].after:
        batches.append(cli.call(unpark_runs, runs, reason, after))
    refused = {run: why for batch in batches for run, why in batch.refused.items()}
    hint = next((batch.hint for batch in batches if batch.hint), None)
    done = Unparked([run for batch in batches for run in batch.runs], refused, hint, None)
    cli.show(done, _render_unparked, ok=not refused)


def _render_unparked(done: Unparked) -> None:
    output.line(f"Brought back {plural(len(done.runs), 'run')}.")
    if done.refused:
        first = list(done.refused.values())[:3]
        output.error("\n".join([f"{plural(len(done.refused), 'run')} still parked", *first]), done.hint)
