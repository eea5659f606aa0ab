"""Connecting for each request, and sharing PostgreSQL's connections with operators and other programs."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import psycopg
import pytest

import backstay
from backstay.store import open_store, pool
from tests.faults.routes import PgBouncer
from tests.support.project import AGENT, cases, wait_until
from tests.support.server import ServerThread
from tests.support.versions import ONE_STORE

ON_POSTGRES = pytest.mark.parametrize("store_kind", ["postgres"])


@pytest.fixture
def connect(project):
    def connect(**options):
        project.agents.append(backstay.connect(manifest=project.root, **options))
        return project.agents[-1]

    project.ship()
    return connect


@pytest.mark.parametrize("store_kind", ["sqlite", "postgres", "http"])
def test_connecting_for_each_request_makes_one_worker(project, provider, connect):
    def request(number):
        with connect(environment={"network": lambda: "open"}).run(f"request-{number}") as run:
            run.call("launch", cases(str(number)))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(request, range(110)))

    assert len({agent.worker for agent in project.agents}) == len(project.json("status")["workers"]) == 1
    assert len(provider.requests) == 110


@ONE_STORE
def test_closing_one_connection_leaves_the_others_their_worker(project, connect):
    first, second = connect(), connect()
    first.close()
    first.close()
    assert len(project.json("status")["workers"]) == 1
    second.close()
    assert project.json("status")["workers"] == []


@ONE_STORE
def test_connecting_and_closing_for_each_request_leaves_nothing_behind(project, connect):
    threads = set(threading.enumerate())
    for number in range(5):
        with connect() as agent, agent.run(f"request-{number}") as run:
            run.call("launch", cases("a"))

    assert project.sql("SELECT count(*) FROM workers") == [(1,)]
    wait_until(lambda: not [new for new in set(threading.enumerate()) - threads if new.name == "backstay-lease"])


@ONE_STORE
def test_other_settings_make_another_worker_up_to_a_limit(connect, monkeypatch):
    monkeypatch.setattr("backstay.runtime.agent._workers", {})
    monkeypatch.setattr("backstay.runtime.agent.MOST_WORKERS", 2)
    assert connect(name="a").worker is not connect(name="b").worker
    with pytest.raises(backstay.InvalidInput, match="same arguments"):
        connect(name="c")


@ONE_STORE
def test_neither_a_connection_nor_a_run_can_be_pickled(connect):
    with connect().run("night") as run:
        for thing, advice in ((run, "run id of its own"), (connect(), "in the other process")):
            with pytest.raises(TypeError, match=advice):
                pickle.dumps(thing)


@ONE_STORE
@pytest.mark.parametrize("is_worker", [True, False])
def test_each_child_of_a_preloading_server_is_a_worker_of_its_own(project, is_worker):
    project.ship()
    server = project.spawn(
        f"""
        import os
        agent = backstay.connect(name="web", worker={is_worker})
        for number in range(3):
            if os.fork() == 0:
                with backstay.connect(name="web").run(f"request-{{number}}") as run:
                    run.call("launch", {{"case_ids": ["a"]}})
                sys.exit()
            os.wait()
        """
    )
    assert server.wait(60) == 0
    assert project.sql("SELECT count(DISTINCT worker) FROM intents WHERE outcome = 'SUCCEEDED'") == [(3,)]


@pytest.fixture
def ordinary_url(project, postgres):
    project.ship()
    database = project.database_url.rpartition("/")[2]
    with psycopg.connect(project.database_url, autocommit=True) as admin:
        admin.execute(f"CREATE ROLE {database} LOGIN")
        admin.execute(f"GRANT USAGE ON SCHEMA backstay TO {database}")
        admin.execute(f"GRANT ALL ON ALL TABLES IN SCHEMA backstay TO {database}")
    return project.database_url.replace("//postgres@", f"//{database}@")


@ON_POSTGRES
@pytest.mark.parametrize("limited", ["ROLE", "DATABASE", "server"])
def test_workers_leave_an_ordinary_role_the_connections_for_a_halt(
    project, postgres, ordinary_url, limited, monkeypatch
):
    monkeypatch.setenv("BACKSTAY_URL", ordinary_url)
    if limited != "server":
        postgres.execute(f"ALTER {limited} {ordinary_url.rpartition('/')[2]} CONNECTION LIMIT 8")
    with ExitStack() as stack:

        def open_workers():
            for _ in range(300):
                stack.enter_context(closing(open_store(ordinary_url, for_workers=True)))

        with pytest.raises(backstay.StoreUnavailable, match=f"the {limited.lower()} allows .* `backstay halt`"):
            open_workers()
        with pytest.raises(backstay.StoreUnavailable, match="no connection for a worker"):
            project.connect()
        assert project.json("halt")["halted"]


@ON_POSTGRES
def test_a_worker_with_no_room_for_more_shares_the_connection_that_it_has(project, postgres, ordinary_url):
    postgres.execute(f"ALTER ROLE {ordinary_url.rpartition('/')[2]} CONNECTION LIMIT 2")
    with closing(open_store(ordinary_url, for_workers=True)) as store, ThreadPoolExecutor(6) as threads:

        def read(number):
            with store.read(AGENT) as tx:
                return tx.value("SELECT pg_backend_pid(), pg_sleep(0.01)")

        assert len(set(threads.map(read, range(18)))) == 1


def test_connections_that_a_burst_left_idle_are_closed(monkeypatch):
    closed = []

    class Connection:
        def close(self):
            closed.append(self)

    connections = pool.Pool(Connection, size=3)
    *burst, last = [connections.take() for _ in range(3)]
    for connection in burst:
        connections.give_back(connection)
    monkeypatch.setattr(pool, "_IDLE_SECONDS", 0)
    connections.give_back(last)
    assert closed == burst


@ONE_STORE
def test_a_server_that_is_short_of_sockets_keeps_no_more_alive(database_url, monkeypatch):
    monkeypatch.setattr("backstay.server.serving._most_open_files", lambda: 6)
    with closing(ServerThread(database_url)) as server, ExitStack() as stack:
        kept = []
        for _ in range(6):
            client = stack.enter_context(closing(HTTPConnection(server.url.removeprefix("http://"))))
            client.request("GET", "/healthz")
            client.getresponse().read()
            kept.append(client.sock is not None)
    assert kept == [True] * 3 + [False] * 3


@ON_POSTGRES
@pytest.mark.parametrize("pooled", [True, False])
def test_a_stricter_isolation_is_kept_for_everyone_else(project, provider, postgres, pooled, monkeypatch):
    database = project.database_url.rpartition("/")[2]
    postgres.execute(f"ALTER DATABASE {database} SET default_transaction_isolation = serializable")
    with closing(PgBouncer(postgres)) as pooler:
        url = project.database_url.replace(f":{postgres.port}", f":{pooler.port}")
        monkeypatch.setenv("BACKSTAY_URL", url if pooled else project.database_url)
        project.ship()
        with project.connect() as agent, agent.run("night") as run, ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda name: run.call("launch", cases(name)), "abcdefgh"))
        project.cli("halt")

        with ExitStack() as stack:
            # Each is inside a transaction, so together they have every connection of the pool.
            others = [stack.enter_context(psycopg.connect(url)) for _ in range(pooler.SIZE)]
            for other in others:
                assert other.execute("SHOW transaction_isolation").fetchone() == ("serializable",)
                assert other.execute("SELECT name FROM pg_settings WHERE source = 'session'").fetchall() in (
                    [],
                    [("application_name",)],
                )
    assert len(provider.requests) == 8


@ON_POSTGRES
def test_a_commit_that_fails_in_a_pipeline_leaves_its_connection_usable(project, postgres):
    database = project.database_url.rpartition("/")[2]
    postgres.execute(f"ALTER DATABASE {database} SET default_transaction_isolation = serializable")
    project.ship()
    agent = project.connect()
    [(function,)] = project.sql("SELECT proname FROM pg_proc WHERE proname LIKE 'commit_open_run%'")
    project.sql(f"DROP FUNCTION {function}")
    with agent.run("night") as run:
        assert run.call("launch", cases("a")) == {"job": "job-1"}


@ONE_STORE
def test_a_run_refuses_the_calls_of_a_forked_child_and_stays_with_its_parent(project, provider):
    project.ship()
    parent = project.spawn(
        """
        import multiprocessing, os

        def call(_):
            try:
                return run.call("launch", {"case_ids": ["a"]})
            except backstay.Refused as refusal:
                return "forked" in refusal.message

        with agent.run("night") as run:
            with multiprocessing.get_context("fork").Pool(2) as pool:
                print(pool.map(call, range(4)))
            if os.fork() == 0:
                sys.exit()
            os.wait()
            print(call(0))
        """
    )
    assert parent.communicate(timeout=60)[0] == "[True, True, True, True]\n{'job': 'job-1'}\n"
    assert (len(provider.requests), project.run_status("night")) == (1, "FINISHED")
