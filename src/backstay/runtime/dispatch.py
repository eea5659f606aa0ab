"""Takes one call from the caller's arguments to its result: identify it, clear it, send it and settle it."""

import time
from collections.abc import Callable, Container
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec import Struct, to_builtins
from msgspec.structs import replace

from backstay.client import tracing
from backstay.control.effects import ask_providers
from backstay.core.calls import (
    AttemptReport,
    Call,
    CallForm,
    Cleared,
    Effect,
    Identity,
    Outcome,
    Planned,
    RefusalCode,
    Result,
    Unsettled,
    fingerprint_of,
    request_key,
    short_digest,
    within_run,
)
from backstay.core.errors import BackstayError, Failed, InvalidInput, NotSent, StoreUnavailable, Unclear
from backstay.core.keys import context_fields, key_of, read_context, render_key
from backstay.core.offline import ClearedOffline
from backstay.core.outcomes import Action, ActionStatus
from backstay.core.receipts import shorten_read
from backstay.core.redaction import Redactor, refuse_redacted_settings
from backstay.core.release import Tool
from backstay.core.schemas import ANY_VALUE, defaults_of, digest_of
from backstay.core.tracker import CallTracker
from backstay.core.values import MAX_ARGUMENTS_BYTES, canonical, checked_json, checked_name, decode, encode, to_text
from backstay.engine.current import SENDING, Sending
from backstay.engine.effects import unknown_reason
from backstay.engine.fencing import FenceAnswer, clear, is_on_the_wire, renew_clearance
from backstay.engine.operations import new_id
from backstay.engine.outgoing import WATCH, Stopped, Watch
from backstay.engine.outgoing.conclusion import Conclusion, conclude, is_declared_error
from backstay.engine.reconcile import cannot_ask, finding_from, record_finding
from backstay.engine.settlement import settle
from backstay.manifest.tool_types import ToolTypes, as_json
from backstay.runtime.entering import answer_without_store
from backstay.runtime.invoking import Ending, Invoker
from backstay.runtime.outage import LATE_COMMIT_SECONDS
from backstay.runtime.worker import ServedRelease, Worker


def identify_call(
    name: str,
    tool: Tool | None,
    args: Any,
    step: str | None,
    run: str,
    tenant: str | None,
    secrets: Redactor,
    types: ToolTypes | None = None,
    context: Any = None,
    earlier: Container[str] = (),
) -> CallForm:
    """Converts a call's arguments, and works out its digest, fingerprint and key from the converted values.

    `earlier` has the fingerprints of the run's earlier calls. A problem is carried, not raised: the fence must first
    say whether the call is stale.
    """
    types = types or ToolTypes(None, tool.schema if tool else ANY_VALUE)
    values = redacted = key = recorded = None
    digest = ""
    try:
        given_text = _as_text(args, types)
        given = decode(given_text)
        values = types.converted(given)
        redacted = _redacted(secrets, given_text if values is given else _as_text(values, types))
        refuse_redacted_settings(given_text)
        digest = given_digest = short_digest(canonical(given_text))
        if (normal := types.shape.identity(values)) is not given:
            digest = digest_of(normal)
        if tool is None or tool.effect == "read":
            return CallForm(values, digest, fingerprint_of(tenant, name, digest), None, redacted)
        identity: str | list[str] = digest
        given_identity: str | list[str] = given_digest
        # The manifest's key outranks a step, which would narrow it to one run.
        if tool.key:
            recorded = _recorded_context(tool, context)
            key, identity = key_of(tool, values, run, tenant, recorded)
            given_identity = identity
            if not recorded and (normal is not given or types.shape.has_spellings):
                with suppress(InvalidInput):
                    given_identity = render_key(tool.key, defaults_of(tool.schema) | given, run, tenant)[1]
        elif step is not None:
            checked_name(step := str(step), "a step")
            key = f"{run}:{step}"
            identity = given_identity = ["step", run, step]
    except InvalidInput as error:
        return CallForm(values, digest, "", None, redacted, secrets.text(error.message))

    # The context may say whom a call is for, so equal arguments in another run don't make it the same effect.
    is_within_run = key is None and tenant is None and (types.takes_context or context is not None)
    if is_within_run:
        identity = within_run(run, digest)
    fingerprint = fingerprint_of(tenant, name, identity)
    as_given = None
    if digest != given_digest or identity != given_identity:
        # Backstay 0.2, or a release with other types, recorded this call as it was spelt.
        as_given = Identity(given_digest, fingerprint_of(tenant, name, given_identity))
        if (f"{as_given.fingerprint}:{given_digest}" if key else as_given.fingerprint) in earlier:
            values, redacted, key = given, _redacted(secrets, given_text), "".join(given_identity) if tool.key else key
            digest, fingerprint, as_given = given_digest, as_given.fingerprint, None
        elif is_within_run:
            as_given = None
    if recorded and (safe := _redacted(secrets, encode(recorded))):
        # Marked as redacted, so that no plan is sent, and no `Absent` believed, on what the ledger kept.
        recorded, redacted = safe, values if redacted is None else redacted
    return CallForm(values, digest, fingerprint, key and secrets.known().data(key), redacted, None, recorded, as_given)


