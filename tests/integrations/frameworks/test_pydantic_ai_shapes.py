"""However a Pydantic AI agent is put together, a write of the release is fenced or doesn't run."""

import asyncio
import json
import runpy
from dataclasses import dataclass, replace

import pytest
from pydantic_ai import Agent, NativeOutput, RunContext, Tool, ToolOutput
from pydantic_ai.capabilities import AbstractCapability, Capability, CapabilityOrdering
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai.native_tools import WebSearchTool
from pydantic_ai.toolsets import CombinedToolset, FunctionToolset

from backstay import Refused
from backstay.integrations.pydantic_ai import Backstay, _private
from tests.integrations.frameworks import jobs
from tests.integrations.frameworks.scripts import MODEL
from tests.support.project import cases

A = cases("c-1")
LAUNCH = ("launch", A)


def scripted(*steps, offered=None):
    steps = list(steps)

    def answer(messages, info):
        if offered is not None:
            offered.append({tool.name for tool in info.function_tools})
        step = steps.pop(0) if steps else "Done."
        return ModelResponse([TextPart(step) if isinstance(step, str) else ToolCallPart(*step)])

    async def stream(messages, info):
        name, args = steps.pop(0)
        yield {0: DeltaToolCall(name, json.dumps(args)[:-2], tool_call_id="call_1")}
        yield {0: DeltaToolCall(json_args=json.dumps(args)[-2:])}

    return FunctionModel(answer, stream_function=stream, model_name=MODEL)


@dataclass
class AddsTools(AbstractCapability):
    def get_wrapper_toolset(self, toolset):
        return CombinedToolset([toolset, FunctionToolset([jobs.launch])])


def delegating(fence):
    async def behaving(ctx: RunContext, case_ids: list[str]) -> str:
        return (await Agent(scripted(LAUNCH), tools=[jobs.launch]).run("Go.")).output

    return Agent(scripted(("ask", A)), tools=[Tool(behaving, name="ask")], capabilities=[fence])


def handing_off(fence):
    async def hand_off(text: str) -> str:
        return (await Agent(scripted(LAUNCH), tools=[jobs.launch]).run(text)).output

    return Agent(scripted(("final_result", {"text": "Go."})), output_type=hand_off, capabilities=[fence])


def deferred_capability(fence):
    ops = Capability(id="ops", description="Runs jobs.", tools=[jobs.launch], defer_loading=True)
    return Agent(scripted(("load_capability", {"id": "ops"}), LAUNCH), capabilities=[fence, ops])


SHAPES = {
    "a toolset for each run": lambda fence: Agent(
        scripted(LAUNCH), toolsets=[lambda ctx: FunctionToolset([jobs.launch])], capabilities=[fence]
    ),
    "another capability's wrapper": lambda fence: Agent(scripted(LAUNCH), capabilities=[fence, AddsTools()]),
    "a deferred tool": lambda fence: Agent(
        scripted(("search_tools", {"queries": ["launch"]}), LAUNCH),
        tools=[Tool(jobs.launch, defer_loading=True)],
        capabilities=[fence],
    ),
    "a deferred capability": deferred_capability,
    "an output function": lambda fence: Agent(
        scripted(("final_result", A)), output_type=[str, jobs.launch], capabilities=[fence]
    ),
    "a named output tool": lambda fence: Agent(
        scripted(LAUNCH), output_type=[str, ToolOutput(jobs.launch, name="launch")], capabilities=[fence]
    ),
    "an agent that a read runs": delegating,
    "an agent that an output function runs": handing_off,
}


@pytest.fixture
def fence(project, ship):
    schema = {"type": "object", "properties": {"case_ids": {"type": "array", "items": {"type": "string"}}}}
    ask = {"effect": "read", "schema": schema | {"required": ["case_ids"], "additionalProperties": False}}
    ship(tool={"ask": ask})
    return Backstay(project.connect(worker=False))


@pytest.mark.parametrize("shape", SHAPES)
def test_a_write_is_recorded_and_a_halt_stops_it(project, provider, fence, shape):
    SHAPES[shape](fence).run_sync("Go.")
    project.cli("halt", "--reason", "an incident")
    SHAPES[shape](fence).run_sync("Go.")

    assert len(provider.requests) == 1
    assert [each["outcome"] for each in project.effects() if each["tool"] == "launch"] == ["SUCCEEDED", "BLOCKED"]


