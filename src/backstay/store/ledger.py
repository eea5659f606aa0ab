"""The whole ledger, a page at a time, and erasing payloads from it."""

from collections.abc import Iterator
from typing import Any

from backstay.core.events import seal_of
from backstay.store.transaction import Transaction

PAGE_SIZE = 1000

# A planner takes a bare `agent = :agent`, or a closed range, for rare, and would sort the whole table for each page.
_PAGE = "coalesce(e.agent = :agent, FALSE) AND e.id > :after ORDER BY e.id LIMIT :limit"
_EVENT = "e.id, e.subject, e.kind, e.at, e.actor, e.facts, e.hash, e.seal, e.salt, e.payload"


def page(tx: Transaction, after: int, last: int) -> list[Any]:
    rows = tx.rows(f"SELECT {_EVENT} FROM events e WHERE {_PAGE}", after=after, limit=PAGE_SIZE)
    return [row for row in rows if row[0] <= last]


def events_with_their_intents(tx: Transaction) -> Iterator[Any]:
    """Each event, then its intent's head, outcome, release, policy, tool and run."""
    after = 0
    while rows := tx.rows(
        f"""SELECT {_EVENT}, i.head, i.outcome, i.release, i.policy, i.tool, i.run
        FROM events e LEFT JOIN intents i ON i.agent = e.agent AND i.id = e.subject WHERE {_PAGE}""",
        after=after,
        limit=PAGE_SIZE,
    ):
        yield from rows
        after = rows[-1][0]


def count_intents(tx: Transaction) -> int:
    return int(tx.value("SELECT count(*) FROM intents WHERE agent = :agent"))


def intents_without_events(tx: Transaction, limit: int) -> list[str]:
    rows = tx.rows(
        """SELECT id FROM intents i WHERE agent = :agent
        AND NOT EXISTS (SELECT 1 FROM events e WHERE e.agent = i.agent AND e.subject = i.id) LIMIT :limit""",
        limit=limit,
    )
    return [intent_id for (intent_id,) in rows]


def runs_of_tenant(tx: Transaction, tenant: str) -> list[str]:
    return [run for (run,) in tx.rows("SELECT id FROM runs WHERE agent = :agent AND tenant = :tenant", tenant=tenant)]


def intents_of_runs(tx: Transaction, runs: list[str]) -> list[str]:
    sql = "SELECT id FROM intents WHERE agent = :agent AND run IN ({values})"
    return [intent_id for (intent_id,) in tx.rows_among(sql, runs)]


def compensations_of(tx: Transaction, ids: set[str]) -> list[str]:
    sql = "SELECT id, compensates FROM intents WHERE agent = :agent AND run IS NULL"
    return [intent_id for intent_id, undone in tx.rows(sql) if undone in ids]


def erase_payloads(tx: Transaction, subject: str) -> int:
    sql = "SELECT id, salt, payload FROM events WHERE agent = :agent AND subject = :subject AND payload IS NOT NULL"
    rows = tx.rows(sql, subject=subject)
    tx.execute_many(
        "UPDATE events SET seal = :seal, salt = NULL, payload = NULL WHERE id = :id",
        ({"id": number, "seal": seal_of(salt, payload)} for number, salt, payload in rows),
    )
    # A bridge may have made a copy of its arguments.
    tx.execute(
        """DELETE FROM readings WHERE agent = :agent AND kind = :subject
            AND run = (SELECT run FROM intents WHERE agent = :agent AND id = :subject)""",
        subject=subject,
    )
    return len(rows)


def erase_run_data(tx: Transaction, run: str) -> None:
    for table in ("states", "payloads", "snapshot_states", "readings"):
        tx.execute(f"DELETE FROM {table} WHERE agent = :agent AND run = :run", run=run)
    # What an outside check printed may quote the run.
    tx.execute("UPDATE rehearsals SET checks = '[]', checked_at = 0 WHERE agent = :agent AND checked_at > 0")
    tx.execute("UPDATE runs SET payload_version = NULL WHERE agent = :agent AND id = :run", run=run)
