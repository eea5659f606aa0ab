"""Copying a whole store into another, and what a store records about having been restored."""

from collections.abc import Iterable
from hashlib import sha256
from typing import NamedTuple

from backstay.core.values import encode
from backstay.store import Store, agents
from backstay.store.transaction import Transaction

_TABLES = """SELECT t.name, c.name, c.name = 'id' AND c.type = 'INTEGER' AND c.pk = 1
    FROM sqlite_schema t, pragma_table_info(t.name) c
    WHERE t.type = 'table' AND t.name <> 'store_format' AND t.name NOT GLOB 'sqlite_*' ORDER BY t.name, c.cid"""

# What decides how work goes on, and no hash of the ledger covers. A migration must leave these values as they are.
_CHECKSUMMED = {
    "intents": "agent, id, turn, slot, hold, tenant, digest, keyed, idempotency_key, checkpoint, attempts, heard, "
    "timeout, first_sent_at, deadline, returned_at, charges",
    "runs": "agent, id, tenant, release, status, turn, blocked, payload_release, payload_version, pruned_turn",
    "states": "agent, run, release, version, revision, unseen, body",
    "payloads": "agent, run, body",
    "snapshot_states": "agent, run, snapshot, release, version, revision, unseen, body",
    "readings": "agent, run, release, kind, stamp, verdict, detail",
    "open_items": "agent, effect, status",
    "chat_marks": "agent, run, mark",
    "chat_messages": "agent, run, message, turn, again",
    "releases": "agent, id, stage, scope",
    "budget_meters": "agent, id, definition",
    "budget_counters": "agent, counter, frees_at, units",
    "tokens": "id, digest, role, agents",
}

Tables = dict[str, dict[str, bool]]
"""Each table's columns, and whether the database numbers that one."""

_EPOCHS_AN_ERA = 1_000_000


def tables_of(sqlite: Store) -> Tables:
    """Returns the tables of a SQLite store, which are those of any store."""
    tables: Tables = {}
    with sqlite.dialect.reading() as connection:
        for table, column, is_numbered in connection.query(_TABLES, {}):
            tables.setdefault(table, {})[column] = bool(is_numbered)
    return tables


def copy(source: Store, target: Store, tables: Tables) -> float:
    """Replaces the target's rows, in one transaction, by the source's as of one moment, which it returns."""
    with target.dialect.migrating() as writer, source.dialect.reading() as reader:
        moment: float = reader.query("SELECT {now}, count(*) FROM store_format", {})[0][0]
        for table, columns in tables.items():
            writer.script(f"DELETE FROM {table}")
            writer.load(table, list(columns), reader.stream(f"SELECT {', '.join(columns)} FROM {table}"))
            if any(columns.values()):
                writer.continue_ids(table)
    return moment


def checksums(store: Store) -> dict[str, str]:
    """Returns, by table, a digest of its rows that doesn't depend on their order."""
    found = {}
    with store.dialect.reading() as connection:
        for table, columns in _CHECKSUMMED.items():
            rows = connection.stream(f"SELECT {columns} FROM {table}")
            total = sum(int.from_bytes(sha256(encode(row)).digest()) for row in rows)
            found[table] = f"{total % 2**256:064x}"
    return found


def last_event(store: Store) -> tuple[str, str] | None:
    """Returns the kind and the facts of the newest event of any agent."""
    with store.read("") as tx:
        return next(iter(tx.rows("SELECT kind, facts FROM events ORDER BY id DESC LIMIT 1")), None)


def is_in_use(store: Store) -> bool:
    """Returns whether the store has any event or token."""
    with store.read("") as tx:
        return bool(tx.rows("SELECT 1 FROM events LIMIT 1") or tx.rows("SELECT 1 FROM tokens LIMIT 1"))


class StoredEvent(NamedTuple):
    """An event's columns, as they are stored."""

    id: int
    hash: str
    agent: str
    subject: str
    kind: str
    at: int
    actor: str
    facts: str
    seal: str | None
    salt: str | None
    payload: str | None


