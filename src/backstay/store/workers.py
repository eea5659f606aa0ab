"""Workers' leases, on the store's clock."""

import msgspec

from backstay.core.values import to_text
from backstay.core.workers import Attestation, WorkerRow
from backstay.store.cas_statements import OPEN
from backstay.store.runs import UNFINISHED
from backstay.store.transaction import Transaction

_KEPT_SECONDS = 24 * 3600


def renew(tx: Transaction, worker_id: str, release: str | None, seconds: float) -> bool:
    """Extends a lease. Returns False if the store doesn't know the worker. One that ends its lease holds no release."""
    sql = "UPDATE workers SET expires_at = {now} + :seconds, release = :release WHERE agent = :agent AND id = :id"
    return bool(tx.execute(sql, id=worker_id, release=release if seconds else None, seconds=seconds))


def attest(tx: Transaction, worker_id: str, name: str, attestation: Attestation) -> None:
    """Stores what a worker says of its code and its surroundings."""
    tx.execute(
        """INSERT INTO workers (agent, id, name, expires_at, attestation)
        VALUES (:agent, :id, :name, {now}, :attestation)
        ON CONFLICT (agent, id) DO UPDATE SET attestation = excluded.attestation""",
        id=worker_id,
        name=name,
        attestation=to_text(attestation),
    )


def live(tx: Transaction, since: float | None = None) -> list[WorkerRow]:
    """Returns the workers whose lease holds now, or held at any time since then, in the order in which they started."""
    rows = tx.rows(
        """SELECT id, name, release, attestation, expires_at FROM workers
        WHERE agent = :agent AND expires_at > :now ORDER BY id""",
        now=tx.now if since is None else since,
    )
    return [
        WorkerRow(worker_id, name, release, msgspec.json.decode(attestation, type=Attestation), expires_at)
        for worker_id, name, release, attestation, expires_at in rows
    ]


def lease_end(tx: Transaction, worker_id: str | None) -> float | None:
    """Returns when a worker's lease ends, if the store knows the worker."""
    end: float | None = tx.value("SELECT expires_at FROM workers WHERE agent = :agent AND id = :id", id=worker_id)
    return end


def last_lease_end(tx: Transaction, release: str) -> float | None:
    """Returns when the last lease under this release lapses or lapsed. Those that their workers ended don't count."""
    sql = "SELECT max(expires_at) FROM workers WHERE agent = :agent AND release = :release"
    end: float | None = tx.value(sql, release=release)
    return end


def count_turns(tx: Transaction, worker_id: str) -> int:
    """Returns how many runs a worker has entered and not yet left."""
    sql = (
        f"SELECT count(*) FROM runs WHERE agent || '' = :agent AND {UNFINISHED} AND worker = :id AND holder IS NOT NULL"
    )
    count: int = tx.value(sql, id=worker_id)
    return count


def attestation_of(tx: Transaction, worker_id: str) -> Attestation | None:
    """Returns what a worker last attested, if the store knows it."""
    text = tx.value("SELECT attestation FROM workers WHERE agent = :agent AND id = :id", id=worker_id)
    return msgspec.json.decode(text, type=Attestation) if text else None


def forget_long_gone(tx: Transaction) -> None:
    """Removes the workers whose lease ended a day ago, and that have no open intent."""
    tx.execute(
        f"""DELETE FROM workers WHERE agent = :agent AND expires_at < :cutoff AND id NOT IN (
            SELECT coalesce(worker, '') FROM intents WHERE agent || '' = :agent AND {OPEN})""",
        cutoff=tx.now - _KEPT_SECONDS,
    )
