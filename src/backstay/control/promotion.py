"""Promotes a release through its gates."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from msgspec.structs import replace

from backstay.child_process.sandbox import NoContainment
from backstay.control.deadlines import apply_deadlines
from backstay.control.evals import check_evals, check_pinned, known_good
from backstay.control.health.counting import count_new
from backstay.control.health.verdicts import current_step, report_on_canary
from backstay.control.labels import labels_of
from backstay.control.policy import check_rules, show_policy
from backstay.control.probes import check_probes, run_probes
from backstay.control.prompt_hazards import mix_hazards
from backstay.control.rollouts import check_both_ways, phase_out, still_needed, what_to_deploy
from backstay.control.stages import make_live, on_the_wire, supersede
from backstay.control.state_compat.rehearsal import StateFolders, rehearse_forward
from backstay.control.state_compat.survey import Survey, check_forward, snapshot_if_format_changes, survey_forward
from backstay.control.validation import check_validation, validate_release
from backstay.core.calls import Effect
from backstay.core.checks import Check, apply_waivers, check_waivable, names_of, refuse_if_blocked
from backstay.core.errors import Refused
from backstay.core.mixes import widenings
from backstay.core.models import retirements
from backstay.core.record import Record
from backstay.core.release import InFlight, Release
from backstay.core.snapshot import CanaryScope, Snapshot, Stage
from backstay.core.values import checked_reason, to_text
from backstay.core.wording import plural
from backstay.core.workers import WorkerRow, by_problem, cannot_serve, unattested
from backstay.engine.catalog import Catalog, check_intact, find_release
from backstay.engine.operations import Backend, Context, Role, operation
from backstay.engine.releases import get_release
from backstay.store import agents, events, releases, workers
from backstay.store.transaction import Transaction

_MOST_WORKERS_NAMED = 3
WAIVABLE_GATES = ("eval", "pinned", "probe", "workers")
_RETIREMENT_NOTICE_DAYS = 90
NAMED_SCOPES = ("tenants", "workers", "workspaces")


def _check_workers(
    tx: Transaction, catalog: Catalog, release: Release, scope: CanaryScope | None, cuts_over: bool
) -> Check:
    """Judges the live workers. Those that lack the release's code fail it only if they would refuse their turns."""
    if broken := _broken_on_canary(tx, catalog, release):
        return _cannot_load(
            broken, f"{plural(len(broken), 'worker')} failed to load it as the canary", release, blocks=True
        )
    live = workers.live(tx)
    if not live:
        return Check("workers", "passed", "no worker is live")
    asked = [worker for worker in live if scope is None or _may_get_work(scope, worker)]
    if not asked:
        fix = "`backstay status` lists the workers' names."
        return Check("workers", "warning", "no live worker is in the canary's scope, so it gets no work yet", fix)
    unable = [worker for worker in asked if _problems(worker, release)]
    if not unable:
        return _all_can_serve(asked, release)
    headline = f"{len(unable):,} of {plural(len(asked), 'worker')} can't serve it"
    deploy = f"Deploy {what_to_deploy(release.id, labels_of(tx, release.id))}."
    if scope:
        headline += ". It gets only the work of the workers that have its code"
    elif (outgoing := still_needed(tx, catalog, release.id)) and not cuts_over:
        headline += f", so it rolls out: {' and '.join(outgoing)} will go on serving where it can't"
    else:
        headline += ", and will refuse every turn"
        return _cannot_load(unable, headline, release, blocks=cuts_over or len(unable) == len(asked))
    return replace(_cannot_load(unable, headline, release, blocks=False), fix=deploy)


