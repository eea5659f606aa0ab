"""Workers that are killed, paused or displaced, and answers that are lost."""

import signal

import pytest

import backstay
from tests.support.project import CASES, cases, failure, schema, wait_until

LAUNCH = """
with agent.run("nightly") as run:
    print(run.call("launch", {"case_ids": ["c-1"]})["job"])
"""
WITH_SHA = schema(CASES | {"eval_set_sha": {"type": "string"}}, ["case_ids", "eval_set_sha"])


def test_a4_killed_before_dispatch_is_not_sent_then_sent_once(project, provider):
    project.ship()
    worker = project.spawn("""
        with agent.run("nightly") as run:
            print(run.plan("launch", {"case_ids": ["c-1"]}).id)
            input()
    """)
    planned = worker.stdout.readline().strip()
    worker.kill()
    worker.wait()

    with project.connect().run("nightly") as run:
        assert project.json("why", planned)["outcome"] == "NOT_SENT"
        assert provider.requests == []
        run.call("launch", cases("c-1"))

    assert len(provider.requests) == 1
    assert project.run_status("nightly") == "FINISHED"


def test_a4_killed_after_dispatch_is_unknown_until_it_can_no_longer_land(project, provider):
    project.ship(limits={"timeout": 1})
    project.crash(LAUNCH, at="before_request", BACKSTAY_LEASE="1")

    wait_until(lambda: project.outcomes() == ["UNKNOWN"])
    wait_until(lambda: project.json("reconcile")[0]["outcome"] == "NOT_SENT")
    assert provider.requests == []
    with project.connect().run("nightly") as run:
        run.call("launch", cases("c-1"))

    assert len(provider.requests) == 1
    assert project.outcomes() == ["NOT_SENT", "SUCCEEDED"]


def test_absent_settles_nothing_while_the_dead_workers_lease_lasts(project, provider):
    project.ship(limits={"timeout": 0.1})
    project.crash(LAUNCH, at="before_request")

    with project.connect().run("nightly") as run:
        wait_until(lambda: project.outcomes() == ["UNKNOWN"])
        assert failure(run, "launch", cases("c-1")).outcome == "UNKNOWN"

    assert "still sending" in project.json("reconcile")[0]["detail"]
    assert provider.requests == []


def test_absent_settles_nothing_within_a_timeout_of_the_return(project, provider):
    project.ship()
    provider.script.append("drop")
    with project.connect().run("nightly") as run:
        assert failure(run, "launch", cases("c-1")).outcome == "UNKNOWN"

    [finding] = project.json("reconcile")

    assert finding["outcome"] == "UNKNOWN"
    assert 0 < finding["retry_in"] <= 30


def test_a5_lost_answer_stays_unknown_through_a_rollback_and_is_reconciled(project, provider):
    project.ship()
    project.ship("Re-run everything.")
    provider.script.append("lose")
    with project.connect().run("nightly") as run:
        assert failure(run, "launch", cases("c-1")).outcome == "UNKNOWN"

    project.cli("rollback", "--reason", "it got worse")
    assert project.outcomes() == ["UNKNOWN"]
    (project.root / "cluster.py").unlink()
    project.cli("reconcile")

    [effect] = project.effects()
    assert (effect["outcome"], effect["receipt"], effect["release"]) == ("SUCCEEDED", {"job": "job-1"}, "r2")
    assert len(provider.requests) == 1


@pytest.mark.parametrize("key", [None, "rerun:{case_ids}"])
def test_c1_killed_after_the_provider_applied_it_then_resumed(project, provider, key):
    project.ship(launch={"key": key})
    project.crash(LAUNCH, at="after_request")

    assert project.spawn(LAUNCH).communicate()[0] == "job-1\n"

    assert len(provider.requests) == 1
    assert project.outcomes() == ["SUCCEEDED"]


