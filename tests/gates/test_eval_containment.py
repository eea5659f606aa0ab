"""An eval changes none of the project's files, and whatever it starts serves the release under test."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.support.gateway import ship_tools
from tests.support.project import wait_until
from tests.support.versions import BOTH_STORES

PYTHON = sys.executable
SERVER = Path(__file__).parents[1] / "mcp" / "scripted_server.py"
THROUGH_THE_GATEWAY = """
import asyncio, sys
from mcp import Client, StdioServerParameters

async def main():
    server = ["sh", "-c", f"cd {sys.argv[1]} && exec {sys.executable} -S {sys.argv[2]}"]
    gateway = ["-m", "backstay", "mcp", "--manifest", sys.argv[3], "--", *server]
    async with Client(StdioServerParameters(command=sys.executable, args=gateway), mode="legacy") as client:
        assert {tool.name for tool in (await client.list_tools()).tools} == {"mail", "only_in_r2"}
        assert not (await client.call_tool("mail", {})).is_error

asyncio.run(main())
"""
WORKER = """
import backstay, os, sys
os.environ["CLUSTER_URL"] = sys.argv[3]
with backstay.connect(manifest=sys.argv[1], url=sys.argv[2]).run("eval") as run:
    assert (run.release.id, run.call("launch", {"case_ids": ["c-1"]})["sent"]) == ("r2", False)
"""


def eval_run(project, release, *command, status=0):
    return project.cli("eval", "run", release, "--", *command, status=status).output


def has_result(project, release):
    return "no eval record" not in project.json("release", "show", release)["standing"][0]["detail"]


def test_a_gateway_with_the_sdks_emptied_environment_serves_the_candidate(project, tmp_path, monkeypatch):
    monkeypatch.delenv("BACKSTAY_URL")
    tools = {name: {"schema": {"type": "object"}} for name in ("mail", "only_in_r2")}
    project.write("../mail/tools.json", [{"name": name, "inputSchema": {"type": "object"}} for name in tools])
    ship_tools(project, {"mail": tools["mail"]})
    project.write("backstay.yaml", {"agent": "eval-ops", "tools": tools})
    project.cli("release", "create", "--reason", "a test")
    # As an argument of the eval, the project's path would be turned into the copy's.
    script = project.write("../eval.py", THROUGH_THE_GATEWAY.replace("sys.argv[3]", repr(str(project.root))))

    assert "1 write recorded and not sent" in eval_run(project, "r2", PYTHON, script, tmp_path / "mail", SERVER)

    received = [json.loads(line).get("method") for line in (tmp_path / "mail" / "received").read_text().splitlines()]
    assert ("tools/list" in received, "tools/call" in received, project.effects()) == (True, False, [])


def start_worker(project, provider):
    script = project.write("../worker.py", WORKER)
    return f"env -i {PYTHON} {script} {project.root} {project.database_url} {provider.url}"


@BOTH_STORES
@pytest.mark.parametrize("uncontained", ["", "1"])
def test_a_worker_with_no_environment_and_the_real_url_sends_nothing(project, provider, monkeypatch, uncontained):
    project.ship("one")
    project.create("two")
    monkeypatch.setenv("BACKSTAY_UNCONTAINED", uncontained)
    assert "1 write recorded" in eval_run(
        project, "r2", "sh", "-c", f"cd / && setsid -w {start_worker(project, provider)}"
    )
    assert (provider.requests, project.effects()) == ([], [])


def test_a_process_that_outlives_its_eval_is_kept_from_the_real_store(project, provider, tmp_path):
    project.ship("one")
    project.create("two")
    wait = f"while [ ! -e {tmp_path}/go ]; do sleep 0.05; done"
    eval_run(
        project, "r2", "sh", "-c", f"(cd /; {wait}; {start_worker(project, provider)}) > {tmp_path}/store/log 2>&1 &"
    )
    (tmp_path / "go").touch()
    log = tmp_path / "store" / "log"
    wait_until(lambda: log.exists() and "may not open the real store" in log.read_text())
    assert provider.requests == []


def test_nothing_is_recorded_if_a_worker_had_other_code_or_another_release_took_over(project, provider):
    project.ship("one")
    project.create("two")
    project.write("cluster.py", (project.root / "cluster.py").read_text() + "\nDRAFT = True\n")
    swallowed = f"{start_worker(project, provider)} || true"
    assert "couldn't serve r2" in eval_run(project, "r2", "sh", "-c", swallowed, status=1)

    command = f"{PYTHON} -m backstay"
    waivers = "--waive eval --waive probe --reason x"
    swap = f"cp -r . ../copy; cd ../copy; echo new > system.md; {command} release create --reason x"
    assert "in the place of r1" in eval_run(
        project, "r1", "sh", "-c", f"{swap}; {command} promote r2 {waivers}", status=1
    )
    assert (has_result(project, "r2"), provider.requests) == (False, [])


def test_an_eval_clears_its_copy_of_a_large_file_and_never_the_original(project, tmp_path):
    project.create()
    threads, elsewhere = project.root / "threads.db", tmp_path / "volume" / "orders.db"
    threads.write_bytes(os.urandom(2_000_000))
    project.write("../volume/orders.db", "orders")
    (project.root / "orders.db").symlink_to(elsewhere)
    project.write("data/CACHEDIR.TAG", "")
    files = [threads, elsewhere, project.write("data/set.csv", "rows")]
    before = [(file.read_bytes(), file.stat().st_mode) for file in files]

    eval_run(project, "r1", "sh", "-c", ": > threads.db && test ! -s threads.db && grep -q rows data/set.csv")
    denied = [f": > {threads}", f"rm {threads}", f"chmod 0 {threads}", ": > orders.db", "rm data/set.csv"]
    denied += [f"touch {project.root}/new", f"mv {project.root} {tmp_path}/volume/moved"]
    printed = eval_run(project, "r1", "sh", "-c", " && ".join(f"! ({change})" for change in denied))

    assert f"stopped a change to {threads}" in printed
    assert [(file.read_bytes(), file.stat().st_mode) for file in files] == before


def test_an_eval_keeps_its_network_its_caches_and_its_report(project, provider, tmp_path, monkeypatch):
    project.create()
    monkeypatch.setenv("HOME", str(tmp_path))
    project.write("../.cache/models", "")
    project.write("node_modules/runner/index.js", "")
    reach = f"import socket; socket.create_connection(('127.0.0.1', {provider.url.rpartition(':')[2]}))"
    steps = [
        f'{PYTHON} -S -c "{reach}"',
        "echo kept > ~/.cache/models",
        "mkdir ~/.runner node_modules/.cache",
        "mktemp",
    ]
    steps += ["""echo '{"suite": "s", "cases": [{"name": "a", "status": "passed"}]}' > "$0" """]
    report = project.root / "report.json"

    project.cli("eval", "run", "r1", "--report", report, "--", "sh", "-c", " && ".join(steps), report)

    assert ((tmp_path / ".cache" / "models").read_text(), report.exists()) == ("kept\n", True)