def _broken_on_canary(tx: Transaction, catalog: Catalog, release: Release) -> list[WorkerRow]:
    """Returns the workers that failed to load the canary.

    The others may only seem able to, since no worker loads a release before it is live.
    """
    canary = catalog.snapshot(tx).canary
    if not (canary and canary.id == release.id and canary.scope):
        return []
    broken: list[WorkerRow] = []
    # One that can't load its tools is likely to exit. It counts until a later one has done better.
    for worker in workers.live(tx, since=current_step(tx, release.id).since):
        if _failed_as_canary(worker, release, canary.scope):
            broken.append(worker)
        elif _may_get_work(canary.scope, worker) and not _problems(worker, release):
            broken = [earlier for earlier in broken if earlier.expires_at > tx.now]
    return broken


def _problems(worker: WorkerRow, release: Release) -> dict[str, str]:
    return cannot_serve(worker.attestation, release.digest, release.spec)


def _cannot_load(unable: list[WorkerRow], headline: str, release: Release, *, blocks: bool) -> Check:
    lines = [
        f"{worker.name} can't load {component}: {why}"
        for worker in unable[:_MOST_WORKERS_NAMED]
        for component, why in by_problem(_problems(worker, release)).items()
    ]
    detail = "\n".join([headline, *dict.fromkeys(lines)])
    fix = f"Start workers on its files, which `backstay release checkout {release.id} DIR` writes."
    if blocks:
        return Check("workers", "failed", detail, f"{fix} Or add --waive workers --reason TEXT.")
    return Check("workers", "warning", detail, fix)


def _all_can_serve(asked: list[WorkerRow], release: Release) -> Check:
    detail = f"{len(asked):,} of {plural(len(asked), 'worker')} can serve it"
    for worker in asked:
        parts = unattested(worker.attestation.environment, release.spec.environment)
        if parts and not worker.attestation.supervises:
            fix = f"Call backstay.attest({parts[0]}=...) where the agent's code opens it."
            return Check(
                "workers", "warning", f"{detail}, but {worker.name} doesn't attest its {', '.join(parts)}", fix
            )
    return Check("workers", "passed", detail)


def _is_named(scope: CanaryScope, worker: WorkerRow) -> bool:
    return worker.name in scope.workers or scope.has_workspace(worker.attestation.environment.workspace)


def _may_get_work(scope: CanaryScope, worker: WorkerRow) -> bool:
    return bool(scope.percent or scope.tenants) or _is_named(scope, worker)


def _failed_as_canary(worker: WorkerRow, release: Release, scope: CanaryScope) -> bool:
    """Returns whether a worker failed to load the canary, although it was picked for it or has all its files."""
    if release.digest not in worker.attestation.refusals:
        return False
    is_deployed = not cannot_serve(replace(worker.attestation, refusals={}), release.digest, release.spec)
    return is_deployed or _is_named(scope, worker)


def gates(
    tx: Transaction,
    catalog: Catalog,
    release: Release,
    scope: CanaryScope | None,
    waived: Collection[str],
    survey: Survey | None = None,
) -> list[Check]:
    """Judges the evidence on record: for a canary if there is a scope, and else for making the release active."""
    policy = catalog.snapshot(tx).policy
    optional: dict[str, Callable[[], Check]] = {
        "eval": lambda: check_evals(tx, release, policy.evals),
        "pinned": lambda: check_pinned(release),
        "probe": lambda: check_probes(tx, release),
        "workers": lambda: _check_workers(tx, catalog, release, scope, cuts_over="workers" in waived),
    }
    checks = [
        *check_intact(tx, catalog, release.id, policy=True),
        check_validation(tx, catalog, release),
        *check_rules(tx, catalog, release),
        *check_forward(tx, catalog, survey or survey_forward(catalog, release)),
        *(
            check() if getattr(policy.gates, name) else Check(name, "off", "the policy turns this gate off")
            for name, check in optional.items()
        ),
    ]
    return apply_waivers(checks, waived, WAIVABLE_GATES)


