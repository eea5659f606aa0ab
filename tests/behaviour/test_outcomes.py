"""Tools that were written without Backstay in mind, through the fence and onto the ledger."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.project import cases, failure, wait_until
from tests.support.services import Api

SHOP = """
    import asyncio, os, subprocess, sys, threading, time
    from functools import partial
    import anyio.to_thread, httpx, requests, urllib3

    def url(answer):
        return f"{os.environ['SHOP_DOWN' if answer == 'down' else 'SHOP_URL']}/{answer}?token=in-the-query"

    def refund(answer, cents=5):
        if cents < 0:
            requests.get(url(200))
            raise ValueError("cents must be positive")
        response = requests.post(url(answer), json={"card": "in-the-body"}, headers={"X-Note": "in-a-header"})
        response.raise_for_status()
        return response.json()

    def hiding(answer):
        try:
            return refund(answer)
        except requests.RequestException as error:
            return f"Error: {type(error).__name__}"

    def then_raising(answer, by):
        if by == "thread":
            thread = threading.Thread(target=refund, args=[answer])
            thread.start()
            thread.join()
        elif by == "child":
            code = "import sys, urllib.request; urllib.request.urlopen(sys.argv[1], b'')"
            subprocess.run([sys.executable, "-I", "-S", "-c", code, url(answer)])
        else:
            refund(answer)
        raise KeyError("id")

    def resending(answer):
        return urllib3.request("POST", url(answer), retries=urllib3.Retry(3, allowed_methods=None)).status

    async def awaiting(answer):
        async with httpx.AsyncClient(verify=False) as client:
            return (await client.post(url(answer))).raise_for_status().status_code

    def slow(answer, pause=""):
        time.sleep(0.15)
        while os.path.exists(pause):
            time.sleep(0.01)
        return refund(answer)

    def job(answer, pause):
        try:
            return slow(answer, pause)
        finally:
            os.environ["SHOP_JOB"] = "ended"

    async def in_a_thread(answer, pause, by, wait=None):
        run = asyncio.to_thread if by == "asyncio" else partial(anyio.to_thread.run_sync, abandon_on_cancel=True)
        try:
            return await asyncio.wait_for(run(job, answer, pause), wait)
        except TimeoutError:
            raise ValueError("the shop is slow") from None

    def undo(effect):
        return hiding(os.environ["UNDO_ANSWER"])
