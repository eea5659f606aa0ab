"""The commands for runs and their saved state: `runs`, `state` and `bridge`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Literal

import click

from backstay.cli import ids, options, output
from backstay.cli.invocation import Group, Invocation, pass_invocation, show_list, show_pages
from backstay.cli.options import with_search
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
from backstay.control.state import (
    ShownState,
    StateRestore,
    delete_snapshot,
    list_snapshots,
    reset_state,
    restore_state,
    show_state,
    take_snapshot,
)
from backstay.core.errors import InvalidInput
from backstay.core.events import Search
from backstay.core.runs import RunStatus
from backstay.core.stored import Bridge
from backstay.core.wording import plural
from backstay.engine.run_state import score_run
from backstay.manifest.reading import MANIFEST_NAME
from backstay.store.snapshots import StateSnapshot

if TYPE_CHECKING:
    from backstay.control.state_compat.bridges import AddedBridge

_IF_DECLINED = {
    "state": "those runs start again with no state",
    "queue": "those runs stay unreadable: park or cancel them",
    "tool": "those calls are replanned",
}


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


@click.group("state", cls=Group)
def state_command() -> None:
    """Snapshot and restore what runs have saved."""


@state_command.command("snapshot")
@options.optional_reason
@pass_invocation
def state_snapshot(cli: Invocation, reason: str) -> None:
    """Copy every run's saved state."""
    taken = cli.call(take_snapshot, reason)
    cli.show(taken, lambda _: output.line(f"Snapshot {taken.id} holds {plural(taken.states, 'state')}."))


@state_command.command("list")
@options.limit
@pass_invocation
def state_list(cli: Invocation, limit: int | None) -> None:
    """List the snapshots."""
    show_list(cli, cli.call(list_snapshots), limit, _render_snapshots, "No snapshots.")


def _render_snapshots(snapshots: Sequence[StateSnapshot]) -> None:
    rows = [(one.id, one.release, f"{one.states:,}", output.when(one.created_at), one.reason) for one in snapshots]
    output.table(("id", "release", "states", "created", "reason"), rows)


@state_command.command("show")
@click.argument("run", type=ids.RUN)
@pass_invocation
def state_show(cli: Invocation, run: str) -> None:
    """Print a run's saved state."""
    cli.show(cli.call(show_state, run), _render_state)


def _render_state(found: ShownState) -> None:
    output.line(f"Version {found.version}, saved by {found.release} at {output.when(found.saved_at)}:")
    output.json(found.state)


@state_command.command("restore")
@click.argument("snapshot", required=False, type=ids.SNAPSHOT)
@click.option("--run", "only", type=ids.RUN, multiple=True, help="Only this run. Repeats.")
@options.dry_run
@options.optional_reason
@pass_invocation
def state_restore(cli: Invocation, snapshot: str | None, only: tuple[str, ...], dry_run: bool, reason: str) -> None:
    """Put back a snapshot, by default the latest of all runs. It needs a --reason, unless it is a dry run."""
    cli.show(cli.call(restore_state, reason, snapshot, only, dry_run), _render_restore)


@state_command.command("reset")
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=ids.RUN)
@options.required_reason
@pass_invocation
def state_reset(cli: Invocation, runs: tuple[str, ...], reason: str) -> None:
    """Let runs start again with no saved state. What they had is kept."""
    cli.show(cli.call(reset_state, runs, reason), _render_restore)


def _render_restore(done: StateRestore) -> None:
    if not done.runs:
        output.line("No run's state differs from that. Nothing changed.")
        return
    whose = f"the state of {plural(done.runs, 'run')}"
    if done.applied:
        what = f"Restored {whose} to {done.snapshot}" if done.snapshot else f"Reset {whose}"
        output.line(f"{what}. What it replaced is kept as {done.kept_as}.", bold=True)
    else:
        output.line(f"This would restore {whose} to {done.snapshot}. Nothing changed.", bold=True)
    if done.effects_since:
        output.line(f"That state knows nothing of {plural(done.effects_since, 'effect')}, which no restore undoes:")
        output.effects(done.effects[: output.MOST_LISTED], "  ")
        output.and_more(done.effects_since - output.MOST_LISTED, "`backstay effects --run RUN` lists a run's")
        output.line(f"Writes {'are' if done.applied else 'would be'} held for {plural(done.held, 'run')}.", "yellow")
        output.next_step(
            "`backstay compensate EFFECT...` undoes effects, `backstay runs unblock RUN --reason TEXT` accepts a run's"
        )


