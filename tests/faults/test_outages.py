"""While the store is down, writes are blocked and everything else goes on."""

import asyncio
import json
import time
from contextlib import suppress
from functools import partial

import pytest
from msgspec.structs import replace

import backstay
from backstay import Outcome
from backstay.core.offline import OfflineBatch, OfflineRead
from backstay.engine.offline import record_offline
from backstay.engine.operations import new_id
from tests.support import outages
from tests.support.outages import read_intents
from tests.support.project import cases, failure, schema, wait_until
from tests.support.versions import ONE_STORE

LOOK = {"look": {"python": "reads:look", "effect": "read", "schema": schema()}}
A, B = cases("a"), cases("b")


@pytest.fixture
def ship(project):
    project.write("reads.py", "def look(case_ids):\n    return {'seen': case_ids}\n")
    return partial(project.ship, tools=LOOK)


@pytest.fixture
def impatient(monkeypatch):
    for module in ("sqlite", "pool"):
        monkeypatch.setattr(f"backstay.store.{module}.LOCK_TIMEOUT", 1)
    monkeypatch.setattr("backstay.store.postgres.connection.WORKER_SECONDS", 1)
    monkeypatch.setattr("backstay.runtime.outage.QUICK_FAILURE", 0.5)


@pytest.fixture
def cut_off(server):
    """Cuts the worker `agent` off, while commands and other workers still reach the store."""
    return partial(outages.stopped_server, server)


@pytest.fixture
def connect(project, server):
    yield partial(project.connect, url=server.url, token=server.token("agent"))
    # While the server can still take their records.
    project.close()


@pytest.fixture
def agent(ship, connect):
    ship()
    return connect()


def recorded(agent):
    wait_until(agent.worker.has_reported_all)


def offline_events(project):
    return [
        json.loads(facts) for (facts,) in project.sql("SELECT facts FROM events WHERE kind = 'offline' ORDER BY id")
    ]


@pytest.mark.parametrize(
    ("store_kind", "way"),
    [
        ("sqlite", "locked"),
        ("sqlite", "unwritable"),
        ("postgres", "stopped_postgres"),
        ("postgres", "frozen_postgres"),
        ("http", "stopped_server"),
    ],
)
def test_turns_and_reads_go_on_and_are_recorded_afterwards(project, provider, ship, impatient, request, way):
    ship("The prompt.")
    agent = project.connect()
    what = way.partition("_")[2]
    outage = getattr(outages, way)(request.getfixturevalue(what) if what else project.database_url)

    async def async_turn():
        async with agent.run("async") as run:
            return await run.acall("look", B)

    with agent.run("begun") as begun:
        begun.call("launch", A)
        with outage:
            assert begun.call("look", A) == {"seen": ["a"]}
            for number in range(3):
                with agent.run(f"turn-{number}", tenant="acme") as run:
                    assert (run.release.prompts["system"], run.call("look", A)) == ("The prompt.", {"seen": ["a"]})
            assert asyncio.run(async_turn()) == {"seen": ["b"]}
            assert failure(begun, "launch", B).code == "store_unavailable"
        # The first try after the outage, unless the machine is too busy to notice its end in time.
        wait_until(lambda: not agent.worker.store.error)
        begun.call("launch", B)
    recorded(agent)

    assert [request["args"] for request in provider.requests] == [A, B]
    runs = ["begun", "turn-0", "turn-1", "turn-2", "async"]
    assert [read for read in read_intents(project) if read[1] != "NOT_SENT"] == [
        (run, "SUCCEEDED", True) for run in runs
    ]
    assert {project.run_status(run) for run in runs} == {"FINISHED"}
    project.cli("ledger", "verify")


@ONE_STORE
def test_only_the_first_caller_waits_for_a_store_that_hangs(project, ship, impatient, monkeypatch):
    ship()
    agent, asked = project.connect(), []
    perform = agent.worker.backend.perform
    monkeypatch.setattr(agent.worker.backend, "perform", lambda *args: asked.append(args[1].name) or perform(*args))
    with outages.locked(project.database_url):
        for number in range(3):
            with agent.run(f"turn-{number}") as run:
                run.call("look", A)
                assert failure(run, "launch", A).outcome == "BLOCKED"
        assert asked == ["enter"]


@ONE_STORE
def test_blocked_writes_leave_nothing_for_later_runs_to_wait_for(project, agent, cut_off):
    with agent.run("begun") as run, cut_off():
        for number in range(200):
            failure(run, "launch", cases(str(number)))
        assert len(agent.worker.outbox) == 1
    with agent.run("next") as run:
        run.call("launch", A)
        assert len(agent.worker.outbox) == 0


