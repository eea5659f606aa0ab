"""One call, from the caller's arguments to its result: clear it, send it, settle it."""

import time
from contextlib import suppress

from msgspec.structs import replace

from backstay.core.calls import AttemptReport, Call, Cleared, Outcome, Planned, RefusalCode, Result, Unsettled
from backstay.core.errors import BackstayError, InvalidInput, StoreUnavailable
from backstay.core.tracker import CallTracker
from backstay.core.values import to_text
from backstay.engine.clearance import clear, is_on_the_wire
from backstay.engine.clearance.recording import FenceAnswer
from backstay.engine.ids import new_id
from backstay.engine.settlement import settle
from backstay.runtime.invoking import Invoker
from backstay.runtime.offline import answer_without_store
from backstay.runtime.outbox import LATE_COMMIT_SECONDS
from backstay.runtime.reconciling import reconcile
from backstay.runtime.sending import Attempts, Sender
from backstay.runtime.worker import ServedRelease, Worker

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
