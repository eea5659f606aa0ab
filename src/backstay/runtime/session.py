"""Holding a run. The logic is written once, over an `Invoker`; `Run` and the integrations pick the flavour."""

from collections.abc import Collection, Iterable
from functools import partial
from typing import Any

from msgspec.structs import replace

from backstay.core.calls import PENDING, Effect, Outcome, Result
from backstay.core.checkpoints import StepCheckpoint
from backstay.core.errors import InvalidInput, StoreUnavailable
from backstay.core.intents import Call, IntentRow, Planned, PlannedAt
from backstay.core.models import same_model
from backstay.core.runs import Again, Entered, Entry, Exit, Place, Save
from backstay.core.schemas import violation
from backstay.core.tracker import CallTracker
from backstay.core.values import MAX_NAME_LENGTH, MAX_STATE_BYTES, checked_json, decode, storable
from backstay.engine import holders, runs
from backstay.engine.drift import report_run_drift
from backstay.engine.ids import new_id
from backstay.runtime.dispatch import Dispatcher, Sender
from backstay.runtime.forming import Form, form_call
from backstay.runtime.invoking import Invoker
from backstay.runtime.reading import accept_records
from backstay.runtime.worker import Worker

_REFUSALS = (Outcome.BLOCKED, Outcome.STALE)


