"""Pydantic AI and OpenAI Agents with real clients: a release's model is asked as if the agent were built for it."""

import asyncio

import agents
import pydantic_ai
import pytest
from openai import AsyncAzureOpenAI, AsyncOpenAI
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.providers.azure import AzureProvider
from pydantic_ai.providers.openai import OpenAIProvider

from backstay import InvalidInput, Refused
from backstay.integrations.openai_agents import fence
from backstay.integrations.pydantic_ai import Backstay
from tests.integrations.frameworks import jobs
from tests.integrations.frameworks.openai_server import OpenAiServer
from tests.support.project import cases, wait_until

PROMPT = "Re-run the flaky cases."
LAUNCH = ("launch", cases("c-1"))
OLD, NEW = "gpt-4.1-2025-04-14", "gpt-5-2025-08-07"


@pytest.fixture
def server(monkeypatch):
    server = OpenAiServer()
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    yield server
    server.close()


@pytest.fixture
def release(ship, project):
    def release(model_id, *prompt, how=project.ship, fallbacks=(), **manifest):
        launch = {"python": "jobs:launch", "reconcile": None, "schema": None}
        model = {"id": model_id, "fallbacks": list(fallbacks)}
        return how(*prompt, launch=launch, model=model, **{"sampling": {}} | manifest)

    return release


def gateway(server):
    return AsyncOpenAI(base_url=f"{server.url}/gateway", api_key="own", default_headers={"x-team": "a"}, max_retries=0)


def azure(server, deployment=None):
    return AsyncAzureOpenAI(azure_endpoint=server.url, azure_deployment=deployment, api_key="own", api_version="1")


class Logged(agents.Model):
    def __init__(self, inner):
        self.inner = inner

    async def get_response(self, *args, **options):
        return await self.inner.get_response(*args, **options)

    def stream_response(self, *args, **options):
        return self.inner.stream_response(*args, **options)


def chat_model(server, name, **options):
    return OpenAIChatModel(name, provider=OpenAIProvider(openai_client=gateway(server)), **options)


def on_azure(kind, server, name, pinned=True):
    return kind(name, provider=AzureProvider(openai_client=azure(server, name if pinned else None)))


def by_name(client, **options):
    return {"model_provider": agents.OpenAIProvider(openai_client=client, **options)}


PYDANTIC = {
    "name": lambda server, name: f"openai:{name}",
    "gateway": lambda server, name: chat_model(server, name, settings={"temperature": 0.3, "max_tokens": 50}),
    "profile": lambda server, name: chat_model(server, name, profile={"openai_system_prompt_role": "user"}),
    "wrapped": lambda server, name: WrapperModel(chat_model(server, name)),
    "fallback": lambda server, name: FallbackModel(chat_model(server, name), chat_model(server, "gpt-4o")),
    "azure": lambda server, name: on_azure(OpenAIChatModel, server, name),
    "azure by name": lambda server, name: on_azure(OpenAIChatModel, server, name, pinned=False),
    "azure responses": lambda server, name: on_azure(OpenAIResponsesModel, server, name),
}
OPENAI = {
    "name": lambda server, name: (name, {}),
    "gateway": lambda server, name: (agents.OpenAIChatCompletionsModel(name, gateway(server)), {}),
    "responses": lambda server, name: (agents.OpenAIResponsesModel(name, gateway(server)), {}),
    "provider": lambda server, name: (name, by_name(gateway(server), use_responses=False)),
    "wrapped": lambda server, name: (Logged(agents.OpenAIChatCompletionsModel(name, gateway(server))), {}),
    "azure": lambda server, name: (agents.OpenAIChatCompletionsModel(name, azure(server, name)), {}),
    "azure by name": lambda server, name: (name, by_name(azure(server, name), use_responses=False)),
    "azure responses": lambda server, name: (agents.OpenAIResponsesModel(name, azure(server, name)), {}),
}


def run_pydantic(model, connection, stream=False, context=None, computed=None, **options):
    agent = pydantic_ai.Agent(
        model,
        instructions=[PROMPT, *([lambda: computed] if computed else [])],
        tools=[jobs.launch],
        capabilities=[Backstay(connection, **options)] if connection else [],
    )

    async def run():
        if not stream:
            await agent.run("Go.", deps=context)
            return
        async with agent.run_stream("Go.", deps=context) as result:
            await result.get_output()

    asyncio.run(run())


def run_openai(built, connection, stream=False, context=None, computed=None, **options):
    instructions = (lambda context, agent: computed) if computed else PROMPT
    agent = agents.Agent("ops", model=built[0], instructions=instructions, tools=[agents.function_tool(jobs.launch)])
    if connection:
        fence(agent, connection=connection, **options)
    given = {"run_config": agents.RunConfig(**built[1], group_id="chat"), "context": context}

    async def run():
        if not stream:
            await agents.Runner.run(agent, "Go.", **given)
            return
        async for _ in agents.Runner.run_streamed(agent, "Go.", **given).stream_events():
            pass

    asyncio.run(run())


