"""One call, from the caller's arguments to its result: clear it, send it, settle it."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from msgspec import Struct, to_builtins
from msgspec.structs import replace

from backstay.client import tracing
from backstay.core.calls import Effect, Outcome, Result
from backstay.core.errors import Failed, InvalidInput, NotSent, StoreUnavailable, Unclear
from backstay.core.intents import Call, Cleared, Planned, Report, Unsettled, request_key
from backstay.core.values import to_text
from backstay.engine.clearance import clear, is_on_the_wire
from backstay.engine.clearance.recording import Clearance
from backstay.engine.current import SENDING, Sending
from backstay.engine.effects import unknown_reason
from backstay.engine.endings import outcome_of
from backstay.engine.ids import new_id
from backstay.engine.settlement import settle
from backstay.runtime.book import Book, Doubt
from backstay.runtime.invoking import Ending, Invoker
from backstay.runtime.reconciling import reconcile
from backstay.runtime.worker import Served, Worker

_FIRST_BACKOFF = 0.05
_LONGEST_BACKOFF = 2.0
_LONGEST_POLL = 0.1
_LATE_COMMIT_SECONDS = 30.0
_NEVER_SENT = to_text({"reason": "its caller never learnt that it was cleared"})


class Sender(Struct, frozen=True):
    """Carries a cleared call out, in place of the release's own function. Integrations pass one."""

    function: Callable[..., Any]
    is_async: bool


def _spends(answer: Clearance, token: str) -> bool:
    """Whether the ledger now has the token, so that asking with it again would clear nothing."""
    return isinstance(answer, Cleared) or (isinstance(answer, Result) and answer.intent_id == token)


