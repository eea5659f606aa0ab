"""A function under `@backstay.tool` that an adapter also fences makes one effect."""

import pytest

import backstay
from tests.integrations.frameworks import jobs
from tests.support.project import cases


@pytest.mark.parametrize("framework", ["langchain/agent", "pydantic_ai", "openai_agents"])
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_decorated_tool_is_fenced_once_under_an_adapter(project, provider, ship, chat_on, framework, mode):
    ship()

    chat_on(framework, mode, function=backstay.tool(jobs.launch)).say(cases("c-1"))

    assert (project.outcomes(), len(provider.requests)) == (["SUCCEEDED"], 1)
