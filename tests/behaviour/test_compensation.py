"""Undoing what a release did: once each, newest first, by its own code, whatever is killed."""

import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import backstay
from backstay.client import open_backend
from backstay.control.compensation import attempts, plan, procedure, sender
from backstay.core.calls import AttemptReport, Outcome
from backstay.core.errors import StoreUnavailable
from backstay.core.undoing import Selection
from tests.support.project import AGENT, cases, failure, schema, wait_until

UNDO = """
import os, time
import backstay
from cluster import _post

def cancel(effect):
    own = backstay.current()
    case = effect.args["case_ids"][0]
    trouble = os.environ.get("TROUBLE", "")
    if trouble in (f"refuse:{case}", f"down:{case}"):
        raise (backstay.Failed if "refuse" in trouble else backstay.NotSent)(f"no, {os.environ.get('TOKEN')}")
    if trouble == "crash":
        raise ConnectionResetError("no answer")
    _post("/cancel", {"job": effect.receipt["job"], "key": own.idempotency_key, "of": own.compensates})
    time.sleep(float(os.environ.get("SLOW", 0)) if trouble == f"slow:{case}" else 0)
    return {"token": os.environ.get("TOKEN")}

async def cancel_async(effect):
    return cancel(effect)

def lose(effect):
    if effect.args["case_ids"] != [os.environ.get("NEVER_LEAVES")]:
        cancel(effect)
    if os.environ.get("NEVER_LEAVES"):
        raise ConnectionResetError

def find_cancellation(effect):
    assert backstay.current().compensates == effect.id
    gone = _post("/cancelled", {"job": effect.receipt["job"], "key": backstay.current().idempotency_key})
    return backstay.Found(gone) if gone else backstay.Absent()

def cancel_together(effect):
    # All but the newest wait until the file GO exists, so that a test can see which are on the wire.
    case = effect.args["case_ids"][0]
    _post("/cancel", {"job": case})
    while case not in os.environ["NEWEST"].split() and not os.path.exists(os.environ["GO"]):
        time.sleep(0.01)
    _post("/cancel", {"job": "done " + case})

def broken(effect, force): ...
"""
EMAIL = {"email": {"python": "cluster:launch", "schema": schema(), "owner": "support"}}


def ship(project, compensator="undo:cancel", **manifest):
    project.write("undo.py", UNDO)
    return project.ship(launch={"compensate": compensator} | manifest.pop("launch", {}), **manifest)


def launch(project, count, tool="launch", run_id="nightly"):
    with project.connect().run(run_id) as run:
        return [run.plan(tool, cases(f"c-{n}")).dispatch().intent_id for n in range(1, count + 1)]


def cancelled(provider):
    return [request["job"] for request in provider.cancellations]


def undo(project, *args, status=0):
    return project.json("compensate", *(args or ("--release", "r1")), "--yes", status=status)


def start_undoing(project, *options):
    command = [sys.executable, "-m", "backstay", "compensate", "--release", "r1", "--yes", *options]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    project.processes.append(subprocess.Popen(command, cwd=project.root, **pipes))
    return project.processes[-1]


def test_b6_forty_launches_are_cancelled_once_by_the_releases_own_code(project, provider, monkeypatch):
    monkeypatch.setattr(plan, "PAGE_SIZE", 7)
    project.ship()
    ship(project)
    launches = launch(project, 40)
    project.cli("rollback", "--reason", "it got worse")
    project.cli("halt")
    (project.root / "undo.py").unlink()
    before = project.cli("ledger", "export").stdout

    assert project.json("compensate", "--release", "r2")["counts"] == {"to_undo": 40}
    assert project.cli("ledger", "export").stdout == before
    assert undo(project, "--release", "r2")["compensated"] == 40

    assert cancelled(provider) == [f"job-{n}" for n in range(40, 0, -1)]
    assert [request["of"] for request in provider.cancellations] == launches[::-1]
    after = project.cli("ledger", "export").stdout
    assert after.startswith(before)
    effects = project.effects()
    assert {effect["outcome"] for effect in effects} == {"SUCCEEDED"}
    assert [effect["compensated_by"] for effect in effects[:40]] == [effect["id"] for effect in effects[:39:-1]]
    assert undo(project, "--release", "r2")["compensated"] == 0
    assert project.cli("ledger", "export").stdout == after
    assert len(provider.cancellations) == 40
    project.cli("ledger", "verify")


