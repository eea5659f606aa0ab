"""The tools that a client is offered. They follow promotions and rollbacks, and the client is told when they change."""

from backstay.core.errors import BackstayError, StoreUnavailable
from backstay.core.snapshot import Stage
from backstay.engine.gateway import gateway_standing
from backstay.engine.operations import Backend
from backstay.integrations.mcp.calls import Calls
from backstay.integrations.mcp.link import Lost, Outlet
from backstay.integrations.mcp.messages import (
    INTERNAL_ERROR,
    RELEASE,
    SUBSCRIPTION,
    TOOLS_CHANGED,
    Message,
    as_object,
    error,
)
from backstay.integrations.mcp.pins import Pins
from backstay.integrations.mcp.request import Request
from backstay.integrations.mcp.run_pool import RunPool
from backstay.integrations.mcp.upstream import Definition
from backstay.runtime.invoking import ASYNC
from backstay.runtime.session import RunSession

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
