"""Faults that take a rare order of events. Each test forces that order."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import backstay
from backstay.core.errors import StoreUnavailable
from backstay.engine.fencing import clear
from backstay.engine.operations import run_blocking
from backstay.engine.runs import enter
from backstay.integrations.chats.chat import MESSAGE, Chat, ToolCall
from backstay.runtime.invoking import BLOCKING
from tests.support.project import cases, failure, wait_until
from tests.support.versions import BOTH_STORES, ONE_STORE, Interruption

FLAKY = """
    import backstay, cluster

    def launch(**args):
        if cluster.os.environ.pop("UNREACHABLE", None):
            raise backstay.NotSent("no connection")
        return cluster.launch(**args)
"""


def intercept(agent, operation, meddle):
    """Hands the next request of that operation to `meddle(carry_out)`, which stands for the network."""
    backend = agent.worker.backend
    perform = backend.perform

    async def once(io, asked, request):
        if asked is not operation:
            return await perform(io, asked, request)
        del backend.perform
        return meddle(lambda: run_blocking(perform(BLOCKING, asked, request)))

    backend.perform = once


def delay_into(late):
    def meddle(carry_out):
        late.append(carry_out)
        raise StoreUnavailable("the connection broke")

    return meddle


@BOTH_STORES
def test_absent_waits_for_an_attempt_that_a_resend_overtook(project, provider):
    project.ship(launch={"idempotent": True}, limits={"timeout": 1, "retries": 0})
    agent, cleared, proceed = project.connect(), threading.Event(), threading.Event()

    def freeze(carry_out):
        answer = carry_out()
        cleared.set()
        proceed.wait(30)
        return answer

    with ThreadPoolExecutor() as threads, agent.run("nightly") as first:
        intercept(agent, clear, freeze)
        slow = threads.submit(first.call, "launch", cases("c-1"))
        cleared.wait(30)
        try:
            provider.script.append("drop")
            with agent.run("nightly") as second:
                unknown = failure(second, "launch", cases("c-1"))
            time.sleep(1.1)
            assert len(provider.requests) == 1
            assert "still sending" in project.json("reconcile")[0]["detail"]
            assert [effect["id"] for effect in project.json("halt")["on_the_wire"]] == [unknown.intent_id]
        finally:
            proceed.set()
        # It is past its deadline, so it is stopped before its request leaves.
        assert slow.exception().result.outcome == "NOT_SENT"

    assert len(provider.requests) == 1
    assert project.outcomes() == ["UNKNOWN"]


@ONE_STORE
def test_a_worker_with_no_lease_drops_a_clearance_that_was_found_absent(project, provider):
    project.ship(limits={"timeout": 0.1, "retries": 0})
    agent = project.connect(lease=3600)

    def pause(carry_out):
        answer = carry_out()
        wait_until(lambda: project.json("reconcile") and project.outcomes() == ["NOT_SENT"])
        return answer

    with agent.run("nightly") as run:
        project.sql("UPDATE workers SET expires_at = 0")
        agent.worker.leased_until = 0
        intercept(agent, clear, pause)
        assert failure(run, "launch", cases("c-1")).outcome == "NOT_SENT"

    assert provider.requests == []


@BOTH_STORES
def test_a_clearance_that_expired_unheard_is_given_back(project, provider):
    project.ship(launch={"reconcile": None})
    agent = project.connect()

    def lose_the_answer(carry_out):
        carry_out()
        project.sql("UPDATE intents SET deadline = 0")
        raise StoreUnavailable("the connection broke")

    with agent.run("nightly") as run:
        intercept(agent, clear, lose_the_answer)
        run.call("launch", cases("c-1"))

    assert project.outcomes() == ["NOT_SENT", "SUCCEEDED"]
    assert len(provider.requests) == 1


@ONE_STORE
def test_a_request_that_is_cleared_after_its_retry_was_refused_is_given_back(project, provider):
    project.ship()
    agent, late = project.connect(), []

    with agent.run("nightly") as run:
        plan = run.plan("launch", cases("c-1"))
        project.cli("halt")
        intercept(agent, clear, delay_into(late))
        assert plan.dispatch().outcome == "BLOCKED"
        project.cli("resume")
        late[0]()
        wait_until(lambda: project.outcomes() == ["NOT_SENT"], seconds=5)

    assert provider.requests == []


@BOTH_STORES
def test_a_late_copy_of_a_request_does_not_use_the_approval_that_it_asked_for(project, provider):
    project.ship(launch={"approval": True})
    agent, late = project.connect(), []

    with agent.run("nightly") as run:
        intercept(agent, clear, delay_into(late))
        project.cli("approve", failure(run, "launch", cases("c-1")).intent_id)
        late[0]()
        assert project.outcomes() == ["AUTHORIZED"]
        run.call("launch", cases("c-1"))

    assert project.outcomes() == ["SUCCEEDED"]
    assert len(provider.requests) == 1


@BOTH_STORES
def test_a_late_copy_of_an_approved_request_does_not_use_the_next_approval(project, provider):
    project.ship(launch={"approval": True})
    provider.script.append("refuse")
    agent, late = project.connect(), []

    with agent.run("nightly") as run:
        project.cli("approve", failure(run, "launch", cases("c-1")).intent_id)
        intercept(agent, clear, delay_into(late))
        assert failure(run, "launch", cases("c-1")).outcome == "FAILED"
        project.cli("approve", failure(run, "launch", cases("c-1")).intent_id)
        late[0]()

    assert project.outcomes() == ["FAILED", "AUTHORIZED"]


@BOTH_STORES
def test_a_late_copy_of_a_resend_clears_nothing(project, provider):
    project.ship(launch={"idempotent": True, "reconcile": None}, limits={"retries": 0})
    provider.script.extend(["drop"] * 3)
    agent, late = project.connect(), []

    def delay_the_resend(carry_out):
        # The first request is only told that the effect is unknown.
        intercept(agent, clear, delay_into(late))
        return carry_out()

    with agent.run("nightly") as run:
        failure(run, "launch", cases("c-1"))
        intercept(agent, clear, delay_the_resend)
        assert [failure(run, "launch", cases("c-1")).outcome for _ in range(2)] == ["UNKNOWN", "UNKNOWN"]
        late[0]()
        assert project.outcomes() == ["UNKNOWN"]

    assert len(provider.requests) == 3


@BOTH_STORES
def test_a_late_request_to_enter_does_not_hand_the_run_back(project, provider):
    project.ship()
    agent, late = project.connect(), []
    intercept(agent, enter, delay_into(late))

    with agent.run("nightly") as first, agent.run("nightly") as second:
        second.call("launch", cases("c-1", "c-2"))
        with pytest.raises(backstay.Refused, match="overtaken"):
            late[0]()
        assert failure(first, "launch", cases("c-2", "c-1")).outcome == "BLOCKED"

    assert len(provider.requests) == 1


@ONE_STORE
def test_going_back_to_a_wording_that_failed_is_a_reworded_retry_too(project, provider):
    project.ship()
    provider.script.extend(["refuse", "lose"])
    agent = project.connect()

    with agent.run("nightly") as run:
        assert failure(run, "launch", cases("c-1", "c-2")).outcome == "FAILED"
        unknown = failure(run, "launch", cases("c-2", "c-1"))
        assert failure(run, "launch", cases("c-1", "c-2")).held_by[0].id == unknown.intent_id
        project.cli("reconcile")
        assert failure(run, "launch", cases("c-1", "c-2")).held_by[0].receipt == {"job": "job-2"}

    assert len(provider.jobs) == 1


@ONE_STORE
def test_a_call_that_was_recorded_after_its_rewording_is_still_held_behind_it(project, provider):
    project.ship()
    agent, late = project.connect(), []

    def delay_both_requests(carry_out):
        intercept(agent, clear, delay_into([]))
        delay_into(late)(carry_out)

    with suppress(Interruption), agent.run("nightly") as run:
        intercept(agent, clear, delay_both_requests)
        assert failure(run, "launch", cases("c-1", "c-2")).code == "store_unavailable"
        run.call("launch", cases("c-2", "c-1"))
        late[0]()
        wait_until(lambda: "NOT_SENT" in project.outcomes())
        raise Interruption
    with agent.run("nightly") as run:
        assert failure(run, "launch", cases("c-1", "c-2")).code == "unseen_success"

    assert len(provider.requests) == 1


@ONE_STORE
def test_the_history_of_one_attempt_does_not_vouch_for_the_calls_of_the_next(project, provider):
    project.ship()
    agent = project.connect()

    async def break_off(message, history, steps, args=None):
        chat = Chat(agent, "chat", {MESSAGE: message}, resumed=False)
        await chat.open(BLOCKING)
        for _ in range(steps):
            checkpoint = await chat.step(BLOCKING, lambda: history and (history, ()))
        result = args and await chat.call(BLOCKING, ToolCall("call", "launch", args, checkpoint), None)
        await chat.close(BLOCKING, Interruption())
        return checkpoint, result

    history, _ = run_blocking(break_off("m1", None, 4))
    run_blocking(break_off("m1", history, 1, cases("c-1")))
    _, reworded = run_blocking(break_off("m2", history, 1, cases("#c-1")))

    assert (reworded.code, len(provider.requests)) == ("unseen_success", 1)


@ONE_STORE
def test_a_refusal_whose_answer_was_lost_still_shows_what_held_it(project, provider):
    project.ship(launch={"key": "rerun:{run.id}"})
    agent = project.connect()

    def lose_the_answer(carry_out):
        carry_out()
        raise StoreUnavailable("the connection broke")

    with agent.run("nightly") as run:
        receipt = run.call("launch", cases("c-1"))
        intercept(agent, clear, lose_the_answer)
        assert [effect.receipt for effect in failure(run, "launch", cases("c-2")).held_by] == [receipt]


@ONE_STORE
@pytest.mark.parametrize("planned_early", [False, True])
def test_an_idempotency_key_that_another_run_has_spent_is_not_inherited(project, provider, monkeypatch, planned_early):
    project.write("flaky.py", FLAKY)
    project.ship(launch={"python": "flaky:launch", "key": "rerun:{case_ids}"}, limits={"retries": 0})
    monkeypatch.setenv("UNREACHABLE", "1")
    provider.script.append("refuse")
    agent = project.connect()

    with agent.run("first") as first, agent.run("second") as second:
        assert failure(first, "launch", cases("c-1")).outcome == "NOT_SENT"
        plan = first.plan("launch", cases("c-1")) if planned_early else None
        assert failure(second, "launch", cases("c-1")).outcome == "FAILED"

        assert (plan.dispatch().receipt if plan else first.call("launch", cases("c-1"))) == {"job": "job-2"}


@ONE_STORE
def test_resends_that_are_refused_do_not_put_off_absent_for_ever(project, provider):
    project.ship(launch={"idempotent": True}, limits={"timeout": 0.3, "retries": 0})
    provider.script.extend(["drop", "refuse"])

    with project.connect().run("nightly") as run:
        wait_until(lambda: run.plan("launch", cases("c-1")).dispatch().outcome == "SUCCEEDED", seconds=10)

    assert len(provider.jobs) == 1


@ONE_STORE
def test_no_resend_that_could_land_after_the_provider_forgets_its_key(project, provider):
    project.ship(launch={"idempotent": True, "key_lifetime": 45, "reconcile": None}, limits={"timeout": 30})
    provider.script.append("lose")

    with project.connect().run("nightly") as run:
        assert failure(run, "launch", cases("c-1")).outcome == "UNKNOWN"

    assert len(provider.requests) == 1
