"""Makes the plan and the checklist of a rollback from the evidence on record. It runs and changes nothing."""

from collections.abc import Collection, Iterator
from datetime import UTC, datetime
from itertools import islice

from msgspec.structs import replace

from backstay.control.evals import KNOWN_GOOD_PARTS, known_good
from backstay.control.labels import Labels, labels_of
from backstay.control.policy import check_rules
from backstay.control.rollback.plan import (
    RollbackPlan,
    RollbackRequest,
    RunsMoved,
    StandingEffects,
    TargetChoice,
    WorkerFit,
    already_done,
    earlier_releases,
)
from backstay.control.rollouts import behind_proxies, check_both_ways, still_needed, what_to_deploy
from backstay.control.stages import on_the_wire
from backstay.control.state_compat.survey import RecordGroup, Survey, future_gaps, record_checks, rehearsal_checks
from backstay.control.validation import check_policy, check_validation
from backstay.core.calls import PENDING, Outcome
from backstay.core.checks import Check, CheckStatus, apply_waivers
from backstay.core.errors import StoreUnavailable
from backstay.core.mixes import changed_components, widenings
from backstay.core.models import retirements
from backstay.core.release import InFlight, Release
from backstay.core.runs import RunStatus
from backstay.core.snapshot import Stage
from backstay.core.wording import plural
from backstay.core.workers import WorkerRow, cannot_serve
from backstay.engine.catalog import Catalog, check_intact, find_release
from backstay.store import agents, intents, rehearsals, releases, runs, snapshots, workers
from backstay.store.releases import ReleaseRow
from backstay.store.transaction import Transaction

_RETIREMENT_WARNING_DAYS = 30
_MOST_PROBLEMS_NAMED = 5
_MOST_ALTERNATIVES_SURVEYED = 3


def checklist(
    tx: Transaction,
    catalog: Catalog,
    row: ReleaseRow,
    request: RollbackRequest,
    survey: Survey,
    outgoing: dict[str, int],
) -> list[Check]:
    """Returns every condition of the rollback. Given a survey it is quick, so it is made again under the lock."""
    target = survey.target
    others = [catalog.release(tx, other.id) for other in releases.live(tx) if other.id != row.id]
    checks = [*check_fitness(tx, catalog, row, request.waive), *rehearsal_checks(tx, target)]
    if row.stage == Stage.ACTIVE or (
        row.stage == Stage.OUTGOING and not row.revoked and not catalog.damage(tx, row.id)
    ):
        # It is serving already, so its own faults are no reason to keep a bad canary or rollout.
        checks = [replace(check, status="warning", fix=None) if check.blocks else check for check in checks]
    elif row.activated_at_epoch is None:
        checks.append(check_validation(tx, catalog, target))
    checks += _warn_of_rules(tx, catalog, target)
    checks += _check_records(tx, request, survey)
    if request.in_flight == "drain":
        fix = "Runs that are unfinished at the deadline wait for a bridge, or for `backstay state restore`."
        gaps = (gap for other in others for gap in future_gaps(other, target))
        checks += [Check("drain", "warning", f"while it drains, {gap}", fix) for gap in gaps]
    checks += check_both_ways("side by side", target, [other for other in others if other.id in outgoing])
    live = workers.live(tx)
    if request.automatic_for:
        checks += _check_automatic(find_release(tx, request.automatic_for), target, live)
    return [
        *checks,
        *_check_credentials(target, live),
        *_check_migrations(target, others),
        _check_workers(target, others, live, outgoing, labels_of(tx, row.id)),
    ]


def check_fitness(tx: Transaction, catalog: Catalog, row: ReleaseRow, waived: Collection[str] = ()) -> list[Check]:
    """Returns the conditions on the release itself, whatever state it would meet."""
    release = catalog.release(tx, row.id)
    return [
        *check_intact(tx, catalog, row.id),
        *apply_waivers(known_good(tx, catalog, row), waived, KNOWN_GOOD_PARTS),
        check_policy(tx, catalog, release),
        *_check_model(release, tx.now),
    ]


def _check_automatic(bad: ReleaseRow, target: Release, live: list[WorkerRow]) -> Iterator[Check]:
    """Adds the conditions of a rollback that no person confirms."""
    if bad.stage not in (Stage.ACTIVE, Stage.CANARY):
        yield Check("automatic", "failed", "someone changed the releases meanwhile")
    elif bad.stage == Stage.ACTIVE and live and all(worker.problems for worker in _worker_fits(target, live)):
        yield Check("automatic", "failed", f"no live worker can serve {target.id}")