"""


@pytest.fixture
def api(monkeypatch):
    api = Api()
    monkeypatch.setenv("SHOP_URL", api.url)
    monkeypatch.setenv("SHOP_DOWN", api.down)
    monkeypatch.setenv("SHOP_JOB", "")
    yield api
    api.close()


def connect(project, function, **settings):
    project.write("shop.py", SHOP)
    project.ship(tools={"refund": {"python": f"shop:{function}", "schema": {"type": "object"}} | settings})
    return project.connect()


def test_a_mistake_or_a_refusal_is_a_failure_and_the_corrected_call_is_sent(project, api):
    with connect(project, "refund").run("chat") as run:
        mistaken = failure(run, "refund", {"answer": 200, "cents": -5})
        assert (mistaken.outcome, mistaken.reason) == ("FAILED", "ValueError: cents must be positive")
        assert failure(run, "refund", {"answer": 422}).outcome == "FAILED"
        assert failure(run, "refund", {"answer": "down"}).outcome == "NOT_SENT"
        assert run.call("refund", {"answer": 200})["id"] == "re_1"

    assert len(api.changes) == 2
    assert "UNKNOWN" not in project.outcomes()


def test_the_caller_gets_what_the_tool_returned_and_the_ledger_what_happened(project, api):
    with connect(project, "hiding").run("chat") as run:
        assert run.call("refund", {"answer": 422}) == "Error: HTTPError"
        assert run.call("refund", {"answer": "lose"}) == "Error: ConnectionError"
        assert failure(run, "refund", {"answer": "lose"}).outcome == "UNKNOWN"
        assert failure(run, "refund", {"answer": 200}).outcome == "BLOCKED"

    assert len(api.changes) == 2
    [refused], [lost] = (project.effects("--outcome", outcome) for outcome in ("FAILED", "UNKNOWN"))
    shown = project.cli("why", refused["id"]).stdout
    assert "POST 127.0.0.1: refused (422)" in shown
    assert "Error: HTTPError" in shown
    recorded = str(project.json("why", lost["id"]))
    assert "POST 127.0.0.1: no clear answer" in recorded
    assert not [text for text in ("in-the-query", "in-the-body", "in-a-header") if text in recorded]


def test_an_error_after_an_accepted_change_is_unknown_and_nothing_is_sent_again(project, api):
    agent = connect(project, "then_raising")
    for by in ("tool", "thread", "child"):
        with agent.run(by) as run:
            first, again = (failure(run, "refund", {"answer": 200, "by": by}) for _ in range(2))
        assert (first.outcome, again.outcome) == ("UNKNOWN", "UNKNOWN")
        assert ("`failed_on: [KeyError]`" in first.reason) == (by == "child")

    assert len(api.changes) == 3


def test_a_client_cannot_resend_a_lost_change_by_itself(project, api):
    with connect(project, "resending").run("chat") as run:
        assert failure(run, "refund", {"answer": "lose"}).outcome == "UNKNOWN"

    assert len(api.changes) == 1


@pytest.mark.parametrize("function", ["awaiting", "refund"])
def test_many_calls_at_once_on_one_loop_get_their_own_outcomes(project, api, function):
    agent, answers = connect(project, function), {200: "SUCCEEDED", 422: "FAILED", "lose": "UNKNOWN"}

    async def call(number, answer):
        async with agent.run(f"run-{number}") as run:
            return (await (await run.aplan("refund", {"answer": f"{number}/{answer}"})).adispatch()).outcome

    async def all_at_once():
        return await asyncio.gather(*(call(*each) for each in enumerate([*answers] * 8)))

    assert asyncio.run(all_at_once()) == [*answers.values()] * 8
    assert len(api.changes) == 24


def test_a_slow_tool_may_still_send_unless_the_agent_was_halted_meanwhile(project, api):
    with connect(project, "slow", timeout=0.1).run("chat") as run:
        assert run.call("refund", {"answer": 200})["id"] == "re_1"
        (pause := project.root / "pause").touch()
        with ThreadPoolExecutor() as pool:
            call = pool.submit(failure, run, "refund", {"answer": 201, "pause": str(pause)})
            wait_until(lambda: "UNKNOWN" in project.outcomes() or "SENDING" in project.outcomes())
            project.cli("halt", "--reason", "an incident")
            pause.unlink()
        assert call.result().outcome == "BLOCKED"

    assert len(api.changes) == 1


@pytest.mark.parametrize("by", ["asyncio", "anyio"])
def test_a_thread_that_outlives_a_timed_out_tool_sends_nothing_once_its_effect_is_settled(project, api, by):
    (pause := project.root / "pause").touch()
    with connect(project, "in_a_thread", timeout=0.5).run("chat") as run:
        late = failure(run, "refund", {"answer": 200, "pause": str(pause), "by": by})
        assert late.outcome == "UNKNOWN"
        project.cli("resolve", late.intent_id, "--as", "not_sent", "--reason", "the shop has no such refund")
        pause.unlink()
        wait_until(lambda: os.environ["SHOP_JOB"] == "ended")

    assert not api.changes


def test_an_error_is_settled_when_the_thread_that_the_tool_left_has_ended(project, api):
    (pause := project.root / "pause").touch()
    with connect(project, "in_a_thread").run("chat") as run:
        args = {"answer": 422, "pause": str(pause), "by": "asyncio", "wait": 0.5}
        assert failure(run, "refund", args).outcome == "UNKNOWN"
        pause.unlink()
        wait_until(lambda: project.outcomes() == ["FAILED"])
        assert run.call("refund", {"answer": 200, "pause": "", "by": "asyncio"})["id"] == "re_1"


def test_a_worker_that_thaws_after_another_sent_its_effect_sends_nothing(project, provider):
    project.ship(limits={"timeout": 0.5})
    code = "with agent.run('nightly') as run: run.call('launch', {'case_ids': ['c-1']})"
    frozen = project.spawn(code, DIE_AT="before_request:SIGSTOP", BACKSTAY_LEASE="1")
    os.waitid(os.P_PID, frozen.pid, os.WSTOPPED)

    with project.connect().run("nightly") as run:
        wait_until(lambda: run.plan("launch", cases("c-1")).dispatch().outcome == "SUCCEEDED")
    frozen.send_signal(signal.SIGCONT)
    frozen.wait(30)

    assert len(provider.requests) == 1
    assert not project.json("status")["conflicts"]


@pytest.mark.parametrize(("answer", "expected"), [("422", "FAILED"), ("lose", "UNKNOWN")])
def test_a_compensator_that_hides_an_error_has_not_undone_its_effect(project, api, monkeypatch, answer, expected):
    with connect(project, "refund", compensate="shop:undo").run("chat") as run:
        run.call("refund", {"answer": 200})
    monkeypatch.setenv("UNDO_ANSWER", answer)

    project.cli("compensate", project.effects()[0]["id"], "--yes", "--reason", "a mistake", status=1)

    assert sorted(project.outcomes()) == sorted(["SUCCEEDED", expected])


@pytest.mark.parametrize("store_kind", ["sqlite"])
def test_the_probe_of_a_write_that_only_gets_fails_until_the_manifest_says_that_they_write(project):
    project.write("sms.py", "import urllib.request\ndef send(): urllib.request.urlopen('http://sms.example.com/send')")
    project.write("probes.yaml", {"probes": {"text": {"tool": "send", "args": {}}}})
    tool = {"python": "sms:send", "schema": {"type": "object"}, "destinations": ["sms.example.com"]}

    project.create(launch={"effect": "read", "compensate": None, "reconcile": None}, tools={"send": tool})
    assert "`gets_write: true`" in str(project.json("probe", "r1", status=1))
    project.create(
        launch={"effect": "read", "compensate": None, "reconcile": None}, tools={"send": tool | {"gets_write": True}}
    )
    project.cli("probe", "r2")


@pytest.mark.parametrize("store_kind", ["sqlite"])
@pytest.mark.parametrize("setting", [{"failed_on": ["Value Error"]}, {"failed_when": {"ok": False}}])
def test_a_declaration_that_could_not_mean_what_was_intended_is_refused(project, setting):
    project.describe(launch=setting)

    assert next(iter(setting)) in project.cli("release", "create", "--reason", "a test", status=2).output
