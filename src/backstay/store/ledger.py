"""The whole ledger, a page at a time, and erasing payloads from it."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from backstay.core.calls import IntentRow
from backstay.core.events import seal_of
from backstay.store.transaction import Transaction

PAGE_SIZE = 1000

# A planner takes a bare `agent = :agent`, or a closed range, for rare, and would sort the whole table for each page.
_PAGE = "coalesce(e.agent = :agent, FALSE) AND e.id > :after ORDER BY e.id LIMIT :limit"
_EVENT = "e.id, e.subject, e.kind, e.at, e.actor, e.facts, e.hash, e.seal, e.salt, e.payload"
# A slot starts with the fingerprint, as in `IntentRow.fingerprint`. A compensation has only a hold.
_EXPORTED = f"""SELECT {_EVENT}, i.tenant, coalesce(substr(i.slot, 1, 32), i.hold), i.digest, i.keyed, i.idempotency_key
    FROM events e LEFT JOIN intents i
        ON i.agent = e.agent AND i.id = CASE WHEN e.kind = 'cleared' THEN e.subject END AND i.is_write <> 0"""


class StoredIntent(NamedTuple):
    """The columns of an intent that its events vouch for, as they are stored, since any may be damaged."""

    id: str
    outcome: str
    release: str
    policy: str
    tool: str
    run: str | None
    tenant: str | None
    slot: str | None
    hold: str | None
    digest: str
    keyed: int
    is_write: int
    idempotency_key: str
    approval: str | None
    approver: str | None
    compensates: str | None
    compensated_by: str | None


def page(tx: Transaction, after: int, last: int) -> list[Any]:
    """Returns a page of events. One that clears a write also has its tenant, fingerprint, digest, `keyed` and key."""
    rows = tx.rows(f"{_EXPORTED} WHERE {_PAGE}", after=after, limit=PAGE_SIZE)
    return [row for row in rows if row[0] <= last]


def of_subjects(tx: Transaction, subjects: Collection[str]) -> list[Any]:
    """Returns the events of these intents, as `page` gives them."""
    return sorted(tx.rows_among(f"{_EXPORTED} WHERE e.agent || '' = :agent AND e.subject IN ({{values}})", subjects))


def events_with_their_intents(tx: Transaction) -> Iterator[Any]:
    """Yields each event, followed by its intent's head and the rest of `StoredIntent`."""
    after, intent = 0, ", ".join(f"i.{column}" for column in StoredIntent._fields[1:])
    while rows := tx.rows(
        f"""SELECT {_EVENT}, i.head, {intent}
        FROM events e LEFT JOIN intents i ON i.agent = e.agent AND i.id = e.subject WHERE {_PAGE}""",
        after=after,
        limit=PAGE_SIZE,
    ):
        yield from rows
        after = rows[-1][0]


def evidence_rows(tx: Transaction) -> Iterator[Any]:
    """Yields each result's digest, kind, name, summary and detail, one by one, since a detail may be large."""
    for (number,) in tx.rows("SELECT id FROM evidence WHERE agent = :agent"):
        yield from tx.rows("SELECT digest, kind, name, summary, detail FROM evidence WHERE id = :id", id=number)


def agents_named(tx: Transaction) -> list[str]:
    """Returns every agent that has a row or an event."""
    return sorted(name for (name,) in tx.rows("SELECT agent FROM agents UNION SELECT agent FROM events"))


def count_intents(tx: Transaction) -> int:
    """Returns how many intents the agent has."""
    return int(tx.value("SELECT count(*) FROM intents WHERE agent = :agent"))


def intents_without_events(tx: Transaction, limit: int) -> list[str]:
    """Returns the ids of intents that have no event, which only damage can cause."""
    rows = tx.rows(
        """SELECT id FROM intents i WHERE agent = :agent
        AND NOT EXISTS (SELECT 1 FROM events e WHERE e.agent = i.agent AND e.subject = i.id) LIMIT :limit""",
        limit=limit,
    )
    return [intent_id for (intent_id,) in rows]


def runs_of_tenant(tx: Transaction, tenant: str) -> list[str]:
    """Returns the ids of a tenant's runs."""
    return [run for (run,) in tx.rows("SELECT id FROM runs WHERE agent = :agent AND tenant = :tenant", tenant=tenant)]


def intents_of_runs(tx: Transaction, runs: list[str]) -> list[str]:
    """Returns the ids of these runs' intents."""
    sql = "SELECT id FROM intents WHERE agent = :agent AND run IN ({values})"
    return [intent_id for (intent_id,) in tx.rows_among(sql, runs)]


def compensations_of(tx: Transaction, ids: set[str]) -> list[str]:
    """Returns the ids of the compensations of these effects."""
    sql = "SELECT id, compensates FROM intents WHERE agent = :agent AND run IS NULL"
    return [intent_id for intent_id, undone in tx.rows(sql) if undone in ids]


def erase_payloads(tx: Transaction, erased: Collection[IntentRow]) -> Counter[str]:
    """Replaces these intents' payloads by their seals. Returns how many payloads each intent lost."""
    sql = """SELECT id, subject, salt, payload FROM events
        WHERE agent = :agent AND subject IN ({values}) AND payload IS NOT NULL"""
    seals = [
        {"id": number, "subject": subject, "seal": seal_of(salt, payload)}
        for number, subject, salt, payload in tx.rows_among(sql, [intent.id for intent in erased])
    ]
    tx.execute_many("UPDATE events SET seal = :seal, salt = NULL, payload = NULL WHERE id = :id", seals)
    # A bridge may have made a copy of an intent's arguments.
    sql = "SELECT run FROM readings WHERE agent = :agent AND run IN ({values})"
    read = {run for (run,) in tx.rows_among(sql, {intent.run for intent in erased if intent.run})}
    tx.execute_many(
        "DELETE FROM readings WHERE agent = :agent AND run = :run AND kind = :id",
        ({"run": intent.run, "id": intent.id} for intent in erased if intent.run in read),
    )
    return Counter(seal["subject"] for seal in seals)


def erase_run_data(tx: Transaction, runs: Collection[str]) -> None:
    """Removes these runs' states and queued payloads, and every copy of them."""
    for table in ("states", "payloads", "snapshot_states", "readings"):
        tx.execute_among(f"DELETE FROM {table} WHERE agent = :agent AND run IN ({{values}})", runs)
    # What an outside check printed may quote a run.
    tx.execute("UPDATE rehearsals SET checks = '[]', checked_at = 0 WHERE agent = :agent AND checked_at > 0")
    sql = "UPDATE runs SET payload_version = NULL WHERE agent = :agent AND id IN ({values})"
    tx.execute_among(sql, runs)
