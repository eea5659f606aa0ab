"""What a framework's adapter adds to one step of an agent, beside a bare `run.call`. SQLite, a tool that does nothing.

python benchmarks/adapters.py [STEPS]

Fenced and unfenced agents take turns. A step is the time from one request to the scripted model to the next. The
adapter's share is a fenced step, less an unfenced one, less the bare call that it makes.
"""

import asyncio
import json
import os
import sys
import tempfile
import time
import uuid
from contextlib import chdir
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from click.testing import CliRunner

import backstay
from backstay.cli import main

os.environ.update(OPENAI_AGENTS_DISABLE_TRACING="1", LANGSMITH_TRACING="false")
MODEL = "gpt-4.1-2025-04-14"
STEPS = int(sys.argv[1]) if sys.argv[1:] else 5
ROUNDS = 20
TOOLS = '''
def write(n: int) -> dict:
    """Does nothing."""
    return {"n": n}


async def awrite(n: int) -> dict:
    """Does nothing."""
    return {"n": n}
'''


class Script:
    def __init__(self, tool: str) -> None:
        self.tool = tool
        self.times: list[float] = []

    def next(self) -> tuple[str, dict[str, int]] | None:
        self.times.append(time.perf_counter())
        return (uuid.uuid4().hex, {"n": len(self.times)}) if len(self.times) <= STEPS else None


def on_langchain(script: Script, function: Any, connection: Any, length: int) -> Any:
    from langchain.agents import create_agent
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage, HumanMessage
    from langchain_core.outputs import ChatGeneration, ChatResult

    from backstay.integrations.langchain import Backstay, fence

    class Model(BaseChatModel):
        model_name: str = MODEL
        _llm_type = "scripted"

        def bind_tools(self, tools: Any, **options: Any) -> Any:
            return self

        def _generate(self, *args: Any, **options: Any) -> ChatResult:
            calls = [{"id": call[0], "name": script.tool, "args": call[1]}] if (call := script.next()) else []
            return ChatResult(generations=[ChatGeneration(message=AIMessage("", tool_calls=calls))])

    agent = create_agent(Model(), [function], middleware=[Backstay()] if connection else [])
    agent = fence(agent, connection=connection) if connection else agent
    history = {"messages": [(AIMessage if n % 2 else HumanMessage)("Hello.") for n in range(length + 1)]}
    return agent.ainvoke(history) if script.tool == "awrite" else asyncio.to_thread(agent.invoke, history)


def on_pydantic_ai(script: Script, function: Any, connection: Any, length: int) -> Any:
    from pydantic_ai import Agent
    from pydantic_ai.messages import ModelRequest, ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel
    from pydantic_ai.usage import RequestUsage

    from backstay.integrations.pydantic_ai import Backstay

    async def answer(*_: Any) -> ModelResponse:
        part = ToolCallPart(script.tool, call[1], call[0]) if (call := script.next()) else TextPart("Done.")
        return ModelResponse([part], usage=RequestUsage(input_tokens=1))

    fences = [Backstay(connection=connection)] if connection else []
    agent = Agent(FunctionModel(answer, model_name=MODEL), tools=[function], capabilities=fences)
    history = [
        ModelResponse([TextPart("Hi.")]) if n % 2 else ModelRequest.user_text_prompt("Hi.") for n in range(length)
    ]
    return agent.run("Hello.", message_history=history)


def on_openai_agents(script: Script, function: Any, connection: Any, length: int) -> Any:
    from agents import Agent, Model, ModelResponse, Runner, Usage, function_tool
    from agents.testing import assistant_message, function_call

    from backstay.integrations.openai_agents import fence

    class Scripted(Model):
        model = MODEL
        stream_response: Any = None

        async def get_response(self, *args: Any, **options: Any) -> ModelResponse:
            call = script.next()
            item = (
                function_call(script.tool, json.dumps(call[1]), call_id=call[0]) if call else assistant_message("Hi.")
            )
            return ModelResponse([item], Usage(), None)

    agent = Agent(name="ops", model=Scripted(), tools=[function_tool(function)])
    history: Any = [{"role": "assistant" if n % 2 else "user", "content": "Hi."} for n in range(length + 1)]
    return Runner.run(fence(agent, connection=connection) if connection else agent, history, max_turns=None)


async def bare(script: Script, connection: Any, is_async: bool) -> None:
    async with connection.run(uuid.uuid4().hex) as run:
        while call := script.next():
            await run.acall(script.tool, call[1]) if is_async else run.call(script.tool, call[1])


async def measure(connection: Any, tools: Any) -> None:
    print("| Framework | Tool | Messages | Unfenced step, µs | Fenced step, µs | Bare call, µs | Adapter / bare |")
    for framework in (on_langchain, on_pydantic_ai, on_openai_agents):
        for tool, length in ((tool, length) for tool in ("write", "awrite") for length in (0, 1000)):
            steps: dict[str, list[float]] = {"unfenced": [], "fenced": [], "bare": []}
            for way in [*steps] * ROUNDS:
                script = Script(tool)
                if way == "bare":
                    await bare(script, connection, tool == "awrite" or framework is not on_langchain)
                else:
                    await framework(script, getattr(tools, tool), connection if way == "fenced" else None, length)
                steps[way] += [(end - start) * 1e6 for start, end in pairwise(script.times)]
            plain, fenced, call = map(median, steps.values())
            figures = f"{length} | {plain:.0f} | {fenced:.0f} | {call:.0f} | {(fenced - plain - call) / call:.1f}"
            print(f"| {framework.__name__[3:]} | {'async def' if tool == 'awrite' else 'def'} | {figures} |")


with tempfile.TemporaryDirectory() as folder, chdir(folder):
    Path("idle_tools.py").write_text(TOOLS)
    tools = {name: {"python": f"idle_tools:{name}"} for name in ("write", "awrite")}
    Path("backstay.yaml").write_text(json.dumps({"agent": "bench", "model": {"id": MODEL}, "tools": tools}))
    for command in ("release create --reason bench", "promote r1 --waive eval --waive probe --reason bench"):
        done = CliRunner().invoke(main, command.split())
        assert done.exit_code == 0, done.output
    sys.path.insert(0, folder)
    with backstay.connect() as connected:
        asyncio.run(measure(connected, __import__("idle_tools")))
