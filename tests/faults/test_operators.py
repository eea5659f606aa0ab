"""Ctrl-C in the middle of a command, and two operators at once."""

import itertools
import json
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, closing, suppress
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

import backstay
from backstay.cli import main
from backstay.client import open_backend
from backstay.control.approvals import approve, reject
from backstay.control.compensation.plan import Selection
from backstay.control.compensation.procedure import compensate
from backstay.control.effects import resolve
from backstay.control.halting import resume
from backstay.control.rollback.plan import RollbackRequest
from backstay.control.rollback.procedure import roll_back
from backstay.control.runs import unblock_run
from backstay.control.status import history
from backstay.core.calls import Outcome
from backstay.core.errors import Refused
from backstay.store.sqlite import SqliteConnection
from tests.support.project import AGENT, cases, failure, schema, wait_until
from tests.support.versions import BOTH_STORES, ONE_STORE, save

WHY = ("--reason", "a test")
TABLES = ("agents", "releases", "runs", "intents", "states", "tokens", "policies")


@pytest.fixture
def incident(project, provider):
    """Two releases, a run with state, and one intent each that succeeded, is unknown and awaits approval."""
    tools = {"deploy": {"python": "cluster:launch", "schema": schema(), "approval": True}}
    project.ship(tools=tools, launch={"key": "{case_ids}"})
    project.ship("Worse.", tools=tools, launch={"key": "{case_ids}"})
    project.create("A candidate.")
    with project.connect() as agent:
        save(agent, "saved", {"done": 1})
        with agent.run("done") as run:
            run.call("launch", cases("a"))
        with agent.run("open") as run:
            provider.script.append("lose")
            unknown = failure(run, "launch", cases("b")).intent_id
            waiting = failure(run, "deploy", cases("c")).intent_id
    return {"succeeded": project.effects()[0]["id"], "unknown": unknown, "waiting": waiting}


def every_command(group=main, words=()):
    for name in group.list_commands(None):
        command = group.get_command(None, name)
        yield from every_command(command, (*words, name)) if isinstance(command, click.Group) else [(words, command)]


def test_every_command_is_inside_the_shell_that_handles_ctrl_c():
    wrapper = main.get_command(None, "halt").callback.__code__
    assert [command.name for _, command in every_command() if command.callback.__code__ is not wrapper] == []


@ONE_STORE
def test_ctrl_c_at_each_statement_changes_all_or_nothing(project, incident, monkeypatch, tmp_path):
    commands = [
        ("halt",),
        ("rollback", *WHY),
        ("policy", "set", project.write("../policy.yaml", {"tools": ["launch"]})),
        ("approve", incident["waiting"]),
        ("reject", incident["waiting"]),
        ("resolve", incident["unknown"], "--as", "SUCCEEDED", *WHY),
        ("free", incident["succeeded"], *WHY),
        ("runs", "cancel", "open", *WHY),
        ("state", "reset", "saved", *WHY),
        ("ledger", "erase", "--run", "done", *WHY),
        ("token", "create", "--role", "viewer"),
    ]
    store, kept, countdown = Path(project.database_url), tmp_path / "kept.db", [0]
    shutil.copy(store, kept)
    query = SqliteConnection.query

    def interrupted(connection, sql, params):
        rows = query(connection, sql, params)
        countdown[0] -= (is_writing := connection.database.txn_state() > 1)
        if is_writing and countdown[0] == 0:
            signal.raise_signal(signal.SIGINT)
        return rows

    def contents():
        countdown[0] = 0
        with closing(SqliteConnection(str(store))) as connection:
            rows = {table: connection.query(f"SELECT * FROM {table}", {}) for table in TABLES}
        # A token goes on the ledger before it is made.
        return rows | {"agents": [row[:5] for row in rows["agents"]]}

    monkeypatch.setattr(SqliteConnection, "query", interrupted)
    before = contents()
    for words in commands:
        for statement in itertools.count(1):
            countdown[0] = statement
            with chdir(project.root):
                result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
            if result.exit_code == 0:
                break
            assert (result.exit_code, "interrupted" in result.output, contents()) == (130, True, before), words
        assert statement > 1, words
        assert contents() != before, words
        project.cli("ledger", "verify")
        shutil.copy(kept, store)


