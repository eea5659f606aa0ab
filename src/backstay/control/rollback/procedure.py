"""Rolls back to a release that is known to work and can read today's state, for an operator or for policy."""

import dataclasses
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from backstay.control.deadlines import SYSTEM_ACTOR, apply_deadlines
from backstay.control.rollback.plan import (
    MayRun,
    RollbackPlan,
    RollbackRequest,
    TargetChoice,
    choose_target,
    earlier_releases,
)
from backstay.control.rollback.planning import make_plan, to_park, with_alternative, with_standing
from backstay.control.rollouts import HANDOVER_SECONDS, apply_changes, phase_out
from backstay.control.runs import park, park_in_batches
from backstay.control.stages import make_live, on_the_wire, supersede
from backstay.control.state_compat.rehearsal import Rehearser, StateFolders, rehearsal_needs
from backstay.control.state_compat.survey import Survey
from backstay.control.validation import validate_release
from backstay.core.checks import names_of, refuse_if_blocked
from backstay.core.errors import Refused, StoreUnavailable
from backstay.core.release import InFlight
from backstay.core.snapshot import Stage
from backstay.core.values import checked_reason, note
from backstay.engine.catalog import Catalog, find_release
from backstay.engine.operations import Backend, Context, LocalBackend, Role, operation
from backstay.store import agents, budgets, events, releases
from backstay.store.releases import ReleaseRow
from backstay.store.transaction import Transaction

_POLL_SECONDS = 0.05
_SAVES_WAIT_SECONDS = 5.0
"""Well inside the time that a worker gives the server to answer."""


def roll_back(
    backend: Backend,
    request: RollbackRequest,
    reason: str | None = None,
    *,
    dry_run: bool = False,
    may_run: MayRun = "everything",
    root: Path | None = None,
    states: StateFolders | None = None,
    asked_ago: float = 0,
) -> RollbackPlan:
    """Chooses, rehearses and applies a rollback, for the command, the console, the API and policy alike.

    A dry run rehearses, and returns the plan even if it would be refused.
    """
    reason = "" if dry_run else checked_reason(reason)
    choice = backend.call(choose_target, request, asked_ago)
    if choice.done_already:
        return backend.call(plan_rollback, request, choice)
    if not _rehearses(backend, choice, may_run):
        if dry_run:
            return backend.call(plan_rollback, request, choice)
        return backend.call(apply_rollback, request, choice, reason)
    if choice.unvalidated:
        validate_release(backend, choice.target)
    with Rehearser(backend, choice.target, root, states) as rehearser:
        rehearser.run()
        if dry_run:
            return backend.call(plan_rollback, replace(request, unread="defer" if rehearser.has_read else None), choice)
        with _all_records_read(backend, rehearser):
            return backend.call(apply_rollback, request, choice, reason)


class RollbackPreview(NamedTuple):
    """The plan that `roll_back` would start from."""

    plan: RollbackPlan
    rehearses: bool
    """It would first run the target's code, which may find more."""


def preview_rollback(backend: Backend, request: RollbackRequest, may_run: MayRun) -> RollbackPreview:
    """Returns the plan by the evidence on record. Unlike a dry run, it runs no code and records nothing."""
    choice = backend.call(choose_target, request)
    rehearses = _rehearses(backend, choice, may_run)
    plan = backend.call(plan_rollback, replace(request, unread="defer" if rehearses else None), choice)
    return RollbackPreview(plan, rehearses)


def _rehearses(backend: Backend, choice: TargetChoice, may_run: MayRun) -> bool:
    if may_run != "readers":
        return may_run == "everything"
    needs = backend.call(rehearsal_needs, choice.target)
    return bool(needs.readers or needs.bridges) and not (needs.outside or choice.unvalidated)


@contextmanager
def _all_records_read(backend: Backend, rehearser: Rehearser) -> Iterator[None]:
    """Has the target's readers read every record, and holds up new ones until the block ends.

    The target's code can't run under the lock, so the writers wait while it reads their last records.
    """
    if not rehearser.has_read:
        yield
        return
    rehearser.catch_up()
    backend.call(make_saves_wait, True)
    try:
        rehearser.catch_up()
        yield
    finally:
        # The wait also ends by itself.
        with suppress(StoreUnavailable):
            backend.call(make_saves_wait, False)


