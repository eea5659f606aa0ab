"""Runs the tool of a cleared call, and records how the attempt ended."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from msgspec import Struct, to_builtins
from msgspec.structs import replace

from backstay.client import tracing
from backstay.core.calls import AttemptReport, Call, Cleared, Effect, Outcome, Result, request_key
from backstay.core.errors import Failed, NotSent, Unclear, Withheld
from backstay.core.offline import ClearedOffline
from backstay.core.outcomes import Action, ActionStatus
from backstay.core.receipts import shorten_read
from backstay.core.release import Tool
from backstay.engine.current import SENDING, Sending
from backstay.engine.effects import unknown_reason
from backstay.engine.endings import Conclusion, conclude, is_declared_error
from backstay.engine.outgoing import WATCH, Stopped, Watch
from backstay.engine.renewal import renew_clearance
from backstay.engine.settlement import settle
from backstay.runtime.invoking import Ending, Invoker
from backstay.runtime.worker import ServedRelease, Worker


class Sender(Struct, frozen=True):
    """Carries a cleared call out, in place of the release's own function. Integrations pass one."""

    function: Callable[..., Any]
    is_async: bool
    wraps: Callable[..., Any] | None = None
    """The user's function that it runs, which is watched even if the release doesn't name it."""


class Sent(Struct, frozen=True):
    """How one attempt ended."""

    result: Result
    may_retry: bool = False
    """Whether `limits.retries` may be spent on another attempt."""
    holds_only_equal: bool = False
    """The effect is unknown, but a different call of the tool is a correction and is not held."""


