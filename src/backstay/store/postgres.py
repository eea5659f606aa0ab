"""PostgreSQL through psycopg 3. No state outlives a transaction, so it works behind PgBouncer.

Dispatch takes an agent's advisory lock shared, and everything else takes it exclusively. Unlike a row lock it queues
fairly, so a stream of dispatches can't starve a rollback.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property, lru_cache
from typing import Any
from urllib.parse import unquote
from zlib import crc32

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.errors import DeadlockDetected, UndefinedFunction, UniqueViolation, error_from_result
from psycopg.pq import ExecStatus
from psycopg.sql import quote

from backstay.core.errors import InvalidInput, StoreUnavailable
from backstay.store import functions
from backstay.store.dialect import LOCK_TIMEOUT, Params
from backstay.store.pool import Pool
from backstay.store.statement import PARAMETER, Answer, Swap

_SCHEMA_PARAMETER = re.compile(r"(?<=[?&])schema=([^&]*)&?")
_SCHEMA_NAME = re.compile("backstay[a-z0-9_]{0,55}")
_ROWS_A_FETCH = 500
_CONNECTION_DEFAULTS = {
    "application_name": "backstay",
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
}
_BE_DURABLE = "set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'"
# A process that is paused while it holds the lock must not hold up a halt for long.
_BEGIN_WRITE = (
    "BEGIN ISOLATION LEVEL READ COMMITTED; "
    f"SET LOCAL idle_in_transaction_session_timeout = '{LOCK_TIMEOUT / 2:g}s'; SELECT {_BE_DURABLE}"
)
# Nor may one that vanishes while it reads keep a pooler's connection for good, which a halt would queue for.
_IDLE_READ_SECONDS = 20
_TRIES = 5
_MAY_HAVE_COMMITTED = "The change may have taken effect. Look at `backstay status` before you make it again."


@lru_cache(maxsize=512)
def _translate(sql: str) -> str:
    return PARAMETER.sub(r"%(\1)s", sql.replace("%", "%%").replace("{now}", functions.NOW))


class PostgresConnection:
    def __init__(self, parameters: dict[str, Any]) -> None:
        self.session = psycopg.connect(
            **parameters, autocommit=True, prepare_threshold=None, cursor_factory=psycopg.ClientCursor
        )
        [(isolation, process)] = self.query("SELECT current_setting('transaction_isolation'), pg_backend_pid()", {})
        if isolation != "read committed":
            self.script("SET default_transaction_isolation = 'read committed'")
        # A pooler greets with a process id of its own making, and may lose what was prepared through it.
        self._may_prepare = process == self.session.info.backend_pid
        self._prepared: set[bytes] = set()

    def invoke(self, function: functions.Function, arguments: list[bytes | None]) -> bytes:
        """Through libpq itself: the driver's cursor would cost a lone caller a quarter of the commit."""
        server = self.session.pgconn
        if not self._may_prepare:
            result = server.exec_params(function.call, arguments, None, function.formats)
        else:
            if function.name not in self._prepared:
                if (result := server.prepare(function.name, function.call)).status != ExecStatus.COMMAND_OK:
                    raise error_from_result(result)
                self._prepared.add(function.name)
            result = server.exec_prepared(function.name, arguments, function.formats)  # type: ignore[arg-type]
        if result.status != ExecStatus.TUPLES_OK:
            raise error_from_result(result)
        return result.get_value(0, 0) or b""

    def query(self, sql: str, params: Params) -> list[Any]:
        return self.session.execute(_translate(sql), params).fetchall()

    def execute(self, sql: str, params: Params) -> int:
        return self.session.execute(_translate(sql), params).rowcount

    def execute_many(self, sql: str, rows: Sequence[Params]) -> None:
        self.session.cursor().executemany(_translate(sql), rows)

    def script(self, sql: str) -> None:
        self.session.execute(sql)

    def has_table(self, name: str) -> bool:
        sql = "SELECT 1 FROM pg_tables WHERE schemaname = current_schema() AND tablename = :name"
        return bool(self.query(sql, {"name": name}))

    def stream(self, sql: str) -> Iterator[Any]:
        self.script(f"DECLARE streamed NO SCROLL CURSOR FOR {sql}")
        while rows := self.query(f"FETCH {_ROWS_A_FETCH} FROM streamed", {}):
            yield from rows
        self.script("CLOSE streamed")

    def load(self, table: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        with self.session.cursor().copy(f"COPY {table} ({', '.join(columns)}) FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)

    def continue_ids(self, table: str) -> None:
        sequence = f"pg_get_serial_sequence('{table}', 'id')"
        self.script(f"SELECT setval({sequence}, greatest(max(id), nextval({sequence}))) FROM {table}")

    def close(self) -> None:
        self.session.close()


class Postgres:
    def __init__(self, url: str) -> None:
        schema = unquote(["backstay", *_SCHEMA_PARAMETER.findall(url)][-1])
        if not _SCHEMA_NAME.fullmatch(schema):
            raise InvalidInput("the URL's schema must start with backstay, and hold only a-z, 0-9 and _")
        try:
            given = conninfo_to_dict(_SCHEMA_PARAMETER.sub("", url).rstrip("?&"))
        except psycopg.Error:
            # The driver's message quotes the URL, password and all.
            raise InvalidInput(
                "the PostgreSQL URL can't be read",
                hint="Its form is postgresql://USER:PASSWORD@HOST:PORT/DATABASE.",
            ) from None
        self._parameters: dict[str, Any] = _CONNECTION_DEFAULTS | given | {"client_encoding": "utf8"}
        self.location = f"postgresql://{given.get('host', '')}:{given.get('port', 5432)}/{given.get('dbname', '')}"
        self.types = {
            "text": 'TEXT COLLATE "C"',
            "real": "DOUBLE PRECISION",
            "bytes": "BYTEA",
            "serial": "BIGINT GENERATED BY DEFAULT AS IDENTITY PRIMARY KEY",
            "clustered": "",
        }
        self._pool = Pool(self._connect, size=6)
        self._schema = schema
        # Advisory locks span the database, and stores in two of its schemas must not hold each other up.
        self._lock_space = crc32(schema.encode()) >> 1
        self._settings = (
            f"SET LOCAL search_path = {schema}; SET LOCAL jit = off; SET LOCAL lock_timeout = '{LOCK_TIMEOUT:g}s'"
        )

    @cached_property
    def _functions(self) -> functions.Functions:
        return functions.Functions(self._schema, self._lock_space)

    def _connect(self) -> PostgresConnection:
        try:
            return PostgresConnection(self._parameters)
        except psycopg.Error as error:
            raise self._unavailable(error) from error

    def reading(self) -> AbstractContextManager[PostgresConnection]:
        limit = f"SET LOCAL idle_in_transaction_session_timeout = '{_IDLE_READ_SECONDS:g}s'"
        return self._transaction(f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {self._settings}; {limit}")

    def writing(self, agent: str) -> AbstractContextManager[PostgresConnection]:
        return self._locked(f"{self._lock_space}, hashtext({quote(agent)})")

    def _locked(self, key: str) -> AbstractContextManager[PostgresConnection]:
        begin = f"{_BEGIN_WRITE}; {self._settings}; SELECT pg_advisory_xact_lock({key})"
        return self._transaction(begin, _MAY_HAVE_COMMITTED)

    def settled(self, agent: str) -> AbstractContextManager[PostgresConnection]:
        # Every writer takes its id while it holds the lock.
        return self.writing(agent)

    @contextmanager
    def migrating(self) -> Iterator[PostgresConnection]:
        with self._locked(str(self._lock_space)) as connection:
            # Asked first, because even IF NOT EXISTS needs the right to create schemas.
            if not connection.query("SELECT 1 FROM pg_namespace WHERE nspname = :name", {"name": self._schema}):
                connection.script(f"CREATE SCHEMA {self._schema}")
            yield connection

    def commit(self, swaps: Sequence[Swap]) -> list[Answer]:
        function, arguments = self._functions.invocation(swaps)
        for _ in range(_TRIES):
            with self._connection() as connection:
                try:
                    return functions.answers_in(connection.invoke(function, arguments), len(swaps))
                except (UndefinedFunction, DeadlockDetected, UniqueViolation) as raised:
                    error = raised
            if isinstance(error, UndefinedFunction):
                with self.migrating() as connection:
                    connection.script(function.create)
            elif len(swaps) > 1:
                # It crossed another process's commit. Alone, a swap that does so again holds up no other.
                return [self.commit([swap])[0] for swap in swaps]
        raise self._unavailable(error)

    @contextmanager
    def _transaction(self, begin: str, if_unanswered: str | None = None) -> Iterator[PostgresConnection]:
        with self._connection(begin) as connection:
            yield connection
            try:
                connection.script("COMMIT")
            except psycopg.OperationalError as error:
                raise self._unavailable(error, if_unanswered) from error

    @contextmanager
    def _connection(self, begin: str | None = None) -> Iterator[PostgresConnection]:
        connection = self._pool.take()
        try:
            if begin:
                try:
                    connection.script(begin)
                except psycopg.OperationalError:
                    if not connection.session.broken:
                        raise
                    # It died while idle, as all do when the server restarts. Nothing has been done yet.
                    connection = self._connect()
                    connection.script(begin)
            yield connection
        except BaseException as error:
            self._recover(connection, error)
            if isinstance(error, psycopg.Error):
                raise self._unavailable(error) from error
            raise
        self._pool.give_back(connection)

    def _recover(self, connection: PostgresConnection, error: BaseException) -> None:
        reusable = False
        try:
            if isinstance(error, Exception) and not isinstance(error, psycopg.Error):
                with suppress(psycopg.Error):
                    connection.script("ROLLBACK")
                    reusable = True
        finally:
            if not reusable:
                connection.close()
            self._pool.give_back(connection if reusable else None)
        if not reusable:
            self._pool.close_idle()

    def _unavailable(self, error: Exception, hint: str | None = None) -> StoreUnavailable:
        cause = str(error).strip().partition("\n")[0]
        return StoreUnavailable(f"the store at {self.location} is unavailable: {cause}", hint=hint)

    def scrub(self) -> None:
        with self._connection() as connection:
            tables = ", ".join(f"{self._schema}.{table}" for table in ("events", "states", "payloads"))
            connection.script(f"VACUUM (SKIP_LOCKED) {tables}")

    def drop_schema(self) -> None:
        with self._locked(str(self._lock_space)) as connection:
            connection.script(f"DROP SCHEMA IF EXISTS {self._schema} CASCADE")

    def close(self) -> None:
        self._pool.close_idle()
