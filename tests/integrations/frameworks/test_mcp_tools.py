"""A framework's own MCP client, before a real server."""

import asyncio
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from agents import Agent, Runner
from agents.mcp import MCPServerStdio

from backstay.core.release import Tool
from backstay.integrations.openai_agents import fence
from backstay.integrations.openai_agents.tools import _watching_mcp
from tests.integrations.frameworks.scripts import MODEL
from tests.integrations.frameworks.test_shared import outcomes, sent
from tests.support.project import cases, schema

pytestmark = pytest.mark.parametrize("store_kind", ["sqlite", "postgres"])
A = cases("c-1")


def say(chat, provider, *steps, **options):
    """Runs an OpenAI Agents agent whose `launch` is on an MCP server."""
    command = {
        "command": sys.executable,
        "args": ["-S", str(Path(__file__).with_name("cluster_server.py")), json.dumps(schema())],
        "env": {"CLUSTER_URL": provider.url},
    }

    async def run():
        async with MCPServerStdio(command, **options) as server:
            agent = Agent(name="ops", model=chat.model(MODEL), mcp_servers=[server])
            await Runner.run(fence(agent, connection=chat.connection), "Go.")

    chat.script.steps[:] = steps
    asyncio.run(run())
    return [str(result) for request in chat.script.requests for result in request.results]


@pytest.mark.parametrize(
    ("on_error", "expected"), [("unknown", ["UNKNOWN", "UNKNOWN"]), ("failed", ["FAILED", "result"])]
)
def test_an_error_answer_is_no_success(chat_on, ship, project, provider, on_error, expected):
    ship(python=None, compensate=None, on_error=on_error)
    provider.script.append("refuse")

    told = say(chat_on("openai_agents"), provider, A, A)

    assert outcomes(told) == expected
    assert "no capacity" in told[0]
    assert (project.outcomes()[0], len(provider.requests)) == (expected[0], 1 + (on_error == "failed"))


def test_an_error_answer_is_recognised_as_version_1_of_the_mcp_sdk_spells_it(store_kind):
    async def call_tool(name, arguments):
        return SimpleNamespace(isError=True, content=[SimpleNamespace(type="text", text="no capacity")])

    server = SimpleNamespace(call_tool=call_tool)
    with _watching_mcp(Tool(schema=schema()), [server]) as calls:
        asyncio.run(server.call_tool("launch", A))

    assert calls.error == "no capacity"


@pytest.mark.parametrize(("settings", "requests"), [({}, 1), ({"idempotent": True}, 2), ({"effect": "read"}, 2)])
def test_the_client_resends_only_what_is_safe_to_resend(chat_on, ship, provider, settings, requests):
    ship(python=None, compensate=None, **settings)
    provider.script.append("lose")

    told = say(chat_on("openai_agents"), provider, A, max_retry_attempts=2, retry_backoff_seconds_base=0)

    assert (outcomes(told), sent(provider)) == (["UNKNOWN" if requests == 1 else "result"], [A] * requests)
