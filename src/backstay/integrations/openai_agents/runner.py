"""The SDK has no hook around a run or a tool, so fencing extends its runner and the agent's class."""

import asyncio
from collections.abc import Callable, Collection
from contextvars import copy_context
from typing import Any, TypeVar, cast

import agents
from agents._run_state_agent_identity import _iter_agent_graph
from agents.run import get_default_agent_runner, set_default_agent_runner

from backstay.integrations.chats.serving import PROMPT
from backstay.integrations.openai_agents.invocation import CURRENT, Invocation
from backstay.integrations.openai_agents.models import Options
from backstay.integrations.openai_agents.tools import fenced_tool
from backstay.runtime.agent import Agent

Lead = TypeVar("Lead", bound=agents.Agent[Any])


def fence(
    agent: Lead,
    *,
    connection: Agent | None = None,
    prompt: str | None = PROMPT,
    unfenced: Collection[str] = (),
    models: Callable[[str], agents.Model] | None = None,
) -> Lead:
    """Fences the agent, and each that it hands off to or uses as a tool, in place. A session is a run.

    `prompt` names the release's prompt for this agent, `unfenced` the hosted tools that may run without a fence,
    and `models` builds a model from a release's model id.
    """
    _give(agent, Options(connection, prompt, unfenced, models, is_lead=True))
    _fence_helpers(agent)
    runner = get_default_agent_runner()
    if not isinstance(runner, _Holding):
        holding: Any = object.__new__(type(type(runner).__name__, (_Holding, type(runner)), {}))
        vars(holding).update(vars(runner))
        set_default_agent_runner(holding)
    return agent


def _give(agent: Any, options: Options) -> None:
    """On a class of its own, so that a clone is fenced too. A saved state tells agents apart by its name."""
    kind = type(agent)
    added: dict[str, Any] = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "backstay": options}

    async def get_all_tools(self: Any, run_context: agents.RunContextWrapper[Any]) -> list[agents.Tool]:
        """The SDK asks before each request to the model, before it resumes, and when it loads a saved state."""
        tools = await kind.get_all_tools(self, run_context)
        if invocation := CURRENT.get():
            tools = await invocation.serve(self, run_context, tools)
        return [fenced_tool(tool) for tool in tools]

    if not is_fenced(agent):
        added["get_all_tools"] = get_all_tools
    agent.__class__ = type(kind.__name__, (kind,), added)


def is_fenced(agent: Any) -> bool:
    return hasattr(agent, "backstay")


def _fence_helpers(lead: Any) -> None:
    for agent in _iter_agent_graph(lead):
        if not is_fenced(agent):
            _give(agent, lead.backstay._replace(prompt=None, is_lead=False))


class _Holding:
    """`run_sync` goes through `run`."""

    async def run(self, starting_agent: Any, input: Any, **options: Any) -> Any:
        run = cast(Any, super()).run
        if not is_fenced(starting_agent):
            return await run(starting_agent, input, **options)
        _fence_helpers(starting_agent)
        invocation = Invocation(starting_agent.backstay, input, options)
        token = CURRENT.set(invocation)
        try:
            result = await run(starting_agent, input, **options | {"run_config": invocation.config})
        except BaseException as error:
            await invocation.close(None, error)
            raise
        finally:
            CURRENT.reset(token)
        await invocation.close(result, None)
        return result

    def run_streamed(self, starting_agent: Any, input: Any, **options: Any) -> Any:
        run = cast(Any, super()).run_streamed
        if not is_fenced(starting_agent):
            return run(starting_agent, input, **options)
        _fence_helpers(starting_agent)
        invocation, context = Invocation(starting_agent.backstay, input, options), copy_context()
        context.run(CURRENT.set, invocation)
        result = context.run(run, starting_agent, input, **options | {"run_config": invocation.config})
        loop = result.run_loop_task

        async def close_after() -> None:
            try:
                await loop
            except BaseException as error:
                await invocation.close(None, error)
                raise
            await invocation.close(result, result._stored_exception)

        # The stream ends only when this task has.
        result.run_loop_task = asyncio.create_task(close_after())
        result.run_loop_task.add_done_callback(lambda _: loop.cancel())
        return result
