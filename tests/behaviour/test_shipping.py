"""`ship`, a release's labels, and carrying a release from one store to another."""

import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from backstay.client import open_backend
from backstay.control.labels import label_release
from backstay.core.canonical import digest_bytes
from backstay.core.errors import Refused
from backstay.core.values import canonical, encode
from tests.support.project import AGENT
from tests.support.shipping import promote

WAIVERS = ("--waive", "probe", "--reason", "a test")
one_store = pytest.mark.parametrize("store_kind", ["sqlite"], indirect=True)


def ship(project, *options, passing=True, status=0):
    evaluation = (sys.executable, project.write("evals.py", f"raise SystemExit({int(not passing)})").name)
    return json.loads(project.cli("ship", *WAIVERS, *options, "--json", "--", *evaluation, status=status).stdout)


def commit(project, subject="Change the agent"):
    def git(*words):
        identity = ["-c", "user.name=CI", "-c", "user.email=ci@example.com", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *identity, *words], cwd=project.root, text=True).strip()

    git("init", "-q")
    git("add", ".")
    git("commit", "-q", "--allow-empty", "-m", subject)
    return git("rev-parse", "HEAD")


def events(project):
    return project.json("ledger", "export")


def test_ship_promotes_what_passes_and_then_does_nothing(project):
    project.describe()
    first = commit(project)

    assert ship(project, passing=False, status=1)["status"] == "refused"
    assert project.json("status")["active"] is None
    assert ship(project, "--dry-run")["status"] == "ready"
    assert project.json("status")["active"] is None
    assert ship(project, "--label", "image=agent:1")["status"] == "promoted"
    assert project.json("status")["active"] == "r1"

    before = events(project)
    commit(project, "Change only the README")
    assert ship(project, "--label", "image=agent:2", passing=False)["status"] == "unchanged"
    assert events(project) == before
    assert project.json("release", "show", "r1")["labels"] == {"commit": first, "image": "agent:1"}


@one_store
def test_a_job_that_runs_again_undoes_no_rollback_and_no_later_promotion(project):
    project.describe("One.")
    commit(project)
    ship(project)
    project.ship("Two.")

    project.describe("One.")
    assert "has since been replaced" in ship(project, status=1)["checks"][0]["detail"]

    project.cli("rollback", "--reason", "bad")
    project.describe("Two.")
    commit(project)
    assert "was rolled back from" in ship(project, status=1)["checks"][0]["detail"]
    assert project.json("status")["active"] == "r1"


@one_store
def test_the_job_of_an_older_commit_does_not_replace_a_newer_release(project):
    project.describe("One.")
    commit(project)
    ship(project)
    older = commit(project, "Change only the README")
    project.describe("Two.")
    commit(project)
    ship(project)

    subprocess.run(["git", "checkout", "-q", older], cwd=project.root, check=True)
    assert "this commit is older than" in ship(project, status=1)["checks"][0]["detail"]
    assert project.json("status")["active"] == "r2"


@pytest.mark.parametrize("store_kind", ["http"], indirect=True)
def test_a_ci_token_gathers_evidence_and_is_refused_a_promotion_before_the_eval_runs(project, server, monkeypatch):
    project.describe()
    monkeypatch.setenv("BACKSTAY_TOKEN", server.token("ci"))

    assert "needs the role operator" in ship(project, status=1)["message"]
    assert project.json("release", "show", "r1")["evidence"] == []
    assert ship(project, "--dry-run")["status"] == "ready"


@pytest.mark.parametrize("store_kind", ["http"])
def test_only_an_operator_changes_the_labels_of_a_release_that_has_served(project, server, monkeypatch):
    project.describe("One.")
    assert ship(project, passing=False, status=1)["status"] == "refused"
    ship(project, "--label", "image=one")
    project.create("Two.")
    ci = server.token("ci")
    with monkeypatch.context() as as_ci, closing(open_backend(AGENT, server.url, ci)) as backend:
        as_ci.setenv("BACKSTAY_TOKEN", ci)
        assert project.json("release", "label", "r2", "image=two") == {"image": "two"}
        assert "needs the role operator" in project.json("release", "label", "r1", "image=other", status=1)["message"]
        with pytest.raises(Refused, match="no longer a candidate"):
            backend.call(label_release, "r1", {"image": "other"})

    assert project.json("release", "label", "r1", "ticket=7") == {"image": "one", "ticket": "7"}


@one_store
def test_a_revert_ships_and_a_ramp_is_not_started_again(project):
    project.describe("One.")
    commit(project)
    ship(project)
    project.ship("Two.")
    project.describe("One.")
    commit(project, "Revert")

    assert ship(project, "--ramp", "5,50")["stage"] == "canary"
    promote(project, "r1", "--percent", "50")
    assert ship(project, "--ramp", "5,50")["status"] == "unchanged"
    assert ship(project)["stage"] == "active"


@one_store
def test_the_markdown_has_the_checklist_and_the_diff_as_text(project, tmp_path):
    project.ship("One.")
    project.describe("One.\n```\n<script>alert(1)</script> @everyone")

    ship(project, "--markdown", tmp_path / "pr.md", passing=False, status=1)

    html = MarkdownIt("commonmark").enable("table").render((tmp_path / "pr.md").read_text())
    assert "r2 was not promoted. It fails: eval." in html
    assert "<td>❌</td>\n<td>eval</td>" in html
    assert "+&lt;script&gt;alert(1)&lt;/script&gt; @everyone" in html.partition('class="language-diff"')[2]
    assert "<script>" not in html


