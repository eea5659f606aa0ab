"""One suite for every framework: each is real, and only its model is scripted."""

import itertools
from pathlib import Path

import pytest

import backstay
from tests.integrations.frameworks import jobs
from tests.integrations.frameworks.scripts import CHAT, MODEL, fail
from tests.support.project import CASES, cases, schema, wait_until

FRAMEWORKS = ["langchain/agent", "langchain/graph", "pydantic_ai", "openai_agents"]
WITH_SET = schema(CASES | {"eval_set": {"type": "string", "default": "v2"}})
A, B = cases("c-1"), cases("c-2")
on_postgres = pytest.mark.parametrize("store_kind", ["postgres"])
"""The other tests keep Backstay's store on SQLite."""


def on(*modes):
    ways = list(itertools.product(FRAMEWORKS, modes))
    return pytest.mark.parametrize("chat", ways, indirect=True, ids=["-".join(way) for way in ways])


@pytest.fixture
def chat(request, chat_on):
    made = chat_on(*request.param)
    made.name = request.param[0]
    return made


def sent(provider):
    return [request["args"] for request in provider.requests]


def outcomes(told):
    return [result.partition(".")[0] if result[0].isupper() else "result" for result in told]


def crash(project, chat, args, **options):
    code = f"""
        from pathlib import Path
        from tests.integrations.frameworks.scripts import driver
        driver({chat.name!r}, Path({str(chat.folder)!r}), agent, "sync", **{options!r}).say({args!r})
    """
    project.crash(code, at="after_request", PYTHONPATH=str(Path(__file__).parents[3]))


@on("async")
@on_postgres
def test_c1_a_crash_after_the_provider_applied_it_makes_one_job(chat, project, provider, ship, request):
    ship(reconcile="cluster:find")
    if chat.name == "langchain/graph":
        chat.options = {"threads": request.getfixturevalue("postgres").new_database(), "durability": "sync"}
    elif chat.name == "langchain/agent":
        chat.options = {"durability": "exit"}  # The model's message is lost, and its call id with it.
    crash(project, chat, A, **chat.options)

    told = chat.recover() if chat.name == "langchain/graph" else chat.say(A)

    assert sent(provider) == [A]
    assert project.outcomes() == ["SUCCEEDED"]
    assert project.run_status(CHAT) == "FINISHED"
    # The replayed receipt has the form of a real result.
    assert [result.replace("job-1", "job-2") for result in told] == chat.say(A)


@on("sync", "async")
def test_c2_c3_a_lost_answer_is_never_retried_however_the_model_words_it(chat, project, provider, ship):
    ship()
    provider.script.extend(["lose"] * 3)

    told = chat.say(A, A, cases("c-1", "c-1"))

    assert outcomes(told) == ["UNKNOWN", "UNKNOWN", "BLOCKED"]
    assert f"backstay resolve {project.effects()[0]['id']}" in told[0]
    assert sent(provider) == [A]
    assert project.run_status(CHAT) == "WAITING"


@on("sync", "stream")
def test_c4_a_plan_that_a_promotion_overtakes_is_made_again_under_the_new_release(chat, project, provider, ship):
    ship("First.")

    def promote():
        ship("Second.", schema=WITH_SET, model="gpt-5-2025-08-07", sampling={"temperature": 0.5})

    told = chat.say(promote, A, B)

    assert outcomes(told) == ["STALE", "result"]
    assert sent(provider) == [B | {"eval_set": "v2"}]
    before, after, _ = chat.script.requests
    assert (before[:3], list(before.tools["launch"]["properties"])) == ((MODEL, "First.", None), ["case_ids"])
    assert (after[:3], after.tools["launch"]["properties"]) == (
        ("gpt-5-2025-08-07", "Second.", 0.5),
        WITH_SET["properties"],
    )
    assert project.run_status(CHAT) == "FINISHED"


@on("sync", "async")
@pytest.mark.parametrize("by", ["command", "resume value"])
def test_c5_a_rejection_holds_though_the_next_release_drops_the_rule(chat, project, provider, ship, by):
    ship(approval=True)
    chat.say(A)
    assert chat.paused
    [intent] = project.effects()
    ship()
    if by == "command":
        project.cli("reject", intent["id"])

    told = chat.resume(A, answer=None if by == "command" else False)

    assert len(told) == 2
    assert told[1].startswith("BLOCKED")
    assert provider.requests == []
    assert project.json("why", intent["id"])["outcome"] == "BLOCKED"


