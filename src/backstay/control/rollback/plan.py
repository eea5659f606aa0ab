"""The plan of a rollback: one record that says what it would do, or what it did."""

from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import islice
from typing import Literal

from msgspec.structs import replace

from backstay.control.known_good import KNOWN_GOOD_PARTS, known_good
from backstay.control.stages import on_the_wire
from backstay.control.takeover.compatibility import future_gaps, record_checks, rehearsal_checks
from backstay.control.takeover.survey import Group, Survey
from backstay.control.validation import check_validation
from backstay.core.calls import PENDING, Effect, Outcome
from backstay.core.checks import Check, apply_waivers
from backstay.core.models import retirement
from backstay.core.record import Record
from backstay.core.release import InFlight, Release
from backstay.core.runs import RunStatus
from backstay.core.snapshot import Stage
from backstay.core.widening import widenings
from backstay.core.wording import plural
from backstay.core.workers import Worker, cannot_serve
from backstay.engine.catalog import Catalog
from backstay.store import agents, intents, releases, runs, snapshots, stored, workers
from backstay.store.releases import ReleaseRow
from backstay.store.transaction import Transaction

_MOST_ALTERNATIVES_SURVEYED = 3


class Request(Record, frozen=True):
    release: str | None = None
    in_flight: InFlight = "replan"
    waive: tuple[str, ...] = ()
    park: bool = False
    unread: Literal["defer"] | None = None
    """Records written since the rehearsal count as unreadable, but a dry run leaves them to the real one."""


class Choice(Record, frozen=True):
    target: str
    serving: list[str]
    """The active release and the canary when it was made. The rollback is for that state of things only."""
    passed_over: list[str] = []
    """Later releases that a rollback with no target did not take, each with why."""
    done_already: str | None = None
    """Who has just made this same rollback."""
    unvalidated: bool = False
    """It has never been active, so no promotion has validated it."""


class RunsMoved(Record, frozen=True):
    release: str
    status: RunStatus
    count: int
    becomes: Literal["replanned", "drained", "cancelled", "parked"]


class WorkerFit(Record, frozen=True):
    id: str
    name: str
    problems: dict[str, str]
    """By component. Empty if it can serve the target."""


class Standing(Record, frozen=True):
    release: str
    tool: str
    count: int
    reversible: bool
    owner: str | None


class Plan(Record, frozen=True):
    target: str
    active: str
    """Before the rollback."""
    allowed: bool = True
    applied: bool = False
    revoked: list[str] = []
    changes: list[str] = []
    """The components that differ between the target and what it replaces."""
    widens: list[str] = []
    checks: list[Check] = []
    alternative: str | None = None
    """The next good target, if this one is refused."""
    passed_over: list[str] = []
    done_already: str | None = None
    records: list[Group] = []
    runs: list[RunsMoved] = []
    parked: int = 0
    stale_plans: int = 0
    workers: list[WorkerFit] = []
    on_the_wire: list[Effect] = []
    unknown: int = 0
    standing: int = 0
    effects: list[Standing] = []
    epoch: int | None = None
    halted: bool = False
    """A rollback doesn't end a halt."""


def earlier_releases(tx: Transaction) -> list[ReleaseRow]:
    """Those that were once active, the latest first."""
    earlier = [row for row in releases.every(tx) if row.activated_at_epoch and row.stage != Stage.ACTIVE]
    return sorted(earlier, key=lambda row: -(row.activated_at_epoch or 0))


def judge(tx: Transaction, catalog: Catalog, row: ReleaseRow, request: Request, survey: Survey) -> list[Check]:
    """Every condition of the rollback. Given a survey it is quick, so it is asked again under the lock."""
    target = survey.target
    others = [catalog.release(tx, other.id) for other in releases.live(tx) if other.id != row.id]
    checks = [*_check_fitness(tx, catalog, row, request), *rehearsal_checks(tx, target)]
    if row.stage == Stage.ACTIVE:
        # It is serving already, so its own faults are no reason to keep a bad canary.
        checks = [replace(check, status="warning", fix=None) if check.blocks else check for check in checks]
    elif row.activated_at_epoch is None:
        checks.append(check_validation(tx, catalog, target))
    checks += _check_records(tx, request, survey)
    if request.in_flight == "drain":
        fix = "Runs that are unfinished at the deadline wait for a bridge, or for `backstay state restore`."
        gaps = (gap for other in others for gap in future_gaps(other, target))
        checks += [Check("drain", "warning", f"while it drains, {gap}", fix) for gap in gaps]
    live = workers.live(tx)
    return [
        *checks,
        *_check_credentials(target, live),
        *_check_migrations(target, others),
        _check_workers(target, others, live),
    ]


