import subprocess
import sys
from pathlib import Path

import pytest

import backstay
from backstay.engine import environment
from tests.support.project import cases, failure, schema
from tests.support.versions import BOTH_STORES, ONE_STORE

LOOPBACK = {"destinations": ["127.0.0.1"]}


def probe(project, *args, status=0):
    report = project.json("probe", *args, status=status)
    return {result["name"]: "; ".join(result["problems"]) for result in report["results"]}, report["check"]


@pytest.fixture(autouse=True)
def nothing_attested(monkeypatch):
    monkeypatch.setattr(environment, "_sources", {})


def test_a_recorded_probe_opens_the_gate_and_sends_nothing(project, provider):
    release = project.create(launch=LOOPBACK)
    project.record_eval(release)
    assert "no passing probe sends launch" in project.cli("promote", release, status=1).output

    assert probe(project, "--record")[0] == {"launch": ""}
    assert "POST 127.0.0.1/launch" in (project.root / "probes.yaml").read_text()
    checks = {check["name"]: check["status"] for check in project.json("promote", release)["checks"]}
    assert checks["probe"] == "passed"
    assert (provider.requests, project.effects()) == ([], [])


@ONE_STORE
def test_a_probe_sees_each_kind_of_change(project, provider):
    with_default = schema({"case_ids": {"type": "array"}, "suite": {"default": "nightly"}})
    tools = {"ticket": {"schema": schema(), "approval": True}, "look": {"schema": schema(), "effect": "read"}}
    tools["stray"] = {"python": "cluster:launch", "schema": schema()}
    project.create(launch=LOOPBACK | {"schema": with_default}, tools=tools)
    project.set_policy(arguments={"launch": {"properties": {"case_ids": {"maxItems": 1}}}})
    one = cases("c-1")
    probes = {
        "arguments": {"tool": "launch", "args": one, "expect": {"calls": [{"tool": "launch", "args": one}]}},
        "policy": {"tool": "launch", "args": cases("c-1", "c-2")},
        "body": {"tool": "launch", "args": one, "expect": {"requests": [{"request": "POST *", "body": {"args": 1}}]}},
        "class": {"tool": "look", "args": one, "expect": {"calls": [{"tool": "look", "effect": "write"}]}},
        "stray": {"tool": "stray", "args": one},
        "mcp": {"tool": "ticket", "args": one, "expect": {"calls": [{"tool": "ticket", "decision": "approval"}]}},
        "lost": {"tool": "launch", "args": one, "answers": [{"drop": True}]},
    }
    probes["lost"]["expect"] = {"calls": [{"tool": "launch", "outcome": "UNKNOWN"}]}
    project.write("probes.yaml", {"probes": probes})

    problems, check = probe(project, status=1)
    assert '"suite":"nightly"' in problems["arguments"]
    assert "ended BLOCKED" in problems["policy"]
    assert "the body of POST 127.0.0.1/launch" in problems["body"]
    assert problems["class"] == "look is a read, expected a write"
    assert "which only another tool declares" in problems["stray"]
    assert problems["mcp"] == problems["lost"] == ""
    assert check["detail"].startswith("5 probes failed")
    assert provider.requests == []

    blocked = {"tool": "ticket", "args": {}, "expect": {"calls": [{"tool": "ticket", "decision": "blocked"}]}}
    project.write("probes.yaml", {"probes": {"blocked": blocked}})
    problems, check = probe(project, status=1)
    assert (problems, "ticket" in check["detail"]) == ({"blocked": ""}, True)


BROWSING = """
    from pathlib import Path
    from playwright.sync_api import sync_playwright

    def post(**args):
        with sync_playwright() as playwright:
            page = playwright.chromium.launch_persistent_context("profiles/PROFILE").new_page()
            page.goto("https://wiki.test/new?session=1")
            page.get_by_label("Body").fill(Path("work/notes.txt").read_text())
        Path("work/notes.txt").write_text("posted")

    def nightly(run):
        run.call("post", run.payload)
"""