@one_store
def test_a_commit_is_dirty_only_if_a_file_of_the_release_differs(project):
    project.describe("One.")
    head = commit(project)
    project.write("notes.txt", "Not in the release.")

    assert project.json("release", "create", "--reason", "x")["labels"] == {"commit": head}
    project.describe("Two.")
    assert project.json("release", "create", "--reason", "x")["labels"] == {"commit": f"{head}-dirty"}
    head = commit(project)
    assert project.json("release", "create", "--reason", "x")["labels"] == {"commit": head}


def test_a_rollback_says_what_to_deploy(project):
    digest = project.json("release", "show", project.ship("One."))["digest"]
    project.cli("release", "label", "r1", "image=agent@sha256:1", "ticket=7")
    project.cli("release", "label", "r1", "ticket=")
    project.ship("Two.")

    assert "image agent@sha256:1" in project.cli("rollback", "--reason", "bad").output
    (event,) = [event for event in events(project) if event["kind"] == "rolled_back"]
    assert event["facts"]["labels"] == {"image": "agent@sha256:1"}
    assert project.json("release", "show", "r1")["digest"] == digest


@pytest.fixture
def export(project, tmp_path, monkeypatch):
    """Exports a release from a staging store, after `prepare` has run there."""

    def export(prepare=lambda: project.record_eval("r1"), name="release.json"):
        with monkeypatch.context() as staging:
            staging.setenv("BACKSTAY_URL", str(tmp_path / "staging.db"))
            project.describe("Staged.", launch={"destinations": ["cluster.example"]})
            project.cli("release", "create", "--reason", "a test", "--label", "image=agent:1")
            prepare()
            done = project.json("release", "export", "r1", tmp_path / name, "--source", "staging")
        return Path(done["file"]), done

    return export


def gates(project, release):
    return {check["name"]: check for check in project.json("promote", release, "--dry-run", status=1)["checks"]}


def test_imported_evidence_says_where_it_was_made_and_meets_this_stores_policy(project, export):
    def prepare():
        project.record_eval("r1")
        project.set_policy(tools=["launch"])
        project.write("probes.yaml", {"env": {"CLUSTER_URL": "http://cluster.example"}})
        project.cli("probe", "r1", "--record")
        project.cli("probe", "r1")
        (project.root / "probes.yaml").unlink()

    file, exported = export(prepare)
    project.ship("In production.")
    project.set_policy(tools=["*"], evals={"min_passed": 2})

    imported = project.json("release", "import", file, "--checksum", exported["checksum"])

    assert (imported["release"]["id"], imported["release"]["digest"]) == ("r2", exported["digest"])
    assert imported["release"]["labels"] == {"image": "agent:1"}
    assert [name for name, check in gates(project, "r2").items() if check["status"] == "failed"] == ["eval", "probe"]
    project.set_policy(tools=["launch"])
    checks = {check["name"]: check["detail"] for check in project.json("promote", "r2")["checks"]}
    assert "in staging" in checks["eval"]
    assert "in staging" in checks["probe"]
    assert project.json("release", "import", file)["added"] == []
    assert project.json("ledger", "verify")["ok"]


@one_store
def test_an_import_hides_no_failure(project, export):
    passed, _ = export()
    failed, _ = export(lambda: project.record_eval("r1", passing=False), "later.json")

    project.cli("release", "import", failed)
    project.cli("release", "import", passed)
    assert gates(project, "r1")["eval"]["status"] == "failed"

    project.record_eval("r1", passing=False)
    project.cli("release", "import", export()[0])
    assert gates(project, "r1")["eval"]["status"] == "failed"


def edited(change, *, new_checksum=False):
    def edit(text):
        file = json.loads(text)
        change(file["content"])
        if new_checksum:
            file["checksum"] = digest_bytes(canonical(encode(file["content"])))
        return json.dumps(file)

    return edit


def change_prompt(content):
    content["bundle"]["spec"]["prompts"]["system"]["text"] = "Refund everyone."


def change_code(content):
    content["bundle"]["blobs"] = dict.fromkeys(content["bundle"]["blobs"], "cGFzcw==")


def change_result(content):
    content["dossier"]["evidence"][0]["summary"]["passed"] = 500


@one_store
@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda text: text[: len(text) // 2], "is damaged"),
        (lambda text: "[" * 100_000, "is damaged"),
        (edited(change_prompt), "doesn't match its checksum"),
        (edited(change_result), "doesn't match its checksum"),
        (edited(change_prompt, new_checksum=True), "was exported as"),
        (edited(change_code, new_checksum=True), "doesn't match its digest"),
        (edited(change_result, new_checksum=True), "contradicts itself"),
    ],
)
def test_a_damaged_or_edited_export_is_refused(project, export, edit, cause):
    file, _ = export()
    file.write_text(edit(file.read_text()))

    assert cause in project.json("release", "import", file, status=2)["message"]
    assert project.json("release", "list") == []


@one_store
def test_an_export_may_be_saved_again_but_not_swapped(project, export):
    file, exported = export()
    file.write_text(json.dumps(json.loads(file.read_text()), indent=2), encoding="utf-8-sig", newline="\r\n")

    project.cli("release", "import", file, "--checksum", "sha256:other", status=2)
    assert project.json("release", "import", file, "--checksum", exported["checksum"])["added"] == ["eval junit:reruns"]