def _notices(tx: Transaction, catalog: Catalog, release: Release) -> Iterator[Check]:
    """Yields what an operator should know before promoting, though it stops nothing."""
    active = catalog.snapshot(tx).active
    if active and (wider := widenings(active.spec, release.spec)):
        yield Check("permissions", "warning", "\n".join(f"wider than {active.id}: {change}" for change in wider))
    if ending := retirement_notice(release, tx.now):
        yield Check("model", "warning", ending, "Create a release with its successor.")
    if find_release(tx, release.id).revoked:
        yield Check("history", "warning", f"{release.id} was rolled back from; promoting it clears that mark")
    if active and active.id != release.id:
        gaps = [check.name for check in known_good(tx, catalog, find_release(tx, active.id)) if check.blocks]
        if gaps:
            detail = f"{active.id} is not known-good ({', '.join(gaps)}), so rolling back to it will need a waiver"
            yield Check("way back", "warning", detail, f"`backstay release show {active.id}` says what it lacks.")
    report = report_on_canary(tx, catalog)
    if report and report.release == release.id:
        yield Check("canary", "passed" if report.verdict in ("better", "no worse") else "warning", report.reason)


def retirement_notice(release: Release, now: float) -> str | None:
    """Names each of the release's models that is retired, or soon will be."""
    _notices = [
        f"{model} was retired on {ends.on}"
        if ends.retired
        else f"{model} retires on {ends.on}, in {plural(ends.days_left, 'day')}"
        for model, ends in retirements(release.spec, datetime.fromtimestamp(now, UTC).date()).items()
        if ends.days_left <= _RETIREMENT_NOTICE_DAYS
    ]
    return "; ".join(_notices) or None


class Promotion(Record, frozen=True):
    """The plan of a promotion with its checklist, or what the promotion did."""

    release: str
    stage: Stage
    scope: CanaryScope | None
    previous: str | None
    """The release that was active before."""
    checks: list[Check]
    in_flight: InFlight
    allowed: bool
    changed: bool = False
    """False after a dry run, and for a release that was there already."""
    superseded: dict[str, int] = {}
    """By release taken out of service: how many unfinished runs `in_flight` applied to."""
    on_the_wire: list[Effect] = []
    outgoing: dict[str, int] = {}
    """If it is a rollout: the releases that go on serving, each with the number of workers that need it."""
    basis: dict[str, str] = {}
    """What the checklist rests on. Given this as `reviewed`, `promote` refuses if any of it has changed."""


def prepare_and_promote(
    backend: Backend,
    release: str,
    *,
    scope: CanaryScope | None = None,
    waive: Collection[str] = (),
    reason: str | None = None,
    probes_file: Path | None = None,
    states: StateFolders | None = None,
    dry_run: bool = False,
) -> Promotion:
    """Gathers, on the caller's side, what evidence it can, and then promotes. A scope makes it a canary.

    A dry run records the same evidence, and returns the checklist without refusing or promoting.
    """
    check_request(scope, waive, reason, dry_run)
    release_id = backend.call(get_release, release).id
    gather_evidence(backend, release_id, waive, probes_file, states)
    return backend.call(promote, release_id, tuple(waive), reason, scope, dry_run)


def gather_evidence(
    backend: Backend, release_id: str, waive: Collection[str], probes_file: Path | None, states: StateFolders | None
) -> bool:
    """Validates, rehearses and probes a release on the caller's side. Returns whether validation passed."""
    validated = validate_release(backend, release_id)
    rehearse_forward(backend, release_id, states)
    if "probe" not in waive and backend.call(show_policy).policy.gates.probe:
        # On a machine that can't run the probes, the gate judges the result that another machine recorded.
        with suppress(NoContainment):
            run_probes(backend, release_id, probes_file)
    return validated.passed


@operation(Role.VIEWER)
def review_promotion(
    context: Context, release: str, waive: tuple[str, ...] = (), scope: CanaryScope | None = None
) -> Promotion:
    """The checklist that a promotion would get from the evidence on record. It changes nothing."""
    check_request(scope, waive, None, dry_run=True)
    plan, remarks, _ = _review(context, release, waive, scope)
    return replace(plan, checks=plan.checks + remarks)


