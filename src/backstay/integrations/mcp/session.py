"""A session joins one client to one server. Tool calls and lists go through Backstay, and all else is relayed."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from backstay.core.errors import BackstayError, StoreUnavailable
from backstay.core.snapshot import Stage
from backstay.engine.chats import gateway_standing
from backstay.engine.operations import Backend
from backstay.integrations.mcp.calls import ToolCalls
from backstay.integrations.mcp.connection import BackgroundTasks, NoAnswer, ServerConnection, ToClient, log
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
from backstay.integrations.mcp.replies import ClientRequest
from backstay.integrations.mcp.run_pool import RunPool
from backstay.integrations.mcp.server_tools import ServerTools
from backstay.integrations.mcp.upstream import ToolDefinition
from backstay.runtime.invoking import ASYNC
from backstay.runtime.session import RunSession
from backstay.runtime.worker import Worker

_POLL_SECONDS = 1.0
_MOST_OPEN_REQUESTS = 1000
_ANSWERS_REMEMBERED = 1000
_SECONDS_TO_SETTLE = 5.0
_GREETINGS = ("initialize", "server/discover")
_LISTEN = "subscriptions/listen"
_ACKNOWLEDGED = "notifications/subscriptions/acknowledged"


class _OfferedTools:
    """The tools that a client is offered. They follow promotions and rollbacks, and the client is told of changes."""

    def __init__(
        self, backend: Backend, server_tools: ServerTools, run_pool: RunPool, calls: ToolCalls, to_client: ToClient
    ) -> None:
        self._backend = backend
        self._server_tools = server_tools
        self._run_pool = run_pool
        self._calls = calls
        self._to_client = to_client
        self._listeners: set[ClientRequest] = set()
        self._has_handshake = False
        self._offered: list[ToolDefinition] | None = None
        self._epoch: int | None = None

    def greeting(self, asked: Message, answer: Message) -> Message:
        """Adds `listChanged` to the server's capabilities, since a release can change the tools by itself."""
        tools = as_object(answer.result.get("capabilities")).get("tools")
        if not isinstance(tools, dict):
            return answer
        if asked.method == "initialize":
            self._has_handshake = True
            self._server_tools.announces_changes = tools.get("listChanged") is True
        return answer.with_value("result", "capabilities", "tools", "listChanged", value=True)

    def subscribe(self, listen: ClientRequest) -> None:
        """Keeps a request to listen. A client with no handshake hears of changes only on such a request."""
        if as_object(listen.message.params.get("notifications")).get("toolsListChanged") is True:
            self._listeners.add(listen)
            listen.done.add_done_callback(lambda _: self._listeners.discard(listen))

    def acknowledgement(self, notice: Message, to_client: ToClient | None) -> Message:
        """Adds the gateway's own promise to announce changes to the server's acknowledgement of a subscription."""
        subscription = to_client, notice.meta.get(SUBSCRIPTION)
        if any((listen.to_client, listen.message.id) == subscription for listen in self._listeners):
            return notice.with_value("params", "notifications", "toolsListChanged", value=True)
        return notice

    async def answer(self, request: ClientRequest) -> None:
        """Answers `tools/list`."""
        self._server_tools.speak_like(request.message)
        try:
            await self._server_tools.refresh(0)
            await self._follow_releases()
            async with self._run_pool.own().held() as session:
                await self._server_tools.report(session.release)
        except NoAnswer as lost:
            request.answer(lost.answer or error(None, INTERNAL_ERROR, str(lost)))
            return
        except BackstayError as problem:
            request.answer(error(None, INTERNAL_ERROR, f"Backstay can't list the tools: {problem}"))
            return
        self._calls.note_listed(session)
        self._offered = tools = self._server_tools.offered(session.release)
        rest = self._server_tools.listing.rest
        meta = as_object(rest.get("_meta")) | {RELEASE: session.release.id}
        # No cache may outlive a rollback.
        uncached = {"ttlMs": 0, "cacheScope": "private"} if request.message.is_stateless else {}
        request.reply(rest | uncached | {"tools": tools, "_meta": meta})

    async def look_for_changes(self) -> None:
        """Follows changes of release and of the server's tools. Raises `BackstayError` or `NoAnswer`."""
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
        if not self._server_tools.listing.tools:
            return
        await self._server_tools.refresh(_POLL_SECONDS / 2 if self._server_tools.drift(release) else float("inf"))
        await self._server_tools.report(release)
        if is_listed and self._offered is not None and self._offered != (tools := self._server_tools.offered(release)):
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
        self._server_tools.recheck()
        self._calls.drop_questions(standing.stages)
        for pooled in self._run_pool.every():
            if pooled.session:
                stage = standing.stages.get(pooled.session.release.id)
                # A named run may finish on a draining release, but a session has no end to drain to.
                pooled.outdated |= stage is None or (stage in (Stage.DRAINING, Stage.OUTGOING) and pooled.is_own)

    def _announce(self) -> None:
        if self._has_handshake:
            self._to_client(Message.of(method=TOOLS_CHANGED))
        for request in self._listeners:
            request.to_client(Message.of(method=TOOLS_CHANGED, params={"_meta": {SUBSCRIPTION: request.message.id}}))


