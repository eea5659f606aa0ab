"""Wraps `Runner`'s three entry points, because no hook of the SDK sees a run's session, its config or its failure."""

import asyncio
from collections.abc import Callable
from contextvars import copy_context
from functools import partial, wraps
from inspect import signature
from typing import Any

import agents
from agents import Runner

from backstay.integrations.openai_agents._private import agents_reached_from, stream_error
from backstay.integrations.openai_agents.fencing import fence_reachable
from backstay.integrations.openai_agents.invocation import CURRENT, Invocation
from backstay.integrations.openai_agents.options import Options, is_fenced


def wrap_runner() -> None:
    """Makes each run that has a fenced agent, or starts inside such a run, hold a chat. Others are left alone."""
    for name, hold in {"run": _run, "run_sync": _run_sync, "run_streamed": _run_streamed}.items():
        setattr(Runner, name, classmethod(_wrapped(getattr(Runner, name).__func__, hold)))


def _wrapped(original: Callable[..., Any], hold: Callable[[Invocation, Callable[[], Any]], Any]) -> Any:
    names = list(signature(original).parameters)[1:]

    @wraps(original)
    def start(runner: type[Runner], *args: Any, **options: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | options
        agent = given.pop("starting_agent", None)
        if not isinstance(agent, agents.Agent) or "input" not in given or (found := _options_for(agent)) is None:
            return original(runner, *args, **options)
        fence_reachable(agent, found)
        input = given.pop("input")
        invocation = Invocation(found, input, given)
        return hold(invocation, partial(original, runner, agent, input, **given | {"run_config": invocation.config}))

    @wraps(original)
    async def start_async(*args: Any, **options: Any) -> Any:
        return await start(*args, **options)

    return start_async if hold is _run else start


def _options_for(start: Any) -> Options | None:
    if is_fenced(start):
        own: Options = start.backstay
        return own
    outer = CURRENT.get()
    host = (
        outer.options
        if outer
        else next((each.backstay for each in agents_reached_from(start) if is_fenced(each)), None)
    )
    return host and host._replace(is_guest=True)


async def _run(invocation: Invocation, run: Callable[[], Any]) -> Any:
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


def _run_sync(invocation: Invocation, run: Callable[[], Any]) -> Any:
    """The SDK runs it on the thread's own event loop, and leaves that open."""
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


def _run_streamed(invocation: Invocation, run: Callable[[], Any]) -> Any:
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
