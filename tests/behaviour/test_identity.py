"""When two calls are the same effect, and when they are not."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import backstay
from tests.support.project import CASES, cases, failure, schema, wait_until

ANY = {"type": "object"}


class Crash(Exception):
    pass


def launched(provider):
    return [request["args"]["case_ids"][0] for request in provider.requests]


def test_on_off_on_sends_three_times_and_a_retry_sends_nothing(project, provider):
    project.ship()
    agent = project.connect()

    def task(run):
        return [run.call("launch", cases(state))["job"] for state in ("on", "off", "on")]

    with pytest.raises(Crash), agent.run("switch") as run:  # noqa: PT012
        first = task(run)
        raise Crash
    with agent.run("switch") as run:
        assert task(run) == first == ["job-1", "job-2", "job-3"]
    assert launched(provider) == ["on", "off", "on"]


def test_a_finished_run_is_refused_replayed_or_continued(project, provider):
    project.ship()
    agent = project.connect()
    with agent.run("chat") as run:
        run.call("launch", cases("a"))

    with pytest.raises(backstay.Refused, match="finished"), agent.run("chat"):
        pass
    with agent.run("chat", again="replay") as run:
        assert run.call("launch", cases("a")) == {"job": "job-1"}
    with agent.run("chat", again="continue") as run:
        run.call("launch", cases("b"))
    with agent.run("chat", again="continue") as run:
        assert run.call("launch", cases("a")) == {"job": "job-3"}
    with agent.run("chat", again="replay") as run:
        assert [run.call("launch", cases(case))["job"] for case in "ba"] == ["job-2", "job-3"]
    assert launched(provider) == ["a", "b", "a"]


def test_d2_a_succeeds_and_b_fails_and_the_whole_task_is_retried(project, provider):
    project.ship()
    provider.script.extend(["ok", "refuse"])
    agent = project.connect()

    def task():
        with agent.run("nightly") as run:
            return run.call("launch", cases("A")), run.call("launch", cases("B"))

    with pytest.raises(backstay.OutcomeError, match="FAILED: no capacity"):
        task()

    assert task() == ({"job": "job-1"}, {"job": "job-3"})
    assert launched(provider) == ["A", "B", "B"]


def test_a_retry_that_goes_back_to_a_failed_call_is_held_by_a_later_success_only(project, provider):
    project.ship()
    provider.script.extend(["ok", "refuse", "ok", "refuse"])
    agent = project.connect()
    with pytest.raises(Crash), agent.run("nightly") as run:  # noqa: PT012
        run.call("launch", cases("earlier"))
        failure(run, "launch", cases("A"))
        run.call("launch", cases("A, reworded"))
        failure(run, "launch", cases("last"))
        raise Crash

    with agent.run("nightly") as run:
        held = failure(run, "launch", cases("A"))
        run.call("launch", cases("last"))

    assert (held.code, [effect.args for effect in held.held_by]) == ("unseen_success", [cases("A, reworded")])
    assert "step=" in held.reason
    assert launched(provider) == ["earlier", "A", "A, reworded", "last", "last"]


def test_code_that_names_its_steps_may_retry_them_in_any_order(project, provider):
    project.ship()
    provider.script.append("refuse")
    agent = project.connect()
    with pytest.raises(Crash), agent.run("nightly") as run:  # noqa: PT012
        failure(run, "launch", cases("A"), step="a")
        run.call("launch", cases("B"), step="b")
        raise Crash

    with agent.run("nightly") as run:
        for case in "AB":
            run.call("launch", cases(case), step=case.lower())

    assert launched(provider) == ["A", "B", "A"]


@pytest.mark.parametrize("key", [None, "rerun:{case_ids}"])
def test_d5_a_failure_gets_a_new_idempotency_key_and_an_unknown_never_does(project, provider, key):
    project.ship(launch={"key": key, "reconcile": None})
    provider.script.extend(["refuse", "drop"])
    agent = project.connect()
    with agent.run("nightly") as run:
        assert failure(run, "launch", cases("c-1")).outcome == "FAILED"
        unknown = failure(run, "launch", cases("c-1"))
    project.cli("resolve", unknown.intent_id, "--as", "NOT_SENT", "--reason", "checked")
    with agent.run("another" if key else "nightly") as run:
        run.call("launch", cases("c-1"))

    refused, dropped, applied = (request["key"] for request in provider.requests)
    assert refused != dropped == applied


def test_only_an_idempotent_tool_is_resent_and_under_the_same_key(project, provider):
    project.ship(launch={"idempotent": True, "reconcile": None}, limits={"retries": 2})
    provider.script.extend(["lose", "lose", "lose", "refuse"])
    with project.connect().run("nightly") as run:
        assert failure(run, "launch", cases("c-1")).outcome == "UNKNOWN"
        assert len(provider.requests) == 3
        # A refused resend doesn't show that the earlier attempts were refused.
        assert failure(run, "launch", cases("c-1")).outcome == "UNKNOWN"
        assert project.outcomes() == ["UNKNOWN"]
        provider.refused_keys.clear()
        run.call("launch", cases("c-1"))

    assert len({request["key"] for request in provider.requests}) == 1
    assert project.outcomes() == ["SUCCEEDED"]


def test_retries_are_spent_on_what_was_not_sent(project, provider):
    project.ship(limits={"retries": 1})
    provider.close()
    with project.connect().run("nightly") as run:
        assert failure(run, "launch", cases("c-1")).outcome == "NOT_SENT"
    assert project.outcomes() == ["NOT_SENT"] * 2


def test_a_business_key_gives_one_effect_across_runs_until_it_is_freed(project, provider):
    project.ship(launch={"key": "rerun:{case_ids}", "schema": schema(CASES | {"priority": {"type": "integer"}})})
    agent = project.connect()
    with agent.run("one", tenant="acme") as run:
        run.call("launch", cases("c-1"))
        assert run.call("launch", cases("c-1")) == {"job": "job-1"}
    with agent.run("two", tenant="acme") as run:
        assert run.plan("launch", cases("c-1")).dispatch().replayed
        other = failure(run, "launch", cases("c-1") | {"priority": 1})
    assert (other.outcome, other.held_by[0].request_key) == ("BLOCKED", 'rerun:["c-1"]')
    assert project.run_status("two") == "FINISHED"
    with agent.run("three", tenant="globex") as run:
        assert run.call("launch", cases("c-1")) == {"job": "job-2"}

    project.cli("free", other.held_by[0].id, "--reason", "the job was lost")
    with agent.run("four", tenant="acme") as run:
        assert run.call("launch", cases("c-1")) == {"job": "job-3"}


def test_a_step_is_a_business_key_of_its_run(project, provider):
    project.ship()
    agent = project.connect()
    for run_id in ("one", "two"):
        with agent.run(run_id) as run:
            assert run.call("launch", cases("c-1"), step="first") == run.call("launch", cases("c-1"), step="first")
            assert failure(run, "launch", cases("c-2"), step="first").outcome == "BLOCKED"
    assert len(provider.requests) == 2


def test_an_unknown_effect_holds_the_equal_call_of_any_run_whatever_its_spelling(project, provider):
    project.ship(launch={"schema": ANY, "reconcile": None})
    provider.script.append("lose")
    agent = project.connect()
    with agent.run("one") as run:
        unknown = failure(run, "launch", {"id": 2**63 - 1, "amount": 5})
    with agent.run("two") as run:
        held = failure(run, "launch", {"amount": 5.0, "id": 2**63 - 1})
        run.call("launch", {"id": 2**63 - 2, "amount": 5})

    assert (held.outcome, held.held_by[0].id) == ("BLOCKED", unknown.intent_id)
    assert [request["args"]["id"] for request in provider.requests] == [2**63 - 1, 2**63 - 2]


@pytest.mark.parametrize(("key", "requests"), [(None, 4), ("{case_ids}", 1)])
def test_an_equal_call_waits_for_the_one_in_flight(project, provider, key, requests):
    project.ship(launch={"key": key})
    provider.script.append("hang")
    agent = project.connect()

    def task(number):
        with agent.run(f"run-{number}") as run:
            return run.call("launch", cases("c-1"))["job"]

    with ThreadPoolExecutor(4) as pool:
        receipts = pool.map(task, range(4))
        wait_until(lambda: provider.jobs and len(project.json("runs", "list")) == 4)
        assert len(provider.requests) == 1
        provider.proceed.set()
        assert len(set(receipts)) == len(provider.requests) == requests


def test_a_success_that_was_not_seen_holds_a_reworded_call_until_it_is_acknowledged(project, provider):
    project.ship()
    agent = project.connect()
    with pytest.raises(Crash), agent.run("nightly") as run:  # noqa: PT012
        run.call("launch", cases("c-1", "c-2"))
        raise Crash

    with agent.run("nightly") as run:
        held = failure(run, "launch", cases("c-2", "c-1"))
        assert (held.outcome, held.held_by[0].receipt) == ("BLOCKED", {"job": "job-1"})
        assert run.acknowledge() == held.held_by
        run.call("launch", cases("c-3"))
    assert launched(provider) == ["c-1", "c-3"]


def test_acknowledging_never_covers_an_unknown_effect(project, provider):
    project.ship()
    provider.script.append("lose")
    with project.connect().run("nightly") as run:
        failure(run, "launch", cases("c-1"))
        assert run.acknowledge() == []
        assert failure(run, "launch", cases("c-2")).outcome == "BLOCKED"


def test_resuming_from_a_save_has_seen_what_came_before_it_and_only_that(project, provider):
    project.ship()
    task = """
    import os
    with agent.run("loop") as run:
        for done in range((run.load(resume=True) or {"done": 0})["done"], 4):
            if done == 2 and os.environ.get("LATER"):
                os.environ["DIE_AT"] = "after_request"
            print(run.call("launch", {"case_ids": ["same"]})["job"])
            run.save({"done": done + 1})
    """
    assert project.crash(task, at="", LATER="1").split() == ["job-1", "job-2"]

    assert project.spawn(task).communicate()[0].split() == ["job-3", "job-4"]
    assert len(provider.requests) == 4


def test_a_read_is_never_replayed_or_held_and_its_exception_is_a_failure(project, provider):
    project.ship(tools={"look": {"python": "cluster:launch", "schema": ANY, "effect": "read"}}, limits={"retries": 1})
    provider.script.extend(["lose", "lose"])
    agent = project.connect()
    with agent.run("nightly") as run:
        assert failure(run, "look", {}).outcome == "FAILED"
        assert run.call("look") == {"job": "job-3"}
        assert run.plan("look").dispatch().receipt == {"job": "job-4"}
    with agent.run("nightly", again="replay") as run:
        assert run.call("look") == {"job": "job-5"}

    assert project.effects() == []
    assert project.run_status("nightly") == "FINISHED"


def test_a_plan_that_was_held_up_is_not_taken_up_while_its_rewording_is_unknown(project, provider):
    project.ship(launch={"reconcile": None})
    provider.script.append("lose")
    with project.connect().run("chat") as run:
        plan = run.plan("launch", cases("c-1"))
        project.cli("halt", "--reason", "an incident")
        assert plan.dispatch().outcome == "BLOCKED"
        project.cli("resume")
        assert failure(run, "launch", cases("#c-1")).outcome == "UNKNOWN"

        assert failure(run, "launch", cases("c-1")).outcome == "BLOCKED"
    assert len(provider.jobs) == 1