def era_of(epoch: int) -> int:
    """Returns an epoch's era. A restore starts a new one, in which a forgotten release's id may mean another."""
    return epoch // _EPOCHS_AN_ERA


def start_era(tx: Transaction) -> int:
    """Moves the epoch into a new era and returns it. It comes from the clock, since later epochs were forgotten."""
    epoch = max(int(tx.now), era_of(agents.raise_epoch(tx)) + 1) * _EPOCHS_AN_ERA
    agents.update(tx, epoch=epoch)
    return epoch


def renumber_last_event(tx: Transaction) -> None:
    """Takes the last event's id from the clock, so that whoever tails the ledger from a lost id misses nothing."""
    number = max(int(tx.now * 1e6), tx.value("SELECT max(id) + 1 FROM events"))
    last = "SELECT max(id) FROM events WHERE agent = :agent AND subject = ''"
    tx.execute(f"UPDATE events SET id = :number WHERE id = ({last})", number=number)


def remembers_until(tx: Transaction) -> float | None:
    """Returns the time of the backup, if a restore is waiting for an operator to accept it."""
    moment: float | None = tx.value("SELECT remembers_until FROM restores WHERE agent = :agent")
    return moment


def begin_restore(tx: Transaction, moment: float) -> None:
    """Records that the agent was restored from a backup of this moment."""
    tx.execute("INSERT INTO restores VALUES (:agent, :moment)", moment=moment)


def end_restore(tx: Transaction) -> None:
    """Records that an operator has accepted the restore."""
    tx.execute("DELETE FROM restores WHERE agent = :agent")


def last_event_time(tx: Transaction) -> float:
    """Returns the time of the newest event of any agent."""
    return float(tx.value("SELECT at FROM events ORDER BY id DESC LIMIT 1") or 0) / 1e6


def held_runs(tx: Transaction) -> list[str]:
    """Returns the ids of the runs that have a holder."""
    return [run for (run,) in tx.rows("SELECT id FROM runs WHERE agent = :agent AND holder IS NOT NULL")]


def event_hashes(tx: Transaction, ids: Iterable[int]) -> set[str]:
    """Returns the hashes of these events, of any agent."""
    return {digest for (digest,) in tx.rows_among("SELECT hash FROM events WHERE id IN ({values})", ids)}


def stored_events(tx: Transaction, ids: Iterable[int]) -> dict[int, StoredEvent]:
    """Returns these events, of any agent, by id."""
    sql = f"SELECT {', '.join(StoredEvent._fields)} FROM events WHERE id IN ({{values}})"
    return {row[0]: StoredEvent(*row) for row in tx.rows_among(sql, ids)}


def chain_hashes(tx: Transaction, subject: str) -> list[str]:
    """Returns the hashes of one chain, oldest first."""
    rows = tx.rows("SELECT id, hash FROM events WHERE agent = :agent AND subject = :subject", subject=subject)
    return [digest for _, digest in sorted(rows)]


def suspend_tokens(tx: Transaction) -> None:
    """Revokes every token in a way that can be undone, since the backup may be older than a revocation."""
    tx.execute("INSERT INTO suspended_tokens SELECT id FROM tokens WHERE revoked_at IS NULL")
    tx.execute("UPDATE tokens SET revoked_at = {now} WHERE revoked_at IS NULL")


def suspended_tokens(tx: Transaction) -> set[str]:
    """Returns the ids of the tokens that only a restore has revoked."""
    return {token for (token,) in tx.rows("SELECT id FROM suspended_tokens")}


def end_suspension(tx: Transaction, token: str, *, trusted: bool) -> None:
    """Makes a suspended token valid again if it is trusted, and otherwise leaves it revoked for good."""
    if tx.execute("DELETE FROM suspended_tokens WHERE id = :id", id=token) and trusted:
        tx.execute("UPDATE tokens SET revoked_at = NULL WHERE id = :id", id=token)
