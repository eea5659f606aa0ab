"""Reports where an agent stands, what needs a person, and what has been done to it."""

from collections.abc import Iterator
from shlex import quote

from msgspec.structs import replace

from backstay.control.budgets import BudgetUse, budget_use, exhausted_budgets
from backstay.control.deadlines import apply_deadlines
from backstay.control.health.counting import count_new
from backstay.control.health.report import ReleaseHealth, of_releases
from backstay.control.health.verdicts import ActiveReport, CanaryReport, report_on_active, report_on_canary
from backstay.control.paging import check_page_size
from backstay.control.policy import describe_fault, policy_faults
from backstay.control.promotion import retirement_notice
from backstay.control.rollouts import Rollout, refused_runs, report_on_rollout, what_to_deploy
from backstay.control.runs import RunSummary, summarize
from backstay.control.stages import drainable
from backstay.core.calls import Outcome
from backstay.core.checks import Check
from backstay.core.events import Event
from backstay.core.policy import Fault
from backstay.core.record import Record
from backstay.core.release import Release
from backstay.core.runs import RunStatus
from backstay.core.snapshot import CanaryScope, Stage
from backstay.core.wording import first_few, plural
from backstay.core.workers import WorkerRow, cannot_serve
from backstay.engine.catalog import check_intact
from backstay.engine.drift import capture_command
from backstay.engine.operations import Context, Role, operation
from backstay.store import agents, compensations, events, intents, releases, runs, workers
from backstay.store.agents import Drift
from backstay.store.transaction import Transaction

_MOST_LISTED = 20
_COUNTING_SECONDS = 0.2
_RUN = "run "
KINDS = (
    *("release_created", "promoted", "canary_verdict", "rolled_back", "retired", "policy_set", "halted", "resumed"),
    *("drift", "drift_ended", "state_restored", "compensation_started", "health_verdict", "health_accepted"),
)


class WorkerStatus(Record, frozen=True):
    """A live worker, and which releases it can serve."""

    id: str
    name: str
    release: str | None
    serves: list[str]
    """The live releases that it can serve."""
    cannot_serve: dict[str, dict[str, str]]
    """By live release, then by component."""


class Drain(Record, frozen=True):
    """A superseded release that is finishing its runs."""

    release: str
    runs: int
    workers: int
    """How many can serve it."""
    seconds_left: float


class Attention(Record, frozen=True):
    """Something that needs a person, and the command that deals with it."""

    problem: str
    command: str


class Status(Record, frozen=True):
    """Where an agent stands, as of one moment."""

    agent: str
    active: str | None
    canary: str | None
    scope: CanaryScope | None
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
    """Of a release, or of one of its runs, as when another model answers."""
    blocked_runs: list[RunSummary]
    verdict: CanaryReport | None
    """How the canary compares with the active release."""
    held_by: list[Check]
    """The gates that refuse a canary's next step, when it is due."""
    breaches: dict[str, list[str]]
    """By live release: what it asks for that the policy refuses."""
    open_items: int
    retiring: dict[str, str] = {}
    """By live release: that its model is retired, or soon will be."""
    faults: list[Fault] = []
    """The rules in force that don't do what they say."""
    damage: list[Check] = []
    """The live releases and the policy, if they don't match their digests."""
    rollout: Rollout | None = None
    refused: dict[str, int] = {}
    """By release: the runs that have had a turn refused since the active release became active."""
    budgets: list[BudgetUse] = []
    health: list[ReleaseHealth] = []
    """Of the live releases, over all time."""
    active_verdict: ActiveReport | None = None
    """How a newly active release compares with the one that it replaced."""
    attention: list[Attention] = []


@operation(Role.VIEWER)
def status(context: Context) -> Status:
    """What is live, who serves it, what waits and what needs a person."""
    apply_deadlines(context)
    count_new(context, _COUNTING_SECONDS)
    with context.read() as tx:
        snapshot = context.catalog.snapshot(tx)
        every = releases.every(tx)
        live = [context.catalog.release(tx, release) for release in snapshot.live]
        leased = workers.live(tx)
        fleet = [_worker_status(worker, live) for worker in leased]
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
        held = runs.blocked(tx, _MOST_LISTED)
        of_runs = [
            Drift(run.release, _RUN + run.id, run.blocked or "", run.updated_at)
            for run in held
            if run.blocked_by == "drift" and run.status != RunStatus.CANCELLED
        ]
        active, canary = snapshot.active, snapshot.canary
        verdict = report_on_canary(tx, context.catalog)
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
            drift=[drift for drift in agents.drift(tx) + of_runs if drift.release in snapshot.live],
            blocked_runs=[summarize(run) for run in held],
            verdict=verdict,
            held_by=_held_by(tx, context, verdict),
            breaches={release.id: beyond for release in live if (beyond := snapshot.policy.breaches(release.spec))},
            faults=[fault for fault in policy_faults(tx, context.catalog, snapshot.policy) if fault.blocks],
            damage=check_intact(tx, context.catalog, *snapshot.live, policy=True),
            rollout=report_on_rollout(tx, context.catalog, leased),
            refused=refused_runs(tx),
            budgets=budget_use(tx, snapshot),
            health=[each for each in of_releases(tx) if each.release in snapshot.live],
            active_verdict=report_on_active(tx, context.catalog),
            open_items=compensations.count_open_items(tx),
            retiring={release.id: notice for release in live if (notice := retirement_notice(release, tx.now))},
        )
    return replace(found, attention=[Attention(*item) for item in _needs_a_person(found)])


