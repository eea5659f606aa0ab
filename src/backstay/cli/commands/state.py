from collections.abc import Sequence

import click

from backstay.cli import ids, options, output
from backstay.cli.groups import Group
from backstay.cli.listing import show_list
from backstay.cli.shell import Shell, with_shell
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
def command() -> None:
    """Snapshot and restore what runs have saved."""


@command.command()
@options.optional_reason
@with_shell
def snapshot(shell: Shell, reason: str) -> None:
    """Copy every run's saved state."""
    taken = shell.call(take_snapshot, reason)
    shell.show(taken, lambda _: output.line(f"Snapshot {taken.id} holds {plural(taken.states, 'state')}."))


@command.command("list")
@options.limit
@with_shell
def list_(shell: Shell, limit: int | None) -> None:
    """List the snapshots."""
    show_list(shell, shell.call(list_snapshots), limit, _render_list, "No snapshots.")


def _render_list(snapshots: Sequence[StateSnapshot]) -> None:
    rows = [(one.id, one.release, f"{one.states:,}", output.when(one.created_at), one.reason) for one in snapshots]
    output.table(("id", "release", "states", "created", "reason"), rows)


@command.command()
@click.argument("run", type=ids.RUN)
@with_shell
def show(shell: Shell, run: str) -> None:
    """Print a run's saved state."""
    shell.show(shell.call(show_state, run), _render_state)


def _render_state(found: SavedState) -> None:
    output.line(f"Version {found.version}, saved by {found.release} at {output.when(found.saved_at)}:")
    output.json(found.state)


@command.command()
@click.argument("snapshot", required=False, type=ids.SNAPSHOT)
@click.option("--run", "only", type=ids.RUN, multiple=True, help="Only this run. Repeats.")
@options.dry_run
@options.optional_reason
@with_shell
def restore(shell: Shell, snapshot: str | None, only: tuple[str, ...], dry_run: bool, reason: str) -> None:
    """Put back a snapshot, by default the latest of all runs. It needs a --reason, unless it is a dry run."""
    shell.show(shell.call(restore_state, reason, snapshot, only, dry_run), _render_restore)


@command.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=ids.RUN)
@options.required_reason
@with_shell
def reset(shell: Shell, runs: tuple[str, ...], reason: str) -> None:
    """Let runs start again with no saved state. What they had is kept."""
    shell.show(shell.call(reset_state, runs, reason), _render_restore)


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


@command.command()
@click.argument("snapshot", type=ids.SNAPSHOT)
@options.required_reason
@with_shell
def delete(shell: Shell, snapshot: str, reason: str) -> None:
    """Delete a snapshot, for good."""
    shell.show(shell.call(delete_snapshot, snapshot, reason), lambda gone: output.line(f"Deleted {gone.id}."))
