"""Chooses the turn and the release that a run is entered in."""

from collections import defaultdict
from typing import get_args

from msgspec.structs import replace

from backstay.core.calls import RefusalCode
from backstay.core.errors import Refused
from backstay.core.offline import cannot_join, overtaken
from backstay.core.release import Release
from backstay.core.runs import BeganOffline, EarlierWrite, RunEntry, RunRow, RunStatus, TurnFailure
from backstay.core.snapshot import LiveRelease, Snapshot, Stage
from backstay.core.values import checked_name
from backstay.core.workers import cannot_serve
from backstay.engine.catalog import Catalog
from backstay.engine.operations import Context, Role, operation
from backstay.store import intents, pruning, runs, workers
from backstay.store.backups import era_of
from backstay.store.transaction import Transaction


def next_turn(tx: Transaction, run: RunRow, entry: RunEntry) -> int:
    """Returns the turn to enter. A new message starts a new one, whatever became of the last."""
    finished, message = run.status == RunStatus.FINISHED, entry.message
    if message is None:
        return run.turn + (finished and entry.again == "continue")
    if run.holder == entry.holder or run.status == RunStatus.QUEUED:
        return run.turn
    is_retry = not finished and message.digest and run.turn in runs.turns_of_message(tx, run.id, message.digest)
    return run.turn + (not is_retry)


def _refuse_if_pruned(tx: Transaction, run: RunRow, entry: RunEntry, number: int) -> None:
    """Refuses a turn whose records were pruned. Its writes can't be replayed, so they would be sent again."""
    if (pruned := pruning.pruned_turn(tx, run.id)) is None:
        return
    digest = entry.message and entry.message.digest
    first = min([number, *(runs.turns_of_message(tx, run.id, digest) if digest else ())])
    if entry.again == "replay" or first <= pruned:
        raise Refused(
            f"run {run.id} has done this work, and its records were pruned, so it can't be replayed",
            hint='To do it again on purpose, use a new run id. A new message, or again="continue", starts a new turn.',
        )


def begin_turn(tx: Transaction, run: RunRow, entry: RunEntry, number: int) -> tuple[list[EarlierWrite], list[int]]:
    """Carries over what earlier turns left unconfirmed, and records the entry's message.

    Returns the earlier effects that bear on the turn, and the turns that took its message before.
    """
    _refuse_if_pruned(tx, run, entry, number)
    message = entry.message
    if message and number != run.turn:
        intents.carry_unseen(tx, run.id, number)
        if run.status != RunStatus.FINISHED:
            # A turn that broke off may have successes that the model never saw. Its history will say which.
            intents.carry_over(tx, run.id, number, successes=message.has_history and run.status != RunStatus.WAITING)
    if message and message.digest:
        replays = runs.note_message(tx, run.id, message.digest, number)
    else:
        replays = [] if number != run.turn else redeliveries_of(tx, run.id).get(number, [])
    if entry.again == "replay":
        return intents.earlier(tx, run.id, 0), replays
    turns = {number, *replays}
    return [each for each in intents.earlier(tx, run.id, min(turns)) if each.counts_in(turns)], replays


def redeliveries_of(tx: Transaction, run: str) -> dict[int, list[int]]:
    """Returns, for each turn that took only messages which had come before, the turns that have taken them."""
    deliveries = runs.message_deliveries(tx, run)
    turns_of: defaultdict[str, list[int]] = defaultdict(list)
    replayed: defaultdict[int, list[int]] = defaultdict(list)
    for message, turn, _ in deliveries:
        turns_of[message].append(turn)
        replayed[turn] += turns_of[message]
    with_a_new_message = {turn for _, turn, again in deliveries if not again}
    return {turn: turns for turn, turns in replayed.items() if turn not in with_a_new_message}


def rekeyed(tx: Transaction, catalog: Catalog, release: Release, earlier: list[EarlierWrite]) -> list[str]:
    """Returns the effects whose tool had another key template than it has in this release."""
    tools = release.spec.tools
    return [
        effect.id
        for effect in earlier
        if effect.release != release.id
        and effect.tool in tools
        and catalog.release(tx, effect.release).spec.tools[effect.tool].key != tools[effect.tool].key
    ]