@on("sync", "async")
def test_c6_an_older_release_doesnt_resume_a_call_that_a_newer_one_planned(chat, project, provider, ship):
    ship()
    ship(schema=WITH_SET, approval=True)
    chat.say(A | {"eval_set": "v3"})
    project.cli("rollback", "--reason", "it got worse")

    told = chat.resume(B, answer=True)

    assert outcomes(told) == ["STALE", "result"]
    assert sent(provider) == [B]


@on("sync")
def test_c7_a_crash_under_one_release_holds_the_other_releases_call_until_settled(chat, project, provider, ship):
    ship()
    ship(schema=WITH_SET)
    crash(project, chat, A | {"eval_set": "v3"}, durability="sync")
    project.cli("rollback", "--reason", "it got worse")

    assert outcomes(chat.recover(A))[-1] == "BLOCKED"
    unknown = project.effects("--outcome", "UNKNOWN")[0]["id"]
    assert len(provider.requests) == 1

    project.cli("resolve", unknown, "--as", "SUCCEEDED", "--reason", "it is on the cluster")
    held, result = chat.say(A, B)
    assert 'Already done: launch({"eval_set":"v3","case_ids":["c-1"]})' in held
    assert "job-2" in result
    assert sent(provider)[1:] == [B]


@on("sync", "stream")
@pytest.mark.parametrize("by", ["command", "resume value"])
def test_an_approved_call_is_sent_once_and_the_next_needs_its_own_approval(chat, project, provider, ship, by):
    ship(approval=True)
    chat.say(A)
    assert (chat.paused, project.outcomes(), provider.requests) == (True, ["AWAITING_APPROVAL"], [])
    if by == "command":
        project.cli("approve", project.effects()[0]["id"])

    told = chat.resume(A, answer=None if by == "command" else True)

    assert (outcomes(told), chat.paused) == (["result"], True)
    assert project.outcomes() == ["SUCCEEDED", "AWAITING_APPROVAL"]
    assert sent(provider) == [A]


@on("async")
@on_postgres
def test_equal_calls_of_one_message_need_one_approval_and_are_sent_once(chat, project, provider, ship):
    ship(approval=True)
    chat.say([A, A])
    [waiting] = project.effects("--outcome", "AWAITING_APPROVAL")
    project.cli("approve", waiting["id"])

    chat.resume()

    assert (sent(provider), chat.paused, project.run_status(CHAT)) == ([A], False, "FINISHED")


@on("async")
def test_an_agent_token_cant_approve_but_its_no_holds(chat, project, provider, ship, server, monkeypatch):
    ship(approval=True)
    with monkeypatch.context() as patch:
        patch.setenv("BACKSTAY_TOKEN", server.token("agent"))
        chat.connection = project.connect(url=server.url)
    chat.say(A)

    told = chat.resume(answer=True)
    assert chat.paused or outcomes(told) == ["AWAITING_APPROVAL"]
    assert project.outcomes() == ["AWAITING_APPROVAL"]

    ship()
    assert chat.resume(A, answer=False)[-1].startswith("BLOCKED")
    assert provider.requests == []


@on("async")
def test_a_new_message_can_follow_a_call_that_awaits_approval(chat, project, provider, ship):
    ship(approval=True)
    chat.say(A)
    project.cli("approve", project.effects()[0]["id"])

    chat.say(A)

    assert (sent(provider), project.run_status(CHAT)) == ([A], "FINISHED")


@on("sync", "stream")
def test_a_repeat_is_sent_in_the_same_turn_and_after_the_history_was_trimmed(chat, project, provider, ship):
    ship()
    chat.say(A, [A, B])
    chat.trim()
    chat.say(A)

    assert sorted(args["case_ids"][0] for args in sent(provider)) == ["c-1"] * 3 + ["c-2"]
    assert project.run_status(CHAT) == "FINISHED"


@on("async")
@on_postgres
def test_a_turn_that_ended_with_an_unknown_forgets_neither_it_nor_what_was_seen(chat, project, provider, ship):
    ship()
    provider.script.extend(["ok", "lose"])
    chat.say(A, B)
    project.cli("resolve", project.effects()[1]["id"], "--as", "SUCCEEDED", "--reason", "it is on the cluster")
    chat.trim()

    chat.say(B, A)

    assert sent(provider) == [A, B, A]
    assert project.run_status(CHAT) == "FINISHED"


@on("async")
@on_postgres
def test_after_an_exception_a_success_counts_as_seen_only_if_it_is_in_the_history(
    chat, project, provider, ship, tmp_path
):
    ship()
    with pytest.raises(ConnectionError):
        chat.say(A, fail)
    assert project.run_status(CHAT) == "INTERRUPTED"
    with pytest.raises(ConnectionError):
        chat.say(A, fail)
    assert sent(provider) == [A, A]

    chat.folder = tmp_path / "no history"
    chat.folder.mkdir()
    chat.say(A, A)

    assert sent(provider) == [A, A]


