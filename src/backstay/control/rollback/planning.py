"""Making the plan of a rollback. It changes nothing."""

from collections.abc import Iterator
from itertools import islice

from msgspec.structs import replace

from backstay.control.labels import labels_of
from backstay.control.rollback.conditions import check_fitness, checklist, count_refusing, to_park, worker_fits
from backstay.control.rollback.plan import RollbackPlan, RollbackRequest, RunsMoved, StandingEffects, TargetChoice
from backstay.control.rollback.target import already_done, earlier_releases
from backstay.control.rollouts import behind_proxies, still_needed
from backstay.control.stages import on_the_wire
from backstay.control.takeover.survey import Survey
from backstay.core.calls import PENDING, Outcome
from backstay.core.mixes import changed_components
from backstay.core.release import InFlight
from backstay.core.runs import RunStatus
from backstay.core.snapshot import Stage
from backstay.core.widening import widenings
from backstay.engine.catalog import Catalog, find_release
from backstay.store import agents, intents, rehearsals, releases, runs, workers
from backstay.store.transaction import Transaction

_MOST_ALTERNATIVES_SURVEYED = 3


def make_plan(
    tx: Transaction, catalog: Catalog, request: RollbackRequest, choice: TargetChoice, survey: Survey
) -> RollbackPlan:
    """Quick enough for the lock: it surveys only what was written since, and leaves `with_standing` for later."""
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
    fits = worker_fits(target, workers.live(tx))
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
        refusing=count_refusing(fits, outgoing),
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
    """With the effects that the revoked releases leave standing, which are slow to count."""
    effects = []
    for release in plan.revoked:
        tools = catalog.release(tx, release).spec.tools
        effects += [
            StandingEffects(release, name, count, bool(tools[name].compensate), tools[name].owner)
            for name, count in rehearsals.standing_by_tool(tx, release).items()
        ]
    return replace(plan, effects=effects, standing=sum(effect.count for effect in effects))


def with_alternative(tx: Transaction, catalog: Catalog, plan: RollbackPlan, request: RollbackRequest) -> RollbackPlan:
    """For a plan that is refused. Its last failed check also gets the ways round the target itself."""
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
