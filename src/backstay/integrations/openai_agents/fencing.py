"""Hooks into the SDK, by giving each fenced agent a subclass and by wrapping `Runner`'s entry points."""

import asyncio
from collections.abc import Callable, Collection
from contextvars import copy_context
from functools import partial, wraps
from inspect import signature
from typing import Any, TypeVar

import agents
from agents import Runner

from backstay.core.errors import Refused
from backstay.integrations.chats.serving import PROMPT, Variables
from backstay.integrations.openai_agents._private import agents_reached_from, is_function, stream_error
from backstay.integrations.openai_agents.invocation import CURRENT, RunnerInvocation
from backstay.integrations.openai_agents.models import FenceOptions, is_fenced
from backstay.integrations.openai_agents.tools import fenced_tool
from backstay.runtime.agent import Agent

AgentT = TypeVar("AgentT", bound=agents.Agent[Any])


def fence(
    agent: AgentT,
    *,
    connection: Agent | None = None,
    prompt: str | None = PROMPT,
    unfenced: Collection[str] = (),
    models: Callable[[str], agents.Model] | None = None,
    variables: Variables = None,
) -> AgentT:
    """Fences the agent, and each that it hands off to or uses as a tool, in place. A session is a run.

    `prompt` names the release's prompt for this agent, and `variables` fills it if it is a template. `unfenced` names
    the hosted tools that may run without a fence, and `models` builds a model from a release's model id.
    """
    options = FenceOptions(connection, prompt, unfenced, models, variables, {}, (agent.name, agent.instructions))
    _attach_options(agent, options)
    fence_reachable(agent, options)
    return agent


def fence_reachable(start: Any, options: FenceOptions) -> None:
    """Gives the options to each agent that `start` reaches and that has none, or has only its writes fenced."""
    for agent in agents_reached_from(start):
        if not hasattr(agent, "backstay") or (agent.backstay.writes_only and not options.writes_only):
            _attach_options(agent, options._replace(lead=None))
        for handoff in agent.handoffs:
            if isinstance(handoff, agents.Handoff) and not hasattr(handoff.on_invoke_handoff, "backstay"):
                _fence_handoff(handoff)


def _fence_handoff(handoff: agents.Handoff[Any, Any]) -> None:
    """Fences the agent that a handoff returns, since it may pick or build one when it is called."""
    original = handoff.on_invoke_handoff

    @wraps(original)
    async def on_invoke_handoff(*args: Any, **options: Any) -> Any:
        agent = await original(*args, **options)
        if invocation := CURRENT.get():
            fence_reachable(agent, invocation.options)
        return agent

    vars(on_invoke_handoff)["backstay"] = True
    handoff.on_invoke_handoff = on_invoke_handoff


def _attach_options(agent: Any, options: FenceOptions) -> None:
    """Gives the agent a subclass that holds the options and fences its tools, since the SDK has no hook for that.

    The options are on the class, so that a clone is fenced too. The class keeps its name, which a saved state uses.
    """
    kind = type(agent)
    added: dict[str, Any] = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "backstay": options}

    async def get_all_tools(self: Any, run_context: agents.RunContextWrapper[Any]) -> list[agents.Tool]:
        """The SDK asks before each request to the model, before it resumes, and when it loads a saved state."""
        tools: list[Any] = await kind.get_all_tools(self, run_context)
        if invocation := CURRENT.get():
            fence_reachable(self, self.backstay)
            return await invocation.serve(self, run_context, tools, fenced_tool)
        return [fenced_tool(tool) if is_function(tool) and is_fenced(self) else tool for tool in tools]

    async def get_system_prompt(self: Any, run_context: agents.RunContextWrapper[Any]) -> Any:
        """The SDK asks only before a request to the model."""
        if is_fenced(self) and CURRENT.get() is None:
            raise Refused(
                f"the agent {self.name} is fenced, and this run is not",
                hint="Start the run with Runner.run, run_sync or run_streamed, and pass its first agent to fence().",
            )
        if CURRENT.get():
            fence_reachable(self, self.backstay)  # A hook may have added a handoff.
        return await kind.get_system_prompt(self, run_context)

    if not hasattr(agent, "backstay"):
        added |= {"get_all_tools": get_all_tools, "get_system_prompt": get_system_prompt}
    agent.__class__ = type(kind.__name__, (kind,), added)


def wrap_runner() -> None:
    """Makes each run that has a fenced agent, or starts inside such a run, open a chat.

    No hook of the SDK sees a run's session, its config or its failure, so `Runner`'s entry points are wrapped.
    """
    for name, hold in {"run": _run, "run_sync": _run_sync, "run_streamed": _run_streamed}.items():
        setattr(Runner, name, classmethod(_wrapped(getattr(Runner, name).__func__, hold)))


def _wrapped(original: Callable[..., Any], hold: Callable[[RunnerInvocation, Callable[[], Any]], Any]) -> Any:
    names = list(signature(original).parameters)[1:]

    @wraps(original)
    def start(runner: type[Runner], *args: Any, **options: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | options
        agent = given.pop("starting_agent", None)
        if not isinstance(agent, agents.Agent) or "input" not in given or (found := _options_for(agent)) is None:
            return original(runner, *args, **options)
        fence_reachable(agent, found)
        input = given.pop("input")
        invocation = RunnerInvocation(found, input, given)
        return hold(invocation, partial(original, runner, agent, input, **given | {"run_config": invocation.config}))

    @wraps(original)
    async def start_async(*args: Any, **options: Any) -> Any:
        return await start(*args, **options)

    return start_async if hold is _run else start


def _options_for(start: Any) -> FenceOptions | None:
    if is_fenced(start):
        own: FenceOptions = start.backstay
        return own
    if outer := CURRENT.get():
        return outer.options._replace(writes_only=True)
    fenced = (each for each in agents_reached_from(start) if is_fenced(each))
    return next((each.backstay._replace(writes_only=True) for each in fenced), None)


async def _run(invocation: RunnerInvocation, run: Callable[[], Any]) -> Any:
    token = CURRENT.set(invocation)
    try:
        result = await run()
    except BaseException as error:
        await invocation.close(None, error)
        raise
    finally:
        CURRENT.reset(token)
    await invocation.close(result, None)
    return result


def _run_sync(invocation: RunnerInvocation, run: Callable[[], Any]) -> Any:
    """Closes the chat on the thread's own event loop, which the SDK runs on and leaves open."""
    token = CURRENT.set(invocation)
    try:
        result = run()
    except BaseException as error:
        if invocation.has_started:
            asyncio.get_event_loop().run_until_complete(invocation.close(None, error))
        invocation.trace.release()
        raise
    finally:
        CURRENT.reset(token)
    asyncio.get_event_loop().run_until_complete(invocation.close(result, None))
    return result


def _run_streamed(invocation: RunnerInvocation, run: Callable[[], Any]) -> Any:
    context = copy_context()
    context.run(CURRENT.set, invocation)
    try:
        result = context.run(run)
    except BaseException:
        invocation.trace.release()
        raise
    loop = result.run_loop_task

    async def close_after() -> None:
        try:
            await loop
        except BaseException as error:
            await invocation.close(None, error)
            raise
        await invocation.close(result, stream_error(result))

    # The stream ends only when this task has.
    result.run_loop_task = asyncio.create_task(close_after())
    result.run_loop_task.add_done_callback(lambda _: loop.cancel())
    return result
