"""Finding and removing what is older than the policy's retention."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Annotated, NamedTuple

import msgspec

from backstay.core.calls import Outcome
from backstay.core.events import PAYLOADS_PRUNED, PRUNED
from backstay.core.record import Record
from backstay.core.undoing import HOLD_PREFIX
from backstay.store.cas_statements import OPEN
from backstay.store.ledger import PAGE_SIZE
from backstay.store.transaction import Transaction

_RUN_DATA = ("states", "payloads", "snapshot_states", "readings", "chat_marks", "run_health")
_OF_SUBJECTS = "agent || '' = :agent AND subject IN ({values})"
# Subqueries, because a planner with no statistics may turn a join into a scan.
_RUN = "FROM runs r WHERE r.agent = i.agent AND r.id = i.run"
_IS_OVER = "status || '' IN ('FINISHED', 'CANCELLED') AND blocked IS NULL"
_INTENTS = f"""SELECT id, head, tool, release, outcome, is_write, first_sent_at, coalesce(returned_at, created_at),
        CASE WHEN hold IS NULL THEN 0 ELSE 1 END, conflict, 1 - coalesce(heard, 1 - was_unknown),
        CASE WHEN coalesce(compensates, compensated_by) IS NULL THEN 0 ELSE 1 END
            + (SELECT count(*) FROM intents c WHERE c.hold = '{HOLD_PREFIX}' || i.id AND c.agent || '' = i.agent),
        (SELECT status FROM open_items o WHERE o.agent = i.agent AND o.effect = i.id),
        (SELECT updated_at {_RUN} AND {_IS_OVER}),
        (SELECT count(*) {_RUN} AND pruned_turn >= coalesce(i.carried_to, i.turn)),
        (SELECT coalesce(sum(octet_length(payload)), 0) FROM events e
            WHERE e.subject = i.id AND e.agent || '' = i.agent)
    FROM intents i WHERE agent = :agent"""
_RUNS = f"""SELECT id, turn, updated_at,
        coalesce((SELECT octet_length(body) FROM states s WHERE s.agent = r.agent AND s.run = r.id), 0)
            + coalesce((SELECT octet_length(body) FROM payloads p WHERE p.agent = r.agent AND p.run = r.id), 0)
    FROM runs r WHERE agent = :agent AND updated_at < :before AND {_IS_OVER} AND coalesce(pruned_turn, -1) < turn
        AND (SELECT count(*) FROM intents i WHERE i.agent = r.agent AND i.run = r.id AND {OPEN}) = 0"""


class OldRun(NamedTuple):
    """A run that ended long ago, with nothing open."""

    id: str
    turn: int
    updated_at: float
    size: int
    """The bytes of its state and payload."""


class OldIntent(NamedTuple):
    """An intent, with all that decides whether it may go."""

    id: str
    head: str
    tool: str
    release: str
    outcome: Outcome
    is_write: int
    first_sent_at: float
    ended_at: float
    holds_key: int
    conflict: int
    is_undelivered: int
    has_compensation: int
    """It is one, or one was tried."""
    item: str | None
    run_ended_at: float | None
    """None while its run is unfinished or held."""
    run_is_pruned: int
    size: int
    """The bytes of its payloads."""


class Pruning(Record, frozen=True):
    """The facts of an event that records one batch."""

    hashes: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]+$")] = "0"
    """The sum of the hashes of the events that it removed."""
    until: int = 0
    """The time of the latest event whose payload it removed."""


def old_runs(tx: Transaction, before: float, after: str, most: int) -> list[OldRun]:
    """Returns a page of the runs that ended before this time and are not pruned yet."""
    sql = f"{_RUNS} AND id > :after ORDER BY agent, id LIMIT :most"
    return [OldRun(*row) for row in tx.page(sql, before=before, after=after, most=most)]


def old_runs_among(tx: Transaction, before: float, ids: Iterable[str]) -> list[OldRun]:
    """Returns those of these runs that `old_runs` would."""
    return [OldRun(*row) for row in tx.rows_among(f"{_RUNS} AND id IN ({{values}})", ids, before=before)]


def old_intents(tx: Transaction, before: float, after: str, most: int) -> list[OldIntent]:
    """Returns a page of the intents that were made before this time."""
    sql = f"{_INTENTS} AND id > :after AND created_at < :before ORDER BY agent, id LIMIT :most"
    return [OldIntent(*row) for row in tx.page(sql, before=before, after=after, most=most)]


def intents_among(tx: Transaction, ids: Iterable[str]) -> list[OldIntent]:
    """Returns these intents as they stand now."""
    return [OldIntent(*row) for row in tx.rows_among(f"{_INTENTS} AND id IN ({{values}})", ids)]


def prune_runs(tx: Transaction, ids: Collection[str]) -> None:
    """Removes the runs' data. Each keeps its row and its messages' digests, by which a retry is recognised."""
    for table in _RUN_DATA:
        tx.execute_among(f"DELETE FROM {table} WHERE agent = :agent AND run IN ({{values}})", ids)
    tx.execute_among(
        "UPDATE runs SET pruned_turn = turn, payload_version = NULL WHERE agent = :agent AND id IN ({values})", ids
    )


def pruned_turn(tx: Transaction, run: str) -> int | None:
    """Returns the run's last turn whose records may have been pruned, if it has one."""
    turn: int | None = tx.value("SELECT pruned_turn FROM runs WHERE agent = :agent AND id = :id", id=run)
    return turn


