"""SQLite through apsw, which brings its own SQLite: before 3.51.3, two writers could corrupt a WAL database."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, NoReturn

import apsw

from backstay.core.errors import BackstayError, StoreUnavailable
from backstay.core.values import decode, to_text
from backstay.store.cas_statements import (
    PARAMETER,
    STATEMENTS,
    Answer,
    BoundStatement,
    Statement,
    by_statement,
    commit_in_portions,
)
from backstay.store.dialect import LOCK_TIMEOUT, Params
from backstay.store.pool import Pool

NOW = "unixepoch('subsec')"

_COMMIT_MANY = f"INSERT INTO batch VALUES ({', '.join('?' * len(STATEMENTS))})"

_POLL_INTERVAL = 0.001
_WRITE_LOCK_BYTE = "120"


class Triggers:
    """The compare-and-swap statements as triggers on one connection's temporary views.

    A commit is then one statement, and runs without the GIL. Statement by statement, the writer would wait for the GIL
    at each one, while it held the database's lock.
    """

    def __init__(self, database: apsw.Connection) -> None:
        self._database = database
        self._noted: dict[int, str] = {}
        note: Callable[..., None] = self._noted.__setitem__
        database.create_scalar_function("note", note)
        database.execute(f"PRAGMA temp_store = MEMORY; {''.join(map(_view_of, STATEMENTS))} {_view_of_many()}")

    def commit(self, batch: Sequence[BoundStatement]) -> list[Answer]:
        """Applies a batch. SQL calls back only for a miss or an answer, since that takes the GIL."""
        self._noted.clear()
        if len(batch) == 1:
            statement, params = batch[0]
            self._database.execute(_commit_one(statement), statement.values_of(params))
        else:
            groups = by_statement(batch)
            rows = ([(row["position"], *kind.values_of(row)) for row in groups.get(kind, ())] for kind in STATEMENTS)
            self._database.execute(_COMMIT_MANY, [to_text(of_kind) if of_kind else None for of_kind in rows])
        answers: list[Answer] = [True] * len(batch)
        for position, answer in self._noted.items():
            answers[position] = decode(answer)
        return answers


@cache
def _commit_one(statement: Statement) -> str:
    return f"INSERT INTO {statement.name} VALUES (0{', ?' * len(statement.parameters)})"


def _view_of(statement: Statement) -> str:
    steps = [statement.sql, *statement.then, "SELECT note(:position, 'false') WHERE NOT {applied}"]
    if statement.answer:
        steps.append(
            f"WITH found (answer) AS ({statement.answer}) SELECT note(:position, answer) FROM found WHERE {{applied}}"
        )
    body = "".join(f"{step};" for step in steps).format(
        now=NOW, applied="(changes() > 0)", from_batch="", json_array="json_array", charges="jsonb_each(:charges)"
    )
    return _view(statement.name, ("position", *statement.parameters), PARAMETER.sub(r'NEW."\1"', body))


def _view_of_many() -> str:
    """Returns the view for a batch. Each statement has a column, which takes a JSON array of its callers' values."""
    body = ""
    for statement in STATEMENTS:
        values = ", ".join(f"value ->> {index}" for index in range(len(statement.parameters) + 1))
        body += f"INSERT INTO {statement.name} SELECT {values} FROM jsonb_each(NEW.{statement.name});"
    return _view("batch", [statement.name for statement in STATEMENTS], body)


def _view(name: str, columns: Sequence[str], body: str) -> str:
    nothing = ", ".join(f'NULL AS "{column}"' for column in columns)
    return f"""
        CREATE TEMP VIEW {name} AS SELECT {nothing};
        CREATE TEMP TRIGGER on_{name} INSTEAD OF INSERT ON {name} BEGIN {body} END;"""


@lru_cache(maxsize=512)
def _translate(sql: str) -> str:
    return (
        sql.replace("{now}", NOW).replace("{like}", "LIKE").replace("{by_name}", "INDEXED BY budget_counters_by_name")
    )


class _Patience:
    """A connection's deadline for getting a lock."""

    def __init__(self) -> None:
        self.until = time.monotonic() + LOCK_TIMEOUT

    def keep_waiting(self, tries: int = 0) -> bool:
        # SQLite's own handler backs off to 100 ms, and so loses to busy writers again and again.
        time.sleep(_POLL_INTERVAL)
        return time.monotonic() < self.until


