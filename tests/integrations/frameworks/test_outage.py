"""Chats on each framework, while their worker can't reach the store."""

import itertools

import pytest

from tests.integrations.frameworks.scripts import CHAT, driver, fail
from tests.support.outages import read_intents
from tests.support.project import cases, wait_until

FRAMEWORKS = ["langchain/agent", "langchain/graph", "pydantic_ai", "openai_agents"]
A, B = cases("c-1"), cases("c-2")


def on(*modes):
    ways = list(itertools.product(FRAMEWORKS, modes))
    return pytest.mark.parametrize("way", ways, ids=["-".join(way) for way in ways])


@pytest.fixture
def connect_chat(way, project, server, tmp_path):
    name, mode = way
    yield lambda: driver(name, tmp_path, project.connect(url=server.url, token=server.token("agent")), mode)
    # While the server can still take their records.
    project.close()


def outcomes(told):
    return [result.partition(".")[0] if result[0].isupper() else "result" for result in told]


@on("sync", "async")
def test_a_chat_goes_on_reading(project, ship, server, connect_chat):
    ship("The released prompt.", effect="read", compensate=None)
    chat = connect_chat()
    server.stop()
    told = chat.say(A) + chat.say(B)
    server.start()
    wait_until(chat.connection.worker.has_reported_all)

    assert outcomes(told) == ["result", "result"]
    assert {request.prompt for request in chat.script.requests} == {"The released prompt."}
    assert (read_intents(project), project.run_status(CHAT)) == ([(CHAT, "SUCCEEDED", True)] * 2, "FINISHED")


@on("sync", "async")
def test_a_write_is_blocked_until_the_store_is_back(project, provider, ship, server, connect_chat):
    ship()
    chat = connect_chat()
    chat.say(A, message="first")
    server.stop()

    assert outcomes(chat.say(A, server.start, A, message="second")) == ["BLOCKED", "result"]
    assert (len(provider.requests), project.run_status(CHAT)) == (2, "FINISHED")


@on("async")
def test_a_message_that_is_delivered_again_during_an_outage_is_replayed(provider, ship, server, connect_chat):
    ship()
    chat = connect_chat()
    chat.say(A, message="first")
    server.stop()

    assert outcomes(chat.say(server.start, A, message="first")) == ["result"]
    assert len(provider.requests) == 1


@on("sync")
def test_a_lost_answer_from_before_the_outage_still_holds(provider, ship, server, connect_chat):
    ship()
    chat = connect_chat()
    provider.script.append("lose")
    with pytest.raises(ConnectionError):
        chat.say(A, fail)
    server.stop()

    assert outcomes(chat.say(server.start, A, cases("c-1", "c-1")))[-2:] == ["UNKNOWN", "BLOCKED"]
    assert len(provider.requests) == 1


@on("async")
def test_a_promotion_during_the_outage_has_the_call_planned_again(project, provider, ship, server, connect_chat):
    ship("First.")
    chat = connect_chat()
    server.stop()
    told = chat.say(lambda: ship("Second."), server.start, A, B)

    assert (outcomes(told), [request["args"] for request in provider.requests]) == (["STALE", "result"], [B])
    assert [request.prompt for request in chat.script.requests] == ["First.", "Second.", "Second."]
    wait_until(chat.connection.worker.has_reported_all)
    assert project.run_status(CHAT) == "FINISHED"


@on("async")
def test_a_call_that_was_planned_offline_pauses_for_approval_and_resumes(project, provider, ship, server, connect_chat):
    ship(approval=True)
    chat = connect_chat()
    chat.say()
    server.stop()
    chat.say(server.start, A)
    assert (chat.paused, provider.requests) == (True, [])

    project.cli("approve", project.effects()[0]["id"])
    assert outcomes(chat.resume(answer=True)) == ["result"]
    assert (project.outcomes(), len(provider.requests)) == (["SUCCEEDED"], 1)
