"""No framework's model is shown the agent's secrets."""

import pytest

from tests.integrations.frameworks import jobs
from tests.support.project import cases

VALUE = "w4Jd8Kp2Ys6Ge1Tu9Mb3Qa7F"


@pytest.mark.parametrize("framework", ["langchain/agent", "pydantic_ai", "openai_agents"])
def test_a_model_gets_its_page_token_but_no_key(framework, project, ship, chat_on, behave, monkeypatch):
    def body(ids):
        if ids == ["fail"]:
            raise ValueError(f"{VALUE} was refused")
        return {"sent_with": VALUE, "next_page_token": VALUE[::-1]}

    monkeypatch.setenv("STRIPE_API_KEY", VALUE)
    behave(body)
    ship(python="jobs:behaving")

    result, error = chat_on(framework, function=jobs.behaving).say(cases("list"), cases("fail"))

    assert "[redacted STRIPE_API_KEY]" in result
    assert VALUE[::-1] in result
    assert "[redacted STRIPE_API_KEY] was refused" in error
    assert VALUE not in result + error + project.cli("ledger", "export").stdout
