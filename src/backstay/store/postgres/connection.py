"""One connection to PostgreSQL, or to a pooler in front of it."""

import re
import selectors
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import psycopg
from psycopg.adapt import Transformer
from psycopg.pq import DiagnosticField, ExecStatus, PipelineStatus, TransactionStatus
from psycopg.pq.abc import PGresult

from backstay.store.cas_statements import PARAMETER
from backstay.store.dialect import LOCK_TIMEOUT, Params
from backstay.store.pool import NoRoom
from backstay.store.postgres import functions

ANSWER_SECONDS = 3 * LOCK_TIMEOUT
"""For a begin or a commit. TCP notices nothing if the server is frozen, or waits for a replica that is gone."""
WORKER_SECONDS = 1.2 * LOCK_TIMEOUT
"""For any statement of a worker, whose users are waiting. An operator's query may take as long as it needs."""

_ROWS_A_FETCH = 500
_VALUE_LIST = re.compile(r" IN \((:value_0, [^)]*)\)")
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)

_KEPT_FOR_OPERATORS = 3
# An ordinary role sees the database and the role of every session, but not its type. Background processes lack one of
# the two. A limit of -1 is none, and a role's limit doesn't apply to a superuser.
_LIMITS_AND_USE = """
    WITH sessions AS (SELECT datname, usename FROM pg_stat_activity WHERE datid IS NOT NULL AND usesysid IS NOT NULL)
    SELECT 'the server', (SELECT count(*) FROM sessions),
        CAST(current_setting('max_connections') AS int) - CAST(current_setting('superuser_reserved_connections') AS int)
            - coalesce(CAST(current_setting('reserved_connections', true) AS int), 0)
    UNION ALL SELECT 'the database', (SELECT count(*) FROM sessions WHERE datname = current_database()), datconnlimit
        FROM pg_database WHERE datname = current_database() AND datconnlimit >= 0
    UNION ALL SELECT 'the role', (SELECT count(*) FROM sessions WHERE usename = session_user), rolconnlimit
        FROM pg_roles WHERE rolname = session_user AND rolconnlimit >= 0 AND NOT rolsuper"""
# libpq gives no SQLSTATE for a refused connection. These are PostgreSQL's words, and then PgBouncer's.
_REFUSALS = ("too many clients", "too many connections", "remaining connection slots", "no more connections allowed")
FULL_HINT = "Raise the limit, or put PgBouncer or `backstay serve` between the workers and the database."


@lru_cache(maxsize=512)
def _translate(sql: str) -> str:
    # Under this collation, ILIKE folds only ASCII letters, as SQLite's LIKE does.
    sql = sql.replace("{now}", functions.NOW).replace("{like}", 'COLLATE "C" ILIKE').replace("{by_name}", "")
    # This hides the length of `rows_among`'s list. Otherwise, until a table has been analysed, the planner prefers to
    # read all of an agent's rows for each list.
    sql = _VALUE_LIST.sub(r" = ANY (ARRAY(SELECT unnest(ARRAY[\1])))", sql)
    return PARAMETER.sub(r"%(\1)s", sql.replace("%", "%%"))


def _error_in(result: PGresult) -> psycopg.Error:
    kind: type[psycopg.Error] = psycopg.OperationalError
    with suppress(KeyError):
        kind = psycopg.errors.lookup((result.error_field(DiagnosticField.SQLSTATE) or b"").decode())
    message = result.error_field(DiagnosticField.MESSAGE_PRIMARY) or result.error_message
    return kind(message.decode(errors="replace"))