SHAPES = [pytest.param(run_pydantic, build, how, id=f"pydantic_ai {how}") for how, build in PYDANTIC.items()]
SHAPES += [pytest.param(run_openai, build, how, id=f"openai_agents {how}") for how, build in OPENAI.items()]
BOTH = pytest.mark.parametrize(("run", "build"), [(run_pydantic, PYDANTIC["gateway"]), (run_openai, OPENAI["gateway"])])


@pytest.mark.parametrize(("run", "build", "how"), SHAPES)
def test_a_switched_model_gets_the_request_of_an_agent_built_for_it(server, release, project, run, build, how):
    host = "azure" if "azure" in how else "openai"
    for own, wanted, stream in [(OLD, NEW, False), (NEW, OLD, True)]:
        release(f"{host}/{wanted}")
        server.requests.clear()
        run(build(server, wanted), None, stream)
        server.steps[:] = [LAUNCH]

        run(build(server, own), project.connect(worker=False), stream)

        direct, switched = server.requests[:2]
        assert (switched.path, switched.body, switched.headers) == (direct.path, direct.body, direct.headers)
    assert project.outcomes() == ["SUCCEEDED"] * 2


@BOTH
@pytest.mark.parametrize(
    ("own", "model_id", "asked"),
    [
        ("fast", "openai/smart", "smart"),
        (OLD, "claude-sonnet-4-6", "claude-sonnet-4-6"),
        ("openai/gpt-4.1", "anthropic/claude-sonnet-4-6", "anthropic/claude-sonnet-4-6"),
        ("openai/gpt-4.1", "openrouter/anthropic/claude-sonnet-4-6", "anthropic/claude-sonnet-4-6"),
        ("claude-opus-4-6", "anthropic/claude-sonnet-4-6", "claude-sonnet-4-6"),
    ],
)
def test_a_gateway_is_asked_in_its_own_spelling(server, release, project, run, build, own, model_id, asked):
    release(model_id)
    server.steps[:], server.answers_as = [LAUNCH], "claude-sonnet-4-6"

    run(build(server, own), project.connect(worker=False), stream=True)

    assert {(each.path, each.body["model"]) for each in server.requests} == {("/gateway/chat/completions", asked)}
    assert project.outcomes() == ["SUCCEEDED"]


def test_a_releases_fallbacks_replace_the_agents(server, release, project):
    release(f"openai/{NEW}", fallbacks=[f"openai/{OLD}"])
    server.steps[:] = [500, LAUNCH]

    run_pydantic(PYDANTIC["fallback"](server, OLD), project.connect(worker=False))

    assert [each.body["model"] for each in server.requests] == [NEW, OLD, NEW]
    assert project.outcomes() == ["SUCCEEDED"]


def test_a_gateways_headers_dont_follow_the_agent_to_another_provider(server, release, project):
    release(f"openai/{NEW}")
    own = OpenAIChatModel(
        "prod", provider=AzureProvider(openai_client=azure(server)), settings={"extra_headers": {"x-key": "own"}}
    )

    run_pydantic(own, project.connect(worker=False))

    assert (server.requests[0].path, server.requests[0].headers.get("x-key")) == ("/v1/responses", None)


@BOTH
def test_a_model_that_the_process_cant_build_is_refused_before_any_request(server, release, project, run, build):
    release("cohere/command-a-03-2025")

    with pytest.raises(Refused, match="can't build cohere/command-a"):
        run(build(server, OLD), project.connect(worker=False))
    assert server.requests == []


@BOTH
def test_the_workers_gate_names_a_model_that_a_worker_cant_build(server, release, project, run, build):
    release(f"openai/{OLD}")
    run(build(server, OLD), project.connect())
    project.record_eval(release("mistral/mistral-large-2411", how=project.create))

    wait_until(lambda: "can't build mistral/" in project.cli("promote", "r2", "--dry-run", status=1).stdout)


@BOTH
def test_an_agent_gets_the_model_that_has_its_prompts_name(server, release, project, run, build):
    named = {"id": "openai/gpt-4o-2024-11-20", "sampling": {"temperature": 0.5}}
    release(f"openai/{OLD}", models={"triage": named}, sampling={"top_p": 0.1})

    run(build(server, OLD), project.connect(worker=False), prompt="triage")

    body = server.requests[0].body
    assert (body["model"], body["temperature"], body.get("top_p")) == ("gpt-4o-2024-11-20", 0.5, None)


@BOTH
def test_a_template_is_filled_and_computed_instructions_follow_it(server, release, project, run, build):
    project.write("desk.md", "It is {time} for {customer}. Answer in {{json}}.")
    release(f"openai/{OLD}", prompts={"system": {"file": "desk.md", "variables": ["time", "customer"]}})
    connection, context = project.connect(worker=False), {"customer": "{Ada}", "zone": "UTC"}

    run(build(server, OLD), connection, context=context, computed="Be brief.", variables=lambda c: {"time": c["zone"]})

    told = [message["content"] for message in server.requests[0].body["messages"][:-1]]
    assert "\n\n".join(told) == "It is UTC for {Ada}. Answer in {json}.\n\nBe brief."
    with pytest.raises(InvalidInput, match="needs a value for time"):
        run(build(server, OLD), connection, context=context)