def _check_fitness(tx: Transaction, catalog: Catalog, row: ReleaseRow, request: Request) -> list[Check]:
    release, snapshot = catalog.release(tx, row.id), catalog.snapshot(tx)
    checks = apply_waivers(known_good(tx, catalog, row), request.waive, KNOWN_GOOD_PARTS)
    if breaches := snapshot.policy.breaches(release.spec):
        detail = "\n".join(f"{snapshot.policy_id}: {breach}" for breach in breaches)
        checks.append(Check("policy", "failed", detail, "Allow it with `backstay policy set FILE`, if that is safe."))
    else:
        checks.append(
            Check("policy", "passed", f"tools, destinations, scopes and limits are within {snapshot.policy_id}")
        )
    if ends := retirement(release.model, datetime.fromtimestamp(tx.now, UTC).date()):
        if ends.retired:
            checks.append(Check("model", "failed", f"{release.model.id} was retired on {ends.on}"))
        else:
            status: Literal["warning", "passed"] = "warning" if ends.days_left <= 30 else "passed"
            checks.append(Check("model", status, f"{release.model.id} retires in {plural(ends.days_left, 'day')}"))
    return checks


def _check_records(tx: Transaction, request: Request, survey: Survey) -> list[Check]:
    groups = survey.groups()
    examples = [example for group in groups if group.fate == "read" for example in group.examples]
    ways = ["Set those runs aside, to bring back later: add --park."]
    if request.in_flight == "replan" and survey.could_drain():
        ways.append(
            "Let them finish under the release that has them: add --in-flight drain. Or cancel: --in-flight cancel."
        )
    if writers := {example.writer for example in examples if example.kind == "state"}:
        # One that was taken while such a writer was active would hold the same records.
        taken = [snapshot for snapshot in snapshots.every(tx) if snapshot.whole and snapshot.release not in writers]
        ways += [
            f"Go back to the state of {last.id} ({last.reason}): `backstay state restore {last.id}`."
            for last in taken[-1:]
        ]
    checks = record_checks(
        survey.target,
        groups,
        ways,
        unread="warning" if request.unread or request.park else "failed",
        unreadable="warning" if request.park else "failed",
    )
    if request.park and (count := sum(len(to_park(request, survey, finished=flag)) for flag in (False, True))):
        checks = [replace(check, fix=None) for check in checks]
        checks.append(
            Check("park", "warning", f"{plural(count, 'run')} parked", "`backstay runs unpark` brings them back.")
        )
    return checks


def to_park(request: Request, survey: Survey, *, finished: bool) -> set[str]:
    if not request.park:
        return set()
    return survey.runs(["unreadable"] if request.unread else ["unreadable", "unread"], finished=finished)


def _check_credentials(target: Release, live: list[Worker]) -> Iterator[Check]:
    """Only workers need them, and those that lack one may be about to be redeployed."""
    needed = {name for tool in target.spec.tools.values() for name in tool.credentials}
    missing = sorted(needed - {name for worker in live for name in worker.attestation.credentials})
    if missing and live:
        detail = f"no live worker has said that it has {', '.join(missing)}"
        yield Check("credentials", "warning", detail, f"Set it where the workers of {target.id} run.")


def _check_migrations(target: Release, others: list[Release]) -> Iterator[Check]:
    for other in others:
        if later := sorted(set(other.spec.contract.migrations) - set(target.spec.contract.migrations)):
            detail = f"{other.id} has migrated the profile or workspace ({', '.join(later)}); {target.id} predates that"
            yield Check(
                "migrations", "warning", detail, "A rollback undoes no migration. See that it still opens them."
            )


def _fits(target: Release, live: list[Worker]) -> list[WorkerFit]:
    return [WorkerFit(each.id, each.name, cannot_serve(each.attestation, target.digest, target.spec)) for each in live]


