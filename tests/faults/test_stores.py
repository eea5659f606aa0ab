"""Locks, stopped processes, forks, lost commits and files that move."""

import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest

import backstay
from backstay.drill.worker import set_writable
from backstay.store import commits, open_store, pool, sqlite
from backstay.store.pool import Pool
from tests.faults.proxy import CuttingProxy
from tests.faults.routes import PgBouncer
from tests.support.project import AGENT, cases, failure, wait_until
from tests.support.versions import ONE_STORE

ON_POSTGRES = pytest.mark.parametrize("store_kind", ["postgres"])
STOPS_WITH_THE_LOCK = """
    import os, signal
    try:
        with agent.worker.backend.context.write() as tx:
            tx.execute("UPDATE agents SET halted = 'by the stopped process'")
            print("locked")
            os.kill(os.getpid(), signal.SIGSTOP)
    except backstay.StoreUnavailable:
        print("undone")
"""


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(sqlite, "LOCK_TIMEOUT", 0.3)
    monkeypatch.setattr(pool, "LOCK_TIMEOUT", 0.3)
    monkeypatch.setattr(commits, "QUICK_FAILURE", 0.2)
    monkeypatch.setattr("backstay.runtime.outage.QUICK_FAILURE", 0.2)


@contextmanager
def locked(url):
    with closing(open_store(url)) as store, store.write(AGENT, "a test"):
        yield


@ONE_STORE
def test_behind_a_lock_a_call_waits_once_and_is_blocked(project, provider, impatient, monkeypatch):
    project.ship()
    agent, tries = project.connect(), []
    perform = agent.worker.backend.perform
    monkeypatch.setattr(agent.worker.backend, "perform", lambda *args: tries.append(args[1].name) or perform(*args))
    with agent.run("night") as run:
        with locked(project.database_url):
            assert "ledger can't be written" in failure(run, "launch", cases("a")).reason
        assert (tries.count("clear"), provider.requests) == (1, [])
        run.call("launch", cases("a"))
    assert len(provider.requests) == 1


def test_callers_queued_behind_a_commit_that_timed_out_do_not_wait_again(monkeypatch):
    monkeypatch.setattr(commits, "QUICK_FAILURE", 0)
    batches = []

    def commit(items):
        batches.append(items)
        wait_until(lambda: len(batches) > 1 or len(committer._queue) == 3)
        raise backstay.StoreUnavailable("locked", hint="wait")

    committer = commits.Committer(commit)
    with ThreadPoolExecutor(4) as threads:
        errors = [future.exception() for future in [threads.submit(committer.commit, item) for item in range(4)]]
    assert (len(batches), {(error.message, error.hint) for error in errors}) == (1, {("locked", "wait")})


def test_connections_go_to_callers_in_the_order_that_they_asked():
    connections, served = Pool(object, size=1), []

    def ask(number):
        connection = connections.take()
        served.append(number)
        connections.give_back(connection)

    held = connections.take()
    for number in range(5):
        threading.Thread(target=ask, args=[number]).start()
        wait_until(lambda waiting=number + 1: len(connections._queue) == waiting)
    connections.give_back(held)
    ask("the one who gave it back")
    assert served == [0, 1, 2, 3, 4, "the one who gave it back"]


@ONE_STORE
def test_a_process_stopped_with_sqlites_lock_is_named_and_nothing_is_cleared(project, provider, impatient):
    project.ship()
    with project.connect().run("night") as run:
        stopped = project.spawn(STOPS_WITH_THE_LOCK)
        stopped.stdout.readline()
        assert failure(run, "launch", cases("a")).outcome == "BLOCKED"
        said = project.cli("halt", status=3).output
        assert f"Process {stopped.pid} holds its write lock" in said or not Path("/proc/locks").exists()
        assert project.json("status")["active"] == "r1"
        stopped.kill()
        run.call("launch", cases("a"))
    assert len(provider.requests) == 1


@ON_POSTGRES
def test_postgres_takes_the_lock_from_a_stopped_process(project):
    project.ship()
    stopped = project.spawn(STOPS_WITH_THE_LOCK)
    stopped.stdout.readline()
    project.cli("halt", "--reason", "by the operator")
    stopped.send_signal(signal.SIGCONT)
    assert stopped.stdout.readline() == "undone\n"
    assert project.json("status")["halt_reason"] == "by the operator"