def _review(
    context: Context, release: str, waive: Collection[str], scope: CanaryScope | None
) -> tuple[Promotion, list[Check], Survey]:
    """Returns the plan, the remarks that stop nothing, and the survey of saved state."""
    with context.read() as tx:
        target = context.catalog.release(tx, release)
    survey = survey_forward(context.catalog, target).look_ahead(context)
    # A refusal needs no lock, and so holds up no dispatch.
    with context.read() as tx:
        remarks = [*_notices(tx, context.catalog, target), *mix_hazards(tx, context.catalog, target)]
        return plan_promotion(tx, context.catalog, target, scope, waive, survey), remarks, survey


@operation(Role.OPERATOR)
def promote(
    context: Context,
    release: str,
    waive: tuple[str, ...] = (),
    reason: str | None = None,
    scope: CanaryScope | None = None,
    dry_run: bool = False,
    reviewed: dict[str, str] | None = None,
) -> Promotion:
    """Make a release active or, with a scope, a canary, if the evidence on record passes every gate."""
    reason = check_request(scope, waive, reason, dry_run)
    apply_deadlines(context)
    count_new(context, 1.0)
    plan, remarks, survey = _review(context, release, waive, scope)
    target = survey.target
    _check_unchanged(plan, reviewed)
    if plan.allowed and not dry_run:
        with context.write() as tx:
            plan = plan_promotion(tx, context.catalog, target, scope, waive, survey)
            _check_unchanged(plan, reviewed)
            if plan.allowed:
                plan = apply_promotion(tx, context.catalog, plan, waive, reason)
    plan = replace(plan, checks=plan.checks + remarks)
    if not dry_run:
        refuse_if_blocked(f"promoting {target.id}", plan.checks)
    return plan


def _check_unchanged(plan: Promotion, reviewed: dict[str, str] | None) -> None:
    if reviewed is not None and (changed := [name for name, now in plan.basis.items() if reviewed.get(name) != now]):
        what = " and ".join(f"the {name}" for name in changed)
        raise Refused(
            f"{what} changed after {plan.release} was reviewed, so nothing was promoted", hint="Review it again."
        )


def plan_promotion(
    tx: Transaction,
    catalog: Catalog,
    release: Release,
    scope: CanaryScope | None,
    waive: Collection[str],
    survey: Survey,
) -> Promotion:
    """Returns what a promotion would do and whether it is allowed. It is quick enough to run under the lock."""
    snapshot = catalog.snapshot(tx)
    if scope:
        _check_room_for_canary(snapshot, release.id)
    checks = gates(tx, catalog, release, scope, waive, survey)
    needed = still_needed(tx, catalog, release.id)
    if snapshot.active and snapshot.active.id == release.id:
        needed = {other.id: needed.get(other.id, 0) for other in snapshot.serving if other.stage == Stage.OUTGOING}
    outgoing = {} if scope or "workers" in waive else needed
    beside = [catalog.release(tx, other) for other in (needed if scope else outgoing)]
    checks += check_both_ways("side by side", release, beside)
    checks += _effect_on_canary(snapshot, release.id, scope)
    basis = {
        "live releases": to_text([(each.id, each.stage, each.scope) for each in snapshot.serving]),
        "stage": to_text([(row := find_release(tx, release.id)).stage, row.revoked]),
        "evidence": to_text([each.id for each in releases.latest_evidence(tx, release.digest)]),
        "labels": to_text(labels_of(tx, release.id)),
        "policy": snapshot.policy_id,
        "workers": to_text(sorted(needed)),
    }
    return Promotion(
        release=release.id,
        stage=Stage.CANARY if scope else Stage.ACTIVE,
        scope=scope,
        previous=snapshot.active.id if snapshot.active else None,
        checks=checks,
        in_flight=release.spec.contract.in_flight,
        allowed=not any(check.blocks for check in checks),
        outgoing=outgoing,
        basis=basis,
    )


