"""Pruning removes what is old, and nothing that a guarantee needs."""

import json
import os
from contextlib import suppress
from pathlib import Path

import pytest

import backstay
from backstay.control import retention
from tests.support.project import cases, failure, schema
from tests.support.versions import BOTH_STORES, ONE_STORE, Interruption

RETENTION = {"reads": "7d", "payloads": "90d", "runs": "400d"}
TOOLS = {
    "look": {"python": "cluster:launch", "schema": schema(), "effect": "read"},
    "pay": {"python": "cluster:launch", "schema": schema(), "key": "{case_ids}"},
}


def start(project, **policy):
    project.ship(tools=TOOLS, launch={"reconcile": None})
    project.set_policy(retention=RETENTION, **policy)
    return project.connect()


def work(agent, run_id, *tools, **options):
    with agent.run(run_id, **options) as run:
        receipts = [run.call(tool, cases(run_id)) for tool in tools or ("look", "launch")]
        run.save({"done": run_id})
    return receipts


def age(project, days):
    """Moves everything so far into the past."""
    times = {"intents": ["created_at", "first_sent_at", "returned_at"], "runs": ["created_at", "updated_at"]}
    for table, columns in times.items():
        project.sql(f"UPDATE {table} SET {', '.join(f'{name} = {name} - {days * 86400}' for name in columns)}")


def prune(project, *options):
    done = project.json("ledger", "prune", *options)
    return [done[name] for name in ("runs", "writes", "reads", "payloads")], done["kept"]


def test_each_kind_goes_at_its_age_and_every_earlier_head_still_verifies(project, monkeypatch):
    monkeypatch.setattr(retention, "_MOST_ROWS", 3)
    agent, heads = start(project), []
    for name, days in [("ancient", 310), ("old", 85), ("last-week", 8), ("new", 0)]:
        work(agent, name)
        heads.append(project.json("ledger", "verify")["head"])
        age(project, days)

    assert prune(project, "--dry-run") == prune(project) == ([1, 1, 3, 1], {})
    assert prune(project) == ([0, 0, 0, 0], {})
    assert {each["run"]: each["erased"] for each in project.effects()} == {
        "old": True,
        "last-week": False,
        "new": False,
    }
    assert sorted(project.sql("SELECT run FROM states")) == [("last-week",), ("new",), ("old",)]
    heads.append(project.json("ledger", "verify")["head"])
    age(project, 400)
    assert prune(project) == ([3, 3, 1, 0], {})
    totals = [json.loads(counts) for (counts,) in project.sql("SELECT counts FROM health_totals")]
    assert sum(each.get("succeeded_calls:launch", 0) for each in totals) == 4
    for head in heads:
        assert project.json("ledger", "verify", "--head", head)["pruned"] == 16


def test_a_retry_of_a_pruned_run_is_refused_and_a_new_message_goes_on(project, provider):
    agent = start(project)
    work(agent, "job", "launch")
    work(agent, "chat", "launch", message="m1")
    age(project, 401)
    prune(project)

    for run_id, options in [("job", {"again": "replay"}), ("chat", {"message": "m1"})]:
        with pytest.raises(backstay.Refused, match="records were pruned"):
            work(agent, run_id, "launch", **options)
    with pytest.raises(backstay.Refused, match="is finished"):
        work(agent, "job", "launch")
    with pytest.raises(backstay.Refused, match="already been done, and its records were pruned"):
        agent.submit("job", {})
    assert (len(provider.jobs), project.run_status("job")) == (2, "FINISHED")

    assert work(agent, "chat", "launch", message="m2") == work(agent, "chat", "launch", message="m2")
    with pytest.raises(backstay.Refused, match="records were pruned"):
        work(agent, "chat", "launch", message="m1")
    assert len(provider.jobs) == 3


def test_the_turns_of_a_pruned_run_are_not_counted_again_when_it_goes_on(project):
    agent = start(project)
    for message in ("m1", "m2", "m3"):
        work(agent, "chat", "look", message=message)
    work(agent, "job", "look")
    age(project, 401)
    prune(project)

    agent.score("job", 1)
    work(agent, "chat", "look", message="m4")

    [health] = project.json("health")["releases"]
    assert (health["turns"], health["runs"]) == (5, 3)


def test_open_effects_keys_and_what_budgets_count_stay_whole(project, provider):
    agent = start(project, budgets=[{"tool": "look", "calls": 1, "per": "agent"}])
    [receipt, _] = work(agent, "paid", "pay", "look")
    provider.script.append("lose")
    with agent.run("lost") as run:
        unknown = failure(run, "launch", cases("lost"))
    with suppress(Interruption), agent.run("broken") as run:
        launched = run.call("launch", cases("broken"))
        raise Interruption
    age(project, 500)

    assert prune(project) == ([1, 0, 0, 0], {"key": 1, "budget": 1, "open": 2})
    with agent.run("later") as run:
        assert run.call("pay", cases("paid")) == receipt
        assert failure(run, "look", cases("again")).code == "budget"
        assert failure(run, "launch", cases("lost")).held_by[0].id == unknown.intent_id
    assert work(agent, "broken", "launch") == [launched]
    project.cli("ledger", "verify")


