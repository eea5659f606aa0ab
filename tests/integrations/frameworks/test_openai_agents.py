import json
from dataclasses import dataclass

import pytest
from agents import Agent, RunConfig, Runner, function_tool
from agents.testing import ScriptedModel, assistant_message, function_call

from backstay.integrations.openai_agents import fence
from tests.integrations.frameworks import jobs
from tests.integrations.frameworks.scripts import CHAT, MODEL, fail
from tests.support.project import cases

A, B = cases("c-1"), cases("c-2")
CONFIG = RunConfig(group_id=CHAT)


@dataclass
class Job:
    job: str


def team(chat, how):
    helper = Agent(name="ops", model=chat.model(MODEL), tools=[function_tool(jobs.launch)])
    name, arguments = ("transfer_to_ops", "{}") if how == "handoff" else ("ops", json.dumps({"input": "Go."}))
    model = ScriptedModel([[function_call(name, arguments, call_id="call_0")], [assistant_message("Done.")]])
    model.model = MODEL
    links = {"handoffs": [helper]} if how == "handoff" else {"tools": [helper.as_tool("ops", "Runs jobs.")]}
    return fence(Agent(name="lead", model=model, **links), connection=chat.connection)


@pytest.mark.parametrize("how", ["handoff", "tool"])
@pytest.mark.parametrize("answer", ["approve", "reject", "command"])
def test_a_helpers_tools_are_fenced_in_the_same_run(chat_on, project, provider, ship, how, answer):
    ship(approval=True)
    chat = chat_on("openai_agents")
    lead, chat.script.steps = team(chat, how), [A]
    state = Runner.run_sync(lead, "Hello.", run_config=CONFIG).to_state()
    if answer == "command":
        project.cli("approve", project.effects()[0]["id"])
    else:
        getattr(state, answer)(*state.get_interruptions())

    assert Runner.run_sync(lead, state).final_output == "Done."

    assert len(provider.requests) == (answer != "reject")
    assert project.outcomes() == ["BLOCKED" if answer == "reject" else "SUCCEEDED"]
    assert project.run_status(CHAT) == "FINISHED"


def test_a_state_that_is_resumed_twice_sends_once(chat_on, provider, ship):
    ship(approval=True)
    chat = chat_on("openai_agents")
    chat.say(A)
    first = chat.resume(answer=True)
    chat.say()

    assert chat.resume(answer=True) == first
    assert len(provider.requests) == 1


def test_a_redelivery_during_another_messages_pause_doesnt_make_that_one_a_replay(chat_on, provider, ship):
    ship(approval=True)
    chat = chat_on("openai_agents")
    chat.say(A, message="m-1")
    chat.resume(answer=True)
    chat.say(A, message="m-2")
    chat.say(message="m-1")

    assert "job-2" in chat.resume(answer=True)[0]


def test_c4_a_call_that_the_sdks_own_rule_paused_goes_stale(chat_on, provider, ship):
    ship()
    chat = chat_on("openai_agents")
    agent, chat.script.steps = chat.build().clone(tools=[function_tool(jobs.launch, needs_approval=True)]), [A]
    state = Runner.run_sync(agent, "Hello.").to_state()
    ship("Second.")
    state.approve(*state.get_interruptions())

    Runner.run_sync(agent, state)

    assert chat.script.requests[-1].results[0].startswith("STALE")
    assert provider.requests == []


def test_an_object_is_replayed_as_the_model_first_saw_it(chat_on, behave, project, ship, tmp_path):
    ship(python="jobs:behaving")
    behave(lambda ids: Job("job-1"))
    chat = chat_on("openai_agents", function=jobs.behaving)
    with pytest.raises(ConnectionError):
        chat.say(A, fail)
    (tmp_path / "session.db").unlink()
    behave(None)

    assert chat.say(A) == ["Job(job='job-1')"]
    assert project.effects()[0]["receipt"]["job"] == "job-1"


def test_a_refusal_gets_past_a_tools_output_schema(chat_on, project, ship):
    ship()
    project.cli("halt", "--reason", "an incident")
    chat = chat_on("openai_agents")
    agent, chat.script.steps = chat.build().clone(tools=[function_tool(jobs.launch, output_type=Job)]), [A]

    Runner.run_sync(agent, "Hello.")

    assert "halted" in chat.script.requests[-1].results[0]


def test_a_helper_is_served_the_model_of_its_name(chat_on, project, ship):
    ops = {"id": "openai/gpt-4o-2024-11-20", "sampling": {"temperature": 0.5}}
    launch = {"python": "jobs:launch", "reconcile": None}
    project.ship(launch=launch, model={"id": f"openai/{MODEL}"}, sampling={"temperature": 1}, models={"ops": ops})
    chat = chat_on("openai_agents")
    chat.script.steps = [A]

    Runner.run_sync(chat.build(), "Hello.", run_config=CONFIG)

    assert {request[:3:2] for request in chat.script.requests} == {("gpt-4o-2024-11-20", 0.5)}
    assert project.outcomes() == ["SUCCEEDED"]