@operation(Role.VIEWER)
def list_agents(context: Context) -> list[str]:
    """The agents in this store that the caller's token is for."""
    with context.read() as tx:
        return [name for name in agents.names(tx) if context.scope is None or name in context.scope]


def _worker_status(worker: WorkerRow, live: list[Release]) -> WorkerStatus:
    problems = {release.id: cannot_serve(worker.attestation, release.digest, release.spec) for release in live}
    serves = [release for release, found in problems.items() if not found]
    return WorkerStatus(
        worker.id,
        worker.name,
        worker.release,
        serves,
        {key: found for key, found in problems.items() if found},
    )


def _canary_needs(report: CanaryReport, held_by: list[Check]) -> Iterator[tuple[str, str]]:
    if report.verdict == "worse":
        yield f"canary {report.release} is worse, and still takes work", "backstay watch --once"
    elif report.verdict == "changed":
        yield f"canary {report.release} has {report.reason}", f"backstay accept {report.release} --reason TEXT"
    elif held_by:
        gaps = "; ".join(f"{check.name}: {check.detail}" for check in held_by)
        yield (
            f"canary {report.release} can't take its next step: {gaps}",
            f"backstay promote {report.release} --dry-run",
        )
    elif report.is_due:
        yield f"canary {report.release} is ready for {report.scope.ramp[0]:g}%", "backstay watch"


def _workers_need(status: Status) -> Iterator[tuple[str, str]]:
    rollout = status.rollout
    if rollout and rollout.stalled:
        deploy = what_to_deploy(rollout.release, rollout.labels)
        yield (
            f"the rollout of {rollout.release} still waits for {rollout.waits_for}. In {rollout.seconds_left:.0f} s "
            f"only its own workers will serve: deploy {deploy}, or go back",
            f"backstay promote {next(iter(rollout.outgoing))}"
            if rollout.backwards
            else "backstay rollback --rolling --reason TEXT",
        )
    unserved = [
        release
        for release in (None if rollout else status.active, status.canary)
        if release and status.workers and not any(release in worker.serves for worker in status.workers)
    ]
    for release in unserved:
        yield f"no worker can serve {release}; restart them on its files", f"backstay release checkout {release} DIR"
    idle = [worker.name for worker in status.workers if not worker.serves]
    if idle and status.active and status.active not in unserved:
        yield (
            f"no live release has the code of {plural(len(idle), 'worker')} ({first_few(sorted(set(idle)), 5)}); "
            f"promote that code, or restart them on the files of {status.active}",
            f"backstay release checkout {status.active} DIR",
        )


def _needs_a_person(status: Status) -> Iterator[tuple[str, str]]:
    if status.halted:
        yield f"all writes are halted: {status.halt_reason}", "backstay resume"
    for check in status.damage:
        yield f"no call is sent: {check.detail}", check.fix or ""
    if status.active is None:
        command = (
            f"backstay promote {list(status.stages)[-1]}" if status.stages else "backstay release create --reason TEXT"
        )
        yield "no release is active", command
    yield from _workers_need(status)
    if status.verdict:
        yield from _canary_needs(status.verdict, status.held_by)
    yield from exhausted_budgets(status.budgets)
    if (report := status.active_verdict) and report.needs_a_person:
        accept = f"`backstay accept {report.release} --reason TEXT` accepts that"
        problem = f"{report.release} {'is' if report.verdict == 'worse' else 'has'} {report.reason}; {accept}"
        yield problem, "backstay rollback --reason TEXT"
    for release, breaches in status.breaches.items():
        yield f"{release} breaks policy {status.policy}: {'; '.join(breaches)}", f"backstay validate {release}"
    for fault in status.faults[:_MOST_LISTED]:
        yield f"policy {status.policy} has a faulty rule: {describe_fault(fault)}", "backstay policy set FILE"
    for release, notice in status.retiring.items():
        yield f"{release} needs another model: {notice}", "backstay release create --reason TEXT"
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
    if status.open_items:
        yield f"{plural(status.open_items, 'effect')} left to an owner to undo", "backstay items list"
    for conflict in status.conflicts[:_MOST_LISTED]:
        yield f"a late answer contradicts how {conflict} was settled", f"backstay why {conflict}"
    for drift in (drift for drift in status.drift if not drift.source.startswith(_RUN)):
        yield (
            f"{drift.release} has drifted, and its writes are blocked: {drift.detail}",
            capture_command(drift.source),
        )
    for run in status.blocked_runs:
        yield f"run {run.id} is held: {run.blocked}", f"backstay runs unblock {quote(run.id)} --reason TEXT"


@operation(Role.VIEWER)
def history(
    context: Context, kinds: tuple[str, ...] = KINDS, limit: int = 50, before: int | None = None
) -> list[Event]:
    """A page of promotions, rollbacks, halts and the like, newest first. `before` is the last id of the page before."""
    check_page_size(limit)
    with context.read() as tx:
        found = events.of_agent(tx, kinds)
    return [event for event in reversed(found) if before is None or event.id < before][:limit]


def _held_by(tx: Transaction, context: Context, verdict: CanaryReport | None) -> list[Check]:
    """Returns the gates that keep a canary from the step that is due."""
    if not (verdict and verdict.is_due):
        return []
    # Imported here, since it brings in all of rollback and would slow every `status`.
    from backstay.control.health.actions import next_gates

    return next_gates(tx, context.catalog, verdict)
