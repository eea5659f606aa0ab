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
        self._entering = asyncio.Lock()
        self._users = 0
        self._empty = asyncio.Event()
        self._empty.set()

    @property
    def is_free(self) -> bool:
        """Whether no call is using the run, or entering it."""
        return not self._users and not self._entering.locked()

    @asynccontextmanager
    async def held(self) -> AsyncIterator[RunSession]:
        """Gives the run's session for one call, entering the run first if need be."""
        async with self._entering:
            # A pause ends the turn. MCP has no message for that, and `repeats` must not count a whole session.
            if self.outdated or (self.is_own and not self._users and time.monotonic() - self.used_at > PAUSE_SECONDS):
                # Entering a run makes its calls in flight unknown, so wait for them first.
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
        """Leaves the run at once. The next call enters it again."""
        session, self.session, self.outdated = self.session, None, False
        if session:
            await session.leave(ASYNC, raised=False, failed=False)

    async def vacate(self) -> None:
        """Leaves the run once its calls have ended."""
        async with self._entering:
            await self._empty.wait()
            await self.leave()


class RunPool:
    """Makes each of a session's runs on first use, and keeps it."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._own: dict[str | None, PooledRun] = {}
        self._named: dict[tuple[str, str | None], PooledRun] = {}
        self._left: dict[tuple[str, str | None], None] = {}

    def own(self, tenant: str | None = None) -> PooledRun:
        """Returns the run for this tenant's calls that name none."""
        if tenant not in self._own:
            self._own[tenant] = PooledRun(self._worker, SESSION_PREFIX + new_id(), tenant, "continue", is_own=True)
        return self._own[tenant]

    def named(self, run_id: str, tenant: str | None, *, is_redelivery: bool = True) -> PooledRun:
        """Returns the run that a call names. A session that names it for the first time replays its earlier calls."""
        key = run_id, tenant
        if key not in self._named:
            again: Again = "replay" if is_redelivery and key not in self._left else "continue"
            self._named[key] = PooledRun(self._worker, run_id, tenant, again)
        self._named[key].used_at = time.monotonic()
        return self._named[key]

    def every(self) -> list[PooledRun]:
        """Returns all the runs, entered or not."""
        return [*self._own.values(), *self._named.values()]

    async def leave_idle(self) -> None:
        """Leaves the named runs that are idle, since MCP has no message for the end of a run."""
        for key, pooled in list(self._named.items()):
            if pooled.is_free and time.monotonic() - pooled.used_at > PAUSE_SECONDS:
                del self._named[key]
                if pooled.session:
                    self._left[key] = None
                if len(self._left) > _MOST_REMEMBERED:
                    del self._left[next(iter(self._left))]
                await pooled.leave()
