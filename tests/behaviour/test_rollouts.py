"""Two releases with different code serve at once, while workers are replaced."""

from contextlib import suppress
from unittest.mock import patch
from uuid import uuid4

import pytest

import backstay
from backstay.control import rollouts
from backstay.control.leases import renew_lease
from backstay.control.rollback.plan import RollbackRequest, choose_target
from backstay.control.rollback.procedure import apply_rollback
from backstay.core.workers import Attestation
from backstay.engine import runs
from backstay.runtime.remote_calls import begin_call, end_call
from tests.support.editions import NO_PROBES, edition, promote, stages, start_rollout
from tests.support.project import cases, failure, schema, wait_until
from tests.support.versions import BOTH_STORES, ONE_STORE, Interruption

SECOND_FORMAT = {"state": {"writes": 2, "reads": [1, 2]}}


def turn(agent, chat="chat", message=None):
    """One turn that makes a call and saves. Returns its release."""
    with agent.run(chat, message=message or uuid4().hex) as run:
        run.call("launch", cases(chat))
        run.save({"turns": (run.load() or {"turns": 0})["turns"] + 1})
        assert run.release.prompts["system"] == {"r1": "one", "r2": "two", "r3": "three"}[run.release.id]
        return run.release.id


def break_off(agent, chat, *, after_a_call):
    with suppress(Interruption), agent.run(chat, message="m1") as run:
        if after_a_call:
            run.call("launch", cases(chat))
        raise Interruption


def refusal(agent, chat="chat", message=None):
    with pytest.raises(backstay.Refused) as raised:
        turn(agent, chat, message)
    return raised.value.details["release"], raised.value.details["cause"]


def roll_back(project, *options, status=0):
    return project.json("rollback", "--reason", "a test", *options, status=status)


def test_a_chat_moves_both_ways_until_the_last_old_worker_has_gone(project, provider):
    old, new = start_rollout(project)
    project.cli("release", "label", "r2", "image=agent:2")

    assert [turn(agent) for agent in (old, new, old, new)] == ["r1", "r2", "r1", "r2"]

    assert len(provider.requests) == 4
    assert project.sql("SELECT body FROM states") == [('{"turns":4}',)]
    shown = project.cli("status").stdout
    assert all(text in shown for text in ("1 of 2 workers on r2", "1 worker of r1 to stop (old)", "image agent:2"))
    assert project.json("status")["attention"] == []
    old.close()
    assert (stages(project), project.json("status")["rollout"]) == ({"r1": "retired", "r2": "active"}, None)
    assert not old.ready()
    project.cli("ledger", "verify")


def test_a_rollback_goes_ahead_if_the_rollout_ends_by_itself_meanwhile(project):
    old, new = start_rollout(project)
    backend, request = new.worker.backend, RollbackRequest()
    choice = backend.call(choose_target, request)
    old.close()
    assert stages(project) == {"r1": "retired", "r2": "active"}

    assert backend.call(apply_rollback, request, choice, "a test").applied

    assert stages(project) == {"r1": "active", "r2": "retired"}


@BOTH_STORES
def test_a_move_between_releases_takes_no_lock(project):
    old, new = start_rollout(project)
    for agent in (old, new):
        turn(agent, "warm-up")
    new.submit("job", {"n": 1})

    with patch.object(runs, "_enter_under_lock", side_effect=AssertionError("the statement missed")):
        assert [turn(agent) for agent in (old, new, old, old)] == ["r1", "r2", "r1", "r1"]
        with old.run("job") as run:
            assert (run.release.id, run.payload) == ("r1", {"n": 1})


def test_a_turn_that_has_made_a_call_stays_with_its_release(project, provider):
    old, new = start_rollout(project)
    break_off(old, "called", after_a_call=True)
    break_off(old, "idle", after_a_call=False)
    break_off(old, "abandoned", after_a_call=True)

    assert refusal(new, "called", "m1") == ("r1", "turn")
    assert [turn(old, "called", "m1"), turn(new, "idle", "m1"), turn(new, "abandoned", "m2")] == ["r1", "r2", "r2"]

    assert [sent["args"]["case_ids"] for sent in provider.requests].count(["called"]) == 1
    assert project.json("status")["refused"] == {"r1": 1}


