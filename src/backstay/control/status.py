"""Where an agent stands, and what needs a person."""

from collections.abc import Iterator
from shlex import quote

from msgspec.structs import replace

from backstay.control.runs import RunSummary, summarize
from backstay.control.stages import drainable
from backstay.control.upkeep import catch_up
from backstay.core.calls import Outcome
from backstay.core.canary import Scope
from backstay.core.record import Record
from backstay.core.release import Release
from backstay.core.runs import RunStatus
from backstay.core.snapshot import Stage
from backstay.core.wording import plural
from backstay.core.workers import Worker, cannot_serve
from backstay.engine.operations import Context, Role, operation
from backstay.store import agents, intents, releases, runs, workers
from backstay.store.agents import Drift

_MOST_LISTED = 20


class WorkerStatus(Record, frozen=True):
    id: str
    name: str
    release: str | None
    serves: list[str]
    """The live releases that it can serve."""
    cannot_serve: dict[str, dict[str, str]]
    """By live release, then by component."""


class Drain(Record, frozen=True):
    release: str
    runs: int
    workers: int
    """How many can serve it."""
    seconds_left: float


class Attention(Record, frozen=True):
    problem: str
    command: str


class Status(Record, frozen=True):
    agent: str
    active: str | None
    canary: str | None
    scope: Scope | None
    draining: list[Drain]
    stages: dict[str, Stage]
    halted: bool
    halt_reason: str | None
    policy: str
    mode: str
    epoch: int
    workers: list[WorkerStatus]
    queued: int
    runs: dict[str, dict[RunStatus, int]]
    """Unfinished runs, by release and then by status."""
    sending: int
    unknown: int
    awaiting_approval: int
    conflicts: list[str]
    drift: list[Drift]
    blocked_runs: list[RunSummary]
    attention: list[Attention] = []


@operation(Role.VIEWER)
def status(context: Context) -> Status:
    """What is live, who serves it, what waits and what needs a person."""
    catch_up(context)
    with context.read() as tx:
        snapshot = context.catalog.snapshot(tx)
        every = releases.every(tx)
        live = [context.catalog.release(tx, release) for release in snapshot.live]
        fleet = [_worker_status(worker, live) for worker in workers.live(tx)]
        counts, open_intents = runs.count_unfinished(tx), intents.count_open(tx)
        drains = [
            Drain(
                row.id,
                drainable(counts.get(row.id, {})),
                sum(row.id in worker.serves for worker in fleet),
                max((row.drain_until or 0) - tx.now, 0),
            )
            for row in every
            if row.stage == Stage.DRAINING
        ]
        active, canary = snapshot.active, snapshot.canary
        found = Status(
            agent=context.agent,
            active=active.id if active else None,
            canary=canary.id if canary else None,
            scope=canary.scope if canary else None,
            draining=drains,
            stages={row.id: row.stage for row in every},
            halted=snapshot.halted is not None,
            halt_reason=snapshot.halted,
            policy=snapshot.policy_id,
            mode=snapshot.policy.mode,
            epoch=snapshot.epoch,
            workers=fleet,
            queued=runs.count_queued(tx),
            runs=counts,
            sending=open_intents.get(Outcome.SENDING, 0),
            unknown=open_intents.get(Outcome.UNKNOWN, 0),
            awaiting_approval=open_intents.get(Outcome.AWAITING_APPROVAL, 0),
            conflicts=[intent.id for intent in intents.in_conflict(tx)],
            drift=[drift for drift in agents.drift(tx) if drift.release in snapshot.live],
            blocked_runs=[summarize(run) for run in runs.blocked(tx, _MOST_LISTED)],
        )
    return replace(found, attention=[Attention(*item) for item in _needs_a_person(found)])


@operation(Role.VIEWER)
def list_agents(context: Context) -> list[str]:
    """The agents in this store."""
    with context.read() as tx:
        return agents.names(tx)


def _worker_status(worker: Worker, live: list[Release]) -> WorkerStatus:
    problems = {release.id: cannot_serve(worker.attestation, release.digest, release.spec) for release in live}
    serves = [release for release, found in problems.items() if not found]
    return WorkerStatus(
        worker.id,
        worker.name,
        worker.release,
        serves,
        {key: found for key, found in problems.items() if found},
    )


def _needs_a_person(status: Status) -> Iterator[tuple[str, str]]:
    if status.halted:
        yield f"all writes are halted: {status.halt_reason}", "backstay resume"
    if status.active is None:
        command = (
            f"backstay promote {list(status.stages)[-1]}" if status.stages else "backstay release create --reason TEXT"
        )
        yield "no release is active", command
    for release in (status.active, status.canary):
        if release and status.workers and not any(release in worker.serves for worker in status.workers):
            yield (
                f"no worker can serve {release}; restart them on its files",
                f"backstay release checkout {release} DIR",
            )
    for drain in status.draining:
        if not drain.workers:
            yield (
                f"{drain.release} has {plural(drain.runs, 'run')} to drain and no worker that can serve it; "
                f"they are replanned in {drain.seconds_left:.0f} s",
                f"backstay retire {drain.release}",
            )
    if status.unknown:
        yield f"{plural(status.unknown, 'effect')} UNKNOWN", "backstay reconcile"
    if status.awaiting_approval:
        yield (
            f"{plural(status.awaiting_approval, 'call')} awaiting approval",
            "backstay effects --outcome AWAITING_APPROVAL",
        )
    for conflict in status.conflicts[:_MOST_LISTED]:
        yield f"a late answer contradicts how {conflict} was settled", f"backstay why {conflict}"
    for drift in status.drift:
        yield (
            f"{drift.release} has drifted, and its writes are blocked: {drift.detail}",
            "backstay release create --reason TEXT",
        )
    for run in status.blocked_runs:
        yield f"run {run.id} is held: {run.blocked}", f"backstay runs unblock {quote(run.id)} --reason TEXT"
