"""Real drivers on real databases. Each outcome is held against the rows that are there afterwards."""

import asyncio
import importlib
import sqlite3
from contextlib import closing, suppress
from contextvars import ContextVar
from sqlite3 import connect as connect_imported_early

import apsw
import asyncpg
import psycopg
import psycopg2
import pytest
import sqlalchemy
from sqlalchemy.ext.asyncio import create_async_engine

from backstay.engine.outgoing import Stopped
from backstay.engine.outgoing.databases import classify
from tests.support.services import outcome, watched

ADD, CLASH, LOOK = "INSERT INTO refunds VALUES (2)", "INSERT INTO refunds VALUES (1)", "SELECT count(*) FROM refunds"
# The steps, the outcome if the tool then raises, the outcome if it returns, and the rows that are added.
IN_A_TRANSACTION = [
    ([LOOK], "FAILED", "SUCCEEDED", 0),
    ([LOOK, "commit"], "FAILED", "SUCCEEDED", 0),
    ([ADD, "commit"], "UNKNOWN", "SUCCEEDED", 1),
    ([ADD, "commit", CLASH], "UNKNOWN", "SUCCEEDED", 1),
    ([ADD, "rollback"], "FAILED", "FAILED", 0),
    ([ADD], "FAILED", "FAILED", 0),
    ([CLASH], "FAILED", "FAILED", 0),
    ([ADD, CLASH, "rollback"], "FAILED", "FAILED", 0),
]
IN_AUTOCOMMIT = [
    ([LOOK], "FAILED", "SUCCEEDED", 0),
    ([ADD], "UNKNOWN", "SUCCEEDED", 1),
    ([ADD, CLASH], "UNKNOWN", "SUCCEEDED", 1),
    ([CLASH], "FAILED", "FAILED", 0),
    (["BEGIN", ADD, "ROLLBACK"], "FAILED", "FAILED", 0),
    (["BEGIN", ADD, "COMMIT"], "UNKNOWN", "SUCCEEDED", 1),
]
REFUSALS = (sqlite3.IntegrityError, psycopg.IntegrityError, asyncpg.PostgresError, sqlalchemy.exc.IntegrityError)


class Table:
    def __init__(self, connection, url):
        self.url = url
        self.execute = connection.execute
        self.execute("CREATE TABLE refunds (id integer PRIMARY KEY)")
        self.execute(CLASH)

    def take_added(self):
        return self.execute("DELETE FROM refunds WHERE id > 1").rowcount

    def check(self, run, cases):
        for steps, if_raised, if_returned, added in cases:
            for raises, expected in ((True, if_raised), (False, if_returned)):
                found = watched(tool_of(run, steps, raises))
                assert (found.outcome, self.take_added()) == (expected, added), (steps, raises, found)


def tool_of(run, steps, raises):
    async def tool():
        with suppress(*REFUSALS):
            if pending := run(steps):
                await pending
        if raises:
            raise ValueError("no such order")

    return tool


def perform(connection, steps, text=str):
    for step in steps:
        getattr(connection, step)() if step.islower() else connection.execute(text(step))


async def aperform(connection, steps, text=str):
    for step in steps:
        await (getattr(connection, step)() if step.islower() else connection.execute(text(step)))


@pytest.fixture
def lite(tmp_path):
    path = str(tmp_path / "shop.db")
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute("PRAGMA synchronous = OFF")
        yield Table(connection, path)


@pytest.fixture
def pg(postgres):
    url = postgres.new_database()
    with psycopg.connect(url, autocommit=True) as connection:
        yield Table(connection, url)
    postgres.drop_database(url)


def test_sqlite3(lite):
    path = lite.url
    kept = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    engine = sqlalchemy.create_engine(f"sqlite:///{path}")
    engine.connect().close()

    def opened(steps):
        with closing(sqlite3.connect(path)) as connection:
            perform(connection, steps)

    def under_sqlalchemy(steps):
        with engine.connect() as connection:
            perform(connection, steps, sqlalchemy.text)

    lite.check(opened, IN_A_TRANSACTION)
    lite.check(lambda steps: perform(kept, steps), IN_AUTOCOMMIT)
    lite.check(under_sqlalchemy, IN_A_TRANSACTION)