def release_for(tx: Transaction, snapshot: Snapshot, run: RunRow | None, entry: RunEntry, turn: int) -> LiveRelease:
    """Returns the run's own release if it stays there, and otherwise the one that takes new work on this worker."""
    routed = snapshot.route(entry.run, run.tenant if run else entry.tenant, entry.place, entry.cannot_serve)
    own = snapshot.live.get(run.release) if run else None
    if run is None or own is None:
        return routed
    is_over = turn != run.turn or run.status == RunStatus.FINISHED
    if own.stage == Stage.DRAINING:
        return routed if is_over or run.status == RunStatus.REPLAN_REQUIRED else own
    if not _gives_up_runs(own, entry):
        return own
    if is_over or not (own.keeps_its_runs or intents.any_in_turn(tx, run.id, turn)):
        return routed
    if own.id in entry.cannot_serve and routed.id not in entry.cannot_serve:
        raise Refused(
            f"this worker can't serve {own.id}, under which the unfinished turn of run {run.id} began",
            hint=f"Send it again, until a worker with the code of {own.id} gets it. Any worker can take a new message.",
            details={"release": own.id, "cause": "turn"},
        )
    return own


def release_to_leave(snapshot: Snapshot, release: LiveRelease, entry: RunEntry) -> LiveRelease | None:
    """Returns a release whose runs move to `release` on this worker, once their turn is over."""
    for other in snapshot.serving:
        if other is not release and _gives_up_runs(other, entry):
            return other
    return None


def _gives_up_runs(release: LiveRelease, entry: RunEntry) -> bool:
    """Says whether a release's runs should move to another when this worker enters them."""
    return release.stage == Stage.OUTGOING or release.id in entry.cannot_serve


def refused_by(refusal: Refused) -> tuple[str, TurnFailure] | None:
    """Returns the release and the cause, if the refusal counts against a release."""
    details = refusal.details if isinstance(refusal.details, dict) else {}
    return (details["release"], details["cause"]) if details.get("cause") in get_args(TurnFailure) else None


@operation(Role.AGENT)
def record_refused_turn(context: Context, run: str, worker: str, release: str, cause: TurnFailure) -> None:
    """Count a turn that a worker could not take against the release that should have had it."""
    checked_name(run, "a run id")
    with context.write() as tx:
        snapshot, release = context.catalog.snapshot(tx), context.catalog.release(tx, release).id
        if cause == "code" and (broken := _fails_to_load(tx, context.catalog, checked_name(worker, "a worker id"))):
            release, cause = release if release in broken else broken[0], "load"
        row = runs.get(tx, run)
        runs.add_refused_turn(tx, release, run, cause, row.release if row else None, snapshot.epoch)


def _fails_to_load(tx: Transaction, catalog: Catalog, worker: str) -> list[str]:
    """Returns the releases that a worker has all the files of, and yet could not load."""
    if (attestation := workers.attestation_of(tx, worker)) is None:
        return []
    serving = (catalog.release(tx, release.id) for release in catalog.snapshot(tx).serving)
    return [
        release.id
        for release in serving
        if release.digest in attestation.refusals
        and not cannot_serve(replace(attestation, refusals={}), release.digest, release.spec)
    ]


def check_may_join(
    tx: Transaction, snapshot: Snapshot, run: RunRow | None, release: str, worker: str, began: BeganOffline
) -> None:
    """Refuses a turn that began offline if it would have been displaced, or gone stale, had the store been up.

    `release` is the one that the run would be entered under now. A worker knows the order of its own turns.
    """
    if run and (_is_used_by_another(tx, run, worker, began.at) or intents.sent_since(tx, run.id, began.at, worker)):
        raise overtaken(run.id)
    planned_at = began.planned_at
    problem = snapshot.superseded(planned_at)
    if release != planned_at.release or era_of(planned_at.epoch) != era_of(snapshot.epoch):
        problem = (
            f"it was planned under {planned_at.release} while the store was down, and the run belongs to {release}"
        )
    if problem:
        raise cannot_join(RefusalCode.SUPERSEDED, f"{problem}; enter the run again to plan under the active release")


def _is_used_by_another(tx: Transaction, run: RunRow, worker: str, since: float) -> bool:
    if run.worker == worker:
        return False
    saved = runs.state_header(tx, run.id)
    return (run.holder is not None and run.updated_at > since) or (saved is not None and saved.saved_at > since)