def _as_text(args: Any, types: ToolTypes) -> bytes:
    if not isinstance(args, dict):
        raise InvalidInput(f"arguments are a dict of names to values, not a {type(args).__name__}")
    try:
        return checked_json(args, "the arguments", MAX_ARGUMENTS_BYTES)
    except InvalidInput:
        return checked_json(types.from_python(args), "the arguments", MAX_ARGUMENTS_BYTES)


def _redacted(secrets: Redactor, text: bytes) -> Any:
    """What the ledger keeps in place of a value that holds a secret, or None if it holds none."""
    return None if (safe := secrets.json(text)) is text else decode(safe)


def _recorded_context(tool: Tool, context: Any) -> dict[str, Any] | None:
    """The fields of the context that the tool's key names, as JSON."""
    if not (paths := context_fields(tool.key, tool.schema)):
        return None
    fields = read_context(context, paths)
    with suppress(TypeError, ValueError):
        fields = as_json(fields)
    recorded: dict[str, Any] = decode(checked_json(fields, "the context that the key names", MAX_ARGUMENTS_BYTES))
    return recorded


async def reconcile(worker: Worker, io: Invoker, unknown: Unsettled) -> None:
    effect = unknown.effect
    served = await io.blocking(worker.served, effect.release)
    release = served.release
    if cannot_ask(release.spec, effect):
        return
    if release.id not in worker.serves:
        # Only the code that made an effect knows how to find it.
        await io.blocking(lambda: list(ask_providers(worker.backend, [unknown])))
        return
    reconciler = worker.attester.loader.tool(release.spec, effect.tool).reconciler
    assert reconciler is not None
    token = SENDING.set(Sending(release.spec, lambda: effect))
    ending = await io.invoke(partial(reconciler, effect), False, release.spec.timeout_of(effect.tool))
    SENDING.reset(token)
    if ending.error and not isinstance(ending.error, Exception):
        raise ending.error
    await io.blocking(
        worker.backend.call, record_finding, unknown, finding_from(served.secrets, ending.value, ending.error)
    )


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
    if error is None or isinstance(error, Failed | Unclear) or (isinstance(error, NotSent) and not error.may_retry):
        return False
    return tool.idempotent if outcome == Outcome.UNKNOWN else outcome == Outcome.NOT_SENT or tool.effect == "read"


_FIRST_BACKOFF = 0.05
_LONGEST_BACKOFF = 2.0
_LONGEST_POLL = 0.1
_NEVER_SENT = to_text({"reason": "its caller never learnt that it was cleared"})


def _spends(answer: FenceAnswer, token: str) -> bool:
    """Says whether the ledger now has the token, so that asking with it again would clear nothing."""
    return isinstance(answer, Cleared) or (isinstance(answer, Result) and answer.intent_id == token)


