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
from backstay.core.errors import BackstayError, Failed, InvalidInput, NotSent, Refused, StoreUnavailable, Unclear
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
from backstay.engine.loading import LoadedTool
from backstay.engine.operations import new_id
from backstay.engine.outgoing import WATCH, Stopped, Watch
from backstay.engine.outgoing.conclusion import Conclusion, conclude, is_declared_error
from backstay.engine.reconcile import cannot_ask, finding_from, record_finding
from backstay.engine.settlement import settle
from backstay.manifest.functions import GIVEN_CONTEXT
from backstay.manifest.tool_types import ToolTypes, as_json
from backstay.runtime.entering import answer_without_store
from backstay.runtime.invoking import FunctionResult, Invoker
from backstay.runtime.outage import LATE_COMMIT_SECONDS
from backstay.runtime.worker import ServedRelease, Worker

_FIRST_BACKOFF = 0.05
_LONGEST_BACKOFF = 2.0
_LONGEST_POLL = 0.1
_NEVER_SENT = to_text({"reason": "its caller never learnt that it was cleared"})


class Sender(Struct, frozen=True):
    """Carries out a cleared call in place of the release's own function. Integrations pass one."""

    function: Callable[..., Any]
    is_async: bool
    wraps: Callable[..., Any] | None = None
    """The user's function that it runs, which is watched even if the release doesn't name it."""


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

    `earlier` has the fingerprints of the run's earlier calls. Invalid arguments raise nothing: the form carries the
    problem, because the fence must first say whether the call is stale.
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
        # Backstay 0.2, or a release with other types, recorded this call by its unconverted arguments.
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
    """Returns what the ledger keeps in place of a value that holds a secret, or None if it holds none."""
    return None if (safe := secrets.json(text)) is text else decode(safe)


def _recorded_context(tool: Tool, context: Any) -> dict[str, Any] | None:
    """Returns the fields of the context that the tool's key names, as JSON."""
    if not (paths := context_fields(tool.key, tool.schema)):
        return None
    fields = read_context(context, paths)
    with suppress(TypeError, ValueError):
        fields = as_json(fields)
    recorded: dict[str, Any] = decode(checked_json(fields, "the context that the key names", MAX_ARGUMENTS_BYTES))
    return recorded