@operation(Role.OPERATOR)
def make_saves_wait(context: Context, wait: bool) -> None:
    """Hold up saving and queuing for a few seconds, or let them go on. Nothing is refused or lost."""
    with context.write() as tx:
        agents.update(tx, saves_wait_until=tx.now + _SAVES_WAIT_SECONDS if wait else 0)


@operation(Role.VIEWER)
def plan_rollback(context: Context, request: RollbackRequest, choice: TargetChoice | None = None) -> RollbackPlan:
    """What a rollback would do, and whether it would be allowed. It changes nothing."""
    choice = choice or choose_target.function(context, request)
    survey = _survey_for(context, request, choice)
    with context.read() as tx:
        plan = make_plan(tx, context.catalog, request, choice, survey)
        if not plan.allowed:
            plan = with_alternative(tx, context.catalog, plan, request)
        return with_standing(tx, context.catalog, plan)


@operation(Role.OPERATOR)
def apply_rollback(context: Context, request: RollbackRequest, choice: TargetChoice, reason: str) -> RollbackPlan:
    """Make the chosen release active and revoke every other live one, all at once or not at all."""
    reason, request = checked_reason(reason), replace(request, unread=None)
    survey = _survey_for(context, request, choice).look_ahead(context)
    # A refusal needs no lock, and so holds up no dispatch.
    with context.read() as tx:
        plan = make_plan(tx, context.catalog, request, choice, survey)
    if plan.goes_ahead:
        with context.write() as tx:
            plan = make_plan(tx, context.catalog, request, choice, survey)
            if plan.goes_ahead:
                if request.confirmed is not None and set(plan.terms()) - set(request.confirmed):
                    message = "the plan changed after it was shown, so nothing was rolled back"
                    raise Refused(message, hint="Read the new one.", details={"plan": plan})
                plan = _switch(tx, context.catalog, plan, request, survey, reason)
    if not plan.allowed:
        _refuse(context, plan, request)
    return _finish(context, plan, request, survey, reason)


def _survey_for(context: Context, request: RollbackRequest, choice: TargetChoice) -> Survey:
    with context.read() as tx:
        return Survey(context.catalog, context.catalog.release(tx, choice.target), request.in_flight)


def _switch(
    tx: Transaction, catalog: Catalog, plan: RollbackPlan, request: RollbackRequest, survey: Survey, reason: str
) -> RollbackPlan:
    drain_seconds = catalog.snapshot(tx).policy.drain_timeout
    epoch = agents.raise_epoch(tx)
    park(tx, to_park(request, survey, finished=False), reason)
    for row in releases.live(tx):
        if row.id in plan.handed_over:
            phase_out(tx, replace(row, drain_until=None), "replan", HANDOVER_SECONDS)
        elif row.id != plan.target:
            (phase_out if row.id in plan.outgoing else supersede)(tx, row, request.in_flight, drain_seconds)
        if row.id != plan.target:
            releases.update(tx, row.id, revoked=True)
    make_live(tx, find_release(tx, plan.target), Stage.ACTIVE, epoch)
    events.record(
        tx,
        "rolled_back",
        release=plan.target,
        revoked=plan.revoked,
        labels=plan.labels,
        epoch=epoch,
        waived=names_of(plan.checks, "waived"),
        reason=reason,
        previous=plan.active,
        in_flight=request.in_flight,
        parked=plan.parked,
        store_time=tx.now,
        **({"outgoing": list(plan.outgoing)} if plan.outgoing else {}),
    )
    return replace(plan, applied=True, epoch=epoch)


def _refuse(context: Context, plan: RollbackPlan, request: RollbackRequest) -> None:
    with context.read() as tx:
        plan = with_alternative(tx, context.catalog, plan, request)
    refuse_if_blocked(f"rolling back to {plan.target}", plan.checks, plan=plan, alternative=plan.alternative)


def _await_handover(context: Context, plan: RollbackPlan) -> RollbackPlan:
    """Returns once the releases that were handed over are retired, so that none sends after the rollback returns.

    `backstay exec` gives them no new request. They are retired when their processes have gone, or at their deadline,
    which holds even if this process dies.
    """
    give_up_at = time.monotonic() + HANDOVER_SECONDS
    while time.monotonic() < give_up_at:
        apply_deadlines(context)
        with context.read() as tx:
            if not _still_outgoing(tx, plan):
                return replace(plan, on_the_wire=on_the_wire(tx, context.catalog))
        time.sleep(_POLL_SECONDS)
    with context.write() as tx:
        apply_changes(tx, [(row, "overdue") for row in _still_outgoing(tx, plan)])
        return replace(plan, on_the_wire=on_the_wire(tx, context.catalog))