def test_c2_every_answer_lost_with_retries_on(project, provider):
    project.ship(launch={"reconcile": None}, limits={"retries": 2})
    provider.script.extend(["lose"] * 9)
    agent = project.connect()

    for _ in range(3):
        with agent.run("nightly") as run:
            assert failure(run, "launch", cases("c-1")).outcome == "UNKNOWN"

    assert len(provider.requests) == 1
    assert project.run_status("nightly") == "WAITING"


def test_c3_the_model_retries_the_same_call_then_rewords_it(project, provider):
    project.ship(launch={"reconcile": None})
    provider.script.append("lose")

    with project.connect().run("nightly") as run:
        first = failure(run, "launch", cases("c-1", "c-2"))
        again = failure(run, "launch", cases("c-1", "c-2"))
        reworded = failure(run, "launch", cases("c-2", "c-1"))

    assert (again.outcome, again.intent_id) == ("UNKNOWN", first.intent_id)
    assert (reworded.outcome, [effect.id for effect in reworded.held_by]) == ("BLOCKED", [first.intent_id])
    assert len(provider.requests) == 1


@pytest.mark.parametrize(
    ("old_key", "new_key"), [(None, None), ("{case_ids}", "{case_ids}"), ("{case_ids}", "{case_ids}@{eval_set_sha}")]
)
def test_c7_crash_under_r2_and_the_run_goes_on_under_r1(project, provider, old_key, new_key):
    project.ship(launch={"key": old_key})
    project.ship(launch={"schema": WITH_SHA, "key": new_key})
    project.crash(LAUNCH.replace('["c-1"]', '["c-1"], "eval_set_sha": "9f2"'), at="after_request")
    project.cli("rollback", "--reason", "it crashed")

    with project.connect().run("nightly") as run:
        assert run.release.id == "r1"
        held = failure(run, "launch", cases("c-1"))
        assert (held.outcome, held.held_by[0].release) == ("BLOCKED", "r2")
        project.cli("reconcile")
        assert failure(run, "launch", cases("c-1")).held_by[0].receipt == {"job": "job-1"}

    assert len(provider.requests) == 1


def test_d1_a_slow_tool_outlives_its_lease_and_its_late_receipt_is_kept(project, provider):
    project.ship(launch={"reconcile": None})
    slow = project.spawn(LAUNCH, DIE_AT="after_request:SIGSTOP", BACKSTAY_LEASE="1")
    wait_until(lambda: project.outcomes() == ["UNKNOWN"] and provider.jobs)

    with project.connect().run("nightly") as run:
        assert failure(run, "launch", cases("c-1")).outcome == "UNKNOWN"
        wait_until(lambda: slow.send_signal(signal.SIGCONT) or slow.poll() is not None)
        assert run.call("launch", cases("c-1")) == {"job": "job-1"}

    assert len(provider.requests) == 1
    assert project.outcomes() == ["SUCCEEDED"]


def test_a_late_receipt_that_contradicts_the_operator_is_a_conflict(project, provider):
    project.ship(limits={"timeout": 0.2})
    provider.script.append("hang")
    slow = project.spawn(LAUNCH)
    [effect] = wait_until(lambda: project.effects("--outcome", "UNKNOWN"))
    project.cli("resolve", effect["id"], "--as", "NOT_SENT", "--reason", "not on the dashboard")

    provider.proceed.set()
    slow.wait()

    assert project.json("status")["conflicts"] == [effect["id"]]
    assert project.effects()[0]["receipt"] == {"job": "job-1"}
    project.cli("resolve", effect["id"], "--as", "SUCCEEDED", "--reason", "it was there after all")
    assert project.json("status")["conflicts"] == []


def test_the_latest_holder_displaces_the_earlier_one(project, provider):
    project.ship()
    agent = project.connect()

    with agent.run("nightly") as first, agent.run("nightly") as second:
        assert failure(first, "launch", cases("c-1")).outcome == "BLOCKED"
        with pytest.raises(backstay.Refused, match="later holder"):
            first.save({"done": 1})
        second.call("launch", cases("c-1"))

    assert len(provider.requests) == 1
    assert project.run_status("nightly") == "FINISHED"
