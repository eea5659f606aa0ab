"""Whether a turn that began while the store was down may still enter its run."""

from backstay.core.offline import Overtaken, Superseded
from backstay.core.runs import BeganOffline, RunRow
from backstay.core.snapshot import Snapshot
from backstay.store import intents, runs
from backstay.store.backups import era_of
from backstay.store.transaction import Transaction


def check_may_join(
    tx: Transaction, snapshot: Snapshot, run: RunRow | None, release: str, worker: str, began: BeganOffline
) -> None:
    """Refuse a turn that would have been displaced, or gone stale, had it entered the run when it began.

    `release` is the one that the run would be entered under now. A worker knows the order of its own turns.
    """
    if run and (_is_used_by_another(tx, run, worker, began.at) or intents.sent_since(tx, run.id, began.at, worker)):
        raise Overtaken.of(run.id)
    stamp = began.stamp
    problem = snapshot.superseded(stamp)
    if release != stamp.release or era_of(stamp.epoch) != era_of(snapshot.epoch):
        problem = f"it was planned under {stamp.release} while the store was down, and the run belongs to {release}"
    if problem:
        raise Superseded(f"{problem}; enter the run again to plan under the active release")


def _is_used_by_another(tx: Transaction, run: RunRow, worker: str, since: float) -> bool:
    if run.worker == worker:
        return False
    saved = runs.state_header(tx, run.id)
    return (run.holder is not None and run.updated_at > since) or (saved is not None and saved.saved_at > since)
