import click

from backstay.cli import output
from backstay.cli.shell import Shell, optional_reason, required_reason, with_shell
from backstay.control.state import (
    Restore,
    State,
    delete_snapshot,
    list_snapshots,
    reset_state,
    restore_state,
    show_state,
    take_snapshot,
)
from backstay.core.wording import plural
from backstay.store.snapshots import StateSnapshot

_MOST_LISTED = 20


@click.group("state")
def command() -> None:
    """Snapshot and restore what runs have saved."""


@command.command()
@optional_reason
@with_shell
def snapshot(shell: Shell, reason: str) -> None:
    """Copy every run's saved state."""
    taken = shell.call(take_snapshot, reason)
    shell.show(taken, lambda _: output.line(f"Snapshot {taken.id} holds {plural(taken.states, 'state')}."))


@command.command("list")
@with_shell
def list_(shell: Shell) -> None:
    """List the snapshots."""
    shell.show(shell.call(list_snapshots), _render_list)


def _render_list(found: list[StateSnapshot]) -> None:
    if not found:
        output.line("No snapshots.")
        return
    rows = [(each.id, output.when(each.created_at), each.release, f"{each.states:,}", each.reason) for each in found]
    output.table(("id", "taken", "active", "states", "reason"), rows)


@command.command()
@click.argument("run", metavar="ID")
@with_shell
def show(shell: Shell, run: str) -> None:
    """Print a run's saved state."""
    shell.show(shell.call(show_state, run), _render_state)


def _render_state(found: State) -> None:
    output.line(f"Version {found.version}, saved by {found.release} at {output.when(found.saved_at)}:")
    output.json(found.state)


@command.command()
@click.argument("snapshot", required=False)
@click.option("--run", "only", metavar="ID", multiple=True, help="Only this run. It repeats.")
@click.option("--dry-run", is_flag=True, help="Show what it would do and change nothing.")
@optional_reason
@with_shell
def restore(shell: Shell, snapshot: str | None, only: tuple[str, ...], dry_run: bool, reason: str) -> None:
    """Put back a snapshot, by default the latest of all runs. It needs a --reason, unless it is a dry run."""
    shell.show(shell.call(restore_state, reason, snapshot, only, dry_run), _render_restore)


@command.command()
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@required_reason
@with_shell
def reset(shell: Shell, ids: tuple[str, ...], reason: str) -> None:
    """Let runs start again with no saved state. What they had is kept."""
    shell.show(shell.call(reset_state, ids, reason), _render_restore)


def _render_restore(done: Restore) -> None:
    if not done.runs:
        output.line("No run's state differs from that. Nothing changed.")
        return
    goal = f"the state of {plural(done.runs, 'run')} to {done.snapshot or 'nothing'}"
    if done.applied:
        output.line(f"Restored {goal}. What it replaced is kept as {done.kept_as}.", bold=True)
    else:
        output.line(f"This would restore {goal}. Nothing changed.", bold=True)
    if done.effects_since:
        output.line(f"That state knows nothing of {plural(done.effects_since, 'effect')}, which no restore undoes:")
        output.effects(done.effects[:_MOST_LISTED], "  ")
        output.and_more(done.effects_since - _MOST_LISTED, "`backstay effects --run ID` lists a run's")
        output.line(f"Writes {'are' if done.applied else 'would be'} held for {plural(done.held, 'run')}.", "yellow")
        output.next_step("`backstay compensate ID...` undoes effects, `backstay runs unblock ID` accepts a run's")


@command.command()
@click.argument("snapshot")
@required_reason
@with_shell
def delete(shell: Shell, snapshot: str, reason: str) -> None:
    """Delete a snapshot, for good."""
    shell.show(shell.call(delete_snapshot, snapshot, reason), lambda gone: output.line(f"Deleted {gone.id}."))