class Dispatcher:
    """Takes the calls of one session through the fence, and retries them where that is safe."""

    def __init__(self, worker: Worker, served: ServedRelease, tracker: CallTracker) -> None:
        self._worker = worker
        self._served = served
        self._tracker = tracker
        self._holding_only_equals: set[str | None] = set()
        """The unknown effects after which a different call of the tool is a correction, and is not held."""

    async def plan(self, io: Invoker, call: Call, obstacle: BackstayError | None = None) -> Planned | Result:
        """Records a call without sending it. `obstacle` is why the store can't be asked, if it can't."""
        try:
            answer = await self._ask_fence(io, call, obstacle)
        except BaseException:
            self._tracker.answered(call, None)
            raise
        assert isinstance(answer, Planned | Result)
        # A plan that will be replayed keeps its slot open, but is seen only once it is dispatched.
        if isinstance(answer, Result) and answer.outcome != Outcome.SUCCEEDED:
            self._tracker.answered(call, answer)
        return answer

    async def dispatch(
        self,
        io: Invoker,
        call: Call,
        sender: Sender | None,
        obstacle: BackstayError | None,
        session: object,
        context: Any,
    ) -> Result:
        """Clears a call, sends it and records how it ended. The tool's code can reach `session` and `context`."""
        worker, tracker, retries = self._worker, self._tracker, 0
        result = last_sent = None
        given = None if context is GIVEN_CONTEXT.get() else GIVEN_CONTEXT.set(context)
        try:
            while result is None:
                asked_at, leased_until = time.monotonic(), worker.leased_until
                answer = await self._ask_fence(io, call, obstacle)
                if isinstance(answer, Cleared):
                    attempt = _Attempt(worker, self._served, call, answer, asked_at, leased_until)
                    tracker.sending(call, answer.intent_id, time.monotonic() + attempt.timeout, answer.is_resend)
                    last_sent = await attempt.send(io, sender, session)
                    if attempt.holds_only_equal:
                        self._holding_only_equals.add(answer.intent_id)
                    if attempt.may_retry and retries < answer.retries:
                        await io.sleep(min(_FIRST_BACKOFF * 2**retries, _LONGEST_BACKOFF))
                        retries += 1
                        call = replace(call, token=new_id(), intent=None, asked=(), only_if_new=False)
                    else:
                        result = last_sent
                elif isinstance(answer, Unsettled):
                    call = replace(await self._get_past(io, call, answer, session), token=new_id())
                else:
                    assert isinstance(answer, Result)
                    # A resend that is refused must not hide that an attempt before it may have been applied.
                    is_unknown = last_sent and last_sent.outcome == Outcome.UNKNOWN
                    result = last_sent if is_unknown and answer.outcome != Outcome.SUCCEEDED else answer
            return result
        finally:
            tracker.answered(call, result, not (result and result.intent_id in self._holding_only_equals))
            if given:
                GIVEN_CONTEXT.reset(given)

    async def _ask_fence(self, io: Invoker, call: Call, obstacle: BackstayError | None) -> FenceAnswer:
        """Has the store decide and record the call. Without the store, the worker decides it."""
        worker = self._worker
        if obstacle:
            return answer_without_store(worker, call, obstacle)
        asked_twice = False

        def repeat(call: Call) -> Call:
            nonlocal asked_twice
            asked_twice = True
            return call

        try:
            if call.slot and worker.has_live_files(call.release):
                await io.commit(worker, call.release)
            answer = await worker.store.perform(io, clear, call, repeat)
        except BaseException as error:
            if not isinstance(error, InvalidInput):
                self._give_up_token(call)
            if isinstance(error, StoreUnavailable):
                return answer_without_store(worker, call, error)
            raise
        if asked_twice and not call.plan_only and not _has_used_token(answer, call.token):
            self._give_up_token(call)
        if isinstance(answer, Result):
            if answer.code in (RefusalCode.SUPERSEDED, RefusalCode.POLICY):
                worker.renew_soon()
            elif answer.code == RefusalCode.BUDGET:
                await io.blocking(self._roll_back_for_budgets)
        return answer

    def _roll_back_for_budgets(self) -> None:
        """Makes the rollback that a budget asks for. If that fails, the agent stays halted for `backstay watch`."""
        from backstay.control.rollback.procedure import roll_back_for_budgets  # It is slow to import.

        with suppress(BackstayError):
            if self._worker.store.call(roll_back_for_budgets):
                self._worker.renew_soon()

    def _give_up_token(self, call: Call) -> None:
        """Records that nothing is sent under this token, in case the store clears it after we gave up waiting."""
        never_sent = AttemptReport(call.token, call.token, "", Outcome.NOT_SENT, _NEVER_SENT)
        self._worker.outbox.put(settle, never_sent, LATE_COMMIT_SECONDS)

    async def _get_past(self, io: Invoker, call: Call, other: Unsettled, session: object) -> Call:
        """Settles or waits for the effect that stands in a call's way, and returns the call to ask again with."""
        worker, effect = self._worker, other.effect
        if other.token == call.token:
            # Only this caller knows that nothing was sent. No reconciler is believed while its worker lives.
            await _settle(io, worker, AttemptReport(effect.id, call.token, "", Outcome.NOT_SENT, _NEVER_SENT))
            return replace(call, intent=None)
        with suppress(StoreUnavailable):  # Asking the fence again will report it.
            if effect.outcome == Outcome.UNKNOWN:
                call = replace(call, asked=(*call.asked, effect.id))
                await _reconcile(io, worker, other, session)
            else:
                pause = 0.001
                while await io.blocking(worker.store.call, is_on_the_wire, effect.id):
                    await io.sleep(pause := min(pause * 2, _LONGEST_POLL))
        return call


