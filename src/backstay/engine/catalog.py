"""What one process remembers of an agent: its releases, which never change, and its latest snapshot."""

from backstay.core.budgets import meters_of
from backstay.core.checks import Check
from backstay.core.errors import Damaged, InvalidInput
from backstay.core.policy import Policy
from backstay.core.release import Release, Spec, Tool, spec_damage
from backstay.core.snapshot import LiveRelease, Snapshot, Stage, ToolRules
from backstay.core.values import storable
from backstay.store import agents, backups, budgets, releases
from backstay.store.releases import ReleaseRow
from backstay.store.transaction import Transaction

_RELEASES_COMPARED = 50


class Catalog:
    """Caches what one process has read of an agent."""

    def __init__(self) -> None:
        self.cached: Snapshot | None = None
        """It may be out of date, so only a statement that checks its epoch may rely on it."""
        self.tool_versions: dict[tuple[str, str], list[Tool]] = {}
        """By live release and name: a write, and then each version of it that other releases have."""
        self._releases: dict[str, Release] = {}
        self._intact: set[str] = set()
        self._era = 0

    def release(self, tx: Transaction, name: str) -> Release:
        """Returns a release by id or digest, unchecked, since damage must not stop a halt, a rollback or a listing."""
        if (release := self._releases.get(name)) is None:
            row = find_release(tx, name)
            release = self._releases[row.id] = releases.load(tx, row)
        return release

    def damage(self, tx: Transaction, name: str) -> Damaged | None:
        """Returns the error to raise if a release doesn't match its digest."""
        release = self.release(tx, name)
        if release.id not in self._intact and spec_damage(release):
            # Read afresh, since it may have been mended after it was cached.
            release = self._releases[release.id] = releases.load(tx, find_release(tx, release.id))
            if damage := spec_damage(release):
                return damage
        self._intact.add(release.id)
        return None

    def verified(self, tx: Transaction, name: str) -> Release:
        """Returns a release that is to be served, run or copied. Raises `Damaged` if it doesn't match its digest."""
        if damage := self.damage(tx, name):
            raise damage
        return self.release(tx, name)

    def snapshot(self, tx: Transaction) -> Snapshot:
        """Returns the rules in force. Don't call it after raising the epoch: the transaction may yet be undone."""
        agent = agents.get(tx)
        cached = self.cached
        if cached and cached.epoch == agent.epoch:
            return cached
        if (era := backups.era_of(agent.epoch)) != self._era:
            self._releases, self._intact, self.tool_versions, self._era = {}, set(), {}, era
        policy, policy_damage = _policy_in_force(tx, agent.policy)
        meter_ids = budgets.meter_ids(tx) if policy.budgets else None
        live = {}
        for row in releases.live(tx):
            damage = self.damage(tx, row.id) or policy_damage
            spec = self.release(tx, row.id).spec
            # With no tools, the fence clears no call.
            tools = {} if damage else {name: ToolRules(name, spec, policy, meter_ids) for name in spec.tools}
            live[row.id] = LiveRelease(row.id, row.stage, row.live_since or 0, spec, tools, row.canary_scope())
            live[row.id].damage = damage.message if damage else None
            live[row.id].keeps_its_runs = row.stage == Stage.OUTGOING and row.in_flight != "replan"
        for drift in agents.drift(tx):
            if drift.release in live:
                live[drift.release].drift.append(drift.detail)
        specs = [self.release(tx, name).spec for name in releases.latest_ids(tx, _RELEASES_COMPARED)]
        # It is added to, since another thread may be using the snapshot of another epoch.
        self.tool_versions |= {
            (release.id, name): versions
            for release in live.values()
            for name, tool in release.spec.tools.items()
            if tool.effect == "write" and len(versions := _versions_of(name, tool, specs)) > 1
        }
        self.cached = snapshot = Snapshot(agent.epoch, agent.halted, agent.policy, agent.policy_epoch, policy, live)
        return snapshot


def _versions_of(name: str, tool: Tool, specs: list[Spec]) -> list[Tool]:
    """Lists a tool, and then one version for each other schema that it has had under the same key."""
    versions = [tool]
    for other in (spec.tools.get(name) for spec in specs):
        if other and other.key == tool.key and all(other.schema != known.schema for known in versions):
            versions.append(other)
    return versions


def check_intact(tx: Transaction, catalog: Catalog, *names: str, policy: bool = False) -> list[Check]:
    """Returns a failed check for each of these releases, and for the policy, that doesn't match its digest."""
    found = [catalog.damage(tx, name) for name in names]
    found += [_policy_in_force(tx, agents.get(tx).policy)[1]] if policy else []
    return [Check("digest", "failed", damage.message, damage.hint) for damage in found if damage]


def _policy_in_force(tx: Transaction, policy_id: str) -> tuple[Policy, Damaged | None]:
    """Returns the policy and its damage. The default stands in for a damaged one, so that commands still work."""
    try:
        if policy := agents.policy(tx, policy_id):
            if policy.budgets and not all(meter.id for meter in meters_of(policy, budgets.meter_ids(tx))):
                raise Damaged(f"the counters of policy {policy_id} are missing", hint="Run `backstay policy set FILE`.")
            return policy, None
        return Policy(), Damaged(f"policy {policy_id} is missing", hint="Run `backstay policy set FILE`.")
    except Damaged as damage:
        return Policy(), damage


def find_release(tx: Transaction, name: str) -> ReleaseRow:
    """Returns a release's row by id or digest, or raises `InvalidInput`."""
    row = releases.find(tx, storable(name))
    if row is None:
        raise InvalidInput(f"{tx.agent} has no release {name}", hint="`backstay release list` shows them.")
    return row