def test_killed_in_mid_compensation_it_goes_on_and_never_resends_that_one(project, provider, monkeypatch):
    ship(project)
    launch(project, 3)
    monkeypatch.setenv("TROUBLE", "slow:c-2")
    monkeypatch.setenv("SLOW", "60")
    operator = start_undoing(project)
    wait_until(lambda: len(provider.cancellations) == 2)
    operator.kill()
    operator.wait()

    said = project.cli("compensate", "--release", "r1", "--yes", status=1).stdout

    assert cancelled(provider) == ["job-3", "job-2", "job-1"]
    [unknown] = project.effects("--outcome", "UNKNOWN")
    assert f"backstay resolve {unknown['id']}" in said
    project.cli("resolve", unknown["id"], "--as", "SUCCEEDED", "--reason", "the job is gone")
    assert undo(project)["counts"] == {"undone": 3}
    assert len(provider.cancellations) == 3
    project.cli("ledger", "verify")


def test_ctrl_c_lets_the_one_on_the_wire_finish(project, provider, monkeypatch):
    ship(project)
    launch(project, 3)
    monkeypatch.setenv("TROUBLE", "slow:c-3")
    monkeypatch.setenv("SLOW", "0.7")
    operator = start_undoing(project)
    wait_until(lambda: provider.cancellations)

    operator.send_signal(signal.SIGINT)

    assert operator.wait(30) == 1
    assert project.json("compensate", "--release", "r1")["counts"] == {"to_undo": 2, "undone": 1}


@pytest.fixture
def many(project, monkeypatch, tmp_path):
    """Fifty effects, enough for two lanes, in 25 runs. Returns the file that lets their compensators return."""
    ship(project, "undo:cancel_together")
    agent = project.connect()
    for number in range(25):
        with agent.run(f"run-{number}") as run:
            for step in "ab":
                run.call("launch", cases(f"{number}{step}"))
    monkeypatch.setenv("NEWEST", "24b")
    monkeypatch.setenv("GO", str(tmp_path / "go"))
    return tmp_path / "go"


def test_by_default_even_separate_runs_are_undone_strictly_newest_first(project, provider, many):
    many.touch()
    assert "add --parallel 8" in project.cli("compensate", "--release", "r1").stdout

    assert undo(project)["counts"] == {"undone": 50}

    newest_first = [f"{number}{step}" for number in reversed(range(25)) for step in "ba"]
    assert cancelled(provider) == [entry for case in newest_first for entry in (case, f"done {case}")]


def test_runs_are_undone_side_by_side_and_a_kill_leaves_unknown_only_what_was_on_the_wire(project, provider, many):
    operator = start_undoing(project, "--parallel", "8")
    wait_until(lambda: {"24a", "23b"} <= set(cancelled(provider)))
    operator.kill()
    operator.wait()
    many.touch()

    assert undo(project, status=1)["counts"] == {"undo_unknown": 2, "undone": 48}
    sent = cancelled(provider)
    assert len(sent) == len(set(sent))
    assert all(sent.index(f"done {number}b") < sent.index(f"{number}a") for number in range(23))
    project.cli("ledger", "verify")


def test_a_stop_records_and_reports_all_that_are_on_the_wire(project, provider, many):
    stop = threading.Event()
    with closing(open_backend(AGENT, project.database_url)) as backend, ThreadPoolExecutor() as pool:
        steps = pool.submit(list, procedure.compensate(backend, Selection("r1"), parallel=8, stop=stop))
        wait_until(lambda: {"24a", "23b"} <= set(cancelled(provider)))
        stop.set()
        many.touch()

    assert [step.kind for step in steps.result()] == ["compensated"] * 3 + ["stopped"]
    assert project.json("compensate", "--release", "r1")["counts"] == {"to_undo": 47, "undone": 3}


def test_a_second_ctrl_c_leaves_what_is_on_the_wire_unknown(project, provider, many):
    operator = start_undoing(project, "--parallel", "8")
    wait_until(lambda: {"24a", "23b"} <= set(cancelled(provider)))

    operator.send_signal(signal.SIGINT)
    operator.send_signal(signal.SIGTERM)

    assert operator.wait(30) != 0
    assert project.json("compensate", "--release", "r1")["counts"] == {"to_undo": 47, "undo_unknown": 2, "undone": 1}


