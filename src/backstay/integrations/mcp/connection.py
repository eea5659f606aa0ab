"""The connection to an MCP server, over any transport. It sends requests, and matches each answer to its request."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from itertools import count
from typing import Any

from backstay.engine.operations import T
from backstay.integrations.mcp.messages import CANCELLED, SUBSCRIPTION, Message, is_id

log = logging.getLogger("backstay")

ToClient = Callable[[Message], bool]
"""Sends a message to the client, and returns False if it can't be delivered."""


class NoAnswer(Exception):
    """A request has no answer, and will get none."""

    def __init__(self, why: str, answer: Message | None = None) -> None:
        super().__init__(why)
        self.answer = answer
        """The error that the server gave in its place."""


class NeverSent(NoAnswer):
    """A request provably never reached the server."""


@dataclass
class ServerRequest:
    """A request to the server. It has an id of our own, since clients that share a server all count from 1."""

    request: Message
    client_id: Any
    to_client: ToClient | None
    answer: "asyncio.Future[Message | NoAnswer]"
    schema: Any = None
    """The input schema of the tool that it calls."""
    client_token: Any = None
    token: Any = None
    """The progress token that the server was given. It differs from the client's if another open request has that."""


class BackgroundTasks:
    """Keeps references to running tasks, since the event loop doesn't."""

    def __init__(self) -> None:
        self.running: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        """Runs the coroutine in a new task."""
        task = asyncio.create_task(work)
        self.running.add(task)
        task.add_done_callback(self.running.discard)
        return task

    async def finish(self, seconds: float) -> None:
        """Waits this long for the tasks, and cancels those that are still running."""
        if self.running:
            await asyncio.wait(self.running, timeout=seconds)
        for task in self.running:
            task.cancel()
        await asyncio.gather(*self.running, return_exceptions=True)


class ServerConnection(ABC):
    """What every transport shares. `ended` gives the reason once the server can no longer be used."""

    def __init__(self) -> None:
        self.on_message: Callable[[Message, ToClient | None], None] = lambda message, to_client: None
        """It gets the server's requests and notifications, each with the way to the client of the related request."""
        self.ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._ids = count(1)
        self._open: dict[int, ServerRequest] = {}
        self._by_token: dict[Any, ServerRequest] = {}

    @abstractmethod
    async def open(self) -> None:
        """Starts or reaches the server."""

    @abstractmethod
    async def close(self) -> None:
        """Ends the connection, and with it every open request."""

    @abstractmethod
    def post(self, message: Message, pending: ServerRequest | None = None) -> None:
        """Sends a message, after those that were posted before it, and never twice."""

    def request(self, message: Message, to_client: ToClient | None = None, schema: Any = None) -> ServerRequest:
        """Sends a request under a new id. The messages that relate to it go to `to_client`."""
        own_id = next(self._ids)
        answer = asyncio.get_running_loop().create_future()
        pending = ServerRequest(message.with_value("id", value=own_id), message.id, to_client, answer, schema)
        self._open[own_id] = pending
        if is_id(token := message.meta.get("progressToken")):
            pending.client_token = token
            if token in self._by_token:
                token = f"backstay-{own_id}"
                pending.request = pending.request.with_value("params", "_meta", "progressToken", value=token)
            pending.token, self._by_token[token] = token, pending
        if self.ended.done():
            self.finish(pending, NeverSent(self.ended.result()))
        else:
            self.post(pending.request, pending)
        return pending

    async def ask(self, method: str, params: dict[str, Any], seconds: float) -> Message:
        """Sends a request of the gateway's own, and returns its answer. Raises `NoAnswer`."""
        pending = self.request(Message.of(id=0, method=method, params=params))
        overdue = NoAnswer(f"the server did not answer {method} within {seconds:g} s")
        timer = asyncio.get_running_loop().call_later(seconds, self.finish, pending, overdue)
        answer = await asyncio.shield(pending.answer)
        timer.cancel()
        if isinstance(answer, NoAnswer):
            raise answer
        return answer

    def cancel(self, pending: ServerRequest, notice: Message | None = None) -> None:
        """Asks the server to stop. It may still answer."""
        if not pending.answer.done():
            notice = notice or Message.of(method=CANCELLED, params={})
            self.post(notice.with_value("params", "requestId", value=pending.request.id))

    def finish(self, pending: ServerRequest, answer: Message | NoAnswer) -> None:
        """Gives a request its answer, unless it has one."""
        if self._open.pop(pending.request.id, None):
            self._by_token.pop(pending.token, None)
            pending.answer.set_result(answer)

    def _end(self, why: str) -> None:
        if not self.ended.done():
            self.ended.set_result(why)
        for pending in list(self._open.values()):
            self.finish(pending, NoAnswer(why))

    def _received(self, message: Message, related: ServerRequest | None = None) -> None:
        if message.method is None:
            # Over HTTP, an error with no id answers the request that it came back on.
            if pending := self._pending(message.id) or (related if message.id is None else None):
                self.finish(pending, message)
            return
        if message.method == "notifications/progress":
            token = message.params.get("progressToken")
            related = self._by_token.get(token) if is_id(token) else None
            if related is None:
                return
            message = message.with_value("params", "progressToken", value=related.client_token)
        elif SUBSCRIPTION in message.meta:
            related = self._pending(message.meta[SUBSCRIPTION])
            if related is None:
                return
            message = message.with_value("params", "_meta", SUBSCRIPTION, value=related.client_id)
        self.on_message(message, related.to_client if related else None)

    def _pending(self, own_id: Any) -> ServerRequest | None:
        return self._open.get(own_id) if is_id(own_id) else None