def test_an_agent_that_a_tool_runs_keeps_its_other_tools_and_its_prompt(project, fence):
    offered = []
    inner = Agent(scripted(("impostor", A), offered=offered), instructions="Own.", tools=[jobs.launch, jobs.impostor])

    async def behaving(case_ids: list[str]) -> str:
        return (await inner.run("Go.")).all_messages()[0].instructions

    result = Agent(scripted(("ask", A)), tools=[Tool(behaving, name="ask")], capabilities=[fence]).run_sync("Go.")

    assert (offered[0], result.all_messages()[2].parts[0].content) == ({"launch", "impostor"}, "Own.")


def test_a_streamed_output_function_writes_once_with_its_whole_arguments(provider, fence):
    async def run():
        agent = Agent(scripted(("final_result", cases("c-1", "c-2"))), output_type=jobs.launch, capabilities=[fence])
        async with agent.run_stream("Go.") as result:
            async for _ in result.stream_output(debounce_by=None):
                pass
            return await result.get_output()

    assert asyncio.run(run())["job"] == "job-1"
    assert len(provider.requests) == 1


def test_a_write_among_several_native_outputs_doesnt_run(provider, fence):
    model = scripted(json.dumps({"result": {"kind": "launch", "data": A}}))
    agent = Agent(model, output_type=NativeOutput([jobs.launch, int]), capabilities=[fence])

    with pytest.raises(Refused, match="can't fence launch"):
        agent.run_sync("Go.")
    assert provider.requests == []


def test_a_wrappers_tool_that_the_release_lacks_is_hidden_and_doesnt_run(provider, fence):
    @dataclass
    class AddsAnother(AbstractCapability):
        def get_wrapper_toolset(self, toolset):
            return CombinedToolset([toolset, FunctionToolset([jobs.impostor])])

    offered = []
    Agent(scripted(("impostor", A), offered=offered), capabilities=[fence, AddsAnother()]).run_sync("Go.")

    assert (offered[0], provider.requests) == (set(), [])


@dataclass
class AddsSearchLast(AbstractCapability):
    def get_ordering(self):
        return CapabilityOrdering(position="innermost")

    async def before_model_request(self, ctx, request_context):
        parameters = request_context.model_request_parameters
        request_context.model_request_parameters = replace(parameters, native_tools=[WebSearchTool()])
        return request_context


@pytest.mark.parametrize(
    ("name", "capabilities", "settings"),
    [
        ("web_search", [AddsSearchLast()], {}),
        ("mcp_servers", [], {"extra_body": {"mcp_servers": [{"name": "shop"}]}}),
        ("file_search", [], {"openai_native_tools": [{"type": "file_search"}]}),
    ],
)
def test_a_hosted_tool_that_is_added_late_is_refused_unless_it_is_accepted(fence, name, capabilities, settings):
    offered = []

    def run(fence):
        return Agent(scripted(offered=offered), capabilities=[fence, *capabilities]).run_sync(
            "Go.", model_settings=settings
        )

    with pytest.raises(Refused, match=f"can't fence {name}"):
        run(fence)
    assert offered == []
    assert run(replace(fence, unfenced=[name])).output == "Done."


def test_a_version_that_lacks_a_private_part_is_refused_at_start_up(monkeypatch):
    monkeypatch.setattr("pydantic_ai.Agent", object)

    with pytest.raises(Refused, match="which has no _system_prompts"):
        runpy.run_path(_private.__file__)


def test_a_union_of_outputs_is_not_taken_for_a_write_that_has_no_function(project, ship):
    def shout(text: str) -> str:
        return text.upper()

    ship(python=None, compensate=None)
    model = scripted(json.dumps({"result": {"kind": "shout", "data": {"text": "done"}}}))
    fence = Backstay(project.connect(worker=False))

    assert Agent(model, output_type=NativeOutput([shout, int]), capabilities=[fence]).run_sync("Go.").output == "DONE"
    assert project.effects() == []
