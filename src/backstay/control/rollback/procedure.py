"""Rolling back, as a whole, to a release that is known to work and that can read today's state."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from backstay.control.rollback.plan import Choice, Plan, Request, draft, offer_alternative, to_park, with_standing
from backstay.control.rollback.target import choose_target, serving_now
from backstay.control.runs import park, park_in_batches
from backstay.control.stages import make_live, supersede
from backstay.control.takeover.rehearser import Rehearser, States
from backstay.control.takeover.survey import Survey
from backstay.control.validation import validate_release
from backstay.core.checks import names_of, refuse_if_blocked
from backstay.core.errors import Refused, StoreUnavailable
from backstay.core.release import InFlight
from backstay.core.snapshot import Stage
from backstay.core.values import checked_reason
from backstay.engine.catalog import Catalog, find_release
from backstay.engine.operations import Backend, Context, Role, operation
from backstay.store import agents, events, releases
from backstay.store.transaction import Transaction

_SAVES_WAIT_SECONDS = 5.0
"""Well inside the time that a worker gives the server to answer."""


def roll_back(
    backend: Backend,
    request: Request,
    reason: str | None = None,
    *,
    dry_run: bool = False,
    root: Path | None = None,
    states: States | None = None,
    asked_ago: float = 0,
) -> Plan:
    """The whole procedure, on the operator's side. A dry run returns the plan even if it would be refused."""
    reason = "" if dry_run else checked_reason(reason)
    choice = backend.call(choose_target, request, asked_ago)
    if choice.done_already:
        return backend.call(plan_rollback, request, choice)
    if choice.unvalidated:
        validate_release(backend, choice.target)
    with Rehearser(backend, choice.target, root, states) as rehearser:
        rehearser.run()
        if dry_run:
            return backend.call(plan_rollback, replace(request, unread="defer" if rehearser.has_read else None), choice)
        if not rehearser.has_read:
            return backend.call(apply_rollback, request, choice, reason)
        # The target's code can't run under the lock, so the writers wait while it reads their last records.
        rehearser.catch_up()
        backend.call(make_saves_wait, True)
        try:
            rehearser.catch_up()
            return backend.call(apply_rollback, request, choice, reason)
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
def plan_rollback(context: Context, request: Request, choice: Choice | None = None) -> Plan:
    """What a rollback would do, and whether it would be allowed. It changes nothing."""
    choice = choice or choose_target.function(context, request)
    plan = _plan_or_alternative(context, request, choice, _survey_for(context, request, choice))
    with context.read() as tx:
        return with_standing(tx, context.catalog, plan)


def _survey_for(context: Context, request: Request, choice: Choice) -> Survey:
    with context.read() as tx:
        return Survey(context.catalog, context.catalog.release(tx, choice.target), request.in_flight)


def _plan_or_alternative(context: Context, request: Request, choice: Choice, survey: Survey) -> Plan:
    with context.read() as tx:
        plan = _plan(tx, context.catalog, request, choice, survey)
        return plan if plan.allowed else offer_alternative(tx, context.catalog, plan, request)


def _plan(tx: Transaction, catalog: Catalog, request: Request, choice: Choice, survey: Survey) -> Plan:
    return _done_already(tx, choice) or draft(tx, catalog, choice, request, survey.refresh(tx))


def _done_already(tx: Transaction, choice: Choice) -> Plan | None:
    """Refuses if things have moved on in some other way since the target was chosen."""
    is_active = find_release(tx, choice.target).stage == Stage.ACTIVE
    if (now := serving_now(tx)) != choice.serving and now != [f"{choice.target} {Stage.ACTIVE}"]:
        raise Refused(
            f"someone changed the releases meanwhile, to {', '.join(now)}, so nothing was rolled back",
            hint="Look at `backstay status`, and roll back again if it is still needed.",
        )
    if choice.done_already or now != choice.serving or (is_active and len(releases.live(tx)) == 1):
        return Plan(choice.target, choice.target, done_already=choice.done_already or "no other release takes new work")
    return None


@operation(Role.OPERATOR)
def apply_rollback(context: Context, request: Request, choice: Choice, reason: str) -> Plan:
    """Make the chosen release active and revoke every other live one, all at once or not at all."""
    reason, request = checked_reason(reason), replace(request, unread=None)
    survey = _survey_for(context, request, choice).look_ahead(context)
    plan = _plan_or_alternative(context, request, choice, survey)
    if plan.allowed and not plan.done_already:
        with context.write() as tx:
            plan = _plan(tx, context.catalog, request, choice, survey)
            if plan.allowed and not plan.done_already:
                plan = _switch(tx, context, plan, request, to_park(request, survey, finished=False), reason)
    try:
        refuse_if_blocked(f"rolling back to {plan.target}", plan.checks)
    except Refused as refusal:
        refusal.details |= {"plan": plan, "alternative": plan.alternative}
        raise
    with _after_the_switch(plan):
        if plan.applied:
            park_in_batches(context, to_park(request, survey, finished=True), reason)
        with context.read() as tx:
            return with_standing(tx, context.catalog, plan)


@contextmanager
def _after_the_switch(plan: Plan) -> Iterator[None]:
    """An operator who took this for a failed rollback would repeat it, and go a step too far."""
    try:
        yield
    except StoreUnavailable as error:
        raise StoreUnavailable(
            f"{plan.target} is active, but after that {error.message}",
            hint=f"Don't roll back again. `backstay rehearse {plan.target}` shows any run that it can't read.",
        ) from error


def _switch(tx: Transaction, context: Context, plan: Plan, request: Request, parking: set[str], reason: str) -> Plan:
    drain_seconds = context.catalog.snapshot(tx).policy.drain_timeout
    epoch = agents.raise_epoch(tx)
    park(tx, parking, reason)
    for row in releases.live(tx):
        if row.id != plan.target:
            supersede(tx, row, request.in_flight, drain_seconds)
            releases.update(tx, row.id, revoked=True)
    make_live(tx, find_release(tx, plan.target), Stage.ACTIVE, epoch)
    events.record(
        tx,
        "rolled_back",
        release=plan.target,
        revoked=plan.revoked,
        epoch=epoch,
        waived=names_of(plan.checks, "waived"),
        reason=reason,
        previous=plan.active,
        in_flight=request.in_flight,
        parked=plan.parked,
        store_time=tx.now,
    )
    return replace(plan, applied=True, epoch=epoch)


@operation(Role.OPERATOR)
def rollback(
    context: Context,
    reason: str,
    release: str | None = None,
    in_flight: InFlight = "replan",
    waive: tuple[str, ...] = (),
    park: bool = False,
) -> Plan:
    """Choose and apply in one step, on the rehearsal that is on record."""
    request = Request(release, in_flight, waive, park)
    return apply_rollback.function(context, request, choose_target.function(context, request), reason)
