"""Promotions, rollbacks, policy changes and halts, against work that is under way."""

import pytest

import backstay
from tests.support.project import CASES, cases, failure, schema, wait_until
from tests.support.shipping import promote

SHA = {"eval_set_sha": {"type": "string"}}
SHA_WITH_DEFAULT = {"eval_set_sha": {"type": "string", "default": "latest"}}


def test_a3_planned_under_r1_and_dispatched_after_r2_is_stale(project, provider):
    project.ship()
    agent = project.connect()
    with agent.run("nightly") as run:
        intent = run.plan("launch", cases("c-1"))
        project.ship("A new prompt.")
        result = intent.dispatch()
        assert failure(run, "launch", cases("c-2")).outcome == "STALE"

    assert (result.outcome, result.intent_id) == ("STALE", intent.id)
    assert project.run_status("nightly") == "REPLAN_REQUIRED"
    assert provider.requests == []

    with agent.run("nightly") as run:
        assert (run.release.id, run.release.prompts["system"]) == ("r2", "A new prompt.")
        assert run.intent(intent.id).dispatch().outcome == "STALE"
        run.call("launch", cases("c-1"))
    assert project.run_status("nightly") == "FINISHED"
    assert [effect["release"] for effect in project.effects("--outcome", "SUCCEEDED")] == ["r2"]


def test_a3_a_draining_release_sends_its_plans_while_policy_allows(project, provider):
    project.ship()
    agent = project.connect()
    with agent.run("nightly") as run:
        first, second = run.plan("launch", cases("c-1")), run.plan("launch", cases("c-2"))
        project.ship("A new prompt.", contract={"in_flight": "drain"})
        assert project.json("status")["stages"] == {"r1": "draining", "r2": "active"}
        with agent.run("later") as later:
            assert later.release.id == "r2"

        assert first.dispatch().outcome == "SUCCEEDED"
        project.set_policy(tools=["something_else"])
        assert second.dispatch().outcome == "STALE"

    assert [effect["release"] for effect in project.effects("--outcome", "SUCCEEDED")] == ["r1"]
    assert len(provider.requests) == 1


def test_cancel_gives_up_the_old_releases_work(project, provider):
    project.ship()
    agent = project.connect()
    agent.submit("queued")
    with agent.run("nightly") as run:
        intent = run.plan("launch", cases("c-1"))
        project.ship("A new prompt.", contract={"in_flight": "cancel"})
        assert intent.dispatch().outcome == "STALE"

    assert [project.run_status(run) for run in ("queued", "nightly")] == ["CANCELLED"] * 2
    with pytest.raises(backstay.Refused, match="cancelled"), agent.run("queued"):
        pass
    assert provider.requests == []


def test_a_plan_stays_stale_when_its_release_or_policy_comes_back(project, provider):
    project.ship()
    agent = project.connect()
    with agent.run("one") as run:
        intent = run.plan("launch", cases("c-1"))
        project.ship("A new prompt.")
        project.cli("rollback", "--reason", "worse")
        assert intent.dispatch().outcome == "STALE"
    with agent.run("two") as run:
        intent = run.plan("launch", cases("c-1"))
        project.set_policy(limits={"retries": 5})
        assert project.json("policy", "set", "p0")["id"] == "p0"
        assert intent.dispatch().outcome == "STALE"
    assert provider.requests == []


def test_a_plan_survives_changes_that_supersede_nothing_of_its_own(project, provider):
    project.ship()
    with project.connect().run("nightly") as run:
        intent = run.plan("launch", cases("c-1"))
        project.cli("retire", project.create("A draft."))
        project.cli("halt", "--reason", "a scare")
        assert intent.dispatch().outcome == "BLOCKED"
        project.cli("resume")
        assert intent.dispatch().outcome == "SUCCEEDED"
        assert intent.dispatch().replayed
    assert len(provider.requests) == 1


def test_c4_a_new_field_with_a_default_is_never_filled_into_an_old_plan(project, provider):
    project.ship()
    agent = project.connect()
    with agent.run("nightly") as run:
        planned = run.plan("launch", cases("c-1")).id
    project.ship(launch={"schema": schema(CASES | SHA_WITH_DEFAULT)})

    with agent.run("nightly") as run:
        assert run.intent(planned).dispatch().outcome == "STALE"
    assert project.run_status("nightly") == "REPLAN_REQUIRED"
    assert provider.requests == []


def test_c6_r1_resumes_a_call_that_r2_planned(project, provider):
    project.ship()
    project.ship(launch={"schema": schema(CASES | SHA, ["case_ids", "eval_set_sha"])})
    worker = project.spawn("""
        with agent.run("nightly") as run:
            print(run.plan("launch", {"case_ids": ["c-1"], "eval_set_sha": "9f2"}).id)
            input()
    """)
    planned = worker.stdout.readline().strip()
    worker.kill()
    project.cli("rollback", "--reason", "worse")

    with project.connect().run("nightly") as run:
        assert run.intent(planned).dispatch().outcome == "STALE"
    assert provider.requests == []