@ONE_STORE
@pytest.mark.parametrize("words", [("halt",), ("watch",), ("serve", "--port", "0")])
def test_ctrl_c_ends_a_command_that_is_waiting(project, words):
    project.ship()
    with closing(SqliteConnection(project.database_url)) as lock:
        lock.script("BEGIN IMMEDIATE")
        command = [sys.executable, "-m", "backstay", *words]
        process = subprocess.Popen(
            command, cwd=project.root, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        wait_until(lambda: f"{project.database_url}-shm" in Path(f"/proc/{process.pid}/maps").read_text())
        process.send_signal(signal.SIGINT)
        said = process.communicate(timeout=30)[0]
    assert (process.returncode in (0, 130), "Traceback" in said) == (True, False), said
    assert not project.json("status")["halted"]


def at_once(project, *actions):
    """Each by an operator of their own. A refusal is returned."""
    barrier = threading.Barrier(len(actions))

    def act(number):
        with closing(open_backend(AGENT, project.database_url)) as backend:
            backend.context.actor = f"operator-{number}"
            barrier.wait()
            with suppress(backstay.Refused):
                return actions[number](backend)
        return None

    with ThreadPoolExecutor(len(actions)) as threads:
        return list(threads.map(act, range(len(actions))))


def kinds(project):
    return [json.loads(line)["kind"] for line in project.cli("ledger", "export").stdout.splitlines()]


@BOTH_STORES
def test_two_rollbacks_at_once_go_back_one_step(project):
    for prompt in ("One.", "Two.", "Three."):
        project.ship(prompt)
    at_once(project, *[lambda backend: roll_back(backend, RollbackRequest(), "a test")] * 4)
    assert (project.json("status")["active"], kinds(project).count("rolled_back")) == ("r2", 1)


@BOTH_STORES
def test_two_operators_settle_approve_and_undo_once(project, provider, incident):
    settled = at_once(
        project,
        lambda backend: backend.call(resolve, (incident["unknown"],), Outcome.FAILED, "a test"),
        lambda backend: backend.call(resolve, (incident["unknown"],), Outcome.NOT_SENT, "a test"),
    )
    assert settled.count(None) == 1

    waiting = incident["waiting"]
    at_once(project, lambda backend: backend.call(approve, waiting), lambda backend: backend.call(reject, waiting))
    assert project.json("why", waiting)["approval"] == "rejected"

    at_once(project, *[lambda backend: list(compensate(backend, Selection(release="r2")))] * 2)
    assert provider.cancellations == [{"job": "job-1"}]
    project.cli("ledger", "verify")


@BOTH_STORES
def test_resume_and_unblock_lift_only_what_the_operator_was_shown(project, incident):
    project.cli("halt", "--reason", "first")
    project.sql("UPDATE runs SET blocked = 'a newer cause' WHERE id = 'saved'")
    with closing(open_backend(AGENT, project.database_url)) as backend:
        [first] = backend.call(history, ("halted",))
        project.cli("halt", "--reason", "second")
        with pytest.raises(Refused, match="another halt"):
            backend.call(resume, shown=first.id)
        assert backend.call(resume, shown=backend.call(history, ("halted",))[0].id).earlier.startswith("second")
        assert backend.call(resume, shown=first.id).earlier is None

        with pytest.raises(Refused, match="another reason"):
            backend.call(unblock_run, "saved", "seen", "an older cause")
        assert backend.call(unblock_run, "saved", "seen", "a newer\r\ncause").blocked is None
        with pytest.raises(Refused, match="no longer held"):
            backend.call(unblock_run, "saved", "seen", "a newer cause")
