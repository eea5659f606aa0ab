"""Finding what the agent did for one customer, and reading one run's story."""

import time

import pytest

from backstay.store import search
from tests.support.project import cases, failure


@pytest.fixture(params=[1000, 3], ids=["in order", "by a scan"])
def ledger(request, project, monkeypatch):
    """With a small window, every search goes on to read the table straight through."""
    monkeypatch.setattr(search, "WINDOW", request.param)
    monkeypatch.setattr(search, "_CANDIDATES", request.param)
    monkeypatch.setattr(search, "_RARE", 2)
    project.ship(tools={"look": {"python": "cluster:launch", "schema": {"type": "object"}, "effect": "read"}})
    agent = project.connect()
    words = ["Order-4711", "100%", 'say "hi"\nbye', "سلام", "a_b", "axb", "plain", "order-4711 again"]
    for number, word in enumerate(words):
        with agent.run(f"chat/{number}", tenant="acme" if number % 2 else "acme-eu") as run:
            run.call("look", {"about": f"read-{number}"})
            run.call("launch", cases(word))
    return project


def test_effects_and_runs_are_found_by_the_same_filters(ledger):
    def found(*filters):
        effects = [effect["run"] for effect in ledger.effects(*filters)]
        assert [run["id"] for run in ledger.json("runs", "list", *filters)] == effects, filters
        assert [effect["run"] for effect in ledger.effects(*filters, "--limit", 2)] == effects[-2:]
        assert [run["id"] for run in ledger.json("runs", "list", *filters, "--limit", 2)] == effects[-2:]
        return [int(run[-1]) for run in effects]

    for text, runs in {"ORDER-47": [0, 7], "%": [1], '"hi"\nb': [2], "سلام": [3], "a_b": [4], "job-": []}.items():
        assert found("--text", text) == runs, text
    assert found("--text", "args") == []
    assert found("--tenant", "acme") == [1, 3, 5, 7]
    assert found("--tenant", "acme", "--text", "4711") == [7]
    assert found("--id", "AT/5") == [5]
    assert found("--since", "1h", "--until", time.strftime("%Y-%m-%d", time.gmtime(time.time() + 86400))) == [*range(8)]
    assert found("--until", "1h") == found("--since", "2999-01-01 00:00") == []
    assert found("--text", "4711", "--release", "r1") == [0, 7]

    # A read's arguments find its run, but a read is no effect.
    assert [run["id"] for run in ledger.json("runs", "list", "--text", "read-6")] == ["chat/6"]
    assert ledger.effects("--text", "read-6") == []
    first = ledger.effects()[0]
    assert ledger.effects("--id", first["id"][-12:]) == [first]
    assert "is not a time" in ledger.json("effects", "--since", "yesterday", status=2)["message"]


def test_a_run_is_shown_with_its_turns_and_what_people_did(project):
    look = {"python": "cluster:launch", "schema": {"type": "object"}, "effect": "read"}
    project.ship(tools={"look": look})
    agent = project.connect()
    with agent.run("chat", message="1") as run:
        run.call("look", {})
        run.call("launch", cases("first"))
    project.ship("Ask first.", launch={"approval": True}, tools={"look": look})
    with project.connect().run("chat", message="2") as run:
        failure(run, "launch", cases("second"))
    project.cli("runs", "cancel", "chat", "--reason", "the customer left")

    story = project.json("runs", "show", "chat")
    turns = [(turn["number"], turn["release"], [call["tool"] for call in turn["calls"]]) for turn in story["turns"]]
    assert turns == [(1, "r1", ["look", "launch"]), (2, "r2", ["launch"])]
    assert story["reads"] == [story["turns"][0]["calls"][0]["id"]]
    assert "the customer left" in project.cli("runs", "show", "chat").output
