"""Showing the policy, and putting a new one in force."""

from backstay.control.stages import end_plans, on_the_wire
from backstay.core.calls import Effect, Outcome
from backstay.core.canonical import digest_value
from backstay.core.errors import InvalidInput
from backstay.core.policy import Policy
from backstay.core.record import Record
from backstay.core.runs import RunStatus
from backstay.core.schemas import compile_schema
from backstay.core.snapshot import Stage
from backstay.core.values import note, storable
from backstay.engine.operations import Context, Role, operation
from backstay.store import agents, events, intents, releases, runs


class PolicyRevision(Record, frozen=True):
    id: str
    digest: str
    policy: Policy


class PolicyChange(PolicyRevision, frozen=True):
    previous: str
    replanned: int
    """Runs whose plans went stale."""
    breaches: dict[str, list[str]]
    """By live release: what it asks for that is now refused."""
    unmatched: list[str]
    """Tools that have a rule but are in no release, which is often a typo."""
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
    """Put a policy in force. Every plan made under the one before goes stale."""
    for schema in (*policy.arguments.values(), *policy.approval.values()):
        compile_schema(schema)
    digest = digest_value(policy)
    with context.write() as tx:
        snapshot = context.catalog.snapshot(tx)
        policy_id = agents.store_policy(tx, policy, digest)
        replanned: set[str] = set()
        if policy_id != snapshot.policy_id:
            epoch = agents.raise_epoch(tx)
            agents.update(tx, policy=policy_id, policy_since=epoch)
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
        in_use = [row for row in releases.every(tx) if row.stage != Stage.RETIRED]
        tools = {tool for row in in_use for tool in context.catalog.release(tx, row.id).spec.tools}
        unmatched = sorted({*policy.arguments, *policy.approval} - tools) if in_use else []
        sent = on_the_wire(tx, context.catalog)
    return PolicyChange(policy_id, digest, policy, snapshot.policy_id, len(replanned), breaches, unmatched, sent)
