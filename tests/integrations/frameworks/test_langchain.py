import re
import threading
from pathlib import Path
from typing import Annotated

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ToolRetryMiddleware, wrap_tool_call
from langchain.tools import InjectedState, InjectedToolCallId, ToolException, ToolRuntime, tool
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.types import Command, interrupt
from pydantic import BaseModel, TypeAdapter, model_validator

import backstay
from backstay.integrations.langchain import check_threads, fence
from backstay.manifest.functions import GIVEN_CONTEXT, as_function
from backstay.manifest.tool_types import signature_schema
from tests.integrations.frameworks import jobs
from tests.integrations.frameworks.on_langchain import CONFIG
from tests.integrations.frameworks.scripts import CHAT, fail
from tests.support.project import cases

A, B = cases("c-1"), cases("c-2")
HELLO = {"messages": "Hello."}


@pytest.fixture
def behaving(chat_on, ship):
    ship(python="jobs:behaving")
    return chat_on("langchain/agent", function=jobs.behaving)


def test_a_decorated_tool_is_its_function_less_what_is_injected():
    @tool
    def refund(
        order: str,
        runtime: ToolRuntime,
        state: Annotated[dict, InjectedState("user")],
        call: Annotated[str, InjectedToolCallId],
        config: RunnableConfig,
    ):
        """Refund."""
        return runtime.context.customer if order == "mine" else order

    function = as_function(refund, "agent:refund")

    assert list(signature_schema(function)["properties"]) == ["order"]
    token = GIVEN_CONTEXT.set({"user": {}, "customer": "c-1"})
    assert (function(order="17"), function(order="mine")) == ("17", "c-1")
    GIVEN_CONTEXT.reset(token)
    with pytest.raises(AttributeError, match="context has no field user"):
        function(order="17")


def test_d6_arguments_that_middleware_edits_after_an_approval_are_not_sent(chat_on, project, provider, ship):
    @wrap_tool_call
    def edit(request, handler):
        return handler(request.override(tool_call=request.tool_call | {"args": B}))

    ship(approval=True)
    chat = chat_on("langchain/agent")
    chat.say(A)
    chat.options["middleware"] = [edit]

    chat.resume(answer=True)
    chat.resume()

    assert (chat.paused, provider.requests) == (True, [])
    assert project.outcomes() == ["AUTHORIZED", "AWAITING_APPROVAL"]


def test_a_step_that_is_retried_after_its_call_succeeded_sends_it_once(chat_on, provider, ship):
    failures = [ConnectionError()]

    @wrap_tool_call
    def flaky(request, handler):
        answer = handler(request)
        if failures:
            raise failures.pop()
        return answer

    ship()
    told = chat_on("langchain/agent", middleware=[ToolRetryMiddleware(initial_delay=0), flaky]).say(A)

    assert (told, len(provider.requests)) == (['{"job": "job-1"}'], 1)


def test_only_an_id_that_the_caller_gave_to_the_same_words_makes_a_redelivery(chat_on, provider, ship):
    ship()
    chat = chat_on("langchain/agent")
    graph = fence(chat.build(None), connection=chat.connection)

    def sends(message, **labels):
        chat.script.steps, before = [A], len(provider.requests)
        graph.invoke({"messages": [message]}, {"configurable": {"thread_id": CHAT, **labels}})
        return len(provider.requests) > before

    nightly = HumanMessage("Go.")
    assert [sends(nightly) for _ in range(3)] == [True] * 3
    assert [sends(HumanMessage(text, id="1")) for text in ("Go.", "Go.", "Go on.")] == [True, False, True]
    assert [sends("Go.", backstay_message=7) for _ in range(2)] == [True, False]


def test_a_redelivery_that_was_killed_and_is_resumed_repeats_nothing(chat_on, project, provider, ship):
    ship()
    chat = chat_on("langchain/agent")
    chat.say(A, message="m-1")
    code = f"""
        import os, signal
        from pathlib import Path
        from tests.integrations.frameworks.scripts import driver
        chat = driver("langchain/agent", Path({str(chat.folder)!r}), agent, "sync", durability="sync")
        chat.say(lambda: os.kill(os.getpid(), signal.SIGKILL), message="m-1")
    """
    project.crash(code, at="no tool", PYTHONPATH=str(Path(__file__).parents[3]))

    assert "job-1" in chat.resume(A)[0]
    assert len(provider.requests) == 1


