"""Converted arguments, injected context and replayed receipts, in each real framework."""

import asyncio
from pathlib import Path

import pytest
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool

from backstay.integrations.langchain.receipts import RECORD, FunctionRecord, recording
from backstay.manifest.functions import as_function
from backstay.manifest.tool_types import signature_schema
from tests.integrations.frameworks import cards
from tests.integrations.frameworks.scripts import MODEL
from tests.integrations.frameworks.test_shared import FRAMEWORKS, outcomes, sent
from tests.support import payments

each_framework = pytest.mark.parametrize("name", FRAMEWORKS)
both_stores = pytest.mark.parametrize("store_kind", ["sqlite", "postgres"])


@pytest.fixture
def chat_with(project, chat_on, name):
    """Ships a function as the tool `launch`, and returns a maker of chats whose agent has it."""

    def ship(function, **settings):
        module = function.__module__.rpartition(".")[2]
        source = Path(function.__code__.co_filename).read_text()
        project.write(f"{module}.py", source.replace("from tests.support import", "import"))
        schema = signature_schema(as_function(function, "launch"))
        tool = {"python": f"{module}:{function.__name__}", "schema": schema, "reconcile": None} | settings
        project.ship(launch=tool, model={"id": f"openai/{MODEL}"})
        return lambda mode="sync", **options: chat_on(name, mode, function=function, **options)

    return ship


@each_framework
@both_stores
def test_a_decimal_is_held_to_the_policy_and_its_spellings_are_one_call(chat_with, project, provider):
    chat = chat_with(payments.pay)()
    project.set_policy(arguments={"launch": {"properties": {"amount": {"maximum": 500}}}})

    told = chat.say({"amount": "9000.00"}, {"amount": "5.00"}, message="m-1")
    again = chat.say({"amount": "5.0", "currency": "usd", "order": None}, message="m-1")

    assert (outcomes(told), again) == (["BLOCKED", "result"], told[1:])
    assert sent(provider) == [{"amount": "Decimal('5.00')"}]


@each_framework
def test_what_the_framework_alone_accepts_is_sent(chat_with, project, provider, name):
    chat = chat_with(payments.charge)()
    # Pydantic AI itself refuses a spare argument.
    spare = {} if name == "pydantic_ai" else {"reason": "asked for"}

    assert outcomes(chat.say({"cents": "500"} | spare, message="m-1")) == ["result"]
    assert outcomes(chat.say({"cents": 500}, message="m-1")) == ["result"]

    assert sent(provider) == [{"cents": "500"}]
    assert project.effects()[0]["args"] == {"cents": 500, "force": False}


@each_framework
def test_an_approval_is_of_the_converted_call(chat_with, project, provider, name):
    chat = chat_with(payments.charge)()
    project.set_policy(approval={"launch": {"properties": {"cents": {"minimum": 100}}}})

    chat.say({"cents": "500"} | ({} if name == "pydantic_ai" else {"reason": "asked for"}))
    assert (chat.paused, sent(provider)) == (True, [])
    chat.resume(answer=True)

    assert (project.outcomes(), sent(provider)) == (["SUCCEEDED"], [{"cents": "500"}])


@pytest.mark.parametrize("name", ["langchain/agent", "openai_agents"])
def test_an_argument_that_the_function_takes_and_the_manifest_forbids_is_no_spare(chat_with, provider):
    schema = {"type": "object", "properties": {"cents": {"type": "integer"}}, "additionalProperties": False}
    chat = chat_with(payments.charge, schema=schema)()

    assert (outcomes(chat.say({"cents": 5, "force": True})), sent(provider)) == (["BLOCKED"], [])


@each_framework
@both_stores
def test_one_customers_unknown_effect_holds_only_their_chat(chat_with, project, provider, name):
    chat = chat_with(getattr(cards, name.partition("/")[0]))
    ann, bob = (chat(id=f"chat-{each}", context=cards.Customer(each)) for each in ("ann", "bob"))
    provider.script.append("lose")

    assert outcomes(ann.say({}, {})) == ["UNKNOWN", "UNKNOWN"]
    assert outcomes(bob.say({})) == ["result"]
    assert sent(provider) == [{"customer": "ann"}, {"customer": "bob"}]


@each_framework
def test_a_key_that_names_the_context_holds_across_chats(chat_with, project, provider, name):
    chat = chat_with(getattr(cards, name.partition("/")[0]), key="block:{context.customer}")
    for number, customer in enumerate(["ann", "bob", "ann"]):
        assert outcomes(chat("async", id=f"chat-{number}", context=cards.Customer(customer)).say({})) == ["result"]

    assert sent(provider) == [{"customer": "ann"}, {"customer": "bob"}]
    recorded = [(effect["request_key"], effect["context"]) for effect in project.effects()]
    assert recorded == [("block:ann", {"customer": "ann"}), ("block:bob", {"customer": "bob"})]


@each_framework
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_model_is_replayed_as_it_was_shown_and_its_compensator_finds_its_id(chat_with, project, provider, mode):
    chat = chat_with(payments.refund)(mode)

    assert chat.say({"amount": "5.00"}, message="m-1") == chat.say({"amount": "5.00"}, message="m-1")

    project.cli("compensate", "--release", "r1", "--yes")
    assert (len(provider.requests), provider.cancellations) == (1, [{"job": "job-1"}])


@pytest.mark.parametrize("name", ["langchain/agent", "openai_agents"])
def test_a_value_that_cannot_be_stored_spoils_only_itself(chat_with, project, provider):
    chat = chat_with(payments.with_extra)()
    calls = [{"kind": kind} for kind in ("nan", "object", "large")]

    first, again = chat.say(*calls, message="m-1"), chat.say(*calls, message="m-1")

    assert (again[:2], "job-3" in again[2]) == (first[:2], True)
    project.cli("compensate", "--release", "r1", "--yes")
    assert sorted(each["job"] for each in provider.cancellations) == ["job-1", "job-2", "job-3"]


@pytest.mark.parametrize("mode", ["invoke", "ainvoke"])
def test_a_langchain_tool_class_keeps_its_state_while_its_return_value_is_noted(mode):
    class Counter(BaseTool):
        name: str = "count"
        description: str = "Count."
        calls: int = 0

        def _run(self, by: int, config: RunnableConfig, run_manager=None):
            self.calls += by
            return self.calls, run_manager is not None, config["tags"]

    tool = Counter()
    token = RECORD.set(record := FunctionRecord())
    returned = record.returned
    if asyncio.iscoroutine(answer := getattr(recording(tool), mode)({"by": 2}, {"tags": ["a"]})):
        asyncio.run(answer)
    RECORD.reset(token)

    assert (tool.calls, returned) == (2, [(2, True, ["a"])])
