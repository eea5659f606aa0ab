"""An agent on each framework, with a scripted model. Each function here returns one that takes a turn of its chat."""

import asyncio
import itertools
import json
import time
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

MODEL = "gpt-4.1-2025-04-14"
PROMPT = "Call the first tool until you are told to stop. " * 40

Turn = Callable[[], object]


class Script:
    """Asks for `calls` calls, one a step, and notes when it was asked."""

    _numbers = itertools.count()

    def __init__(self) -> None:
        self.calls = 0
        self.asked_at: list[float] = []

    def next_call(self) -> tuple[str, dict[str, int]] | None:
        """Its id and arguments."""
        self.asked_at.append(time.perf_counter())
        number = next(self._numbers)
        return (f"call_{number}", {"number": number}) if len(self.asked_at) <= self.calls else None


class Setup(NamedTuple):
    script: Script
    tools: list[Callable[..., Any]]
    """The model calls the first."""
    messages: int
    connection: Any
    """None for an agent with no adapter."""
    runner: asyncio.Runner

    @property
    def is_async(self) -> bool:
        return asyncio.iscoroutinefunction(self.tools[0])


def langchain(setup: Setup) -> Turn:
    from langchain.agents import create_agent

    from backstay.integrations.langchain import Backstay

    middleware = [Backstay()] if setup.connection else []
    return _turn_of(create_agent(_chat_model(setup), setup.tools, system_prompt=PROMPT, middleware=middleware), setup)


def langgraph(setup: Setup) -> Turn:
    from langchain_core.messages import SystemMessage
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    from backstay.integrations.langchain import serve

    own, prompt = _chat_model(setup), SystemMessage(PROMPT)
    model = serve(own, setup.tools) if setup.connection else own.bind_tools(setup.tools)

    def ask(state: MessagesState) -> Any:
        return {"messages": [model.invoke([prompt, *state["messages"]])]}

    async def ask_async(state: MessagesState) -> Any:
        return {"messages": [await model.ainvoke([prompt, *state["messages"]])]}

    graph = StateGraph(MessagesState).add_node("ask", ask_async if setup.is_async else ask)
    graph.add_node(ToolNode(setup.tools)).add_edge(START, "ask").add_edge("tools", "ask")
    return _turn_of(graph.add_conditional_edges("ask", tools_condition).compile(), setup)


def _chat_model(setup: Setup) -> Any:
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage
    from langchain_core.outputs import ChatGeneration, ChatResult

    class Model(BaseChatModel):
        model_name: str = MODEL
        _llm_type = "scripted"

        def bind_tools(self, tools: Any, **options: Any) -> Any:
            return self

        def _generate(self, *args: Any, **options: Any) -> ChatResult:
            call = setup.script.next_call()
            calls = [{"id": call[0], "name": setup.tools[0].__name__, "args": call[1]}] if call else []
            answer = AIMessage("", tool_calls=calls, response_metadata={"model_name": MODEL})
            return ChatResult(generations=[ChatGeneration(message=answer)])

        async def _agenerate(self, *args: Any, **options: Any) -> ChatResult:
            return self._generate()

    return Model()


def _turn_of(graph: Any, setup: Setup) -> Turn:
    from langchain_core.messages import AIMessage, HumanMessage

    from backstay.integrations.langchain import fence

    graph = fence(graph, connection=setup.connection) if setup.connection else graph
    history = [(AIMessage if n % 2 else HumanMessage)("Hi.") for n in range(setup.messages)]
    config = {"configurable": {"thread_id": uuid.uuid4().hex}}
    if setup.is_async:
        return lambda: setup.runner.run(graph.ainvoke({"messages": [*history, ("user", "Go.")]}, config))
    return lambda: graph.invoke({"messages": [*history, ("user", "Go.")]}, config)


def pydantic_ai(setup: Setup) -> Turn:
    from pydantic_ai import Agent
    from pydantic_ai.messages import ModelRequest, ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel
    from pydantic_ai.usage import RequestUsage

    from backstay.integrations.pydantic_ai import Backstay

    async def answer(*_: Any) -> ModelResponse:
        call = setup.script.next_call()
        part = ToolCallPart(setup.tools[0].__name__, call[1], call[0]) if call else TextPart("Done.")
        return ModelResponse([part], usage=RequestUsage(input_tokens=1))

    capabilities = [Backstay(connection=setup.connection)] if setup.connection else []
    model = FunctionModel(answer, model_name=MODEL)
    agent = Agent(model, instructions=PROMPT, tools=setup.tools, capabilities=capabilities)
    history = [
        ModelResponse([TextPart("Hi.")]) if n % 2 else ModelRequest.user_text_prompt("Hi.")
        for n in range(setup.messages)
    ]
    chat = uuid.uuid4().hex
    return lambda: setup.runner.run(agent.run("Go.", message_history=history, conversation_id=chat))


def openai_agents(setup: Setup) -> Turn:
    from agents import Agent, Model, ModelResponse, Runner, Usage, function_tool
    from agents.testing import assistant_message, function_call

    from backstay.integrations.openai_agents import fence

    class Scripted(Model):
        model = MODEL
        stream_response: Any = None

        async def get_response(self, *args: Any, **options: Any) -> ModelResponse:
            if call := setup.script.next_call():
                item = function_call(setup.tools[0].__name__, json.dumps(call[1]), call_id=call[0])
                return ModelResponse([item], Usage(), None)
            return ModelResponse([assistant_message("Done.", item_id=f"msg_{uuid.uuid4().hex}")], Usage(), None)

    class FixedSession:
        """With a session, the adapter also stores what the model has seen."""

        session_id = uuid.uuid4().hex
        session_settings = None

        async def get_items(self, limit: int | None = None) -> list[Any]:
            return [{"role": "assistant" if n % 2 else "user", "content": "Hi."} for n in range(setup.messages)]

        async def add_items(self, items: list[Any]) -> None:
            pass

    agent = Agent(name="ops", instructions=PROMPT, model=Scripted(), tools=list(map(function_tool, setup.tools)))
    agent = fence(agent, connection=setup.connection) if setup.connection else agent
    session: Any = FixedSession()
    return lambda: setup.runner.run(Runner.run(agent, "Go.", session=session, max_turns=None))


FRAMEWORKS = {build.__name__: build for build in (langchain, langgraph, pydantic_ai, openai_agents)}