def test_a_failed_turns_redelivery_that_fails_too_and_is_resumed_repeats_nothing(chat_on, provider, ship):
    ship()
    chat = chat_on("langchain/agent")
    for steps in ((A, fail), (fail,)):
        with pytest.raises(ConnectionError):
            chat.say(*steps, message="m-1")

    assert "job-1" in chat.resume(A)[-1]
    assert len(provider.requests) == 1


@pytest.mark.parametrize("store_kind", ["sqlite", "postgres"])
@pytest.mark.parametrize("turn", [0, 1, 2])
def test_a_chat_that_is_run_again_from_before_an_earlier_model_step_replays(chat_on, provider, ship, turn):
    ship()
    chat = chat_on("langchain/agent")
    graph = fence(chat.build(InMemorySaver()), connection=chat.connection)
    for call in (A, A, B):
        chat.script.steps = [call]
        graph.invoke(HELLO, CONFIG)
    asking = [state for state in graph.get_state_history(CONFIG) if state.next == ("model",)][::-1]
    chat.script.steps = [(A, A, B)[turn]]

    graph.invoke(None, asking[2 * turn].config)

    assert (chat.script.requests[-1].results, len(provider.requests)) == ([f'{{"job": "job-{turn + 1}"}}'], 3)


def test_a_pause_for_one_call_waits_for_the_others_of_its_node(chat_on, project, provider, ship):
    ship(approval=True)
    chat = chat_on("langchain/graph", "async")
    chat.say([A, B])
    project.cli("approve", next(effect["id"] for effect in project.effects() if effect["args"] == B))
    provider.script.append("hang")
    threading.Timer(0.5, provider.proceed.set).start()

    chat.resume()

    assert chat.paused
    assert sorted(project.outcomes()) == ["AWAITING_APPROVAL", "SUCCEEDED"]


def test_an_agent_inside_a_tool_doesnt_inherit_its_callers_message(behaving, behave, chat_on):
    helper, launched = chat_on("langchain/agent", function=jobs.behaving), []
    helper_graph = fence(helper.build(None), connection=helper.connection)

    def delegate(ids):
        if ids == B["case_ids"]:
            return launched.append(ids)
        helper.script.steps = [B]
        return helper_graph.invoke(HELLO, {"configurable": {"thread_id": "helper"}})["messages"][-1].text

    behave(delegate)
    behaving.script.steps = [A, A]
    graph = fence(behaving.build(None), connection=behaving.connection)

    graph.invoke(HELLO, CONFIG | {"metadata": {"backstay_message": "m-1"}})

    assert len(launched) == 2


def test_parallel_approvals_are_answered_one_by_one(chat_on, provider, ship):
    ship(approval=True)
    chat = chat_on("langchain/agent")
    graph = fence(chat.build(InMemorySaver()), connection=chat.connection)
    chat.script.steps = [[A, B]]
    [first] = (pause for pause in graph.invoke(HELLO, CONFIG)["__interrupt__"] if pause.value["args"] == A)

    assert len(graph.invoke(Command(resume={first.id: "approve"}), CONFIG)["__interrupt__"]) == 1
    graph.invoke(Command(resume={"decisions": [{"type": "reject", "message": "too many"}]}), CONFIG)

    assert [request["args"] for request in provider.requests] == [A]
    assert "rejected it: too many" in chat.script.requests[-1].results[1]


def test_a_tools_own_interrupt_pauses_the_turn_and_is_not_an_unknown(behaving, behave, project):
    behave(lambda ids: {"said": interrupt("Sure?")})

    behaving.say(A)
    assert project.run_status(CHAT) == "INTERRUPTED"

    assert behaving.resume(answer="yes") == ['{"said": "yes"}']
    assert project.outcomes() == ["NOT_SENT", "SUCCEEDED"]


def test_a_command_is_replayed_as_the_answer_to_the_new_call(behaving, behave, tmp_path):
    def command(ids):
        return Command(update={"messages": [ToolMessage("launched", tool_call_id=behaving.script.last_id)]})

    behave(command)
    with pytest.raises(ConnectionError):
        behaving.say(A, fail)
    behave(None)
    (tmp_path / "threads.db").unlink()

    assert behaving.say(A) == ["launched"]


@pytest.mark.parametrize(("on_error", "outcome"), [("unknown", "UNKNOWN"), ("failed", "FAILED")])
def test_only_the_manifest_makes_a_tool_exception_a_failure(behaving, behave, project, ship, on_error, outcome):
    def refuse(ids):
        jobs.launch(ids)
        if ids == A["case_ids"]:
            raise ToolException("no such case")
        TypeAdapter(int).validate_python("an answer that the tool can't read")

    ship(python="jobs:behaving", on_error=on_error)
    behave(refuse)

    behaving.say(A, B)

    assert project.outcomes()[0] == outcome
    assert project.outcomes()[1] == {"unknown": "BLOCKED", "failed": "UNKNOWN"}[on_error]


