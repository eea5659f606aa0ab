from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import pytest
from msgspec.structs import replace

from backstay.client import open_backend, store_url
from backstay.core.errors import InvalidInput
from backstay.runtime import remote_calls
from backstay.runtime.remote_calls import begin_call, end_call
from tests.support.project import AGENT, cases, wait_until


class Caller:
    """Each request goes to the next of two backends that share only the store, as replicas do."""

    def __init__(self):
        self.backends = [open_backend(AGENT, store_url(None)) for _ in range(2)]
        self.ids = {}

    def ask(self, operation, *args, **options):
        self.backends = self.backends[::-1]
        return self.backends[0].call(operation, *args, **options)

    def begin(self, case, run="chat", call=None, tool="launch", **options):
        begun = self.ask(begin_call, call := call or str(uuid4()), run, tool, cases(case), **options)
        if begun.send:
            self.ids[begun.intent_id] = call
        return begun

    def end(self, begun, outcome="SUCCEEDED", **options):
        assert begun.send, begun
        assert self.ask(end_call, self.ids[begun.intent_id], outcome, begun.intent_id, **options)


@pytest.fixture
def caller(project):
    caller = Caller()
    yield caller
    for backend in caller.backends:
        backend.close()


def test_repeats_are_sent_and_parallel_calls_share_a_run(project, caller):
    project.ship()
    slow = caller.begin("slow")

    def make(case):
        caller.end(caller.begin(case), receipt={"job": case})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(make, "abcd"))
    for state in ("on", "off", "on"):
        make(state)
    caller.end(slow)
    make("on")
    assert project.outcomes() == ["SUCCEEDED"] * 9
    assert project.run_status("chat") == "FINISHED"
    project.cli("ledger", "verify")


def test_a_lost_answer_clears_nothing_twice(project, caller, monkeypatch):
    monkeypatch.setattr(remote_calls, "_WAIT_SECONDS", 0.1)
    project.ship()
    call = str(uuid4())
    first = caller.begin("a", call=call)
    project.sql("UPDATE intents SET deadline = deadline - 10")
    again = caller.begin("a", call=call)
    assert replace(again, send_within=first.send_within) == first
    assert 0 < again.send_within < first.send_within - 9
    with pytest.raises(InvalidInput, match="another call"):
        caller.begin("b", call=call)
    assert "has not returned yet" in caller.begin("a", run="other").message
    assert not caller.ask(end_call, str(uuid4()), "SUCCEEDED", project.effects()[0]["id"])
    assert caller.ask(end_call, call, "NOT_SENT")
    assert project.outcomes() == ["NOT_SENT"]
    assert caller.begin("a").send


def test_an_unended_call_is_unknown_and_holds_its_retries(project, caller):
    project.ship(launch={"timeout": 0.05, "reconcile": None})
    lost = caller.begin("a")
    wait_until(lambda: project.outcomes() == ["UNKNOWN"])
    answers = [caller.begin("a"), caller.begin("reworded"), caller.begin("a", run="other")]
    assert [(answer.send, answer.outcome) for answer in answers] == [(False, "UNKNOWN"), *[(False, "BLOCKED")] * 2]
    project.cli("resolve", lost.intent_id, "--as", "SUCCEEDED", "--reason", "it ran")
    assert "already succeeded" in caller.begin("a").message
    assert caller.begin("a").send


@pytest.mark.parametrize("then", ["asks again", "gives up"])
def test_a_replay_whose_answer_was_lost_is_given_again(project, caller, then):
    project.ship()
    caller.end(lost := caller.begin("a"), "UNKNOWN")
    project.cli("resolve", lost.intent_id, "--as", "SUCCEEDED", "--reason", "it ran")
    caller.begin("a", call=(call := str(uuid4())))
    if then == "gives up":
        caller.ask(end_call, call, "NOT_SENT")
        call = None

    assert caller.begin("a", call=call).outcome == "SUCCEEDED"
    assert caller.begin("a").send


def test_an_error_answer_holds_only_the_equal_call(project, caller):
    project.ship()
    caller.end(caller.begin("a"), "ERROR", reason="no such case")
    assert caller.begin("a").outcome == "UNKNOWN"
    assert caller.begin("b").send


def test_halt_approval_and_rollback(project, caller):
    project.ship(launch={"approval": True})
    wanted = caller.begin("a", release="r1")
    assert (wanted.send, wanted.outcome) == (False, "AWAITING_APPROVAL")
    project.cli("approve", wanted.intent_id)
    project.cli("halt", "--reason", "a test")
    assert "halted" in caller.begin("a").message
    project.cli("resume")
    approved = caller.begin("a")
    assert approved.intent_id == wanted.intent_id
    caller.end(approved)
    project.ship("Another prompt.")
    assert caller.begin("b", release="r1").outcome == "STALE"
    assert "has no tool" in caller.begin("b", tool="made_up").message
    assert caller.begin("b", release="r2").send


def test_the_callers_credentials_stay_out_of_the_ledger(project, caller, monkeypatch):
    monkeypatch.setenv("CLUSTER_TOKEN", "the operator's own")
    project.ship(launch={"credentials": {"CLUSTER_TOKEN": []}})
    variables = {"CLUSTER_TOKEN": "hunter2-hunter2"}
    caller.end(caller.begin("hunter2-hunter2", variables=variables), receipt="hunter2-hunter2", variables=variables)
    assert project.effects()[0]["receipt"] == "[redacted CLUSTER_TOKEN]"
    assert "hunter2" not in project.cli("ledger", "export").stdout
