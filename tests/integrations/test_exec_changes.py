"""`backstay exec` changes release with no gap, for web servers and for queue workers."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path

import pytest

from backstay.control.rollouts import HANDOVER_SECONDS
from tests.support.fleet import Chats, Fleet, create_edition, request
from tests.support.project import wait_until
from tests.support.supervised import Supervised, is_alive

on_sqlite = pytest.mark.parametrize("store_kind", ["sqlite"], indirect=True)
NO_PROBES = ("--waive", "probe", "--reason", "a test")
LISTEN = ("--listen", "127.0.0.1:0", "--")
UVICORN = (*LISTEN, sys.executable, "-m", "uvicorn", "web_agent:app", "--log-level", "warning")
GUNICORN = (*LISTEN, sys.executable, "-m", "gunicorn", "--no-control-socket", "--workers", "2", "wsgi:app")

WSGI = """
    import json, os, backstay
    agent = backstay.connect()
    def app(environ, start_response):
        asked = json.loads(environ["wsgi.input"].read() or "null")
        with agent.run(os.urandom(8).hex()) as run:
            answer = {"release": run.release.id, "edition": EDITION, "asked": asked}
        start_response("200 OK", [])
        return [json.dumps(answer).encode()]
"""
QUEUE_WORKER = """
    import json, os, pathlib, time, backstay
    agent = backstay.connect()
    START
    while True:
        for job in sorted(pathlib.Path(os.environ["QUEUE"]).glob("*.job")) if agent.ready() else ():
            try:
                job.rename(job.with_suffix(".taken"))
            except FileNotFoundError:
                continue
            with agent.run(job.stem) as run:
                run.call("launch", {"case_ids": [job.stem, "a", EDITION]})
                while job.with_suffix(".slow").exists():
                    time.sleep(0.02)
                run.call("launch", {"case_ids": [job.stem, "b", EDITION]})
            print(json.dumps([job.stem, EDITION]), flush=True)
            break
        time.sleep(0.05)
