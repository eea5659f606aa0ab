"""A chat moves between two releases' workers through each adapter, and through the gateway."""

import pytest

from tests.integrations.frameworks.entry_points import Gateway
from tests.integrations.frameworks.scripts import MODEL, driver
from tests.integrations.frameworks.test_shared import outcomes
from tests.support.editions import edition, promote, stages, start_rollout
from tests.support.project import cases, wait_until

A = cases("c-1")


def releases_by_turn(project):
    return [release for (release,) in project.sql("SELECT release FROM intents ORDER BY turn")]


@pytest.mark.parametrize("name", ["langchain/agent", "pydantic_ai", "openai_agents"])
def test_each_turn_has_the_prompt_and_the_tools_of_its_workers_release(project, provider, ship, tmp_path, name):
    manifest = {"launch": {"python": "jobs:launch", "reconcile": None}, "model": {"id": f"openai/{MODEL}"}}
    old, new = start_rollout(project, manifest, **manifest)
    prompts = []

    for agent in (old, new, old):
        chat = driver(name, tmp_path, agent, "sync")
        assert outcomes(chat.say(A)) == ["result"]
        prompts.append({request.prompt for request in chat.script.requests})

    assert prompts == [{"one"}, {"two"}, {"one"}]
    assert (releases_by_turn(project), len(provider.requests)) == (["r1", "r2", "r1"], 3)


def test_old_and_new_gateways_serve_side_by_side(project, provider):
    launch = {"python": None, "compensate": None, "reconcile": None}
    one, two = edition(project, "one", launch=launch), edition(project, "two", launch=launch)
    promote(project, "r1")
    old = Gateway(one, provider)
    old.say()
    assert promote(project, "r2")["outgoing"] == {"r1": 1}
    new, restarted = Gateway(two, provider), Gateway(one, provider)

    for number, gateway in enumerate((old, new, restarted)):
        gateway.say()
        assert not gateway.client.call("launch", **cases(f"c-{number}")).get("isError")

    assert [effect["release"] for effect in project.effects()] == ["r1", "r2", "r1"]
    assert (old.client.hang_up(), restarted.client.hang_up()) == (0, 0)
    wait_until(lambda: stages(project)["r1"] == "retired")
