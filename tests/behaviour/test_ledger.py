"""The ledger shows whether it has been edited, and survives erasure."""

import json
from pathlib import Path

import pytest

from tests.support.project import cases, failure


@pytest.fixture
def launched(project):
    project.ship()
    agent = project.connect()
    for tenant in ("acme", "globex"):
        with agent.run(f"run-{tenant}", tenant=tenant) as run:
            run.call("launch", cases(f"private-{tenant}"))
            run.save({"note": f"private-{tenant}"})
    return [effect["id"] for effect in project.effects()]


@pytest.mark.parametrize(
    ("edit", "found"),
    [
        ("UPDATE events SET payload = '{}' WHERE subject = :id AND kind = 'cleared'", "was edited"),
        ("UPDATE events SET actor = 'nobody' WHERE kind = 'promoted'", "was edited"),
        ("DELETE FROM events WHERE subject = :id AND kind = 'cleared'", "one before it was removed"),
        ("DELETE FROM events WHERE subject = :id AND kind = 'settled'", "latest events"),
        ("DELETE FROM events WHERE subject = :id", "were removed"),
        ("DELETE FROM events WHERE kind = 'promoted'", "latest events"),
        ("DELETE FROM intents WHERE id = :id", "was removed"),
        ("UPDATE intents SET outcome = 'FAILED' WHERE id = :id", "its events say SUCCEEDED"),
        ("UPDATE intents SET policy = 'p7' WHERE id = :id", "release, policy"),
        ("UPDATE releases SET spec = replace(spec, 'flaky', 'sound')", "r1 no longer has the digest"),
    ],
)
def test_an_edit_is_found(project, launched, edit, found):
    assert project.json("ledger", "verify")["ok"]

    assert project.sql(edit, id=launched[0])

    assert found in " ".join(project.json("ledger", "verify", status=1)["problems"])


def test_a_head_kept_elsewhere_finds_the_loss_of_a_whole_chain(project, launched):
    head = project.json("ledger", "verify")["head"]
    project.cli("halt", "--reason", "later events don't matter")
    assert project.json("ledger", "verify", "--head", head)["head"] != head

    project.sql("DELETE FROM events WHERE subject = :id", id=launched[0])
    project.sql("DELETE FROM intents WHERE id = :id", id=launched[0])

    assert project.json("ledger", "verify")["ok"]
    assert "lost or rewritten" in project.json("ledger", "verify", "--head", head, status=1)["problems"][0]


def test_erasing_a_tenant_leaves_no_trace_of_its_data_and_the_chain_verifies(project, launched, store_kind):
    head = project.json("ledger", "verify")["head"]

    project.cli("ledger", "erase", "--tenant", "acme", "--reason", "they asked")

    exported = project.cli("ledger", "export").stdout
    assert ("private-acme" in exported, "private-globex" in exported) == (False, True)
    assert project.json("ledger", "verify", "--head", head)["ok"]
    assert [(effect["outcome"], effect["erased"]) for effect in project.effects()] == [
        ("SUCCEEDED", True),
        ("SUCCEEDED", False),
    ]
    if store_kind != "postgres":
        files = b"".join(path.read_bytes() for path in Path(project.database_url).parent.glob("*.db*"))
        assert (b"private-acme" in files, b"private-globex" in files) == (False, True)


def test_an_unknown_effect_keeps_its_arguments(project, provider):
    project.ship()
    provider.script.append("lose")
    with project.connect().run("nightly") as run:
        unknown = failure(run, "launch", cases("c-1"))

    assert "UNKNOWN" in project.json("ledger", "erase", unknown.intent_id, "--reason", "x", status=1)["message"]
    assert project.effects()[0]["args"] == cases("c-1")


def test_the_export_is_every_event_in_order_and_can_be_resumed(project, launched):
    events = [json.loads(line) for line in project.cli("ledger", "export").stdout.splitlines()]

    assert events == project.json("ledger", "export") == sorted(events, key=lambda event: event["id"])
    assert len(events) == project.json("ledger", "verify")["events"]
    assert project.json("ledger", "export", "--after", events[-3]["id"]) == events[-2:]