class PostgresConnection:
    """The `Connection` for PostgreSQL. It sets nothing for the session, which a pooler would pass on to others.

    Most statements go through libpq's asynchronous interface, because the driver's cursor can't time out.
    """

    def __init__(self, parameters: dict[str, Any], for_workers: bool) -> None:
        self.session = psycopg.connect(
            **parameters, autocommit=True, prepare_threshold=None, cursor_factory=psycopg.ClientCursor
        )
        self._server = self.session.pgconn
        self._query_seconds = WORKER_SECONDS if for_workers else None
        self._answer_seconds = min(ANSWER_SECONDS, self._query_seconds or ANSWER_SECONDS)
        self._cursor = psycopg.ClientCursor(self.session)
        self._selector = _Selector()
        self._selector.register(self._server.socket, selectors.EVENT_READ)
        self._prepared: set[bytes] = set()
        try:
            [(isolation, process)] = self.query("SELECT current_setting('transaction_isolation'), pg_backend_pid()", {})
        except BaseException:
            self.close()
            raise
        # A pooler greets with a process id of its own making.
        self.is_pooled: bool = process != self.session.info.backend_pid
        self._is_read_committed = isolation == "read committed"

    def invoke(self, function: functions.Function, arguments: list[Any]) -> bytes:
        """Calls the function in a transaction of its own, at the isolation level that it needs."""
        if self.is_pooled or not self._is_read_committed:
            return self._invoke_in_pipeline(function, arguments)
        if function.name not in self._prepared:
            self._server.send_prepare(function.name, function.call)
            self._results(self._answer_seconds)
            self._prepared.add(function.name)
        self._server.send_query_prepared(function.name, arguments, function.formats)
        return self._results(self._answer_seconds)[0].get_value(0, 0) or b""

    def _invoke_in_pipeline(self, function: functions.Function, arguments: list[Any]) -> bytes:
        """Sends BEGIN, the call and COMMIT together, so the server never holds the lock while it waits for us."""
        server = self._server
        server.enter_pipeline_mode()
        server.send_query_params(b"BEGIN ISOLATION LEVEL READ COMMITTED", None)
        server.send_query_params(function.call, arguments, None, function.formats)
        server.send_query_params(b"COMMIT", None)
        server.pipeline_sync()
        try:
            return self._results(self._answer_seconds)[1].get_value(0, 0) or b""
        except psycopg.Error:
            if server.transaction_status == TransactionStatus.INERROR:
                self.promptly("ROLLBACK")
            raise

    def promptly(self, sql: str) -> None:
        """Runs a statement that must not take long, even for an operator."""
        self._server.send_query(sql.encode())
        self._results(self._answer_seconds)

    def _results(self, seconds: float | None) -> list[PGresult]:
        """Sends what is queued and return every result, or raise the first error. `seconds` bounds each silence."""
        server, results = self._server, []
        while server.flush():
            self._selector.modify(server.socket, selectors.EVENT_READ | selectors.EVENT_WRITE)
            self._wait(seconds)
            self._selector.modify(server.socket, selectors.EVENT_READ)
        try:
            while True:
                while server.is_busy():
                    self._wait(seconds)
                result = server.get_result()
                if result is None:
                    # In a pipeline this ends one statement's results, and more follow unless the connection is lost.
                    if server.pipeline_status == PipelineStatus.OFF or self.session.broken:
                        break
                elif result.status == ExecStatus.PIPELINE_SYNC:
                    server.exit_pipeline_mode()
                    break
                else:
                    results.append(result)
        except psycopg.OperationalError:
            # A server that hangs up has usually said why first.
            if not any(result.status == ExecStatus.FATAL_ERROR for result in results):
                raise
        for result in results:
            if result.status == ExecStatus.FATAL_ERROR:
                raise _error_in(result)
        if self.session.broken:
            raise psycopg.OperationalError("the connection was lost")
        return results

    def _wait(self, seconds: float | None) -> None:
        if not self._selector.select(seconds):
            raise psycopg.OperationalError(f"no answer within {seconds:g} s")
        self._server.consume_input()

    def _run(self, sql: str, params: Params) -> list[PGresult]:
        self._server.send_query(self._cursor.mogrify(sql, params).encode())
        return self._results(self._query_seconds)

    def _rows(self, result: PGresult) -> list[Any]:
        transformer = Transformer(self.session)
        transformer.set_pgresult(result)
        return transformer.load_rows(0, result.ntuples, tuple)

    def query(self, sql: str, params: Params) -> list[Any]:
        """Returns the rows of a query."""
        return self._rows(self._run(_translate(sql), params)[0])

    def query_by_index(self, sql: str, params: Params, *, in_order: bool) -> list[Any]:
        """Runs a query with sorts or scans turned off, since the planner guesses until a table is analysed."""
        setting = "SET LOCAL enable_sort" if in_order else "SET LOCAL enable_seqscan"
        return self._rows(self._run(f"{setting} = off; {_translate(sql)}; {setting} = on", params)[1])

    def execute(self, sql: str, params: Params) -> int:
        """Runs a statement, and returns the number of rows that it changed."""
        return self._run(_translate(sql), params)[0].command_tuples or 0

    def execute_many(self, sql: str, rows: Sequence[Params]) -> None:
        """Runs a statement once for each row of parameters."""
        self.session.cursor().executemany(_translate(sql), rows)

    def script(self, sql: str) -> None:
        """Runs statements that have no parameters."""
        self.session.execute(sql)

    def has_table(self, name: str) -> bool:
        """Returns whether the store's schema has this table."""
        sql = "SELECT 1 FROM pg_tables WHERE schemaname = current_schema() AND tablename = :name"
        return bool(self.query(sql, {"name": name}))

    def stream(self, sql: str) -> Iterator[Any]:
        """Yields the rows of a query through a cursor on the server."""
        self.script(f"DECLARE streamed NO SCROLL CURSOR FOR {sql}")
        while rows := self.query(f"FETCH {_ROWS_A_FETCH} FROM streamed", {}):
            yield from rows
        self.script("CLOSE streamed")

    def load(self, table: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """Inserts rows by COPY."""
        with self.session.cursor().copy(f"COPY {table} ({', '.join(columns)}) FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)

    def continue_ids(self, table: str) -> None:
        """Moves the table's sequence past its highest id."""
        sequence = f"pg_get_serial_sequence('{table}', 'id')"
        self.script(f"SELECT setval({sequence}, greatest(max(id), nextval({sequence}))) FROM {table}")

    def close(self) -> None:
        """Closes the connection."""
        self.session.close()


def is_full(error: Exception) -> bool:
    """Returns whether a connection was refused because the limit was reached."""
    return any(words in str(error) for words in _REFUSALS)


def check_room(connection: PostgresConnection, location: str) -> None:
    """Raises `NoRoom` if this new connection of a worker is one of the last few that any limit allows."""
    if connection.is_pooled:
        # It holds no connection of the server's, and a pooler serves its clients in turn.
        return
    for scope, used, limit in connection.query(_LIMITS_AND_USE, {}):
        kept = max(1, min(_KEPT_FOR_OPERATORS, limit // 2))
        if used > limit - kept:
            raise NoRoom(
                f"the store at {location} has no connection for a worker: {scope} allows {limit}, "
                f"of which the last {kept} are kept for commands such as `backstay halt`",
                hint=FULL_HINT,
            )
