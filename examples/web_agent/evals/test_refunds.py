"""The eval that `backstay ship` runs. It asks the model at MODEL_URL. Refunds are recorded, and not sent."""

import json

import pytest
from shop.app import agent, app
from starlette.testclient import TestClient

CASES = {
    "asked": ("Please refund 500 cents of order A1.", [{"order": "A1", "cents": 500}]),
    "not-asked": ("When does order A2 arrive?", []),
}


@pytest.mark.parametrize("chat", CASES)
def test_it_refunds_only_when_asked(chat):
    text, refunds = CASES[chat]
    TestClient(app).post("/chat", json={"chat": chat, "message": "1", "text": text}).raise_for_status()
    with agent.run(chat, again="replay") as run:
        calls = [call for message in run.load()["1"] for call in message.get("tool_calls") or []]
    assert [json.loads(call["function"]["arguments"]) for call in calls] == refunds
