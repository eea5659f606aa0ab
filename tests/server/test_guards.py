"""Requests that Backstay's own client would never make, from a token with the role `agent`."""

import json
import random

import httpx
import msgspec
import pytest
from msgspec.structs import replace

import backstay
from backstay.control.effects import list_unknown
from backstay.core.calls import AttemptReport, Identity, fingerprint_of
from backstay.core.runs import StateSave
from backstay.core.values import MAX_RECEIPT_BYTES, to_text
from backstay.engine.operations import new_id
from backstay.engine.reconcile import Finding, record_finding
from backstay.server.limits import check_nesting
from tests.support.project import cases, failure, schema

pytestmark = pytest.mark.parametrize("store_kind", ["http"])


@pytest.fixture
def run(project):
    project.ship(
        launch={"reconcile": None}, tools={"wipe": {"python": "cluster:launch", "schema": schema()} | APPROVAL}
    )
    with project.connect().run("a") as run:
        yield run


APPROVAL = {"approval": True}


@pytest.fixture
def send(server, post):
    token = server.token("agent")
    return lambda operation, record: post(token, operation, msgspec.to_builtins(record))


def formed(run, tool, args, step=None):
    return run._held._build(tool, args, step, None)


def test_malformed_calls_are_refused_and_leave_no_trace(project, run, send):
    call = formed(run, "launch", cases("c-1"))
    before = project.sql("SELECT count(*) FROM events")
    for change in (
        {"token": ""},
        {"token": "a\nb"},
        {"run": "a\0"},
        {"tool": "x\0"},
        {"turn": 2**63},
        {"checkpoint": -1},
        {"slot": "f" * 32 + ".0"},
        {"args": cases("c-2")},
        {"args": cases("x" * 2**22), "problem": "any"},
        {"context": ["no object"]},
        {"as_given": Identity("no hash", call.fingerprint)},
        {"redacted": cases("harmless")},
        {"redacted": cases("d[redacted TOKEN]")},
        {"fingerprint": fingerprint_of(None, "wipe", call.digest)},
    ):
        assert send("clear", replace(call, **change)).status_code == 400, list(change)
    assert project.sql("SELECT count(*) FROM events") == before
    assert send("clear", replace(call, redacted=cases("c[redacted TOKEN]"))).json()["type"] == "Cleared"


@pytest.mark.parametrize("step", [None, "keyed"])
def test_a_plan_of_one_tool_does_not_clear_another(run, send, step):
    harmless = formed(run, "launch", cases("c-1"), step)
    assert send("clear", replace(harmless, plan_only=True)).json()["type"] == "Planned"
    assert send("clear", replace(harmless, tool="wipe", token=new_id())).json().get("type") != "Cleared"
    assert send("clear", replace(harmless, token=new_id())).json()["type"] == "Cleared"


def test_json_text_cannot_corrupt_the_ledger(project, run, send):
    call = formed(run, "launch", cases("c-1"))
    cleared = send("clear", call).json()
    report = AttemptReport(call.token, call.token, cleared["head"], backstay.Outcome.SUCCEEDED, '{"receipt":1}')
    deep = "[" * 200 + "]" * 200
    for payload in ("{", "[]", '{"args":{}}', '{"reason":5}', '{"receipt":\n1}', f'{{"receipt":{deep}}}'):
        assert send("settle", replace(report, payload=payload)).status_code == 400, payload
    for body in ("{", "\0", deep):
        assert send("save_state", StateSave(call.run, call.holder, 1, body, 1, [])).status_code == 400
    assert send("settle", report).json() is True
    assert [(effect["args"], effect["receipt"]) for effect in project.effects()] == [(cases("c-1"), 1)]
    project.cli("ledger", "verify")


def test_the_largest_receipt_leaves_room_for_what_the_tool_was_seen_to_do(project, run, send):
    call = formed(run, "launch", cases("c-1"))
    seen = ["POST payments.eu-west.example.com: accepted (200), and recorded"] * 20
    payload = to_text({"receipt": "x" * (MAX_RECEIPT_BYTES - 2), "seen": seen})
    head = send("clear", call).json()["head"]
    report = AttemptReport(call.token, call.token, head, backstay.Outcome.SUCCEEDED, payload)
    assert send("settle", report).json() is True
    assert project.outcomes() == ["SUCCEEDED"]


def test_an_agent_cannot_resolve_by_inventing_a_finding(project, provider, server, run):
    provider.script.append("lose")
    failure(run, "launch", cases("c-1"))
    agent = server.backend("agent")
    with pytest.raises(backstay.Refused, match="only an operator"):
        agent.call(record_finding, agent.call(list_unknown)[0], Finding("found", "trust me"))
    assert project.outcomes() == ["UNKNOWN"]


def test_size_nesting_and_odd_arguments(server, post):
    token = server.token("operator")
    for operation, content, status, words in (
        ("status", b" " * (2**22 + 1), 413, "at most 4 MiB"),
        ("status", iter([b" " * 2**20] * 5), 413, "at most 4 MiB"),
        ("submit", b'{"run":"a","payload":' + b"[" * 10**6, 400, "nested deeper"),
        ("rollback", b'{"reason":"x","dryrun":true}', 400, "unknown field"),
        ("why", b'{"intent_id":"\xff"}', 400, "are wrong"),
        ("list_effects", b'{"release":"\\u0000"}', 400, "NUL"),
        ("ledger_page", b'{"after":%d}' % 2**64, 400, "whole number"),
        ("no_such_thing", b"{}", 404, "no such operation"),
        ("halt", b'{"reason":"a\\u0000b"}', 200, '"halted":true'),
    ):
        answer = post(token, operation, content=content)
        assert (answer.status_code, words in answer.text) == (status, True), answer.text


def test_a_wrong_method_or_path_is_told_the_right_one(server):
    for method, path in (("GET", "/v1/agents/a/status"), ("POST", "/v1/agents/a/status/"), ("POST", "/v1/status")):
        answer = httpx.request(method, server.url + path, trust_env=False)
        assert (answer.status_code, "POST /v1/agents/AGENT/OPERATION" in answer.json()["hint"]) == (404, True)


def test_nesting_is_counted_outside_strings_only(store_kind):
    chance = random.Random(6)
    for _ in range(300):
        value, depth = None, chance.randint(1, 12)
        for _ in range(depth):
            text = "".join(chance.choices('[]{}"\\an\n\0', k=chance.randint(0, 6)))
            value = chance.choice([[text, value], {text: value}, [value, text, text]])
        check_nesting(json.dumps(value).encode(), depth)
        with pytest.raises(backstay.InvalidInput):
            check_nesting(json.dumps(value).encode(), depth - 1)
