"""Copies of saved state, and putting them back."""

from collections.abc import Collection
from typing import Literal

from backstay.core.calls import IntentRow
from backstay.core.record import Record
from backstay.core.values import decode, to_text
from backstay.store.transaction import Transaction, as_records, columns

Origin = Literal["operator", "promotion", "replaced", "bridge"]

_FIELDS = "release, version, revision, saved_at, unseen, body"
_COPY = f"INSERT INTO snapshot_states (agent, run, snapshot, {_FIELDS})"


class StateSnapshot(Record, frozen=True):
    """A copy of runs' saved state, as of one moment."""

    id: str
    origin: Origin
    whole: bool
    """It covers every run, so one that it lacks had no state. Otherwise it covers only the runs that it lists."""
    release: str | None
    """The release that was active."""
    reason: str
    states: int
    created_at: float


def every(tx: Transaction) -> list[StateSnapshot]:
    """Returns the snapshots that have not been deleted, oldest first."""
    sql = f"SELECT {columns(StateSnapshot)} FROM snapshots WHERE agent = :agent AND states >= 0 ORDER BY number"
    return tx.all(StateSnapshot, sql)


def take(tx: Transaction, origin: Origin, reason: str, runs: Collection[str] | None = None) -> StateSnapshot:
    """Copies the state of these runs, or of all, into a new snapshot."""
    number = tx.value("SELECT coalesce(max(number), 0) + 1 FROM snapshots WHERE agent = :agent")
    name = f"s{number}"
    if runs is None:
        count = tx.execute(f"{_COPY} SELECT agent, run, :id, {_FIELDS} FROM states WHERE agent = :agent", id=name)
    else:
        sql = f"""{_COPY} SELECT r.agent, r.id, :id, s.{_FIELDS}
            FROM runs r LEFT JOIN states s ON s.agent = r.agent AND s.run = r.id
            WHERE r.agent = :agent AND r.id IN ({{values}}) RETURNING version"""
        count = sum(version is not None for (version,) in tx.rows_among(sql, runs, id=name))
    active = tx.value("SELECT id FROM releases WHERE agent = :agent AND stage = 'active'")
    snapshot = StateSnapshot(name, origin, runs is None, active, reason, count, tx.now)
    tx.execute(
        f"""INSERT INTO snapshots (agent, number, {columns(StateSnapshot)})
        VALUES (:agent, :number, :id, :origin, :whole, :release, :reason, :states, :created_at)""",
        number=number,
        **{field: getattr(snapshot, field) for field in StateSnapshot.__struct_fields__},
    )
    return snapshot


def add_to(tx: Transaction, snapshot: str, run: str) -> None:
    """Keeps a run's state in a snapshot that covers only some runs, in place of any earlier copy there."""
    where = "WHERE agent = :agent AND run = :run"
    replaced = tx.execute(f"DELETE FROM snapshot_states {where} AND snapshot = :id", run=run, id=snapshot)
    tx.execute(f"{_COPY} SELECT agent, run, :id, {_FIELDS} FROM states {where}", run=run, id=snapshot)
    if not replaced:
        sql = "UPDATE snapshots SET states = CASE WHEN states < 0 THEN 1 ELSE states + 1 END"
        tx.execute(f"{sql} WHERE agent = :agent AND id = :id", id=snapshot)


def delete(tx: Transaction, snapshot: str) -> None:
    """Deletes a snapshot's states. Its row stays, so that its id is never given again."""
    tx.execute("DELETE FROM snapshot_states WHERE agent = :agent AND snapshot = :id", id=snapshot)
    tx.execute("UPDATE snapshots SET states = -1 WHERE agent = :agent AND id = :id", id=snapshot)


def differing(tx: Transaction, snapshot: StateSnapshot, among: Collection[str] | None) -> list[str]:
    """Returns the runs, less the cancelled, whose state is not what the snapshot has."""
    sql = f"""SELECT r.id FROM runs r
        LEFT JOIN states s ON s.agent = r.agent AND s.run = r.id
        LEFT JOIN snapshot_states k ON k.agent = r.agent AND k.run = r.id AND k.snapshot = :id
        WHERE r.agent = :agent AND r.status <> 'CANCELLED' {"" if snapshot.whole else "AND k.run IS NOT NULL"}
            AND (s.body IS DISTINCT FROM k.body OR s.version IS DISTINCT FROM k.version)"""
    if among is None:
        return sorted(run for (run,) in tx.rows(sql, id=snapshot.id))
    return sorted(run for (run,) in tx.rows_among(f"{sql} AND r.id IN ({{values}})", set(among), id=snapshot.id))


def remove_states(tx: Transaction, runs: Collection[str]) -> None:
    """Removes these runs' saved state."""
    tx.execute_among("DELETE FROM states WHERE agent = :agent AND run IN ({values})", runs)


def put_back(tx: Transaction, snapshot: str, runs: Collection[str]) -> None:
    """Restores runs' states. Each keeps its revision, and counts every call made after it was saved as unseen."""
    kept = "k.agent = :agent AND k.snapshot = :id AND k.run IN ({values})"
    sql = f"""INSERT INTO states (agent, run, {_FIELDS})
        SELECT agent, run, release, version, revision, {{now}}, unseen, body FROM snapshot_states k
        WHERE {kept} AND body IS NOT NULL"""
    tx.execute_among(sql, runs, id=snapshot)
    sql = f"""SELECT k.run, k.unseen, i.slot FROM snapshot_states k
        JOIN intents i ON i.agent = k.agent AND i.run = k.run
        WHERE {kept} AND i.slot IS NOT NULL AND i.checkpoint < k.revision AND i.created_at > k.saved_at"""
    unseen: dict[str, set[str]] = {}
    for run, before, slot in tx.rows_among(sql, runs, id=snapshot):
        unseen.setdefault(run, set(decode(before))).add(slot)
    tx.execute_many(
        "UPDATE states SET unseen = :unseen WHERE agent = :agent AND run = :run",
        ({"run": run, "unseen": to_text(sorted(slots))} for run, slots in unseen.items()),
    )


def effects_since(tx: Transaction, runs: Collection[str], since: float) -> list[IntentRow]:
    """Returns the runs' writes that stand, or may, and that had not returned by then, oldest first."""
    sql = f"""SELECT {columns(IntentRow)} FROM intents
        WHERE agent = :agent AND run IN ({{values}}) AND is_write = 1 AND compensated_by IS NULL AND (
            outcome IN ('SENDING', 'UNKNOWN') OR outcome = 'SUCCEEDED' AND coalesce(returned_at, deadline) >= :since)"""
    return as_records(IntentRow, sorted(tx.rows_among(sql, runs, since=since)))
