"""Snapshots, restoring them, and bridges."""

from contextlib import suppress

import pytest

import backstay
from tests.support.project import CASES, cases, failure, schema
from tests.support.versions import (
    BOTH_STORES,
    ONE_STORE,
    V1,
    V2,
    Interruption,
    everything,
    save,
    ship_two_versions,
)

WORSE = ("--reason", "it got worse")
BACKWARDS = ("--from", "r2", "--to", "r1")
COUNT = """
    def down(state):
        if "finished" in state:
            return {"done": len(state["finished"])}
"""


@BOTH_STORES
def test_a7_restoring_the_automatic_snapshot_holds_runs_with_later_effects(project, provider):
    project.ship(contract={"state": {"schema": V1}})
    agent = project.connect()
    with suppress(Interruption), agent.run("night") as run:
        run.call("launch", cases("a"))
        run.save({"done": 1})
        raise Interruption
    project.ship(contract={"state": {"writes": 2, "reads": [1, 2], "schema": V2}})
    save(agent, "new", {"finished": []})
    with agent.run("night") as run:
        run.load(resume=True)
        run.call("launch", cases("b"))
        run.save({"finished": ["a", "b"]})
        events = len(everything(project)[-1])
        assert not project.json("state", "restore", "--dry-run")["applied"]
        done = project.json("state", "restore", *WORSE)
        with pytest.raises(backstay.Refused):
            run.save({"finished": []})
    assert (done["snapshot"], done["runs"], done["held_runs"]) == ("s1", 2, ["night"])
    assert [effect["args"] for effect in done["effects"]] == [cases("b")]
    assert len(everything(project)[-1]) == events + 1

    project.cli("rollback", *WORSE)
    with suppress(Interruption), agent.run("night") as run:
        assert run.load(resume=True) == {"done": 1}
        assert "restored to s1" in failure(run, "launch", cases("c")).reason
        project.cli("runs", "unblock", "night", "--reason", "b may stand")
        assert "reworded retry" in failure(run, "launch", cases("c")).reason
        run.call("launch", cases("b"))
        run.call("launch", cases("c"))
        raise Interruption
    assert [job["args"] for job in provider.jobs] == [cases("a"), cases("b"), cases("c")]

    project.cli("state", "restore", done["kept_as"], *WORSE)
    assert project.json("state", "show", "night")["state"] == {"finished": ["a", "b"]}
    assert project.json("state", "show", "new")["version"] == 2


@BOTH_STORES
def test_a_restored_state_vouches_for_no_later_call(project, provider):
    project.ship()
    agent = project.connect()
    project.cli("state", "snapshot")
    with suppress(Interruption), agent.run("night") as run:
        for step in range(3):
            run.save({"step": step})
        raise Interruption
    kept = project.json("state", "restore", *WORSE)["kept_as"]
    with suppress(Interruption), agent.run("night") as run:
        run.call("launch", cases("a"))
        raise Interruption
    project.cli("state", "restore", kept, *WORSE)
    project.cli("runs", "unblock", "night", *WORSE)
    with agent.run("night") as run:
        run.load(resume=True)
        run.call("launch", cases("a"))
    assert len(provider.jobs) == 1


@BOTH_STORES
def test_a_hold_waits_for_unknown_effects_and_lifts_when_none_stands(project, provider):
    project.ship()
    agent = project.connect()
    project.cli("state", "snapshot")
    provider.script.append("drop")
    with agent.run("night") as run:
        run.save({"done": 1})
        unknown = failure(run, "launch", cases("a")).intent_id
    project.cli("state", "restore", *WORSE)
    assert "UNKNOWN" in project.cli("runs", "unblock", "night", *WORSE, status=1).output
    project.cli("resolve", unknown, "--as", "NOT_SENT", *WORSE)
    with agent.run("night") as run:
        run.call("launch", cases("a"))


