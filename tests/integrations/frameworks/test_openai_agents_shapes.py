"""However an OpenAI Agents agent is put together, a write of the release is fenced or doesn't run."""

import asyncio
import runpy
import uuid

import pytest
from agents import (
    Agent,
    AgentHooks,
    Handoff,
    ModelSettings,
    Runner,
    RunState,
    WebSearchTool,
    function_tool,
    handoff,
    trace,
)
from agents.run import AgentRunner, get_default_agent_runner
from agents.testing import ScriptedModel, assistant_message, function_call

from backstay import Refused
from backstay.integrations.openai_agents import _private, fence
from tests.integrations.frameworks import jobs
from tests.support.project import cases

A = cases("c-1")
LAUNCH = ("launch", A)


def scripted(*calls):
    steps = [[function_call(name, args, call_id=f"call_{uuid.uuid4().hex}")] for name, args in calls]
    return ScriptedModel([*steps, [assistant_message("Done.")]])


def ops(**options):
    return Agent("ops", **{"model": scripted(LAUNCH), "tools": [function_tool(jobs.launch)]} | options)


def lead(call, **options):
    return Agent("lead", model=scripted(call), **options)


def picked_handoff(fence):
    async def pick(context, text):
        return ops()

    schema = {"type": "object", "properties": {}, "additionalProperties": False, "required": []}
    return fence(lead(("to_ops", {}), handoffs=[Handoff("to_ops", "Runs jobs.", schema, pick, "ops")]))


def late_handoff(fence):
    class Adds(AgentHooks):
        async def on_start(self, context, agent):
            agent.handoffs.append(handoff(ops()))

    return fence(lead(("transfer_to_ops", {}), hooks=Adds()))


def delegating(fence, inner=ops):
    async def ask(case_ids: list[str]) -> str:
        return (await Runner.run(inner(), "Go.")).final_output

    return fence(lead(("ask", A), tools=[function_tool(ask)]))


SHAPES = {
    "a clone": lambda fence: fence(Agent("ops")).clone(model=scripted(LAUNCH), tools=[function_tool(jobs.launch)]),
    "a handoff that builds its agent": picked_handoff,
    "a handoff that a hook adds": late_handoff,
    "a handoff from an agent with no fence": lambda fence: lead(("transfer_to_ops", {}), handoffs=[fence(ops())]),
    "an agent with no fence that can hand off to one": lambda fence: ops(handoffs=[fence(Agent("desk"))]),
    "an agent as a tool": lambda fence: fence(lead(("ops", {"input": "Go."}), tools=[ops().as_tool("ops", "Runs.")])),
    "an agent that a read runs": delegating,
}


@pytest.fixture
def fenced(project, ship):
    schema = {"type": "object", "properties": {"case_ids": {"type": "array", "items": {"type": "string"}}}}
    ship(tool={"ask": {"effect": "read", "schema": schema | {"required": ["case_ids"], "additionalProperties": False}}})
    connection = project.connect(worker=False)
    return lambda agent, **options: fence(agent, connection=connection, **options)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_write_is_recorded_and_a_halt_stops_it(project, provider, fenced, shape):
    Runner.run_sync(SHAPES[shape](fenced), "Go.")
    project.cli("halt", "--reason", "an incident")
    Runner.run_sync(SHAPES[shape](fenced), "Go.")

    assert len(provider.requests) == 1
    assert [each["outcome"] for each in project.effects() if each["tool"] == "launch"] == ["SUCCEEDED", "BLOCKED"]


def test_an_agent_that_a_tool_runs_keeps_its_other_tools_and_is_its_own_afterwards(project, fenced):
    tools = [
        function_tool(jobs.launch),
        function_tool(jobs.impostor),
        function_tool(jobs.launch, name_override="alias"),
    ]
    inner = ops(model=scripted(), tools=tools, instructions="Own.")
    Runner.run_sync(delegating(fenced, lambda: inner), "Go.")

    assert [tool.name for tool in inner.model.calls[0].tools] == ["launch", "impostor"]
    assert inner.model.calls[0].system_instructions == "Own."
    alone = inner.clone(model=scripted(LAUNCH), tools=[function_tool(lambda case_ids: "Ran.", name_override="launch")])
    assert Runner.run_sync(alone, "Go.").new_items[1].output == "Ran."
    assert project.effects("--tool", "launch") == []


def test_a_clone_with_another_name_and_prompt_keeps_its_prompt(fenced):
    agent = fenced(ops(instructions="Own."))
    clones = [agent.clone(name="pirate", model=scripted(), **more) for more in ({"instructions": "Arr."}, {})]

    for clone in clones:
        Runner.run_sync(clone, "Go.")

    assert [clone.model.calls[0].system_instructions for clone in clones] == ["Arr.", "Re-run the flaky cases."]


def test_the_default_runner_is_left_in_place_and_a_run_that_goes_around_runner_is_refused(fenced):
    agent = fenced(ops())

    assert type(get_default_agent_runner()) is AgentRunner
    with pytest.raises(Refused, match="this run is not"):
        asyncio.run(AgentRunner().run(agent, "Go."))
    assert not agent.model.calls


class AddsSearch(AgentHooks):
    async def on_tool_end(self, context, agent, tool, result):
        agent.tools.append(WebSearchTool())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("web_search", {"hooks": AddsSearch()}),
        ("mcp", {"model_settings": ModelSettings(extra_body={"tools": [{"type": "mcp", "server_label": "shop"}]})}),
        ("mcp_servers", {"model_settings": ModelSettings(extra_args={"mcp_servers": [{"name": "shop"}]})}),
    ],
)
def test_a_hosted_tool_that_is_added_late_is_refused_unless_it_is_accepted(fenced, name, options):
    with pytest.raises(Refused, match=f"can't fence {name}"):
        Runner.run_sync(fenced(ops(**options)), "Go.")

    assert Runner.run_sync(fenced(ops(**options), unfenced=[name]), "Go.").final_output == "Done."


def test_a_traces_group_names_the_chat_even_with_tracing_off(project, fenced):
    for _ in range(2):
        with trace("Desk", group_id="chat-7", metadata={"backstay_tenant": "acme"}):
            Runner.run_sync(fenced(ops()), "Go.")

    assert [(each["run"], each["tenant"], each["outcome"]) for each in project.effects()] == [
        ("chat-7", "acme", "SUCCEEDED")
    ] * 2


def test_runs_that_overlap_in_one_trace_dont_displace_each_other(project, fenced):
    async def both():
        with trace("Desk", group_id="chat-7"):
            other = ops(model=scripted(("launch", cases("c-2"))))
            await asyncio.gather(Runner.run(fenced(ops()), "Go."), Runner.run(fenced(other), "Go."))

    asyncio.run(both())

    assert project.outcomes() == ["SUCCEEDED"] * 2


def test_an_sdk_that_lacks_a_private_part_is_refused_at_start_up(monkeypatch):
    monkeypatch.delattr(RunState, "_find_nested_approval_state")

    with pytest.raises(Refused, match="_find_nested_approval_state"):
        runpy.run_path(_private.__file__)
