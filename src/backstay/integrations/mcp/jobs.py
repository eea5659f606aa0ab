"""MCP's tasks: a server may answer a call with a handle, and do the work afterwards."""

import asyncio
from datetime import UTC, datetime
from typing import Any

from backstay.engine.ids import new_id
from backstay.integrations.mcp.link import Link, Lost
from backstay.integrations.mcp.messages import INVALID_PARAMS, RESERVED, Message, as_object, error
from backstay.integrations.mcp.request import Request

_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 2.0
"""Less than a closing session waits, so that a task which the client saw end is recorded as it ended."""
_SECONDS_TO_ANSWER = 30.0
_MOST_KEPT = 1000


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


class OwnTasks:
    """The gateway's own results, as tasks that have ended: under 2025-11-25, a call for a task takes nothing else."""

    def __init__(self) -> None:
        self._tasks: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {}
        """By id, the handle and the result."""

    def reply(self, call: Request, result: dict[str, Any]) -> bool:
        """Whether it reached the client."""
        if call.message.is_stateless or call.message.params.get("task") is None:
            return call.reply(result)
        task, now = f"backstay-{new_id()}", datetime.now(UTC).isoformat()
        # Also for a refusal: the SDK never fetches the result of a task that failed, so the model would not read why.
        handle = {"taskId": task, "status": "completed", "ttl": None, "createdAt": now, "lastUpdatedAt": now}
        self._tasks[task] = handle, result
        if len(self._tasks) > _MOST_KEPT:
            del self._tasks[next(iter(self._tasks))]
        # A client whose server has no tasks reads the result in place.
        return call.reply(result | {"task": handle})

    def answer(self, request: Request) -> bool:
        """False if it asks about none of these."""
        method, task = request.message.method, request.message.params.get("taskId")
        if not isinstance(task, str) or task not in self._tasks:
            return False
        handle, result = self._tasks[task]
        if method == "tasks/get":
            request.reply(handle)
        elif method == "tasks/result":
            request.reply(result | {"_meta": result["_meta"] | {f"{RESERVED}related-task": {"taskId": task}}})
        else:
            request.answer(error(None, INVALID_PARAMS, f"the task {task} has ended"))
        return True