def test_a7_a_tested_bridge_lets_the_rollback_through_and_erasure_reaches_its_copies(project):
    agent = ship_two_versions(project)
    save(agent, "night", {"finished": ["private", "b"]})
    save(agent, "waiting", {"finished": ["private"]})
    save(agent, "odd", {})
    project.cli("state", "snapshot")
    project.write("convert.py", COUNT)
    states = everything(project)[0]
    assert project.json("bridge", "add", "convert:down", *BACKWARDS)["trial"] == {"converted": 2, "declined": 1}
    (project.root / "convert.py").unlink()
    assert everything(project)[0] == states
    save(agent, "later", {"finished": []})

    said = project.cli("rollback", *WORSE).output
    assert "3 records converted" in said
    assert "declined 1 record" in said
    for run_id, state in {"night": {"done": 2}, "later": {"done": 0}, "odd": None}.items():
        with agent.run(run_id) as run:
            assert (run.release.id, run.load()) == ("r1", state)
    assert project.json("state", "list")[-1]["states"] == 3

    project.cli("runs", "cancel", "waiting")
    project.cli("ledger", "erase", "--run", "night", "--run", "waiting", *WORSE)
    for table in ("snapshot_states", "readings"):
        assert not project.sql(f"SELECT run FROM {table} WHERE run IN ('night', 'waiting')")


@ONE_STORE
def test_a_bridge_that_fails_on_a_real_record_is_not_added(project):
    agent = ship_two_versions(project)
    save(agent, "night", {"finished": ["a"]})
    save(agent, "odd", {})
    project.write("convert.py", "def down(state):\n    return {'done': len(state['finished']) if state else 7}\n")
    said = project.cli("bridge", "add", "convert:down", *BACKWARDS, status=1).output
    assert "run odd" in said
    assert "invents the required done" in said
    assert project.json("bridge", "list") == []
    project.cli("rollback", *WORSE, status=1)


@BOTH_STORES
def test_a_bridge_converts_queued_work_until_it_is_removed(project):
    agent = ship_two_versions(project, "queue")
    for run_id in ("job", "other"):
        agent.submit(run_id, {"finished": ["a"]})
    project.write("convert.py", COUNT)
    project.cli("bridge", "add", "convert:down", "--queue", *BACKWARDS)
    project.cli("rollback", *WORSE)
    agent.submit("job", {"finished": ["a"]})
    with agent.run("job") as run:
        assert run.payload == {"done": 1}
    assert [bridge["id"] for bridge in project.json("bridge", "list")] == ["b1"]
    project.cli("bridge", "remove", "b1")
    with pytest.raises(backstay.Refused, match="version 2"), agent.run("other"):
        pass


@BOTH_STORES
def test_a_bridge_carries_a_stale_plan_over_without_sending_it(project, provider):
    project.ship()
    project.ship(launch={"schema": schema({"ids": CASES["case_ids"]}, ["ids"])})
    agent = project.connect()
    with agent.run("night") as run:
        run.plan("launch", {"ids": ["c-1"]})
    project.write("convert.py", "def down(args):\n    return {'case_ids': args['ids']}\n")
    project.cli("bridge", "add", "convert:down", "--tool", "launch", *BACKWARDS)
    project.cli("rollback", *WORSE)
    with agent.run("night") as run:
        [call] = run.carried()
        assert provider.requests == []
        run.call(call.tool, call.args)
        assert run.carried() == []
    assert [job["args"] for job in provider.jobs] == [cases("c-1")]


@ONE_STORE
def test_neither_a_bridge_nor_a_release_stores_a_runtime_credential(project, monkeypatch):
    monkeypatch.setenv("REPLICA", "a-production-key")
    runtime = {"credentials": ["REPLICA"]}
    project.create(runtime=runtime)
    project.create("Second.")
    project.write("convert.py", "REPLICA = 'a-production-key'\ndef down(state): ...\n")
    assert "the value of REPLICA" in project.cli("bridge", "add", "convert:down", *BACKWARDS, status=2).output
    project.describe(runtime=runtime, files=["convert.py"])
    assert "the value of REPLICA" in project.cli("release", "create", *WORSE, status=2).output
