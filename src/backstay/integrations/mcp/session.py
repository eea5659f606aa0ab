"""A session joins one client to one server. Tool calls and lists go through Backstay, and all else is relayed."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from backstay.core.errors import BackstayError, StoreUnavailable
from backstay.core.snapshot import Stage
from backstay.engine.chats import gateway_standing
from backstay.engine.operations import Backend
from backstay.integrations.mcp.calls import Calls
from backstay.integrations.mcp.connection import Link, Lost, Outlet, Tasks, log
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
from backstay.integrations.mcp.replies import Request
from backstay.integrations.mcp.run_pool import RunPool
from backstay.integrations.mcp.server_tools import Pins
from backstay.integrations.mcp.upstream import Definition
from backstay.runtime.invoking import ASYNC
from backstay.runtime.session import RunSession
from backstay.runtime.worker import Worker

POLL_SECONDS = 1.0


class Offer:
    def __init__(self, backend: Backend, pins: Pins, run_pool: RunPool, calls: Calls, outlet: Outlet) -> None:
        self._backend = backend
        self._pins = pins
        self._run_pool = run_pool
        self._calls = calls
        self._outlet = outlet
        self._listeners: set[Request] = set()
        self._has_handshake = False
        self._offered: list[Definition] | None = None
        self._epoch: int | None = None

    def greeting(self, asked: Message, answer: Message) -> Message:
        """A release can change the tools, whether or not the server ever does."""
        tools = as_object(answer.result.get("capabilities")).get("tools")
        if not isinstance(tools, dict):
            return answer
        if asked.method == "initialize":
            self._has_handshake = True
            self._pins.announces_changes = tools.get("listChanged") is True
        return answer.with_value("result", "capabilities", "tools", "listChanged", value=True)

    def subscribe(self, listen: Request) -> None:
        """With no handshake, a client hears of changes only on a request that it keeps open."""
        if as_object(listen.message.params.get("notifications")).get("toolsListChanged") is True:
            self._listeners.add(listen)
            listen.done.add_done_callback(lambda _: self._listeners.discard(listen))

    def acknowledgement(self, notice: Message, outlet: Outlet | None) -> Message:
        """The server's, with our own promise to announce changes."""
        subscription = outlet, notice.meta.get(SUBSCRIPTION)
        if any((listen.outlet, listen.message.id) == subscription for listen in self._listeners):
            return notice.with_value("params", "notifications", "toolsListChanged", value=True)
        return notice

    async def answer(self, request: Request) -> None:
        """Answers `tools/list`."""
        self._pins.follow(request.message)
        try:
            await self._pins.refresh(0)
            await self._follow_releases()
            async with self._run_pool.own().held() as session:
                await self._pins.report(session.release)
        except Lost as lost:
            request.answer(lost.answer or error(None, INTERNAL_ERROR, str(lost)))
            return
        except BackstayError as problem:
            request.answer(error(None, INTERNAL_ERROR, f"Backstay can't list the tools: {problem}"))
            return
        self._calls.show(session)
        self._offered = tools = self._pins.offered(session.release)
        rest = self._pins.listing.rest
        meta = as_object(rest.get("_meta")) | {RELEASE: session.release.id}
        # No cache may outlive a rollback.
        uncached = {"ttlMs": 0, "cacheScope": "private"} if request.message.is_stateless else {}
        request.reply(rest | uncached | {"tools": tools, "_meta": meta})

    async def look_for_changes(self) -> None:
        """Raises `BackstayError` or `Lost`."""
        own = self._run_pool.own()
        await self._follow_releases()
        await self._run_pool.leave_idle()
        if own.outdated and own.is_free:
            async with own.held():
                pass  # It is now under the active release.
        for pooled in self._run_pool.every():
            if pooled.session:
                await self._check_tools(pooled.session, is_listed=pooled is own)

    async def _check_tools(self, session: RunSession, is_listed: bool) -> None:
        release = session.release
        if not self._pins.listing.tools:
            return
        await self._pins.refresh(POLL_SECONDS / 2 if self._pins.drift(release) else float("inf"))
        await self._pins.report(release)
        if is_listed and self._offered is not None and self._offered != (tools := self._pins.offered(release)):
            self._offered = tools
            self._announce()

    async def _follow_releases(self) -> None:
        try:
            standing = await ASYNC.blocking(self._backend.call, gateway_standing)
        except StoreUnavailable:
            return  # Each run goes on under the release that it has.
        if standing.epoch == self._epoch:
            return
        self._epoch = standing.epoch
        self._pins.recheck()
        self._calls.drop_questions(standing.stages)
        for pooled in self._run_pool.every():
            if pooled.session:
                stage = standing.stages.get(pooled.session.release.id)
                # A named run may finish on a draining release, but a session has no end to drain to.
                pooled.outdated |= stage is None or (stage in (Stage.DRAINING, Stage.OUTGOING) and pooled.is_own)

    def _announce(self) -> None:
        if self._has_handshake:
            self._outlet(Message.of(method=TOOLS_CHANGED))
        for request in self._listeners:
            request.outlet(Message.of(method=TOOLS_CHANGED, params={"_meta": {SUBSCRIPTION: request.message.id}}))


MAX_OPEN_REQUESTS = 1000

_ANSWERS_REMEMBERED = 1000
_SECONDS_TO_SETTLE = 5.0
_GREETINGS = ("initialize", "server/discover")
_LISTEN = "subscriptions/listen"
_ACKNOWLEDGED = "notifications/subscriptions/acknowledged"


class Session:
    def __init__(self, worker: Worker, link: Link, outlet: Outlet, is_shared: bool = False) -> None:
        """`outlet` takes what belongs to no request. `is_shared` is for clients that can't be told apart."""
        self.link = link
        self._outlet = outlet
        self._pins = Pins(link, worker.store)
        self._run_pool = RunPool(worker)
        self._calls = Calls(worker, link, self._pins, self._run_pool, is_shared)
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


def submit(session: Session, sent: Message | list[Message], write: Callable[[bytes], bool]) -> list[Request]:
    """Each message of a batch is served as if it had come alone, and the answers go back together."""
    if isinstance(sent, Message):
        request = session.accept(sent, lambda message: write(message.line()))
        return [request] if request else []
    answers: list[bytes] = []

    def gather(message: Message) -> bool:
        if message.method is not None:
            return write(message.line())
        answers.append(message.line())
        return True

    def flush(_: object) -> None:
        if answers and all(request.done.done() for request in requests):
            if not write(b"[" + b",".join(answers) + b"]"):
                for effect in filter(None, (request.effect for request in requests)):
                    session.note_undelivered(effect)
            answers.clear()

    requests = [request for message in sent if (request := session.accept(message, gather))]
    for request in requests:
        request.done.add_done_callback(flush)
    return requests
