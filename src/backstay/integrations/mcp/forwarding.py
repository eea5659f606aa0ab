"""Forwards one cleared call to the server, follows its questions and tasks, and says how it ended."""

import asyncio
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any, NamedTuple

from msgspec.structs import replace

from backstay.core.calls import Effect
from backstay.core.errors import BackstayError, Failed, NotSent, Unclear, withheld
from backstay.core.release import Tool
from backstay.core.schemas import shape_of
from backstay.engine.current import current
from backstay.engine.fencing import recheck_call
from backstay.engine.operations import Backend
from backstay.integrations.mcp import replies
from backstay.integrations.mcp.connection import NeverSent, NoAnswer, ServerConnection, ServerRequest
from backstay.integrations.mcp.messages import (
    NO_ANSWER_CODES,
    Message,
    as_object,
)
from backstay.integrations.mcp.replies import ClientRequest
from backstay.runtime.invoking import AsyncInvoker, FunctionResult

_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 2.0
"""This is less than a closing session waits, so a task that the client saw end has its outcome recorded."""
_SECONDS_TO_ANSWER = 30.0
_LATE_SECONDS = 600.0


def _task_id(answer: Message) -> str | None:
    """Returns the id of the task that a server gave in place of a result, if it did.

    MCP 2026-07-28 has the handle at the top of the result, and 2025-11-25 has it under `task`.
    """
    result = answer.result
    handle = result if result.get("resultType") == "task" else as_object(result.get("task"))
    found = handle.get("taskId")
    return found if isinstance(found, str) else None


async def _follow_task(connection: ServerConnection, task: str, envelope: dict[str, Any]) -> Message | NoAnswer:
    """Polls a task until it ends, and returns the answer that the call would have had without one."""
    params: dict[str, Any] = {"taskId": task} | ({"_meta": envelope} if envelope else {})
    pause = _FIRST_PAUSE
    try:
        while True:
            answer = await connection.ask("tasks/get", params, _SECONDS_TO_ANSWER)
            if answer.error is not None:
                return NoAnswer(f"the server can't say how its task {task} ended: {answer.error.get('message')}")
            state = answer.result
            if state.get("status") == "cancelled":
                return NoAnswer(f"its task {task} was cancelled")
            if state.get("status") in ("completed", "failed"):
                break
            await asyncio.sleep(pause)
            pause = min(pause * 2, _LONGEST_PAUSE)
        if ending := {name: state[name] for name in ("result", "error") if state.get(name) is not None}:
            return Message.of(id=None, **ending)
        answer = await connection.ask("tasks/result", params, _SECONDS_TO_ANSWER)
    except NoAnswer as lost:
        return lost
    if answer.error is not None and state["status"] == "completed":
        return NoAnswer(f"its task {task} completed, and the result can't be had: {answer.error.get('message')}")
    return answer


class _Question(NamedTuple):
    """A question that the server asked in the middle of a write."""

    state: Any
    release: str
    reply: "asyncio.Future[ClientRequest]"