def drop_counters(tx: Transaction, counters: Iterable[str]) -> None:
    """Removes budgets' counters that nothing can be charged to again."""
    tx.execute_among("DELETE FROM budget_counters {by_name} WHERE agent = :agent AND counter IN ({values})", counters)


def hashes_of(tx: Transaction, subjects: Iterable[str]) -> dict[int, str]:
    """Returns the hashes of these intents' events, by event id."""
    return dict(tx.rows_among(f"SELECT id, hash FROM events WHERE {_OF_SUBJECTS}", subjects))


def latest_payload(tx: Transaction, subjects: Iterable[str]) -> int:
    """Returns the time, in microseconds, of the last of these intents' events that has a payload."""
    sql = f"SELECT at FROM events WHERE {_OF_SUBJECTS} AND payload IS NOT NULL"
    return max((at for (at,) in tx.rows_among(sql, subjects)), default=0)


def remove_intents(tx: Transaction, ids: Collection[str], hashes: dict[int, str]) -> None:
    """Removes intents and their events, and keeps the events' hashes."""
    tx.execute_many(
        "INSERT INTO pruned_events (id, agent, hash) VALUES (:id, :agent, :hash)",
        ({"id": number, "hash": bytes.fromhex(digest)} for number, digest in sorted(hashes.items())),
    )
    tx.execute_among(f"DELETE FROM events WHERE {_OF_SUBJECTS}", ids)
    tx.execute_among("DELETE FROM intents WHERE agent = :agent AND id IN ({values})", ids)


def records(tx: Transaction) -> list[Pruning]:
    """Returns what each batch's event says, less any that is damaged."""
    sql = "SELECT facts FROM events WHERE agent || '' = :agent AND subject = '' AND kind IN (:whole, :payloads)"
    found = []
    for (facts,) in tx.rows(sql, whole=PRUNED, payloads=PAYLOADS_PRUNED):
        with suppress(msgspec.DecodeError):
            found.append(msgspec.json.decode(facts, type=Pruning))
    return found


def pruned_events(tx: Transaction) -> Iterator[tuple[int, str]]:
    """Yields the id and the hash of each pruned event, in order."""
    after = 0
    sql = "SELECT id, hash FROM pruned_events WHERE agent || '' = :agent AND id > :after ORDER BY id LIMIT :most"
    while rows := tx.page(sql, after=after, most=PAGE_SIZE):
        yield from ((number, bytes(digest).hex()) for number, digest in rows)
        after = rows[-1][0]


def pruned_among(tx: Transaction, ids: Iterable[int]) -> dict[int, str]:
    """Returns the hashes of those of these events, of any agent, that were pruned."""
    rows = tx.rows_among("SELECT id, hash FROM pruned_events WHERE id IN ({values})", ids)
    return {number: bytes(digest).hex() for number, digest in rows}
