"""Rolling back: the plan, its refusals, and what happens to work in flight."""

import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import backstay
from backstay.client import open_backend
from backstay.control.rollback import procedure as rolling
from backstay.control.rollback.plan import RollbackRequest, choose_target
from backstay.store.sqlite import SqliteConnection
from tests.support.project import AGENT, MODEL, cases
from tests.support.versions import (
    BOTH_STORES,
    ONE_STORE,
    OVER_HTTP,
    V1,
    active,
    everything,
    save,
    ship_two_versions,
    ship_with_reader,
)

WORSE = ("--reason", "it got worse")


@pytest.fixture
def backend(project):
    backend = open_backend(AGENT, project.database_url)
    yield backend
    backend.close()


def before_each_switch(monkeypatch, write):
    """Runs `write` after the long look at the records, just before the lock is taken."""
    make_plan, writes = rolling.make_plan, [write]

    def late(*args):
        plan = make_plan(*args)
        if writes:
            writes.pop()()
        return plan

    monkeypatch.setattr(rolling, "make_plan", late)


def test_b5_the_plan_says_what_changes_and_what_stands(project, provider, monkeypatch):
    monkeypatch.setenv("CLUSTER_TOKEN", "a-production-key")
    project.ship(launch={"credentials": {"CLUSTER_TOKEN": ["jobs.write"]}})
    project.write("cluster.py", (project.root / "cluster.py").read_text() + "\n# r2\n")
    project.ship("Re-run everything.", model={"id": "anthropic/claude-haiku-4-5-20251001"}, sampling={"temperature": 1})
    agent = project.connect()
    with agent.run("night") as run:
        for number in range(40):
            run.call("launch", cases(f"c-{number}"))
    agent.submit("queued", {})
    monkeypatch.delenv("CLUSTER_TOKEN")
    monkeypatch.setattr(subprocess, "Popen", lambda *args, **options: pytest.fail("it started a process"))

    before = everything(project)
    plan = project.json("rollback", "--dry-run")
    assert everything(project) == before
    assert (plan["target"], plan["allowed"], plan["applied"]) == ("r1", True, False)
    assert plan["changes"] == ["model", "sampling", "prompts.system", "tools.launch"]
    assert plan["effects"] == [
        {"release": "r2", "tool": "launch", "count": 40, "reversible": True, "owner": "eval-infra"}
    ]
    assert plan["runs"] == [{"release": "r2", "status": "QUEUED", "count": 1, "becomes": "replanned"}]

    said = project.cli("rollback", *WORSE).output
    assert "40 effects still stand" in said
    assert "0 of 1 live worker can serve r1" in said
    with pytest.raises(backstay.Refused, match=r"tools\.launch"), agent.run("next"):
        pass
    assert len(provider.jobs) == 40


@pytest.mark.parametrize(
    ("way", "status", "release"),
    [("--in-flight=drain", "QUEUED", "r2"), ("--in-flight=cancel", "CANCELLED", None), ("--park", "PARKED", None)],
)
@BOTH_STORES
def test_a6_queued_work_is_never_run_in_a_form_that_the_target_cannot_read(project, way, status, release):
    agent = ship_two_versions(project, "queue")
    agent.submit("job", {"finished": []})
    assert "the payload of run job" in project.cli("rollback", *WORSE, status=1).output

    project.cli("rollback", way, *WORSE)
    assert (active(project), project.run_status("job")) == ("r1", status)
    if release:
        with agent.run("job") as run:
            assert (run.release.id, run.payload) == (release, {"finished": []})
    else:
        with pytest.raises(backstay.Refused), agent.run("job"):
            pass


@BOTH_STORES
def test_a6_readable_queued_work_is_replanned(project):
    project.ship()
    project.ship("Worse.")
    agent = project.connect()
    agent.submit("job", {"suite": "x"})
    project.cli("rollback", *WORSE)
    assert project.run_status("job") == "REPLAN_REQUIRED"
    with agent.run("job") as run:
        assert (run.release.id, run.payload) == ("r1", {"suite": "x"})


@BOTH_STORES
def test_a7_a_refusal_names_a_record_and_each_way_and_parked_work_comes_back(project):
    agent = ship_two_versions(project)
    save(agent, "night", {"finished": ["a"]})
    project.cli("state", "snapshot")
    before = everything(project)
    said = project.cli("rollback", *WORSE, status=1).output
    assert everything(project) == before
    for part in ("run night", "version 2", "--park", "--in-flight drain", "state restore s1", "bridge add", "halt"):
        assert part in said
    project.cli("rollback", "--dry-run", status=1)

    assert project.json("rollback", "--park", *WORSE)["parked"] == 1
    assert "version 2" in project.cli("runs", "unpark", "night", status=1).output
    project.cli("rollback", "r2", "--waive", "revoked", *WORSE)
    assert project.json("runs", "unpark", "--all")["runs"] == ["night"]
    with agent.run("night") as run:
        assert run.load() == {"finished": ["a"]}


