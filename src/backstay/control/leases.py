"""Answers what workers, and the `backstay exec` that supervises them, ask of the store.

Safety never rests on a lease: it only tells when a silent worker may be given up on.
"""

from msgspec.structs import replace

from backstay.control.deadlines import apply_deadlines
from backstay.control.health.counting import count_new
from backstay.control.rollouts import HANDOVER_SECONDS, runs_to_drain
from backstay.core.calls import Outcome
from backstay.core.errors import InvalidInput
from backstay.core.offline import OfflineRules
from backstay.core.record import Record
from backstay.core.release import Release
from backstay.core.runs import Place
from backstay.core.snapshot import Stage
from backstay.core.values import checked_name
from backstay.core.workers import Attestation, WorkerRow, by_problem, cannot_serve
from backstay.engine.catalog import find_release
from backstay.engine.operations import Context, Role, operation
from backstay.store import intents, releases, workers
from backstay.store.transaction import Transaction

MAX_LEASE_SECONDS = 3600
_RECENT_RELEASES = 10
_COUNTING_PAUSE = 5.0


class Renewal(Record, frozen=True):
    """What a worker learns each time that it renews its lease."""

    known: bool
    """False if the store has forgotten the worker, which must attest again."""
    epoch: int
    active: str | None
    canary: str | None
    relevant: list[str]
    """The releases that an operator may soon ask whether this worker can serve."""
    rules: OfflineRules | None = None
    """What the worker goes on under if the store goes down."""
    outgoing: list[str] = []


@operation(Role.AGENT)
def renew_lease(
    context: Context,
    worker: str,
    name: str,
    seconds: float,
    release: str | None = None,
    attestation: Attestation | None = None,
) -> Renewal:
    """Start, renew or, with no seconds, end a worker's lease. The attestation is sent when it changes."""
    if not 0 <= seconds <= MAX_LEASE_SECONDS:
        raise InvalidInput(f"a lease lasts at most {MAX_LEASE_SECONDS} seconds")
    with context.write() as tx:
        if attestation:
            workers.forget_long_gone(tx)
            workers.attest(tx, checked_name(worker, "a worker id"), checked_name(name, "a worker's name"), attestation)
        known = workers.renew(tx, worker, release, float(seconds))
        snapshot = context.catalog.snapshot(tx)
        every, rules = releases.every(tx), OfflineRules.of(snapshot, tx.now)
    apply_deadlines(context)
    if seconds and not attestation:
        # Health then stays quick to read with no server or watcher running. A worker's start and end aren't delayed.
        count_new(context, min(seconds / 10, 1.0), unless_within=_COUNTING_PAUSE)
    last_active = sorted((row for row in every if row.activated_at_epoch), key=lambda row: row.activated_at_epoch or 0)
    relevant = {
        *snapshot.live,
        *(row.id for row in every[-_RECENT_RELEASES:] + last_active[-_RECENT_RELEASES:]),
    }
    active, canary = (release.id if release else None for release in (snapshot.active, snapshot.canary))
    outgoing = [release.id for release in snapshot.serving if release.id not in (active, canary)]
    return Renewal(known, snapshot.epoch, active, canary, sorted(relevant), rules, outgoing)


class ProcessState(Record, frozen=True):
    """What the store knows of the workers in one supervised process."""

    connected: bool = False
    loaded: bool = False
    """One of them has loaded a release that takes work."""
    problem: str | None = None
    """Why one of them can't serve the target."""
    turns: int = 0
    on_the_wire: int = 0
    """Its calls that were cleared and have not returned."""


class ReleaseTarget(Record, frozen=True):
    """Which release to run, and how the one that is running stands."""

    running: str | None
    """The release that was asked about."""
    target: str | None
    """The release to run."""
    draining: bool = False
    """The running release still has work to finish."""
    serving: bool = False
    """It takes new work, and is not about to stop."""
    revoked: bool = False
    processes: dict[str, ProcessState] = {}
    """By the address that each has in `BACKSTAY_SUPERVISOR`. Empty while one process runs the target."""


@operation(Role.AGENT)
def follow_release(
    context: Context, running: str | None, place: Place, canary: bool = False, processes: tuple[str, ...] = ()
) -> ReleaseTarget:
    """The release to run: the canary if asked for, or if its scope names this place, and else the active one."""
    apply_deadlines(context)
    with context.read() as tx:
        snapshot = context.catalog.snapshot(tx)
        target, trial = snapshot.active, snapshot.canary
        if trial and trial.scope:
            by_place = replace(trial.scope, percent=0, tenants=[]).covers(trial.id, "", None, place)
            target = trial if canary or by_place else target
        if target is None or (running == target.id and len(processes) < 2):
            return ReleaseTarget(running, target.id if target else None)
        release, live = context.catalog.release(tx, target.id), workers.live(tx)
        states = {process: _state_of(tx, process, live, release) for process in processes}
        if running is None:
            return ReleaseTarget(running, target.id, processes=states)
        row = find_release(tx, running)
        is_outgoing = row.stage == Stage.OUTGOING and (row.drain_until or 0) - tx.now > HANDOVER_SECONDS
        return ReleaseTarget(
            running,
            target.id,
            draining=row.stage == Stage.DRAINING or (is_outgoing and runs_to_drain(tx, row) > 0),
            serving=is_outgoing or row.stage in (Stage.ACTIVE, Stage.CANARY),
            revoked=row.revoked,
            processes=states,
        )


@operation(Role.AGENT)
def end_process(context: Context, process: str) -> None:
    """End the leases of the workers in a supervised process that has exited, so that no rollout waits for them."""
    with context.write() as tx:
        for worker in _workers_in(process, workers.live(tx)):
            workers.renew(tx, worker.id, None, 0.0)


def _workers_in(process: str, live: list[WorkerRow]) -> list[WorkerRow]:
    return [worker for worker in live if process and worker.attestation.supervisor == process]


def _state_of(tx: Transaction, process: str, live: list[WorkerRow], target: Release) -> ProcessState:
    sending = [row for row in intents.open_ones(tx) if row.outcome == Outcome.SENDING]
    own = _workers_in(process, live)
    if not own:
        # A caller in another language attests no files, so any such call of an old release may be this process's.
        others = {worker.id for worker in live if worker.attestation.files}
        return ProcessState(on_the_wire=sum(row.release != target.id and row.worker not in others for row in sending))
    problems: dict[str, str] = {}
    for worker in own:
        problems |= cannot_serve(worker.attestation, target.digest, target.spec)
    return ProcessState(
        connected=True,
        loaded=any(worker.release for worker in own),
        problem="; ".join(f"{component}: {why}" for component, why in by_problem(problems).items()) or None,
        turns=sum(workers.count_turns(tx, worker.id) for worker in own),
        on_the_wire=sum(row.worker == worker.id for row in sending for worker in own),
    )
