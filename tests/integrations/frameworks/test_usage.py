"""Each adapter records its model's tokens, and their cost, with no code from the user."""

import asyncio

import agents
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from pydantic_ai.models.openai import OpenAIChatModel

from backstay.integrations import langchain, openai_agents
from backstay.integrations import pydantic_ai as on_pydantic_ai
from tests.integrations.frameworks import jobs
from tests.integrations.frameworks.openai_server import OpenAiServer
from tests.support.project import cases

MODEL = "gpt-5-2025-08-07"


def with_langchain(connection):
    agent = create_agent(ChatOpenAI(model=MODEL), [jobs.launch], middleware=[langchain.Backstay()])
    langchain.fence(agent, connection=connection).invoke({"messages": ["Go."]})


def with_pydantic_ai(connection):
    capabilities = [on_pydantic_ai.Backstay(connection=connection)]
    asyncio.run(pydantic_ai.Agent(OpenAIChatModel(MODEL), tools=[jobs.launch], capabilities=capabilities).run("Go."))


def with_openai_agents(connection, as_tool=False):
    agent = agents.Agent("jobs", model=MODEL, tools=[agents.function_tool(jobs.launch)])
    if as_tool:
        agent = agents.Agent("front", model=MODEL, tools=[agent.as_tool("jobs", "Runs jobs.")])
    asyncio.run(agents.Runner.run(openai_agents.fence(agent, connection=connection), "Go."))


def with_an_openai_agent_as_a_tool(connection):
    with_openai_agents(connection, as_tool=True)


@pytest.mark.parametrize("run", [with_langchain, with_pydantic_ai, with_openai_agents, with_an_openai_agent_as_a_tool])
def test_every_request_to_the_model_is_counted_once(project, ship, monkeypatch, run):
    server = OpenAiServer()
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    server.steps = [("jobs", {"input": "Go."})] * (run is with_an_openai_agent_as_a_tool) + [("launch", cases("c-1"))]
    ship(model=MODEL)
    try:
        run(project.connect(worker=False))
    finally:
        server.close()

    [health], requests = project.json("health")["releases"], len(server.requests)
    assert (requests >= 2, health["total"]["writes"], health["turns"]) == (True, 1, 1)
    assert (health["input_tokens"], health["output_tokens"]) == (1000 * requests, 10 * requests)
    # A million tokens cost $1.25 going in, $0.125 from the cache and $10 coming out.
    assert health["cost"] == pytest.approx(requests * (600 * 1.25 + 400 * 0.125 + 10 * 10) / 1e6)
