"""SQLite through apsw, which brings its own SQLite: before 3.51.3, two writers could corrupt a WAL database."""

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import apsw

from backstay.core.errors import StoreUnavailable
from backstay.store.dialect import LOCK_TIMEOUT, Params
from backstay.store.pool import Pool
from backstay.store.swaps import APPEND_EVENT, PARAMETER, STATEMENTS, Swap, as_json

_POLL_INTERVAL = 0.001


@lru_cache(maxsize=512)
def _translate(sql: str) -> str:
    return sql.replace("{now}", "unixepoch('subsec')")


def _swap_triggers() -> str:
    """The swaps as triggers on a view, so that a commit is one statement and runs without the GIL.

    Statement by statement, the writer would wait for the GIL at each one, holding the database's lock.
    """
    script = "CREATE TEMP VIEW swaps (position, statement, params) AS SELECT NULL, NULL, NULL;"
    for statement in STATEMENTS:
        event = f"{APPEND_EVENT} WHERE changes() > 0;" if statement.logged else ""
        script += f"""
            CREATE TEMP TRIGGER {statement.name} INSTEAD OF INSERT ON swaps WHEN NEW.statement = '{statement.name}'
            BEGIN {statement.sql}; {event} SELECT note_miss(NEW.position) WHERE changes() = 0; END;"""
    return PARAMETER.sub(r"(NEW.params ->> '$.\1')", _translate(script))


_SWAP_TRIGGERS = _swap_triggers()
_COMMIT = "INSERT INTO swaps SELECT key, value ->> '$.statement', value FROM jsonb_each(?)"


def _keep_waiting(tries: int) -> bool:
    # SQLite's own handler backs off to 100 ms, and so loses to busy writers again and again.
    time.sleep(_POLL_INTERVAL)
    return tries < LOCK_TIMEOUT / _POLL_INTERVAL


class SqliteConnection:
    def __init__(self, path: Path) -> None:
        self.database = apsw.Connection(str(path), statementcachesize=256)
        self.database.set_busy_handler(_keep_waiting)
        # Each commit writes a page of every index, so small pages mean less to sync.
        self.script("PRAGMA page_size = 2048; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON")
        self.script("PRAGMA cache_size = -16384; PRAGMA secure_delete = ON; PRAGMA wal_autocheckpoint = 4000")
        self._missed: set[int] | None = None

    def apply(self, batch: str) -> set[int]:
        """Commits the swaps, and returns the positions of those that took no effect."""
        if self._missed is None:
            self._missed = set()
            self.database.create_scalar_function("note_miss", self._missed.add)
            self.script(f"PRAGMA temp_store = MEMORY; {_SWAP_TRIGGERS}")
        self._missed.clear()
        self.database.execute(_COMMIT, (batch,))
        return self._missed.copy()

    def query(self, sql: str, params: Params) -> list[Any]:
        return self.database.execute(_translate(sql), params).fetchall()

    def execute(self, sql: str, params: Params) -> int:
        self.query(sql, params)
        return self.database.changes()

    def execute_many(self, sql: str, rows: Sequence[Params]) -> None:
        self.database.executemany(_translate(sql), rows)

    def script(self, sql: str) -> None:
        self.database.execute(sql).fetchall()

    def has_table(self, name: str) -> bool:
        return bool(self.query("SELECT 1 FROM sqlite_schema WHERE name = :name", {"name": name}))

    def close(self) -> None:
        self.database.close(force=True)


class Sqlite:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.location = str(path)
        self.types = {
            "text": "TEXT",
            "real": "REAL",
            "bytes": "BLOB",
            "serial": "INTEGER PRIMARY KEY",
            "clustered": " WITHOUT ROWID",
        }
        self._readers = Pool(self._connect, size=16)
        self._writer = Pool(self._connect, size=1)

    def _connect(self) -> SqliteConnection:
        try:
            return SqliteConnection(self.path)
        except apsw.Error as error:
            raise self._unavailable(error) from error

    def reading(self) -> AbstractContextManager[SqliteConnection]:
        return self._transaction(self._readers, "BEGIN")

    def writing(self, agent: str) -> AbstractContextManager[SqliteConnection]:
        return self._transaction(self._writer, "BEGIN IMMEDIATE")

    def settled(self, agent: str) -> AbstractContextManager[SqliteConnection]:
        # With one writer at a time, ids commit in order.
        return self.reading()

    def migrating(self) -> AbstractContextManager[SqliteConnection]:
        connection = self._connect()
        try:
            self._enter_wal_mode(connection)
        finally:
            connection.close()
        return self.writing("")

    def _enter_wal_mode(self, connection: SqliteConnection) -> None:
        tries = 0
        while True:
            try:
                return connection.script("PRAGMA journal_mode = WAL")
            except apsw.Error as error:
                # This pragma upgrades a read lock, and for that SQLite doesn't call the busy handler.
                if not (isinstance(error, apsw.BusyError) and _keep_waiting(tries := tries + 1)):
                    raise self._unavailable(error) from error

    def commit(self, swaps: Sequence[Swap]) -> list[bool]:
        batch = as_json(swaps).decode()
        connection = self._writer.take()
        try:
            missed = connection.apply(batch)
        except BaseException as error:
            self._discard(self._writer, connection, error)
        self._writer.give_back(connection)
        return [position not in missed for position in range(len(swaps))]

    @contextmanager
    def _transaction(self, pool: Pool[SqliteConnection], begin: str) -> Iterator[SqliteConnection]:
        connection = pool.take()
        try:
            connection.script(begin)
            yield connection
            connection.database.execute("COMMIT")
        except BaseException as error:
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
        return StoreUnavailable(f"the store at {self.location} is unavailable: {error}")

    def scrub(self) -> None:
        with self._transaction(self._writer, "PRAGMA wal_checkpoint(TRUNCATE); BEGIN"):
            pass

    def close(self) -> None:
        self._readers.close_idle()
        self._writer.close_idle()
