"""What the engine relies on, from both stores alike."""

import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from backstay import InvalidInput, StoreUnavailable
from backstay.store import agents, events, open_store, runs
from backstay.store.cas_statements import OPEN_RUN
from backstay.store.dialect import FORMAT_VERSION
from tests.support.project import wait_until


@pytest.fixture
def store(database_url):
    store = open_store(database_url)
    with store.write("ops", "a test") as tx:
        agents.raise_epoch(tx)
    yield store
    store.close()


def open_run(run, epoch=1):
    names = {"agent": "ops", "run": run, "tenant": None, "holder": "h", "worker": "w", "release": "r1"}
    no_rollout = {"other": None, "other_version": None, "other_payload_version": None, "takes_queued": 0}
    return OPEN_RUN, names | no_rollout | {"epoch": epoch, "continues": 0, "version": 1, "payload_version": 1}


def test_a_statement_takes_effect_once_and_only_at_the_current_epoch(store):
    batch = [open_run("a"), open_run("a"), open_run("b", epoch=0), open_run("c")]

    assert store.dialect.commit(batch) == [True, False, False, True]


def test_a_statement_that_waited_for_an_operator_sees_the_new_epoch(store):
    with ThreadPoolExecutor(1) as pool:
        with store.write("ops", "an operator") as tx:
            agents.raise_epoch(tx)
            waiting = pool.submit(store.committer.commit, open_run("late"))
            with pytest.raises(TimeoutError):
                waiting.result(0.2)
        assert waiting.result() is False


def test_an_exception_undoes_the_whole_transaction(store):
    with pytest.raises(KeyError), store.write("ops", "a test") as tx:  # noqa: PT012
        agents.raise_epoch(tx)
        events.record(tx, "halted")
        raise KeyError

    with store.read("ops") as tx:
        assert (agents.get(tx).epoch, events.of_agent(tx, ["halted"])) == (1, [])


def test_a_read_sees_one_moment_and_one_agent(store):
    with store.read("ops") as tx, store.read("other") as other:
        assert agents.get(tx).epoch == 1
        store.committer.commit(open_run("a"))
        assert runs.get(tx, "a") is None
        assert runs.get(other, "a") is None


def test_text_stays_text(store):
    name = "'; DROP TABLE runs; -- %s %(agent)s :agent {now} \\ $1 é🙂"
    assert store.committer.commit(open_run(name))
    with store.write("ops", "a test") as tx:
        runs.update(tx, name, blocked=name)
        assert runs.get(tx, name).blocked == name


def test_callers_who_arrive_during_a_commit_share_the_next(store):
    batches, commit, proceed = [], store.dialect.commit, threading.Event()

    def held_commit(batch):
        batches.append(len(batch))
        proceed.wait()
        return commit(batch)

    committer = type(store.committer)(held_commit)

    async def from_a_loop():
        loop = asyncio.get_running_loop()
        return await asyncio.gather(*(committer.commit_soon(open_run(f"task-{n}"), loop) for n in range(20)))

    with ThreadPoolExecutor(12) as pool:
        lone = pool.submit(committer.commit, open_run("lone"))
        wait_until(lambda: batches)
        threads = [pool.submit(committer.commit, open_run("contested")) for _ in range(10)]
        tasks = pool.submit(asyncio.run, from_a_loop())
        wait_until(lambda: len(committer._queue) == 30)
        proceed.set()

    assert batches == [1, 30]
    assert (lone.result(), sum(thread.result() for thread in threads), all(tasks.result())) == (True, 1, True)


def test_workers_that_start_at_once_migrate_once(database_url):
    code = f"from backstay.store import open_store; print(flush=True); input(); open_store({database_url!r})"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    workers = [subprocess.Popen([sys.executable, "-c", f"import psycopg, apsw; {code}"], **pipes) for _ in range(4)]
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:
        worker.stdin.write(b"\n")
        worker.stdin.flush()

    assert [(worker.communicate(), worker.returncode)[1] for worker in workers] == [0] * 4
    store = open_store(database_url)
    with store.read("ops") as tx:
        assert tx.value("SELECT count(*) FROM store_format") == FORMAT_VERSION
    store.close()


def test_a_store_from_a_newer_backstay_is_refused_untouched(store, database_url, store_kind):
    with store.write("ops", "a test") as tx:
        tx.execute("INSERT INTO store_format VALUES (:version)", version=FORMAT_VERSION + 1)
    store.close()

    def contents():
        if store_kind == "sqlite":
            return Path(database_url).read_bytes()
        with store.read("ops") as tx:
            return tx.rows("SELECT xmin::text, * FROM store_format"), tx.value("SELECT count(*) FROM pg_proc")

    before = contents()
    with pytest.raises(StoreUnavailable, match="newer Backstay"):
        open_store(database_url)
    assert contents() == before


def test_a_file_that_is_no_store_is_named_and_left_alone(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("not a database, " * 100)

    with pytest.raises(StoreUnavailable, match=r"notes\.txt"):
        open_store(str(path))
    assert path.read_text() == "not a database, " * 100


def test_a_bad_url_is_refused_without_showing_its_password():
    for url in ("mysql://me:hunter2@localhost/db", "postgresql://me:hunter2@[localhost/db"):
        with pytest.raises(InvalidInput) as raised:
            open_store(url)
        assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("store_kind", ["postgres"], indirect=True)
def test_a_list_of_ids_is_looked_up_by_key_in_a_table_with_no_statistics(store):
    with store.write("ops", "a test") as tx:
        tx.execute(
            """INSERT INTO runs (agent, id, release, status, bound_epoch, created_at, updated_at, uncounted)
            SELECT :agent, 'run-' || n, 'r1', 'FINISHED', 1, 0, 0, NULL FROM generate_series(1, 50000) n"""
        )
        assert len(runs.among(tx, (f"run-{number}" for number in range(1, 501)))) == 500
        assert (
            tx.value("SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = 'runs'") == 500
        )


def test_a_repeated_request_is_forgotten_after_a_month(store):
    with store.write("ops", "a test") as tx:
        for holder, days in {"old": 31, "recent": 29}.items():
            runs.note_repeated_entry(tx, holder)
            sql = "UPDATE repeated_entries SET noted_at = noted_at - :age WHERE holder = :holder"
            tx.execute(sql, age=days * 86400, holder=holder)
        runs.note_repeated_entry(tx, "new")

        assert [runs.was_entry_repeated(tx, holder) for holder in ("old", "recent", "new")] == [False, True, True]


def test_a_refusal_undoes_its_transaction_and_keeps_the_connection(store):
    with suppress(InvalidInput), store.dialect.writing("ops") as refused:
        refused.execute("UPDATE agents SET epoch = 7", {})
        raise InvalidInput("no")

    with store.dialect.writing("ops") as connection:
        assert connection is refused
        assert connection.query("SELECT epoch FROM agents", {}) == [(1,)]


def test_a_running_worker_of_the_last_format_cant_read_the_rules(store):
    """It would clear calls under a policy whose budgets it ignores. This is how 0.2.0 reads them."""
    with pytest.raises(StoreUnavailable, match="policy_since"), store.read("ops") as tx:
        tx.rows("SELECT epoch, halted, policy, policy_since, head, queued_at_most, saves_wait_until FROM agents")
