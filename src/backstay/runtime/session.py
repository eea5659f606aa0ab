"""A caller's session with a run. It is written once over an `Invoker`, for blocking and async callers."""

import threading
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from backstay.core.calls import PENDING, Call, CallForm, Effect, Outcome, Planned, PlannedAt, Result, StepCheckpoint
from backstay.core.errors import BackstayError, InvalidInput, Refused, StoreUnavailable
from backstay.core.health import Usage
from backstay.core.models import model_drift
from backstay.core.offline import OfflineScore
from backstay.core.runs import Again, Entered, Place, RunEntry, RunExit, StateSave, TurnMessage
from backstay.core.schemas import ANY_VALUE, violation
from backstay.core.tracker import Caller, CallTracker, ModelCall
from backstay.core.values import MAX_NAME_LENGTH, MAX_STATE_BYTES, checked_json, decode, storable
from backstay.engine import run_state, runs
from backstay.engine.chats import note_delivery
from backstay.engine.current import SENDING
from backstay.engine.drift import report_run_drift
from backstay.engine.operations import new_id, run_blocking
from backstay.manifest.tool_types import ToolTypes
from backstay.runtime.dispatch import Dispatcher, Sender, identify_call
from backstay.runtime.entering import OfflineEntry, enter_run
from backstay.runtime.invoking import BLOCKING, Invoker
from backstay.runtime.outage import unchanged
from backstay.runtime.worker import Worker

_ADDING_USAGE = threading.Lock()
_REFUSALS = (Outcome.BLOCKED, Outcome.STALE)