@ONE_STORE
def test_a_run_that_outlasts_its_drain_is_refused_and_has_a_way_forward(project):
    agent = ship_two_versions(project)
    agent.submit("night")
    assert "while it drains, r2 writes" in project.cli("rollback", "--in-flight", "drain", *WORSE).output
    save(agent, "night", {"finished": ["a"]})
    project.cli("retire", "r2")
    with pytest.raises(backstay.Refused, match="state reset night"), agent.run("night"):
        pass
    project.cli("state", "reset", "night", *WORSE)
    with agent.run("night") as run:
        assert (run.release.id, run.load()) == ("r1", None)


@BOTH_STORES
def test_a7_the_state_of_a_finished_run_counts_since_it_may_be_continued(project):
    agent = ship_two_versions(project)
    save(agent, "chat", {"finished": []}, finish=True)
    assert "run chat" in project.cli("rollback", *WORSE, status=1).output
    drain = ("rollback", "--in-flight", "drain", "--dry-run")
    assert "will refuse to continue them" in project.cli(*drain).output
    save(agent, "chat", {"finished": ["a"]}, finish=True, again="continue")
    project.cli(*drain, status=1)
    project.cli("rollback", "--park", *WORSE)
    assert project.run_status("chat") == "PARKED"
    project.cli("state", "reset", "chat", *WORSE)
    project.cli("runs", "unpark", "chat")
    assert project.run_status("chat") == "FINISHED"


@ONE_STORE
def test_a6_work_that_is_done_is_in_no_queue(project):
    agent = ship_two_versions(project, "queue")
    agent.submit("job", {"finished": []})
    with agent.run("job"):
        pass
    project.cli("halt", *WORSE)
    assert "backstay resume" in project.cli("rollback", *WORSE).output


@OVER_HTTP
def test_what_the_rollback_left_out_is_refused_at_entry_by_schema_and_by_reader(project):
    project.write("reading.py", "def read(state):\n    assert state['done'] >= 0, 'negative'\n")
    project.ship(contract={"state": {"schema": V1, "reader": "reading:read"}})
    project.ship("No contract.")
    agent = project.connect()
    for run_id, state in {"schema": {"done": "two"}, "reader": {"done": -1}, "good": {"done": 2}}.items():
        save(agent, run_id, state, finish=True)
    project.cli("rollback", "--in-flight", "drain", *WORSE)
    before = everything(project)
    for run_id, why in {"schema": 'is not of type "integer"', "reader": "negative"}.items():
        with pytest.raises(backstay.Refused, match=why), agent.run(run_id, again="continue"):
            pass
    assert everything(project) == before
    with agent.run("good", again="continue") as run:
        assert run.load() == {"done": 2}


def test_d9_the_version_matches_but_the_old_code_fails(project):
    project.write("reading.py", "def read(state):\n    return state.pop('done') + 1\n")
    project.ship(contract={"state": {"reader": "reading:read"}})
    project.ship("Keep a list.")
    agent = project.connect()
    save(agent, "fine", {"done": 1})
    save(agent, "night", {"done": ["a"]})
    before = everything(project)
    said = project.cli("rollback", *WORSE, status=1).output
    assert "can't read 1 record" in said
    assert "run night" in said
    assert "TypeError" in said
    assert everything(project) == before


@BOTH_STORES
def test_d15_a_retired_model_is_refused_and_the_next_good_target_offered(project):
    project.ship("First.")
    project.ship("Second.", model={"id": MODEL, "retires": "2090-01-01"})
    project.ship("Third.")
    project.sql("UPDATE releases SET spec = replace(spec, '2090-01-01', '2020-01-01')")
    refusal = project.json("rollback", *WORSE, status=1)
    assert "retired on 2020-01-01" in refusal["message"]
    assert refusal["details"]["alternative"] == "r1"
    assert "backstay rollback r1" in refusal["hint"]
    assert active(project) == "r3"


@ONE_STORE
def test_the_target_must_be_known_good_and_within_todays_policy(project):
    project.ship("First.", launch={"destinations": ["old.example.com"]})
    project.ship("Second.")
    project.ship("Third.")
    project.record_eval("r2", passing=False)
    plan = project.json("rollback", "--dry-run")
    assert (plan["target"], plan["passed_over"][0][:3]) == ("r1", "r2:")
    project.set_policy(destinations=["new.example.com"])
    assert "old.example.com" in project.cli("rollback", *WORSE, status=1).output
    project.cli("rollback", "r2", *WORSE, status=1)
    project.cli("rollback", "r2", "--waive", "eval", *WORSE)
    assert active(project) == "r2"