def _warn_of_rules(tx: Transaction, catalog: Catalog, target: Release) -> list[Check]:
    """Returns the faults of the policy's rules, as warnings.

    Neither a faulty rule nor a failure to check one is a reason to keep a bad release.
    """
    try:
        return [replace(check, status="warning") for check in check_rules(tx, catalog, target)]
    except StoreUnavailable:
        raise
    except Exception as error:
        return [Check("rules", "warning", f"the policy's rules could not be checked: {error!r}")]


def _check_model(release: Release, now: float) -> Iterator[Check]:
    for model, ends in retirements(release.spec, datetime.fromtimestamp(now, UTC).date()).items():
        if ends.retired:
            yield Check("model", "failed", f"{model} was retired on {ends.on}")
        else:
            status: CheckStatus = "warning" if ends.days_left <= _RETIREMENT_WARNING_DAYS else "passed"
            yield Check("model", status, f"{model} retires in {plural(ends.days_left, 'day')}")


def _check_records(tx: Transaction, request: RollbackRequest, survey: Survey) -> list[Check]:
    groups = survey.groups()
    checks = record_checks(
        survey.target,
        groups,
        list(_ways_through(tx, request, survey, groups)),
        unread="warning" if request.unread or request.park else "failed",
        unreadable="warning" if request.park else "failed",
    )
    if parked := to_park(request, survey):
        note = Check(
            "park", "warning", f"{plural(len(parked), 'run')} parked", "`backstay runs unpark` brings them back."
        )
        return [*(replace(check, fix=None) for check in checks), note]
    return checks


def _ways_through(
    tx: Transaction, request: RollbackRequest, survey: Survey, groups: list[RecordGroup]
) -> Iterator[str]:
    yield "Set those runs aside, to bring back later: add --park."
    if request.in_flight == "replan" and survey.could_drain():
        yield "Let them finish under the release that has them: add --in-flight drain. Or cancel: --in-flight cancel."
    examples = [example for group in groups if group.fate == "read" for example in group.examples]
    if writers := {example.writer for example in examples if example.kind == "state"}:
        # One that was taken while such a writer was active would hold the same records.
        usable = [snapshot for snapshot in snapshots.every(tx) if snapshot.whole and snapshot.release not in writers]
        if usable:
            last = usable[-1]
            yield f"Go back to the state of {last.id} ({last.reason}): `backstay state restore {last.id}`."


def to_park(request: RollbackRequest, survey: Survey, *, finished: bool | None = None) -> set[str]:
    """Returns the runs that the rollback sets aside: all, or only the finished or the unfinished."""
    if not request.park:
        return set()
    return survey.runs(["unreadable"] if request.unread else ["unreadable", "unread"], finished=finished)


def _check_credentials(target: Release, live: list[WorkerRow]) -> Iterator[Check]:
    """Warns of credentials that no live worker has.

    Only workers need them, and those that lack one may be about to be redeployed.
    """
    attested = {name for worker in live for name in worker.attestation.credentials}
    missing = sorted(target.spec.credential_names() - attested)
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


def _worker_fits(target: Release, live: list[WorkerRow]) -> list[WorkerFit]:
    """Returns how each worker stands to the target."""
    return [
        WorkerFit(
            each.id,
            each.name,
            cannot_serve(each.attestation, target.digest, target.spec),
            bool(each.attestation.supervisor),
        )
        for each in live
    ]


def _check_workers(
    target: Release, others: list[Release], live: list[WorkerRow], outgoing: dict[str, int], labels: Labels
) -> Check:
    deploy = f"Deploy {what_to_deploy(target.id, labels)}, or use `backstay exec`."
    if not live:
        if all(other.spec.stored_files() == target.spec.stored_files() for other in others):
            return Check("workers", "passed", "no worker is live")
        return Check("workers", "warning", f"no worker is live, and {target.id} has other code", deploy)
    fits = _worker_fits(target, live)
    unfit = [worker for worker in fits if worker.problems and not worker.supervised]
    replaced = sum(bool(worker.problems) and worker.supervised for worker in fits)
    lines = [f"{len(live) - len(unfit) - replaced} of {plural(len(live), 'live worker')} can serve {target.id}"]
    if replaced:
        lines.append(f"`backstay exec` will replace {replaced:,}, with no deploy")
    lines += [f"{count:,} will go on under {release} until redeployed" for release, count in outgoing.items()]
    if refusing := _count_refusing(fits, outgoing):
        lines.append(f"{refusing:,} will refuse every turn until redeployed")
        deploy += "" if outgoing else " With --rolling, they go on under their own release meanwhile."
    problems = [f"{worker.name}: {part}: {why}" for worker in unfit for part, why in worker.problems.items()]
    lines += problems[:_MOST_PROBLEMS_NAMED]
    return Check("workers", "warning" if unfit else "passed", "\n".join(lines), deploy if unfit else None)