class RunSession:
    def __init__(self, worker: Worker, run_id: str, token: str, entered: Entered) -> None:
        self.run_id = run_id
        self.tenant = entered.tenant
        self.payload = entered.payload
        self.stamp = PlannedAt(entered.release, entered.epoch)
        served = worker.served(entered.release)
        self.release = served.release
        self._served = served
        self._worker = worker
        self._backend = worker.backend
        self._token = token
        self.turn = entered.turn
        self.earlier = entered.earlier
        self._step_of_earlier = {effect.id: effect.checkpoint for effect in entered.earlier}
        self._saves = entered.saves
        self._tracker = CallTracker(entered.turn, entered.earlier)
        self._dispatcher = Dispatcher(worker, served, self._tracker)
        self.owes_replan = False
        self._rekeyed: set[tuple[str, str]] = set()

    @classmethod
    async def enter(
        cls, io: Invoker, worker: Worker, run_id: str, tenant: str | None, again: Again | None
    ) -> "RunSession":
        if again not in (None, "replay", "continue"):
            raise InvalidInput(f'again is "replay" or "continue", not {again!r}')
        if not worker.started:
            await io.blocking(worker.start)
        if worker.outbox:
            await io.blocking(worker.outbox.flush)
        place = Place(worker.name, worker.attester.environment.workspace)
        read: tuple[str, ...] = ()
        while True:
            entry = Entry(run_id, tenant, again, new_id(), worker.id, place, worker.serves, read)
            entered = await worker.perform_twice(io, runs.enter, entry, partial(replace, is_repeat=True))
            if isinstance(entered, Entered):
                break
            await io.blocking(worker.check, entered.release)
            if entered.records:
                read = await io.blocking(accept_records, worker, entered)
        if worker.is_behind(entered.epoch):
            await io.blocking(worker.catch_up)
            # After a restore of the store, the id may name another release than the one that was loaded.
            await io.blocking(worker.check, entered.release)
        session = cls(worker, run_id, entry.holder, entered)
        tools = session.release.spec.tools
        for tool, other in {(effect.tool, effect.release) for effect in entered.earlier}:
            if other != entered.release and tool in tools:
                earlier = await io.blocking(worker.served, other)
                if earlier.release.spec.tools[tool].key != tools[tool].key:
                    session._rekeyed.add((tool, other))
        return session

    async def leave(self, io: Invoker, *, raised: bool, failed: bool) -> None:
        """An unavailable store is told later. Until then the run is unfinished, and a retry replays."""
        exit = Exit(self.run_id, self._token, raised, failed, self.owes_replan)
        outbox = self._worker.outbox
        try:
            if outbox and not await io.blocking(outbox.flush):
                outbox.put(runs.leave, exit)
            else:
                await self._worker.perform_twice(io, runs.leave, exit)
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
        planned: PlannedAt | StepCheckpoint | None = None,
        sender: Sender | None = None,
        only_if_new: bool = False,
    ) -> Result:
        """`planned` is the `stamp` of the holder under whom a model planned the call, or that step's `mark`."""
        call = self._form(tool, args, step, planned, False)
        return await self._dispatcher.dispatch(io, replace(call, only_if_new=True) if only_if_new else call, sender)

    async def needs_approval(self, io: Invoker, tool: str, args: Any, planned: StepCheckpoint | None) -> bool:
        """Records the call, which the same `send` then takes up."""
        call = self._form(tool, args, None, planned, True)
        answer = await self._dispatcher.plan(io, call)
        if call.slot and (isinstance(answer, Planned) or answer.outcome == Outcome.SUCCEEDED):
            self._tracker.close(tool, call.slot, Outcome.AUTHORIZED)
        return isinstance(answer, Result) and answer.outcome == Outcome.AWAITING_APPROVAL

    def mark(self) -> StepCheckpoint:
        """Starts a model's next step. It is to a framework's history what `save` is to a run's state."""
        self._saves = step = self._saves + 1
        return StepCheckpoint(
            self.run_id, self.stamp.release, self.stamp.epoch, self.turn, step, self._tracker.not_seen()
        )

    def take_up(self, mark: StepCheckpoint, answered: Iterable[tuple[str, Any]] = ()) -> None:
        """Counts as seen what the model had seen at that step, and the step's calls that it is now shown to succeed."""
        if (mark.run, mark.turn) == (self.run_id, self.turn):
            self._saves = max(self._saves, mark.step)
            self._tracker.resume(mark.step, set(mark.unseen))
            self._tracker.accept_answered({self.identify(*call).fingerprint for call in answered}, mark.step)

    def prefer(self, pending: IntentRow) -> None:
        """The next equal call of its step is this intent, and not a twin that has been sent."""
        if pending.slot and not pending.keyed:
            self._tracker.prefer(pending.slot, pending.checkpoint)

    def keep_to(self, turn: int, also: Collection[int] = ()) -> None:
        """Makes a replay cover only these turns, with new calls in `turn`. It must come before the first call."""
        self.turn = turn
        self._tracker = CallTracker(
            turn, [effect for effect in self.earlier if effect.turn == turn or effect.turn in also]
        )
        self._dispatcher = Dispatcher(self._worker, self._served, self._tracker)

    def identify(self, name: str, args: Any, step: str | None = None) -> Form:
        tool = self.release.spec.tools.get(name)
        return form_call(name, tool, {} if args is None else args, step, self.run_id, self.tenant, self._served.secrets)

    async def plan(self, io: Invoker, tool: str, args: Any, step: str | None) -> "Plan":
        call = self._form(tool, args, step, None, True)
        return Plan(self, call, await self._dispatcher.plan(io, call))

    async def recorded_plan(self, io: Invoker, intent_id: str) -> "Plan":
        recorded = await io.blocking(self._backend.call, holders.recorded_call, self.run_id, intent_id)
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
            planned=row.stamp,
            intent=row.id,
        )
        return Plan(self, call, recorded.answer)

    async def carried(self, io: Invoker) -> list[runs.CarriedCall]:
        return await io.blocking(self._backend.call, runs.carried_calls, self.run_id)

    async def dispatch_plan(self, io: Invoker, call: Call) -> Result:
        return await self._dispatcher.dispatch(io, replace(call, token=new_id(), checkpoint=self._saves), None)

    def _form(
        self, name: str, args: Any, step: str | None, planned: PlannedAt | StepCheckpoint | None, plan_only: bool
    ) -> Call:
        self.owes_replan = False
        tool = self.release.spec.tools.get(name)
        if tool is None:
            name = storable(str(name))[:MAX_NAME_LENGTH]
        form = self.identify(name, args, step)
        slot, turn, planned_at = None, self.turn, None
        by_model = isinstance(planned, StepCheckpoint)
        if isinstance(planned, StepCheckpoint):
            planned_at = planned.step if (planned.run, planned.turn) == (self.run_id, turn) else None
            planned = planned.stamp
        doubts: tuple[str, ...] = ()
        if tool and tool.effect == "write" and not form.problem:
            keyless = form.key is None
            slot = self._tracker.claim(form.fingerprint, planned_at) if keyless else f"{form.fingerprint}:{form.digest}"
            turn = self._tracker.turn_of(slot)
            if found := self._tracker.unconfirmed_effects(name):
                # A business key tells a call only from effects that were made under the same key template.
                doubts = tuple(doubt.intent_id for doubt in found if keyless or (name, doubt.release) in self._rekeyed)
        return Call(
            token=new_id(),
            run=self.run_id,
            holder=self._token,
            worker=self._worker.id,
            release=self.release.id,
            tenant=self.tenant,
            tool=name,
            args=form.args,
            digest=form.digest,
            fingerprint=form.fingerprint,
            turn=turn,
            slot=slot,
            checkpoint=self._saves if planned_at is None else planned_at,
            key=form.key,
            redacted=form.redacted,
            unconfirmed_effects=doubts,
            firm_effects=doubts and self._firm(doubts, by_model, planned_at),
            problem=form.problem,
            plan_only=plan_only,
            planned=planned,
        )

    def _firm(self, doubts: tuple[str, ...], by_model: bool, step: int | None) -> tuple[str, ...]:
        """Code that is run again must get past a call that failed before it comes to the successes that followed.

        A model may instead be going back to words that it has since reworded, unless one step made both calls.
        """
        earlier = self._step_of_earlier
        return tuple(doubt for doubt in doubts if doubt not in earlier or (by_model and earlier[doubt] != step))

    async def save(self, io: Invoker, state: Any) -> None:
        body = checked_json(state, "the state", MAX_STATE_BYTES)
        schema = self._served.state_schema
        if schema and (problem := violation(schema, decode(body))):
            raise InvalidInput(f"the state does not match the state schema of {self.release.id}: {problem}")
        self._saves = revision = self._saves + 1
        version = self.release.spec.contract.state.writes
        save = Save(self.run_id, self._token, version, body.decode(), revision, self._tracker.not_seen())
        await self._worker.perform_twice(io, holders.save_state, save)

    async def load(self, io: Invoker, resume: bool) -> Any:
        saved = await io.blocking(self._backend.call, holders.load_state, self.run_id, self._token)
        if saved is None:
            return None
        if resume:
            self._tracker.resume(saved.revision, set(decode(saved.unseen)))
        return decode(saved.body)

    async def acknowledge(self, io: Invoker, intent_ids: Collection[str] | None) -> list[Effect]:
        """None stands for all."""
        in_doubt = self._tracker.in_doubt()
        asked = [intent_id for intent_id in in_doubt if intent_ids is None or intent_id in intent_ids]
        effects = await io.blocking(self._backend.call, holders.get_effects, asked) if asked else []
        successes = [effect for effect in effects if effect.outcome == Outcome.SUCCEEDED]
        self._tracker.accept(in_doubt[effect.id] for effect in successes)
        return successes

    async def report_model(self, io: Invoker, answered: str) -> None:
        model = self.release.model
        if model.id and not same_model(model, answered):
            await self.report_drift(io, "model", f"model {answered} answered, and {self.release.id} has {model.id}")

    async def report_drift(self, io: Invoker, source: str, detail: str) -> None:
        """Blocks this run's writes."""
        await io.blocking(self._backend.call, report_run_drift, self.run_id, self._token, source, detail)

    async def score(self, io: Invoker, score: float) -> None:
        await io.blocking(self._backend.call, holders.score_run, self.run_id, score)


class Plan:
    """A recorded call, and how it last stood."""

    def __init__(self, session: RunSession, call: Call, answer: Planned | Result) -> None:
        self._session = session
        self._final: Result | None = None
        if isinstance(answer, Planned):
            self.latest = Result(Outcome.AUTHORIZED, answer.intent_id)
            call = replace(call, planned=answer.stamp, head=answer.head)
        else:
            self.latest = answer
            if answer.outcome in _REFUSALS or call.slot is None:
                self._final = answer
        pinned = answer.intent_id if self.latest.outcome in PENDING else call.intent
        self.call = replace(call, plan_only=False, intent=pinned, unconfirmed_effects=())

    async def dispatch(self, io: Invoker) -> Result:
        if self._final:
            # It went stale before this holder came, who may plan again without entering once more.
            self._session.owes_replan |= self._final.outcome == Outcome.STALE
            return self._final
        self.latest = result = await self._session.dispatch_plan(io, self.call)
        if result.outcome not in (*_REFUSALS, *PENDING):
            # A retry is a new intent under the same request key, so from here on the key alone names it.
            self.call = replace(self.call, intent=None)
        return result