def _identity(path: str) -> tuple[int, int] | None:
    try:
        found = os.stat(path)  # noqa: PTH116 (every commit asks)
    except OSError:
        return None
    return found.st_dev, found.st_ino


def _who_holds_the_lock(path: str) -> str | None:
    """Returns a hint that names the process with the write lock, on Linux. Only a person can end a stuck one."""
    with suppress(OSError):
        shared = Path(f"{Path(path).resolve()}-shm").stat()
        file = f"{os.major(shared.st_dev):02x}:{os.minor(shared.st_dev):02x}:{shared.st_ino}"
        for line in Path("/proc/locks").read_text().splitlines():
            *_, kind, process, locked, first, _ = line.split()
            if (kind, locked, first) == ("WRITE", file, _WRITE_LOCK_BYTE):
                return (
                    f"Process {process} holds its write lock, so no call is cleared. End that process if it is stuck."
                )
    return None


class SqliteConnection:
    """The `Connection` for SQLite."""

    def __init__(self, path: str) -> None:
        self.file = _identity(path)
        self.database = apsw.Connection(path, flags=apsw.SQLITE_OPEN_READWRITE, statementcachesize=256)
        self.patience = _Patience()
        self.database.set_busy_handler(self.patience.keep_waiting)
        # An intent that is longer than a quarter of a page takes a further page to itself, so pages mustn't be smaller.
        self.script("PRAGMA page_size = 4096; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON")
        self.script("PRAGMA cache_size = -16384; PRAGMA secure_delete = ON")
        # Commits rewrite the same few pages, so a longer log copies far fewer to the database. It takes 16 MB.
        self.script("PRAGMA wal_autocheckpoint = 4000")

    @cached_property
    def triggers(self) -> Triggers:
        """Its triggers, which are created at its first shared commit."""
        return Triggers(self.database)

    def query(self, sql: str, params: Params) -> list[Any]:
        """Returns the rows of a query."""
        return self.database.execute(_translate(sql), params).fetchall()

    def query_by_index(self, sql: str, params: Params, *, in_order: bool) -> list[Any]:
        """Returns the rows of a query. SQLite has no statistics that could mislead it."""
        return self.query(sql, params)

    def execute(self, sql: str, params: Params) -> int:
        """Runs a statement, and returns the number of rows that it changed."""
        self.query(sql, params)
        return self.database.changes()

    def execute_many(self, sql: str, rows: Sequence[Params]) -> None:
        """Runs a statement once for each row of parameters."""
        self.database.executemany(_translate(sql), rows)

    def script(self, sql: str) -> None:
        """Runs statements that have no parameters."""
        self.database.execute(sql).fetchall()

    def has_table(self, name: str) -> bool:
        """Returns whether the store has this table."""
        return bool(self.query("SELECT 1 FROM sqlite_schema WHERE name = :name", {"name": name}))

    def stream(self, sql: str) -> Iterator[Any]:
        """Yields the rows of a query as they are read."""
        return self.database.execute(sql)

    def load(self, table: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """Inserts any number of rows."""
        places = ", ".join("?" * len(columns))
        self.database.executemany(f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({places})", map(tuple, rows))

    def continue_ids(self, table: str) -> None:
        """Does nothing, since SQLite always goes on from the highest id."""

    def roll_back(self) -> bool:
        """Undoes the transaction, and returns whether that worked."""
        with suppress(apsw.Error):
            self.script("ROLLBACK")
        return not self.database.in_transaction

    def close(self) -> None:
        """Closes the connection, which rolls back any transaction."""
        self.database.close(force=True)


class Sqlite:
    """The `Dialect` for SQLite, with one connection for writing and several for reading."""

    def __init__(self, path: Path) -> None:
        self.location = str(path)
        self.types = {
            "text": "TEXT",
            "real": "REAL",
            "bytes": "BLOB",
            "serial": "INTEGER PRIMARY KEY",
            "clustered": " WITHOUT ROWID",
            # Rows lie in the order of their key. By time, the rows that one commit adds to share a few pages.
            "counter_key": "frees_at, counter",
            "counter_index": "CREATE INDEX budget_counters_by_name ON budget_counters (agent, counter, frees_at);",
        }
        self._readers = Pool(self._connect, size=16)
        self._writer = Pool(self._connect, size=1)

    def _connect(self) -> SqliteConnection:
        try:
            return SqliteConnection(self.location)
        except apsw.Error as error:
            raise self._unavailable(error) from error

    def _take(self, pool: Pool[SqliteConnection]) -> SqliteConnection:
        # One deadline for the pool and the lock, or a call behind a lease's renewal would wait twice.
        until = time.monotonic() + LOCK_TIMEOUT
        try:
            connection = pool.take()
        except StoreUnavailable as error:
            raise StoreUnavailable(error.message, hint=_who_holds_the_lock(self.location)) from error
        if connection.file != _identity(self.location):
            # The file was removed or replaced. Writing on would clear calls that no ledger and no halt can reach.
            try:
                connection.close()
                connection = self._connect()
            except BaseException:
                pool.give_back(None)
                raise
        connection.patience.until = until
        return connection

    def reading(self) -> AbstractContextManager[SqliteConnection]:
        """Opens a transaction that sees one moment."""
        return self._transaction(self._readers, "BEGIN")

    def writing(self, agent: str) -> AbstractContextManager[SqliteConnection]:
        """Opens a transaction that holds the whole database's write lock."""
        return self._transaction(self._writer, "BEGIN IMMEDIATE")

    def settled(self, agent: str) -> AbstractContextManager[SqliteConnection]:
        """Opens a plain read: with one writer at a time, ids commit in order."""
        return self.reading()

    def migrating(self) -> AbstractContextManager[SqliteConnection]:
        """Turns the write-ahead log on, and opens a write."""
        connection = self._connect()
        try:
            self._enter_wal_mode(connection)
        finally:
            connection.close()
        return self.writing("")

    def _enter_wal_mode(self, connection: SqliteConnection) -> None:
        while True:
            try:
                return connection.script("PRAGMA journal_mode = WAL")
            except apsw.Error as error:
                # This pragma upgrades a read lock, and for that SQLite doesn't call the busy handler.
                if not (isinstance(error, apsw.BusyError) and connection.patience.keep_waiting()):
                    raise self._unavailable(error) from error

    def commit(self, batch: Sequence[BoundStatement]) -> list[Answer]:
        """Applies the statements through `Triggers`."""
        return commit_in_portions(self._commit, batch)

    def _commit(self, batch: Sequence[BoundStatement]) -> list[Answer]:
        connection = self._take(self._writer)
        try:
            answers = connection.triggers.commit(batch)
        except BaseException as error:
            self._discard(self._writer, connection, error)
        self._writer.give_back(connection)
        return answers

    @contextmanager
    def _transaction(self, pool: Pool[SqliteConnection], begin: str) -> Iterator[SqliteConnection]:
        connection = self._take(pool)
        try:
            connection.script(begin)
            yield connection
            connection.database.execute("COMMIT")
        except BaseException as error:
            # A refusal keeps the writer open, since a new one would have to compile its triggers again.
            if pool is self._writer and isinstance(error, BackstayError) and connection.roll_back():
                pool.give_back(connection)
                raise
            self._discard(pool, connection, error)
        pool.give_back(connection)

    def _discard(self, pool: Pool[SqliteConnection], connection: SqliteConnection, error: BaseException) -> NoReturn:
        # Closing rolls back whatever is left, even where ROLLBACK itself would fail.
        try:
            connection.close()
        finally:
            pool.give_back(None)
        if isinstance(error, apsw.Error):
            raise self._unavailable(error) from error
        raise error

    def _unavailable(self, error: Exception) -> StoreUnavailable:
        hint = _who_holds_the_lock(self.location) if isinstance(error, apsw.BusyError) else None
        return StoreUnavailable(f"the store at {self.location} is unavailable: {error}", hint=hint)

    def scrub(self) -> None:
        """Empties the write-ahead log, which holds old copies of pages."""
        with self._transaction(self._writer, "PRAGMA wal_checkpoint(TRUNCATE); BEGIN"):
            pass

    def close(self) -> None:
        """Closes the idle connections."""
        self._readers.close_idle()
        self._writer.close_idle()
