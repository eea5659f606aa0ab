"""Canaries: who gets them, how they are judged, and what `watch` does about it."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from backstay.client import open_backend
from backstay.control.watch import Backoff, watch_step
from tests.support.project import AGENT, cases, failure, wait_until
from tests.support.shipping import promote

WIDE_MARGINS = {"failed_margin": 0.5, "unknown_margin": 0.5}


def canary(project, *scope):
    project.ship("one")
    project.record_eval(project.create("two"))
    promote(project, "r2", "--to", "canary", *scope)
    return project.connect()


def work(agent, batch, count=40, failing=(), tenants=(None,), scores=None):
    served = []
    for number in range(count):
        tenant = tenants[number % len(tenants)]
        with suppress(RuntimeError), agent.run(f"{batch}-{number}", tenant=tenant) as run:
            served.append(run.release.id)
            if scores:
                run.score(scores[run.release.id])
            if run.release.id in failing:
                raise RuntimeError("the model lost its way")
    return served


def watch(project):
    return project.json("watch", "--once")["canary"]


def count_events(project, kind):
    return project.sql("SELECT count(*) FROM events WHERE kind = :kind", kind=kind)[0][0]


def test_each_kind_of_scope_picks_its_work_and_a_run_keeps_its_side(project):
    agent = canary(project, "--tenant", "acme", "--worker", "edge", "--workspace", "blue")
    assert work(agent, "tenants", 2, failing=["r1"], tenants=["acme", "other"]) == ["r2", "r1"]
    edge = project.connect(name="edge")
    assert work(edge, "edge", 1) == ["r2"]
    assert work(project.connect(environment={"workspace": "blue"}), "blue", 1) == ["r2"]

    with edge.run("tenants-1") as retried:
        assert retried.release.id == "r1"


def test_a_ramp_advances_step_by_step_and_keeps_its_waivers(project):
    agent = canary(project, "--ramp", "40,60,100")
    project.set_policy(canary=WIDE_MARGINS)
    assert watch(project)["verdict"] == "inconclusive"

    assert set(work(agent, "first")) == {"r1", "r2"}
    assert "ready for 60%" in project.cli("status").stdout
    assert watch(project)["action"] == "widened"
    assert watch(project)["action"] == "watching"
    report = project.json("status")["verdict"]
    assert (report["scope"]["percent"], report["measures"][0]["canary_count"]) == (60, 0)

    work(agent, "second")
    assert watch(project)["action"] == "promoted"
    assert project.json("status")["stages"] == {"r1": "retired", "r2": "active"}
    assert count_events(project, "canary_verdict") == 2


def test_two_watchers_revoke_a_worse_canary_once(project):
    agent = canary(project, "--ramp", "50,100")
    work(agent, "batch", failing=["r2"])
    report = project.json("status")["verdict"]
    assert report["verdict"] == report["trend"][-1]["verdict"] == "worse"

    with closing(open_backend(AGENT, project.database_url)) as backend, ThreadPoolExecutor(4) as pool:
        rounds = list(pool.map(watch_step, [backend] * 4))

    assert [watched.canary.action for watched in rounds if watched.canary] == ["revoked"]
    assert (count_events(project, "rolled_back"), count_events(project, "canary_verdict")) == (1, 1)
    assert project.json("release", "show", "r2")["revoked"]
    assert set(work(agent, "after", 10)) == {"r1"}


def test_a_revoked_canarys_unreadable_work_is_parked(project):
    project.ship("one")
    project.record_eval(project.create("two", contract={"state": {"writes": 2, "reads": [1, 2]}}))
    promote(project, "r2", "--tenant", "acme")
    agent = project.connect()
    with suppress(RuntimeError), agent.run("half-done", tenant="acme") as run:
        run.save({"done": 1})
        raise RuntimeError
    work(agent, "batch", failing=["r2"], tenants=["acme", "other"])

    assert "20 unfinished runs to be replanned, 1 parked" in watch(project)["detail"]
    assert (project.run_status("half-done"), project.run_status("batch-0")) == ("PARKED", "REPLAN_REQUIRED")


def test_promoting_a_canary_again_keeps_its_step_and_shows_its_verdict(project):
    work(canary(project, "--percent", "50"), "batch", failing=["r2"])
    printed = promote(project, "r2", "--percent", "50").stdout
    assert "already the canary" in printed
    assert "worse on failed runs" in printed
    assert project.json("status")["verdict"]["verdict"] == "worse"


def test_a_ramp_waits_out_an_outage_a_halt_and_a_failed_gate(project):
    agent = canary(project, "--tenant", "acme", "--ramp", "100")
    project.set_policy(canary={"failed_margin": 1, "unknown_margin": 1})
    assert watch(project)["action"] == "watching"
    work(agent, "outage", 2, failing=["r1", "r2"], tenants=["acme", "other"])
    assert "most of the canary's runs fail" in watch(project)["detail"]

    work(agent, "recovered", 4, tenants=["acme", "other"])
    project.cli("halt", "--reason", "a test")
    assert "halted" in watch(project)["detail"]
    project.cli("resume")

    project.record_eval("r2", passing=False)
    assert [check["name"] for check in watch(project)["checks"]] == ["eval"]
    assert "can't take its next step: eval" in project.cli("status").stdout
    project.record_eval("r2")
    assert watch(project)["action"] == "promoted"


def test_low_scores_revoke_a_canary_whose_runs_all_finish(project):
    agent = canary(project, "--percent", "50")
    work(agent, "batch", scores={"r1": 0.95, "r2": 0.2})
    assert "worse on mean score" in watch(project)["detail"]


def test_a_dead_worker_and_a_lost_answer_count_and_watch_reconciles(project, provider):
    agent = canary(project, "--tenant", "acme")
    provider.script.append("lose")
    with agent.run("lost", tenant="acme") as run:
        assert failure(run, "launch", cases("c-1")).outcome == "UNKNOWN"
    worker = project.spawn("with agent.run('dies', tenant='acme'):\n print('in'); input()", BACKSTAY_LEASE="0.3")
    worker.stdout.readline()
    worker.kill()

    assert [answer["outcome"] for answer in project.json("watch", "--once")["settled"]] == ["SUCCEEDED"]
    wait_until(
        lambda: [measure["canary"] for measure in project.json("status")["verdict"]["measures"][:2]] == [0.5, 0.5]
    )
    assert len(provider.requests) == 1


@pytest.mark.parametrize("store_kind", ["sqlite"])
def test_a_provider_that_cannot_tell_is_not_asked_again_at_once(project, provider, monkeypatch):
    project.ship()
    provider.script.append("lose")
    with project.connect().run("lost") as run:
        failure(run, "launch", cases("c-1"))
    asked, backoff = [], Backoff()
    monkeypatch.setattr(provider, "find", lambda request: asked.append(request) or (400, {"error": "down"}))

    with closing(open_backend(AGENT, project.database_url)) as backend:
        assert [watch_step(backend, backoff).unknown for _ in range(3)] == [1, 1, 1]
    assert len(asked) == 1


@pytest.mark.parametrize("store_kind", ["sqlite"])
def test_a_canary_that_makes_no_sense_is_refused(project):
    canary(project, "--percent", "5")
    r3 = project.create("three")
    for scope in (
        ["--to", "canary"],
        ["--ramp", "25,5"],
        ["--ramp", "5,x"],
        ["--percent", "100"],
        ["--percent", "nan"],
    ):
        project.cli("promote", r3, *scope, status=2)
    assert "one at a time" in project.json("promote", r3, "--percent", "5", status=1)["message"]
    assert "is active" in project.json("promote", "r1", "--percent", "5", status=1)["message"]


def test_a_crash_counts_against_a_canary_after_its_retry_succeeds(project):
    agent = canary(project, "--tenant", "acme")
    project.crash(
        "with agent.run('night', tenant='acme') as run: run.call('launch', {'case_ids': []})", "before_request"
    )
    with agent.run("night"):
        pass

    assert project.sql("SELECT failed FROM runs") == [(1,)]
