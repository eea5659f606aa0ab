import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.project import cases, failure, wait_until
from tests.support.supervised import Supervised, is_alive

pytestmark = pytest.mark.parametrize("store_kind", ["sqlite"], indirect=True)

# A worker that does as each line of its input says.
WORKER = """
    import json, os, sys, pathlib, backstay
    agent = backstay.connect()
    def say(value): print(json.dumps(value), flush=True)
    def call(name):
        with agent.run(name) as run:
            result = run.plan("launch", {"case_ids": [name]}).dispatch()
        return [result.outcome, result.reason]
    say({"code": VERSION, "release": os.environ["BACKSTAY_RELEASE"], "cwd": os.getcwd(), "pid": os.getpid()})
    for line in sys.stdin:
        say(eval(line))
"""
# It prints its id and its helper's, and both ignore SIGTERM.
STUBBORN = "trap '' TERM; sleep 600 & echo \"[$$, $!]\"; wait"


@pytest.fixture
def supervise(project):
    started = []

    def start(*arguments, **environment):
        started.append(Supervised(project.root, *arguments, **environment))
        return started[-1]

    yield start
    for supervised in started:
        supervised.close()


def ship(project, version, **manifest):
    project.write("agent.py", WORKER.replace("VERSION", str(version)))
    project.write("config.json", {"limit": version})
    return project.ship(files=["agent.py", "config.json", *manifest.pop("files", [])], **manifest)


def drift(project):
    return project.json("status")["drift"]


def test_code_follows_promotion_and_rollback_while_the_workspace_stays(project, supervise, monkeypatch):
    places = {"workspace": "work", "state_path": "var/state"}
    project.write("work/rules.md", "one")
    ship(project, 1, environment=places, files=["work/rules.md"])
    running = supervise("--", sys.executable, project.root / "agent.py", BACKSTAY_URL="../store/backstay.db")
    first = running.next()
    running.ask("[open(name, 'w').write('kept') for name in ('work/notes', 'var/state/db')]")
    assert running.ask("call('a')")[0] == "SUCCEEDED"

    project.write("work/more.md", "only in r2")
    ship(project, 2, environment=places, files=["work/*.md"])
    second = running.next()
    assert (second["code"], second["release"]) == (2, "r2")
    assert not is_alive(first["pid"])
    assert not Path(first["cwd"]).exists()

    project.cli("rollback", "--reason", "a test")
    assert running.next()["code"] == 1
    assert running.ask("[open('var/state/db').read(), sorted(os.listdir('work'))]") == ["kept", ["notes", "rules.md"]]
    assert (project.root / "work/notes").read_text() == "kept"
    assert running.ask("call('b')")[0] == "SUCCEEDED"
    assert [effect["release"] for effect in project.effects()] == ["r1", "r1"]


def test_it_waits_for_a_drain_and_for_a_call_on_the_wire(project, provider, supervise):
    ship(project, 1)
    running = supervise("--no-overlap", "--", sys.executable, "agent.py")
    running.next()
    running.ask("agent.submit('queued').run")
    ship(project, 2, contract={"in_flight": "drain"})
    wait_until(lambda: "r1 is draining" in running.log)
    running.tell("call('queued')")
    wait_until(lambda: '"r2"' in running.printed)
    assert [(effect["release"], effect["outcome"]) for effect in project.effects()] == [("r1", "SUCCEEDED")]

    provider.script.append("hang")
    running.tell("call('slow')")
    wait_until(lambda: "SENDING" in project.outcomes())
    project.cli("rollback", "--reason", "a test")
    wait_until(lambda: "moving from r2 to r1" in running.log)
    provider.proceed.set()
    wait_until(lambda: running.log.count("running r1") == 2)
    assert project.outcomes() == ["SUCCEEDED", "SUCCEEDED"]


def test_d12_an_edit_just_before_a_call_blocks_it_until_restored_or_released(project, provider, supervise):
    ship(project, 1, runtime={"watch": ["skills/**"]})
    running = supervise("--", sys.executable, "agent.py")
    checkout = Path(running.next()["cwd"])
    outcome, reason = running.ask("[pathlib.Path('config.json').write_text('{\"limit\": 9}'), call('a')][1]")
    assert outcome == "BLOCKED"
    assert "config.json was edited" in reason

    kept = Path(project.json("drift", "restore")[0]["kept"])
    assert (kept / "config.json").read_text() == '{"limit": 9}'
    assert running.ask("call('b')")[0] == "SUCCEEDED"

    (checkout / "skills").mkdir()
    (checkout / "skills/new.md").write_text("Do as you like.")
    (checkout / "system.md").write_text("Another prompt.")
    (checkout / "config.json").unlink()
    wait_until(lambda: "config.json was removed" in str(drift(project)))
    (command,) = [item["command"] for item in project.json("status")["attention"] if "drifted" in item["problem"]]
    created = project.json(*shlex.split(command)[1:])
    assert created["changed"] == ["prompts.system", "files"]
    assert list(project.json("release", "show", "r2")["spec"]["files"]) == ["agent.py", "skills/new.md"]
    project.record_eval("r2")
    project.cli("promote", "r2", "--waive", "probe", "--reason", "a test")
    assert running.next()["release"] == "r2"
    assert running.ask("call('c')")[0] == "SUCCEEDED"
    assert project.outcomes().count("SUCCEEDED") == 2


