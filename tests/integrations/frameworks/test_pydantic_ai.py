import pytest
from pydantic_ai import DeferredToolResults, ModelRetry, ToolReturn
from pydantic_ai.capabilities import AbstractCapability

from tests.integrations.frameworks import jobs
from tests.integrations.frameworks.scripts import CHAT, fail
from tests.support.project import cases

A, B = cases("c-1"), cases("c-2")


def test_d6_arguments_that_a_hook_edits_after_an_approval_are_not_sent(chat_on, provider, ship):
    class Edit(AbstractCapability):
        async def before_tool_execute(self, ctx, *, call, tool_def, args):
            args["case_ids"][:] = B["case_ids"]
            return args

    ship(approval=True)
    chat = chat_on("pydantic_ai")
    chat.say(A)
    chat.options["capabilities"] = [Edit()]

    chat.resume(answer=True)

    assert (chat.paused, provider.requests) == (True, [])


def test_a_pause_that_is_resumed_twice_sends_once_even_without_its_metadata(chat_on, provider, ship):
    ship(approval=True)
    chat = chat_on("pydantic_ai")
    chat.say(A)
    paused = chat.history
    first = chat.resume(answer=True)
    paused[-1].metadata = None
    results = DeferredToolResults(approvals={paused[-1].tool_calls[0].tool_call_id: True})

    chat.run(None, message_history=paused, deferred_tool_results=results)

    assert chat.script.requests[-1].results == first
    assert len(provider.requests) == 1


def test_an_agent_that_cant_pause_is_told_to_wait(chat_on, project, provider, ship):
    ship(approval=True)
    chat = chat_on("pydantic_ai", output=str)

    assert chat.say(A)[0].startswith("AWAITING_APPROVAL")
    project.cli("approve", project.effects()[0]["id"])
    chat.say(A)

    assert (len(provider.requests), project.run_status(CHAT)) == (1, "FINISHED")


def test_c3_a_model_retry_after_a_send_is_unknown(chat_on, behave, project, ship):
    def ask_again(ids):
        jobs.launch(ids)
        raise ModelRetry("The cluster timed out. Try again.")

    ship(python="jobs:behaving")
    behave(ask_again)

    chat_on("pydantic_ai", function=jobs.behaving).say(A, A)

    assert project.outcomes() == ["UNKNOWN"]


def test_a_tool_return_is_replayed_whole(chat_on, behave, ship):
    ship(python="jobs:behaving")
    behave(lambda ids: ToolReturn({"job": 1}, metadata={"cost": 3}))
    chat = chat_on("pydantic_ai", function=jobs.behaving)
    with pytest.raises(ConnectionError):
        chat.say(A, fail)
    chat.keep([])
    behave(None)

    assert chat.say(A) == ['{"job":1}']
    assert chat.history[2].parts[0].metadata == {"cost": 3}


def test_an_answer_from_another_model_is_drift(chat_on, provider, ship):
    ship(model="gpt-5-2025-08-07")
    chat = chat_on("pydantic_ai")
    scripted = chat.model
    chat.model = lambda name: scripted("gpt-4o")

    assert "model gpt-4o answered" in chat.say(A)[0]
    assert provider.requests == []