def _effect_on_canary(snapshot: Snapshot, release: str, scope: CanaryScope | None) -> Iterator[Check]:
    """Warns if a promotion ends another release's canary, or takes tenants, workers or workspaces from its own."""
    canary = snapshot.canary
    if canary is None or canary.scope is None:
        return
    was = canary.scope
    if canary.id != release:
        yield Check("canary", "warning", f"this ends the canary {canary.id}, which has {was.describe()}")
    elif scope and any(set(getattr(was, name)) - set(getattr(scope, name)) for name in NAMED_SCOPES):
        yield Check("scope", "warning", f"this replaces its scope, {was.describe()}, with {scope.describe()}")


def apply_promotion(
    tx: Transaction, catalog: Catalog, plan: Promotion, waive: Collection[str], reason: str | None
) -> Promotion:
    """Applies a plan that is allowed and was made in this same transaction."""
    row = find_release(tx, plan.release)
    is_there = (row.stage, row.canary_scope()) == (plan.stage, plan.scope)
    if "workers" in waive and any(other.stage == Stage.OUTGOING for other in releases.live(tx)):
        is_there = False
    # A ramp's later steps use the waivers on record, so a new one has to be recorded.
    if is_there and (plan.scope is None or set(waive) <= set(current_step(tx, row.id).waivers)):
        return plan
    drain_seconds = catalog.snapshot(tx).policy.drain_timeout
    snapshot_if_format_changes(tx, catalog, catalog.release(tx, row.id))
    epoch = agents.raise_epoch(tx)
    others = [] if plan.scope else [other for other in releases.live(tx) if other.id != row.id]
    superseded = {}
    for other in others:
        if other.id in plan.outgoing:
            phase_out(tx, other, plan.in_flight, drain_seconds)
        else:
            superseded[other.id] = supersede(tx, other, plan.in_flight, drain_seconds)
    make_live(tx, row, plan.stage, epoch, to_text(plan.scope) if plan.scope else None)
    # What a ramp needs in order to judge this step, and to take the next.
    step = {"scope": plan.scope, "since": tx.now, "waivers": sorted(set(waive))} if plan.scope else {}
    events.record(
        tx,
        "promoted",
        release=row.id,
        stage=plan.stage,
        previous=plan.previous,
        epoch=epoch,
        waived=names_of(plan.checks, "waived"),
        gates_off=names_of(plan.checks, "off"),
        reason=reason,
        in_flight=plan.in_flight,
        **step,
        **({"outgoing": list(plan.outgoing), "store_time": tx.now} if plan.outgoing else {}),
    )
    sent = [effect for effect in on_the_wire(tx, catalog) if effect.release in superseded]
    return replace(plan, changed=True, superseded=superseded, on_the_wire=sent)


def check_request(scope: CanaryScope | None, waive: Collection[str], reason: str | None, dry_run: bool) -> str | None:
    """Refuses a request that no evidence could allow, and returns its reason as it will be stored."""
    check_waivable(waive, WAIVABLE_GATES)
    if scope:
        scope.check()
    return checked_reason(reason) if reason or (waive and not dry_run) else None


def _check_room_for_canary(snapshot: Snapshot, release: str) -> None:
    if snapshot.active is None:
        raise Refused(
            "a canary is compared with the active release, and there is none", hint=f"`backstay promote {release}`."
        )
    if snapshot.active.id == release:
        raise Refused(
            f"{release} is active, so it can't be its own canary", hint="`backstay release list` shows others."
        )
    if outgoing := [other.id for other in snapshot.serving if other.stage == Stage.OUTGOING]:
        raise Refused(
            f"{snapshot.active.id} is still rolling out, so no canary can start",
            hint=f"`backstay status` says what it waits for. `backstay retire {outgoing[0]}` ends it at once.",
        )
    if snapshot.canary and snapshot.canary.id != release:
        other = snapshot.canary.id
        raise Refused(
            f"{other} is the canary, and there is one at a time",
            hint=f"End it first: `backstay promote {other}`, or `backstay rollback --reason TEXT`.",
        )
