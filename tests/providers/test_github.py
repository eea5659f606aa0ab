"""The GitHub example, against its fake."""

import runpy
import threading
import time
from pathlib import Path

import pytest

from tests.support.project import AGENT, failure
from tests.support.shipping import promote

EXAMPLE = Path(__file__).parents[2] / "examples" / "github"
ISSUE = {"repository": "octo/widgets", "number": 1}

pytestmark = pytest.mark.parametrize("store_kind", ["sqlite"])


@pytest.fixture
def github(project, monkeypatch):
    fake = runpy.run_path(str(EXAMPLE / "fake_github.py"))
    with fake["FakeGitHub"]() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for name, value in {"API_URL": server.url, "TOKEN": fake["TOKEN"], "LOGIN": fake["LOGIN"]}.items():
            monkeypatch.setenv(f"GITHUB_{name}", value)
        manifest = (EXAMPLE / "backstay.yaml").read_text().replace("api.github.com", "127.0.0.1")
        project.write("backstay.yaml", manifest.replace("triage", AGENT) + "limits: {timeout: 1}\n")
        project.write("issues.py", (EXAMPLE / "issues.py").read_text())
        project.cli("release", "create", "--reason", "a test")
        project.record_eval("r1")
        promote(project, "r1")
        yield server
        server.shutdown()


def test_lost_answers_are_reconciled_and_the_effects_undone(project, github):
    for number in range(230):
        github.comment("someone", f"+{number}")
    github.faults += ["limit", "502"]
    comment = ISSUE | {"repository": "octo/gadgets", "text": "Fixed in 2.0."}
    with project.connect().run("triage-1") as run:
        limited = failure(run, "comment_on_issue", comment)
        assert (limited.outcome, "Retry-After: 60" in limited.reason) == ("FAILED", True)
        assert failure(run, "comment_on_issue", comment).outcome == "UNKNOWN"
        ours = github.comments[-1]
        github.comments.insert(0, ours | {"id": 1, "user": {"login": "a-quoter"}})
        assert run.call("comment_on_issue", comment)["id"] == ours["id"]

        github.faults.append("lose")
        assert failure(run, "close_issue", ISSUE).outcome == "UNKNOWN"
    assert [found["outcome"] for found in project.json("reconcile")] == ["SUCCEEDED"]
    assert (len(github.comments), github.issue["state"]) == (232, "closed")

    project.cli("compensate", "--release", "r1", "--yes")
    assert (len(github.comments), github.issue["state"]) == (231, "open")
    assert ours not in github.comments


def test_an_issue_that_someone_else_closed_is_not_ours(project, github):
    github.faults.append("drop")
    with project.connect().run("triage-1") as run:
        assert failure(run, "close_issue", ISSUE).outcome == "UNKNOWN"
        github.set_state("a-maintainer", "closed")
        time.sleep(1.1)
        assert "closed already" in failure(run, "close_issue", ISSUE).reason
        assert failure(run, "close_issue", ISSUE | {"repository": "octo/.."}).outcome == "BLOCKED"
    assert sorted(project.outcomes()) == ["BLOCKED", "FAILED", "NOT_SENT"]