def test_state_that_the_old_release_cannot_read_is_warned_of_refused_and_counted(project):
    old, new = start_rollout(project, contract=SECOND_FORMAT)
    [warning] = [check for check in promote(project, "r2")["checks"] if check["name"] == "side by side"]
    assert "a worker of r1 will refuse" in warning["detail"]
    assert [turn(old), turn(new)] == ["r1", "r2"]

    assert [refusal(old), refusal(old)] == [("r1", "state")] * 2

    assert project.sql("SELECT release, came_from, turns FROM failed_turns") == [("r1", "r2", 2)]
    assert "can't read" in roll_back(project, "--rolling", status=1)["message"]
    assert turn(new) == "r2"


@ONE_STORE
def test_a_submitter_labels_work_with_the_release_whose_format_it_writes(project):
    queue = {"writes": 2, "reads": [1, 2], "schema": schema({"ids": {}}, ["ids"])}
    old, new = start_rollout(project, contract={"queue": queue})

    assert (old.submit("a", {"id": 1}).release, new.submit("b", {"ids": [1]}).release) == ("r1", "r2")

    with new.run("a") as run:
        assert (run.release.id, run.payload) == ("r2", {"id": 1})
    with pytest.raises(backstay.Refused, match="r1 can't read"), old.run("b"):
        pass


def test_unpromoted_code_is_not_ready_and_serves_nothing_until_it_is_promoted(project, provider):
    one, two = edition(project, "one"), edition(project, "two")
    assert "no release is active" in one.cli("ready", status=1).stdout
    promote(project, "r1")
    assert "edition.txt differs" in two.cli("ready", status=1).stdout
    assert one.json("ready")["releases"] == ["r1"]
    old, new = one.connect(name="old"), two.connect(name="new")

    assert (old.ready(), new.ready(), refusal(new)) == (True, False, ("r1", "code"))
    assert provider.requests == []
    assert "a worker named new can't serve r1" in one.cli("ready", "--worker", "new", status=1).stdout
    assert "no live release has the code of 1 worker (new)" in project.cli("status").stdout

    promote(project, "r2")
    assert [project.json("ready", "--worker", name)["releases"] for name in ("old", "new")] == [["r1"], ["r2"]]
    assert (old.ready(), new.ready(), turn(new)) == (True, True, "r2")


@ONE_STORE
def test_a_worker_that_has_not_heard_of_a_new_file_is_not_cut_off(project):
    one = edition(project, "one")
    promote(project, "r1")
    old = one.connect()
    project.write("added.txt", "new")
    project.record_eval(project.create("two", files=["edition.txt", "added.txt"]))

    assert promote(project, "r2")["outgoing"] == {"r1": 1}
    assert turn(old) == "r1"


@ONE_STORE
def test_a_change_that_every_worker_can_serve_needs_no_rollout(project):
    old = edition(project, "one").connect()
    promote(project, "r1")
    assert old.ready()
    project.record_eval(project.create("two", files=["edition.txt"]))

    assert promote(project, "r2")["outgoing"] == {}
    assert (old.ready(), turn(old), stages(project)["r1"]) == (True, "r2", "retired")


@pytest.mark.parametrize("way", ["waiver", "retire", "deadline"])
def test_a_cut_over_stops_the_old_release_at_once(project, provider, way):
    old, new = start_rollout(project)
    with old.run("chat", message="m1") as run:
        planned = run.plan("launch", cases("c-1"))
        if way == "waiver":
            assert promote(project, "r2", "--waive", "workers")["superseded"] == {"r1": 1}
        elif way == "retire":
            project.cli("retire", "r1")
        else:
            project.sql("UPDATE releases SET drain_until = {now} WHERE id = 'r1'")
            assert project.json("watch", "--once")["retired"] == ["r1"]
        assert planned.dispatch().outcome == "STALE"

    assert provider.requests == []
    assert (old.ready(), refusal(old), turn(new, message="m1")) == (False, ("r2", "code"), "r2")


@ONE_STORE
def test_waiving_workers_starts_no_rollout_and_is_on_the_record(project):
    one, two = edition(project, "one"), edition(project, "two")
    promote(project, "r1")
    one.connect(), two.connect()

    [check] = [each for each in promote(project, "r2", "--waive", "workers")["checks"] if each["name"] == "workers"]

    assert (check["status"], stages(project)["r1"]) == ("waived", "retired")
    assert "1 of 2 workers can't serve it, and will refuse every turn" in check["detail"]


