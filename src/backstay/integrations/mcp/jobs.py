"""MCP's tasks: a server may answer a call with a handle, and do the work afterwards."""

import asyncio
from typing import Any

from backstay.integrations.mcp.link import Link, Lost
from backstay.integrations.mcp.messages import Message, as_object

_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 2.0
"""Less than a closing session waits, so that a task which the client saw end is recorded as it ended."""
_SECONDS_TO_ANSWER = 30.0


def task_id(answer: Message) -> str | None:
    """2026-07-28 has the handle at the top of the result, and 2025-11-25 under `task`."""
    result = answer.result
    handle = result if result.get("resultType") == "task" else as_object(result.get("task"))
    found = handle.get("taskId")
    return found if isinstance(found, str) else None


async def follow(link: Link, task: str, envelope: dict[str, Any]) -> Message | Lost:
    """The answer that the call would have had without a task."""
    params: dict[str, Any] = {"taskId": task} | ({"_meta": envelope} if envelope else {})
    pause = _FIRST_PAUSE
    try:
        while True:
            answer = await link.ask("tasks/get", params, _SECONDS_TO_ANSWER)
            if answer.error is not None:
                return Lost(f"the server can't say how its task {task} ended: {answer.error.get('message')}")
            state = answer.result
            if state.get("status") == "cancelled":
                return Lost(f"its task {task} was cancelled")
            if state.get("status") in ("completed", "failed"):
                break
            await asyncio.sleep(pause)
            pause = min(pause * 2, _LONGEST_PAUSE)
        if ending := {name: state[name] for name in ("result", "error") if state.get(name) is not None}:
            return Message.of(id=None, **ending)
        answer = await link.ask("tasks/result", params, _SECONDS_TO_ANSWER)
    except Lost as lost:
        return lost
    if answer.error is not None and state["status"] == "completed":
        return Lost(f"its task {task} completed, and the result can't be had: {answer.error.get('message')}")
    return answer
