"""The gates of a promotion, and what a promotion does to workers and their work."""

import threading

import pytest

from tests.support.project import MODEL, cases, failure, wait_until
from tests.support.shipping import promote

WITH_TOKEN = {"credentials": {"CLUSTER_TOKEN": ["jobs.write"]}}
NO_PROBES = ("--waive", "probe", "--reason", "a test")


def refusal(project, *args):
    return {check["name"]: check for check in project.json("promote", *args, status=1)["details"]["checks"]}


def test_a1_a_canary_that_cannot_load_a_tool_is_not_promoted(project):
    project.ship()
    project.write("gpu.py", "import os\nassert 'NO_DRIVER' not in os.environ, 'no driver'\ndef scale(): ...")
    r2 = project.create(tools={"scale": {"python": "gpu:scale", "schema": {"type": "object"}}})
    project.record_eval(r2)
    project.cli("promote", r2, "--to", "canary", "--worker", "edge", *NO_PROBES)
    project.connect(name="healthy")
    edge = project.spawn("print('up'); input()", BACKSTAY_WORKER="edge", NO_DRIVER="1")
    edge.stdout.readline()

    checks = refusal(project, r2, *NO_PROBES)

    assert [name for name, check in checks.items() if check["status"] == "failed"] == ["workers"]
    assert "edge can't load tools.scale" in checks["workers"]["detail"]
    assert "no driver" in checks["workers"]["detail"]
    edge.communicate("\n")
    assert "no driver" in refusal(project, r2, *NO_PROBES)["workers"]["detail"]
    assert project.json("status")["active"] == "r1"
    project.connect(name="edge")
    project.cli("promote", r2, *NO_PROBES)


def test_a2_a_promotion_that_races_lease_renewals_leaves_one_release(project):
    project.ship("one")
    agent = project.connect(lease=3)
    r2 = project.create("two")
    project.record_eval(r2)
    stop, held = threading.Event(), []

    def renew():
        while not stop.wait(0.002):
            agent.worker.catch_up()
            held.append(agent.worker.holds)

    racer = threading.Thread(target=renew)
    racer.start()
    try:
        wait_until(lambda: held)
        promote(project, r2)
        with agent.run("after") as run:
            assert (run.release.id, run.release.prompts["system"]) == (r2, "two")
        wait_until(lambda: held[-1] == r2)
    finally:
        stop.set()
        racer.join()

    assert held == sorted(held)
    assert set(held) == {"r1", r2}
    assert [worker["release"] for worker in project.json("status")["workers"]] == [r2]


def test_d11_an_unset_credential_fails_validation_until_a_worker_has_it(project, monkeypatch):
    project.ship()
    r2 = project.create(launch=WITH_TOKEN)
    project.record_eval(r2)
    monkeypatch.setenv("CLUSTER_TOKEN", "")

    assert "CLUSTER_TOKEN" in refusal(project, r2, *NO_PROBES)["validation"]["detail"]
    assert project.json("status")["active"] == "r1"

    project.spawn("print('up'); input()", CLUSTER_TOKEN="only-in-production").stdout.readline()
    promote(project, r2)
    assert project.json("status")["active"] == r2


def test_d14_another_model_answering_blocks_only_that_runs_writes(project, provider):
    project.ship()
    agent = project.connect()
    with agent.run("rerouted") as run:
        run.report_model("claude-haiku-4-5-20251001")
        assert failure(run, "launch", cases("c-1")).outcome == "BLOCKED"
    assert provider.requests == []
    assert "claude-haiku-4-5-20251001" in project.cli("status").stdout
    assert [drift["source"] for drift in project.json("status")["drift"]] == ["run rerouted"]

    with agent.run("as-pinned") as run:
        run.report_model(MODEL.partition("/")[2])
        run.call("launch", cases("c-2"))
    assert len(provider.requests) == 1


def test_d16_a_drain_with_no_worker_is_named_and_replanned_at_its_deadline(project):
    project.ship("one")
    project.connect(worker=False).submit("queued", {"suite": "x"})
    r2 = project.create("two", contract={"in_flight": "drain"})
    project.record_eval(r2)

    assert "r1 is draining 1 unfinished run" in promote(project, r2).stdout
    assert "r1 has 1 run to drain and no worker that can serve it" in project.cli("status").stdout
    assert project.json("watch", "--once")["retired"] == []

    project.sql("UPDATE releases SET drain_until = {now} WHERE id = 'r1'")
    assert project.json("watch", "--once")["retired"] == ["r1"]
    assert project.run_status("queued") == "REPLAN_REQUIRED"
    with project.connect().run("queued") as run:
        assert (run.release.id, run.payload) == (r2, {"suite": "x"})


def test_one_checklist_holds_every_gap_and_what_widens(project):
    project.ship()
    project.connect()
    project.write("cluster.py", (project.root / "cluster.py").read_text() + "\nREVISED = True\n")
    model = {"id": "anthropic/claude-sonnet-4-5", "retires": "2020-01-01"}
    r2 = project.create(model=model, launch={"destinations": ["pay.example.com"]})

    checks = refusal(project, r2)

    gates = ["validation", "compatibility", "eval", "pinned", "probe", "workers"]
    assert list(checks)[:6] == gates
    assert [name for name in gates if checks[name]["status"] == "failed" and checks[name]["fix"]] == gates[2:5]
    assert "so it rolls out" in checks["workers"]["detail"]
    assert "pay.example.com" in checks["permissions"]["detail"]
    assert "retired on 2020-01-01" in checks["model"]["detail"]


@pytest.mark.parametrize("store_kind", ["sqlite"])
def test_waivers_and_gates_that_are_off_go_on_the_record(project):
    r1 = project.create()
    project.set_policy(gates={"probe": False})
    project.write("probes.yaml", "this: [is not even read")
    assert "reason" in project.json("promote", r1, "--waive", "eval", status=2)["message"]
    assert project.json("promote", r1, "--waive", "eval", "--dry-run")["allowed"]
    assert project.json("status")["active"] is None

    project.cli("promote", r1, "--waive", "eval", "--waive", "pinned", "--reason", "the evals are down")

    [(facts,)] = project.sql("SELECT facts FROM events WHERE kind = 'promoted'")
    assert '"waived":["eval"],"gates_off":["probe"],"reason":"the evals are down"' in facts


def test_a_new_policy_is_applied_to_an_old_validation(project):
    r1 = project.create(launch={"destinations": ["pay.example.com"]}, limits={"retries": 5})
    assert project.json("validate", r1)["passed"]

    invalid = project.set_policy(destinations=["*.internal"], limits={"retries": 3})["invalid"]

    assert "pay.example.com" in invalid[r1]["detail"]
    assert "limits.retries is 5" in invalid[r1]["detail"]


@pytest.mark.parametrize("store_kind", ["sqlite"], indirect=True)
def test_workers_that_attest_no_environment_and_a_retired_model_are_called_out(project):
    project.ship(model={"id": MODEL, "retires": "2020-01-01"})
    assert "was retired on 2020-01-01" in project.json("status")["attention"][0]["problem"]
    project.record_eval(project.create(environment={"state_path": "state"}))
    project.connect(name="silent")

    checks = {check["name"]: check for check in project.json("promote", "r2", *NO_PROBES)["checks"]}

    assert checks["workers"]["status"] == "warning"
    assert "silent doesn't attest its state_path" in checks["workers"]["detail"]
