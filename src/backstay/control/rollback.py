"""Rolling back, as a whole, to a release that is known to work and that can read today's state."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec.structs import replace

from backstay.control.known_good import PARTS, known_good
from backstay.control.rehearsal import Rehearser, settled_time
from backstay.control.rollback_plan import (
    Choice,
    Plan,
    Request,
    draft,
    earlier_releases,
    offer_alternative,
    to_park,
    with_standing,
)
from backstay.control.runs import park, park_in_batches, park_runs
from backstay.control.stages import make_live, supersede
from backstay.control.survey import Survey
from backstay.control.upkeep import catch_up
from backstay.control.validation import validate_release
from backstay.core.checks import refuse_if_blocked
from backstay.core.checks import waive as apply_waivers
from backstay.core.errors import Refused, StoreUnavailable
from backstay.core.release import InFlight
from backstay.core.snapshot import Stage
from backstay.core.values import checked_reason
from backstay.engine.catalog import find_release
from backstay.engine.operations import Backend, Context, Role, operation
from backstay.store import agents, events, releases, stored
from backstay.store.transaction import Transaction

SAME_INCIDENT_SECONDS = 300
"""For this long after someone else's rollback, one that names no target is taken to be that same rollback."""
_TRIES_BEFORE_DEFERRING = 2


def roll_back(
    backend: Backend,
    request: Request,
    reason: str | None = None,
    *,
    dry_run: bool = False,
    root: Path | None = None,
    states: Mapping[str, Path] | None = None,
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
        for _ in range(_TRIES_BEFORE_DEFERRING):
            rehearser.catch_up()
            if not rehearser.has_read:
                return backend.call(apply_rollback, request, choice, reason)
            try:
                return backend.call(apply_rollback, replace(request, unread="refuse"), choice, reason)
            except Refused as refusal:
                if not _is_only_behind(refusal):
                    raise
        # Workers save faster than we read. No run is entered before its records are checked, so the last few can wait
        # until the switch has stopped their writers.
        plan = backend.call(apply_rollback, replace(request, unread="defer"), choice, reason)
        with _after_the_switch(plan):
            rehearser.catch_up()
            parked = backend.call(park_runs, reason, unreadable_by=plan.target)
    return replace(plan, parked=plan.parked + parked.count)


def _is_only_behind(refusal: Refused) -> bool:
    """Whether nothing stands in the way but records written since the rehearsal."""
    if "plan" not in (refusal.details or ()):
        return False
    plan = msgspec.convert(msgspec.to_builtins(refusal.details["plan"]), Plan)
    behind = any((group.verdict, group.fate) == ("unread", "read") for group in plan.records)
    return behind and sum(check.blocks for check in plan.checks) == 1


@operation(Role.VIEWER)
def choose_target(context: Context, request: Request, asked_ago: float = 0) -> Choice:
    """The release that a rollback goes to. `asked_ago` is how many seconds ago the operator asked for it."""
    apply_waivers([], request.waive, PARTS)
    catch_up(context)
    with context.read() as tx:
        stages = {row.stage: row.id for row in releases.live(tx)}
        serving = _serving(tx)
        if request.release:
            row = find_release(tx, request.release)
            return Choice(row.id, serving, unvalidated=row.activated_at_epoch is None)
        if Stage.CANARY in stages and Stage.ACTIVE in stages:
            return Choice(stages[Stage.ACTIVE], serving)
        if who := _just_rolled_back(tx, context.actor, asked_ago):
            return Choice(stages[Stage.ACTIVE], serving, done_already=who)
        earlier = earlier_releases(tx)
        if not earlier:
            raise Refused("no earlier release was ever active", hint="`backstay halt --reason TEXT` stops all writes.")
        passed_over: list[str] = []
        for row in earlier:
            checks = apply_waivers(known_good(tx, context.catalog, row), request.waive, PARTS)
            if not (gaps := [check.detail for check in checks if check.blocks]):
                return Choice(row.id, serving, passed_over)
            passed_over.append(f"{row.id}: {'; '.join(gaps)}")
        # None is known-good. The refusal names the likeliest: the latest that nobody has rolled back from.
        for row in earlier:
            if not row.revoked:
                return Choice(row.id, serving)
        raise Refused(
            f"no earlier release is known-good: {'; '.join(passed_over[:5])}",
            hint="`backstay halt --reason TEXT` stops all writes. To return to one anyway, add --waive revoked.",
        )


def _serving(tx: Transaction) -> list[str]:
    return [f"{row.id} {row.stage}" for row in releases.live(tx) if row.stage != Stage.DRAINING]


def _just_rolled_back(tx: Transaction, actor: str, asked_ago: float) -> str | None:
    for last in events.of_agent(tx, ("promoted", "rolled_back"))[-1:]:
        ago = tx.now - last.facts.get("store_time", 0)
        if last.kind == "rolled_back" and ago < (asked_ago if last.actor == actor else SAME_INCIDENT_SECONDS):
            return f"{last.actor} rolled back to {last.facts['release']} {max(ago, 0):.0f} s ago"
    return None


@operation(Role.VIEWER)
def plan_rollback(context: Context, request: Request, choice: Choice | None = None) -> Plan:
    """What a rollback would do, and whether it would be allowed. It changes nothing."""
    plan, _ = _prepare(context, request, choice or choose_target.function(context, request))
    with context.read() as tx:
        return with_standing(tx, context.catalog, plan)


def _prepare(context: Context, request: Request, choice: Choice) -> tuple[Plan, Survey]:
    catalog = context.catalog
    with context.read() as tx:
        survey = Survey(catalog, catalog.release(tx, choice.target), request.in_flight)
        if done := _done_already(tx, choice):
            return done, survey
        plan = draft(tx, catalog, choice, request, survey.look(tx))
        return (plan if plan.allowed else offer_alternative(tx, catalog, plan, request)), survey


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
    reason = checked_reason(reason)
    began = settled_time(context)
    plan, survey = _prepare(context, request, choice)
    if plan.allowed and not plan.done_already:
        with context.write() as tx:
            # The long look was taken without the lock, so only what has been written since is looked at again.
            plan = _done_already(tx, choice) or draft(
                tx, context.catalog, choice, request, survey.look(tx, stored.touched_since(tx, began))
            )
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
        waived=[check.name for check in plan.checks if check.status == "waived"],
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
