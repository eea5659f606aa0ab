"""Creating, comparing, checking out, promoting and retiring releases, through the commands."""

import json

from tests.support.project import CASES, schema


def test_the_same_content_is_the_same_release_and_a_checkout_gives_it_again(project, tmp_path, store_kind):
    first = project.ship()
    project.create("Another prompt.")
    (project.root / "cluster.py").unlink()

    said = project.cli("release", "checkout", first, tmp_path / "again").stdout
    # A database's URL may hold a password.
    assert (project.database_url in said) == (store_kind == "sqlite")
    again = project.json("release", "create", tmp_path / "again", "--reason", "the old one")

    assert (again["id"], again["created"]) == ("r1", False)
    listed = [(found["id"], found["stage"], found["parent"]) for found in project.json("release", "list")]
    assert listed == [("r1", "active", None), ("r2", "candidate", "r1")]


def test_diff_names_the_components_and_shows_prompts_and_schemas_line_by_line(project):
    project.create("Be careful.\nRe-run flaky cases.\n")
    wider = {"schema": schema(CASES | {"sha": {"type": "string"}}), "destinations": ["cluster.example.com"]}
    project.create("Be careful.\nRe-run all cases.\n", launch=wider)

    printed = project.cli("release", "diff", "r1", "r2").stdout

    assert project.json("release", "diff", "r1", "r2")["changed"] == ["prompts.system", "tools.launch"]
    for line in ("-Re-run flaky cases.", "+Re-run all cases.", '+    "sha": {', "reaches cluster.example.com"):
        assert line in printed


def test_a_release_needs_a_passing_eval_or_a_waiver_on_the_record(project):
    release = project.create()
    promote = ("promote", release, "--waive", "probe", "--reason", "no time")
    assert "no eval record" in project.cli(*promote, status=1).output
    project.record_eval(release, passing=False)
    assert "1 failed" in project.json(*promote, status=1)["message"]
    project.cli("promote", release, "--waive", "eval", status=2)
    assert project.json("status")["active"] is None

    project.cli(*promote, "--waive", "eval")

    promoted = next(event for event in project.json("ledger", "export") if event["kind"] == "promoted")
    assert (sorted(promoted["facts"]["waived"]), promoted["facts"]["reason"]) == (["eval", "probe"], "no time")
    assert not project.json("release", "show", release)["known_good"]


def test_retiring_replans_a_draining_releases_work_and_spares_the_active_one(project):
    project.ship()
    project.connect(worker=False).submit("queued")
    project.ship("A new prompt.", contract={"in_flight": "drain"})

    project.cli("retire", "r2", status=1)
    assert project.json("retire", "r1")["replanned"] == 1

    assert project.run_status("queued") == "REPLAN_REQUIRED"
    assert project.json("runs", "cancel", "queued") == {"cancelled": ["queued"]}
    assert project.json("status")["stages"] == {"r1": "retired", "r2": "active"}


def test_exit_statuses_tell_bad_input_from_an_unavailable_store(backstay, tmp_path, monkeypatch):
    assert "backstay init" in backstay("status", status=2).stderr
    (tmp_path / "backstay.yaml").write_text("agent: ops\ntools: {}\nsamplng: {}\n")
    mistake = backstay("release", "create", "--reason", "x", status=2).stderr
    assert "backstay.yaml:3" in mistake.replace(", line ", ":")
    assert "sampling" in mistake
    assert json.loads(backstay("why", "nothing", "--json", status=2).stdout)["error"] == "InvalidInput"

    monkeypatch.setenv("BACKSTAY_URL", str(tmp_path / "backstay.yaml"))
    assert "unavailable" in backstay("status", status=3).stderr
