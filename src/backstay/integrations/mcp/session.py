"""One client and one server: tool calls and lists go through Backstay, and all else is relayed."""

import asyncio
from contextlib import suppress
from typing import Any

from backstay.core.errors import BackstayError
from backstay.core.snapshot import Stage
from backstay.engine.gateway import Standing, gateway_standing
from backstay.integrations.mcp.calls import Calls
from backstay.integrations.mcp.link import Link, Lost, Outlet, Tasks, log
from backstay.integrations.mcp.messages import (
    CANCELLED,
    INTERNAL_ERROR,
    RELEASE,
    SUBSCRIPTION,
    TOOLS_CHANGED,
    Message,
    as_object,
    error,
    is_id,
)
from backstay.integrations.mcp.pins import Pins
from backstay.integrations.mcp.request import Request
from backstay.integrations.mcp.runner import Runner
from backstay.integrations.mcp.seats import Seats
from backstay.runtime.holder import Holder
from backstay.runtime.invoking import ASYNC
from backstay.runtime.worker import Worker

MAX_OPEN_REQUESTS = 1000
POLL_SECONDS = 1.0

_ANSWERS_REMEMBERED = 1000
_SECONDS_TO_SETTLE = 5.0
_GREETINGS = ("initialize", "server/discover")
_ACKNOWLEDGED = "notifications/subscriptions/acknowledged"