def test_a_rollback_keeps_edits_out_of_the_workspace_but_loses_none(project, supervise):
    settings = {"environment": {"workspace": "work"}, "files": ["work/rules.md"]}
    for text in ("one", "two"):
        project.write("work/rules.md", text)
        project.ship(**settings)
    running = supervise("--", "sh", "-c", 'echo "\\"$(cat work/rules.md)\\""; exec sleep 600')
    assert running.next() == "two"
    project.write("work/rules.md", "edited")
    project.cli("rollback", "--reason", "a test")
    assert running.next() == "one"
    assert Path(re.search(r"kept (\S+),", running.log)[1], "work/rules.md").read_text() == "edited"
    assert project.json("drift", "capture", "--reason", "a test")["parent"] == "r2"


def test_a_process_that_began_on_an_edit_restarts_once_that_is_undone(project, supervise):
    project.write("work/rules.md", "released")
    project.ship(environment={"workspace": "work"}, files=["work/rules.md"])
    project.write("work/rules.md", "edited")
    running = supervise("--", "sh", "-c", 'echo "\\"$(cat work/rules.md)\\""; exec sleep 600')
    assert running.next() == "edited"
    wait_until(lambda: drift(project))
    project.cli("drift", "restore")
    assert running.next() == "released"

    shutil.rmtree(re.search(r"running r1 in (\S+),", running.log)[1])
    project.ship("Another prompt.", environment={"workspace": "work"}, files=["work/rules.md"])
    assert running.next() == "released"
    wait_until(lambda: not drift(project))


def test_a_killed_supervisor_leaves_no_process_and_no_drift(project, supervise):
    project.ship()
    killed, other = (supervise("--grace", 0.2, "--", "sh", "-c", STUBBORN, BACKSTAY_LEASE="1.5") for _ in range(2))
    pids = killed.next()
    other.next()
    for running in (killed, other):
        said = wait_until(lambda running=running: re.search(r"running r1 in (\S+),", running.log))
        Path(said[1], "system.md").write_text("edited")
    wait_until(lambda: len(drift(project)) == 2)
    killed.process.kill()
    wait_until(lambda: not any(map(is_alive, pids)))
    wait_until(lambda: len(drift(project)) == 1)
    with project.connect().run("a") as run:
        assert failure(run, "launch", cases("a")).outcome == "BLOCKED"
    other.process.terminate()
    assert other.wait() == 128 + signal.SIGKILL
    assert drift(project) == []


def test_signals_and_statuses_pass_through(project, supervise):
    project.ship()
    script = "trap 'echo 1' HUP; trap 'exit 42' INT; echo 0; while :; do sleep 0.05; done"
    running, done = supervise("--", "sh", "-c", script), supervise("--", "true")
    assert running.next() == 0
    running.process.send_signal(signal.SIGHUP)
    assert running.next() == 1
    running.process.send_signal(signal.SIGINT)
    assert (running.wait(), done.wait()) == (42, 0)
    assert project.json("status")["workers"] == []
    assert [path.name for path in (project.root / ".backstay/exec").iterdir()] == [".gitignore"]


def test_a_crash_loop_backs_off_and_a_rollback_ends_it(project, supervise):
    project.ship("good")
    running = supervise("--", "sh", "-c", "grep -q good system.md && echo 1 && exec sleep 600")
    running.next()
    project.ship("bad")
    wait_until(lambda: "trying again in 2 s" in running.log)
    project.cli("rollback", "--reason", "a test")
    assert running.next() == 1
    assert re.findall(r"again in (\S+) s", running.log)[:4] == ["0.25", "0.5", "1", "2"]
    again = supervise("--restarts", 1, "--", "sh", "-c", "exit 7")
    assert again.wait() == 7
    assert again.log.count("running r1") == 2


def test_what_cannot_run_is_refused_with_the_cause(project):
    project.describe()
    assert "no release is active" in project.cli("exec", "--", "true", status=1).stderr
    project.ship()
    project.write("main.py", "")
    assert "main.py is not part of r1" in project.cli("exec", "--", sys.executable, "main.py", status=2).stderr
    assert "can't be run" in project.cli("exec", "--", "no-such-program", status=2).stderr


def test_the_process_outlives_an_outage_of_the_store(project, server, supervise):
    ship(project, 1)
    over_http = {"BACKSTAY_URL": server.url, "BACKSTAY_TOKEN": server.token("agent")}
    running = supervise("--", sys.executable, "agent.py", **over_http)
    pid = running.next()["pid"]
    server.stop()
    wait_until(lambda: "carrying on without the store" in running.log)
    assert running.ask("os.getpid()") == pid
    server.start()
    wait_until(lambda: "answers again" in running.log)
    assert running.ask("call('a')")[0] == "SUCCEEDED"


def test_the_example_in_the_docs(tmp_path, monkeypatch, store_kind):
    page = (Path(__file__).parents[2] / "docs/exec.md").read_text()
    script, printed = re.search(r"```sh\n(.*?)```.*?```text\n(.*?)```", page, re.DOTALL).groups()
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith(printed)
