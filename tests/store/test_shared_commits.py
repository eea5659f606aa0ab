"""Statements that share a commit do what each would do alone, and cost the same in a large store."""

import asyncio
import os
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest.mock import DEFAULT, Mock

import psycopg
import pytest

import backstay
from backstay.core.values import MIB, decode
from backstay.engine import fencing, run_state, runs
from backstay.store import commits, intents, open_store, postgres, sqlite
from backstay.store.cas_statements import LEAVE_RUN
from backstay.store.postgres import functions
from tests.support.project import AGENT, cases, failure, wait_until

ON_POSTGRES = pytest.mark.parametrize("store_kind", ["postgres"])
ECHO = {"echo": {"python": "echo:echo", "schema": {"type": "object"}}}


@pytest.fixture
def agent(project):
    project.write("echo.py", "async def echo(**args):\n    return args\n")
    project.ship(tools=ECHO)
    return project.connect()


def together(*coroutines):
    async def gather():
        return await asyncio.gather(*coroutines, return_exceptions=True)

    return asyncio.run(gather())


async def whole_life(agent, name):
    await agent.asubmit(name, {"for": name}, tenant="acme")
    async with agent.run(name) as run:
        assert (run.payload, run.tenant) == ({"for": name}, "acme")
        assert (await (await run.aplan("echo", {"plan": name})).adispatch()).receipt == {"plan": name}
        await run.acall("echo", {"call": name})
        await run.asave({"of": name})
    async with agent.run(name, again="continue") as run:
        assert run.payload == {"for": name}
        await run.acall("echo", {"call": name})
        await run.asave({"again": name})


@pytest.mark.parametrize("callers", [1, 40])
def test_a_runs_usual_life_never_takes_the_agents_lock(project, agent, monkeypatch, callers):
    together(whole_life(agent, "first"))
    for module, name in [(run_state, "_submit_under_lock"), (runs, "_enter_under_lock"), (fencing, "clear_in")]:
        monkeypatch.delattr(module, name)

    assert together(*(whole_life(agent, f"run {number} 'é\\") for number in range(callers))) == [None] * callers

    assert Counter(effect["outcome"] for effect in project.effects("--limit", 500)) == {"SUCCEEDED": 3 * callers + 3}
    assert project.sql("SELECT DISTINCT status, turn FROM runs") == [("FINISHED", 1)]
    assert all(decode(body) == {"again": run} for run, body in project.sql("SELECT run, body FROM states"))
    assert project.json("ledger", "verify")["ok"]


def test_long_values_that_arrive_together_never_travel_as_one(project, agent, monkeypatch):
    """Both databases refuse a value of 1 GB, which 32 of the longest payloads would make."""
    payload, names = "x" * MIB, [f"long-{number}" for number in range(3)]
    together(whole_life(agent, "first"))
    lengths = []

    def measuring(function):
        def measured(value, *rest):
            result = function(value, *rest)
            lengths.append(max(len(value), len(result or "")))
            return result

        return measured

    async def take(name):
        async with agent.run(name) as run:
            await run.asave(run.payload)
            return await run.aload() == payload

    monkeypatch.setattr(sqlite, "to_text", measuring(sqlite.to_text))
    monkeypatch.setattr(functions, "encode", measuring(functions.encode))
    monkeypatch.setattr(postgres, "answers_in", measuring(postgres.answers_in))

    submitted = together(*(agent.asubmit(name, payload) for name in names), agent.asubmit("short"))

    assert [answer.run for answer in submitted] == [*names, "short"]
    assert together(*map(take, names)) == [True] * 3
    assert max(lengths) < 2 * MIB


@pytest.mark.parametrize("store_kind", ["sqlite", "postgres", "http"])
def test_odd_values_come_back_the_same_from_a_lone_commit_and_a_shared_one(agent):
    values = [-1, [1, -2], 2**70, "a\0b", "\\u0000", "{now} :agent %s $$ '\"\\", 0, False, "", {}, None, 1e308, "null"]

    async def life(name, value):
        await agent.asubmit(name, value, tenant=name)
        async with agent.run(name) as run:
            await run.asave(value)
            receipt = await run.acall("echo", {"value": value})
            return repr((run.tenant == name, run.payload, await run.aload(), receipt["value"]))

    lone = [together(life(str(number), value))[0] for number, value in enumerate(values)]
    shared = together(*(life(f'[{number}e0, "{{now}}"]', value) for number, value in enumerate(values)))

    assert lone == shared == [repr((True, value, value, value)) for value in values]


