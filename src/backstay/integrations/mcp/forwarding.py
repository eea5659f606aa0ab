"""Forwards one cleared call to the server, follows its questions and tasks, and says how it ended."""

import asyncio
from collections.abc import Callable, Collection
from concurrent.futures import Future
from datetime import UTC, datetime
from typing import Any, NamedTuple

from msgspec.structs import replace

from backstay.core.calls import Effect
from backstay.core.errors import BackstayError, Failed, NotSent, Unclear, withheld
from backstay.core.release import Tool
from backstay.core.schemas import shape_of
from backstay.engine.current import current
from backstay.engine.fencing import recheck_call
from backstay.engine.operations import Backend, new_id
from backstay.integrations.mcp import replies
from backstay.integrations.mcp.connection import Exchange, Link, Lost, NeverLeft
from backstay.integrations.mcp.messages import (
    INVALID_PARAMS,
    NO_ANSWERS,
    RESERVED,
    Message,
    as_object,
    error,
)
from backstay.integrations.mcp.replies import Request
from backstay.runtime.invoking import AsyncInvoker, Ending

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


_LATE_SECONDS = 600.0


class _Question(NamedTuple):
    """What the server asked in the middle of a write."""

    state: Any
    release: str
    reply: "asyncio.Future[Request]"


class Carrier(AsyncInvoker):
    """Both the sender and the invoker of one call, so that an answer which comes too late is still recorded."""

    _tool: Tool
    """Known once the call is cleared."""

    def __init__(self, backend: Backend, link: Link, request: Request) -> None:
        self.request = request
        """The latest of the call's requests: each answer to a question comes as a new one."""
        self.answer: Message | None = None
        self.attempts = 0
        self.handle_delivered = False
        """The client was given a task's handle, and gets the answer from the server itself."""
        self.asked_again = False
        """The client made the call again before it had the answer, so it has probably stopped waiting for this one."""
        self.stutter = False
        """The client made an equal call at the same time, just before this one."""
        self._backend = backend
        self._link = link
        self._exchange: Exchange | None = None
        self._following: asyncio.Task[Message | Lost] | None = None
        self._question: _Question | None = None

    def continue_with(self, request: Request) -> bool:
        """Whether the request answers the question that this call waits on, and is taken over."""
        question, params = self._question, request.message.params
        if question is None or question.reply.done() or not params.keys() & {"requestState", "inputResponses"}:
            return False
        if params.get("requestState") != question.state:
            return False
        question.reply.set_result(request)
        return True

    def drop_question(self, live: Collection[str]) -> None:
        if self._question and self._question.release not in live:
            self._question.reply.cancel()

    async def carry(self, tool: Tool) -> Any:
        self._tool, self.answer = tool, None
        if self.request.cancelled.done():
            raise withheld("the client cancelled it before it was sent")
        self.attempts += 1
        exchange = self._post()
        if tool.effect == "read":
            return self._receipt(await self._answer_to(exchange), is_first=True)
        effect, is_first = current(), True
        self.request.effect = effect.id
        while True:
            answer = await self._answer_to(exchange)
            if isinstance(answer, Message) and (task := task_id(answer)):
                self.handle_delivered = self.request.answer(answer)
                is_first, answer = False, await self._follow(task)
            if isinstance(answer, Lost) or not _is_question(answer):
                return self._receipt(answer, is_first)
            await self._wait_for_input(answer, effect)
            if objection := await self._objection_to_going_on(effect):
                raise self._error(f"the answer to the server's question was not sent, since {objection}")
            is_first, exchange = False, self._post()

    def _post(self) -> Exchange:
        message, shape = self.request.message, shape_of(self._tool.schema)
        given = message.params.get("arguments") or {}
        # The server must get the values that the fence judged, whether or not it would convert them itself.
        if (converted := shape.converted(given)) is not given:
            message = message.with_value("params", "arguments", value=converted)
        self._exchange = self._link.request(message, self.request.outlet, self._tool.schema)
        return self._exchange

    async def _answer_to(self, exchange: Exchange) -> Message | Lost:
        either: list[asyncio.Future[Any]] = [exchange.answer, self.request.cancelled]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not exchange.answer.done():
            self._link.cancel(exchange, self.request.cancelled.result())
            raise asyncio.CancelledError("the client cancelled it")
        self._exchange = None
        return exchange.answer.result()

    async def _follow(self, task: str) -> Message | Lost:
        self._following = asyncio.create_task(follow(self._link, task, self.request.message.envelope))
        answer = await asyncio.shield(self._following)
        self._following = None
        return answer

    async def _wait_for_input(self, question: Message, effect: Effect) -> None:
        reply = asyncio.get_running_loop().create_future()
        self._question = _Question(question.result.get("requestState"), effect.release, reply)
        try:
            if not self.request.answer(question):
                reply.cancel()
            self.request = await reply
            self.request.effect = effect.id
        except asyncio.CancelledError:
            # The deadline passed, the client left or the release went. The server is doing nothing more.
            raise self._error("the server asked a question, and was sent no answer") from None
        finally:
            self._question = None

    async def _objection_to_going_on(self, effect: Effect) -> str | None:
        try:
            refusal = await self.blocking(self._backend.call, recheck_call, effect.id)
        except BackstayError as error:
            return error.message
        return refusal.reason if refusal else None

    def _receipt(self, answer: Message | Lost, is_first: bool) -> Any:
        """Returns the result, or raises what says how the call ended. Only its first request can have sent nothing."""
        if isinstance(answer, Lost):
            raise NotSent(str(answer)) if isinstance(answer, NeverLeft) and is_first else ConnectionError(str(answer))
        self.answer = answer
        if not answer.is_error:
            return answer.result
        text, code = replies.error_text(answer), (answer.error or {}).get("code")
        if code in NO_ANSWERS:
            self.answer = None
            raise ConnectionError(text)
        # No code proves anything: a tool can raise any of them after it has applied its change.
        raise self._error(text)

    def _error(self, text: str) -> Exception:
        return Failed(text) if self._tool.error_is_failure else Unclear(text)

    async def invoke(self, function: Callable[[], Any], is_async: bool, timeout: float) -> Ending:
        ending = await super().invoke(function, is_async, timeout)
        following, self._following = self._following, None
        if following:
            return replace(ending, still_running=_late_answer(following))
        exchange, self._exchange = self._exchange, None
        if exchange is None:
            return ending
        if self._tool.effect == "read":
            if not self.request.cancelled.done():
                self._link.cancel(exchange)
            self._link.end_exchange(exchange, Lost("nobody waits for it"))
            return ending
        never = Lost("no answer ever came")
        timer = asyncio.get_running_loop().call_later(_LATE_SECONDS, self._link.end_exchange, exchange, never)
        exchange.answer.add_done_callback(lambda _: timer.cancel())
        return replace(ending, still_running=_late_answer(exchange.answer))


def _late_answer(coming: "asyncio.Future[Message | Lost]") -> Future[Any]:
    """Only a success counts: an error that follows a cancellation may mean no more than "cancelled"."""
    late: Future[Any] = Future()

    def arrived(_: object) -> None:
        answer = Lost("the gateway stopped") if coming.cancelled() else coming.result()
        if isinstance(answer, Lost):
            late.set_exception(ConnectionError(f"the call was given up, and {answer}"))
        elif task := task_id(answer):
            late.set_exception(ConnectionError(f"the call was given up, and the server then began its task {task}"))
        elif answer.is_error or _is_question(answer):
            late.set_exception(ConnectionError(f"the call was given up, and then: {replies.error_text(answer)}"))
        else:
            late.set_result(answer.result)

    coming.add_done_callback(arrived)
    return late


def _is_question(answer: Message) -> bool:
    return answer.result.get("resultType") == "input_required"
