"""Rolling back, as a whole, to a release that is known to work and that can read today's state."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from backstay.control.known_good import KNOWN_GOOD_PARTS, known_good
from backstay.control.rollback.plan import (
    Choice,
    Plan,
    Request,
    draft,
    earlier_releases,
    offer_alternative,
    to_park,
    with_standing,
)
from backstay.control.runs import park, park_in_batches
from backstay.control.stages import make_live, supersede
from backstay.control.takeover.rehearser import Rehearser, States
from backstay.control.takeover.survey import Survey
from backstay.control.upkeep import catch_up
from backstay.control.validation import validate_release
from backstay.core.checks import apply_waivers, check_waivable, names_of, refuse_if_blocked
from backstay.core.errors import Refused, StoreUnavailable
from backstay.core.release import InFlight
from backstay.core.snapshot import Stage
from backstay.core.values import checked_reason
from backstay.engine.catalog import Catalog, find_release
from backstay.engine.operations import Backend, Context, Role, operation
from backstay.store import agents, events, releases
from backstay.store.transaction import Transaction

SAME_INCIDENT_SECONDS = 300
"""For this long after someone else's rollback, one that names no target may well mean that same rollback."""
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
def choose_target(context: Context, request: Request, asked_ago: float = 0) -> Choice:
    """The release that a rollback goes to. `asked_ago` is how many seconds ago the operator asked for it."""
    check_waivable(request.waive, KNOWN_GOOD_PARTS)
    catch_up(context)
    with context.read() as tx:
        stages = {row.stage: row.id for row in releases.live(tx)}
        serving = _serving(tx)
        if request.release:
            row = find_release(tx, request.release)
            return Choice(row.id, serving, unvalidated=row.activated_at_epoch is None)
        if Stage.CANARY in stages and Stage.ACTIVE in stages:
            return Choice(stages[Stage.ACTIVE], serving)
        ago, who = _last_rollback(tx)
        said = f"{who} rolled back to {stages.get(Stage.ACTIVE)} {ago:.0f} s ago"
        if ago < asked_ago:
            return Choice(stages[Stage.ACTIVE], serving, done_already=said)
        target, passed_over = _latest_good(tx, context.catalog, request)
        if ago < SAME_INCIDENT_SECONDS and who != context.actor:
            raise Refused(
                f"{said}, so this would go back a second step, to {target}. Nothing changed",
                hint=f"If that is what you want, name it: `backstay rollback {target} --reason TEXT`.",
            )
        return Choice(target, serving, passed_over)


def _latest_good(tx: Transaction, catalog: Catalog, request: Request) -> tuple[str, list[str]]:
    """With the later releases that it passed over, and why."""
    earlier = earlier_releases(tx)
    if not earlier:
        raise Refused("no earlier release was ever active", hint="`backstay halt --reason TEXT` stops all writes.")
    passed_over: list[str] = []
    for row in earlier:
        checks = apply_waivers(known_good(tx, catalog, row), request.waive, KNOWN_GOOD_PARTS)
        if not (gaps := [check.detail for check in checks if check.blocks]):
            return row.id, passed_over
        passed_over.append(f"{row.id}: {'; '.join(gaps)}")
    # None is known-good. The refusal names the likeliest: the latest that nobody has rolled back from.
    for row in earlier:
        if not row.revoked:
            return row.id, []
    raise Refused(
        f"no earlier release is known-good: {'; '.join(passed_over[:5])}",
        hint="`backstay halt --reason TEXT` stops all writes. To return to one anyway, add --waive revoked.",
    )


def _serving(tx: Transaction) -> list[str]:
    return [f"{row.id} {row.stage}" for row in releases.live(tx) if row.stage != Stage.DRAINING]


def _last_rollback(tx: Transaction) -> tuple[float, str | None]:
    """How many seconds ago it was made, and by whom. One that a promotion has followed doesn't count."""
    for last in events.of_agent(tx, ("promoted", "rolled_back"))[-1:]:
        if last.kind == "rolled_back":
            return max(tx.now - last.facts["store_time"], 0), last.actor
    return math.inf, None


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
    if (now := _serving(tx)) != choice.serving and now != [f"{choice.target} {Stage.ACTIVE}"]:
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