def _still_outgoing(tx: Transaction, plan: RollbackPlan) -> list[ReleaseRow]:
    outgoing = (row for row in releases.live(tx) if row.stage == Stage.OUTGOING)
    return [row for row in outgoing if row.revoked and row.id in plan.handed_over]


def _finish(
    context: Context, plan: RollbackPlan, request: RollbackRequest, survey: Survey, reason: str
) -> RollbackPlan:
    """Does the parts of a rollback that are too slow for the lock."""
    try:
        if plan.applied and plan.handed_over:
            plan = _await_handover(context, plan)
        if plan.applied:
            park_in_batches(context, to_park(request, survey, finished=True), reason)
        with context.read() as tx:
            return with_standing(tx, context.catalog, plan)
    except StoreUnavailable as error:
        # An operator who took this for a failed rollback would repeat it, and go a step too far.
        raise StoreUnavailable(
            f"{plan.target} is active, but after that {error.message}",
            hint=f"Don't roll back again. `backstay rehearse {plan.target}` shows any run that it can't read.",
        ) from error


@operation(Role.OPERATOR)
def rollback(
    context: Context,
    reason: str,
    release: str | None = None,
    in_flight: InFlight = "replan",
    waive: tuple[str, ...] = (),
    park: bool = False,
    rolling: bool = False,
) -> RollbackPlan:
    """Choose and apply in one step, on the rehearsal that is on record."""
    request = RollbackRequest(release, in_flight, waive, park, rolling=rolling)
    return roll_back(LocalBackend(context), request, reason, may_run="nothing")


def roll_back_or_halt(context: Context, release: str, reason: str) -> bool:
    """Takes a release out of service if that is safe, and otherwise halts. Returns whether it is out of service.

    A halt that has this very `reason` is lifted once the release is out. Any other halt is left as it is. Several
    processes may call this at once.
    """
    context, refusal = dataclasses.replace(context, actor=SYSTEM_ACTOR), "it is still draining"
    try:
        with context.read() as tx:
            target = _automatic_target(tx, context.catalog, release)
        if target:
            roll_back(
                LocalBackend(context), RollbackRequest(target, automatic_for=release), note(reason), may_run="nothing"
            )
    except Refused as error:
        refusal = " ".join(error.message.split())
    with context.write() as tx:
        is_out, halted = find_release(tx, release).stage == Stage.RETIRED, agents.get(tx).halted
        if is_out and halted == reason:
            agents.resume(tx, f"{release} is out of service")
        elif not is_out and halted in (None, reason):
            agents.halt(tx, f"{reason}, and {release} can't be rolled back safely: {refusal}")
    return is_out


def _automatic_target(tx: Transaction, catalog: Catalog, release: str) -> str | None:
    """Returns the release that is one step back from this one, or None if this one takes no new work."""
    stage, active = find_release(tx, release).stage, catalog.snapshot(tx).active
    if stage != Stage.ACTIVE:
        return active.id if active and stage == Stage.CANARY else None
    changes = events.of_agent(tx, ("promoted", "rolled_back"))
    # Revoking a canary also names the active release, but has no `previous`, or the same one.
    arrivals = [
        event
        for event in changes
        if event.facts["release"] == release
        and (event.kind == "promoted" or event.facts.get("previous", release) != release)
    ]
    if arrivals and arrivals[-1].kind == "rolled_back":
        raise Refused("it is itself the target of a rollback, and a second step is for a person to take")
    for row in earlier_releases(tx):
        if not row.revoked:
            return row.id
    raise Refused("there is no earlier release to return to")


@operation(Role.AGENT)
def roll_back_for_budgets(context: Context) -> list[str]:
    """Make the rollbacks that exhausted budgets have asked for. Returns the releases that are out of service."""
    with context.read() as tx:
        wanted = {each.rollback_of or "": each.halt_reason or "" for each in budgets.awaiting_rollback(tx)}
    done = []
    for release, reason in wanted.items():
        if roll_back_or_halt(context, release, reason):
            done.append(release)
        with context.write() as tx:
            budgets.end_rollback(tx, release)
    return done