class RunSession:
    """One caller's use of a run, from entering it to leaving it."""

    def __init__(self, worker: Worker, entry: RunEntry, entered: Entered) -> None:
        self.run_id = entry.run
        self.offline: OfflineEntry | None = None
        """Set while the turn began with the store down, and has yet to join its run."""
        self.owes_replan = False
        self.has_left = False
        self._types: dict[str, ToolTypes] = {}
        self._served = worker.served(entered.release)
        self.release = self._served.release
        self.secrets = self._served.secrets
        self._worker = worker
        self._worker_id = worker.id
        self._store = worker.store
        self._unreported_drift: tuple[str, str] | None = None
        self._began = time.monotonic()
        self._usage: Usage | None = None
        self._start(entry, entered)

    def _start(self, entry: RunEntry, entered: Entered) -> None:
        self.tenant = entered.tenant
        self.planned_at = PlannedAt(entered.release, entered.epoch)
        self.earlier = entered.earlier
        self.replays = entered.replays
        self._token = entry.holder
        self._message = entry.message
        self._entered = entered
        self._identities = entered.identities()
        if entry.again == "replay":
            # A replay covers every turn, and a call is matched with the latest turn that made it.
            latest = {effect.slot: effect for effect in sorted(entered.earlier, key=lambda effect: effect.turn)}
            entered = replace(entered, earlier=[each for each in entered.earlier if latest[each.slot] is each])
        self._track(entered)

    @property
    def payload(self) -> Any:
        """What was submitted for the run. Only the store knows that."""
        if self.offline:
            run_blocking(self.reach_store(BLOCKING))
        return self._entered.payload

    def _track(self, entered: Entered) -> None:
        self.turn = entered.turn
        caller = Caller(self.run_id, self._token, self._worker.id, self.release, self.tenant)
        self._tracker = CallTracker(caller, entered)
        self._dispatcher = Dispatcher(self._worker, self._served, self._tracker)

    def limit_to(self, turn: int, also: Collection[int] = ()) -> None:
        """Makes a replay cover only these turns, with new calls in `turn`. It must come before the first call."""
        turns = {turn, *also}
        self._track(replace(self._entered, turn=turn, earlier=[each for each in self.earlier if each.counts_in(turns)]))

    @classmethod
    async def enter(
        cls,
        io: Invoker,
        worker: Worker,
        run_id: str,
        tenant: str | None,
        again: Again | None,
        message: TurnMessage | None = None,
    ) -> "RunSession":
        """Enters a run, displacing whoever held it. While the store is down, the turn begins offline."""
        if again not in (None, "replay", "continue"):
            raise InvalidInput(f'again is "replay" or "continue", not {again!r}')
        if not worker.started:
            await io.blocking(worker.start)
        if worker.offline_turns and (earlier := worker.offline_turns.pop(run_id, None)):
            earlier.overtake()
        place = Place(worker.name, worker.attester.environment.workspace)
        entry = RunEntry(run_id, tenant, again, new_id(), worker.id, place, worker.serves, message=message)
        try:
            return cls(worker, *await enter_run(io, worker, entry))
        except StoreUnavailable as outage:
            offline = OfflineEntry(worker, entry, outage)
        session = cls(worker, entry, offline.entered)
        session.offline = offline
        return session

    async def reach_store(self, io: Invoker, *, patient: bool = True) -> None:
        """Makes sure that the store knows all that this session does, or raises `StoreUnavailable` or `Refused`."""
        self._check_process()
        if self._store.error:
            await self._store.check(io, patient=patient)
        if offline := self.offline:
            await io.blocking(offline.join, self._start)
            self.offline = None
        if drift := self._unreported_drift:
            source, detail = drift
            await io.blocking(self._store.call, report_run_drift, self.run_id, self._token, source, detail)
            self._unreported_drift = None

    async def obstacle_to(self, io: Invoker, tool: str) -> BackstayError | None:
        """Returns why a call can't be put to the store now, if it can't. Ask before building the call."""
        self._check_process()
        if not (self.offline or self._store.error or self._unreported_drift):
            return None
        is_write = (known := self.release.spec.tools.get(tool)) is not None and known.effect == "write"
        try:
            await self.reach_store(io, patient=is_write)
        except (StoreUnavailable, Refused) as obstacle:
            if is_write and (offline := self.offline):
                offline.blocked += 1
            return obstacle
        return None

    def _check_process(self) -> None:
        """Refuses a forked child, whose copy of the tracker would take its calls for retries of its siblings'."""
        if self._worker.id != self._worker_id:
            raise Refused(
                f"run {self.run_id} was entered before this process was forked, so only its parent can use it",
                hint="Use threads, or let each process enter a run of its own with `agent.run(...)`.",
            )

    async def leave(self, io: Invoker, *, raised: bool, failed: bool) -> None:
        """Leaves the run. If the store is down, it is told later. Until then a retry of the run replays."""
        self.has_left = True
        if self._worker.id != self._worker_id:
            return  # A forked child leaves the run to its parent.
        if (offline := self.offline) is not None and await io.blocking(offline.end, raised=raised, failed=failed):
            return
        seconds = round(time.monotonic() - self._began, 4)
        exit = RunExit(self.run_id, self._token, raised, failed, self.owes_replan, seconds, self._usage)
        outbox = self._worker.outbox
        try:
            if self._tracker.delivered_late:
                await self._note_deliveries(io)
            if outbox and not await io.blocking(outbox.flush):
                outbox.put(runs.leave, exit)
            else:
                await self._worker.store.perform(io, runs.leave, exit, unchanged)
        except BaseException as error:
            outbox.put(runs.leave, exit)
            if not isinstance(error, StoreUnavailable):
                raise

    async def send(
        self,
        io: Invoker,
        tool: str,
        args: Any,
        step: str | None = None,
        planned: PlannedAt | ModelCall | None = None,
        sender: Sender | None = None,
        *,
        only_if_new: bool = False,
        stutter: bool = False,
        context: Any = None,
    ) -> Result:
        """Makes a call. `planned` says when a model planned it, if that is known."""
        obstacle = await self.obstacle_to(io, tool)
        call = self._build(tool, args, step, planned, context, stutter=stutter)
        call = replace(call, only_if_new=True) if only_if_new else call
        result = await self._dispatcher.dispatch(io, call, sender, obstacle, self, context)
        if self._tracker.delivered_late:
            await self._note_deliveries(io)
        # An integration that sends its own calls knows how it wrapped their receipts.
        return self._as_first_returned(call, result) if result.replayed and sender is None else result

    def _as_first_returned(self, call: Call, replay: Result) -> Result:
        """Gives a replayed receipt the type that the tool declares."""
        return replace(replay, receipt=self.types_of(call.tool).restored(replay.receipt))

    async def _note_deliveries(self, io: Invoker) -> None:
        """Tells the ledger of successes that were seen late, so that the next message's turn doesn't inherit them."""
        late = self._tracker.delivered_late
        with suppress(StoreUnavailable):
            for intent_id in sorted(late) if self._message else ():
                await io.blocking(self._store.call, note_delivery, intent_id, True)
                late.discard(intent_id)

    @staticmethod
    def of_calling_tool(worker: Worker, tenant: str | None) -> "RunSession | None":
        """Returns the session whose tool is running this code, if it is of the same agent and tenant."""
        sending = SENDING.get()
        session: RunSession | None = sending.session if sending else None
        if session is None or session.has_left or tenant not in (None, session.tenant):
            return None
        return session if session._store.agent == worker.backend.agent else None

    async def needs_approval(self, io: Invoker, tool: str, args: Any, planned: ModelCall, context: Any) -> bool:
        """Records the call, which the same `send` then takes up."""
        obstacle = await self.obstacle_to(io, tool)
        call = self._build(tool, args, None, planned, context, plan_only=True)
        answer = None if call.stutter else await self._dispatcher.plan(io, call, obstacle)
        if not isinstance(answer, Result) or answer.outcome == Outcome.SUCCEEDED:
            self._tracker.release(call)
        return isinstance(answer, Result) and answer.outcome == Outcome.AWAITING_APPROVAL

    def checkpoint(self) -> StepCheckpoint:
        """Starts a model's next step. It is to a framework's history what `save` is to a run's state."""
        return StepCheckpoint(
            self.run_id, self.planned_at.release, self.planned_at.epoch, self.turn, *self._tracker.next_step()
        )

    def number_steps_after(self, checkpoint: StepCheckpoint) -> None:
        """Keeps a history that an earlier attempt at this turn left from vouching for this attempt's calls."""
        if (checkpoint.run, checkpoint.turn) == (self.run_id, self.turn) and not self.offline:
            self._tracker.step = max(self._tracker.step, checkpoint.step)

    def confirm_before(self, checkpoint: StepCheckpoint, answered: Iterable[tuple[str, Any]] = ()) -> None:
        """Confirms what the model had seen at that step, and the step's calls that it is now shown to succeed."""
        if checkpoint.run == self.run_id and checkpoint.turn <= self.turn:
            fingerprints = {self.identify(*call).fingerprint for call in answered}
            self._tracker.confirm_before(checkpoint.turn, checkpoint.step, checkpoint.unseen, fingerprints)

    def confirm(self, successes: Iterable[Effect]) -> None:
        """Notes that the caller was shown these successes."""
        self._tracker.confirm(effect.id for effect in successes)

    def _build(
        self,
        name: str,
        args: Any,
        step: str | None,
        planned: PlannedAt | ModelCall | None,
        context: Any = None,
        *,
        plan_only: bool = False,
        stutter: bool = False,
    ) -> Call:
        self.owes_replan = False
        if name not in self.release.spec.tools:
            name = storable(str(name))[:MAX_NAME_LENGTH]
        form = self.identify(name, args, step, context)
        return self._tracker.build(
            new_id(), name, form, time.monotonic(), planned, plan_only=plan_only, stutter=stutter
        )

    def identify(self, name: str, args: Any, step: str | None = None, context: Any = None) -> CallForm:
        """Returns a call's converted arguments and its identity."""
        tool, types, args = self.release.spec.tools.get(name), self.types_of(name), {} if args is None else args
        run, tenant = self.run_id, self.tenant
        return identify_call(name, tool, args, step, run, tenant, self.secrets, types, context, self._identities)

    def function_of(self, name: str) -> Callable[..., Any]:
        """Returns the function that the release has for a tool."""
        return self._worker.attester.loader.tool(self.release.spec, name).function

    def types_of(self, name: str) -> ToolTypes:
        """Returns what the tool's function declares."""
        known = self._types
        if name not in known and name in self.release.spec.tools:
            with suppress(Refused):  # Its code was reloaded, which sending it will report.
                known[name] = self._worker.attester.loader.tool(self.release.spec, name).types
        return known.get(name) or ToolTypes(None, ANY_VALUE)

    async def plan(self, io: Invoker, tool: str, args: Any, step: str | None, context: Any = None) -> "PlannedCall":
        """Records a call without sending it."""
        obstacle = await self.obstacle_to(io, tool)
        call = self._build(tool, args, step, None, context, plan_only=True)
        return PlannedCall(self, call, await self._dispatcher.plan(io, call, obstacle), context)

    async def recorded_plan(self, io: Invoker, intent_id: str) -> "PlannedCall":
        """Takes up an intent of this run from the ledger."""
        await self.reach_store(io)
        recorded = await io.blocking(self._store.call, run_state.recorded_call, self.run_id, intent_id)
        row, given = recorded.row, recorded.given
        inexact = given.get("redacted") or given.get("args") is None
        call = Call(
            token="",
            run=self.run_id,
            holder=self._token,
            worker=self._worker.id,
            release=self.release.id,
            tenant=self.tenant,
            tool=row.tool,
            args=given.get("args"),
            digest=row.digest,
            fingerprint=row.fingerprint,
            turn=row.turn,
            slot=row.slot,
            checkpoint=0,
            key=given.get("key"),
            problem="the ledger doesn't hold its exact arguments; make the same call again" if inexact else None,
            planned=row.planned_at,
            intent=row.id,
            context=given.get("context"),
        )
        return PlannedCall(self, call, recorded.answer, call.context)

    async def carried(self, io: Invoker) -> list[runs.CarriedCall]:
        """Returns the stale plans whose arguments a bridge has converted for this release."""
        await self.reach_store(io)
        return await io.blocking(self._store.call, runs.carried_calls, self.run_id)

    async def dispatch_plan(self, io: Invoker, call: Call, context: Any) -> Result:
        """Sends a call that was planned, if the fence still allows it."""
        obstacle = await self.obstacle_to(io, call.tool)
        call = replace(call, token=new_id(), checkpoint=self._tracker.step)
        result = await self._dispatcher.dispatch(io, call, None, obstacle, self, context)
        await self._note_deliveries(io)
        return self._as_first_returned(call, result) if result.replayed else result

    async def save(self, io: Invoker, state: Any) -> None:
        """Saves the run's state, with a note of the effects that the caller has not seen succeed."""
        body = checked_json(state, "the state", MAX_STATE_BYTES)
        schema = self._served.state_schema
        if schema and (problem := violation(schema, decode(body))):
            raise InvalidInput(f"the state does not match the state schema of {self.release.id}: {problem}")
        await self.reach_store(io)
        version = self.release.spec.contract.state.writes
        save = StateSave(self.run_id, self._token, version, body.decode(), *self._tracker.next_step())
        await self._worker.store.perform(io, run_state.save_state, save, unchanged)

    async def load(self, io: Invoker, resume: bool) -> Any:
        """Returns the saved state, or None. With `resume`, the calls that the save had seen are confirmed."""
        await self.reach_store(io)
        saved = await io.blocking(self._store.call, run_state.load_state, self.run_id, self._token)
        if saved is None:
            return None
        if resume:
            self._tracker.confirm_before(self.turn, saved.revision, decode(saved.unseen))
        return decode(saved.body)

    async def acknowledge(self, io: Invoker, intent_ids: Collection[str] | None) -> list[Effect]:
        """Confirms those of these effects that have succeeded, and returns them. None stands for all."""
        asked = [each for each in self._tracker.unconfirmed_effects() if intent_ids is None or each in intent_ids]
        effects = await io.blocking(self._store.call, run_state.get_effects, asked) if asked else []
        successes = [effect for effect in effects if effect.outcome == Outcome.SUCCEEDED]
        self.confirm(successes)
        return successes

    def add_usage(self, usage: Usage) -> None:
        """Adds a model call to the turn's tokens and cost, which are stored when it ends."""
        with _ADDING_USAGE:
            self._usage = self._usage + usage if self._usage else usage

    async def report_model(self, io: Invoker, answered: str, name: str | None = None) -> None:
        """Blocks this run's writes unless the model that answered is one of the release's."""
        if detail := model_drift(self.release, answered, name):
            await self.report_drift(io, "model", detail)

    async def report_drift(self, io: Invoker, source: str, detail: str) -> None:
        """Blocks this run's writes. If the store is down, it is told before the next call."""
        self._unreported_drift = self._unreported_drift or (source, detail)
        if not self.offline:
            with suppress(StoreUnavailable):
                await self.reach_store(io, patient=False)

    async def score(self, io: Invoker, score: float) -> None:
        """Records how well the run went, later if the store is down."""
        run_state.check_score(score)
        if not self.offline:
            try:
                return await io.blocking(self._store.call, run_state.score_run, self.run_id, score)
            except StoreUnavailable as outage:
                self._worker.offline_snapshot(outage)
        where = (self.run_id, self.tenant, self.planned_at.release, self.planned_at.epoch)
        return self._worker.record_later(OfflineScore(*where, self._worker.last_known.store_time(), float(score)))