class _Attempt:
    """One run of the tool of a cleared call."""

    may_retry = False
    """Whether `limits.retries` may be spent on another attempt."""
    holds_only_equal = False
    """The effect is unknown, but a different call of the tool is a correction and is not held."""
    _watch: Watch | None = None

    def __init__(
        self, worker: Worker, served: ServedRelease, call: Call, cleared: Cleared, asked_at: float, leased_until: float
    ) -> None:
        """`asked_at` and `leased_until` are monotonic times, read just before the fence was asked."""
        self._worker = worker
        self._served = served
        self._call = call
        self._cleared = cleared
        self._asked_at = asked_at
        self._leased_until = leased_until
        self._tool, self.timeout, self._defaults = served.tools[call.tool]

    async def send(self, io: Invoker, sender: Sender | None, session: object) -> Result:
        """Runs the tool, records the outcome, and returns what the caller gets."""
        worker, call, cleared = self._worker, self._call, self._cleared
        if self._is_late():
            ran = FunctionResult(error=NotSent("the store's answer came too late for the call to be sent safely"))
            conclusion = self._conclude(ran)
        elif call.slot and not worker.sends_writes:
            ran, conclusion = (
                FunctionResult({"sent": False, "effect": cleared.intent_id}),
                Conclusion(Outcome.SUCCEEDED),
            )
        else:
            with tracing.tool_span(worker.backend.agent, call, cleared) as span:
                ran = await self._run_tool(io, sender, session)
                conclusion = self._conclude(ran)
                if span:
                    tracing.note_outcome(span, conclusion.outcome)

        report, reason = self._report(ran, conclusion)
        if isinstance(cleared, ClearedOffline):
            worker.record_later(replace(cleared.record, outcome=report.outcome, answer=report.payload))
        else:
            if ran.still_running:
                ran.still_running.add_done_callback(self._report_late)
            await _settle(io, worker, report)
        if call.slot and (caller := WATCH.get()) and report.outcome in (Outcome.SUCCEEDED, Outcome.UNKNOWN):
            # This write was made from inside another, so it is one of that one's changes.
            caller.note(Action("call", call.tool, ActionStatus.MADE))
        if reason is None:
            return Result(report.outcome, cleared.intent_id, ran.value, only_gets=conclusion.only_gets)
        if not isinstance(ran.error, Exception | None):
            raise ran.error

        outcome = report.outcome
        self.may_retry, self.holds_only_equal = _may_retry(self._tool, outcome, ran.error), report.holds_only_equal
        if outcome == Outcome.UNKNOWN or cleared.is_resend:
            outcome, reason = Outcome.UNKNOWN, unknown_reason(cleared.intent_id, reason)
        return Result(outcome, cleared.intent_id, ran.value, reason=reason, returned=ran.error is None)

    def _is_late(self) -> bool:
        """Says whether the call was cleared so long ago that another worker may have sent the effect meanwhile."""
        now, worker = time.monotonic(), self._worker
        if now - self._asked_at <= self.timeout:
            return False
        # A lease that has not lapsed since it asked keeps `Absent` from being believed.
        is_leased = now < min(self._leased_until, worker.leased_until, self._asked_at + worker.lease / 2)
        return self._cleared.is_resend or not is_leased

    async def _run_tool(self, io: Invoker, sender: Sender | None, session: object) -> FunctionResult:
        """Runs the tool. A write is watched, unless it has no function here, as when an MCP server carries it out."""
        call, spec = self._call, self._served.release.spec
        runner: Sender | LoadedTool
        watched: Callable[..., Any] | None
        if self._tool.python is not None:
            try:
                loaded = self._worker.attester.loader.tool(spec, call.tool)
            except Refused as refusal:  # Its module was reloaded after the worker had checked it.
                error = NotSent(f"{refusal.message}; restart the worker")
                error.may_retry = False
                return FunctionResult(error=error)
            runner, watched = sender or loaded, loaded.function
        elif sender:
            runner, watched = sender, sender.wraps
        else:
            return FunctionResult(error=NotSent(f"{call.tool} names no Python function to call"))
        function, watch_token = partial(runner.function, **self._arguments()), None
        if call.slot and watched:
            self._watch = Watch(self._tool, watched, self._asked_at + self.timeout, self._renew)
            watch_token = WATCH.set(self._watch)
        token = SENDING.set(sending := Sending(spec, self._effect, session))
        try:
            ran = await io.invoke(function, runner.is_async, self.timeout)
            return ran if ran.error is None else self._with_running_jobs(ran)
        finally:
            sending.has_ended = True
            SENDING.reset(token)
            if watch_token:
                WATCH.reset(watch_token)

    def _arguments(self) -> dict[str, Any]:
        """Returns a copy, so that what a tool does to its arguments reaches neither a retry nor the next call."""
        arguments: dict[str, Any] = to_builtins(self._defaults | self._call.args)
        return arguments

    def _effect(self) -> Effect:
        call, cleared = self._call, self._cleared
        return Effect(
            id=cleared.intent_id,
            tool=call.tool,
            release=call.release,
            policy=cleared.policy,
            outcome=Outcome.SENDING,
            run=call.run,
            tenant=call.tenant,
            args=self._arguments(),
            request_key=request_key(call.run, call.turn, call.slot, call.key, cleared.intent_id),
            idempotency_key=cleared.idempotency_key,
            reversible=self._tool.compensate is not None,
            owner=self._tool.owner,
            created_at=cleared.created_at,
            context=call.context,
        )

    def _renew(self) -> float:
        """Asks the fence again for an attempt that is overdue. Returns its new deadline, or raises `Stopped`."""
        asked_at = time.monotonic()
        try:
            objection = self._worker.store.call(renew_clearance, self._cleared.intent_id, self._call.token)
        except Exception as error:  # Whatever keeps the fence from answering, the change must not leave.
            objection = f"the fence could not be asked ({type(error).__name__})"
        if objection:
            raise Stopped(f"{self._call.tool} is past its deadline, and {objection}")
        return asked_at + self.timeout

    def _with_running_jobs(self, ran: FunctionResult) -> FunctionResult:
        """Treats a tool that raised as still running while a job of its own is, so that the job stays fenced."""
        error, watch = ran.error, self._watch
        if error is None or watch is None or ran.still_running or is_declared_error(self._tool, error):
            return ran
        job = next((job for job in watch.jobs if not job.done()), None)
        if job is None:
            return ran
        late: Future[Any] = Future()
        job.add_done_callback(lambda _: late.set_exception(error))
        return replace(ran, still_running=late)

    def _conclude(self, ran: FunctionResult) -> Conclusion:
        if self._watch and ran.still_running:
            # The watch stays open, to stop what the tool may no longer send and to judge its late answer.
            return Conclusion(Outcome.UNKNOWN, self._watch.actions.copy())
        return conclude(self._tool, self._watch, ran.value, ran.error)

    def _report(self, ran: FunctionResult, conclusion: Conclusion) -> tuple[AttemptReport, str | None]:
        """Returns the report for the ledger, and why the attempt did not succeed if it didn't."""
        call, cleared, secrets = self._call, self._cleared, self._served.secrets
        reason = conclusion.reason(secrets, ran.error)
        payload = conclusion.payload(secrets, ran.value, reason)
        payload = payload if call.slot else shorten_read(payload)
        returned, is_unclear = ran.still_running is None, isinstance(ran.error, Unclear)
        return AttemptReport(
            cleared.intent_id, call.token, cleared.head, conclusion.outcome, payload, returned, is_unclear
        ), reason

    def _report_late(self, thread: Future[Any]) -> None:
        """Reports on a tool that has ended after its caller gave up on it."""
        error = NotSent("it was cancelled before it started") if thread.cancelled() else thread.exception()
        ran = self._with_running_jobs(FunctionResult(error=error) if error else FunctionResult(thread.result()))
        if ran.still_running:
            ran.still_running.add_done_callback(self._report_late)
        else:
            self._worker.outbox.put(settle, self._report(ran, self._conclude(ran))[0])