class Attempts:
    """Sends the cleared calls of one release."""

    def __init__(self, worker: Worker, served: ServedRelease) -> None:
        self._worker = worker
        self._backend = worker.store
        self._served = served
        self._spec = served.release.spec
        self._secrets = served.secrets

    def _is_late(self, call: Call, cleared: Cleared, asked_at: float, leased_until: float) -> bool:
        """Says whether the clearance is too old to use: another worker may have sent the effect meanwhile."""
        now = time.monotonic()
        if now - asked_at <= self._spec.timeout_of(call.tool):
            return False
        # A lease that has not lapsed since it asked keeps `Absent` from being believed.
        leased = now < min(leased_until, self._worker.leased_until, asked_at + self._worker.lease / 2)
        return cleared.is_resend or not leased

    async def settle(self, io: Invoker, report: AttemptReport) -> None:
        """Records how an attempt ended. If the store can't take it now, it waits in the outbox."""
        try:
            await self._backend.perform(io, settle, report)
        except BaseException as error:
            self._worker.outbox.put(settle, report)
            if not isinstance(error, Exception):
                raise

    async def send(
        self, io: Invoker, call: Call, cleared: Cleared, sender: Sender | None, asked_at: float, leased_until: float
    ) -> Sent:
        """Runs the tool and records the outcome. The two times are from just before the clearance was asked for."""
        tool = self._spec.tools[call.tool]
        if self._is_late(call, cleared, asked_at, leased_until):
            ending, watch = Ending(error=NotSent("its clearance came too late to be used")), None
            conclusion = self._conclude(tool, watch, ending)
        elif call.slot and not self._worker.sends_writes:
            ending, watch = Ending({"sent": False, "effect": cleared.intent_id}), None
            conclusion = Conclusion(Outcome.SUCCEEDED)
        else:
            with tracing.tool_span(self._backend.agent, call, cleared) as span:
                ending, watch = await self._invoke(io, call, cleared, sender, asked_at)
                conclusion = self._conclude(tool, watch, ending)
                if span:
                    tracing.note_outcome(span, conclusion.outcome)

        reason = conclusion.reason(self._secrets, ending.error)
        report = self._report(call, cleared, ending, conclusion, reason)
        if isinstance(cleared, ClearedOffline):
            self._worker.record_later(replace(cleared.record, outcome=report.outcome, answer=report.payload))
        else:
            if ending.still_running:
                ending.still_running.add_done_callback(partial(self._report_late, call, cleared, watch))
            await self.settle(io, report)
        if call.slot and (caller := WATCH.get()) and report.outcome in (Outcome.SUCCEEDED, Outcome.UNKNOWN):
            # This write was made from inside another, so it is one of that one's changes.
            caller.note(Action("call", call.tool, ActionStatus.MADE))
        if reason is None:
            return Sent(Result(Outcome.SUCCEEDED, cleared.intent_id, ending.value, only_gets=conclusion.only_gets))
        if not isinstance(ending.error, Exception | None):
            raise ending.error

        outcome, returned = report.outcome, ending.error is None
        may_retry = _may_retry(tool, outcome, ending.error)
        if outcome == Outcome.UNKNOWN or cleared.is_resend:
            outcome, reason = Outcome.UNKNOWN, unknown_reason(cleared.intent_id, reason)
        result = Result(outcome, cleared.intent_id, ending.value, reason=reason, returned=returned)
        return Sent(result, may_retry, report.holds_only_equal)

    async def _invoke(
        self, io: Invoker, call: Call, cleared: Cleared, sender: Sender | None, asked_at: float
    ) -> tuple[Ending, Watch | None]:
        """Runs the tool. A write is watched, unless it has no function here, as when an MCP server carries it out."""
        tool, timeout, watch = self._spec.tools[call.tool], self._spec.timeout_of(call.tool), None
        watched = sender.wraps if sender else None
        if tool.python is not None:
            loaded = self._worker.attester.loader.tool(self._spec, call.tool)
            sender, watched = sender or Sender(loaded.function, loaded.is_async), loaded.function
        if call.slot and watched:
            watch = Watch(tool, watched, asked_at + timeout, partial(self._renew, call, cleared))
        if sender is None:
            return Ending(error=NotSent(f"{call.tool} names no Python function to call")), None
        function = partial(sender.function, **self._arguments(call))
        token = SENDING.set(sending := Sending(self._spec, partial(self._effect, call, cleared)))
        watch_token = WATCH.set(watch or WATCH.get())
        try:
            return _with_running_jobs(await io.invoke(function, sender.is_async, timeout), watch), watch
        finally:
            sending.has_ended = True
            WATCH.reset(watch_token)
            SENDING.reset(token)

    def _renew(self, call: Call, cleared: Cleared) -> float:
        """Returns the overdue attempt's new deadline, or raises `Stopped`."""
        asked_at = time.monotonic()
        try:
            objection = self._backend.call(renew_clearance, cleared.intent_id, call.token)
        except Exception as error:  # Whatever keeps the fence from answering, the change must not leave.
            objection = f"the fence could not be asked ({type(error).__name__})"
        if objection:
            raise Stopped(f"{call.tool} is past its deadline, and {objection}")
        return asked_at + self._spec.timeout_of(call.tool)

    def _conclude(self, tool: Tool, watch: Watch | None, ending: Ending) -> Conclusion:
        if watch and ending.still_running:
            # The watch stays open, to stop what the tool may no longer send and to judge its late answer.
            return Conclusion(Outcome.UNKNOWN, watch.actions.copy())
        return conclude(tool, watch, ending.value, ending.error)

    def _arguments(self, call: Call) -> dict[str, Any]:
        """Returns a copy, so that what a tool does to its arguments reaches neither a retry nor the next call."""
        arguments: dict[str, Any] = to_builtins(self._served.defaults[call.tool] | call.args)
        return arguments

    def _effect(self, call: Call, cleared: Cleared) -> Effect:
        tool = self._spec.tools[call.tool]
        return Effect(
            id=cleared.intent_id,
            tool=call.tool,
            release=call.release,
            policy=cleared.policy,
            outcome=Outcome.SENDING,
            run=call.run,
            tenant=call.tenant,
            args=self._arguments(call),
            request_key=request_key(call.run, call.turn, call.slot, call.key, cleared.intent_id),
            idempotency_key=cleared.idempotency_key,
            reversible=tool.compensate is not None,
            owner=tool.owner,
            created_at=cleared.created_at,
            context=call.context,
        )

    def _report(
        self, call: Call, cleared: Cleared, ending: Ending, conclusion: Conclusion, reason: str | None
    ) -> AttemptReport:
        payload = conclusion.payload(self._secrets, ending.value, reason)
        payload = payload if call.slot else shorten_read(payload)
        returned, unclear = ending.still_running is None, isinstance(ending.error, Unclear)
        return AttemptReport(
            cleared.intent_id, call.token, cleared.head, conclusion.outcome, payload, returned, unclear
        )

    def _report_late(self, call: Call, cleared: Cleared, watch: Watch | None, thread: Future[Any]) -> None:
        error = NotSent("it was cancelled before it started") if thread.cancelled() else thread.exception()
        ending = _with_running_jobs(Ending(error=error) if error else Ending(thread.result()), watch)
        if ending.still_running:
            ending.still_running.add_done_callback(partial(self._report_late, call, cleared, watch))
            return
        conclusion = self._conclude(self._spec.tools[call.tool], watch, ending)
        reason = conclusion.reason(self._secrets, error)
        self._worker.outbox.put(settle, self._report(call, cleared, ending, conclusion, reason))


def _with_running_jobs(ending: Ending, watch: Watch | None) -> Ending:
    """Treats a tool that raised as still running while a job of its own is, so that the job's changes stay fenced."""
    error = ending.error
    if error is None or watch is None or ending.still_running or is_declared_error(watch.tool, error):
        return ending
    job = next((job for job in watch.jobs if not job.done()), None)
    if job is None:
        return ending
    late: Future[Any] = Future()
    job.add_done_callback(lambda _: late.set_exception(error))
    return replace(ending, still_running=late)


def _may_retry(tool: Tool, outcome: Outcome, error: Exception | None) -> bool:
    """Says whether another attempt is safe and may do better. A tool that returned has dealt with its own errors."""
    if error is None or isinstance(error, Failed | Unclear | Withheld):
        return False
    return tool.idempotent if outcome == Outcome.UNKNOWN else outcome == Outcome.NOT_SENT or tool.effect == "read"
