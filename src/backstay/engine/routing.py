"""Which release a run is entered under, and the record of the turns that were refused."""

from typing import get_args

from msgspec.structs import replace

from backstay.core.errors import Refused
from backstay.core.runs import RunEntry, RunRow, RunStatus, TurnFailure
from backstay.core.snapshot import LiveRelease, Snapshot, Stage
from backstay.core.values import checked_name
from backstay.core.workers import cannot_serve
from backstay.engine.catalog import Catalog
from backstay.engine.operations import Context, Role, operation
from backstay.store import intents, runs, workers
from backstay.store.transaction import Transaction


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