class Dispatcher:
    """Takes the calls of one session through the fence."""

    def __init__(self, worker: Worker, served: ServedRelease, tracker: CallTracker) -> None:
        self._worker = worker
        self._backend = worker.store
        self._tracker = tracker
        self._spec = served.release.spec
        self._attempts = Attempts(worker, served)
        self._unclear: set[str] = set()

    async def plan(self, io: Invoker, call: Call, obstacle: BackstayError | None = None) -> Planned | Result:
        """Records a call without sending it. `obstacle` is why the store can't be asked, if it can't."""
        try:
            answer = await self._clear(io, call, obstacle)
        except BaseException:
            self._tracker.answered(call, None)
            raise
        assert isinstance(answer, Planned | Result)
        # A plan that will be replayed keeps its slot open, but is seen only once it is dispatched.
        if isinstance(answer, Result) and answer.outcome != Outcome.SUCCEEDED:
            self._tracker.answered(call, answer)
        return answer

    async def dispatch(
        self, io: Invoker, call: Call, sender: Sender | None, obstacle: BackstayError | None = None
    ) -> Result:
        """Clears a call, sends it and records how it ended."""
        result = None
        try:
            result = await self._until_answered(io, call, sender, obstacle)
            return result
        finally:
            self._tracker.answered(call, result, not (result and result.intent_id in self._unclear))

    async def _until_answered(
        self, io: Invoker, call: Call, sender: Sender | None, obstacle: BackstayError | None
    ) -> Result:
        retried = 0
        last: Result | None = None
        while True:
            asked_at, leased_until = time.monotonic(), self._worker.leased_until
            answer = await self._clear(io, call, obstacle)
            if isinstance(answer, Cleared):
                deadline = time.monotonic() + self._spec.timeout_of(call.tool)
                self._tracker.sending(call, answer.intent_id, deadline, answer.is_resend)
                sent = await self._attempts.send(io, call, answer, sender, asked_at, leased_until)
                if sent.holds_only_equal:
                    self._unclear.add(answer.intent_id)
                last = sent.result
                if not sent.may_retry or retried >= answer.retries:
                    return last
                await io.sleep(min(_FIRST_BACKOFF * 2**retried, _LONGEST_BACKOFF))
                retried += 1
                call = replace(call, token=new_id(), intent=None, asked=(), only_if_new=False)
            elif isinstance(answer, Unsettled) and answer.token == call.token:
                # Only this caller knows that nothing was sent. No reconciler is believed while its worker lives.
                never_sent = AttemptReport(answer.effect.id, call.token, "", Outcome.NOT_SENT, _NEVER_SENT)
                await self._attempts.settle(io, never_sent)
                call = replace(call, token=new_id(), intent=None)
            elif isinstance(answer, Unsettled):
                call = replace(await self._get_past(io, call, answer), token=new_id())
            else:
                assert isinstance(answer, Result)
                # A resend that is refused must not hide that an attempt before it may have been applied.
                unknown = last and last.outcome == Outcome.UNKNOWN and answer.outcome != Outcome.SUCCEEDED
                return last if last and unknown else answer

    async def _clear(self, io: Invoker, call: Call, obstacle: BackstayError | None) -> FenceAnswer:
        if obstacle:
            return answer_without_store(self._worker, call, obstacle)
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
                return answer_without_store(self._worker, call, error)
            raise
        if asked_twice and not call.plan_only and not _spends(answer, call.token):
            self._disown(call)
        if isinstance(answer, Result) and answer.code in (RefusalCode.SUPERSEDED, RefusalCode.POLICY):
            self._worker.renew_soon()
        if isinstance(answer, Result) and answer.code == RefusalCode.BUDGET:
            await io.blocking(self._roll_back_for_budgets)
        return answer

    def _roll_back_for_budgets(self) -> None:
        """If this fails, the agent stays halted until `backstay watch` makes the rollback."""
        from backstay.control.rollback.procedure import roll_back_for_budgets  # It is slow to import.

        with suppress(BackstayError):
            if self._backend.call(roll_back_for_budgets):
                self._worker.renew_soon()

    def _disown(self, call: Call) -> None:
        """Records that nothing is sent under this token, in case the store clears it after we gave up waiting."""
        never_sent = AttemptReport(call.token, call.token, "", Outcome.NOT_SENT, _NEVER_SENT)
        self._worker.outbox.put(settle, never_sent, LATE_COMMIT_SECONDS)

    async def _get_past(self, io: Invoker, call: Call, other: Unsettled) -> Call:
        """Waits for an equal effect that is being sent, or asks the reconciler about one that is unknown."""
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