@BOTH_STORES
def test_a_rollback_and_its_compensation_still_work(project, provider):
    agent = start(project)
    work(agent, "under-r1", "launch")
    project.ship("Flood.", tools=TOOLS)
    work(agent, "under-r2", "launch")
    project.cli("rollback", "--reason", "it floods")
    age(project, 500)

    assert prune(project) == ([2, 1, 0, 0], {"rollback": 1})
    project.cli("compensate", "--release", "r2", "--yes")
    assert len(provider.cancellations) == 1
    age(project, 500)
    assert prune(project) == ([0, 0, 0, 0], {"rollback": 2})
    project.cli("rollback", "r2", "--waive", "revoked", "--reason", "it was fine")
    project.cli("ledger", "verify")


def test_the_archive_has_all_that_went_as_an_export_spells_it(project, tmp_path):
    agent = start(project)
    work(agent, "ancient")
    age(project, 310)
    work(agent, "old")
    age(project, 91)
    before = [line for line in project.cli("ledger", "export").stdout.splitlines() if json.loads(line)["subject"]]
    archive = tmp_path / "archive.jsonl"

    notes = project.write("notes.txt", "mine")
    assert "is no archive" in project.cli("ledger", "prune", "--archive", notes, status=2).output
    assert "can't be written" in project.cli("ledger", "prune", "--archive", tmp_path / "no" / "a", status=2).output
    assert prune(project, "--archive", archive) == ([1, 1, 2, 1], {})
    run, *lines = archive.read_text().splitlines()
    assert (json.loads(run)["state"], sorted(lines)) == ({"done": "ancient"}, sorted(before))
    assert archive.stat().st_mode & 0o077 == 0


@ONE_STORE
def test_nothing_goes_that_the_archive_could_not_take(project, monkeypatch, tmp_path):
    work(start(project), "ancient")
    age(project, 401)

    def full(descriptor, sync=os.fsync):
        if os.path.isdir(descriptor):  # noqa: PTH112 (it takes a descriptor)
            return sync(descriptor)
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in project.cli("ledger", "prune", "--archive", tmp_path / "a", status=1).output
    assert prune(project, "--dry-run") == ([1, 1, 1, 0], {})


@BOTH_STORES
def test_a_run_that_goes_on_while_it_is_being_archived_is_left_alone(project, monkeypatch, tmp_path):
    agent = start(project)
    work(agent, "chat", "launch")
    age(project, 401)
    project.set_policy(retention={"runs": "400d"})
    monkeypatch.setattr(retention, "_append", lambda file, lines: work(agent, "chat", "launch", again="continue"))
    assert prune(project, "--archive", tmp_path / "a") == ([0, 0, 0, 0], {})


@BOTH_STORES
def test_a_removal_that_is_passed_off_as_a_pruning_is_shown(project):
    agent = start(project)
    work(agent, "ancient")
    age(project, 401)
    prune(project)
    work(agent, "secret", "launch")
    head, subject = project.json("ledger", "verify")["head"], project.effects()[0]["id"]

    for number, digest in project.sql("SELECT id, hash FROM events WHERE subject = :id", id=subject):
        project.sql("INSERT INTO pruned_events VALUES (:id, :agent, :hash)", id=number, hash=bytes.fromhex(digest))
    project.sql("DELETE FROM events WHERE subject = :id", id=subject)
    project.sql("DELETE FROM intents WHERE id = :id", id=subject)
    project.cli("halt")
    assert "not those that the ledger says" in project.cli("ledger", "verify", "--head", head, status=1).output


@ONE_STORE
def test_a_restore_does_not_take_pruned_effects_for_forgotten_ones(project, tmp_path, monkeypatch):
    agent = start(project)
    work(agent, "ancient")
    age(project, 401)
    project.set_policy(retention=RETENTION, budgets=[{"tool": "launch", "calls": 2, "per": "agent", "window": "1d"}])
    first = project.write("../first.jsonl", project.cli("ledger", "export").stdout)
    prune(project)
    project.cli("backup", tmp_path / "backup.db")
    work(agent, "forgotten", "launch")
    second = project.write("../second.jsonl", project.cli("ledger", "export").stdout)

    monkeypatch.setenv("BACKSTAY_URL", str(tmp_path / "new.db"))
    project.cli("restore", tmp_path / "backup.db", "--export", first, "--export", second)
    assert [each["run"] for each in project.effects()] == ["forgotten"]
    assert project.json("status")["budgets"][0]["fullest"][0]["spent"] == "1"
    project.cli("ledger", "verify")


@ONE_STORE
def test_the_room_of_what_was_pruned_is_used_again(project):
    agent, sizes = start(project), []
    for generation in range(3):
        for number in range(20):
            with agent.run(f"{generation}-{number}") as run:
                run.call("launch", cases(f"{number}" * 20_000))
        age(project, 401)
        prune(project)
        sizes.append(Path(project.database_url).stat().st_size)
    assert sizes[2] < sizes[0] * 1.1


@ONE_STORE
def test_with_no_retention_nothing_is_pruned(project):
    project.ship()
    assert "the policy keeps everything" in project.cli("ledger", "prune", status=1).output


@ONE_STORE
def test_the_ledger_keeps_the_start_of_a_long_read_and_all_of_a_write(project):
    project.write("pages.py", "def page(case_ids):\n    return {'text': 'é' * 50_000}\n")
    page = {"python": "pages:page", "schema": schema()}
    project.ship(tools={"read": page | {"effect": "read"}, "write": page})
    answers = work(project.connect(), "long", "read", "write")

    events = map(json.loads, project.cli("ledger", "export").stdout.splitlines())
    read, write = (event["payload"]["receipt"] for event in events if event["kind"] == "settled")
    assert answers == [write, write]
    assert read == {"$truncated": True, "bytes": 100_011, "start": '{"text":"' + "é" * 991}