def test_psycopg(pg):
    url = pg.url
    engine = sqlalchemy.create_engine(url.replace("postgresql:", "postgresql+psycopg:"))

    def opened(steps):
        with closing(psycopg.connect(url)) as connection:
            perform(connection, steps)

    async def awaited(steps):
        async with await psycopg.AsyncConnection.connect(url, autocommit=True) as connection:
            await aperform(connection, steps)

    def under_sqlalchemy(steps):
        with engine.connect() as connection:
            perform(connection, steps, sqlalchemy.text)

    with psycopg.connect(url, autocommit=True) as kept:

        def in_a_block(steps):
            with kept.transaction():
                perform(kept, steps)

        pg.check(lambda steps: perform(kept, steps), IN_AUTOCOMMIT)
        pg.check(in_a_block, [([ADD], "UNKNOWN", "SUCCEEDED", 1), ([ADD, CLASH], "FAILED", "FAILED", 0)])
    pg.check(opened, IN_A_TRANSACTION)
    pg.check(awaited, IN_AUTOCOMMIT)
    pg.check(under_sqlalchemy, IN_A_TRANSACTION)
    engine.dispose()


def test_asyncpg(pg):
    url = pg.url
    engine = create_async_engine(url.replace("postgresql:", "postgresql+asyncpg:"))

    async def pooled(steps):
        async with asyncpg.create_pool(url, min_size=1) as pool, pool.acquire() as connection:
            await aperform(connection, steps)

    async def under_sqlalchemy(steps):
        async with engine.connect() as connection:
            await aperform(connection, steps, sqlalchemy.text)

    async def dispose():
        await engine.dispose()

    pg.check(pooled, IN_AUTOCOMMIT)
    pg.check(under_sqlalchemy, IN_A_TRANSACTION)
    watched(dispose)


def test_a_refused_connection_is_not_sent(api):
    url = f"postgresql://nobody@127.0.0.1:{api.closed_port}/shop"

    def hiding():
        with suppress(psycopg.OperationalError):
            psycopg.connect(url)

    tools = (lambda: psycopg.connect(url), hiding, lambda: asyncio.run(asyncpg.connect(url)))
    assert [outcome(tool) for tool in tools] == ["NOT_SENT"] * 3


def test_writes_that_look_like_something_else(pg):
    pg.execute(f"CREATE FUNCTION refund() RETURNS int LANGUAGE sql AS '{ADD} RETURNING id'")
    pg.execute(f"CREATE PROCEDURE by_parts() LANGUAGE plpgsql AS 'BEGIN {ADD}; COMMIT; {CLASH}; END'")
    with psycopg.connect(pg.url, autocommit=True) as kept:

        def pipelined(steps):
            with closing(psycopg.connect(url, autocommit=True)) as connection, connection.pipeline():
                perform(connection, steps)

        url = pg.url
        pg.check(pipelined, [([ADD], "UNKNOWN", "SUCCEEDED", 1)])
        pg.check(
            lambda steps: perform(kept, steps),
            [
                (["SELECT refund()"], "UNKNOWN", "SUCCEEDED", 1),
                (["BEGIN", "SELECT refund()", "ROLLBACK"], "FAILED", "SUCCEEDED", 0),
                ([f"WITH new AS ({ADD} RETURNING id) SELECT * FROM new"], "UNKNOWN", "SUCCEEDED", 1),
                ([f"BEGIN; {ADD}; COMMIT; {CLASH}"], "UNKNOWN", "UNKNOWN", 1),
                (["CALL by_parts()"], "UNKNOWN", "UNKNOWN", 1),
                (["BEGIN", ADD, "COMMIT AND CHAIN", "ROLLBACK"], "UNKNOWN", "SUCCEEDED", 1),
            ],
        )


@pytest.mark.parametrize("table", ["lite", "pg"])
def test_a_transaction_that_is_left_open_or_shared_may_yet_be_committed(request, table):
    table = request.getfixturevalue(table)
    shared = psycopg.connect(table.url) if "://" in table.url else sqlite3.connect(table.url)

    def left_open():
        shared.execute(ADD)
        raise ValueError

    def commits_the_callers():
        shared.commit()
        raise ValueError

    def committed_by_another():
        shared.execute(ADD)
        watched(shared.commit)
        shared.execute(LOOK)
        shared.rollback()
        raise ValueError

    with closing(shared):
        assert (outcome(left_open), outcome(commits_the_callers), table.take_added()) == ("UNKNOWN", "UNKNOWN", 1)
        assert (outcome(committed_by_another), table.take_added()) == ("UNKNOWN", 1)


