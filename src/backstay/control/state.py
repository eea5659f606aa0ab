"""Takes and restores snapshots of saved state. Neither touches a release, nor rewinds the ledger."""

from shlex import quote
from typing import Any

from backstay.control.deadlines import apply_deadlines
from backstay.core.calls import Effect
from backstay.core.errors import InvalidInput, Refused
from backstay.core.record import Record
from backstay.core.values import checked_reason, decode, note
from backstay.engine.effects import effects_of
from backstay.engine.operations import Context, Role, operation
from backstay.engine.runs import find_run
from backstay.store import events, runs, snapshots
from backstay.store.snapshots import StateSnapshot
from backstay.store.transaction import Transaction

_MOST_LISTED = 200


class StateRestore(Record, frozen=True):
    """What restoring or resetting state did, or would do. Its lists are cut short, and its counts are not."""

    snapshot: str | None
    """None when state is reset to nothing."""
    applied: bool
    kept_as: str | None
    """The snapshot of what it replaced."""
    runs: int
    held: int
    effects_since: int
    held_runs: list[str]
    effects: list[Effect]


class ShownState(Record, frozen=True):
    """A run's saved state, with the release that wrote it."""

    run: str
    release: str
    version: int
    saved_at: float
    state: Any


@operation(Role.OPERATOR)
def take_snapshot(context: Context, reason: str = "") -> StateSnapshot:
    """Copy every run's saved state, as of one moment."""
    with context.write() as tx:
        taken = snapshots.take(tx, "operator", note(reason) or "taken by an operator")
        events.record(tx, "state_snapshot", snapshot=taken.id, states=taken.states, reason=taken.reason)
        return taken


@operation(Role.VIEWER)
def list_snapshots(context: Context) -> list[StateSnapshot]:
    """Oldest first."""
    with context.read() as tx:
        return snapshots.every(tx)


@operation(Role.OPERATOR)
def delete_snapshot(context: Context, snapshot: str, reason: str) -> StateSnapshot:
    """Free the space of a snapshot, for good."""
    reason = checked_reason(reason)
    with context.write() as tx:
        found = _find(tx, snapshot)
        snapshots.delete(tx, found.id)
        events.record(tx, "snapshot_deleted", snapshot=found.id, reason=reason)
        return found


@operation(Role.OPERATOR)
def show_state(context: Context, run: str) -> ShownState:
    """A run's saved state."""
    with context.read() as tx:
        saved = runs.state(tx, find_run(tx, run).id)
    if saved is None:
        raise Refused(f"run {run} has no saved state")
    return ShownState(run, saved.release, saved.version, saved.saved_at, decode(saved.body))


@operation(Role.OPERATOR)
def restore_state(
    context: Context, reason: str, snapshot: str | None = None, only: tuple[str, ...] = (), dry_run: bool = False
) -> StateRestore:
    """Put back a snapshot's state, for all runs or `only` some. By default it is the latest whole snapshot."""
    reason = "" if dry_run else checked_reason(reason)
    apply_deadlines(context)
    with context.read() if dry_run else context.write() as tx:
        found = _find(tx, snapshot)
        changed = snapshots.differing(tx, found, [find_run(tx, run).id for run in only] or None)
        return _replace(tx, context, found, changed, None if dry_run else reason)


@operation(Role.OPERATOR)
def reset_state(context: Context, ids: tuple[str, ...], reason: str) -> StateRestore:
    """Let runs start again with no saved state. What they had is kept."""
    reason = checked_reason(reason)
    apply_deadlines(context)
    with context.write() as tx:
        changed = [run for run in dict.fromkeys(ids) if runs.state_header(tx, find_run(tx, run).id)]
        return _replace(tx, context, None, changed, reason)


def _replace(
    tx: Transaction, context: Context, source: StateSnapshot | None, changed: list[str], reason: str | None
) -> StateRestore:
    """Gives runs a snapshot's state, or none, and holds those with later effects. With no reason it is a dry run."""
    name, since = (source.id, source.created_at) if source else (None, 0.0)
    effects = snapshots.effects_since(tx, changed, since)
    held = sorted({effect.run for effect in effects if effect.run})
    kept = None
    if reason is not None and changed:
        what = f"restored to {name}" if name else "reset"
        kept = snapshots.take(tx, "replaced", f"what was there before it was {what}", changed).id
        runs.displace(tx, changed)
        snapshots.remove_states(tx, changed)
        if name:
            snapshots.put_back(tx, name, changed)
        holds = {
            run: f"its state was {what}, and knows nothing of later effects (`backstay effects --run {quote(run)}`); "
            f"compensate them, or accept them with `backstay runs unblock {quote(run)} --reason TEXT`"
            for run in held
        }
        runs.hold_for_restore(tx, holds, since)
        counts = {"runs": len(changed), "held": len(held), "effects_since": len(effects)}
        events.record(tx, "state_restored", snapshot=name, kept_as=kept, **counts, reason=reason)
    listed = effects_of(tx, context.catalog, effects[:_MOST_LISTED])
    return StateRestore(
        name, kept is not None, kept, len(changed), len(held), len(effects), held[:_MOST_LISTED], listed
    )


def _find(tx: Transaction, name: str | None) -> StateSnapshot:
    for snapshot in reversed(snapshots.every(tx)):
        if snapshot.id == name or (name is None and snapshot.whole):
            return snapshot
    if name is None:
        raise InvalidInput(f"{tx.agent} has no snapshot yet", hint="`backstay state reset ID` lets a run start afresh.")
    raise InvalidInput(f"{tx.agent} has no snapshot {name}", hint="`backstay state list` shows them.")
