"""The ledger has what a tool did, and the model still reads what the tool said."""

import pytest
import requests
from langgraph.types import interrupt

from tests.integrations.frameworks import jobs
from tests.support.project import cases


def post(url, case_ids):
    response = requests.post(f"{url}/launch", json={"key": case_ids[0]})
    response.raise_for_status()
    return response.json()


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("name", ["langchain/agent", "pydantic_ai", "openai_agents"])
def test_the_model_reads_the_tools_own_error(project, provider, ship, chat_on, behave, name, mode):
    ship(python="jobs:behaving")
    url = provider.url

    def tool(case_ids):
        if case_ids == ["mistaken"]:
            raise ValueError("no such case")
        try:
            post(url, case_ids)
        except requests.RequestException as error:
            return f"Error: {type(error).__name__}"
        return "Launched"

    behave(tool)
    provider.script.extend(["refuse", "ok", "lose"])
    steps = map(cases, ["mistaken", "refused", "fine", "lost", "lost", "reworded"])

    mistaken, *as_returned, again, reworded = chat_on(name, mode, function=jobs.behaving).say(*steps)

    assert "ValueError: no such case" in mistaken
    assert as_returned == ["Error: HTTPError", "Launched", "Error: ConnectionError"]
    assert (again[:7], reworded[:7]) == ("UNKNOWN", "BLOCKED")
    assert [project.outcomes().count(outcome) for outcome in ("FAILED", "SUCCEEDED", "UNKNOWN")] == [2, 1, 1]
    assert len(provider.requests) == 3


def test_a_change_made_before_a_pause_is_not_made_again_on_resuming(provider, ship, chat_on, behave):
    ship(python="jobs:behaving")
    behave(lambda case_ids: post(provider.url, case_ids) and interrupt("Go on?"))
    chat = chat_on("langchain/agent", function=jobs.behaving)

    chat.say(cases("c-1"))
    [told] = chat.resume(answer=True)

    assert "must pause before its first change" in told
    assert len(provider.requests) == 1
