"""Carrying one cleared call to the server, through any questions that it asks, and saying how that ended."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import Future
from typing import Any

from backstay.core.errors import BackstayError, Failed, NotSent, Unclear
from backstay.core.release import Tool
from backstay.engine.current import current
from backstay.integrations.mcp import jobs, wording
from backstay.integrations.mcp.link import Exchange, Link, Lost, NeverLeft
from backstay.integrations.mcp.messages import (
    ENVELOPE_ERRORS,
    INVALID_PARAMS,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    NO_ANSWERS,
    PARSE_ERROR,
    Message,
)
from backstay.integrations.mcp.request import Request
from backstay.runtime.invoking import BLOCKING, AsyncInvoker, Ending
from backstay.store import Store
from backstay.store.swaps import Swap

_URL_ELICITATION_REQUIRED = -32042
_REJECTIONS = (PARSE_ERROR, INVALID_REQUEST, METHOD_NOT_FOUND, INVALID_PARAMS, _URL_ELICITATION_REQUIRED)
_LATE_SECONDS = 600.0


class Withheld(NotSent, Failed):
    """Never sent, and like a refusal not worth a retry."""


class Carrier(AsyncInvoker):
    """Both the sender and the invoker of one call, so that an answer which comes too late is still recorded."""

    def __init__(self, link: Link, request: Request, may_block: Callable[[], bool]) -> None:
        self.request = request
        """The latest of the call's requests: each answer to a question comes as a new one."""
        self.tool: Tool | None = None
        self.before_sending: Callable[[], Awaitable[None]] | None = None
        self.objection_to_going_on: Callable[[str, str], Awaitable[str | None]] | None = None
        self.answer: Message | None = None
        self.handle_heard = False
        """The client was given a task's handle, and gets the answer from the server itself."""
        self.attempts = 0
        self.may_block = may_block
        self._link = link
        self._exchange: Exchange | None = None
        self._following: asyncio.Task[Message | Lost] | None = None
        self._release: str | None = None
        self._asked_state: Any = None
        self._continuation: asyncio.Future[Request] | None = None

    def continue_with(self, request: Request) -> bool:
        waiting = self._continuation
        if waiting is None or waiting.done() or request.message.params.get("requestState") != self._asked_state:
            return False
        waiting.set_result(request)
        return True

    def drop_question(self, live: Collection[str]) -> None:
        if self._continuation and self._release not in live:
            self._continuation.cancel()

    async def carry(self, /, **with_defaults: Any) -> Any:
        """The server gets the client's own bytes, and applies its own defaults."""
        assert self.tool is not None
        self.answer = None
        if self.before_sending:
            await self.before_sending()
        if self.request.cancelled.done():
            raise Withheld("the client cancelled it before it was sent")
        self.attempts += 1
        is_write = self.tool.effect == "write"
        effect = current() if is_write else None
        self.request.effect = effect.id if effect else None
        is_first = True
        while True:
            answer = await self._ask()
            if effect and isinstance(answer, Message) and (task := jobs.task_id(answer)):
                self.handle_heard = self.request.answer(answer)
                is_first, answer = False, await self._follow(task)
            if effect is None or isinstance(answer, Lost) or not _is_question(answer):
                self.answer = answer if isinstance(answer, Message) else None
                return self._receipt(answer, is_first)
            is_first, self._release = False, effect.release
            await self._wait_for_input(answer)
            self.request.effect = effect.id
            assert self.objection_to_going_on is not None
            try:
                objection = await self.objection_to_going_on(effect.release, effect.policy)
            except BackstayError as error:
                objection = error.message
            if objection:
                raise self._error(f"the answer to the server's question was not sent, since {objection}")

    async def _ask(self) -> Message | Lost:
        assert self.tool is not None
        request = self.request
        self._exchange = exchange = self._link.request(request.message, request.outlet, self.tool.schema)
        either: list[asyncio.Future[Any]] = [exchange.answer, request.cancelled]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not exchange.answer.done():
            self._link.cancel(exchange, request.cancelled.result())
            raise asyncio.CancelledError("the client cancelled it")
        self._exchange = None
        return exchange.answer.result()

    async def _follow(self, task: str) -> Message | Lost:
        self._following = asyncio.create_task(jobs.follow(self._link, task, self.request.message.envelope))
        answer = await asyncio.shield(self._following)
        self._following = None
        return answer

    async def _wait_for_input(self, question: Message) -> None:
        self._asked_state = question.result.get("requestState")
        self._continuation = asyncio.get_running_loop().create_future()
        try:
            if not self.request.answer(question):
                self._continuation.cancel()
            self.request = await self._continuation
        except asyncio.CancelledError:
            # The deadline passed, the client left or the release went. The server is doing nothing more.
            raise self._error("the server asked a question, and was sent no answer") from None
        finally:
            self._continuation = None

    def _receipt(self, answer: Message | Lost, is_first: bool) -> Any:
        if isinstance(answer, Lost):
            raise NotSent(str(answer)) if isinstance(answer, NeverLeft) and is_first else ConnectionError(str(answer))
        if answer.error is None and not answer.result.get("isError"):
            return answer.result
        text, code = wording.error_text(answer), (answer.error or {}).get("code")
        if code in NO_ANSWERS:
            self.answer = None
            raise ConnectionError(text)
        raise Failed(text) if is_first and code in (*_REJECTIONS, *ENVELOPE_ERRORS) else self._error(text)

    def _error(self, text: str) -> Exception:
        assert self.tool is not None
        return Failed(text) if self.tool.effect == "read" or self.tool.on_error == "failed" else Unclear(text)

    def commit(self, store: Store, swap: Swap) -> Awaitable[bool]:
        """A lone call commits for itself: going to a thread and back takes longer than the commit."""
        return BLOCKING.commit(store, swap) if self.may_block() else super().commit(store, swap)

    async def invoke(self, function: Callable[[], Any], is_async: bool, timeout: float) -> Ending:
        ending = await super().invoke(function, is_async, timeout)
        following, self._following = self._following, None
        if following:
            return ending._replace(still_running=_late_answer(following))
        exchange, self._exchange = self._exchange, None
        if exchange is None:
            return ending
        assert self.tool is not None
        if self.tool.effect == "read":
            if not self.request.cancelled.done():
                self._link.cancel(exchange)
            self._link.end_exchange(exchange, Lost("nobody waits for it"))
            return ending
        never = Lost("no answer ever came")
        timer = asyncio.get_running_loop().call_later(_LATE_SECONDS, self._link.end_exchange, exchange, never)
        exchange.answer.add_done_callback(lambda _: timer.cancel())
        return ending._replace(still_running=_late_answer(exchange.answer))


def _late_answer(coming: "asyncio.Future[Message | Lost]") -> Future[Any]:
    """Only a success counts: an error that follows a cancellation may mean no more than "cancelled"."""
    late: Future[Any] = Future()

    def arrived(_: object) -> None:
        answer = Lost("the gateway stopped") if coming.cancelled() else coming.result()
        if isinstance(answer, Lost):
            late.set_exception(ConnectionError(f"the call was given up, and {answer}"))
        elif task := jobs.task_id(answer):
            late.set_exception(ConnectionError(f"the call was given up, and the server then began its task {task}"))
        elif answer.error is not None or answer.result.get("isError") or _is_question(answer):
            late.set_exception(ConnectionError(f"the call was given up, and then: {wording.error_text(answer)}"))
        else:
            late.set_result(answer.result)

    coming.add_done_callback(arrived)
    return late


def _is_question(answer: Message) -> bool:
    return answer.result.get("resultType") == "input_required"
