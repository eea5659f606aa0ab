"""An application for each entry point. Each returns a function that takes one message of a chat to its end."""

import asyncio
import json
import runpy
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

import backstay
from backstay.runtime.remote_calls import begin_call, end_call
from tests.support.gateway import RawClient, ship_tools

MODEL = "gpt-4.1-2025-04-14"
MOST_STEPS = 200
_TYPES = {"string": "str", "integer": "int", "number": "float", "array": "list[dict]"}


def ship_functions(project, recording):
    """Ships a Python function for each recorded tool, with nothing declared but its effect."""
    source = "from styles import send\n"
    for name, tool in recording.tools.items():
        properties = tool["parameters"]["properties"]
        parameters = ", ".join(f"{key}: {_TYPES[value['type']]}" for key, value in properties.items())
        source += f"\ndef {name}({parameters}) -> str:\n    'A recorded tool.'\n"
        source += f"    return send({tool['effect']!r}, {name!r}, dict(locals()))\n"
    project.write("styles.py", Path(__file__).with_name("styles.py").read_text())
    path = project.write("recorded_tools.py", source)
    tools = {
        name: {"python": f"recorded_tools:{name}", "effect": tool["effect"]} for name, tool in recording.tools.items()
    }
    project.write("system.md", "Help the customer.")
    ship_tools(project, tools, model={"id": f"openai/{MODEL}"}, prompts={"system": "system.md"})
    path.with_name("own_copy.py").write_text(source.replace("from styles", "from tests.replay.styles"))
    functions = runpy.run_path(str(path.with_name("own_copy.py")))
    return {name: functions[name] for name in recording.tools}


def plain(project, recording, model):
    ship_functions(project, recording)
    agent = project.connect()

    def take_message(chat):
        with agent.run(chat, message=uuid4().hex) as run:
            while step := model.next_call():
                with suppress(backstay.OutcomeError):
                    run.call(step.tool, step.args)

    return take_message


def other_language(project, recording, model):
    """The caller runs the tool itself, and reports the status that its HTTP client got."""
    functions, backend = ship_functions(project, recording), project.connect(worker=False).worker.backend

    def take_message(chat):
        while step := model.next_call():
            begun = backend.call(begin_call, call := uuid4().hex, chat, step.tool, step.args)
            if begun.send:
                with suppress(Exception):
                    functions[step.tool](**step.args)
                outcome = {200: "SUCCEEDED", 422: "FAILED", None: "UNKNOWN"}[model.provider.last_status]
                backend.call(end_call, call, outcome, begun.intent_id)

    return take_message


def gateway(project, recording, model):
    tools = {
        name: {"schema": tool["parameters"] | {"type": "object"}, "effect": tool["effect"], "on_error": "failed"}
        for name, tool in recording.tools.items()
    }
    project.write("tools.json", tools)
    ship_tools(project, tools)
    server = (sys.executable, "-S", str(Path(__file__).with_name("mcp_server.py")))
    clients = [RawClient(project, *server)]

    def take_message(chat):
        while step := model.next_call():
            lost_before = len(model.provider.lost)
            clients[-1].ask("tools/call", {"name": step.tool, "arguments": step.args, "_meta": {"backstay/run": chat}})
            if len(model.provider.lost) > lost_before:
                clients[-1].hang_up()
                clients.append(RawClient(project, *server))

    return take_message


def langchain(project, recording, model):
    from langchain.agents import create_agent
    from langchain_core.messages import AIMessage
    from langchain_core.outputs import ChatGeneration, ChatResult
    from langgraph.checkpoint.memory import InMemorySaver

    from backstay.integrations.langchain import Backstay, fence
    from tests.integrations.frameworks.on_langchain import Scripted

    class Recorded(Scripted):
        def bind_tools(self, tools, **options):
            return self

        def _generate(self, messages, **options):
            step = model.next_call()
            calls = [{"id": uuid4().hex, "name": step.tool, "args": step.args}] if step else []
            return ChatResult(generations=[ChatGeneration(message=AIMessage("Done.", tool_calls=calls))])

    functions = list(ship_functions(project, recording).values())
    agent = create_agent(Recorded(script=None), functions, middleware=[Backstay()], checkpointer=InMemorySaver())
    agent = fence(agent, connection=project.connect(worker=False))

    def take_message(chat):
        config = {"configurable": {"thread_id": chat}, "recursion_limit": MOST_STEPS}
        agent.invoke({"messages": [{"role": "user", "content": "Please help."}]}, config)

    return take_message


def pydantic_ai(project, recording, model):
    from pydantic_ai import Agent
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    from backstay.integrations.pydantic_ai import Backstay

    async def answer(messages, info):
        step = model.next_call()
        return ModelResponse([ToolCallPart(step.tool, step.args) if step else TextPart("Done.")])

    functions = list(ship_functions(project, recording).values())
    fence = Backstay(connection=project.connect(worker=False))
    agent = Agent(FunctionModel(answer, model_name=MODEL), tools=functions, capabilities=[fence])
    histories = defaultdict(list)

    def take_message(chat):
        result = asyncio.run(agent.run("Please help.", conversation_id=chat, message_history=histories[chat]))
        histories[chat] = result.all_messages()

    return take_message


def openai_agents(project, recording, model):
    from agents import Agent, Runner, SQLiteSession, function_tool
    from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

    from backstay.integrations.openai_agents import fence

    def answer(call):
        if step := model.next_call():
            return [function_call(step.tool, json.dumps(step.args), call_id=f"call_{uuid4().hex}")]
        return [assistant_message("Done.", item_id=f"msg_{uuid4().hex}")]

    tools = [function_tool(function, strict_mode=False) for function in ship_functions(project, recording).values()]
    connection = project.connect(worker=False)

    def take_message(chat):
        scripted = ScriptedModel([ModelStep.respond(answer)] * MOST_STEPS)
        scripted.model = f"openai/{MODEL}"
        agent = fence(Agent(name="desk", model=scripted, tools=tools), connection=connection)
        session = SQLiteSession(chat, project.root.parent / "sessions.db")
        try:
            asyncio.run(Runner.run(agent, "Please help.", session=session, max_turns=MOST_STEPS))
        finally:
            session.close()

    return take_message


ENTRY_POINTS = {app.__name__: app for app in (plain, other_language, gateway, langchain, pydantic_ai, openai_agents)}