@state_command.command("delete")
@click.argument("snapshot", type=ids.SNAPSHOT)
@options.required_reason
@pass_invocation
def state_delete(cli: Invocation, snapshot: str, reason: str) -> None:
    """Delete a snapshot, for good."""
    cli.show(cli.call(delete_snapshot, snapshot, reason), lambda gone: output.line(f"Deleted {gone.id}."))


@click.group("bridge", cls=Group)
def bridge_command() -> None:
    """Convert one release's state, queued work or tool arguments for another."""


@bridge_command.command("add")
@click.argument("function", metavar="MODULE:FUNCTION")
@click.option("--from", "source", type=ids.RELEASE, required=True, help="The release that wrote the records.")
@click.option("--to", "target", type=ids.RELEASE, required=True, help="The release that must read them.")
@click.option("--state", is_flag=True, help="It converts saved state. This is the default.")
@click.option("--queue", is_flag=True, help="It converts queued payloads.")
@click.option("--tool", type=ids.TOOL, help="It converts this tool's arguments.")
@options.optional_reason
@options.uncontained
@pass_invocation
def bridge_add(
    cli: Invocation, function: str, source: str, target: str, state: bool, queue: bool, tool: str | None, reason: str
) -> None:
    """Try a function on the real records, and use it if it passes.

    It takes one record and returns the converted one, or None if it can't convert it.
    """
    from backstay.control.state_compat.bridges import add_bridge

    if state + queue + bool(tool) > 1:
        raise InvalidInput("a bridge converts one kind of record", hint="Give one of --state, --queue and --tool.")
    kind: Literal["state", "queue", "tool"] = "tool" if tool else "queue" if queue else "state"
    manifest = cli.folder / MANIFEST_NAME
    cli.show(add_bridge(cli.backend, manifest, function, source, target, kind, tool, reason), _render_added_bridge)


def _render_added_bridge(added: AddedBridge) -> None:
    bridge, trial = added.bridge, added.trial
    instead = f", in place of {added.replaces}" if added.replaces else ""
    output.line(
        f"Bridge {bridge.id} converts {plural(trial.converted, 'record')} for {bridge.target}{instead}.", bold=True
    )
    if trial.declined:
        output.line(f"It declines {trial.declined:,}, so {_IF_DECLINED[bridge.kind]}.", "yellow")
    output.line(f"A record stays as it is until its run is entered under {bridge.target}.")


@bridge_command.command("list")
@options.limit
@pass_invocation
def bridge_list(cli: Invocation, limit: int | None) -> None:
    """List the bridges in use."""
    from backstay.control.state_compat.bridges import list_bridges

    show_list(cli, cli.call(list_bridges), limit, _render_bridges, "No bridges.")


def _render_bridges(bridges: Sequence[Bridge]) -> None:
    output.table(
        ("id", "digest", "function", "converts", "from", "to"),
        [
            (
                bridge.id,
                output.short_digest(bridge.digest),
                bridge.function,
                bridge.tool or f"{bridge.kind} v{bridge.version}",
                bridge.source,
                bridge.target,
            )
            for bridge in bridges
        ],
    )


@bridge_command.command("remove")
@click.argument("bridge", type=ids.BRIDGE)
@options.optional_reason
@pass_invocation
def bridge_remove(cli: Invocation, bridge: str, reason: str) -> None:
    """Stop using a bridge."""
    from backstay.control.state_compat.bridges import remove_bridge

    cli.show(cli.call(remove_bridge, bridge, reason), lambda gone: output.line(f"Removed {gone.id}."))
