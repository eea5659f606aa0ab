"""Rows for what workers did while the store was down. They go in by the batch, since live calls wait meanwhile."""

from collections.abc import Iterable, Sequence
from typing import Any

from backstay.store.swaps import APPEND_EVENT
from backstay.store.transaction import Transaction


def insert_offline_runs(tx: Transaction, rows: Iterable[dict[str, Any]]) -> None:
    """Add runs that no worker holds."""
    tx.execute_many(
        """INSERT INTO runs (agent, id, tenant, release, status, worker, bound_epoch, failed, score, created_at,
            updated_at)
        VALUES (:agent, :id, :tenant, :release, :status, :worker, :epoch, :failed, :score, :at, {now})""",
        rows,
    )


def insert_offline_reads(tx: Transaction, rows: Iterable[dict[str, Any]], events: Sequence[dict[str, Any]]) -> None:
    """Add reads that have ended, and their events."""
    tx.execute_many(
        """INSERT INTO intents (
            agent, id, run, tenant, turn, digest, keyed, is_write, tool, release, policy, epoch, outcome, head, token,
            worker, idempotency_key, checkpoint, attempts, timeout, created_at, first_sent_at, deadline, returned_at)
        VALUES (
            :agent, :id, :run, :tenant, :turn, :digest, 0, 0, :tool, :release, :policy, :epoch, :outcome, :head, :id,
            :worker, :id, 0, 1, 0, :at, :at, :at, :at)""",
        rows,
    )
    tx.execute_many(APPEND_EVENT, events)
