"""Running a release's code from the console: which code may run, and compensations that outlast their request."""

import threading
import time
from collections.abc import Awaitable, Generator
from contextlib import closing, suppress
from typing import Any

from backstay.control.compensation.procedure import CompensationProgress
from backstay.control.status import history
from backstay.control.tokens import Token
from backstay.core.errors import BackstayError, Refused, StoreUnavailable
from backstay.core.release import Release
from backstay.core.values import note
from backstay.engine.operations import Context, HotOperation, Io, Operation, P, RequestT, T, new_id
from backstay.engine.releases import get_bundle, get_release
from backstay.server.access import Access, CheckedBackend
from backstay.server.console.sessions import valid_token
from backstay.server.monitoring import log
from backstay.store import console
from backstay.store.console import Job, JobState

_ELSEWHERE = "Use the `backstay` command for this, on a machine of your own."
_HELD_SECONDS = 10.0
"""A job whose replica has not renewed it for this long counts as interrupted."""
_MOST_AT_ONCE = 8
_STOPPING_SECONDS = 15.0
Steps = Generator[CompensationProgress, None, None]


class PromotedCode:
    """A backend that refuses to return the bundle of a release that was never promoted, so that its code can't run."""

    def __init__(self, backend: CheckedBackend, *, allowed: bool) -> None:
        self._backend = backend
        self._allowed = allowed
        self.agent = backend.agent

    def call(self, operation: Operation[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Carries out an operation, after checking the release of any bundle that it asks for."""
        if operation.name == get_bundle.name:
            release: Any = args[0]
            self._check(self._backend.call(get_release, release))
        return self._backend.call(operation, *args, **kwargs)

    def _check(self, release: Release) -> None:
        if not self._allowed:
            raise Refused("this server was told to run no release's code", hint=_ELSEWHERE)
        before = None
        while events := self._backend.call(history, ("promoted", "rolled_back"), 1000, before):
            if any(event.facts["release"] == release.id for event in events):
                return
            before = events[-1].id
        raise Refused(f"{release.id} was never promoted, and the server runs no candidate's code", hint=_ELSEWHERE)

    def perform(self, io: Io, operation: HotOperation[RequestT, T], request: RequestT) -> Awaitable[T]:
        """Carries out a hot operation."""
        return self._backend.perform(io, operation, request)

    def close(self) -> None:
        """Does nothing, since the server owns the store."""


class CompensationJobs:
    """Compensations that run in the background. The store records each, so any replica can show it or stop it."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._closing = threading.Event()
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()

    def latest(self, agent: str, subject: str) -> Job | None:
        """Returns the latest job for a subject, which is a release or an effect."""
        with self._access.store.read(agent) as tx:
            return console.job(tx, subject)

    def at_work(self, agent: str) -> list[str]:
        """Returns the releases and effects that some replica is undoing."""
        with self._access.store.read(agent) as tx:
            return console.subjects_at_work(tx)

    def start(self, token: Token, agent: str, subject: str, steps: Steps) -> None:
        """Starts a compensation on a thread, unless some replica is already running one for that subject."""
        context, job_id = self._access.context(agent, token.actor), new_id()
        with self._lock:
            self._threads = [thread for thread in self._threads if thread.is_alive()]
            if len(self._threads) >= _MOST_AT_ONCE:
                raise Refused(f"this server is running {_MOST_AT_ONCE} compensations", hint="Wait for one to end.")
            with context.write() as tx:
                if (job := console.job(tx, subject)) and job.is_at_work:
                    return
                console.begin_job(tx, subject, job_id, _HELD_SECONDS)
            work = threading.Thread(target=self._work, args=[context, token, subject, job_id, steps], daemon=True)
            work.start()
            self._threads.append(work)
        threading.Thread(target=_renew, args=[context, job_id, work], daemon=True).start()

    def stop(self, token: Token, agent: str, subject: str) -> None:
        """Asks whichever replica runs the subject's job to stop after the compensation in flight."""
        with self._access.store.write(agent, token.actor) as tx:
            if job := console.job(tx, subject):
                console.move_job(tx, job.id, "stopping")

    def close(self) -> None:
        """Waits for each job to end the compensation that it is sending, which would otherwise become unknown."""
        self._closing.set()
        deadline = time.monotonic() + _STOPPING_SECONDS
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _work(self, context: Context, token: Token, subject: str, job_id: str, steps: Steps) -> None:
        ending: tuple[JobState, str | None]
        try:
            with closing(steps):
                ending = self._follow(context, token, subject, job_id, steps)
        except StoreUnavailable as error:
            # The message can hold a receipt that exists nowhere else. It goes to the log, since a job can't be erased.
            log.error("a compensation lost the store: %r", str(error))
            ending = "failed", "the store became unavailable; the server's log has the details"
        except BackstayError as error:
            ending = "failed", note(str(error))
        except Exception:
            log.exception("a compensation failed")
            ending = "failed", "the server failed; its log has the details"
        with suppress(StoreUnavailable), context.write() as tx:
            console.move_job(tx, job_id, *ending)

    def _follow(
        self, context: Context, token: Token, subject: str, job_id: str, steps: Steps
    ) -> tuple[JobState, str | None]:
        """Takes steps until they end or the job must stop. Returns its final state, and the problem if there is one."""
        for step in steps:
            if step.kind == "stopped":
                return "failed", step.detail
            if self._closing.is_set():
                return "interrupted", None
            with context.read() as tx:
                if not valid_token(tx, token.id):
                    return "failed", f"token {token.id}, which started it, is no longer valid"
                job = console.job(tx, subject)
            if job is None or job.id != job_id or job.state == "stopping":
                return "stopped", None
        return "finished", None


def _renew(context: Context, job_id: str, work: threading.Thread) -> None:
    while True:
        work.join(_HELD_SECONDS / 4)
        if not work.is_alive():
            return
        with suppress(StoreUnavailable), context.write() as tx:
            console.renew_job(tx, job_id, _HELD_SECONDS)
