"""Tools of every kind, called from both kinds of caller, and the values that pass through them."""

import asyncio
import importlib
import inspect
import json
import time

import pytest

import backstay
from tests.support.project import cases, failure, schema, wait_until

ANY = {"type": "object"}
SECRET = "tok_9f8e7d6c/5b4a"


def ship_local(project, source, **tool):
    project.write("local.py", source)
    project.ship(tools={"local": {"python": "local:tool", "schema": ANY} | tool})


def in_async_run(project, body):
    async def main():
        async with project.connect().run("nightly") as run:
            return await body(run)

    return asyncio.run(main())


@pytest.mark.parametrize("function", ["launch", "launch_async"])
def test_either_kind_of_tool_serves_either_kind_of_caller(project, provider, function):
    project.ship(launch={"python": f"cluster:{function}"})
    with project.connect().run("blocking") as run:
        run.call("launch", cases("blocking"))

    async def body(run):
        await asyncio.gather(*(run.acall("launch", cases(f"c-{number}")) for number in range(20)))
        await run.asave({"done": 20})
        return await (await run.aplan("launch", cases("planned"))).adispatch(), await run.aload()

    result, state = in_async_run(project, body)

    assert (result.outcome, state) == ("SUCCEEDED", {"done": 20})
    assert project.outcomes() == ["SUCCEEDED"] * 22
    assert {request["key"] for request in provider.requests} == {effect["id"] for effect in project.effects()}


def test_an_async_worker_takes_queued_work_up_again_and_reports_on_it(project, provider):
    project.ship()
    agent = project.connect()

    async def main():
        await agent.asubmit("nightly", {"suite": "x"})
        async with agent.run("nightly") as run:
            await run.acall("launch", cases("c-1"))
            planned = await run.aplan("launch", cases("c-2"))
        async with agent.run("nightly") as run:
            assert (run.payload, await run.acarried()) == ({"suite": "x"}, [])
            assert [effect.receipt for effect in await run.aacknowledge()] == [{"job": "job-1"}]
            assert (await (await run.aintent(planned.id)).adispatch()).receipt == {"job": "job-2"}
            await run.ascore(0.5)
            await run.areport_model("gpt-4o-2024-08-06")
            with pytest.raises(backstay.OutcomeError, match="drift"):
                await run.acall("launch", cases("c-3"))

    asyncio.run(main())
    assert project.json("runs", "list")[0]["score"] == 0.5


def test_a_plain_decorator_around_an_async_tool_is_awaited(project):
    ship_local(project, "async def _send(): return 'sent'\ndef tool(): return _send()")
    with project.connect().run("blocking") as run:
        assert run.call("local") == "sent"
    assert in_async_run(project, lambda run: run.acall("local")) == "sent"


def test_an_async_tool_that_times_out_is_unknown_for_both_callers(project):
    ship_local(project, "import asyncio\nasync def tool(n): await asyncio.sleep(60)", timeout=0.1)
    with project.connect().run("blocking") as run:
        assert "no answer within 0.1 s" in failure(run, "local", {"n": 1}).reason
    with pytest.raises(backstay.OutcomeError, match="UNKNOWN"):
        in_async_run(project, lambda run: run.acall("local", {"n": 2}))
    assert project.outcomes() == ["UNKNOWN"] * 2


def test_a_thread_that_outlives_its_deadline_is_unknown_until_its_receipt_comes(project, provider):
    project.ship(launch={"timeout": 0.3})
    provider.script.append("hang")
    with pytest.raises(backstay.OutcomeError, match="UNKNOWN"):
        in_async_run(project, lambda run: run.acall("launch", cases("c-1")))

    provider.proceed.set()

    assert wait_until(lambda: project.effects("--outcome", "SUCCEEDED"))[0]["receipt"] == {"job": "job-1"}


def test_a_cancelled_call_is_unknown_and_holds_its_rewording(project, provider):
    project.ship(launch={"python": "cluster:launch_async"})
    provider.script.append("hang")

    async def body(run):
        call = asyncio.create_task(run.acall("launch", cases("c-1")))
        await asyncio.to_thread(wait_until, lambda: provider.jobs)
        call.cancel()
        with pytest.raises(asyncio.CancelledError):
            await call
        provider.proceed.set()
        with pytest.raises(backstay.OutcomeError, match="reworded"):
            await run.acall("launch", cases("c-1", "again"))

    in_async_run(project, body)
    assert project.outcomes() == ["UNKNOWN", "BLOCKED"]


def test_a_call_cancelled_while_it_is_being_cleared_is_never_left_on_the_wire(project, provider):
    project.ship()

    async def body(run):
        call = asyncio.create_task(run.acall("launch", cases("c-1")))
        await asyncio.sleep(0)
        call.cancel()
        await asyncio.wait([call])
        return await run.acall("launch", cases("c-1"))

    assert in_async_run(project, body) == {"job": "job-1"}
    wait_until(lambda: set(project.outcomes()) <= {"NOT_SENT", "SUCCEEDED"})


def test_ctrl_c_in_a_tool_is_recorded_before_it_is_raised(project):
    ship_local(project, "def tool(): raise KeyboardInterrupt")
    with pytest.raises(KeyboardInterrupt), project.connect().run("nightly") as run:
        run.call("local")
    assert project.outcomes() == ["UNKNOWN"]
    assert project.run_status("nightly") == "INTERRUPTED"