@BOTH_STORES
def test_a_rollout_outlasts_a_restart_of_old_code_and_leases_that_lapsed_in_an_outage(project, monkeypatch):
    one, two = edition(project, "one"), edition(project, "two")
    promote(project, "r1")
    old = one.connect()
    promote(project, "r2")
    old.close()
    assert "a worker of r2 to start" in project.cli("status").stdout
    old, new = one.connect(), two.connect()

    for _ in range(2):
        project.sql("UPDATE workers SET expires_at = {now}")
        new.worker.catch_up()
        assert "in case a worker of r1 comes back" in project.cli("status").stdout
        old.worker.catch_up()
        assert turn(old) == "r1"

    monkeypatch.setattr(rollouts, "RETURN_SECONDS", 0.05)
    project.sql("UPDATE workers SET expires_at = {now} WHERE release = 'r1'")
    wait_until(lambda: stages(project)["r1"] == "retired")


@ONE_STORE
def test_an_old_worker_stays_ready_and_takes_turns_while_the_store_is_down(project):
    old, _ = start_rollout(project)
    turn(old)
    with patch.object(old.worker.backend, "call", side_effect=backstay.StoreUnavailable("it is down")):
        assert old.ready()
        with old.run("chat", message="offline") as run:
            assert (run.release.id, failure(run, "launch", cases("c-1")).outcome) == ("r1", "BLOCKED")


@ONE_STORE
@pytest.mark.parametrize(("mode", "status"), [("drain", "REPLAN_REQUIRED"), ("cancel", "CANCELLED")])
def test_runs_that_are_to_drain_or_be_cancelled_are_not_handed_over(project, mode, status):
    one, two = edition(project, "one"), edition(project, "two", contract={"in_flight": mode})
    promote(project, "r1")
    old = one.connect()
    old.submit("job", {})
    promote(project, "r2")
    new = two.connect()
    assert [turn(old), turn(new)] == ["r1", "r2"]
    with pytest.raises(backstay.Refused, match="can't serve r1"), new.run("job"):
        pass

    old.close()
    assert ("1 run of r1 to drain" in project.cli("status").stdout) == (mode == "drain")
    project.sql("UPDATE releases SET drain_until = {now} WHERE id = 'r1'")
    assert (stages(project)["r1"], project.run_status("job")) == ("retired", status)


def test_a_stalled_rollout_is_named_and_ended_like_a_canary(project):
    old, new = start_rollout(project)
    project.record_eval("r1", passing=False)
    project.cli("release", "label", "r1", "image=agent:1")
    project.sql("UPDATE releases SET drain_until = {now} + 60 WHERE id = 'r1'")
    with patch.object(rollouts, "_STALLED_SECONDS", 0):
        assert "still waits for 1 worker of r1" in project.json("status")["attention"][0]["problem"]
    shown = project.cli("rollback", "--dry-run").stdout
    assert all(text in shown for text in ("1 will refuse every turn", "Deploy image agent:1"))

    with new.run("chat", message="m1") as run:
        plan = roll_back(project)
        assert failure(run, "launch", cases("c-1")).outcome == "STALE"

    assert (plan["target"], plan["refusing"], plan["outgoing"]) == ("r1", 1, {})
    assert (old.ready(), new.ready(), turn(old)) == (True, False, "r1")


def test_a_rolling_rollback_refuses_nobody_and_can_be_finished_at_once(project):
    old, new = start_rollout(project)
    old.close()
    assert stages(project)["r1"] == "retired"

    plan = roll_back(project, "--rolling")

    assert (plan["target"], plan["refusing"], plan["outgoing"]) == ("r1", 0, {"r2": 1})
    assert (new.ready(), turn(new), project.json("status")["rollout"]["backwards"]) == (True, "r2", True)
    assert project.json("release", "show", "r2")["revoked"]
    assert "under way" in roll_back(project, "--rolling")["done_already"]
    assert "went on serving and still do" in project.cli("report", "r2").stdout
    assert roll_back(project)["revoked"] == ["r2"]
    assert "went on serving until" in project.cli("report", "r2").stdout
    assert (stages(project), new.ready()) == ({"r1": "active", "r2": "retired"}, False)
    project.cli("ledger", "verify")


@ONE_STORE
def test_a_third_release_joins_a_rollout_and_a_canary_waits(project):
    old, new = start_rollout(project)
    three = edition(project, "three")
    assert "still rolling out" in promote(project, "r3", "--percent", "5", status=1)["message"]

    assert promote(project, "r3")["outgoing"] == {"r1": 1, "r2": 1}

    assert [turn(agent) for agent in (old, three.connect(), new, old)] == ["r1", "r3", "r2", "r1"]
    new.close()
    assert stages(project) == {"r1": "outgoing", "r2": "retired", "r3": "active"}


