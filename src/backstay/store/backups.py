"""Copying a whole store into another, of either kind."""

from backstay.store import Store

_TABLES = """SELECT t.name, c.name, c.name = 'id' AND c.type = 'INTEGER' AND c.pk = 1
    FROM sqlite_schema t, pragma_table_info(t.name) c
    WHERE t.type = 'table' AND t.name <> 'store_format' AND t.name NOT GLOB 'sqlite_*' ORDER BY t.name, c.cid"""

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


def is_in_use(store: Store) -> bool:
    with store.read("") as tx:
        return bool(tx.rows("SELECT 1 FROM events LIMIT 1") or tx.rows("SELECT 1 FROM tokens LIMIT 1"))
