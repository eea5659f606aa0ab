"""Copying a whole store into another, of either kind."""

from backstay.store import Store

_TABLES = """SELECT t.name, c.name FROM sqlite_schema t, pragma_table_info(t.name) c
    WHERE t.type = 'table' AND t.name <> 'store_format' AND t.name NOT GLOB 'sqlite_*' ORDER BY t.name, c.cid"""
_NUMBERED_TABLES = ("events", "evidence")

Tables = dict[str, list[str]]


def tables_of(sqlite: Store) -> Tables:
    """Each table's columns. Both kinds of store have the same."""
    tables: Tables = {}
    with sqlite.dialect.reading() as connection:
        for table, column in connection.query(_TABLES, {}):
            tables.setdefault(table, []).append(column)
    return tables


def copy(source: Store, target: Store, tables: Tables) -> float:
    """Replaces the target's rows, in one transaction, by the source's as of one moment, which it returns."""
    with source.dialect.reading() as reader, target.dialect.migrating() as writer:
        moment: float = reader.query("SELECT {now}, count(*) FROM store_format", {})[0][0]
        for table, columns in tables.items():
            writer.script(f"DELETE FROM {table}")
            writer.load(table, columns, reader.stream(f"SELECT {', '.join(columns)} FROM {table}"))
        for table in _NUMBERED_TABLES:
            writer.continue_ids(table)
    return moment


def is_in_use(store: Store) -> bool:
    with store.read("") as tx:
        return bool(tx.rows("SELECT 1 FROM events LIMIT 1") or tx.rows("SELECT 1 FROM tokens LIMIT 1"))