@ONE_STORE
def test_with_no_target_it_ends_the_canary(project):
    project.ship("First.")
    project.ship("Second.")
    project.record_eval(project.create("Third."))
    project.cli("promote", "r3", "--to", "canary", "--tenant", "acme", "--waive", "probe", "--reason", "a test")
    project.record_eval("r2", passing=False)
    plan = project.json("rollback", *WORSE)
    assert (plan["target"], plan["revoked"], plan["changes"]) == ("r2", ["r3"], ["prompts.system"])


@BOTH_STORES
def test_two_operators_go_back_one_step(project, backend, monkeypatch):
    for prompt in ("First.", "Second.", "Third."):
        project.ship(prompt)
    choice = backend.call(choose_target, RollbackRequest())
    assert rolling.roll_back(backend, RollbackRequest(), "first").applied
    assert not backend.call(rolling.apply_rollback, RollbackRequest(), choice, "chose before it landed").applied
    assert not rolling.roll_back(backend, RollbackRequest(), "typed before it landed", asked_ago=60).applied
    monkeypatch.setenv("BACKSTAY_ACTOR", "someone else")
    other = open_backend(AGENT, project.database_url)
    with pytest.raises(backstay.Refused, match=r"rolled back to r2(.|\n)*`backstay rollback r1 "):
        rolling.roll_back(other, RollbackRequest(), "a moment later")
    other.close()
    assert active(project) == "r2"
    assert rolling.roll_back(backend, RollbackRequest(), "still bad").target == "r1"
    with pytest.raises(backstay.Refused, match="meanwhile"):
        backend.call(rolling.apply_rollback, RollbackRequest(), choice, "much too late")


@pytest.mark.parametrize("ship", [ship_two_versions, ship_with_reader])
@BOTH_STORES
def test_state_written_between_check_and_switch_does_not_slip_through(project, backend, monkeypatch, ship):
    agent = ship(project)
    monkeypatch.setattr(rolling, "_SAVES_WAIT_SECONDS", 0)
    before_each_switch(monkeypatch, lambda: save(agent, "late", {"finished": []}))
    with pytest.raises(backstay.Refused, match=r"1 record.*\n.*run late"):
        rolling.roll_back(backend, RollbackRequest(), "worse")
    assert (active(project), project.run_status("late")) == ("r2", "INTERRUPTED")


def test_saves_wait_for_the_last_check_and_a_refusal_loses_none(project, backend):
    project.ship()
    agent = project.connect()
    backend.call(rolling.make_saves_wait, True)
    with ThreadPoolExecutor() as pool:
        writes = [pool.submit(save, agent, "night", {"done": 1}), pool.submit(agent.submit, "job", {})]
        assert not wait(writes, timeout=0.3).done
        backend.call(rolling.make_saves_wait, False)
    assert project.json("state", "show", "night")["state"] == {"done": 1}
    assert project.run_status("job") == "QUEUED"


@ONE_STORE
def test_neither_a_rollback_nor_status_reads_every_effect(project, monkeypatch):
    ship_two_versions(project)
    query, plans = SqliteConnection.query, set()

    def explained(self, sql, params):
        plans.update((row[3], sql) for row in query(self, f"EXPLAIN QUERY PLAN {sql}", params))
        return query(self, sql, params)

    monkeypatch.setattr(SqliteConnection, "query", explained)
    for command in (["halt", *WORSE], ["rollback", *WORSE], ["status"]):
        project.cli(*command)
    assert any("intents_open" in plan for plan, _ in plans)
    assert [sql for plan, sql in plans if re.search(r"(intents|runs) USING PRIMARY KEY \(agent=\?\)", plan)] == []


@BOTH_STORES
def test_a_rollback_lands_among_saving_threads_and_stops_them(project, backend):
    agent = ship_with_reader(project)
    started, refused = threading.Barrier(4), []

    def work(name):
        try:
            with agent.run(name) as run:
                started.wait()
                while True:
                    run.save({"done": 1})
        except backstay.Refused:
            refused.append(name)

    threads = [threading.Thread(target=work, args=[name], daemon=True) for name in "abc"]
    for thread in threads:
        thread.start()
    started.wait()
    plan = rolling.roll_back(backend, RollbackRequest(), "worse")
    for thread in threads:
        thread.join(30)
    assert (plan.applied, plan.parked, sorted(refused)) == (True, 0, ["a", "b", "c"])


@ONE_STORE
def test_the_plan_warns_of_a_runtime_credential_that_no_worker_has(project, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setenv("REPLICA", "a-production-key")
        project.ship(runtime={"credentials": ["REPLICA"]})
    project.ship("Second.")
    save(project.connect(), "night", {})
    assert "no live worker has said that it has REPLICA" in project.cli("rollback", "--dry-run").output
