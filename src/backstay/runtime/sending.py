"""Runs the tool of a cleared call, and records how the attempt ended."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from msgspec import Struct, to_builtins
from msgspec.structs import replace

from backstay.client import tracing
from backstay.core.calls import Effect, Outcome, Result
from backstay.core.errors import Failed, NotSent, Unclear
from backstay.core.intents import Call, Cleared, Report, request_key
from backstay.core.offline import ClearedOffline
from backstay.engine.current import SENDING, Sending
from backstay.engine.effects import unknown_reason
from backstay.engine.endings import outcome_of
from backstay.engine.settlement import settle
from backstay.runtime.invoking import Ending, Invoker
from backstay.runtime.worker import Served, Worker


class Sender(Struct, frozen=True):
    """Carries a cleared call out, in place of the release's own function. Integrations pass one."""

    function: Callable[..., Any]
    is_async: bool


class Sent(Struct, frozen=True):
    """How one attempt ended."""

    result: Result
    may_retry: bool = False
    """Whether `limits.retries` may be spent on another attempt."""
    holds_only_equal: bool = False
    """The effect is unknown, but a different call of the tool is a correction and is not held."""


class Attempts:
    """Sends the cleared calls of one release."""

    def __init__(self, worker: Worker, served: Served) -> None:
        self._worker = worker
        self._backend = worker.store
        self._served = served
        self._spec = served.release.spec
        self._secrets = served.secrets

    def _is_late(self, call: Call, cleared: Cleared, asked_at: float, leased_until: float) -> bool:
        """After a pause, the effect may have been found absent and sent by another, or its key forgotten."""
        now = time.monotonic()
        if now - asked_at <= self._spec.timeout_of(call.tool):
            return False
        # A lease that has not lapsed since it asked keeps `Absent` from being believed.
        leased = now < min(leased_until, self._worker.leased_until, asked_at + self._worker.lease / 2)
        return cleared.is_resend or not leased

    async def settle(self, io: Invoker, report: Report) -> None:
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
        tool, timeout = self._spec.tools[call.tool], self._spec.timeout_of(call.tool)
        if self._is_late(call, cleared, asked_at, leased_until):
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
        if isinstance(cleared, ClearedOffline):
            self._worker.record_later(replace(cleared.record, outcome=report.outcome, answer=report.payload))
        else:
            if ending.still_running:
                ending.still_running.add_done_callback(partial(self._report_late, call, cleared))
            await self.settle(io, report)
        if ending.error is None:
            return Sent(Result(Outcome.SUCCEEDED, cleared.intent_id, ending.value))
        if not isinstance(ending.error, Exception):
            raise ending.error
        outcome, reason = report.outcome, self._secrets.describe(ending.error)
        if outcome == Outcome.UNKNOWN or cleared.is_resend:
            result = Result(Outcome.UNKNOWN, cleared.intent_id, reason=unknown_reason(cleared.intent_id, reason))
            return Sent(
                result, tool.idempotent and not isinstance(ending.error, Failed | Unclear), report.holds_only_equal
            )
        return Sent(Result(outcome, cleared.intent_id, reason=reason), not isinstance(ending.error, Failed | Unclear))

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