class PlannedCall:
    """A recorded call, with the latest answer that it got."""

    def __init__(self, session: RunSession, call: Call, answer: Planned | Result, context: Any) -> None:
        self._session = session
        self._context = context
        self._final: Result | None = None
        if isinstance(answer, Planned):
            self.latest = Result(Outcome.AUTHORIZED, answer.intent_id)
            call = replace(call, planned=answer.planned_at, head=answer.head)
        else:
            self.latest = answer
            if answer.outcome in _REFUSALS or (call.slot is None and answer.outcome not in PENDING):
                self._final = answer
        pinned = answer.intent_id if self.latest.outcome in PENDING else call.intent
        self.call = replace(call, plan_only=False, intent=pinned, unconfirmed_effects=())

    async def dispatch(self, io: Invoker) -> Result:
        """Sends the call, unless its answer is already final."""
        if self._final:
            # It went stale before this session began, which may plan again without entering once more.
            self._session.owes_replan |= self._final.outcome == Outcome.STALE
            return self._final
        self.latest = result = await self._session.dispatch_plan(io, self.call, self._context)
        if result.outcome not in (*_REFUSALS, *PENDING):
            # A retry is a new intent under the same request key, so from here on the key alone names it.
            self.call = replace(self.call, intent=None)
        return result
