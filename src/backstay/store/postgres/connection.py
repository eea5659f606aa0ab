"""One connection to PostgreSQL, or to a pooler in front of it."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import psycopg
from psycopg import generators
from psycopg.errors import error_from_result
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGresult

from backstay.store.dialect import LOCK_TIMEOUT, Params
from backstay.store.postgres import functions
from backstay.store.statement import PARAMETER

ANSWER_SECONDS = 3 * LOCK_TIMEOUT
"""For a begin or a commit. TCP notices nothing if the server is frozen, or waits for a replica that is gone."""

_ROWS_A_FETCH = 500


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

    def invoke(self, function: functions.Function, arguments: list[Any]) -> bytes:
        """Past the driver's cursor, which would cost a lone caller a quarter of the commit."""
        server = self.session.pgconn
        if not self._may_prepare:
            server.send_query_params(function.call, arguments, None, function.formats)
        else:
            if function.name not in self._prepared:
                server.send_prepare(function.name, function.call)
                self._result()
                self._prepared.add(function.name)
            server.send_query_prepared(function.name, arguments, function.formats)
        return self._result().get_value(0, 0) or b""

    def promptly(self, sql: str) -> None:
        self.session.pgconn.send_query(sql.encode())
        self._result()

    def _result(self) -> PGresult:
        last: PGresult = self.session.wait(generators.execute(self.session.pgconn), timeout=ANSWER_SECONDS)[-1]
        if last.status == ExecStatus.FATAL_ERROR:
            raise error_from_result(last)
        return last

    def query(self, sql: str, params: Params) -> list[Any]:
        return self.session.execute(_translate(sql), params).fetchall()

    def query_by_index(self, sql: str, params: Params, *, in_order: bool) -> list[Any]:
        # Until a table has been analysed the planner guesses, and may read all of it for a few rows.
        setting = "SET LOCAL enable_sort" if in_order else "SET LOCAL enable_seqscan"
        results = self.session.execute(f"{setting} = off; {_translate(sql)}; {setting} = on", params)
        results.nextset()
        return results.fetchall()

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
