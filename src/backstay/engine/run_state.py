"""Stores what a run has besides its calls: its queued payload, its saved state and its score."""

from typing import Any

from backstay.core.calls import Effect, IntentRow, Outcome, Planned, Result
from backstay.core.errors import InvalidInput, Refused
from backstay.core.record import Record
from backstay.core.runs import Place, RunRow, RunStatus, SavedState, StateSave
from backstay.core.schemas import violation
from backstay.core.snapshot import LiveRelease, Snapshot
from backstay.core.values import MAX_STATE_BYTES, checked_json, decode, to_text
from backstay.engine.effects import effect_of, effects_of, find_intent, result_of
from backstay.engine.operations import Context, Io, Role, hot_operation, operation
from backstay.engine.runs import check_names, find_run
from backstay.store import agents, events, intents, pruning, runs
from backstay.store.cas_statements import QUEUE_RUN, SAVE_STATE
from backstay.store.transaction import Transaction

_POLL_SECONDS = 0.05


class RecordedCall(Record, frozen=True):
    """What is needed to make an intent's call again."""

    row: IntentRow
    answer: Planned | Result
    given: dict[str, Any]
    """Its first event's payload."""


class Submission(Record, frozen=True, forbid_unknown_fields=True):
    """Work that is put in the queue."""

    run: str
    payload: Any
    tenant: str | None = None
    serves: tuple[str, ...] = ()
    """The releases that the submitter has loaded, if it is a worker."""


class Submitted(Record, frozen=True):
    """A run that was submitted, with the release that it is labelled with."""

    run: str
    release: str
    status: RunStatus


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
        await io.sleep(_POLL_SECONDS)


def _is_overtaken(context: Context, save: StateSave) -> bool:
    """Says whether a later save by the same caller got there first. If not, saves have been told to wait."""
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
    """Refuses a score that is not from 0 to 1."""
    if not 0 <= score <= 1:
        raise InvalidInput(f"a score is a number from 0 to 1, not {score}")


def held_run(tx: Transaction, run_id: str, holder: str) -> RunRow:
    """Returns a run, or raises `Refused` unless this is still its holder."""
    run = find_run(tx, run_id)
    if run.holder != holder:
        raise Refused(f"run {run_id} was left, or a later holder has taken it over")
    return run


@hot_operation
async def submit(context: Context, io: Io, work: Submission) -> Submitted:
    """Label queued work with the release that takes it. Submitting the same work again changes nothing."""
    check_names(work.run, work.tenant)
    body = checked_json(work.payload, "a payload", MAX_STATE_BYTES).decode()
    snapshot = context.catalog.cached
    if snapshot and snapshot.active:
        release = _release_for(snapshot, work)
        params = {
            "agent": context.agent,
            "run": work.run,
            "tenant": work.tenant,
            "release": release.id,
            "epoch": snapshot.epoch,
            "most_queued": snapshot.policy.limit(release.spec, "queue"),
            "payload_version": release.spec.contract.queue.writes,
            "body": body,
        }
        if not _mismatch(release, body) and (await io.commit(context.store, (QUEUE_RUN, params))) is True:
            return Submitted(work.run, release.id, RunStatus.QUEUED)
    while not (submitted := await io.blocking(_submit_under_lock, context, work, body)):
        await io.sleep(_POLL_SECONDS)
    return submitted


def _submit_under_lock(context: Context, work: Submission, body: str) -> Submitted | None:
    """Submits work that `QUEUE_RUN` did not. Returns None while a rollback's check has told submissions to wait."""
    with context.write() as tx:
        until = agents.get(tx).saves_wait_until
        if until and until > tx.now:
            return None
        snapshot = context.catalog.snapshot(tx)
        if existing := runs.get(tx, work.run):
            if pruning.pruned_turn(tx, work.run) is not None:
                raise Refused(
                    f"run {work.run} has already been done, and its records were pruned",
                    hint="To do the work again on purpose, use a new run id.",
                )
            if (runs.payload(tx, work.run), existing.tenant) != (decode(body), work.tenant):
                raise Refused(
                    f"run {work.run} already exists, with another payload or tenant", hint="Use a new run id."
                )
            return Submitted(work.run, existing.release, existing.status)
        release = _release_for(snapshot, work)
        if problem := _mismatch(release, body):
            raise InvalidInput(f"the payload does not match the queue schema of {release.id}: {problem}")
        _take_place_in_queue(tx, snapshot.policy.limit(release.spec, "queue"))
        runs.insert(tx, work.run, work.tenant, release.id, snapshot.epoch)
        runs.set_payload(tx, work.run, body, release.id, release.spec.contract.queue.writes)
        return Submitted(work.run, release.id, RunStatus.QUEUED)


def _release_for(snapshot: Snapshot, work: Submission) -> LiveRelease:
    """Chooses the work's label. A submitter that has another live release's code writes that release's format."""
    routed = snapshot.route(work.run, work.tenant, Place())
    if routed.id in work.serves:
        return routed
    own = next((release for release in snapshot.serving if release.id in work.serves), routed)
    return routed if own.spec.contract.queue == routed.spec.contract.queue else own


def _mismatch(release: LiveRelease, body: str) -> str | None:
    return violation(release.queue_schema, decode(body)) if release.queue_schema else None


def _take_place_in_queue(tx: Transaction, limit: int) -> None:
    """Refuses work if the queue is full. `queued_at_most` only rises, so at the limit the runs are counted."""
    queued = agents.get(tx).queued_at_most
    if queued >= limit and (queued := runs.count_queued(tx)) >= limit:
        raise Refused(
            f"the queue is full: {queued} runs wait, and the limit is {limit}",
            hint="Let workers catch up, cancel some with `backstay runs cancel`, or raise limits.queue.",
        )
    agents.update(tx, queued_at_most=queued + 1)
