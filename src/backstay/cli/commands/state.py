from collections.abc import Sequence

import click

from backstay.cli import ids, options, output
from backstay.cli.groups import Group
from backstay.cli.listing import show_list
from backstay.cli.shell import Invocation, pass_invocation
from backstay.control.state import (
    SavedState,
    StateRestore,
    delete_snapshot,
    list_snapshots,
    reset_state,
    restore_state,
    show_state,
    take_snapshot,
)
from backstay.core.wording import plural
from backstay.store.snapshots import StateSnapshot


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


def _render_state(found: SavedState) -> None:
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
