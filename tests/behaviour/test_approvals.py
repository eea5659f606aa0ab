"""An approval or a rejection binds one intent."""

import pytest

from tests.support.project import cases, failure


def ask(project, agent, args=None):
    with agent.run("nightly") as run:
        result = failure(run, "launch", args or cases("c-1"))
    assert result.outcome == "AWAITING_APPROVAL"
    return result.intent_id


def test_once_approved_the_same_call_sends_it_and_the_ledger_says_who_allowed_it(project, provider):
    project.ship(launch={"approval": True})
    agent = project.connect()
    intent_id = ask(project, agent)
    assert ask(project, agent) == intent_id
    assert project.run_status("nightly") == "WAITING"

    project.cli("approve", intent_id)
    with agent.run("nightly") as run:
        run.call("launch", cases("c-1"))
        assert failure(run, "launch", cases("c-1")).outcome == "AWAITING_APPROVAL"

    why = project.json("why", intent_id)
    assert [event["kind"] for event in why["events"]] == ["approval_wanted", "approved", "cleared", "settled"]
    assert (why["release"], why["policy"], why["approver"]) == ("r1", "p0", why["events"][1]["actor"])
    assert len(provider.requests) == 1


def test_the_policy_can_ask_for_approval_of_some_arguments(project, provider):
    project.ship()
    project.set_policy(approval={"launch": {"properties": {"case_ids": {"minItems": 2}}}})
    with project.connect().run("nightly") as run:
        run.call("launch", cases("c-1"))
        assert failure(run, "launch", cases("c-2", "c-3")).outcome == "AWAITING_APPROVAL"
    assert len(provider.requests) == 1


def test_c5_a_rejection_holds_although_the_next_release_drops_the_rule(project, provider):
    project.ship(launch={"approval": True})
    agent = project.connect()
    intent_id = ask(project, agent)
    project.ship()
    project.cli("approve", intent_id, status=1)
    project.cli("reject", intent_id, "--reason", "not tonight")

    with agent.run("nightly") as run:
        assert run.release.id == "r2"
        assert run.intent(intent_id).dispatch().outcome == "BLOCKED"
        assert "not tonight" in failure(run, "launch", cases("c-1")).reason
    assert provider.requests == []


def test_an_approval_does_not_outlive_its_release(project, provider):
    project.ship(launch={"approval": True})
    agent = project.connect()
    first = ask(project, agent)
    project.cli("approve", first)
    project.ship("A new prompt.", launch={"approval": True})

    second = ask(project, agent)
    project.cli("reject", first)

    assert second != first
    assert project.json("why", second)["approval"] == "rejected"
    assert provider.requests == []


@pytest.mark.parametrize("key", [None, "one-job-a-run:{run.id}"])
def test_d6_other_arguments_than_those_approved_are_not_sent(project, provider, key):
    project.ship(launch={"approval": True, "key": key})
    agent = project.connect()
    project.cli("approve", ask(project, agent, cases("X")))

    with agent.run("nightly") as run:
        assert failure(run, "launch", cases("Y")).outcome == "AWAITING_APPROVAL"
    assert provider.requests == []


def test_d6_a_hook_that_edits_the_arguments_afterwards_changes_nothing(project, provider):
    project.ship(launch={"approval": True})
    args = cases("X")
    with project.connect().run("nightly") as run:
        intent = run.plan("launch", args)
        assert intent.dispatch().outcome == "AWAITING_APPROVAL"
        project.cli("approve", intent.id)
        args["case_ids"].append("Y")
        assert intent.dispatch().outcome == "SUCCEEDED"
    assert [request["args"] for request in provider.requests] == [cases("X")]


def test_d7_two_workers_hold_one_approval(project, provider):
    project.ship(launch={"approval": True})
    intent_id = ask(project, project.connect())
    project.cli("approve", intent_id)
    task = f"""
        print("ready"); input()
        with agent.run("nightly", again="replay") as run:
            print(run.intent({intent_id!r}).dispatch().outcome)
    """
    workers = [project.spawn(task) for _ in range(2)]
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:
        print(file=worker.stdin, flush=True)

    assert [worker.wait() for worker in workers] == [0, 0]
    assert len(provider.requests) == 1
    assert project.json("why", intent_id)["outcome"] == "SUCCEEDED"
