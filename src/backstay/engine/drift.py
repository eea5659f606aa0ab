"""Records drift: something that a worker really uses is not what its release says."""

from shlex import quote

from backstay.core.values import checked_name, note
from backstay.engine.catalog import find_release
from backstay.engine.operations import Context, Role, operation
from backstay.engine.run_state import held_run
from backstay.store import agents, events, runs, workers
from backstay.store.agents import Drift
from backstay.store.transaction import Transaction

FILES = "files@"
EXEC = "exec@"
"""Followed by a worker's id, each is the source of drift that the worker sees in its own files."""


def capture_command(source: str) -> str:
    """Returns the command that makes a candidate of what has drifted."""
    return (
        "backstay drift capture --reason TEXT" if source.startswith(EXEC) else "backstay release create --reason TEXT"
    )


def abandoned(tx: Transaction) -> list[Drift]:
    """Returns the drift in the files of workers whose leases have ended."""
    own = (drift for drift in agents.drift(tx) if drift.source.startswith((FILES, EXEC)))
    return [drift for drift in own if (workers.lease_end(tx, drift.source.partition("@")[2]) or 0) <= tx.now]


def end_abandoned(tx: Transaction) -> None:
    """Ends the drift of workers that are gone. A worker that comes back reports its drift again before it writes."""
    for drift in abandoned(tx):
        epoch = agents.raise_epoch(tx)
        agents.set_drift(tx, drift.release, drift.source, None)
        reason = "its worker's lease ended"
        events.record(tx, "drift_ended", release=drift.release, source=drift.source, reason=reason, epoch=epoch)


@operation(Role.AGENT)
def report_drift(context: Context, release: str, source: str, detail: str | None) -> None:
    """Block a release's writes because `source` differs from it or, with no detail, say that it is restored."""
    checked_name(source, "a source of drift")
    detail = detail and note(detail)
    with context.write() as tx:
        release = find_release(tx, release).id
        known = {(drift.release, drift.source): drift.detail for drift in agents.drift(tx)}
        if known.get((release, source)) != detail:
            epoch = agents.raise_epoch(tx)
            agents.set_drift(tx, release, source, detail)
            kind = "drift_ended" if detail is None else "drift"
            events.record(tx, kind, release=release, source=source, detail=detail, epoch=epoch)


@operation(Role.AGENT)
def report_run_drift(context: Context, run: str, holder: str, source: str, detail: str) -> None:
    """Block one run's writes, until its next turn or release, or until an operator unblocks it."""
    with context.write() as tx:
        row = held_run(tx, run, holder)
        if row.blocked is None:
            blocked = f"drift: {note(detail)}; `backstay runs unblock {quote(run)} --reason TEXT` accepts that"
            runs.update(tx, run, blocked=blocked, blocked_by="drift")
            events.record(tx, "drift", release=row.release, source=note(source), run=run, detail=note(detail))
