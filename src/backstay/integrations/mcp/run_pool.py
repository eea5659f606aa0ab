"""The runs that one session holds: its own, and those that its calls name."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from backstay.core.calls import PAUSE_SECONDS
from backstay.core.errors import Refused
from backstay.core.runs import Again
from backstay.engine.chats import SESSION_PREFIX
from backstay.engine.operations import new_id
from backstay.runtime.invoking import ASYNC
from backstay.runtime.session import RunSession
from backstay.runtime.worker import Worker

_MOST_REMEMBERED = 100_000


class PooledRun:
    """One run, entered on first use and again whenever its release may have changed."""

    def __init__(self, worker: Worker, run_id: str, tenant: str | None, again: Again, is_own: bool = False) -> None:
        self.run_id = run_id
        self.tenant = tenant
        self.session: RunSession | None = None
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
    async def held(self) -> AsyncIterator[RunSession]:
        async with self._door:
            # MCP has no word for the end of a turn, and limits such as `repeats` must not last a whole session.
            if self.outdated or (self.is_own and not self._users and time.monotonic() - self.used_at > PAUSE_SECONDS):
                # Entering a run makes whatever it has on the wire unknown, so that goes first.
                await self._empty.wait()
                await self.leave()
            session = self.session = self.session or await self._enter()
            self._users += 1
            self._empty.clear()
        try:
            yield session
        finally:
            self._users -= 1
            self.used_at = time.monotonic()
            if not self._users:
                self._empty.set()

    async def _enter(self) -> RunSession:
        try:
            session = await RunSession.enter(ASYNC, self._worker, self.run_id, self.tenant, self._again)
        except Refused as refusal:
            if not self.is_own or refusal.details:
                raise
            # The run was cancelled or parked. The session outlives it.
            self.run_id = SESSION_PREFIX + new_id()
            session = await RunSession.enter(ASYNC, self._worker, self.run_id, self.tenant, None)
        if self._again == "continue":
            # The client has had these answers. The ledger knows which it hasn't, and those are given again.
            await session.acknowledge(ASYNC, None)
            if session.offline:
                session.offline.after_joining = lambda io: session.acknowledge(io, None)
        self._again = "continue"
        return session

    async def leave(self) -> None:
        session, self.session, self.outdated = self.session, None, False
        if session:
            await session.leave(ASYNC, raised=False, failed=False)

    async def vacate(self) -> None:
        async with self._door:
            await self._empty.wait()
            await self.leave()


class RunPool:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._own: dict[str | None, PooledRun] = {}
        self._named: dict[tuple[str, str | None], PooledRun] = {}
        self._left: dict[tuple[str, str | None], None] = {}

    def own(self, tenant: str | None = None) -> PooledRun:
        if tenant not in self._own:
            self._own[tenant] = PooledRun(self._worker, SESSION_PREFIX + new_id(), tenant, "continue", is_own=True)
        return self._own[tenant]

    def named(self, run_id: str, tenant: str | None, *, is_redelivery: bool = True) -> PooledRun:
        """A session that names a run for the first time is doing its work again, so its calls replay."""
        key = run_id, tenant
        if key not in self._named:
            again: Again = "replay" if is_redelivery and key not in self._left else "continue"
            self._named[key] = PooledRun(self._worker, run_id, tenant, again)
        self._named[key].used_at = time.monotonic()
        return self._named[key]

    def every(self) -> list[PooledRun]:
        return [*self._own.values(), *self._named.values()]

    async def leave_idle(self) -> None:
        """MCP has no word for the end of a run."""
        for key, pooled in list(self._named.items()):
            if pooled.is_free and time.monotonic() - pooled.used_at > PAUSE_SECONDS:
                del self._named[key]
                if pooled.session:
                    self._left[key] = None
                if len(self._left) > _MOST_REMEMBERED:
                    del self._left[next(iter(self._left))]
                await pooled.leave()