@pytest.mark.parametrize("table", ["lite", "pg"])
def test_a_write_after_the_deadline_is_stopped_if_the_fence_says_so(request, table):
    table = request.getfixturevalue(table)
    url = table.url

    def refuse():
        raise Stopped

    def tool():
        with closing(psycopg.connect(url) if "://" in url else sqlite3.connect(url)) as connection:
            perform(connection, [LOOK, ADD, "commit"])

    assert (outcome(tool, renew=refuse), table.take_added()) == ("NOT_SENT", 0)


def test_a_driver_that_cannot_be_watched_leaves_the_outcome_unknown(lite, pg):
    path, url = lite.url, pg.url
    engine = sqlalchemy.create_engine(url.replace("postgresql:", "postgresql+psycopg2:"), isolation_level="AUTOCOMMIT")
    async_engine = create_async_engine(f"sqlite+aiosqlite:///{path}", isolation_level="AUTOCOMMIT")
    traced = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    traced.set_trace_callback((own_trace := []).append)

    def by_psycopg2(steps):
        with closing(psycopg2.connect(url)) as connection, connection:
            connection.cursor().execute(*steps)

    def under_sqlalchemy(steps):
        with engine.connect() as connection:
            perform(connection, steps, sqlalchemy.text)

    async def by_aiosqlite(steps):
        async with async_engine.connect() as connection:
            await aperform(connection, steps, sqlalchemy.text)
        await async_engine.dispose()

    def with_its_own_trace(steps):
        with closing(sqlite3.connect(path, isolation_level=None)) as connection:
            connection.set_trace_callback(str)
            perform(connection, steps)

    unseen = [([ADD], "UNKNOWN", "SUCCEEDED", 1)]
    pg.check(by_psycopg2, unseen)
    pg.check(under_sqlalchemy, unseen)
    lite.check(lambda steps: perform(apsw.Connection(path), steps), unseen)
    lite.check(lambda steps: perform(connect_imported_early(path, isolation_level=None), steps), unseen)
    lite.check(with_its_own_trace, unseen)
    lite.check(by_aiosqlite, unseen)
    lite.check(lambda steps: perform(traced, steps), unseen)
    assert own_trace == [ADD, ADD]
    engine.dispose()


def test_so_does_a_sqlite_connection_that_the_tool_is_handed_and_closes(lite):
    handed = ContextVar("database")
    handed.set(sqlite3.connect(lite.url, isolation_level=None))

    def tool():
        with closing(handed.get()) as connection:
            connection.execute(ADD)
        raise ValueError

    assert (outcome(tool), lite.take_added()) == ("UNKNOWN", 1)


def test_so_does_an_installed_library_that_uses_such_a_driver(lite, tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "shop_db.py").write_text("import apsw\ndef run(path, sql): apsw.Connection(path).execute(sql)")
    monkeypatch.syspath_prepend(folder)
    shop_db, path = importlib.import_module("shop_db"), lite.url

    lite.check(lambda steps: shop_db.run(path, *steps) and None, [([ADD], "UNKNOWN", "SUCCEEDED", 1)])


@pytest.mark.parametrize(
    ("sql", "kinds"),
    [
        ("  /* delete */ SELECT 'a; DELETE', \"update\" FROM t WHERE x IN (1) FOR UPDATE -- insert", ["read"]),
        ("select pg_catalog.version(); RESET ALL;", ["read", "read"]),
        ("SELECT $x$ ; drop $x$, E'\\'; drop'", ["read"]),
        ('SELECT "Refund"(1)', ["maybe"]),
        ("SELECT shop.count(1)", ["maybe"]),
        ("SELECT nextval('ids')", ["maybe"]),
        ("SELECT * INTO copy FROM t", ["write"]),
        ("EXPLAIN ANALYZE DELETE FROM t", ["write"]),
        ("NOTIFY jobs", ["write"]),
        ("ROLLBACK TO SAVEPOINT a", ["read"]),
    ],
)
def test_what_a_statement_may_do(sql, kinds):
    assert [kind for _, kind in classify(sql)] == kinds