"""


@pytest.fixture
def supervise(project):
    with ExitStack() as stack:

        def start(*arguments, **options):
            return stack.enter_context(closing(Supervised(project.root, *arguments, **options)))

        yield start


def edition(project, name):
    release, _ = create_edition(project, name, files=["web_agent.py"])
    project.cli("promote", release, *NO_PROBES)
    return release


def ship(project, file, code, name, start=""):
    project.write(file, code.replace("EDITION", repr(name)).replace("START", start))
    release = project.create(files=[file])
    project.record_eval(release)
    project.cli("promote", release, *NO_PROBES)


def stages(project):
    return project.json("status")["stages"]


def test_four_web_workers_refuse_no_request_through_a_promotion_and_an_immediate_rollback(project, provider, supervise):
    r1 = edition(project, "one")
    with closing(Fleet(lambda _: supervise(*UVICORN))) as fleet, ExitStack() as stack:
        for _ in range(4):
            fleet.start(project.root)
        fleet.await_ready()
        chats = Chats(fleet.balancer)
        stack.callback(chats.stop)
        chats.await_releases(r1)

        r2 = edition(project, "two")
        wait_until(lambda: stages(project)[r1] == "retired", 120)
        chats.await_releases(r2)

        plan = project.json("rollback", "--reason", "a test")
        assert (plan["refusing"], plan["outgoing"], plan["handed_over"]) == (0, {}, [r2])
        assert stages(project) == {r1: "active", r2: "retired"}
        sent_by_r2 = len(project.effects("--release", r2, "--limit", 100_000))
        start = len(chats.answered)
        wait_until(lambda: chats.failures or len({turn["pid"] for turn in chats.answered[start + 3 :]}) == 4, 120)

    faults = chats.faults(provider, {r1: "one", r2: "two"})
    assert {kind: found for kind, found in faults.items() if found} == {}
    assert {turn["release"] for turn in chats.answered[start + 3 :]} == {r1}
    assert len(project.effects("--release", r2, "--limit", 100_000)) == sent_by_r2
    assert project.sql("SELECT run, turn FROM intents GROUP BY run, turn HAVING count(DISTINCT release) > 1") == []
    assert project.sql("SELECT * FROM failed_turns") == []
    assert project.json("ledger", "verify")["ok"]


@on_sqlite
def test_a_turn_that_outlasts_the_handover_sends_nothing_after_the_rollback(project, provider, supervise):
    r1, r2 = edition(project, "one"), edition(project, "two")
    port, answers = supervise(*UVICORN).port, []
    provider.script.append("hang")
    slow = threading.Thread(target=lambda: answers.append(request(port, "/chat", {"chat": "a", "message": "m1"})))
    slow.start()
    wait_until(lambda: provider.requests)
    began = time.monotonic()
    plan = project.json("rollback", "--reason", "a test")
    assert time.monotonic() - began >= HANDOVER_SECONDS
    assert (stages(project)[r2], len(plan["on_the_wire"])) == ("retired", 1)

    # The old code doesn't wait for that turn.
    assert json.loads(request(port, "/chat", {"chat": "b", "message": "m1"})[1])["release"] == r1
    provider.proceed.set()
    slow.join()
    assert answers[0][0] == 503
    assert [effect["outcome"] for effect in project.effects("--release", r2)] == ["SUCCEEDED", "STALE"]


@on_sqlite
def test_one_connection_to_gunicorn_outlives_a_broken_release_a_good_one_and_a_rollback(project, supervise):
    ship(project, "wsgi.py", WSGI, "one")
    running = supervise(*GUNICORN)
    with closing(HTTPConnection("127.0.0.1", running.port, timeout=60)) as connection:
        connection.connect()
        connection.auto_open = 0

        def ask():
            connection.request("POST", "/", "7")
            answer = json.loads(connection.getresponse().read())
            assert answer["asked"] == 7
            return answer["release"], answer["edition"]

        assert ask() == ("r1", "one")
        ship(project, "wsgi.py", WSGI + "    raise OSError('it fails after it has connected')\n", "broken")
        wait_until(lambda: ask() == ("r1", "one") and "r2 didn't start, so r1 keeps running" in running.log, 60)
        assert ask() == ("r1", "one")

        ship(project, "wsgi.py", WSGI, "three")
        wait_until(lambda: ask() == ("r3", "three"), 60)
        wait_until(lambda: stages(project)["r1"] == "retired")
        project.cli("rollback", "r1", "--reason", "a test")
        assert ask() == ("r1", "one")
    assert project.sql("SELECT * FROM failed_turns") == []


@on_sqlite
def test_a_queue_worker_is_replaced_between_jobs_and_only_by_one_that_is_ready(project, provider, supervise, tmp_path):
    (queue := tmp_path / "queue").mkdir()
    ship(project, "worker.py", QUEUE_WORKER, "one")
    running = supervise("--", sys.executable, "worker.py", QUEUE=str(queue))

    def do(job):
        (queue / f"{job}.job").touch()
        return running.next()

    assert do("first") == ["first", "one"]
    ship(project, "worker.py", QUEUE_WORKER, "hangs", start="print(0, flush=True); time.sleep(600)")
    assert running.next() == 0
    assert do("second") == ["second", "one"]

    (queue / "long.slow").touch()
    (queue / "long.job").touch()
    wait_until(lambda: len(provider.requests) == 5)
    ship(project, "worker.py", QUEUE_WORKER, "three")
    wait_until(lambda: "moving from r1 to r3" in running.log)
    assert do("third") == ["third", "three"]
    (queue / "long.slow").unlink()
    assert running.next() == ["long", "one"]
    # The signal gave it no time to end its lease, which lasts 30 s.
    wait_until(lambda: stages(project) == {"r1": "retired", "r2": "retired", "r3": "active"}, 20)
    assert project.outcomes() == ["SUCCEEDED"] * 8


@on_sqlite
def test_without_overlap_the_old_process_has_gone_before_the_new_one_starts(project, supervise, tmp_path):
    code = f"""
        import fcntl, time, backstay
        fcntl.flock(lock := open({str(tmp_path / "lock")!r}, "w"), fcntl.LOCK_EX | fcntl.LOCK_NB)
        backstay.connect()
        print('"' + EDITION + '"', flush=True)
        time.sleep(600)
    """
    ship(project, "worker.py", code, "one")
    running = supervise("--no-overlap", "--", sys.executable, "worker.py")
    assert running.next() == "one"
    ship(project, "worker.py", code, "two")
    assert running.next() == "two"
    assert "trying again" not in running.log


@on_sqlite
def test_as_a_containers_first_process_in_a_read_only_folder(project, supervise, tmp_path):
    namespaces = ["unshare", "--map-root-user", "--mount", "--pid", "--fork"]
    if subprocess.run([*namespaces, "true"], capture_output=True).returncode:
        pytest.skip("namespaces are forbidden here")
    read_only = 'mount --bind "$0" "$0" && mount -o remount,bind,ro "$0" && cd "$0" && exec "$@"'
    project.ship()
    # The orphan leaves the process group, and ends at once.
    script = 'trap \'exit 42\' TERM; (setsid true &); echo "[$PPID, \\"$PWD\\"]"; while :; do sleep 0.05; done'
    running = supervise("--", "sh", "-c", script, prefix=[*namespaces, "sh", "-c", read_only, project.root])
    parent, checkout = running.next()
    assert parent == 1
    assert not Path(checkout).is_relative_to(project.root)

    def children(pid):
        return subprocess.run(["pgrep", "-P", str(pid)], capture_output=True, text=True).stdout.split()

    (first,) = children(running.process.pid)
    wait_until(lambda: len(children(first)) == 2)  # The command and its guard, and no zombie.
    assert all(map(is_alive, children(first)))
    os.kill(int(first), signal.SIGTERM)
    assert running.wait() == 42
    assert not Path(checkout).exists()


@on_sqlite
def test_a_request_in_flight_is_answered_when_exec_is_stopped(project, provider, supervise):
    edition(project, "one")
    running, answers = supervise(*UVICORN), []
    provider.script.append("hang")
    asked = {"chat": "a", "message": "m1"}
    slow = threading.Thread(target=lambda: answers.append(request(running.port, "/chat", asked)))
    slow.start()
    wait_until(lambda: provider.requests)
    running.process.terminate()
    wait_until(lambda: request(running.port, "/ready")[0] == 0)
    provider.proceed.set()
    slow.join()
    running.wait()
    assert (answers[0][0], project.json("status")["workers"]) == (200, [])


@on_sqlite
def test_an_address_that_cannot_be_used_is_refused(project, provider):
    project.ship()
    for address in ("8000", ":8000", "localhost:http", "localhost:70000"):
        assert "is not HOST:PORT" in project.cli("exec", "--listen", address, "--", "true", status=2).stderr
    taken = re.search(r"127\.0\.0\.1:\d+", provider.url)[0]
    assert "can't listen on" in project.cli("exec", "--listen", taken, "--", "true", status=2).stderr
