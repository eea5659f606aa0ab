"""Every entry point tells a retry from a repeat in the same way, on both stores."""

import pytest

from tests.integrations.frameworks.entry_points import OTHERS
from tests.integrations.frameworks.scripts import CHAT, fail
from tests.integrations.frameworks.test_shared import outcomes, sent
from tests.store.test_released_formats import write_store
from tests.support.project import cases

pytestmark = pytest.mark.parametrize("store_kind", ["sqlite", "postgres"])

ADAPTERS = ["langchain/agent", "pydantic_ai", "openai_agents"]
A, B, C = cases("c-1"), cases("c-2"), cases("c-3")
KEY = "rerun:{case_ids}"
DRAIN = {"in_flight": "drain"}


def through(*names):
    return pytest.mark.parametrize("entry_point", names)


everywhere = through(*ADAPTERS, *OTHERS)
with_messages = through(*ADAPTERS, "run.call")


@pytest.fixture
def ship(ship, entry_point):
    gateway = {"python": None, "compensate": None, "on_error": "failed"} if entry_point == "gateway" else {}
    return lambda *prompt, **launch: ship(*prompt, **gateway | launch)


@pytest.fixture
def start(entry_point, project, provider, chat_on):
    return lambda: OTHERS[entry_point](project, provider) if entry_point in OTHERS else chat_on(entry_point)


def codes(project):
    return [effect["code"] for effect in project.effects() if effect["code"]]


def it_was_applied(project):
    project.cli("resolve", project.effects("--outcome", "UNKNOWN")[0]["id"], "--as", "SUCCEEDED", "--reason", "seen")


@everywhere
def test_a_repeat_is_sent_unless_it_has_a_business_key_or_the_agent_is_halted(start, ship, project, provider):
    ship()
    chat = start()
    assert outcomes(chat.say(A, B, A) + chat.say(A)) == ["result"] * 4
    ship(key=KEY)
    assert outcomes(chat.say(C) + chat.say(C)) == ["result"] * 2
    project.cli("halt", "--reason", "an incident")

    assert outcomes(chat.say(B)) == ["BLOCKED"]
    assert (sent(provider), codes(project)) == ([A, B, A, A, C], ["halted"])


@everywhere
def test_an_unknown_effect_holds_through_later_messages_and_then_replays_once(start, ship, project, provider):
    ship()
    provider.script.append("lose")
    chat = start()
    assert outcomes(chat.say(A, B)) == ["UNKNOWN", "BLOCKED"]
    chat.say()
    told = chat.say(B, A)
    assert outcomes(told) == ["BLOCKED", "UNKNOWN"]
    assert "Repeating it with exactly the same arguments is safe" in told[1]
    it_was_applied(project)

    assert len(chat.say(A)) == 1
    assert (sent(provider), codes(project)) == ([A], ["unknown_effect"] * 2)
    chat.say(A, B)
    assert sent(provider) == [A, A, B]


@everywhere
def test_going_back_to_a_call_that_failed_is_held_while_its_rewording_is_unseen(start, ship, project, provider):
    ship()
    provider.script.extend(["refuse", "lose"])

    told = start().say(A, B, lambda: it_was_applied(project), A)

    assert outcomes(told) == ["FAILED", "UNKNOWN", "BLOCKED"]
    assert 'Already done: launch({"case_ids":["c-2"]})' in told[2]
    assert (sent(provider), codes(project)) == ([A, B], ["unseen_success"])


@everywhere
def test_an_unknown_effect_holds_its_call_under_another_key_template(start, ship, project, provider):
    ship(key=KEY)
    provider.script.append("lose")
    chat = start()
    assert outcomes(chat.say(A, B)) == ["UNKNOWN", "result"]
    ship(key="again:{case_ids}")

    assert outcomes(chat.say(A)) == ["BLOCKED"]
    assert (sent(provider), codes(project)[-1]) == ([A, B], "unknown_effect")


@through(*ADAPTERS, "langchain/graph", "begin_call", "gateway")
def test_of_equal_calls_made_at_once_one_is_sent_and_the_rest_may_be_made_again(start, ship, project, provider):
    ship()

    told = start().say([A] * 9, A)

    assert (sorted(outcomes(told[:9])), outcomes(told[9:])) == (["BLOCKED"] * 8 + ["result"], ["result"])
    assert sum("make the call again" in each for each in told) == 8
    assert (sent(provider), codes(project)) == ([A, A], ["stutter"] * 8)


@everywhere
def test_an_unknown_effect_and_a_key_hold_after_an_upgrade(request, project, provider, monkeypatch, entry_point):
    write_store(2, project.database_url, monkeypatch, "format_2_effects.sql")
    ship, chat = request.getfixturevalue("ship"), request.getfixturevalue("start")()
    ship("Keyless.")
    assert outcomes(chat.say(cases("unknown"), cases("reworded"))) == ["UNKNOWN", "BLOCKED"]
    ship("Keyed.", key=KEY)

    replayed, held = chat.say(cases("keyed"), cases("unknown"))

    assert "job-1" in replayed
    assert (outcomes([held]), provider.requests) == (["BLOCKED"], [])