def _check_workers(target: Release, others: list[Release], live: list[Worker]) -> Check:
    redeploy = f"on its files: `backstay release checkout {target.id} DIR`, or use `backstay exec`."
    if not live:
        if all(other.spec.stored_files() == target.spec.stored_files() for other in others):
            return Check("workers", "passed", "no worker is live")
        return Check(
            "workers", "warning", f"no worker is live, and {target.id} has other code", f"Start them {redeploy}"
        )
    unfit = [worker for worker in _fits(target, live) if worker.problems]
    lines = [f"{len(live) - len(unfit)} of {plural(len(live), 'live worker')} can serve {target.id}"]
    lines += [f"{worker.name}: {part}: {why}" for worker in unfit for part, why in worker.problems.items()][:5]
    fix = f"Redeploy the rest {redeploy}"
    return Check("workers", "warning" if unfit else "passed", "\n".join(lines), fix if unfit else None)


def offer_alternative(tx: Transaction, catalog: Catalog, plan: Plan, request: Request) -> Plan:
    """For a plan that is refused. The last failed check also gets the ways round the target itself."""
    strict = Request(in_flight=request.in_flight)
    fit = (
        row
        for row in earlier_releases(tx)
        if row.id != plan.target and not any(check.blocks for check in _check_fitness(tx, catalog, row, strict))
    )
    alternative = None
    for row in islice(fit, _MOST_ALTERNATIVES_SURVEYED):
        survey = Survey(catalog, catalog.release(tx, row.id), request.in_flight).look(tx)
        if request.park or not any((group.verdict, group.fate) == ("unreadable", "read") for group in survey.groups()):
            alternative = row.id
            break
    ways = []
    if alternative:
        ways.append(f"The next good target is {alternative}: `backstay rollback {alternative} --dry-run`.")
    ways.append("To stop all writes meanwhile: `backstay halt --reason TEXT`.")
    last = [check for check in plan.checks if check.blocks][-1]
    offered = replace(last, fix="\n".join([*filter(None, [last.fix]), *ways]))
    return replace(plan, alternative=alternative, checks=[offered if check is last else check for check in plan.checks])


def draft(tx: Transaction, catalog: Catalog, choice: Choice, request: Request, survey: Survey) -> Plan:
    """All but the effects that stand, which are slow to count."""
    target = survey.target
    live = releases.live(tx)
    row = releases.find(tx, target.id)
    assert row is not None
    active = next((other.id for other in live if other.stage == Stage.ACTIVE), target.id)
    revoked = [other.id for other in live if other.id != target.id]
    replaced = catalog.release(tx, revoked[-1] if active == target.id and revoked else active).spec
    before, after = replaced.component_digests(), target.spec.component_digests()
    checks = judge(tx, catalog, row, request, survey)
    parking = to_park(request, survey, finished=False)
    open_ones = [intent for intent in intents.open_ones(tx) if intent.release in revoked]
    return Plan(
        target=target.id,
        active=active,
        allowed=not any(check.blocks for check in checks),
        revoked=revoked,
        changes=[name for name in after | before if before.get(name) != after.get(name)],
        widens=widenings(replaced, target.spec),
        checks=checks,
        passed_over=choice.passed_over,
        records=survey.groups(),
        runs=list(_moves(tx, revoked, request.in_flight, parking)),
        parked=len(parking) + len(to_park(request, survey, finished=True)),
        stale_plans=0 if request.in_flight == "drain" else sum(intent.outcome in PENDING for intent in open_ones),
        workers=_fits(target, workers.live(tx)),
        on_the_wire=on_the_wire(tx, catalog),
        unknown=sum(intent.outcome == Outcome.UNKNOWN for intent in open_ones),
        halted=agents.get(tx).halted is not None,
    )


def _moves(tx: Transaction, revoked: list[str], mode: InFlight, parking: set[str]) -> Iterator[RunsMoved]:
    parked = runs.count_among(tx, parking)
    for release, counts in sorted(runs.count_unfinished(tx).items()):
        for status, count in sorted(counts.items()):
            if set_aside := parked[release, status]:
                yield RunsMoved(release, status, set_aside, "parked")
            if release not in revoked or status == RunStatus.PARKED or count == set_aside:
                continue
            drains = mode == "drain" and status != RunStatus.REPLAN_REQUIRED
            yield RunsMoved(
                release,
                status,
                count - set_aside,
                "cancelled" if mode == "cancel" else "drained" if drains else "replanned",
            )


def with_standing(tx: Transaction, catalog: Catalog, plan: Plan) -> Plan:
    effects = []
    for release in plan.revoked:
        tools = catalog.release(tx, release).spec.tools
        effects += [
            Standing(release, name, count, bool(tools[name].compensate), tools[name].owner)
            for name, count in stored.standing_by_tool(tx, release).items()
        ]
    return replace(plan, effects=effects, standing=sum(effect.count for effect in effects))