async def _settle(io: Invoker, worker: Worker, report: AttemptReport) -> None:
    """Records how an attempt ended. If the store can't take it now, it waits in the outbox."""
    try:
        await worker.store.perform(io, settle, report)
    except BaseException as error:
        worker.outbox.put(settle, report)
        if not isinstance(error, Exception):
            raise


async def _reconcile(io: Invoker, worker: Worker, unknown: Unsettled, session: object) -> None:
    """Asks the provider about an unknown effect, and records what it says."""
    effect = unknown.effect
    served = await io.blocking(worker.served, effect.release)
    spec = served.release.spec
    if cannot_ask(spec, effect):
        return
    if effect.release not in worker.serves:
        # Only the code that made an effect knows how to find it.
        await io.blocking(lambda: list(ask_providers(worker.backend, [unknown])))
        return
    reconciler = worker.attester.loader.tool(spec, effect.tool).reconciler
    assert reconciler is not None
    token = SENDING.set(Sending(spec, lambda: effect, session))
    ran = await io.invoke(partial(reconciler, effect), False, spec.timeout_of(effect.tool))
    SENDING.reset(token)
    if ran.error and not isinstance(ran.error, Exception):
        raise ran.error
    finding = finding_from(served.secrets, ran.value, ran.error)
    await io.blocking(worker.backend.call, record_finding, unknown, finding)


def _has_used_token(answer: FenceAnswer, token: str) -> bool:
    """Says whether the ledger now has the token, so that asking with it again would clear nothing."""
    return isinstance(answer, Cleared) or (isinstance(answer, Result) and answer.intent_id == token)


def _may_retry(tool: Tool, outcome: Outcome, error: Exception | None) -> bool:
    """Says whether another attempt is safe and may do better. A tool that returned has dealt with its own errors."""
    if error is None or isinstance(error, Failed | Unclear) or (isinstance(error, NotSent) and not error.may_retry):
        return False
    return tool.idempotent if outcome == Outcome.UNKNOWN else outcome == Outcome.NOT_SENT or tool.effect == "read"