class Dispatcher:
    """The calls of one holder."""

    def __init__(self, worker: Worker, served: Served, book: Book) -> None:
        self._worker = worker
        self._backend = worker.backend
        self._book = book
        self._served = served
        self._spec = served.release.spec
        self._secrets = served.secrets
        self._unclear: set[str] = set()

    async def plan(self, io: Invoker, call: Call) -> Planned | Result:
        try:
            answer = await self._clear(io, call)
        except BaseException:
            self._close(call, None)
            raise
        assert isinstance(answer, Planned | Result)
        # A plan that will be replayed keeps its slot open, but is seen only once it is dispatched.
        if isinstance(answer, Result) and answer.outcome != Outcome.SUCCEEDED:
            self._close(call, answer)
        return answer

    async def dispatch(self, io: Invoker, call: Call, sender: Sender | None) -> Result:
        result = None
        try:
            result = await self._until_answered(io, call, sender)
            return result
        finally:
            self._close(call, result)

    def _close(self, call: Call, result: Result | None) -> None:
        if call.slot is None:
            return
        unknown = None
        if result and result.outcome == Outcome.UNKNOWN and result.intent_id and result.intent_id not in self._unclear:
            unknown = Doubt(result.intent_id, call.release, call.slot)
        self._book.close(call.tool, call.slot, result.outcome if result else None, unknown)

    async def _until_answered(self, io: Invoker, call: Call, sender: Sender | None) -> Result:
        retried = 0
        last: Result | None = None
        while True:
            asked_at, leased_until = time.monotonic(), self._worker.leased_until
            answer = await self._clear(io, call)
            if isinstance(answer, Cleared):
                is_late = self._is_late(call, answer, asked_at, leased_until)
                last, worth_retrying = await self._send(io, call, answer, sender, is_late)
                if not worth_retrying or retried >= answer.retries:
                    return last
                await io.sleep(min(_FIRST_BACKOFF * 2**retried, _LONGEST_BACKOFF))
                retried += 1
                call = replace(call, token=new_id(), intent=None, asked=(), only_if_new=False)
            elif isinstance(answer, Unsettled) and answer.token == call.token:
                # Only this caller knows that nothing was sent. No reconciler is believed while its worker lives.
                await self._settle(io, Report(answer.effect.id, call.token, "", Outcome.NOT_SENT, _NEVER_SENT))
                call = replace(call, token=new_id(), intent=None)
            elif isinstance(answer, Unsettled):
                call = replace(await self._get_past(io, call, answer), token=new_id())
            else:
                assert isinstance(answer, Result)
                # A resend that is refused must not hide that an attempt before it may have been applied.
                unknown = last and last.outcome == Outcome.UNKNOWN and answer.outcome != Outcome.SUCCEEDED
                return last if last and unknown else answer

    async def _clear(self, io: Invoker, call: Call) -> Clearance:
        asked_twice = False

        def repeat(call: Call) -> Call:
            nonlocal asked_twice
            asked_twice = True
            return call

        try:
            if call.slot and self._worker.has_live_files(call.release):
                await io.commit(self._worker, call.release)
            answer = await self._worker.perform_twice(io, clear, call, repeat)
        except BaseException as error:
            if not isinstance(error, InvalidInput):
                self._disown(call)
            if isinstance(error, StoreUnavailable):
                return Result(Outcome.BLOCKED, None, reason=f"the ledger can't be written: {error.message}")
            raise
        if asked_twice and not call.plan_only and not _spends(answer, call.token):
            self._disown(call)
        return answer

    def _disown(self, call: Call) -> None:
        """Nothing will be sent under this token, although a request that got no answer may yet be cleared."""
        never_sent = Report(call.token, call.token, "", Outcome.NOT_SENT, _NEVER_SENT)
        self._worker.outbox.put(settle, never_sent, _LATE_COMMIT_SECONDS)

    async def _get_past(self, io: Invoker, call: Call, other: Unsettled) -> Call:
        try:
            if other.effect.outcome == Outcome.UNKNOWN:
                call = replace(call, asked=(*call.asked, other.effect.id))
                await reconcile(self._worker, io, other)
                return call
            pause = 0.001
            while await io.blocking(self._backend.call, is_on_the_wire, other.effect.id):
                await io.sleep(pause := min(pause * 2, _LONGEST_POLL))
        except StoreUnavailable:
            pass  # The next clearance says so.
        return call

    def _is_late(self, call: Call, cleared: Cleared, asked_at: float, leased_until: float) -> bool:
        """After a pause, the effect may have been found absent and sent by another, or its key forgotten."""
        now = time.monotonic()
        if now - asked_at <= self._spec.timeout_of(call.tool):
            return False
        # A lease that has not lapsed since it asked keeps `Absent` from being believed.
        leased = now < min(leased_until, self._worker.leased_until, asked_at + self._worker.lease / 2)
        return cleared.is_resend or not leased

    async def _settle(self, io: Invoker, report: Report) -> None:
        try:
            await self._backend.perform(io, settle, report)
        except BaseException as error:
            self._worker.outbox.put(settle, report)
            if not isinstance(error, Exception):
                raise

    async def _send(
        self, io: Invoker, call: Call, cleared: Cleared, sender: Sender | None, is_late: bool
    ) -> tuple[Result, bool]:
        """The attempt's result, and whether `limits.retries` may be spent on another."""
        tool, timeout = self._spec.tools[call.tool], self._spec.timeout_of(call.tool)
        if call.slot:
            self._book.sending(call.tool, Doubt(cleared.intent_id, call.release, call.slot), timeout)
        if is_late:
            ending = Ending(error=NotSent("its clearance came too late to be used"))
        elif call.slot and not self._worker.sends_writes:
            ending = Ending({"sent": False, "effect": cleared.intent_id})
        else:
            token = SENDING.set(Sending(self._spec, partial(self._effect, call, cleared)))
            try:
                with tracing.tool_span(self._backend.agent, call, cleared) as span:
                    ending = await self._invoke(io, call, sender, timeout)
                    if span:
                        span.set_attribute("backstay.outcome", outcome_of(ending.error, call.slot is not None).value)
            finally:
                SENDING.reset(token)

        report = self._report(call, cleared, ending)
        if ending.still_running:
            ending.still_running.add_done_callback(partial(self._report_late, call, cleared))
        await self._settle(io, report)
        if report.holds_only_equal:
            self._unclear.add(cleared.intent_id)
        if ending.error is None:
            return Result(Outcome.SUCCEEDED, cleared.intent_id, ending.value), False
        if not isinstance(ending.error, Exception):
            raise ending.error
        outcome, reason = report.outcome, self._secrets.describe(ending.error)
        if outcome == Outcome.UNKNOWN or cleared.is_resend:
            result = Result(Outcome.UNKNOWN, cleared.intent_id, reason=unknown_reason(cleared.intent_id, reason))
            return result, tool.idempotent and not isinstance(ending.error, Failed | Unclear)
        return Result(outcome, cleared.intent_id, reason=reason), not isinstance(ending.error, Failed | Unclear)

    async def _invoke(self, io: Invoker, call: Call, sender: Sender | None, timeout: float) -> Ending:
        if sender is None:
            if self._spec.tools[call.tool].python is None:
                return Ending(error=NotSent(f"{call.tool} names no Python function to call"))
            loaded = self._worker.attester.loader.tool(self._spec, call.tool)
            sender = Sender(loaded.function, loaded.is_async)
        return await io.invoke(partial(sender.function, **self._arguments(call)), sender.is_async, timeout)

    def _arguments(self, call: Call) -> dict[str, Any]:
        """A copy, so that what a tool does to its arguments reaches neither a retry nor the next call."""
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
        )

    def _report(self, call: Call, cleared: Cleared, ending: Ending) -> Report:
        outcome = outcome_of(ending.error, is_write=call.slot is not None)
        payload = self._secrets.payload(ending.value, ending.error)
        returned, unclear = ending.still_running is None, isinstance(ending.error, Unclear)
        return Report(cleared.intent_id, call.token, cleared.head, outcome, payload, returned, unclear)

    def _report_late(self, call: Call, cleared: Cleared, thread: Future[Any]) -> None:
        error = NotSent("it was cancelled before it started") if thread.cancelled() else thread.exception()
        ending = Ending(error=error) if error else Ending(thread.result())
        self._worker.outbox.put(settle, self._report(call, cleared, ending))