def _count_refusing(fits: list[WorkerFit], outgoing: dict[str, int]) -> int:
    """Returns how many workers will have no release to serve."""
    unfit = [worker for worker in fits if worker.problems]
    # `backstay exec` replaces its own. In a rollout they are among those that go on under an outgoing release.
    return max(len(unfit) - max(sum(outgoing.values()), sum(worker.supervised for worker in unfit)), 0)


def make_plan(
    tx: Transaction, catalog: Catalog, request: RollbackRequest, choice: TargetChoice, survey: Survey
) -> RollbackPlan:
    """Returns the plan. It surveys only the latest writes and omits `with_standing`, so it can run under the lock."""
    target = survey.target
    if why := already_done(tx, choice):
        return RollbackPlan(target.id, target.id, done_already=why)
    outgoing = still_needed(tx, catalog, target.id) if request.rolling else {}
    checks = checklist(tx, catalog, find_release(tx, target.id), request, survey.refresh(tx), outgoing)
    live = releases.live(tx)
    active = next((other.id for other in live if other.stage == Stage.ACTIVE), target.id)
    revoked = [other.id for other in live if other.id != target.id]
    ends_a_canary_or_drain = active == target.id and revoked
    replaced = catalog.release(tx, revoked[-1] if ends_a_canary_or_drain else active).spec
    open_ones = [intent for intent in intents.open_ones(tx) if intent.release in revoked]
    stopped = [release for release in revoked if release not in outgoing]
    plans = [intent for intent in open_ones if intent.outcome in PENDING and intent.release in stopped]
    fits = _worker_fits(target, workers.live(tx))
    return RollbackPlan(
        target=target.id,
        active=active,
        serving=choice.serving,
        allowed=not any(check.blocks for check in checks),
        revoked=revoked,
        labels=labels_of(tx, target.id),
        changes=changed_components(replaced, target.spec),
        widens=widenings(replaced, target.spec),
        checks=checks,
        passed_over=choice.passed_over,
        records=survey.groups(),
        runs=list(_moves(tx, stopped, request.in_flight, to_park(request, survey, finished=False))),
        parked=len(to_park(request, survey)),
        stale_plans=0 if request.in_flight == "drain" else len(plans),
        workers=fits,
        refusing=_count_refusing(fits, outgoing),
        outgoing=outgoing,
        handed_over=behind_proxies(tx, catalog, target.id) if request.in_flight == "replan" and not outgoing else [],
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


def with_standing(tx: Transaction, catalog: Catalog, plan: RollbackPlan) -> RollbackPlan:
    """Returns the plan with the effects that the revoked releases leave standing, which are slow to count."""
    effects = []
    for release in plan.revoked:
        tools = catalog.release(tx, release).spec.tools
        effects += [
            StandingEffects(release, name, count, bool(tools[name].compensate), tools[name].owner)
            for name, count in rehearsals.standing_by_tool(tx, release).items()
        ]
    return replace(plan, effects=effects, standing=sum(effect.count for effect in effects))


def with_alternative(tx: Transaction, catalog: Catalog, plan: RollbackPlan, request: RollbackRequest) -> RollbackPlan:
    """Returns a refused plan with the next good target, and with other ways out in its last failed check."""
    alternative = _next_good_target(tx, catalog, plan.target, request)
    last = [check for check in plan.checks if check.blocks][-1]
    ways = [
        last.fix,
        alternative and f"The next good target is {alternative}: `backstay rollback {alternative} --dry-run`.",
        "To stop all writes meanwhile: `backstay halt --reason TEXT`.",
    ]
    offered = replace(last, fix="\n".join(filter(None, ways)))
    return replace(plan, alternative=alternative, checks=[offered if check is last else check for check in plan.checks])


def _next_good_target(tx: Transaction, catalog: Catalog, refused: str, request: RollbackRequest) -> str | None:
    others = (row for row in earlier_releases(tx) if row.id != refused)
    fit = (row for row in others if not any(check.blocks for check in check_fitness(tx, catalog, row)))
    for row in islice(fit, _MOST_ALTERNATIVES_SURVEYED):
        survey = Survey(catalog, catalog.release(tx, row.id), request.in_flight)
        if request.park or not survey.look(tx).runs(["unreadable"]):
            return row.id
    return None