@ONE_STORE
def test_shipping_again_during_a_rollout_changes_nothing(project):
    one = edition(project, "one")
    assert project.json("ship", *NO_PROBES, "--label", "commit=aaa")["status"] == "promoted"
    one.connect()
    edition(project, "two")
    assert "rolling out" in project.cli("ship", *NO_PROBES, "--label", "commit=bbb").stdout
    before = project.sql("SELECT * FROM releases ORDER BY id")

    assert project.json("ship", *NO_PROBES, "--label", "commit=bbb")["status"] == "unchanged"
    assert one.json("ship", *NO_PROBES, "--label", "commit=aaa", status=1)["status"] == "refused"
    assert project.sql("SELECT * FROM releases ORDER BY id") == before
    roll_back(project, "--rolling")
    assert project.json("ship", *NO_PROBES, "--label", "commit=bbb", status=1)["status"] == "refused"


def start_canary(project, **manifest):
    one, two = edition(project, "one"), edition(project, "two", **manifest)
    promote(project, "r1")
    old = one.connect()
    promote(project, "r2", "--percent", "1")
    return old, two.connect()


def failed_shares(project):
    measure = project.json("status")["verdict"]["measures"][0]
    return measure["canary"], measure["active"]


def test_a_canary_with_other_code_gets_the_work_of_its_workers(project):
    old, new = start_canary(project)

    assert [turn(agent, f"chat-{n}") for n, agent in enumerate((old, old, old, new))] == ["r1", "r1", "r1", "r2"]

    assert "25% of runs; 1 of 2 workers can serve it" in project.cli("status").stdout
    assert [turn(old, "chat-3"), turn(new, "chat-3")] == ["r1", "r2"]
    assert roll_back(project, "--rolling")["outgoing"] == {"r2": 1}
    assert turn(new) == "r2"


@BOTH_STORES
def test_a_canary_answers_for_a_failed_turn_that_moved_and_for_state_that_only_it_reads(project):
    old, new = start_canary(project, contract=SECOND_FORMAT)
    break_off(new, "retried", after_a_call=False)
    assert turn(old, "retried", "m1") == "r1"
    assert failed_shares(project) == (1, 0)

    turn(new)
    assert refusal(old) == ("r1", "state")
    assert failed_shares(project) == (pytest.approx(2 / 3), 0)


@ONE_STORE
def test_a_canary_whose_workers_cannot_load_it_is_revoked_for_their_refusals(project):
    one = edition(project, "one")
    project.write("gpu.py", "import os\nassert 'NO_DRIVER' not in os.environ\ndef scale(): ...")
    two = edition(project, "two", tools={"scale": {"python": "gpu:scale", "schema": {"type": "object"}}})
    promote(project, "r1")
    promote(project, "r2", "--percent", "1")
    old = one.connect()
    with patch.dict("os.environ", NO_DRIVER="1"):
        broken = two.connect()
        for number in range(15):
            turn(old, f"served-{number}")
            refusal(broken, f"refused-{number}")
        assert not broken.ready()

    assert project.sql("SELECT DISTINCT release, cause FROM failed_turns") == [("r2", "load")]
    assert project.json("watch", "--once")["canary"]["action"] == "revoked"


def test_a_caller_in_another_language_is_rolled_out_by_its_lease(project):
    edition(project, "one"), edition(project, "two"), edition(project, "three")
    promote(project, "r1")
    backend = project.connect(worker=False).worker.backend
    backend.call(renew_lease, "node-1", "web", 30, "r1", Attestation())
    assert promote(project, "r2")["outgoing"] == {"r1": 1}

    def call(release):
        begun = backend.call(begin_call, call := uuid4().hex, "chat", "launch", cases("c-1"), release=release)
        backend.call(end_call, call, "SUCCEEDED", begun.intent_id)
        return begun.outcome

    assert [call(release) for release in ("r1", "r2", "r1", None, "r3")] == [*["SENDING"] * 4, "STALE"]
    assert project.sql("SELECT release FROM intents ORDER BY turn") == [("r1",), ("r2",), ("r1",), ("r2",)]
    assert project.json("status")["refused"] == {"r2": 1}
