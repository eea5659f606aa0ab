"""The commands in the manual's pages run as they are written, and print what the pages say that they print."""

import os
import re
import shlex
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import backstay
from backstay.evidence.probes.file import read_probes
from tests.cli.test_manual import blocks
from tests.support.project import CASES, cases, schema

pytestmark = pytest.mark.parametrize("store_kind", ["sqlite"], indirect=True)

_CLUSTER = """
import backstay

def launch_rerun_job(case_ids, **more):
    if case_ids == ["lost"]:
        raise TimeoutError
    return {"job": case_ids[0]}

def find_job(effect):
    return backstay.Found({"job": "found"})

def cancel_job(effect):
    return {"cancelled": effect.receipt["job"]}

def notify():
    return {}
"""
_SETTINGS = """
import backstay

with backstay.connect().run("eval") as run:
    newer_model, hot = "4-6" in run.release.model.id, run.release.sampling["temperature"] > 0.5
"""


def describe(project, version, **manifest):
    """The agent of the manual's examples. Its second release changes the model, sampling, prompt and tool."""
    is_newer = version == 2
    needs = CASES | ({"eval_set_sha": {"type": "string"}} if is_newer else {})
    launch = {"python": "cluster:launch_rerun_job", "reconcile": "cluster:find_job", "compensate": "cluster:cancel_job"}
    project.write("cluster.py", _CLUSTER)
    project.write("system.md", "Call launch_rerun_job with case_ids" + (" and eval_set_sha." if is_newer else "."))
    parts = {
        "agent": "eval-ops",
        "model": {"id": "anthropic/claude-sonnet-4-6" if is_newer else "anthropic/claude-sonnet-4-5-20250929"},
        "sampling": {"temperature": 0.7 if is_newer else 0.2},
        "prompts": {"system": "system.md"},
        "tools": {
            "launch_rerun_job": launch | {"schema": schema(needs, list(needs)), "owner": "eval-infra"},
            "notify": {"python": "cluster:notify", "schema": schema({}, ()), "owner": "support"},
        },
    }
    project.write("backstay.yaml", parts | manifest)
    return project.json("release", "create", "--reason", "an example")["id"]


def follow(project, page, *numbers, failing=(), in_place_of=None):
    """Runs these of the page's shell blocks. A line of output that one shows must be printed; `…` is any text."""
    for number in numbers:
        block = blocks(f"docs/{page}.md", "(?:sh|console)")[number]
        for written, meant in (in_place_of or {}).items():
            block = re.sub(rf"{re.escape(written)}(?!\w)", meant, block)
        for line in block.splitlines():
            if re.match(r"(\$ )?backstay ", line):
                words = shlex.split(line.removeprefix("$ ").partition(" > ")[0], comments=True)[1:]
                printed = project.cli(*words, status=int(" ".join(words) in failing)).output.splitlines()
            else:
                shown = re.escape(line).replace("…", ".*")
                assert any(re.fullmatch(shown, text) for text in printed), (line, printed)


@pytest.fixture
def candidate(project, monkeypatch):
    """r1 is active and r2 a candidate, and each has passed its eval."""
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr("backstay.evidence.validation.code_findings", lambda bundle: [])
    project.write("check.py", f"{_SETTINGS}\nassert not (newer_model and hot)")
    project.write("evals/test_model.py", f"{_SETTINGS}\ndef test_model():\n    assert not newer_model")
    project.describe()
    project.set_policy(gates={"probe": False})
    project.record_eval(describe(project, 1))
    project.cli("promote", "r1")
    project.record_eval(describe(project, 2))
    return project


@pytest.fixture
def incident(candidate):
    """r2 is active. It has launched 40 jobs, lost the answer for the last, and sent one notice."""
    candidate.cli("state", "snapshot")
    candidate.cli("promote", "r2")
    with suppress(backstay.OutcomeError), candidate.connect().run("night") as run:
        run.call("notify", {})
        run.save({"flaky": 40})
        for case in [*range(39), "lost"]:
            run.call("launch_rerun_job", cases(str(case)) | {"eval_set_sha": "9f3c2ab"})
    return candidate