def test_the_ledger_shows_what_happened_offline(project, agent, cut_off):
    with cut_off():
        with agent.run("night", tenant="acme") as run:
            run.call("look", A)
            run.score(0.25)
        with agent.run("blocked") as run:
            failure(run, "launch", A)
        with suppress(ValueError), agent.run("broken"):
            raise ValueError
    recorded(agent)

    [(read,)] = project.sql("SELECT id FROM intents")
    found = project.json("why", read)
    assert (found["args"], found["receipt"], found["tenant"], found["intact"]) == (A, {"seen": ["a"]}, "acme", True)
    assert "while the store was down" in project.cli("why", read).output
    turns = [(turn["run"], turn["blocked"]) for event in offline_events(project) for turn in event["turns"]]
    assert turns == [("night", 0), ("blocked", 1), ("broken", 0)]
    assert project.sql("SELECT id, status, failed, score FROM runs ORDER BY id") == [
        ("blocked", "INTERRUPTED", 0, None),
        ("broken", "INTERRUPTED", 1, None),
        ("night", "FINISHED", 0, 0.25),
    ]


@ONE_STORE
def test_the_last_known_policy_still_judges_reads(project, ship, connect, cut_off):
    ship()
    only = {"properties": {"case_ids": {"maxItems": 2}}}
    project.set_policy(arguments={"look": only}, approval={"look": {"properties": {"case_ids": {"minItems": 2}}}})
    agent = connect()
    with cut_off(), agent.run("night") as run:
        assert run.call("look", A)
        assert failure(run, "look", cases("a", "b", "c")).code == "policy"
        assert failure(run, "look", {"case_ids": {}}).code == "invalid_arguments"
        assert "needs approval" in failure(run, "look", cases("a", "b")).reason


@ONE_STORE
@pytest.mark.parametrize("seconds", [0, 900])
def test_nothing_goes_on_past_the_policys_limit(project, ship, connect, cut_off, seconds):
    ship()
    project.set_policy(offline=seconds)
    agent = connect()
    with agent.run("begun") as run, cut_off():
        agent.worker.last_known._confirmed_at -= seconds
        assert f"for {seconds} s" in failure(run, "look", A).reason
        with pytest.raises(backstay.StoreUnavailable, match=f"for {seconds} s"), agent.run("night"):
            pass


@ONE_STORE
def test_a_revoked_token_is_no_outage_to_ride_out(project, agent, monkeypatch, server):
    with agent.run("begun") as run:
        project.sql("DELETE FROM tokens")
        server.server.access._trusted.clear()
        assert failure(run, "look", A).outcome == "BLOCKED"
        with pytest.raises(backstay.Refused, match="no such token"), agent.run("night"):
            pass
    monkeypatch.setattr("backstay.runtime.worker._CLOSING_SECONDS", 0)


@ONE_STORE
def test_what_only_the_store_knows_is_never_made_up(agent, cut_off):
    agent.submit("night", {"suite": "x"})
    with agent.run("night") as run:
        run.save({"done": 1})
    with cut_off():
        run = agent.run("night", again="continue").__enter__()
        for ask in (lambda: run.payload, run.load, partial(run.save, {})):
            with pytest.raises(backstay.StoreUnavailable):
                ask()
    assert (run.payload, run.load()) == ({"suite": "x"}, {"done": 1})
    run.__exit__(None, None, None)


@ONE_STORE
def test_the_backlog_is_bounded_and_says_what_it_dropped(project, agent, cut_off, monkeypatch):
    monkeypatch.setattr("backstay.runtime.outage.MOST_BYTES", 8000)
    with agent.run("begun") as run, cut_off():
        for _ in range(100):
            assert run.call("look", cases("x" * 500))
        assert agent.worker._backlog._bytes <= 8000
    recorded(agent)

    events = offline_events(project)
    kept, dropped = (sum(event[name] for event in events) for name in ("reads", "dropped"))
    assert (kept + dropped, kept > 5, dropped > 5) == (100, True, True)


@ONE_STORE
def test_a_batch_whose_answer_is_lost_is_recorded_once(project, agent, cut_off, monkeypatch):
    call, lost = agent.worker.backend.call, []

    def lose_the_first_answer(operation, *args):
        answer = call(operation, *args)
        if operation.name == "record_offline" and not lost:
            lost.append(True)
            raise backstay.StoreUnavailable("no answer")
        return answer

    monkeypatch.setattr(agent.worker.backend, "call", lose_the_first_answer)
    with cut_off(), agent.run("night") as run:
        run.call("look", A)
    recorded(agent)
    assert (lost, read_intents(project)) == ([True], [("night", "SUCCEEDED", True)])


@ONE_STORE
@pytest.mark.parametrize(
    ("change", "said"),
    [({"tool": "launch"}, "only a read"), ({"id": ""}, "an id is"), ({"answer": '{"args": 1}'}, "malformed")],
)
def test_only_a_well_formed_read_can_be_recorded_afterwards(project, ship, server, change, said):
    ship()
    read = OfflineRead("night", None, "r1", 1, 0.0, new_id(), "look", "ab", "p0", "{}", Outcome.SUCCEEDED, "{}")
    backend = server.backend("agent")
    with pytest.raises(backstay.InvalidInput, match=said):
        backend.call(record_offline, OfflineBatch(new_id(), new_id(), [replace(read, **change)], 0))
    backend.call(record_offline, OfflineBatch(new_id(), new_id(), [read], 0))
    assert read_intents(project) == [("night", "SUCCEEDED", True)]


