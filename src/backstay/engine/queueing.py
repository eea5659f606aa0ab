"""Labelling queued work with its release."""

from typing import Any

from backstay.core.errors import InvalidInput, Refused
from backstay.core.record import Record
from backstay.core.runs import Place, RunStatus
from backstay.core.schemas import violation
from backstay.core.snapshot import LiveRelease, Snapshot
from backstay.core.values import MAX_STATE_BYTES, checked_json, decode
from backstay.engine.holders import WAITING_SAVE_POLL_SECONDS
from backstay.engine.io import Io
from backstay.engine.operations import Context, hot_operation
from backstay.engine.runs import check_names
from backstay.store import agents, pruning, runs
from backstay.store.cas_statements import QUEUE_RUN
from backstay.store.transaction import Transaction


class Submission(Record, frozen=True, forbid_unknown_fields=True):
    run: str
    payload: Any
    tenant: str | None = None
    serves: tuple[str, ...] = ()
    """The releases that the submitter has loaded, if it is a worker."""


class Submitted(Record, frozen=True):
    run: str
    release: str
    status: RunStatus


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
        await io.sleep(WAITING_SAVE_POLL_SECONDS)
    return submitted


def _submit_under_lock(context: Context, work: Submission, body: str) -> Submitted | None:
    """None while a rollback's check has told submissions to wait."""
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
    """A submitter that runs another live release's code writes that release's format, and must get its label."""
    routed = snapshot.route(work.run, work.tenant, Place())
    if routed.id in work.serves:
        return routed
    own = next((release for release in snapshot.serving if release.id in work.serves), routed)
    return routed if own.spec.contract.queue == routed.spec.contract.queue else own


def _mismatch(release: LiveRelease, body: str) -> str | None:
    return violation(release.queue_schema, decode(body)) if release.queue_schema else None


def _take_place_in_queue(tx: Transaction, limit: int) -> None:
    """`queued_at_most` only counts up, so the runs are really counted once it reaches the limit."""
    queued = agents.get(tx).queued_at_most
    if queued >= limit and (queued := runs.count_queued(tx)) >= limit:
        raise Refused(
            f"the queue is full: {queued} runs wait, and the limit is {limit}",
            hint="Let workers catch up, cancel some with `backstay runs cancel`, or raise limits.queue.",
        )
    agents.update(tx, queued_at_most=queued + 1)
