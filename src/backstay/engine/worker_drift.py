"""Drift that one worker sees in its own files. It is that worker's to end, and it ends with the worker's lease."""

from backstay.store import agents, events, workers
from backstay.store.agents import Drift
from backstay.store.transaction import Transaction

FILES = "files@"
EXEC = "exec@"
"""With a worker's id after it, each is a source of drift."""


def capture_command(source: str) -> str:
    """The command that makes a candidate of what has drifted."""
    return (
        "backstay drift capture --reason TEXT" if source.startswith(EXEC) else "backstay release create --reason TEXT"
    )


def abandoned(tx: Transaction) -> list[Drift]:
    """A worker that comes back reports its drift again before it writes."""
    own = (drift for drift in agents.drift(tx) if drift.source.startswith((FILES, EXEC)))
    return [drift for drift in own if (workers.lease_end(tx, drift.source.partition("@")[2]) or 0) <= tx.now]


def end_abandoned(tx: Transaction) -> None:
    for drift in abandoned(tx):
        epoch = agents.raise_epoch(tx)
        agents.set_drift(tx, drift.release, drift.source, None)
        reason = "its worker's lease ended"
        events.record(tx, "drift_ended", release=drift.release, source=drift.source, reason=reason, epoch=epoch)