@on("async")
@on_postgres
def test_a_message_that_is_redelivered_replays_its_turn_and_no_other(chat, project, provider, ship):
    ship()
    first = chat.say(A, A, message="m-1")
    chat.say(A, message="m-2")

    assert chat.say(A, A, message="m-1") == first
    assert sent(provider) == [A] * 3
    chat.say(A, message="m-3")
    assert (sent(provider), project.run_status(CHAT)) == ([A] * 4, "FINISHED")


@on("sync")
def test_a_redelivery_stays_one_through_a_failure_a_promotion_and_a_new_call(chat, provider, ship):
    ship()
    chat.say(A, message="m-1")
    with pytest.raises(ConnectionError):
        chat.say(A, fail, message="m-1")

    told = chat.say(lambda: ship("Second."), B, B, B, message="m-1")

    assert outcomes(told[-3:]) == ["STALE", "BLOCKED", "result"]
    assert "Already done" in told[-2]
    assert outcomes(chat.say(A, B, message="m-1")) == ["result", "result"]
    assert sent(provider) == [A, B]


@on("sync")
def test_a_redelivery_needs_an_approval_only_for_what_is_new(chat, provider, ship):
    ship(approval=True)
    chat.say(A, message="m-1")
    first = chat.resume(answer=True)

    assert (chat.say(A, message="m-1"), chat.paused, sent(provider)) == (first, False, [A])
    chat.say(B, B, message="m-1")
    chat.resume(answer=True)
    assert (chat.paused, sent(provider)) == (False, [A, B])


@on("async")
def test_a_message_that_is_redelivered_because_its_turn_failed_repeats_nothing(chat, provider, ship):
    ship()
    with pytest.raises(ConnectionError):
        chat.say(A, fail, message="m-1")

    assert outcomes(chat.say(A, B, message="m-1"))[-2:] == ["result", "result"]
    assert sent(provider) == [A, B]


@on("sync")
def test_a_cancelled_run_doesnt_end_its_chat(chat, project, provider, ship):
    ship()
    with pytest.raises(ConnectionError):
        chat.say(fail)
    project.cli("runs", "cancel", CHAT, "--reason", "it is stuck")

    chat.say(A)

    assert (sent(provider), project.run_status(f"{CHAT}#2")) == ([A], "FINISHED")


@on("sync")
def test_a_refusal_by_the_provider_or_the_schema_holds_nothing(chat, provider, ship):
    ship()
    provider.script.append("refuse")

    told = chat.say(A, A | {"eval_set": "v3"}, A)

    assert outcomes(told) == ["FAILED", "BLOCKED", "result"]
    assert "no capacity" in told[0]


@on("async")
def test_a_tool_that_is_not_the_releases_is_drift(chat, provider, ship):
    ship()
    chat.function = jobs.impostor

    [told] = chat.say(A)

    assert "runs a function other than jobs:launch" in told
    assert provider.requests == []


@on("async")
def test_a_slow_tool_is_unknown_at_its_deadline_and_its_late_receipt_is_kept(chat, project, provider, ship):
    ship(timeout=0.2)
    provider.script.append("hang")

    told = chat.say(A, provider.proceed.set, lambda: wait_until(lambda: project.outcomes() == ["SUCCEEDED"]))

    assert outcomes(told) == ["UNKNOWN"]
    assert project.effects()[0]["receipt"] == {"job": "job-1"}


@on("sync")
def test_a_hosted_tool_runs_only_if_it_is_named_as_unfenced(chat, ship):
    ship()
    chat.options = {"hosted": 1}
    with pytest.raises(backstay.Refused, match=r"unfenced=\['web_search'\]"):
        chat.say()
    assert chat.script.requests == []

    chat.options["unfenced"] = ["web_search"]
    chat.say()
    assert len(chat.script.requests) == 1


@on("sync")
def test_a_model_that_goes_back_to_words_that_failed_is_held_behind_its_rewording(chat, project, provider, ship):
    ship(reconcile="cluster:find")
    provider.script.extend(["refuse", "lose"])
    chat.options = {"durability": "exit"}
    with pytest.raises(ConnectionError):
        chat.say(A, B, lambda: project.cli("reconcile"), fail)
    assert project.outcomes() == ["FAILED", "SUCCEEDED"]

    assert outcomes(chat.say(A))[-1] == "BLOCKED"
    assert sent(provider) == [A, B]
