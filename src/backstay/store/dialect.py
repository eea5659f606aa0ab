"""What the store needs of a database, and the migrations that bring one to this version's format."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from backstay.core.errors import StoreUnavailable
from backstay.store.cas_statements import Answer, BoundStatement

LOCK_TIMEOUT = 10.0
"""Seconds to wait for another writer before the store counts as unavailable."""

QUICK_FAILURE = LOCK_TIMEOUT / 5
"""A failure within this many seconds, such as a dead connection's, is worth a second try. A later one is a wait."""

Params = Mapping[str, Any]

MIGRATIONS = sorted((Path(__file__).parent / "migrations").glob("*.sql"))
FORMAT_VERSION = len(MIGRATIONS)


class Connection(Protocol):
    """A connection inside a transaction.

    Its SQL names parameters `:name`, the store's clock `{now}`, and a LIKE that ignores case `{like}`.
    `budget_counters {by_name}` finds that table's rows by their counter, which SQLite's primary key can't.
    """

    def query(self, sql: str, params: Params) -> list[Any]:
        """Returns the rows of a query."""

    def query_by_index(self, sql: str, params: Params, *, in_order: bool) -> list[Any]:
        """Returns rows that an index finds, or also puts `in_order`. It is used whatever the statistics say."""

    def execute(self, sql: str, params: Params) -> int:
        """Runs a statement, and returns the number of rows that it changed."""

    def execute_many(self, sql: str, rows: Sequence[Params]) -> None:
        """Runs a statement once for each row of parameters."""

    def script(self, sql: str) -> None:
        """Runs statements that have no parameters."""

    def has_table(self, name: str) -> bool:
        """Returns whether the store has this table."""

    def stream(self, sql: str) -> Iterator[Any]:
        """Yields the rows of a query without holding them all in memory."""

    def load(self, table: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """Inserts any number of rows."""

    def continue_ids(self, table: str) -> None:
        """Makes the table's next id follow those that were given outright."""


class Dialect(Protocol):
    """One kind of database. It turns every error of its driver into `StoreUnavailable`."""

    location: str
    """For messages: it holds no password."""
    types: dict[str, str]

    def reading(self) -> AbstractContextManager[Connection]:
        """Opens a transaction that sees one moment."""

    def writing(self, agent: str) -> AbstractContextManager[Connection]:
        """Opens a durable transaction, during which nothing else is written for the agent."""

    def settled(self, agent: str) -> AbstractContextManager[Connection]:
        """Opens a transaction in which no event of the agent with a lower id than a visible one is yet to commit."""

    def migrating(self) -> AbstractContextManager[Connection]:
        """Opens a transaction that only one process is in at a time."""

    def commit(self, batch: Sequence[BoundStatement]) -> list[Answer]:
        """Applies the statements durably, as a rule in one commit, and returns each one's answer."""

    def scrub(self) -> None:
        """Drops the old copies of rows that have been overwritten, as far as the database allows."""

    def close(self) -> None:
        """Closes the idle connections."""


def migrate(dialect: Dialect) -> None:
    """Brings a store up to this version's format. It is safe when several processes start at once."""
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