def test_effects_of_one_tenant_or_one_key_wait_for_the_newer_ones(project, provider, monkeypatch, tmp_path):
    monkeypatch.setattr(sender, "EFFECTS_PER_LANE", 1)
    ship(project, "undo:cancel_together", launch={"schema": schema({"case_ids": {}, "key": {}}), "key": "{key}"})
    agent = project.connect()
    effects = [("free", None, 1), ("key-old", None, 2), ("acme-old", "acme", 3), ("key-new", None, 2)]
    for case, tenant, key in [*effects, ("acme-new", "acme", 4), ("second", None, 5), ("newest", None, 6)]:
        with agent.run(case, tenant=tenant) as run:
            effect = run.plan("launch", cases(case) | {"key": key}).dispatch().intent_id
        project.cli("free", effect, "--reason", "to use it again")
    monkeypatch.setenv("NEWEST", "newest second")
    monkeypatch.setenv("GO", str(tmp_path / "go"))

    with closing(open_backend(AGENT, project.database_url)) as backend, ThreadPoolExecutor() as pool:
        steps = pool.submit(list, procedure.compensate(backend, Selection("r1"), parallel=8))
        try:
            wait_until(lambda: "free" in cancelled(provider))
            assert {"key-old", "acme-old"}.isdisjoint(cancelled(provider))
        finally:
            (tmp_path / "go").touch()
    assert len(steps.result()) == 7

    sent = cancelled(provider)
    assert all(sent.index(f"done {name}-new") < sent.index(f"{name}-old") for name in ("key", "acme"))


@pytest.mark.parametrize("is_committed", [False, True])
def test_a_shared_commit_that_gets_no_answer_loses_and_repeats_nothing(project, provider, monkeypatch, is_committed):
    ship(project)
    launch(project, 3)
    with closing(open_backend(AGENT, project.database_url)) as backend:
        call = backend.call

        def losing_answers(operation, *args):
            if operation is attempts.advance_compensations and all(args):
                if is_committed:
                    call(operation, *args)
                raise StoreUnavailable("no answer")
            return call(operation, *args)

        monkeypatch.setattr(backend, "call", losing_answers)
        assert [step.outcome for step in procedure.compensate(backend, Selection("r1"))] == ["SUCCEEDED"] * 3

    assert cancelled(provider) == ["job-3", "job-2", "job-1"]
    assert project.json("compensate", "--release", "r1")["counts"] == {"undone": 3}


def test_two_operators_send_each_compensation_once(project, provider, monkeypatch):
    ship(project)
    launch(project, 12)
    monkeypatch.setenv("TROUBLE", "slow:c-12")
    monkeypatch.setenv("SLOW", "0.5")
    other = start_undoing(project)
    wait_until(lambda: provider.cancellations)

    assert undo(project)["counts"] == {"undone": 12}
    assert other.wait(30) == 0
    assert sorted(cancelled(provider)) == sorted(f"job-{n}" for n in range(1, 13))


def test_a_slow_compensation_is_not_given_up_on_while_its_sender_lives(project, provider, monkeypatch):
    project.ship()
    ship(project)
    launch(project, 1)
    for module in (attempts, sender, procedure):
        monkeypatch.setattr(module, "LEASE_SECONDS", 1.0)
    monkeypatch.setenv("TROUBLE", "slow:c-1")
    monkeypatch.setenv("SLOW", "1.6")

    with closing(open_backend(AGENT, project.database_url)) as backend, ThreadPoolExecutor() as pool:
        steps = pool.submit(list, procedure.compensate(backend, Selection("r2")))
        wait_until(lambda: provider.cancellations)
        project.cli("rollback", "--reason", "meanwhile")
        wait_until(lambda: project.cli("status") and steps.done())

    [step] = steps.result()
    assert [event["kind"] for event in project.json("why", step.compensation)["events"]] == ["cleared", "settled"]


def test_an_effect_stands_again_if_its_compensation_turns_out_to_have_failed(project, provider):
    ship(project)
    [effect] = launch(project, 1)
    with closing(open_backend(AGENT, project.database_url)) as backend:
        backend.call(attempts.begin_compensation, effect, "first")
        backend.call(
            attempts.end_compensation, AttemptReport("first", "first", "", Outcome.UNKNOWN, "{}", returned=False)
        )
        project.cli("resolve", "first", "--as", "SUCCEEDED", "--reason", "it seems gone")
        backend.call(attempts.end_compensation, AttemptReport("first", "first", "", Outcome.FAILED, "{}"))
    assert undo(project)["compensated"] == 0

    project.cli("resolve", "first", "--as", "FAILED", "--reason", "it was refused after all")

    assert undo(project)["compensated"] == 1
    assert cancelled(provider) == ["job-1"]
    project.cli("ledger", "verify")


def test_a_failed_compensation_is_tried_again_and_no_credential_is_kept(project, provider, monkeypatch):
    monkeypatch.setenv("TOKEN", "s3cret-value")
    ship(project, "undo:cancel_async", launch={"credentials": {"TOKEN": ["jobs.write"]}})
    launch(project, 2)
    monkeypatch.delenv("TOKEN")
    assert "TOKEN" in undo(project, status=1)["message"]
    assert len(project.effects()) == 2

    monkeypatch.setenv("TOKEN", "s3cret-value")
    monkeypatch.setenv("TROUBLE", "refuse:c-2")
    assert undo(project, status=1)["counts"] == {"undo_failed": 1, "undone": 1}
    monkeypatch.setenv("TROUBLE", "down:c-2")
    undo(project, status=1)
    monkeypatch.delenv("TROUBLE")
    assert undo(project)["counts"] == {"undone": 2}

    assert cancelled(provider) == ["job-1", "job-2"]
    [refused], [unsent] = project.effects("--outcome", "FAILED"), project.effects("--outcome", "NOT_SENT")
    assert refused["idempotency_key"] != provider.cancellations[1]["key"] == unsent["idempotency_key"]
    exported = project.cli("ledger", "export").stdout
    assert "s3cret-value" not in exported
    assert exported.count("[redacted TOKEN]") == 4


