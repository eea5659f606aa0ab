"""An agent that runs inside a tool belongs to the chat of the agent that called the tool."""

import pytest

from tests.integrations.frameworks import jobs
from tests.integrations.frameworks.scripts import CHAT, driver, fail
from tests.integrations.frameworks.test_shared import outcomes, sent
from tests.support.project import cases, schema

ADAPTERS = ["langchain/agent", "pydantic_ai", "openai_agents"]
A, B = cases("17"), cases("#17")
pytestmark = pytest.mark.parametrize("store_kind", ["sqlite", "postgres"])
on_each = pytest.mark.parametrize("team", ADAPTERS, indirect=True)


class Team:
    """A lead whose tool `delegate` runs a sub-agent. Each sub-agent starts with no history."""

    def __init__(self, name, lead, folder):
        self.name, self.lead, self.folder = name, lead, folder
        self.told = []
        self.first = []
        """What the next sub-agent's model does before it calls."""

    def helper(self):
        (folder := self.folder / f"helper {len(list(self.folder.iterdir()))}").mkdir()
        return driver(self.name, folder, self.lead.connection, "async")

    def delegate(self, ids):
        self.told += self.helper().say(*self.first, *map(cases, ids))
        return "The helper has answered."


@pytest.fixture
def team(request, ship, behave, chat_on, tmp_path):
    """`delegate` is a read, so the fence lets it run as often as it is called."""
    lead = chat_on(request.param, function=jobs.behaving)
    lead.script.tool = "delegate"
    team = Team(request.param, lead, tmp_path)
    tools = {"delegate": {"python": "jobs:behaving", "schema": schema(), "effect": "read"}}
    team.ship = lambda *prompt: ship(*prompt, tool=tools)
    team.ship()
    behave(team.delegate)
    return team


@on_each
def test_a_sub_agents_unknown_effect_holds_the_next_sub_agents_rewording(team, project, provider):
    provider.script.append("lose")

    team.lead.say(A, B)
    team.lead.say(B)

    assert (sent(provider), outcomes(team.told)) == ([A], ["UNKNOWN", "BLOCKED", "BLOCKED"])
    assert [run["id"] for run in project.json("runs", "list")] == [CHAT]


@on_each
def test_a_sub_agents_repeats_are_sent_and_a_redelivery_replays_them(team, provider):
    with pytest.raises(ConnectionError):
        team.lead.say(cases("17", "17"), A, fail, message="m-1")
    assert sent(provider) == [A] * 3

    team.lead.say(cases("17", "17"), A, message="m-1")

    assert (sent(provider), team.told[3:]) == ([A] * 3, team.told[:3])


@on_each
def test_a_sub_agent_keeps_its_callers_release_and_is_told_to_stop_when_that_goes(team, provider):
    team.first = [lambda: team.ship("Second.")]

    team.lead.say(A)

    assert (outcomes(team.told), provider.requests) == (["STALE"], [])
    assert "Stop, and report" in team.told[0]


@pytest.mark.parametrize("team", ["pydantic_ai"], indirect=True)
def test_plain_python_that_enters_its_callers_run_joins_it(team, project, provider, behave):
    agent = project.connect()

    def delegate(ids):
        with agent.run(CHAT) as inner:
            inner.call("launch", cases("plain"))
        return team.delegate(ids)

    behave(delegate)
    provider.script.extend(["ok", "lose"])
    team.lead.say(A)

    assert (sent(provider), project.run_status(CHAT)) == ([cases("plain"), A], "WAITING")
    assert [run["id"] for run in project.json("runs", "list")] == [CHAT]
