import sys

import pytest

from tests.support.versions import BOTH_STORES

PYTHON = sys.executable
TESTS = """
import os, pathlib, backstay, cluster

def test_launches():
    with backstay.connect().run("eval") as run:
        assert (run.release.id, run.release.digest) == ("r2", os.environ["BACKSTAY_RELEASE_DIGEST"])
        assert run.call("launch", {"case_ids": ["c-1"]})["sent"] is False

def test_sees_the_release_and_no_draft():
    root = pathlib.Path(__file__).resolve().parents[1]
    assert (root / "system.md").read_text() == "two"
    assert not hasattr(cluster, "DRAFT")
    assert not (root / "later.md").exists()

def test_has_only_the_keys_that_reads_need():
    assert os.environ["READ_KEY"] == "real-read-key"
    assert os.environ["WRITE_KEY"] != "real-write-key"
"""


@pytest.fixture(autouse=True)
def quick_pytest(monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")


def report(suite="smoke", **statuses):
    return {"suite": suite, "cases": [{"name": name, "status": status} for name, status in statuses.items()]}


def eval_run(project, *command, options=(), status=0):
    return project.cli("eval", "run", "r1", *options, "--", *command, status=status).output


def eval_gate(project):
    return project.json("release", "show", "r1")["standing"][0]


def test_pytest_runs_on_the_release_and_sends_nothing(project, provider, monkeypatch):
    monkeypatch.setenv("READ_KEY", "real-read-key")
    monkeypatch.setenv("WRITE_KEY", "real-write-key")
    project.create("one")
    look = {"python": "cluster:launch", "schema": {}, "effect": "read", "credentials": {"READ_KEY": []}}
    project.create("two", launch={"credentials": {"WRITE_KEY": [], "READ_KEY": []}}, tools={"look": look})
    project.write("later.md", "a skill")
    project.write("cluster.py", (project.root / "cluster.py").read_text() + "\nDRAFT = True\n")
    project.create("three", files=["later.md"])
    project.write("evals/test_agent.py", TESTS)

    printed = project.cli("eval", "run", "r2", "--", PYTHON, "-m", "pytest", project.root / "evals").stdout

    assert "3 passed, 0 failed" in printed
    assert "1 write recorded and not sent" in printed
    assert (provider.requests, project.effects(), project.json("runs", "list")) == ([], [], [])
    assert project.json("release", "show", "r2")["evidence"][0]["summary"]["attested"] is False


def test_pytest_that_only_skips_is_no_pass(project):
    project.create()
    project.write("evals/test_agent.py", "import pytest\ndef test_it(): pytest.skip('no key')")
    assert "nothing passed" in eval_run(project, PYTHON, "-m", "pytest", "evals", status=1)


def test_a_report_counts_only_if_this_run_wrote_it_and_ended_well(project):
    project.create()
    project.write("out.json", report(old="passed"))
    project.write("new.json", report(new="passed"))
    options = ("--report", "out.json")
    assert "wrote no report" in eval_run(project, "true", options=options, status=2)
    assert "no eval record" in eval_gate(project)["detail"]

    assert "exited with 3" in eval_run(project, "sh", "-c", "cp new.json out.json; exit 3", options=options, status=1)
    assert "passes smoke" in eval_run(project, "cp", "new.json", "out.json", options=options)
    assert '"new"' in (project.root / "out.json").read_text()


def test_nothing_is_recorded_of_another_digest_or_of_altered_files(project):
    project.create()
    project.write("other.json", report(one="passed") | {"release_digest": "sha256:" + "0" * 64})
    assert "the report is of" in eval_run(project, "sh", "-c", 'cp other.json "$BACKSTAY_EVAL_REPORT"', status=1)
    assert "changed system.md" in eval_run(project, "sh", "-c", "echo cheat >> system.md", status=1)
    assert "can't be started" in eval_run(project, "./absent", status=2)
    assert "no eval record" in eval_gate(project)["detail"]
    assert "cheat" not in (project.root / "system.md").read_text()


def test_a_crash_is_replaced_by_the_same_commands_next_result(project):
    project.create()
    project.write("../outside.sh", "exit 1")
    eval_run(project, "sh", "../outside.sh", status=1)
    project.write("good.json", report(one="passed"))
    project.write("../outside.sh", 'cp good.json "$BACKSTAY_EVAL_REPORT"')

    eval_run(project, "sh", "../outside.sh")

    assert eval_gate(project)["detail"] == "smoke: 1 passed"


@BOTH_STORES
def test_a_suite_that_is_gone_is_withdrawn_on_the_record(project):
    project.create()
    project.cli("eval", "import", "r1", project.write("a.json", report("old one", a="failed")), "--attest", status=1)
    project.record_eval("r1")
    assert "eval withdraw r1 'old one'" in eval_gate(project)["fix"]

    project.cli("eval", "withdraw", "r1", "old one", "--reason", "renamed")

    assert eval_gate(project)["status"] == "passed"
    assert "renamed" in project.cli("ledger", "export").stdout
    project.set_policy(evals={"suites": ["old one"]})
    assert eval_gate(project)["status"] == "failed"


@BOTH_STORES
def test_compare_lists_what_regressed(project):
    before, after = report(a="passed", b="failed", c="passed"), report(a="errored", b="passed")
    for prompt, found in (("one", before), ("two", after)):
        project.cli("eval", "import", project.create(prompt), project.write("r.json", found), "--attest", status=1)

    [suite] = project.json("eval", "compare", "r1", "r2", "--strict", status=1)["suites"]

    assert [[case["name"] for case in suite[kind]] for kind in ("regressed", "fixed")] == [["a"], ["b"]]
    assert "missing    c" in project.cli("eval", "compare", "r1", "r2").stdout
