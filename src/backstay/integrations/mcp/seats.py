"""The runs that one session holds: its own, and those that its calls name."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from backstay.core.errors import Refused
from backstay.core.runs import Again
from backstay.engine.gateway import SESSION_PREFIX
from backstay.engine.ids import new_id
from backstay.runtime.holder import Holder
from backstay.runtime.invoking import ASYNC
from backstay.runtime.worker import Worker

_IDLE_SECONDS = 60.0
_MOST_REMEMBERED = 100_000


class Seat:
    """One run, entered on first use and again whenever its release may have changed."""

    def __init__(self, worker: Worker, run_id: str, tenant: str | None, again: Again, is_own: bool = False) -> None:
        self.run_id = run_id
        self.tenant = tenant
        self.holder: Holder | None = None
        self.outdated = False
        self.used_at = time.monotonic()
        self._worker = worker
        self._again = again
        self.is_own = is_own
        self._door = asyncio.Lock()
        self._users = 0
        self._empty = asyncio.Event()
        self._empty.set()

    @property
    def is_free(self) -> bool:
        return not self._users and not self._door.locked()

    @asynccontextmanager
    async def held(self) -> AsyncIterator[Holder]:
        async with self._door:
            if self.outdated:
                # Entering a run makes whatever it has on the wire unknown, so that goes first.
                await self._empty.wait()
                await self.leave()
            holder = self.holder = self.holder or await self._enter()
            self._users += 1
            self._empty.clear()
        try:
            yield holder
        finally:
            self._users -= 1
            self.used_at = time.monotonic()
            if not self._users:
                self._empty.set()

    async def _enter(self) -> Holder:
        try:
            holder = await Holder.enter(ASYNC, self._worker, self.run_id, self.tenant, self._again)
        except Refused as refusal:
            if not self.is_own or refusal.details:
                raise
            # The run was cancelled or parked. The session outlives it.
            self.run_id = SESSION_PREFIX + new_id()
            holder = await Holder.enter(ASYNC, self._worker, self.run_id, self.tenant, None)
        if self._again == "continue":
            # The client has had these answers. The ledger knows which it hasn't, and those are given again.
            await holder.acknowledge(ASYNC, None)
        self._again = "continue"
        return holder

    async def leave(self) -> None:
        holder, self.holder, self.outdated = self.holder, None, False
        if holder:
            await holder.leave(ASYNC, raised=False, failed=False)

    async def vacate(self) -> None:
        async with self._door:
            await self._empty.wait()
            await self.leave()


class Seats:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._own: dict[str | None, Seat] = {}
        self._named: dict[tuple[str, str | None], Seat] = {}
        self._left: dict[tuple[str, str | None], None] = {}

    def own(self, tenant: str | None = None) -> Seat:
        if tenant not in self._own:
            self._own[tenant] = Seat(self._worker, SESSION_PREFIX + new_id(), tenant, "continue", is_own=True)
        return self._own[tenant]

    def named(self, run_id: str, tenant: str | None, *, is_redelivery: bool = True) -> Seat:
        """A session that names a run for the first time is doing its work again, so its calls replay."""
        key = run_id, tenant
        if key not in self._named:
            again: Again = "replay" if is_redelivery and key not in self._left else "continue"
            self._named[key] = Seat(self._worker, run_id, tenant, again)
        self._named[key].used_at = time.monotonic()
        return self._named[key]

    def every(self) -> list[Seat]:
        return [*self._own.values(), *self._named.values()]

    async def leave_idle(self) -> None:
        """MCP has no word for the end of a run."""
        for key, seat in list(self._named.items()):
            if seat.is_free and time.monotonic() - seat.used_at > _IDLE_SECONDS:
                del self._named[key]
                if seat.holder:
                    self._left[key] = None
                if len(self._left) > _MOST_REMEMBERED:
                    del self._left[next(iter(self._left))]
                await seat.leave()
