"""Promoting a release through its gates."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from backstay.child_process.sandbox import NoContainment
from backstay.control.canary.verdict import current_step
from backstay.control.health.counting import count_new
from backstay.control.mixes.hazards import mix_hazards
from backstay.control.policy import show_policy
from backstay.control.probes import run_probes
from backstay.control.promotion.gates import WAIVABLE_GATES, gates, notices
from backstay.control.rollouts import check_both_ways, phase_out, still_needed
from backstay.control.stages import make_live, on_the_wire, supersede
from backstay.control.takeover.compatibility import snapshot_if_format_changes, survey_forward
from backstay.control.takeover.rehearsal import rehearse_forward
from backstay.control.takeover.rehearser import StateFolders
from backstay.control.takeover.survey import Survey
from backstay.control.upkeep import apply_deadlines
from backstay.control.validation import validate_release
from backstay.core.calls import Effect
from backstay.core.canary import Scope
from backstay.core.checks import Check, check_waivable, names_of, refuse_if_blocked
from backstay.core.errors import Refused
from backstay.core.record import Record
from backstay.core.release import InFlight, Release
from backstay.core.snapshot import Snapshot, Stage
from backstay.core.values import checked_reason, to_text
from backstay.engine.catalog import Catalog, find_release
from backstay.engine.operations import Backend, Context, Role, operation
from backstay.engine.releases import get_release
from backstay.store import agents, events, releases
from backstay.store.transaction import Transaction

NAMED_SCOPES = ("tenants", "workers", "workspaces")


class Promotion(Record, frozen=True):
    release: str
    stage: Stage
    scope: Scope | None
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
    scope: Scope | None = None,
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
    context: Context, release: str, waive: tuple[str, ...] = (), scope: Scope | None = None
) -> Promotion:
    """The checklist that a promotion would get from the evidence on record. It changes nothing."""
    check_request(scope, waive, None, dry_run=True)
    plan, remarks, _ = _review(context, release, waive, scope)
    return replace(plan, checks=plan.checks + remarks)


def _review(
    context: Context, release: str, waive: Collection[str], scope: Scope | None
) -> tuple[Promotion, list[Check], Survey]:
    """Returns the plan, the remarks that stop nothing, and the survey of saved state."""
    with context.read() as tx:
        target = context.catalog.release(tx, release)
    survey = survey_forward(context.catalog, target).look_ahead(context)
    # A refusal needs no lock, and so holds up no dispatch.
    with context.read() as tx:
        remarks = [*notices(tx, context.catalog, target), *mix_hazards(tx, context.catalog, target)]
        return plan_promotion(tx, context.catalog, target, scope, waive, survey), remarks, survey


@operation(Role.OPERATOR)
def promote(
    context: Context,
    release: str,
    waive: tuple[str, ...] = (),
    reason: str | None = None,
    scope: Scope | None = None,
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
                plan = carry_out(tx, context.catalog, plan, waive, reason)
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
    scope: Scope | None,
    waive: Collection[str],
    survey: Survey,
) -> Promotion:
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


def _effect_on_canary(snapshot: Snapshot, release: str, scope: Scope | None) -> Iterator[Check]:
    """Warns if a promotion ends another release's canary, or takes tenants, workers or workspaces from its own."""
    canary = snapshot.canary
    if canary is None or canary.scope is None:
        return
    was = canary.scope
    if canary.id != release:
        yield Check("canary", "warning", f"this ends the canary {canary.id}, which has {was.describe()}")
    elif scope and any(set(getattr(was, name)) - set(getattr(scope, name)) for name in NAMED_SCOPES):
        yield Check("scope", "warning", f"this replaces its scope, {was.describe()}, with {scope.describe()}")


def carry_out(
    tx: Transaction, catalog: Catalog, plan: Promotion, waive: Collection[str], reason: str | None
) -> Promotion:
    """The plan is an allowed one, made in this same transaction."""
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


def check_request(scope: Scope | None, waive: Collection[str], reason: str | None, dry_run: bool) -> str | None:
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
