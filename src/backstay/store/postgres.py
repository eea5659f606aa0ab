"""PostgreSQL through psycopg 3. No state outlives a transaction, so it works behind PgBouncer.

Dispatch takes an agent's advisory lock shared, and everything else takes it exclusively. Unlike a row lock it queues
fairly, so a stream of dispatches can't starve a rollback.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import lru_cache
from hashlib import sha256
from typing import Any
from urllib.parse import unquote
from zlib import crc32

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.errors import error_from_result
from psycopg.sql import quote

from backstay.core.errors import InvalidInput, StoreUnavailable
from backstay.store.dialect import LOCK_TIMEOUT, Params
from backstay.store.pool import Pool
from backstay.store.swaps import APPEND_EVENT, NUMERIC_PARAMETERS, PARAMETER, STATEMENTS, Swap, as_json

_NOW = "date_part('epoch', clock_timestamp())"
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
_DEADLOCK_TRIES = 5
_MAY_HAVE_COMMITTED = "The change may have taken effect. Look at `backstay status` before you make it again."


@lru_cache(maxsize=512)
def _translate(sql: str) -> str:
    return PARAMETER.sub(r"%(\1)s", sql.replace("%", "%%").replace("{now}", _NOW))


def _commit_function(schema: str, lock_space: int) -> tuple[str, str]:
    """The swaps as one function: a commit is one statement, planned once per server connection.

    Its name comes from its text, so workers of different versions each use their own.
    """
    branches = "".join(
        f"WHEN '{statement.name}' THEN {statement.sql}; applied := FOUND; "
        + (f"IF applied THEN {APPEND_EVENT}; END IF; " if statement.logged else "")
        for statement in STATEMENTS
    )
    names = sorted(set(PARAMETER.findall(branches)))
    columns = ", ".join(f'"{name}" {NUMERIC_PARAMETERS.get(name, "text")}' for name in names)
    branches = PARAMETER.sub(r'swap."\1"', branches).replace("{now}", _NOW)
    definition = f"""(swaps json) RETURNS text LANGUAGE plpgsql
        SET search_path = {schema} SET lock_timeout = '{LOCK_TIMEOUT:g}s' SET enable_seqscan = off
        SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
        DECLARE swap record; applied boolean; answer text := ''; locked text;
        BEGIN
            IF current_setting('transaction_isolation') <> 'read committed' THEN
                RAISE 'Backstay needs default_transaction_isolation = read committed for its role';
            END IF;
            FOR swap IN SELECT * FROM json_to_recordset(swaps) AS given (statement text, {columns}) LOOP
                IF locked IS DISTINCT FROM swap.agent THEN
                    PERFORM pg_advisory_xact_lock_shared({lock_space}, hashtext(swap.agent));
                    locked := swap.agent;
                END IF;
                CASE swap.statement {branches} END CASE;
                answer := answer || applied::int;
            END LOOP;
            RETURN answer;
        END $$"""
    return f"{schema}.commit_{sha256(definition.encode()).hexdigest()[:16]}", definition


class PostgresConnection:
    def __init__(self, parameters: dict[str, Any]) -> None:
        self.session = psycopg.connect(
            **parameters, autocommit=True, prepare_threshold=None, cursor_factory=psycopg.ClientCursor
        )
        # A commit must see what was committed while it waited for the lock. Its function checks this too.
        if self.query("SHOW default_transaction_isolation", {}) != [("read committed",)]:
            self.script("SET default_transaction_isolation = 'read committed'")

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
        self._function, self._definition = _commit_function(schema, self._lock_space)
        self._call_function = f"SELECT {self._function}($1), (SELECT {_BE_DURABLE})".encode()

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

    def commit(self, swaps: Sequence[Swap]) -> list[bool]:
        batch = as_json(swaps)
        for _ in range(_DEADLOCK_TRIES):
            with self._connection() as connection:
                # The driver's cursor would cost a lone caller a tenth of the commit.
                result = connection.session.pgconn.exec_params(self._call_function, [batch])
                if result.status == psycopg.pq.ExecStatus.TUPLES_OK:
                    return [flag == ord("1") for flag in result.get_value(0, 0) or b""]
                error = error_from_result(result)
                if not isinstance(error, psycopg.errors.UndefinedFunction | psycopg.errors.DeadlockDetected):
                    raise error
            if isinstance(error, psycopg.errors.UndefinedFunction):
                with self.migrating() as connection:
                    connection.script(f"CREATE OR REPLACE FUNCTION {self._function}{self._definition}")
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
