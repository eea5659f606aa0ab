"""The one way in which policy rolls a release back by itself: one step, waiving nothing, or else a halt."""

import dataclasses

from backstay.control.rollback.plan import RollbackRequest
from backstay.control.rollback.procedure import apply_rollback, plan_rollback
from backstay.control.rollback.target import choose_target, earlier_releases
from backstay.control.upkeep import SYSTEM_ACTOR
from backstay.core.errors import Refused
from backstay.core.snapshot import Stage
from backstay.engine.catalog import find_release
from backstay.engine.operations import Context, Role, operation
from backstay.store import agents, budgets, events
from backstay.store.transaction import Transaction


def roll_back_or_halt(context: Context, release: str, reason: str) -> bool:
    """Takes a release out of service if that is safe, and otherwise halts. Returns whether it is out of service.

    A halt that has this very `reason` is lifted once the release is out. Any other halt is left as it is. Several
    processes may call this at once.
    """
    context, refusal = dataclasses.replace(context, actor=SYSTEM_ACTOR), "it is still draining"
    try:
        _roll_back(context, release, reason)
    except Refused as error:
        refusal = " ".join(error.message.split())
    with context.write() as tx:
        is_out, halted = find_release(tx, release).stage == Stage.RETIRED, agents.get(tx).halted
        if is_out and halted == reason:
            agents.resume(tx, f"{release} is out of service")
        elif not is_out and halted in (None, reason):
            agents.halt(tx, f"{reason}, and {release} can't be rolled back safely: {refusal}")
    return is_out


def _roll_back(context: Context, release: str, reason: str) -> None:
    with context.read() as tx:
        stage = find_release(tx, release).stage
        if stage not in (Stage.ACTIVE, Stage.CANARY):
            return
        active = context.catalog.snapshot(tx).active
        request = RollbackRequest(active.id if active and stage == Stage.CANARY else _predecessor(tx, release))
    choice = choose_target.function(context, request)
    if f"{release} {stage}" not in choice.serving:
        raise Refused("someone changed the releases meanwhile")
    workers = plan_rollback.function(context, request, choice).workers
    if stage == Stage.ACTIVE and workers and all(worker.problems for worker in workers):
        raise Refused(f"no live worker can serve {choice.target}")
    apply_rollback.function(context, request, choice, reason)


def _predecessor(tx: Transaction, release: str) -> str:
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