def test_unknown_effects_are_reconciled_first(project, provider):
    ship(project)
    provider.script.extend(["lose", "drop"])
    for number in (1, 2):
        with project.connect().run(f"run-{number}") as run:
            assert failure(run, "launch", cases(f"c-{number}")).outcome == "UNKNOWN"

    result = undo(project, status=1)

    assert (result["reconciled"], result["counts"]) == (1, {"unknown": 1, "undone": 1})
    assert cancelled(provider) == ["job-1"]


def test_an_unknown_compensation_is_put_to_its_own_reconciler(project, provider, monkeypatch):
    provider.cancelled = lambda asked: (200, any(asked.items() <= sent.items() for sent in provider.cancellations))
    ship(project)
    launch(project, 2)
    project.create(launch={"compensate": "undo:lose", "reconcile_compensation": "undo:find_cancellation"})
    using = ("--release", "r1", "--using", "r2")
    monkeypatch.setenv("NEVER_LEAVES", "c-1")

    assert undo(project, *using, status=1)["counts"] == {"undo_unknown": 1, "undone": 1}

    monkeypatch.delenv("NEVER_LEAVES")
    project.sql("UPDATE intents SET returned_at = returned_at - 10")
    assert "could land for another" in project.json("reconcile")[0]["detail"]
    project.sql("UPDATE intents SET returned_at = returned_at - 30")
    project.cli("watch", "--once")
    [unknown] = project.effects("--outcome", "UNKNOWN")
    assert undo(project, *using)["counts"] == {"undone": 2}
    assert cancelled(provider) == ["job-2", "job-1"]
    assert provider.cancellations[1]["key"] == unknown["idempotency_key"]
    project.cli("ledger", "verify")


def test_a_broken_compensator_stops_early_and_another_releases_can_be_used(project, provider, monkeypatch):
    ship(project, "undo:broken")
    ids = launch(project, 5)
    assert "one argument" in undo(project, status=1)["message"]

    project.create(launch={"compensate": "undo:cancel"})
    monkeypatch.setenv("TROUBLE", "crash")
    result = undo(project, "--release", "r1", "--using", "r2", status=1)
    assert result["stopped"]
    assert result["counts"] == {"to_undo": 2, "undo_unknown": 3}

    monkeypatch.delenv("TROUBLE")
    assert undo(project, ids[0], "--using", "r2")["counts"] == {"undone": 1}
    assert cancelled(provider) == ["job-1"]
    assert project.effects()[-1]["release"] == "r2"
    assert "itself a compensation" in undo(project, project.effects()[-1]["id"], status=2)["message"]


def test_irreversible_and_erased_effects_become_items_that_a_note_closes(project, provider):
    ship(project, tools=EMAIL)
    [email], [erased, by_hand] = launch(project, 1, "email", "mail"), launch(project, 2)
    project.cli("ledger", "erase", erased, "--reason", "asked to")
    project.cli("items", "close", by_hand, "--reason", "cancelled in the console")

    assert undo(project)["handed_over"] == 2
    assert undo(project)["handed_over"] == 0

    assert provider.cancellations == []
    assert [(item["id"], item["owner"]) for item in project.json("items", "list")] == [
        (email, "support"),
        (erased, "eval-infra"),
    ]
    project.cli("items", "close", "--release", "r1", "--owner", "support", "--reason", "apologised")
    project.cli("items", "close", email, "--reason", "again", status=1)
    assert [item["id"] for item in project.json("items", "list")] == [erased]
    assert project.json("items", "list", "--closed")[0]["note"] == "apologised"
    assert [event["kind"] for event in project.json("why", email)["events"]][-2:] == ["item_opened", "item_closed"]
    project.cli("ledger", "verify")


def test_a_compensated_effect_frees_its_business_key_for_a_new_run_only(project, provider):
    ship(project, launch={"key": "rerun:{case_ids}"})
    launch(project, 1)
    undo(project)

    with pytest.raises(backstay.OutcomeError), project.connect().run("nightly", again="replay") as run:
        run.call("launch", cases("c-1"))
    launch(project, 1, run_id="next")

    assert len(provider.requests) == 2
