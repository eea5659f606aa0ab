"""Copying a whole store into another, of either kind."""

from hashlib import sha256

from backstay.core.values import encode
from backstay.store import Store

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


def tables_of(sqlite: Store) -> Tables:
    """Both kinds of store have the same."""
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
    """By table: a digest of its rows, in whatever order they are read."""
    found = {}
    with store.dialect.reading() as connection:
        for table, columns in _CHECKSUMMED.items():
            rows = connection.stream(f"SELECT {columns} FROM {table}")
            total = sum(int.from_bytes(sha256(encode(row)).digest()) for row in rows)
            found[table] = f"{total % 2**256:064x}"
    return found


def last_event(store: Store) -> tuple[str, str] | None:
    """The kind and the facts of the newest event of any agent."""
    with store.read("") as tx:
        return next(iter(tx.rows("SELECT kind, facts FROM events ORDER BY id DESC LIMIT 1")), None)


def is_in_use(store: Store) -> bool:
    with store.read("") as tx:
        return bool(tx.rows("SELECT 1 FROM events LIMIT 1") or tx.rows("SELECT 1 FROM tokens LIMIT 1"))