class GatewaySession:
    """One client's requests, its runs and its connection to the server."""

    def __init__(
        self, worker: Worker, connection: ServerConnection, to_client: ToClient, is_shared: bool = False
    ) -> None:
        """`to_client` takes the messages that belong to no request. `is_shared` is for clients that look alike."""
        self._connection = connection
        self._to_client = to_client
        self._server_tools = ServerTools(connection, worker.store)
        self._run_pool = RunPool(worker)
        self._calls = ToolCalls(worker, connection, self._server_tools, self._run_pool, is_shared)
        self._offered_tools = _OfferedTools(worker.store, self._server_tools, self._run_pool, self._calls, to_client)
        self._tasks = BackgroundTasks()
        self.open: set[ClientRequest] = set()
        self._by_id: dict[Any, ClientRequest] = {}
        self._answered: dict[Any, str] = {}
        """The effects of the latest writes, by request id."""
        self._watching = asyncio.create_task(self._watch())
        connection.on_message = self._from_server

    def submit(self, sent: Message | list[Message], write: Callable[[bytes], bool]) -> list[ClientRequest]:
        """Takes a message or a batch from the client, and returns the requests in it.

        Each message of a batch is served as if it had come alone, and the answers go back together.
        """
        if isinstance(sent, Message):
            request = self._accept(sent, lambda message: write(message.line()))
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
                        self.note_undelivered(effect)
                answers.clear()

        requests = [request for message in sent if (request := self._accept(message, gather))]
        for request in requests:
            request.done.add_done_callback(flush)
        return requests

    def _accept(self, message: Message, to_client: ToClient) -> ClientRequest | None:
        if not message.is_request:
            if message.method == CANCELLED:
                self._cancel(message)
            else:
                self._connection.post(message)
            return None
        request = ClientRequest(message, to_client)
        if len(self.open) >= _MOST_OPEN_REQUESTS:
            request.answer(
                error(None, INTERNAL_ERROR, f"{_MOST_OPEN_REQUESTS} requests are open, so this was not sent")
            )
            return request
        self.open.add(request)
        request.done.add_done_callback(lambda _: self._forget(request))
        self._answered.pop(message.id, None)
        self._by_id[message.id] = request
        if message.method in ("tools/call", "tools/list"):
            self._tasks.start(self._serve(request))
        elif not self._calls.gateway_tasks.answer(request):
            self._relay(request)
        return request

    def _forget(self, request: ClientRequest) -> None:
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
            # The cancellation crossed the answer on its way, so the client has thrown the answer away.
            self.note_undelivered(effect)

    def note_undelivered(self, effect: str) -> None:
        """Records that the client never got this write's answer."""
        self._calls.delivery_acks.note(effect, delivered=False)
        self._tasks.start(self._record())

    async def _record(self) -> None:
        with suppress(BackstayError):
            await self._calls.delivery_acks.record()

    def _relay(self, request: ClientRequest) -> None:
        message = request.message
        if message.method == _LISTEN:
            self._offered_tools.subscribe(request)
        pending = self._connection.request(message, request.to_client)

        def answered(future: "asyncio.Future[Message | NoAnswer]") -> None:
            answer = future.result()
            if isinstance(answer, NoAnswer):
                answer = error(None, INTERNAL_ERROR, str(answer))
            request.answer(self._offered_tools.greeting(message, answer) if message.method in _GREETINGS else answer)

        def cancelled(notice: "asyncio.Future[Message | None]") -> None:
            self._connection.cancel(pending, notice.result())
            self._connection.finish(pending, NoAnswer("it was cancelled"))

        pending.answer.add_done_callback(answered)
        request.cancelled.add_done_callback(cancelled)

    async def _serve(self, request: ClientRequest) -> None:
        serve = self._calls.make if request.message.method == "tools/call" else self._offered_tools.answer
        try:
            await serve(request)
        except Exception:
            log.exception("%s broke off", request.message.method)
            request.answer(error(None, INTERNAL_ERROR, "Backstay broke off; `backstay effects` shows what was sent"))

    def _from_server(self, message: Message, to_client: ToClient | None) -> None:
        if message.method == TOOLS_CHANGED:
            self._server_tools.note_change()
            self._tasks.start(self._poll())
        elif message.method == _ACKNOWLEDGED:
            message = self._offered_tools.acknowledgement(message, to_client)
        (to_client or self._to_client)(message)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            # Shielded, so that closing never leaves a run half entered.
            await asyncio.shield(self._tasks.start(self._poll()))

    async def _poll(self) -> None:
        try:
            await self._calls.delivery_acks.record()
            await self._offered_tools.look_for_changes()
        except (BackstayError, NoAnswer) as problem:
            log.debug("the gateway could not look for changes: %s", problem)

    async def answer_open_requests(self) -> None:
        """Lets the open requests end after a hang-up. The client may be restarting, so each counts as undelivered."""
        for request in self.open:
            if request.effect:
                self.note_undelivered(request.effect)
        if waiting := [request.done for request in self.open if request.message.method != _LISTEN]:
            await asyncio.wait(waiting)

    async def close(self) -> None:
        """Ends the session, its server connection and its runs. A write that is still in flight becomes UNKNOWN."""
        self._watching.cancel()
        if self._connection.ended.done():
            # Each open call is about to be told what became of it.
            await asyncio.wait([*self._tasks.running, self._watching], timeout=_SECONDS_TO_SETTLE)
        for request in list(self.open):
            request.cancel()
        self._calls.stop()
        await self._tasks.finish(_SECONDS_TO_SETTLE)
        await self._record()
        await self._connection.close()
        for pooled in self._run_pool.every():
            with suppress(BackstayError):
                await pooled.leave()