def test_b3_values_are_validated_and_not_only_keys(project, provider):
    project.write(
        "typed.py",
        """
        import cluster

        def launch(case_ids: list[str], eval_set_sha: str):
            return cluster.launch(case_ids=case_ids, eval_set_sha=eval_set_sha)
        """,
    )
    project.ship(launch={"python": "typed:launch", "schema": None})

    with project.connect().run("nightly") as run:
        result = failure(run, "launch", {"case_ids": "c-1", "eval_set_sha": None})

    assert result.outcome == "BLOCKED"
    assert "case_ids" in result.reason
    assert "eval_set_sha" in result.reason
    assert provider.requests == []


def test_b5_a_rollback_is_whole_and_a_worker_with_the_newer_tool_cannot_serve_it(project, provider):
    project.ship(sampling={"temperature": 0.2})
    old_code = (project.root / "cluster.py").read_text()
    project.write("cluster.py", old_code + "\nEVAL_SET = 'nightly'\n")
    project.ship("Re-run all.", sampling={"temperature": 0.9}, model={"id": "anthropic/claude-sonnet-4-6"})
    worker = project.spawn("""
        with agent.run("nightly") as run:
            for case in range(40):
                run.call("launch", {"case_ids": [f"c-{case}"]})
        print("launched")
        input()
        try:
            with agent.run("next"):
                print("served")
        except backstay.Refused as refusal:
            print(refusal.message)
    """)
    assert worker.stdout.readline() == "launched\n"

    said = project.cli("rollback", "--reason", "40 jobs in a night").output
    project.write("cluster.py", old_code)

    assert "40 effects" in said
    assert "can't serve r1: tools.launch" in worker.communicate("\n")[0]
    with project.connect().run("next") as run:
        served = (run.release.model.id, run.release.prompts, run.release.sampling)
    assert served == (
        "anthropic/claude-sonnet-4-5-20250929",
        {"system": "Re-run the flaky cases."},
        {"temperature": 0.2},
    )
    assert len(provider.jobs) == 40


def test_a_halt_stops_writes_lists_what_is_on_the_wire_and_lets_reads_through(project, provider):
    look = {"python": "cluster:launch", "schema": schema(), "effect": "read"}
    project.ship(tools={"look": look})
    provider.script.append("hang")
    slow = project.spawn("with agent.run('slow') as run: run.call('launch', {'case_ids': ['c-1']})")
    wait_until(lambda: provider.jobs)

    with project.connect().run("nightly") as run:
        halted = project.json("halt", "--reason", "too many jobs")
        assert "too many jobs" in failure(run, "launch", cases("c-2")).reason
        run.call("look", cases("c-3"))

    assert [effect["args"] for effect in halted["on_the_wire"]] == [cases("c-1")]
    provider.proceed.set()
    assert slow.wait() == 0
    assert project.outcomes() == ["SUCCEEDED", "BLOCKED"]


def test_a_policy_binds_calls_of_a_run_that_is_already_open(project, provider):
    project.ship(launch={"destinations": ["cluster.example.com"]})
    with project.connect().run("nightly") as run:
        run.call("launch", cases("c-1", "c-2"))
        project.set_policy(arguments={"launch": {"properties": {"case_ids": {"maxItems": 1}}}})
        assert "policy" in failure(run, "launch", cases("c-3", "c-4")).reason
        run.call("launch", cases("c-3"))
        project.set_policy(destinations=["*.example.org"])
        assert "cluster.example.com" in failure(run, "launch", cases("c-5")).reason

    assert [effect["policy"] for effect in project.effects("--outcome", "SUCCEEDED")] == ["p0", "p1"]
    assert len(provider.requests) == 2


def test_observe_mode_sends_and_records_what_it_would_have_refused(project, provider):
    project.ship(launch={"approval": True})
    project.set_policy(mode="observe")
    with project.connect().run("nightly") as run:
        run.call("launch", cases("c-1"))
        project.cli("halt", "--reason", "a halt always holds")
        assert failure(run, "launch", cases("c-2")).outcome == "BLOCKED"

    assert "it needs approval" in project.cli("why", project.effects()[0]["id"]).output
    assert project.json("status")["mode"] == "observe"
    assert len(provider.requests) == 1


def test_queued_work_carries_its_release_and_the_queue_is_bounded(project):
    project.ship(limits={"queue": 2})
    agent = project.connect()
    assert agent.submit("a", {"suite": "x", "id": 2**63 - 1}).release == "r1"
    agent.submit("a", {"suite": "x", "id": 2**63 - 1})
    agent.submit("b")
    with pytest.raises(backstay.Refused, match="another payload"):
        agent.submit("a", {"suite": "y"})
    with pytest.raises(backstay.Refused, match="queue is full"):
        agent.submit("c")

    promote(project, _evaluated(project, "A new prompt."))
    assert project.run_status("a") == "REPLAN_REQUIRED"
    with agent.run("a") as run:
        assert (run.release.id, run.payload) == ("r2", {"suite": "x", "id": 2**63 - 1})
    assert project.json("status")["queued"] == 1


def test_state_is_not_saved_once_its_release_is_superseded(project):
    project.ship()
    agent = project.connect()
    with agent.run("nightly") as run:
        assert run.load() is None
        run.save({"done": 2})
        project.ship("A new prompt.")
        with pytest.raises(backstay.Refused, match="not saved"):
            run.save({"done": 3})
    with agent.run("nightly") as run:
        assert run.load() == {"done": 2}


def _evaluated(project, prompt):
    release = project.create(prompt, limits={"queue": 2})
    project.record_eval(release)
    return release
