"""The connection to an MCP server, whatever carries it: requests out, and each answer back to whoever asked."""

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

Outlet = Callable[[Message], bool]
"""Takes a message for the client. False if it can't reach it."""


class Lost(Exception):
    """A request has no answer, and will get none."""

    def __init__(self, why: str, answer: Message | None = None) -> None:
        super().__init__(why)
        self.answer = answer
        """The error that the server gave in its place."""


class NeverLeft(Lost):
    """A request provably never reached the server."""


@dataclass
class Exchange:
    """One request, under an id of our own: clients that share a server all count from 1."""

    request: Message
    client_id: Any
    outlet: Outlet | None
    answer: "asyncio.Future[Message | Lost]"
    schema: Any = None
    """The input schema of the tool that it calls."""
    client_token: Any = None
    token: Any = None
    """For its progress. It differs from the client's if another open request has that one."""


class Tasks:
    """Keeps tasks alive, since the event loop doesn't."""

    def __init__(self) -> None:
        self.running: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        task = asyncio.create_task(work)
        self.running.add(task)
        task.add_done_callback(self.running.discard)
        return task

    async def finish(self, seconds: float) -> None:
        """Cancels what takes longer."""
        if self.running:
            await asyncio.wait(self.running, timeout=seconds)
        for task in self.running:
            task.cancel()
        await asyncio.gather(*self.running, return_exceptions=True)


class Link(ABC):
    def __init__(self) -> None:
        self.on_message: Callable[[Message, Outlet | None], None] = lambda message, outlet: None
        """Gets the server's requests and notifications, each with the outlet of the request that it belongs to."""
        self.ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._ids = count(1)
        self._open: dict[int, Exchange] = {}
        self._by_token: dict[Any, Exchange] = {}

    @abstractmethod
    async def open(self) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    def post(self, message: Message, exchange: Exchange | None = None) -> None:
        """Sends messages in the order given, and never twice."""

    def request(self, message: Message, outlet: Outlet | None = None, schema: Any = None) -> Exchange:
        own_id = next(self._ids)
        answer = asyncio.get_running_loop().create_future()
        exchange = Exchange(message.with_value("id", value=own_id), message.id, outlet, answer, schema)
        self._open[own_id] = exchange
        if is_id(token := message.meta.get("progressToken")):
            exchange.client_token = token
            if token in self._by_token:
                token = f"backstay-{own_id}"
                exchange.request = exchange.request.with_value("params", "_meta", "progressToken", value=token)
            exchange.token, self._by_token[token] = token, exchange
        if self.ended.done():
            self.end_exchange(exchange, NeverLeft(self.ended.result()))
        else:
            self.post(exchange.request, exchange)
        return exchange

    async def ask(self, method: str, params: dict[str, Any], seconds: float) -> Message:
        """A request of our own. Raises `Lost`."""
        exchange = self.request(Message.of(id=0, method=method, params=params))
        overdue = Lost(f"the server did not answer {method} within {seconds:g} s")
        timer = asyncio.get_running_loop().call_later(seconds, self.end_exchange, exchange, overdue)
        answer = await asyncio.shield(exchange.answer)
        timer.cancel()
        if isinstance(answer, Lost):
            raise answer
        return answer

    def cancel(self, exchange: Exchange, notice: Message | None = None) -> None:
        """Asks the server to stop. It may still answer."""
        if not exchange.answer.done():
            notice = notice or Message.of(method=CANCELLED, params={})
            self.post(notice.with_value("params", "requestId", value=exchange.request.id))

    def end_exchange(self, exchange: Exchange, answer: Message | Lost) -> None:
        if self._open.pop(exchange.request.id, None):
            self._by_token.pop(exchange.token, None)
            exchange.answer.set_result(answer)

    def _end(self, why: str) -> None:
        if not self.ended.done():
            self.ended.set_result(why)
        for exchange in list(self._open.values()):
            self.end_exchange(exchange, Lost(why))

    def _received(self, message: Message, within: Exchange | None = None) -> None:
        if message.method is None:
            # Over HTTP, an error with no id answers the request that it came back on.
            if exchange := self._exchange(message.id) or (within if message.id is None else None):
                self.end_exchange(exchange, message)
            return
        if message.method == "notifications/progress":
            token = message.params.get("progressToken")
            within = self._by_token.get(token) if is_id(token) else None
            if within is None:
                return
            message = message.with_value("params", "progressToken", value=within.client_token)
        elif SUBSCRIPTION in message.meta:
            within = self._exchange(message.meta[SUBSCRIPTION])
            if within is None:
                return
            message = message.with_value("params", "_meta", SUBSCRIPTION, value=within.client_id)
        self.on_message(message, within.outlet if within else None)

    def _exchange(self, own_id: Any) -> Exchange | None:
        return self._open.get(own_id) if is_id(own_id) else None