def test_the_runbook_leads_from_the_incident_to_a_mended_release(incident):
    mended = incident.json("release", "compose", "r2", "--take", "model=r1")["id"]

    follow(incident, "runbook", *range(7), in_place_of={"EFFECT": incident.effects()[0]["id"], "r7": mended})

    findings = incident.json("report", "r2")["markdown"]
    assert re.findall(r"\*\*(.+): (\w+)\.\*\*", findings) == [
        ("Release rolled back", "yes"),
        ("State restored", "yes"),
        ("Effects undone", "partly"),
    ]
    status = incident.json("status")
    assert (status["active"], status["halted"]) == (mended, False)


def test_compensation(incident):
    notice = incident.effects("--tool", "notify")[0]["id"]
    follow(incident, "compensation", 0, 2, in_place_of={"EFFECT": notice})
    assert [item["note"] for item in incident.json("items", "list", "--closed")] == ["sent a correction"]


def test_rollback_through_a_bridge(project):
    project.ship(contract={"state": {"writes": 1, "schema": {"required": ["done"]}}})
    project.ship(contract={"state": {"writes": 2}})
    agent = project.connect()
    with agent.run("night") as run:
        run.save({"finished": ["a", "b"]})
    project.write("convert.py", blocks("docs/rollback.md", "python")[0])

    follow(project, "rollback", 1, 0)

    with agent.run("night", again="continue") as run:
        assert (run.release.id, run.load()) == ("r1", {"done": 2})


@pytest.mark.parametrize("example", [0, 1], ids=["compose", "bisect"])
def test_mixed_tuples(candidate, example):
    follow(candidate, "mixed-tuples", example)


def test_a_refused_promotion(candidate):
    candidate.cli("eval", "withdraw", "r2", "junit:reruns", "--reason", "an example")
    others = {"3 of 3 workers can serve it": "…", "anthropic/claude-sonnet-4-5-20250929": "…", "✓ probe": "- probe"}
    others |= {"  ! permissions    wider than r1: launch reaches pay.example.com": "…"}
    follow(candidate, "promotion", 0, failing=["promote r2"], in_place_of=others)


def test_evals(candidate):
    candidate.write("report.xml", "<testsuite name='reruns'><testcase name='flaky case'/></testsuite>")
    follow(candidate, "evals", 0, in_place_of={"COMMAND": "true"})

    digest = candidate.json("release", "show", "r2")["digest"]
    plain = candidate.write("plain.json", blocks("docs/evals.md", "json")[0].replace("sha256:…", digest))
    assert "1 passed, 1 failed" in candidate.cli("eval", "import", "r2", plain, status=1).stdout


def test_a_canary_a_policy_and_a_backup(candidate):
    follow(candidate, "canaries", 0, in_place_of={"watch": "watch --once"})
    assert candidate.json("status")["scope"]["percent"] == 5

    refund = {"schema": schema({"cents": {"type": "integer"}}, ["cents"])}
    candidate.create(tools={"refund": refund, "launch_training": {"schema": schema()}})
    candidate.write("policy.yaml", blocks("docs/policy.md", "yaml")[0])
    follow(candidate, "policy", 0, in_place_of={"p1": "p2"})
    assert candidate.json("policy", "show")["policy"]["drain_timeout"] == 600

    follow(candidate, "backup", 0, in_place_of={"/backups/backstay-$(date +%FT%H%M).db": "backup.db"})
    assert (candidate.root / "backup.db").is_file()


def test_probes(project):
    for default in (3, 5):
        arguments = schema(CASES | {"priority": {"type": "integer", "default": default}})
        project.write("jobs.py", "def launch(case_ids, priority): pass")
        project.create(
            launch={"effect": "read"}, tools={"launch_rerun_job": {"python": "jobs:launch", "schema": arguments}}
        )

    follow(project, "probes", 0, failing=["probe r2"])

    example = project.write("../example.yaml", blocks("docs/probes.md", "yaml")[0])
    assert list(read_probes(example).probes) == ["launch-one", "too-many"]