def begin_offline(agent, cut_off, run_id="night", meanwhile=lambda: None, **options):
    with cut_off():
        run = agent.run(run_id, **options).__enter__()
        meanwhile()
    return run


def test_a_retry_that_began_offline_repeats_no_effect(project, provider, agent, cut_off):
    with suppress(ValueError), project.connect().run("night") as first:
        first.call("launch", A)
        raise ValueError
    time.sleep(0.2)  # The worker's estimate of the store's clock is early by the length of a request.
    run = begin_offline(agent, cut_off)

    assert failure(run, "launch", cases("a", "a")).code == "unseen_success"
    assert (run.call("launch", A), run.call("launch", B)) == ({"job": "job-1"}, {"job": "job-2"})
    run.__exit__(None, None, None)
    assert (len(provider.requests), project.run_status("night")) == (2, "FINISHED")


@ONE_STORE
@pytest.mark.parametrize(("message", "sent"), [("first", 1), ("second", 2)])
def test_a_turn_that_began_offline_tells_a_redelivery_from_a_new_message(provider, agent, cut_off, message, sent):
    with agent.run("night", message="first") as first:
        first.call("launch", A)
    begin_offline(agent, cut_off, message=message).call("launch", A)
    assert len(provider.requests) == sent


@ONE_STORE
def test_a_finished_run_that_began_again_offline_sends_nothing(project, provider, agent, cut_off):
    with agent.run("night") as first:
        first.call("launch", A)
    assert "is finished" in failure(begin_offline(agent, cut_off), "launch", A).reason
    assert len(provider.requests) == 1


@pytest.mark.parametrize("by", ["another worker", "the same worker"])
def test_a_turn_that_a_later_one_overtook_sends_nothing(project, provider, agent, cut_off, by):
    run = begin_offline(agent, cut_off, again="continue")
    with (agent if by == "the same worker" else project.connect()).run("night", again="continue") as later:
        later.call("launch", A)

    assert failure(run, "launch", A).code == "displaced"
    run.__exit__(None, None, None)
    assert len(provider.requests) == 1


@ONE_STORE
@pytest.mark.parametrize(
    ("change", "code"),
    [("halt", "halted"), ("promotion", "superseded"), ("there and back", "superseded"), ("policy", "superseded")],
)
def test_a_write_after_the_outage_meets_what_changed_during_it(project, provider, ship, agent, cut_off, change, code):
    changes = {
        "halt": lambda: project.cli("halt"),
        "promotion": lambda: ship("Second."),
        "there and back": lambda: (ship("Second."), project.cli("rollback", "--reason", "a test")),
        "policy": lambda: project.set_policy(tools=["look", "launch"]),
    }
    run = begin_offline(agent, cut_off, meanwhile=changes[change])

    assert (failure(run, "launch", A).code, provider.requests) == (code, [])
    run.__exit__(None, None, None)
    recorded(agent)
    project.cli("resume")
    with agent.run("night", again="continue") as run:
        run.call("launch", A)


@ONE_STORE
@pytest.mark.parametrize("began", ["online", "offline"])
def test_another_model_that_answered_during_the_outage_blocks_writes_after_it(provider, agent, cut_off, began):
    run = agent.run("night")
    if began == "online":
        run.__enter__()
    with cut_off():
        if began == "offline":
            run.__enter__()
        run.report_model("openai/gpt-4.1-2025-04-14")
    assert (failure(run, "launch", A).code, provider.requests) == ("drift", [])


@pytest.mark.parametrize("store_kind", ["postgres", "http"])
def test_connecting_and_closing_for_each_request_rides_out_an_outage(project, ship, request, store_kind):
    ship()

    def handle(name):
        with backstay.connect(manifest=project.root) as agent, agent.run(name) as run:
            project.agents.append(agent)
            return run.call("look", A)

    handle("before")
    what = "server" if store_kind == "http" else "postgres"
    with getattr(outages, f"stopped_{what}")(request.getfixturevalue(what)):
        assert handle("first") == handle("second") == {"seen": ["a"]}
    recorded(project.agents[-1])
    assert [offline for _, _, offline in read_intents(project)] == [False, True, True]


@ONE_STORE
def test_a_child_that_is_forked_during_an_outage_serves_too(project, ship, server, cut_off):
    ship()
    parent = project.spawn(
        """
        import os
        print("connected")
        input()
        if os.fork() == 0:
            with backstay.connect().run("in the child") as run:
                print(run.call("look", {"case_ids": ["a"]})["seen"])
                input()
                print(run.call("launch", {"case_ids": ["a"]})["job"])
            sys.exit()
        os.wait()
        """,
        BACKSTAY_URL=server.url,
        BACKSTAY_TOKEN=server.token("agent"),
    )
    parent.stdout.readline()
    with cut_off():
        print(file=parent.stdin, flush=True)
        assert parent.stdout.readline() == "['a']\n"
    assert parent.communicate("\n", timeout=60)[0] == "job-1\n"
    assert read_intents(project) == [("in the child", "SUCCEEDED", True)]
