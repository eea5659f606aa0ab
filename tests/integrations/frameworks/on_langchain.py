from itertools import takewhile
from typing import Any

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, RemoveMessage, SystemMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langchain_core.utils.function_calling import convert_to_openai_function
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, RetryPolicy

from backstay.integrations.langchain import Backstay, fence, serve
from tests.integrations.frameworks.scripts import CHAT, MODEL, OWN_PROMPT, Driver, Request

CONFIG = {"configurable": {"thread_id": CHAT}}


class Scripted(BaseChatModel):
    script: Any
    model_name: str = MODEL
    temperature: float | None = None

    @property
    def _llm_type(self):
        return "scripted"

    def _get_ls_params(self, **kwargs):
        return {"ls_provider": "openai", "ls_model_name": self.model_name}

    def bind_tools(self, tools, **kwargs):
        functions = [convert_to_openai_function(tool) for tool in tools if not isinstance(tool, dict)]
        return self.bind(offered={function["name"]: function["parameters"] for function in functions})

    def _generate(self, messages, stop=None, run_manager=None, offered=None):
        tail = takewhile(lambda message: not isinstance(message, AIMessage), reversed(messages))
        results = [message.text for message in tail if isinstance(message, ToolMessage)][::-1]
        calls = self.script.answer(Request(self.model_name, messages[0].text, self.temperature, offered, results))
        calls = [{"id": call_id, "name": self.script.tool, "args": args} for call_id, args in calls]
        message = AIMessage(
            "" if calls else "Done.", tool_calls=calls, response_metadata={"model_name": self.model_name}
        )
        return ChatResult(generations=[ChatGeneration(message=message)])


class Agent(Driver):
    @property
    def config(self):
        return {"configurable": {"thread_id": self.id}}

    def build(self, saver):
        middleware = [Backstay(unfenced=self.options.get("unfenced", ())), *self.options.get("middleware", ())]
        return create_agent(
            self.model(), self.tools(), system_prompt=OWN_PROMPT, middleware=middleware, checkpointer=saver
        )

    def model(self):
        return Scripted(script=self.script)

    def tools(self):
        return [tool(self.script.tool)(self.function), *[{"type": "web_search"}] * self.options.get("hosted", 0)]

    def send(self, text):
        return self.invoke({"messages": [{"role": "user", "content": text, "id": self.labels.get("backstay_message")}]})

    def go_on(self, answer):
        return self.invoke(None if answer is None else Command(resume=answer))

    def recover(self, *steps):
        return self.resume(*steps)

    def trim(self):
        with self.saver(SqliteSaver, PostgresSaver) as saver:
            graph = self.build(saver)
            older = graph.get_state(self.config).values["messages"][:-1]
            graph.update_state(self.config, {"messages": [RemoveMessage(id=message.id) for message in older]})

    def saver(self, sqlite, postgres):
        url = self.options.get("threads")
        return postgres.from_conn_string(url) if url else sqlite.from_conn_string(str(self.folder / "threads.db"))

    def invoke(self, input):
        if self.mode != "sync":
            return self.ainvoke(input)
        with self.saver(SqliteSaver, PostgresSaver) as saver:
            saver.setup()
            graph = fence(self.build(saver), connection=self.connection)
            state = graph.invoke(input, self.config, context=self.context, durability=self.options.get("durability"))
            self.paused = "__interrupt__" in state
        return None

    async def ainvoke(self, input):
        async with self.saver(AsyncSqliteSaver, AsyncPostgresSaver) as saver:
            await saver.setup()
            graph = fence(self.build(saver), connection=self.connection)
            if self.mode == "stream":
                async for _ in graph.astream(input, self.config, stream_mode="messages"):
                    pass
            else:
                await graph.ainvoke(input, self.config, context=self.context)
            self.paused = bool((await graph.aget_state(self.config)).interrupts)


class Graph(Agent):
    """Its node swallows errors, and is retried."""

    def build(self, saver):
        model = serve(self.model(), self.tools(), unfenced=self.options.get("unfenced", ()))
        graph = StateGraph(MessagesState)
        graph.add_node(
            "ask", lambda state: {"messages": [model.invoke([SystemMessage(OWN_PROMPT), *state["messages"]])]}
        )
        retries = RetryPolicy(initial_interval=0, retry_on=Exception)
        graph.add_node("tools", ToolNode(self.tools()[:1], handle_tool_errors=True), retry_policy=retries)
        graph.add_edge(START, "ask").add_conditional_edges("ask", tools_condition).add_edge("tools", "ask")
        return graph.compile(checkpointer=saver)


def make(name, *args, **options):
    return (Graph if name.endswith("graph") else Agent)(*args, **options)
