"""Prompt templates, and releases that have several models."""

import pytest

import backstay
from tests.support.project import MODEL, cases, failure

TEMPLATE = {"system": {"file": "system.md", "variables": ["user", "now"]}}
TRIAGE = {"id": "openai/gpt-4.1-mini-2025-04-14", "sampling": {"temperature": 0, "stop": ["."]}}


def test_a_template_is_filled_for_each_request_and_values_stay_text(project):
    project.ship("Plain {json}")
    project.ship('{user} at {now}. Answer {{"to": "{user}"}}', prompts=TEMPLATE)
    agent = project.connect()
    with agent.run("first") as run:
        hostile = "{now} {0.__class__} }{ \\1"
        assert run.release.prompt("system", user=hostile, now=9) == f'{hostile} at 9. Answer {{"to": "{hostile}"}}'
        with pytest.raises(backstay.InvalidInput, match=r"prompts\.system of r2 needs a value for now"):
            run.release.prompt("system", user="Ann")
        with pytest.raises(backstay.InvalidInput, match="r2 has no prompt sytem; it has system"):
            run.release.prompt("sytem")
    assert "prompts.system (variables)" in project.cli("release", "diff", "r1", "r2").stdout
    assert "prompts.system has {json}" in project.cli("validate", "r1").stdout
    project.cli("rollback", "--reason", "a test")
    with agent.run("second") as run:
        assert run.release.prompt("system", user="Ann", now=9) == "Plain {json}"


def test_a_named_model_has_its_own_sampling_and_rolls_back(project):
    project.ship(sampling={"max_tokens": 9})
    project.ship(sampling={"max_tokens": 9}, models={"triage": TRIAGE})
    agent = project.connect()
    with agent.run("first") as run:
        run.release.model_for("triage").sampling["stop"].append("!")
        triage = run.release.model_for("triage")
        assert {"id": triage.id, "sampling": triage.sampling} == TRIAGE
    assert "models.triage" in project.cli("release", "diff", "r1", "r2").stdout
    assert len(project.json("matrix", "r1", "r2")) == 2
    assert project.json("release", "compose", "r2", "--take", "models=r1")["id"] == "r1"
    project.cli("rollback", "--reason", "a test")
    with agent.run("second") as run:
        main = run.release.model_for("triage")
        assert (main.id, main.sampling) == (run.release.model.id, {"max_tokens": 9})


def test_an_answer_is_held_to_the_model_that_was_asked(project, provider):
    project.ship(models={"triage": TRIAGE})
    with project.connect().run("chat") as run:
        run.report_model(MODEL)
        run.report_model(TRIAGE["id"])
        run.report_model(TRIAGE["id"], "triage")
        run.call("launch", cases("c-1"))
        run.report_model(MODEL, "triage")
        assert f"r1 has {TRIAGE['id']}" in failure(run, "launch", cases("c-2")).reason
    assert project.outcomes().count("SUCCEEDED") == 1


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"id": "openai/gpt-4.1-mini"}, "models.triage: openai/gpt-4.1-mini is an alias"),
        ({"retires": "2020-01-01"}, "gpt-4.1-mini-2025-04-14 was retired on 2020-01-01"),
        ({"context_window": 10, "sampling": {"max_tokens": 50}}, "models.triage: 50 tokens"),
    ],
)
def test_a_promotion_judges_each_named_model(project, change, said):
    release = project.create(models={"triage": TRIAGE | change})
    assert said in " ".join(project.cli("promote", release, status=1).output.split())