def test_any_receipt_is_a_success(project):
    ship_local(
        project,
        """
        import datetime

        def tool(kind):
            loop = []
            loop.append(loop)
            odd = {"at": datetime.date(2027, 1, 2), "id": 2**64 - 1, "text": "a\\0b"}
            return {"object": object(), "loop": loop, "huge": "x" * 2**21, "nan": float("nan"), "odd": odd,
                    "surrogate": "\\ud800"}[kind]
        """,
    )
    with project.connect().run("nightly") as run:
        assert len(run.call("local", {"kind": "huge"})) == 2**21
        for kind in ("odd", "object", "loop", "nan", "surrogate"):
            run.call("local", {"kind": kind})

    huge, odd, *rest = (effect["receipt"] for effect in project.effects("--outcome", "SUCCEEDED"))
    assert (huge["$truncated"], huge["bytes"]) == (True, 2**21 + 2)
    assert odd == {"at": "2027-01-02", "id": 2**64 - 1, "text": "a\0b"}
    assert list(rest[0]) == ["$repr"]
    assert rest[1:] == [[{"$repr": "..."}], {"$repr": "nan"}, {"$repr": "'\\ud800'"}]


def test_arguments_and_state_past_the_limits_are_refused_with_the_cause(project, provider):
    project.ship(launch={"schema": ANY})
    deep = []
    for _ in range(5000):
        deep = [deep]
    bad = {"100 levels": deep, "MiB": "x" * 2**25, "not a JSON number": float("inf"), "type set": {1}, "key": {1: 2}}

    with project.connect().run("nightly") as run:
        for cause, value in bad.items():
            result = failure(run, "launch", {"value": value})
            assert (result.outcome, cause in result.reason) == ("BLOCKED", True)
            with pytest.raises(backstay.InvalidInput, match=cause):
                run.save(value)
        assert "it has: launch" in failure(run, "lunch\0", {}).reason
        assert "not a list" in failure(run, "launch", []).reason
    assert provider.requests == []


def test_defaults_are_sent_and_recorded_but_the_tool_cannot_change_the_record(project):
    source = "def tool(tags, queue): tags.append('edited'); return queue"
    ship_local(project, source, schema=schema({"tags": {}, "queue": {"default": "low"}}, ["tags"]))
    args = {"tags": []}
    with project.connect().run("nightly") as run:
        assert run.call("local", args) == "low"
    assert args == {"tags": []}
    assert project.effects()[0]["args"] == {"tags": [], "queue": "low"}


def test_a_credential_reaches_the_tool_but_never_the_ledger(project, monkeypatch):
    monkeypatch.setenv("CLUSTER_TOKEN", SECRET)
    source = """
        from urllib.parse import quote

        def tool(token, fail=False):
            if fail:
                raise ValueError(f"401 from /jobs?token={quote(token, safe='')}")
            return {"echo": [f"Bearer {token}"], token: 1}
    """
    rules = schema({"token": {"type": "string"}, "fail": {"type": "boolean"}}, ["token"])
    ship_local(project, source, credentials={"CLUSTER_TOKEN": ["jobs.write"]}, schema=rules, key="{token}{run.id}")
    agent = project.connect()
    with agent.run("one") as run:
        assert run.call("local", {"token": SECRET})["echo"] == [f"Bearer {SECRET}"]
        assert SECRET not in failure(run, "local", {"token": "x", "fail": SECRET}).reason
    with agent.run("two") as run:
        assert "[redacted CLUSTER_TOKEN]" in failure(run, "local", {"token": SECRET, "fail": True}).reason

    exported = project.cli("ledger", "export").stdout
    assert "9f8e7d6c" not in exported
    assert "Bearer [redacted CLUSTER_TOKEN]" in exported


def test_a_forked_child_is_a_worker_of_its_own(project, provider):
    project.ship()
    parent = project.spawn("""
        import os
        def launch(name):
            with agent.run(name) as run:
                run.call("launch", {"case_ids": [name]})
            return agent.worker.id
        print(launch("before"))
        if not (child := os.fork()):
            print(launch("child"))
            sys.exit()
        os.waitpid(child, 0)
        print(launch("after"))
    """)
    before, child, after = parent.communicate()[0].split()

    assert before == after != child
    assert project.outcomes() == ["SUCCEEDED"] * 3
    assert project.json("ledger", "verify")["ok"]


def test_a_lease_renews_itself_and_ends_with_its_worker(project):
    project.ship()
    agent = project.connect(name="night-shift", lease=1.5)
    [first] = project.sql("SELECT expires_at FROM workers WHERE agent = :agent")
    wait_until(lambda: project.sql("SELECT expires_at FROM workers WHERE agent = :agent") > [first])

    assert [(worker["name"], worker["release"]) for worker in project.json("status")["workers"]] == [
        ("night-shift", "r1")
    ]
    agent.close()
    time.sleep(0.01)
    assert project.json("status")["workers"] == []


def test_a_models_text_stays_text_in_the_terminal(project):
    ship_local(project, "def tool(text): raise ValueError(text)")
    text = "\x1b[2J\x9b0m\u202e\nfake line"
    with project.connect().run("nightly") as run:
        intent_id = failure(run, "local", {"text": text}).intent_id

    for command in (["effects"], ["why", intent_id], ["why", intent_id, "--json"], ["ledger", "export"]):
        printed = project.cli(*command).stdout
        assert not {"\x1b", "\x9b", "\u202e"} & set(printed)
        assert "\nfake line" not in printed
    assert json.loads(printed.splitlines()[-2])["payload"]["args"] == {"text": text}


def test_a_call_that_is_refused_for_reloaded_code_is_not_left_unknown(project, provider):
    project.ship()
    agent = project.connect()
    with agent.run("a") as run:
        importlib.reload(inspect.getmodule(agent.worker.attester.loader.tool(run.release.spec, "launch").reconciler))
        assert "was reloaded" in failure(run, "launch", cases("a")).reason
    assert (project.outcomes(), provider.requests) == (["NOT_SENT"], [])
