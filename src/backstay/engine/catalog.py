"""What one process remembers of an agent: its releases, which never change, and its latest snapshot."""

from backstay.core.errors import InvalidInput
from backstay.core.release import Release
from backstay.core.snapshot import LiveRelease, Snapshot, ToolRules
from backstay.core.values import storable
from backstay.store import agents, releases, restores
from backstay.store.releases import ReleaseRow
from backstay.store.transaction import Transaction


class Catalog:
    def __init__(self) -> None:
        self.cached: Snapshot | None = None
        """It may be out of date, so only a swap that checks its epoch may rely on it."""
        self._releases: dict[str, Release] = {}
        self._era = 0

    def release(self, tx: Transaction, name: str) -> Release:
        if (release := self._releases.get(name)) is None:
            row = find_release(tx, name)
            release = self._releases[row.id] = releases.load(tx, row)
        return release

    def snapshot(self, tx: Transaction) -> Snapshot:
        """Don't call it after raising the epoch: the transaction may yet be undone."""
        agent = agents.get(tx)
        cached = self.cached
        if cached and cached.epoch == agent.epoch:
            return cached
        if (era := restores.era_of(agent.epoch)) != self._era:
            self._releases, self._era = {}, era
        policy = agents.policy(tx, agent.policy)
        assert policy is not None
        live = {}
        for row in releases.live(tx):
            spec = self.release(tx, row.id).spec
            tools = {name: ToolRules(name, spec, policy) for name in spec.tools}
            live[row.id] = LiveRelease(row.id, row.stage, row.live_since or 0, spec, tools, row.canary_scope())
        for drift in agents.drift(tx):
            if drift.release in live:
                live[drift.release].drift.append(drift.detail)
        self.cached = snapshot = Snapshot(agent.epoch, agent.halted, agent.policy, agent.policy_since, policy, live)
        return snapshot


def find_release(tx: Transaction, name: str) -> ReleaseRow:
    row = releases.find(tx, storable(name))
    if row is None:
        raise InvalidInput(f"{tx.agent} has no release {name}", hint="`backstay release list` shows them.")
    return row
