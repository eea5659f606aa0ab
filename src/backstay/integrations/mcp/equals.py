"""Equal writes go one at a time: the second is a repeat only if the first one's answer was delivered."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from backstay.core.release import Tool
from backstay.core.shapes import digest_of, shape_of
from backstay.core.values import checked_name
from backstay.integrations.mcp.carrier import Carrier
from backstay.integrations.mcp.messages import CONTEXT, RUN, TENANT, Message

_TOGETHER_SECONDS = 0.25
"""Equal calls that arrive closer than this were made side by side, and neither waited for the other's answer."""


class Identity(NamedTuple):
    """What makes two calls equal."""

    tool: str
    digest: str
    """Of the arguments, in their normal form if the tool is known, and of the context."""
    tenant: str | None
    run: str | None
    """If the call names one."""

    @classmethod
    def of(cls, call: Message, tool: Tool | None) -> "Identity":
        args, digest = call.params.get("arguments") or {}, ""
        # Arguments with no digest are refused by the fence, which says why.
        with suppress(ValueError, RecursionError):
            if tool and isinstance(args, dict):
                shape = shape_of(tool.schema)
                args = shape.identity(shape.converted(args))
            digest = digest_of([args, call.meta.get(CONTEXT)])
        tenant, run = call.meta.get(TENANT), call.meta.get(RUN)
        return cls(
            call.params["name"],
            digest,
            None if tenant is None else checked_name(tenant, TENANT),
            None if run is None else checked_name(run, RUN),
        )


class Queues:
    def __init__(self, is_shared: bool) -> None:
        self._is_shared = is_shared
        self._queues: dict[Identity, dict[Carrier, asyncio.Event]] = {}
        """In order of arrival, each with what tells it that it is first."""

    def first(self, identity: Identity) -> Carrier | None:
        return next(iter(self._queues.get(identity, ())), None)

    def __iter__(self) -> Iterator[Carrier]:
        return (carrier for queue in self._queues.values() for carrier in queue)

    async def wait_for_turn(self, identity: Identity, carrier: Carrier) -> None:
        queue = self._queues.setdefault(identity, {})
        for earlier in queue:
            if earlier.stutter or earlier.request.done.done():
                continue
            # Where clients share a session, each that still waits has a connection open, so it has not given up.
            if self._is_shared or carrier.request.arrived_at - earlier.request.arrived_at <= _TOGETHER_SECONDS:
                carrier.stutter = True
            else:
                earlier.asked_again = True
        queue[carrier] = is_first = asyncio.Event()
        if len(queue) > 1:
            await is_first.wait()

    def leave(self, identity: Identity, carrier: Carrier) -> None:
        queue = self._queues[identity]
        del queue[carrier]
        if queue:
            next(iter(queue.values())).set()
        else:
            del self._queues[identity]