class Session:
    def __init__(self, worker: Worker, runner: Runner, link: Link, outlet: Outlet, is_shared: bool = False) -> None:
        """`outlet` takes what belongs to no request. `is_shared` is for clients that can't be told apart."""
        self.link = link
        self._backend = worker.backend
        self._outlet = outlet
        self._pins = Pins(link, worker.backend)
        self._seats = Seats(worker)
        self._calls = Calls(worker, runner, link, self._pins, self._seats, is_shared)
        self._tasks = Tasks()
        self.open: set[Request] = set()
        self._by_id: dict[Any, Request] = {}
        self._answered: dict[Any, str] = {}
        """The effects of the latest writes, by request id."""
        self._listeners: set[Request] = set()
        self._has_handshake = False
        self._offered: object = None
        self._standing: Standing | None = None
        self._watching = asyncio.create_task(self._watch())
        link.on_message = self._from_server

    def accept(self, message: Message, outlet: Outlet) -> Request | None:
        if not message.is_request:
            if message.method == CANCELLED:
                self._cancel(message)
            else:
                self.link.post(message)
            return None
        request = Request(message, outlet)
        if len(self.open) >= MAX_OPEN_REQUESTS:
            request.answer(error(None, INTERNAL_ERROR, f"{MAX_OPEN_REQUESTS} requests are open, so this was not sent"))
            return request
        self.open.add(request)
        request.done.add_done_callback(lambda _: self._forget(request))
        self._answered.pop(message.id, None)
        self._by_id[message.id] = request
        if message.method in ("tools/call", "tools/list"):
            self._tasks.start(self._serve(request))
        elif not self._calls.own_tasks.answer(request):
            self._relay(request)
        return request

    def _forget(self, request: Request) -> None:
        self.open.discard(request)
        self._listeners.discard(request)
        key = request.message.id
        if self._by_id.get(key) is request:
            del self._by_id[key]
            if request.effect:
                self._answered[key] = request.effect
                if len(self._answered) > _ANSWERS_REMEMBERED:
                    del self._answered[next(iter(self._answered))]

    def _cancel(self, notice: Message) -> None:
        key = notice.params.get("requestId")
        if not is_id(key):
            return
        request = self._by_id.get(key)
        if request and not request.done.done():
            request.cancel(notice)
        elif effect := request.effect if request else self._answered.pop(key, None):
            # It crossed the answer on the way, so the client has thrown that away.
            self.unheard(effect)

    def unheard(self, effect: str) -> None:
        self._calls.hearing.note(effect, heard=False)
        self._tasks.start(self._record())

    async def _record(self) -> None:
        with suppress(BackstayError):
            await self._calls.hearing.record()

    def _relay(self, request: Request) -> None:
        message = request.message
        if message.method == "subscriptions/listen" and _wants_tools(message):
            self._listeners.add(request)
        exchange = self.link.request(message, request.outlet)

        def answered(future: "asyncio.Future[Message | Lost]") -> None:
            answer = future.result()
            if isinstance(answer, Lost):
                answer = error(None, INTERNAL_ERROR, str(answer))
            request.answer(self._greeting(message, answer) if message.method in _GREETINGS else answer)

        def cancelled(notice: "asyncio.Future[Message | None]") -> None:
            self.link.cancel(exchange, notice.result())
            self.link.end_exchange(exchange, Lost("it was cancelled"))

        exchange.answer.add_done_callback(answered)
        request.cancelled.add_done_callback(cancelled)

    def _greeting(self, asked: Message, answer: Message) -> Message:
        """A release can change the tools, whether or not the server ever does."""
        tools = as_object(answer.result.get("capabilities")).get("tools")
        if not isinstance(tools, dict):
            return answer
        if asked.method == "initialize":
            self._has_handshake = True
            self._pins.announces_changes = tools.get("listChanged") is True
        return answer.with_value("result", "capabilities", "tools", "listChanged", value=True)

    async def _serve(self, request: Request) -> None:
        try:
            await (self._calls.make(request) if request.message.method == "tools/call" else self._list(request))
        except Exception:
            log.exception("%s broke off", request.message.method)
            request.answer(error(None, INTERNAL_ERROR, "Backstay broke off; `backstay effects` shows what was sent"))

    async def _list(self, request: Request) -> None:
        self._pins.follow(request.message)
        try:
            await self._pins.refresh(0)
            await self._follow_releases()
            async with self._seats.own().held() as holder:
                await self._pins.report(holder.release)
        except Lost as lost:
            request.answer(lost.answer or error(None, INTERNAL_ERROR, str(lost)))
            return
        except BackstayError as problem:
            request.answer(error(None, INTERNAL_ERROR, f"Backstay can't list the tools: {problem}"))
            return
        self._calls.show(holder)
        self._offered = tools = self._pins.offered(holder.release)
        rest = self._pins.listing.rest
        meta = as_object(rest.get("_meta")) | {RELEASE: holder.release.id}
        # No cache may outlive a rollback.
        uncached = {"ttlMs": 0, "cacheScope": "private"} if request.message.is_stateless else {}
        request.reply(rest | uncached | {"tools": tools, "_meta": meta})

    def _from_server(self, message: Message, outlet: Outlet | None) -> None:
        if message.method == TOOLS_CHANGED:
            self._pins.changed()
            self._tasks.start(self._poll())
        elif message.method == _ACKNOWLEDGED and any(
            (request.outlet, request.message.id) == (outlet, message.meta.get(SUBSCRIPTION))
            for request in self._listeners
        ):
            message = message.with_value("params", "notifications", "toolsListChanged", value=True)
        (outlet or self._outlet)(message)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            # Shielded, so that closing never leaves a run half entered.
            await asyncio.shield(self._tasks.start(self._poll()))

    async def _poll(self) -> None:
        seat = self._seats.own()
        try:
            await self._calls.hearing.record()
            await self._follow_releases()
            await self._seats.leave_idle()
            if seat.outdated and seat.is_free:
                async with seat.held():
                    pass
            for other in self._seats.every():
                if other.holder:
                    await self._check_tools(other.holder, is_listed=other is seat)
        except (BackstayError, Lost) as problem:
            log.debug("the gateway could not look for changes: %s", problem)

    async def _check_tools(self, holder: Holder, is_listed: bool) -> None:
        release = holder.release
        if not self._pins.listing.tools:
            return
        await self._pins.refresh(POLL_SECONDS / 2 if self._pins.drift(release) else float("inf"))
        await self._pins.report(release)
        if is_listed and self._offered is not None and self._offered != (tools := self._pins.offered(release)):
            self._offered = tools
            self._announce()

    async def _follow_releases(self) -> None:
        standing = await ASYNC.blocking(self._backend.call, gateway_standing)
        before, self._standing = self._standing, standing
        if before and before.epoch == standing.epoch:
            return
        self._pins.recheck()
        self._calls.drop_questions(standing.stages)
        for seat in self._seats.every():
            if seat.holder:
                stage = standing.stages.get(seat.holder.release.id)
                # A named run may finish on a draining release, but a session has no end to drain to.
                seat.outdated |= stage is None or (stage == Stage.DRAINING and seat.is_own)

    def _announce(self) -> None:
        if self._has_handshake:
            self._outlet(Message.of(method=TOOLS_CHANGED))
        for request in self._listeners:
            request.outlet(Message.of(method=TOOLS_CHANGED, params={"_meta": {SUBSCRIPTION: request.message.id}}))

    async def answer_open_requests(self) -> None:
        """The client has hung up, and may already be starting again: whatever it is told now counts as unheard."""
        for request in self.open:
            if request.effect:
                self.unheard(request.effect)
        if waiting := [request.done for request in self.open if request.message.method != "subscriptions/listen"]:
            await asyncio.wait(waiting)

    async def close(self) -> None:
        """A write that is still on the wire becomes UNKNOWN."""
        self._watching.cancel()
        if self.link.ended.done():
            # Each open call is about to be told what became of it.
            await asyncio.wait([*self._tasks.running, self._watching], timeout=_SECONDS_TO_SETTLE)
        for request in list(self.open):
            request.cancel()
        self._calls.stop()
        await self._tasks.finish(_SECONDS_TO_SETTLE)
        await self._record()
        await self.link.close()
        for seat in self._seats.every():
            with suppress(BackstayError):
                await seat.leave()


def _wants_tools(listen: Message) -> bool:
    return as_object(listen.params.get("notifications")).get("toolsListChanged") is True
