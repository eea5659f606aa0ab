"""What a run's holder does besides calling tools: its state, its earlier intents and its reports."""

from typing import Any

from backstay.core.calls import Effect, IntentRow, Outcome, Planned, Result
from backstay.core.errors import InvalidInput, Refused
from backstay.core.record import Record
from backstay.core.runs import RunRow, RunStatus, SavedState, StateSave
from backstay.core.values import to_text
from backstay.engine.effects import effect_of, effects_of, find_intent, result_of
from backstay.engine.io import Io
from backstay.engine.operations import Context, Role, hot_operation, operation
from backstay.engine.runs import find_run
from backstay.store import events, intents, runs
from backstay.store.cas_statements import SAVE_STATE
from backstay.store.transaction import Transaction

WAITING_SAVE_POLL_SECONDS = 0.05


class RecordedCall(Record, frozen=True):
    """Enough to make an intent's call again."""

    row: IntentRow
    answer: Planned | Result
    given: dict[str, Any]
    """Its first event's payload."""


@hot_operation
async def save_state(context: Context, io: Io, save: StateSave) -> None:
    """Save a run's state. Only its holder may, and only while its release is current."""
    params = {
        "agent": context.agent,
        "run": save.run,
        "holder": save.holder,
        "version": save.version,
        "revision": save.revision,
        "unseen": to_text(save.unseen),
        "body": save.body,
    }
    while not await io.commit(context.store, (SAVE_STATE, params)):
        if await io.blocking(_is_overtaken, context, save):
            return
        await io.sleep(WAITING_SAVE_POLL_SECONDS)


def _is_overtaken(context: Context, save: StateSave) -> bool:
    """Whether a later save of the same holder got there first, which is as good. If not, saves were told to wait."""
    with context.read() as tx:
        run = held_run(tx, save.run, save.holder)
        saved = runs.state_header(tx, run.id)
    if run.status != RunStatus.RUNNING:
        hint = "Enter the run again to go on under the active release." * (run.status == RunStatus.REPLAN_REQUIRED)
        raise Refused(f"the state was not saved: run {run.id} is {run.status}", hint=hint or None)
    return saved is not None and saved.revision > save.revision


@operation(Role.AGENT)
def load_state(context: Context, run: str, holder: str) -> SavedState | None:
    """A run's saved state."""
    with context.read() as tx:
        held_run(tx, run, holder)
        return runs.state(tx, run)


@operation(Role.AGENT)
def recorded_call(context: Context, run: str, intent_id: str) -> RecordedCall:
    """One of a run's intents."""
    with context.read() as tx:
        row = find_intent(tx, intent_id)
        if row.run != run:
            raise InvalidInput(f"intent {intent_id} belongs to run {row.run}, not to {run}")
        first = events.of_subjects(tx, [row.id])[row.id][0]
        pending = row.outcome == Outcome.AUTHORIZED
        answer = row.as_planned() if pending else result_of(effect_of(tx, context.catalog, row))
        return RecordedCall(row, answer, first.payload or {})


@operation(Role.VIEWER)
def get_effects(context: Context, ids: list[str]) -> list[Effect]:
    """The effects with these ids, oldest first."""
    with context.read() as tx:
        return effects_of(tx, context.catalog, intents.among(tx, ids))


@operation(Role.AGENT)
def score_run(context: Context, run: str, score: float) -> None:
    """Record how well a run went, from 0 to 1. A canary is judged by these too."""
    check_score(score)
    with context.write() as tx:
        runs.update(tx, find_run(tx, run).id, score=float(score))


def check_score(score: float) -> None:
    """Refuse a score that is not from 0 to 1."""
    if not 0 <= score <= 1:
        raise InvalidInput(f"a score is a number from 0 to 1, not {score}")


def held_run(tx: Transaction, run_id: str, holder: str) -> RunRow:
    run = find_run(tx, run_id)
    if run.holder != holder:
        raise Refused(f"run {run_id} was left, or a later holder has taken it over")
    return run
