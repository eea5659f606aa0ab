"""Bringing a store up to this version's format, safely when several processes start at once."""

from pathlib import Path

from backstay.core.errors import StoreUnavailable
from backstay.store.dialect import Connection, Dialect

MIGRATIONS = sorted((Path(__file__).parent / "migrations").glob("*.sql"))
FORMAT_VERSION = len(MIGRATIONS)


def migrate(dialect: Dialect) -> None:
    with dialect.reading() as connection:
        if _version(connection, dialect) == FORMAT_VERSION:
            return
    with dialect.migrating() as connection:
        version = _version(connection, dialect)
        if not version:
            connection.script("CREATE TABLE store_format (version INTEGER NOT NULL)")
        for number, path in enumerate(MIGRATIONS[version:], start=version + 1):
            connection.script(path.read_text(encoding="utf-8").format_map(dialect.types))
            connection.execute("INSERT INTO store_format VALUES (:version)", {"version": number})


def _version(connection: Connection, dialect: Dialect) -> int:
    if not connection.has_table("store_format"):
        return 0
    version: int = connection.query("SELECT max(version) FROM store_format", {})[0][0]
    if version > FORMAT_VERSION:
        raise StoreUnavailable(
            f"the store at {dialect.location} has format {version}, from a newer Backstay; "
            f"this one knows formats up to {FORMAT_VERSION}",
            hint="Upgrade Backstay. The store has not been touched.",
        )
    return version