@with_messages
def test_new_messages_after_a_turn_that_broke_off_are_new_work(start, ship, provider):
    ship()
    chat = start()
    with pytest.raises(ConnectionError):
        chat.say(A, fail, message="m-1")
    with pytest.raises(ConnectionError):
        chat.say(B, fail, message="m-2")
    chat.say(A, C, message="m-3")
    assert sent(provider) == [A, B, A, C]

    assert "job-2" in chat.say(B, message="m-2")[-1]
    assert sent(provider) == [A, B, A, C]


@everywhere
def test_an_unknown_effect_that_succeeded_is_still_replayed_after_other_messages(start, ship, project, provider):
    ship()
    provider.script.append("lose")
    chat = start()
    chat.say(A)
    it_was_applied(project)
    chat.say()
    chat.say()

    chat.say(A)
    assert sent(provider) == [A]
    chat.say(A)
    assert sent(provider) == [A, A]


@with_messages
def test_a_redelivery_replays_what_its_turn_inherited(start, ship, project, provider):
    ship()
    provider.script.append("lose")
    chat = start()
    chat.say(A, message="m-1")
    it_was_applied(project)

    for _ in range(2):
        chat.say(A, message="m-2")

    assert (sent(provider), project.run_status(CHAT)) == ([A], "FINISHED")


@with_messages
def test_an_unknown_effect_that_was_replayed_holds_no_later_message(start, ship, project, provider):
    ship()
    provider.script.append("lose")
    chat = start()
    with pytest.raises(ConnectionError):
        chat.say(A, lambda: it_was_applied(project), A, fail)

    chat.say(B, A)

    assert sent(provider) == [A, B, A]


@with_messages
def test_an_unanswered_approval_keeps_no_rejection_alive_and_can_still_be_used(start, ship, project, provider):
    ship(approval=True)
    chat = start()
    chat.say(A)
    chat.say(B)
    unanswered, rejected = (effect["id"] for effect in project.effects())
    project.cli("reject", rejected)
    chat.say()

    chat.say(B)
    assert project.outcomes() == ["AWAITING_APPROVAL", "BLOCKED", "AWAITING_APPROVAL"]
    assert codes(project) == ["needs_approval", "rejected", "needs_approval"]

    project.cli("approve", unanswered)
    for _ in range(2):
        chat.say(A, message="the last")
    assert (sent(provider), project.outcomes()) == ([A], ["SUCCEEDED", "BLOCKED", "AWAITING_APPROVAL"])


@through(*ADAPTERS)
@pytest.mark.parametrize("answer", [True, False])
def test_an_approval_that_a_later_message_asks_for_again_is_answered_there(start, ship, project, provider, answer):
    ship(approval=True)
    chat = start()
    chat.say(A)
    chat.say(A)

    chat.resume(answer=answer)

    assert (sent(provider), chat.paused) == ([A] * answer, False)
    assert project.outcomes() == ["SUCCEEDED" if answer else "BLOCKED"]


@with_messages
def test_a_new_message_leaves_a_draining_release_though_an_approval_is_unanswered(start, ship, project):
    ship(approval=True)
    chat = start()
    chat.say(A)
    project.ship(launch={"python": "jobs:launch"}, model={"id": "openai/gpt-4.1-2025-04-14"}, contract=DRAIN)

    chat.say(B)

    assert [(effect["release"], effect["outcome"]) for effect in project.effects()] == [
        ("r1", "STALE"),
        ("r2", "SUCCEEDED"),
    ]


@everywhere
def test_a_read_that_needs_approval_is_listed_and_is_sent_once_approved(start, ship, project, provider, entry_point):
    ship(effect="read", approval=True, compensate=None)
    chat = start()

    def say(message):
        return chat.say(A, message=message) if entry_point == "run.call" else chat.say(A)

    def go_on(message):
        return chat.resume() if entry_point in ADAPTERS else say(message)

    say("first")
    (waiting,) = project.effects("--outcome", "AWAITING_APPROVAL")
    assert sent(provider) == []

    project.cli("approve", waiting["id"])
    assert outcomes(go_on("first")) == ["result"]
    assert project.json("why", waiting["id"])["outcome"] == "SUCCEEDED"

    say("second")
    (again,) = project.effects("--outcome", "AWAITING_APPROVAL")
    project.cli("reject", again["id"])
    assert outcomes(go_on("second")) == ["BLOCKED"]
    assert sent(provider) == [A]
    assert project.json("ledger", "verify")["ok"]