@pytest.mark.parametrize("way", ["call", "plan"])
def test_equal_calls_in_one_commit_are_cleared_once(project, provider, way):
    project.ship(launch={"python": "cluster:launch_async", "key": "{case_ids}"})
    agent = project.connect()

    async def launch(name):
        async with agent.run(name) as run:
            if way == "call":
                return await run.acall("launch", cases("a"))
            return (await (await run.aplan("launch", cases("a"))).adispatch()).receipt

    assert together(*(launch(f"run-{number}") for number in range(8))) == [{"job": "job-1"}] * 8
    assert len(provider.requests) == 1
    assert project.json("ledger", "verify")["ok"]


def test_submissions_in_one_commit_keep_to_the_queues_limit(project):
    project.ship(limits={"queue": 5})
    agent = project.connect(worker=False)
    agent.submit("first")

    answers = together(*(agent.asubmit(f"run-{number}") for number in range(10)))

    assert Counter(type(answer).__name__ for answer in answers) == {"Submitted": 4, "Refused": 6}


def test_a_plan_that_was_held_up_or_overtaken_is_not_cleared_by_its_statement(project, provider):
    project.ship()
    with project.connect().run("night") as run:
        held, overtaken = run.plan("launch", cases("a")), run.plan("launch", cases("b"))
        project.cli("halt")
        assert held.dispatch().outcome == "BLOCKED"
        project.cli("resume")
        assert held.dispatch().outcome == "SUCCEEDED"
        project.set_policy(limits={"retries": 1})
        assert overtaken.dispatch().outcome == "STALE"
    assert len(provider.requests) == 1
    assert project.json("ledger", "verify")["ok"]


@ON_POSTGRES
def test_a_plan_that_loses_its_fingerprint_to_another_process_fails_no_other_statement(project, agent, monkeypatch):
    plans = {}
    with agent.run("night") as run, agent.run("day") as other, psycopg.connect(project.database_url) as rival:
        for name, (holder, args) in {"lost": (run, 1), "kept": (run, 2), "rival": (other, 1)}.items():
            plans[name] = holder.plan("echo", {"n": args})
        rival.execute("UPDATE backstay.intents SET hold = left(slot, 32) WHERE id = %s", [plans["rival"].id])
        with ThreadPoolExecutor(1) as thread:
            results = thread.submit(together, plans["lost"].adispatch(), plans["kept"].adispatch())
            wait_until(lambda: rival.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchall())
            rival.commit()
        assert [result.outcome for result in results.result()] == ["SUCCEEDED"] * 2


@ON_POSTGRES
@pytest.mark.parametrize("runs_when_analysed", [0, 5])
def test_plans_made_for_a_small_store_read_no_more_of_a_large_one(project, agent, monkeypatch, runs_when_analysed):
    dialect = agent.worker.backend.context.store.dialect

    def rows_read(label):
        sql = "SELECT sum(pg_stat_get_tuples_returned(oid)) FROM pg_class WHERE relnamespace = 'backstay'::regnamespace"

        def so_far():
            with dialect.reading() as connection:
                connection.script("SELECT pg_stat_force_next_flush()")
            with dialect.reading() as connection:
                return connection.query(sql, {})[0][0]

        before = so_far()
        assert together(whole_life(agent, label)) == [None]
        assert together(*(whole_life(agent, f"{label} {number}") for number in range(2))) == [None] * 2
        return so_far() - before

    monkeypatch.setattr(dialect._pool, "_size", 1)
    dialect.close()
    together(*(whole_life(agent, f"early {number}") for number in range(runs_when_analysed)))
    project.sql("ANALYZE")
    small = rows_read("small")
    together(*(whole_life(agent, f"filler {number}") for number in range(100)))

    assert 0 < rows_read("large") < small + 100


@ON_POSTGRES
def test_a_role_that_may_only_use_the_tables_can_make_every_statement(project, agent, monkeypatch):
    project.sql("CREATE ROLE tables_only LOGIN")
    project.sql("GRANT USAGE ON SCHEMA backstay TO tables_only")
    project.sql("GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA backstay TO tables_only")
    monkeypatch.setenv("BACKSTAY_URL", project.database_url.replace("postgres@", "tables_only@"))
    worker = project.connect()

    assert together(whole_life(worker, "alone")) == [None]
    assert together(whole_life(worker, "one"), whole_life(worker, "another")) == [None] * 2

    # Another version of Backstay has other functions.
    [(function,)] = project.sql("SELECT proname FROM pg_proc WHERE proname LIKE 'commit_queue_run%'")
    project.sql(f"DROP FUNCTION {function}")
    with pytest.raises(backstay.StoreUnavailable) as refusal:
        worker.submit("refused")
    project.sql(refusal.value.hint.split("`")[1].replace("ROLE", "tables_only"))
    assert worker.submit("granted").status == "QUEUED"


