"""One client and one server: tool calls and lists go through Backstay, and all else is relayed."""

import asyncio
from contextlib import suppress
from typing import Any

from backstay.core.errors import BackstayError
from backstay.integrations.mcp.calls import Calls
from backstay.integrations.mcp.link import Link, Lost, Outlet, Tasks, log
from backstay.integrations.mcp.messages import CANCELLED, INTERNAL_ERROR, TOOLS_CHANGED, Message, error, is_id
from backstay.integrations.mcp.offer import POLL_SECONDS, Offer
from backstay.integrations.mcp.pins import Pins
from backstay.integrations.mcp.request import Request
from backstay.integrations.mcp.run_pool import RunPool
from backstay.integrations.mcp.runner import Runner
from backstay.runtime.worker import Worker

MAX_OPEN_REQUESTS = 1000

_ANSWERS_REMEMBERED = 1000
_SECONDS_TO_SETTLE = 5.0
_GREETINGS = ("initialize", "server/discover")
_LISTEN = "subscriptions/listen"
_ACKNOWLEDGED = "notifications/subscriptions/acknowledged"


class Session:
    def __init__(self, worker: Worker, runner: Runner, link: Link, outlet: Outlet, is_shared: bool = False) -> None:
        """`outlet` takes what belongs to no request. `is_shared` is for clients that can't be told apart."""
        self.link = link
        self._outlet = outlet
        self._pins = Pins(link, worker.store)
        self._run_pool = RunPool(worker)
        self._calls = Calls(worker, runner, link, self._pins, self._run_pool, is_shared)
        self._offer = Offer(worker.store, self._pins, self._run_pool, self._calls, outlet)
        self._tasks = Tasks()
        self.open: set[Request] = set()
        self._by_id: dict[Any, Request] = {}
        self._answered: dict[Any, str] = {}
        """The effects of the latest writes, by request id."""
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
            self.note_undelivered(effect)

    def note_undelivered(self, effect: str) -> None:
        self._calls.delivery_acks.note(effect, delivered=False)
        self._tasks.start(self._record())

    async def _record(self) -> None:
        with suppress(BackstayError):
            await self._calls.delivery_acks.record()

    def _relay(self, request: Request) -> None:
        message = request.message
        if message.method == _LISTEN:
            self._offer.subscribe(request)
        exchange = self.link.request(message, request.outlet)

        def answered(future: "asyncio.Future[Message | Lost]") -> None:
            answer = future.result()
            if isinstance(answer, Lost):
                answer = error(None, INTERNAL_ERROR, str(answer))
            request.answer(self._offer.greeting(message, answer) if message.method in _GREETINGS else answer)

        def cancelled(notice: "asyncio.Future[Message | None]") -> None:
            self.link.cancel(exchange, notice.result())
            self.link.end_exchange(exchange, Lost("it was cancelled"))

        exchange.answer.add_done_callback(answered)
        request.cancelled.add_done_callback(cancelled)

    async def _serve(self, request: Request) -> None:
        serve = self._calls.make if request.message.method == "tools/call" else self._offer.answer
        try:
            await serve(request)
        except Exception:
            log.exception("%s broke off", request.message.method)
            request.answer(error(None, INTERNAL_ERROR, "Backstay broke off; `backstay effects` shows what was sent"))

    def _from_server(self, message: Message, outlet: Outlet | None) -> None:
        if message.method == TOOLS_CHANGED:
            self._pins.changed()
            self._tasks.start(self._poll())
        elif message.method == _ACKNOWLEDGED:
            message = self._offer.acknowledgement(message, outlet)
        (outlet or self._outlet)(message)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            # Shielded, so that closing never leaves a run half entered.
            await asyncio.shield(self._tasks.start(self._poll()))

    async def _poll(self) -> None:
        try:
            await self._calls.delivery_acks.record()
            await self._offer.look_for_changes()
        except (BackstayError, Lost) as problem:
            log.debug("the gateway could not look for changes: %s", problem)

    async def answer_open_requests(self) -> None:
        """The client has hung up, and may already be starting again: whatever it is told now counts as undelivered."""
        for request in self.open:
            if request.effect:
                self.note_undelivered(request.effect)
        if waiting := [request.done for request in self.open if request.message.method != _LISTEN]:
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
        for pooled in self._run_pool.every():
            with suppress(BackstayError):
                await pooled.leave()