@pytest.mark.parametrize("store_kind", ["sqlite", "postgres", "http"])
def test_a8_in_both_halves(project, provider):
    project.ship()
    provider.script.append("hang")
    with closing(open_store(project.database_url)) as store, ThreadPoolExecutor(1) as thread:
        with project.connect().run("night") as run:
            set_writable(store, False)
            assert (failure(run, "launch", cases("a")).outcome, provider.requests) == ("BLOCKED", [])
            set_writable(store, True)

            call = thread.submit(run.call, "launch", cases("a"))
            wait_until(lambda: provider.jobs)
            set_writable(store, False)
            provider.proceed.set()
            assert (call.result(), project.outcomes()) == ({"job": "job-1"}, ["SENDING"])
        set_writable(store, True)
    wait_until(lambda: project.run_status("night") == "FINISHED")
    assert (project.outcomes(), len(provider.requests)) == (["SUCCEEDED"], 1)


@pytest.mark.parametrize("store_kind", ["sqlite", "postgres", "http"])
def test_forks_while_threads_are_busy(project, provider):
    project.ship()
    worker = project.spawn(
        """
        import asyncio, itertools, os, threading

        def call(name):
            with agent.run(name) as run:
                run.call("launch", {"case_ids": [name]})

        async def acall(name):
            async with agent.run(name) as run:
                await run.acall("launch", {"case_ids": [name]})

        def busy(lane):
            for number in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
                asyncio.run(acall(f"{lane}-{number}")) if lane % 2 else call(f"{lane}-{number}")

        def fork(name):
            if (child := os.fork()) == 0:
                call(name)
                asyncio.run(acall(f"{name}-async"))
                agent.close()
                os._exit(0)
            print(os.waitpid(child, 0)[1], end=" ")

        threading.excepthook = lambda failure: os._exit(print(failure) or 1)
        call("warm")
        asyncio.run(acall("warm-async"))
        done = threading.Event()
        threads = [threading.Thread(target=busy, args=[lane]) for lane in range(4)]
        for thread in threads:
            thread.start()
        for number in range(6):
            fork(f"child-{number}")
        done.set()
        for thread in threads:
            thread.join()
        """,
        PYTHONWARNINGS="ignore",
    )
    assert (worker.communicate(timeout=60)[0], worker.returncode) == ("0 " * 6, 0)
    sent = [request["args"]["case_ids"][0] for request in provider.requests]
    assert len(set(sent)) == len(sent) == len(project.sql("SELECT id FROM intents WHERE outcome = 'SUCCEEDED'"))
    assert sum(name.startswith("child") for name in sent) == 12
    project.cli("ledger", "verify")


@ONE_STORE
def test_a_worker_whose_file_is_removed_clears_nothing(project, provider):
    project.ship()
    with project.connect().run("night") as run:
        run.call("launch", cases("a"))
        shutil.rmtree(Path(project.database_url).parent)
        assert failure(run, "launch", cases("b")).outcome == "BLOCKED"
        assert len(provider.requests) == 1
        project.ship()


@ON_POSTGRES
def test_an_operator_whose_commit_is_unanswered_is_told_to_look(project, postgres, monkeypatch):
    project.ship()
    with closing(CuttingProxy(postgres.port, [b"COMMIT\0"])) as proxy:
        url = os.environ["BACKSTAY_URL"].replace(str(postgres.port), str(proxy.port))
        with closing(open_store(url)) as store:
            proxy.share, proxy.ways = 1, ["unanswered"]
            with pytest.raises(backstay.StoreUnavailable, match="may have taken effect"), store.write(AGENT, "") as tx:
                tx.execute("UPDATE agents SET halted = 'it did'")
    wait_until(lambda: project.sql("SELECT halted FROM agents") == [("it did",)])


@ON_POSTGRES
def test_readers_that_vanish_do_not_keep_a_halt_out_of_the_pooler(project, postgres, monkeypatch):
    project.ship()
    monkeypatch.setattr("backstay.store.postgres._IDLE_READ_SECONDS", 1)
    with closing(PgBouncer(postgres)) as pooler:
        monkeypatch.setenv("BACKSTAY_URL", project.database_url.replace(f":{postgres.port}", f":{pooler.port}"))
        with closing(open_store(os.environ["BACKSTAY_URL"])) as store, ExitStack() as stack:
            for _ in range(pooler.SIZE):
                stack.enter_context(store.read(AGENT))
            assert project.json("halt")["halted"]
            with pytest.raises(backstay.StoreUnavailable):
                stack.close()