class Forwarder(AsyncInvoker):
    """Sends one call to the server. It is also the call's invoker, so that it can pass on an answer that is late."""

    _tool: Tool
    """It is set once the call is cleared."""

    def __init__(self, backend: Backend, connection: ServerConnection, request: ClientRequest) -> None:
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
        self._connection = connection
        self._pending: ServerRequest | None = None
        self._following: asyncio.Task[Message | NoAnswer] | None = None
        self._question: _Question | None = None

    def continue_with(self, request: ClientRequest) -> bool:
        """Takes the request over if it answers the question that this call waits on. Returns whether it does."""
        question, params = self._question, request.message.params
        if question is None or question.reply.done() or not params.keys() & {"requestState", "inputResponses"}:
            return False
        if params.get("requestState") != question.state:
            return False
        question.reply.set_result(request)
        return True

    def drop_question(self, live: Collection[str]) -> None:
        """Stops waiting for the client's input, unless the call's release is among the `live` ones."""
        if self._question and self._question.release not in live:
            self._question.reply.cancel()

    async def forward(self, tool: Tool) -> Any:
        """Sends the call and returns its receipt, or raises the error that says how it ended."""
        self._tool, self.answer = tool, None
        if self.request.cancelled.done():
            raise withheld("the client cancelled it before it was sent")
        self.attempts += 1
        pending = self._post()
        if tool.effect == "read":
            return self._receipt(await self._answer_to(pending), is_first=True)
        effect, is_first = current(), True
        self.request.effect = effect.id
        while True:
            answer = await self._answer_to(pending)
            if isinstance(answer, Message) and (task := _task_id(answer)):
                self.handle_delivered = self.request.answer(answer)
                is_first, answer = False, await self._follow(task)
            if isinstance(answer, NoAnswer) or not _is_question(answer):
                return self._receipt(answer, is_first)
            await self._wait_for_input(answer, effect)
            if objection := await self._objection_to_going_on(effect):
                raise self._error(f"the answer to the server's question was not sent, since {objection}")
            is_first, pending = False, self._post()

    def _post(self) -> ServerRequest:
        message, shape = self.request.message, shape_of(self._tool.schema)
        given = message.params.get("arguments") or {}
        # The server must get the values that the fence judged, whether or not it would convert them itself.
        if (converted := shape.converted(given)) is not given:
            message = message.with_value("params", "arguments", value=converted)
        self._pending = self._connection.request(message, self.request.to_client, self._tool.schema)
        return self._pending

    async def _answer_to(self, pending: ServerRequest) -> Message | NoAnswer:
        either: list[asyncio.Future[Any]] = [pending.answer, self.request.cancelled]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not pending.answer.done():
            self._connection.cancel(pending, self.request.cancelled.result())
            raise asyncio.CancelledError("the client cancelled it")
        self._pending = None
        return pending.answer.result()

    async def _follow(self, task: str) -> Message | NoAnswer:
        self._following = asyncio.create_task(_follow_task(self._connection, task, self.request.message.envelope))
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

    def _receipt(self, answer: Message | NoAnswer, is_first: bool) -> Any:
        """Returns the result, or raises what says how the call ended. Only its first request can have sent nothing."""
        if isinstance(answer, NoAnswer):
            raise NotSent(str(answer)) if isinstance(answer, NeverSent) and is_first else ConnectionError(str(answer))
        self.answer = answer
        if not answer.is_error:
            return answer.result
        text, code = replies.error_text(answer), (answer.error or {}).get("code")
        if code in NO_ANSWER_CODES:
            self.answer = None
            raise ConnectionError(text)
        # No code proves anything: a tool can raise any of them after it has applied its change.
        raise self._error(text)

    def _error(self, text: str) -> Exception:
        return Failed(text) if self._tool.error_is_failure else Unclear(text)

    async def invoke(self, function: Callable[[], Any], is_async: bool, timeout: float) -> FunctionResult:
        """Runs the call within its deadline. A write that is given up goes on listening for its answer."""
        ending = await super().invoke(function, is_async, timeout)
        following, self._following = self._following, None
        if following:
            return replace(ending, still_running=_late_answer(following))
        pending, self._pending = self._pending, None
        if pending is None:
            return ending
        if self._tool.effect == "read":
            if not self.request.cancelled.done():
                self._connection.cancel(pending)
            self._connection.finish(pending, NoAnswer("nobody waits for it"))
            return ending
        never = NoAnswer("no answer ever came")
        timer = asyncio.get_running_loop().call_later(_LATE_SECONDS, self._connection.finish, pending, never)
        pending.answer.add_done_callback(lambda _: timer.cancel())
        return replace(ending, still_running=_late_answer(pending.answer))


def _late_answer(coming: "asyncio.Future[Message | NoAnswer]") -> Future[Any]:
    """Returns a future for the receipt of a call that was given up.

    Only a success counts, because an error that follows a cancellation may mean no more than "cancelled".
    """
    late: Future[Any] = Future()

    def arrived(_: object) -> None:
        answer = NoAnswer("the gateway stopped") if coming.cancelled() else coming.result()
        if isinstance(answer, NoAnswer):
            late.set_exception(ConnectionError(f"the call was given up, and {answer}"))
        elif task := _task_id(answer):
            late.set_exception(ConnectionError(f"the call was given up, and the server then began its task {task}"))
        elif answer.is_error or _is_question(answer):
            late.set_exception(ConnectionError(f"the call was given up, and then: {replies.error_text(answer)}"))
        else:
            late.set_result(answer.result)

    coming.add_done_callback(arrived)
    return late


def _is_question(answer: Message) -> bool:
    return answer.result.get("resultType") == "input_required"