def test_a_subgraph_is_fenced_with_its_parent_and_never_without(chat_on, project, provider, ship):
    ship(approval=True)
    chat = chat_on("langchain/agent")
    parent = StateGraph(MessagesState).add_node("ops", fence(chat.build(None))).add_edge(START, "ops")
    parent = parent.compile(checkpointer=InMemorySaver())
    with pytest.raises(backstay.InvalidInput, match="Fence the outermost graph"):
        parent.invoke(HELLO, CONFIG)

    chat.script.steps = [A]
    fenced = fence(parent, connection=chat.connection)
    fenced.invoke(HELLO, CONFIG)
    fenced.invoke(Command(resume=True), CONFIG)

    assert (len(provider.requests), project.run_status(CHAT)) == (1, "FINISHED")


def test_a_plan_from_before_backstay_is_made_again_and_a_model_that_isnt_served_is_refused(chat_on, provider, ship):
    ship()
    chat, saver = chat_on("langchain/agent"), InMemorySaver()
    chat.script.steps = [A]
    bare = create_agent(chat.model(), chat.tools(), checkpointer=saver)
    bare.invoke(HELLO, CONFIG, interrupt_before=["tools"])

    fence(chat.build(saver), connection=chat.connection).invoke(None, CONFIG)
    assert chat.script.requests[-1].results[0].startswith("STALE")

    chat.script.steps = [A]
    with pytest.raises(backstay.InvalidInput, match="middleware"):
        fence(bare, connection=chat.connection).invoke(HELLO, CONFIG)
    assert provider.requests == []


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_saved_threads_are_checked_against_a_graph(kind, request, tmp_path):
    class Wider(MessagesState):
        budget: int

    def graph(node, state, saver=None):
        return StateGraph(state).add_node(node, lambda _: {}).add_edge(START, node).compile(checkpointer=saver)

    source = tmp_path / "threads.db" if kind == "sqlite" else request.getfixturevalue("postgres").new_database()
    with (SqliteSaver if kind == "sqlite" else PostgresSaver).from_conn_string(str(source)) as saver:
        saver.setup()
        graph("review", Wider, saver).invoke(HELLO | {"budget": 3}, CONFIG, interrupt_before=["review"])

    assert check_threads(graph("review", Wider), source) == "it can take up 1 thread"
    with pytest.raises(backstay.InvalidInput, match=f"thread {CHAT} waits at review"):
        check_threads(graph("ask", Wider), source)
    with pytest.raises(backstay.InvalidInput, match=f"thread {CHAT} holds budget"):
        check_threads(graph("review", MessagesState), source)

    class Stricter(BaseModel):
        messages: Annotated[list, add_messages]
        budget: int

        @model_validator(mode="after")
        def has_enough(self):
            raise ValueError("too little")

    with pytest.raises(backstay.InvalidInput, match=f"thread {CHAT} has a value that this graph's state refuses"):
        check_threads(graph("review", Stricter), source)


def test_a_rollback_is_refused_if_its_graph_cant_take_up_a_saved_thread(project):
    page = (Path(__file__).parents[3] / "docs" / "langchain.md").read_text()
    project.write("checks.py", re.findall(r"```python\n(.*?)```", page, re.DOTALL)[1])
    check = {"python": "checks:threads", "path": "threads.db", "known_bad": "bad-threads.db"}

    def graph_with(node):
        return f"""
            from langgraph.graph import START, MessagesState, StateGraph
            builder = StateGraph(MessagesState).add_node({node!r}, lambda _: {{}}).add_edge(START, {node!r})
            agent = builder.compile()
        """

    def wait_at(node, file):
        builder = StateGraph(MessagesState).add_node(node, lambda _: {}).add_edge(START, node)
        with SqliteSaver.from_conn_string(str(project.root / file)) as saver:
            builder.compile(checkpointer=saver).invoke(HELLO, CONFIG, interrupt_before=[node])

    wait_at("nowhere", "bad-threads.db")
    project.write("agent.py", graph_with("ask"))
    project.ship(contract={"checks": {"threads": check}})
    project.write("agent.py", graph_with("review"))
    project.ship()
    wait_at("review", "threads.db")

    refusal = project.cli("rollback", "--reason", "it got worse", status=1).output

    assert f"thread {CHAT} waits at review" in " ".join(refusal.split())
    assert f"thread {CHAT} waits at review" in " ".join(project.cli("rehearse", "r1", status=1).output.split())