@ON_POSTGRES
def test_a_page_of_a_ledger_that_was_never_analysed_reads_only_that_page(project, agent):
    together(*(whole_life(agent, f"filler {number}") for number in range(100)))
    sql = "SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class WHERE relname LIKE 'intents%'"

    with closing(open_store(project.database_url)) as store, store.read(AGENT) as tx:
        for filters in ({}, {"release": "r1"}, {"outcome": "SUCCEEDED"}):
            assert len(intents.writes(tx, filters, 5, True, None)) == 5
        assert 15 <= tx.value(sql) < 100


@ON_POSTGRES
def test_a_commit_is_synced_whatever_the_databases_default(project):
    project.ship()
    project.sql(f"ALTER DATABASE {project.database_url.rpartition('/')[2]} SET synchronous_commit = off")
    project.sql("CREATE TABLE at_commit (setting text)")
    project.sql(
        """CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO backstay.at_commit VALUES (current_setting('synchronous_commit')); RETURN NULL; END $$"""
    )
    project.sql(
        """CREATE CONSTRAINT TRIGGER noting AFTER INSERT ON events INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION note()"""
    )
    with project.connect().run("night") as run:
        run.call("launch", cases("a"))
        together(run.acall("launch", cases("b")), run.acall("launch", cases("c")))
    project.cli("halt")

    assert project.sql("SELECT setting, count(*) FROM at_commit GROUP BY 1") == [("on", 7)]


@ON_POSTGRES
def test_a_frozen_server_blocks_a_call_instead_of_hanging_it(project, provider, monkeypatch):
    monkeypatch.setattr("backstay.store.postgres.connection.ANSWER_SECONDS", 0.5)
    monkeypatch.setattr("backstay.runtime.outage.QUICK_FAILURE", 0.2)
    project.ship()
    agent = project.connect()
    with agent.run("night") as run:
        run.call("launch", cases("a"))
        process = agent.worker.backend.context.store.dialect._pool._idle[-1][0].session.info.backend_pid
        os.kill(process, signal.SIGSTOP)
        try:
            assert "ledger can't be written" in failure(run, "launch", cases("b")).reason
        finally:
            os.kill(process, signal.SIGCONT)
        wait_until(lambda: project.outcomes() == ["SUCCEEDED", "NOT_SENT"])
        run.call("launch", cases("b"))
    assert len(provider.requests) == 2


def test_a_thread_that_is_interrupted_strands_none_of_those_it_would_wake(monkeypatch):
    proceed = threading.Event()
    committer = commits.Committer(lambda items: proceed.wait(30) and items)

    class Interrupted(commits._Waiting):
        def __init__(self):
            super().__init__()
            self.answered = Mock(acquire=Mock(side_effect=KeyboardInterrupt))

    answers = []
    threads = [threading.Thread(target=lambda n=n: answers.append(committer.commit(n)), daemon=True) for n in range(7)]
    threads[0].start()
    wait_until(lambda: committer._busy)
    with monkeypatch.context() as patched:
        patched.setattr(commits, "_Waiting", Interrupted)
        for _ in range(3):
            with pytest.raises(KeyboardInterrupt):
                committer.commit("interrupted")
    for thread in threads[1:]:
        thread.start()
    wait_until(lambda: len(committer._queue) == 9)
    proceed.set()

    wait_until(lambda: sorted(answers) == [*range(7)])


def test_a_lone_caller_that_is_interrupted_after_its_commit_leaves_the_way_free(monkeypatch):
    committer = commits.Committer(lambda items: items)
    monkeypatch.setattr(
        committer, "_hand_over", Mock(wraps=committer._hand_over, side_effect=[KeyboardInterrupt, DEFAULT])
    )
    with pytest.raises(KeyboardInterrupt):
        committer.commit("interrupted")

    assert not committer._busy


def test_nul_in_a_statement_is_never_cut_short(project, agent):
    params = {
        "agent": AGENT,
        "run": "night\0day",
        "holder": "h",
        "raised": 0,
        "failed": 0,
        "stale": 0,
        "ending": "false]",
    }
    with agent.run("night"), closing(open_store(project.database_url)) as store:
        [(params["holder"],)] = project.sql("SELECT holder FROM runs")
        try:
            applied = store.committer.commit((LEAVE_RUN, params))
        except backstay.StoreUnavailable:
            applied = False
        assert (applied, project.run_status("night")) == (False, "RUNNING")
