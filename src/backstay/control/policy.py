"""Shows the policy, checks a new one, and puts it in force."""

from contextlib import suppress

from backstay.control.budgets import counted_for, sweep_counters
from backstay.control.stages import end_plans, on_the_wire
from backstay.core.budgets import meters_of
from backstay.core.calls import Effect, Outcome
from backstay.core.canonical import digest_value
from backstay.core.checks import Check
from backstay.core.errors import InvalidInput, StoreUnavailable
from backstay.core.policy import Fault, Policy
from backstay.core.record import Record
from backstay.core.release import Release
from backstay.core.runs import RunStatus
from backstay.core.values import note, storable
from backstay.engine.catalog import Catalog, check_intact
from backstay.engine.operations import Context, Role, operation
from backstay.manifest.reading import dotted
from backstay.store import agents, budgets, events, intents, runs
from backstay.store.transaction import Transaction

_MOST_LISTED = 20


class PolicyRevision(Record, frozen=True):
    """One stored version of the policy."""

    id: str
    digest: str
    policy: Policy


class PolicyChange(PolicyRevision, frozen=True):
    """A policy that was just put in force, and what that did."""

    previous: str
    replanned: int
    """Runs whose plans went stale."""
    breaches: dict[str, list[str]]
    """By live release: what it asks for that is now refused."""
    faults: list[Fault]
    """Those that didn't stop it: gaps that may be intended, and faults of rules that were stored before."""
    on_the_wire: list[Effect]


@operation(Role.VIEWER)
def show_policy(context: Context, policy_id: str | None = None) -> PolicyRevision:
    """The policy in force, or an earlier revision."""
    with context.read() as tx:
        policy_id = storable(policy_id or agents.get(tx).policy)
        rules = agents.policy(tx, policy_id)
    if rules is None:
        raise InvalidInput(f"{context.agent} has no policy {policy_id}", hint="`backstay policy show` names today's.")
    return PolicyRevision(policy_id, digest_value(rules), rules)


@operation(Role.OPERATOR)
def set_policy(context: Context, policy: Policy, reason: str = "") -> PolicyChange:
    """Put a policy in force, unless a rule doesn't do what it says. Every plan made under the one before goes stale."""
    # Checked outside the lock, so that a halt needn't wait. A promotion in between shows in `status`.
    policy, faults = check_new_policy(context, policy)
    digest = digest_value(policy)
    with counted_for(context, policy) as tx:
        snapshot = context.catalog.snapshot(tx)
        was_intact = not check_intact(tx, context.catalog, policy=True)
        policy_id = agents.store_policy(tx, policy, digest)
        replanned: set[str] = set()
        has_dropped = False
        if policy_id != snapshot.policy_id or not was_intact:
            epoch = agents.raise_epoch(tx)
            agents.update(tx, policy=policy_id, policy_epoch=epoch)
            has_dropped = budgets.keep_only(tx, (meter.definition for meter in meters_of(policy)))
            replanned = end_plans(
                tx, intents.open_ones(tx), Outcome.STALE, f"policy {snapshot.policy_id} was superseded"
            )
            for run_id in replanned:
                if (run := runs.get(tx, run_id)) and run.status not in (
                    RunStatus.PARKED,
                    RunStatus.CANCELLED,
                ):
                    runs.update(tx, run_id, status=RunStatus.REPLAN_REQUIRED)
            reason = note(reason)
            events.record(tx, "policy_set", policy=policy_id, digest=digest, epoch=epoch, reason=reason or None)
        breaches = {live.id: found for live in snapshot.live.values() if (found := policy.breaches(live.spec))}
        sent = on_the_wire(tx, context.catalog)
    if has_dropped:
        # The policy is in force whatever becomes of this, and `ledger prune` does it too.
        with suppress(StoreUnavailable):
            sweep_counters(context)
    return PolicyChange(policy_id, digest, policy, snapshot.policy_id, len(replanned), breaches, faults, sent)


def check_new_policy(context: Context, policy: Policy) -> tuple[Policy, list[Fault]]:
    """Returns the policy as it would be stored, with its faults. Raises `InvalidInput` for those that refuse it."""
    from backstay.manifest.policy import checked_policy

    with context.read() as tx:
        is_new = agents.policy_with_digest(tx, digest_value(policy)) is None
        policy = checked_policy(policy) if is_new else policy
        faults = policy_faults(tx, context.catalog, policy)
        if is_new and (refused := _refused(tx, context.catalog, policy, faults)):
            lines = [describe_fault(fault) for fault in refused[:_MOST_LISTED]]
            raise InvalidInput("\n".join(lines), details={"faults": refused[:_MOST_LISTED]})
    return policy, faults


def policy_faults(tx: Transaction, catalog: Catalog, policy: Policy, release: Release | None = None) -> list[Fault]:
    """Returns the faults of a policy's rules for one release, or else for the agent as it stands."""
    if not (policy.arguments or policy.approval or policy.budgets):
        return []
    # They are slow to import.
    from backstay.control.policy_checks.checkers import BudgetChecker, RuleChecker

    checkers = RuleChecker(tx, catalog, policy), BudgetChecker(tx, catalog, policy)
    return [fault for each in checkers for fault in (each.of_release(release) if release else each.of_policy())]


def check_rules(tx: Transaction, catalog: Catalog, release: Release) -> list[Check]:
    """Returns a check that names the rules in force that wouldn't do what they say for a release, if any."""
    snapshot = catalog.snapshot(tx)
    faults = policy_faults(tx, catalog, snapshot.policy, release)
    blocking = [fault for fault in faults if fault.blocks]
    lines = [f"policy {snapshot.policy_id}: {describe_fault(fault)}" for fault in (blocking or faults)[:_MOST_LISTED]]
    if blocking:
        return [Check("rules", "failed", "\n".join(lines), "Mend the policy, and run `backstay policy set FILE`.")]
    return [Check("rules", "warning", "\n".join(lines))] if faults else []


def describe_fault(fault: Fault) -> str:
    """Returns a fault in one line, with its place in the policy and its hint."""
    return f"{dotted(fault.keys)}: {fault.problem}" + (f". {fault.hint}" if fault.hint else "")


def _refused(tx: Transaction, catalog: Catalog, policy: Policy, faults: list[Fault]) -> list[Fault]:
    """Returns the faults for which a new policy is refused."""
    if not (blocking := [fault for fault in faults if fault.blocks]):
        return []
    from backstay.control.policy_checks.checkers import RuleChecker

    snapshot = catalog.snapshot(tx)
    new, old = RuleChecker(tx, catalog, policy), RuleChecker(tx, catalog, snapshot.policy)

    def is_excused(section: str, tool: str, release: str | None) -> bool:
        # A rule that is in force already must not hold up another change, such as one that a rollback needs.
        if section == "budgets":
            return policy.budgets[int(tool)] in snapshot.policy.budgets
        if old.rules.get((section, tool)) == new.rules[section, tool]:
            return True
        # A rule may be set ahead of its candidate, unless a live release would lose a rule that works.
        if release not in snapshot.live or not new.suits_a_candidate(section, tool):
            return False
        return not old.suits(section, tool, catalog.release(tx, str(release)))

    return [fault for fault in blocking if not is_excused(str(fault.keys[0]), str(fault.keys[1]), fault.release)]