@ONE_STORE
def test_a_probe_catches_yesterdays_browser_profile(project):
    def create(profile):
        project.write("wiki.py", BROWSING.replace("PROFILE", profile))
        post = {"python": "wiki:post", "schema": {"type": "object"}, "destinations": ["wiki.test"]}
        launch = {"effect": "read", "compensate": None, "reconcile": None}
        place = {"browser_profile": "ops", "workspace": "work"}
        return project.create(launch=launch, tools={"post": post}, environment=place)

    notes = project.write("fixture/notes.txt", "hello")
    file = project.write("probes.yaml", "fixture: fixture  # mine\nprobes:\n  post: {task: 'wiki:nightly'}\n")
    problems, check = probe(project, create("ops"), "--record")
    assert set(problems.values()) == {""}
    assert "nothing attested its workspace" in check["detail"]
    assert all(text in file.read_text() for text in ("# mine", "open wiki.test/new", "fill Body hello"))
    assert notes.read_text() == "hello"

    problems, _ = probe(project, create("ops-yesterday"), status=1)
    assert problems["post"] == "the worker doesn't fit r2: its browser_profile is profiles/ops-yesterday, not ops"


@ONE_STORE
def test_a_worker_serves_only_while_it_has_the_releases_environment(project, provider, tmp_path):
    project.write("opening.py", "import backstay\n\ndef open_(path):\n    backstay.attest(state_path=path)\n")
    tools = {"open": {"python": "opening:open_", "schema": {"type": "object"}, "effect": "read"}}
    project.ship(environment={"browser_profile": "ops", "state_path": "state"}, tools=tools)
    agent, link = project.connect(), tmp_path / "current" / "ops"
    with agent.run("nothing attested") as run:
        run.call("launch", cases("c-1"))
        assert "its state_path is /old/state-1, not state" in failure(run, "open", {"path": "/old/state-1"}).reason
        run.call("open", {"path": "/new/state"})

    link.parent.mkdir()
    link.symlink_to(tmp_path / "yesterday")
    backstay.attest(browser_profile=link)
    with pytest.raises(backstay.Refused, match=r"its browser_profile is \S+/yesterday, not ops"), agent.run("stale"):
        pass
    backstay.attest(browser_profile=tmp_path / "ops")
    with agent.run("mended"):
        pass


@ONE_STORE
@pytest.mark.skipif(not any(Path("/proc/self/task").glob("*/children")), reason="only Linux shows child processes")
def test_a_running_browser_outranks_what_the_worker_says(project, tmp_path):
    project.ship(environment={"browser_profile": "ops"})
    command = [sys.executable, "-c", "print(flush=True); input()", f"--user-data-dir={tmp_path}/yesterday"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as browser:
        browser.stdout.readline()
        agent = project.connect(environment={"browser_profile": "ops"})
        with pytest.raises(backstay.Refused, match="yesterday, not ops"), agent.run("stale"):
            pass
        browser.communicate(b"\n")
    with agent.run("closed"):
        pass


@ONE_STORE
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("probes:\n  a: {tool: launch, expct: {}}", "line 2: probes.a.expct: unknown key"),
        ("probes:\n  a: {args: {}}", "give either tool or task"),
        ("fixture: nowhere", "there is no folder nowhere"),
    ],
)
def test_a_mistake_in_the_file_is_named_and_nothing_is_recorded(project, text, message):
    project.create()
    file = project.write("probes.yaml", text)
    assert message in project.cli("probe", "r1", "--record", status=2).output
    assert (file.read_text(), project.json("release", "show", "r1")["evidence"]) == (text, [])


@BOTH_STORES
def test_probes_count_only_under_the_rules_that_they_ran_under(project):
    project.record_eval(project.create(launch={"python": None, "reconcile": None, "compensate": None}))
    probe(project, "--record")
    (project.root / "probes.yaml").unlink()

    project.set_policy(canary={"failed_margin": 0.5})
    project.cli("promote", "r1", "--dry-run")
    project.set_policy(arguments={"launch": {"properties": {"case_ids": {"minItems": 2}}}})
    assert "its probes ran under p0" in project.cli("promote", "r1", status=1).stdout
    project.write("probes.yaml", {"probes": {"launch": {"tool": "launch", "args": cases("c-1")}}})
    assert "1 probe failed" in project.cli("promote", "r1", status=1).stdout
