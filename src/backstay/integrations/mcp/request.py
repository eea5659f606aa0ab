"""A client's request, until it is answered or given up."""

import asyncio
import time
from contextlib import suppress
from typing import Any

from backstay.engine.secrets import Secrets
from backstay.integrations.mcp.link import Outlet
from backstay.integrations.mcp.messages import Message

_secrets = Secrets()


class Request:
    def __init__(self, message: Message, outlet: Outlet) -> None:
        loop = asyncio.get_running_loop()
        self.message = message
        self.outlet = outlet
        self.arrived_at = time.monotonic()
        self.done: asyncio.Future[None] = loop.create_future()
        self.cancelled: asyncio.Future[Message | None] = loop.create_future()
        """With the client's notice, if it sent one."""
        self.effect: str | None = None
        """The write that its answer tells of."""

    def answer(self, message: Message) -> bool:
        """Whether the answer reached the client, as far as we can tell."""
        if self.done.done():
            return False
        self.done.set_result(None)
        return self.outlet(_redacted(message).with_value("id", value=self.message.raw("id")))

    def reply(self, result: dict[str, Any]) -> bool:
        kind = {"resultType": "complete"} if self.message.is_stateless else {}
        return self.answer(Message.of(id=None, result=result | kind))

    def cancel(self, notice: Message | None = None) -> None:
        if not self.done.done():
            self.done.set_result(None)
            self.cancelled.set_result(notice)


def _redacted(answer: Message) -> Message:
    """The answer without secrets, since a model may read it. One that holds none keeps its own bytes."""
    member, value = ("result", answer.result) if answer.error is None else ("error", answer.error)
    with suppress(RecursionError):
        shown = _secrets.error_for_model(value) if answer.is_error else _secrets.for_model(value)
        if shown is not value and shown != value:
            return answer.with_value(member, value=shown)
    return answer
