"""Whether an agent's releases, files, policies, bridges and evidence are those that its own events record."""

from collections import Counter
from collections.abc import Iterator

import msgspec

from backstay.core.canonical import digest_bytes, digest_value
from backstay.core.damage import file_damage
from backstay.core.errors import Damaged
from backstay.core.events import Event
from backstay.core.snapshot import Stage
from backstay.core.values import decode, to_text
from backstay.store import agents, events, ledger, rehearsals, releases
from backstay.store.transaction import Transaction

_HALTS = ("halted", "store_sealed")
_KINDS = ("release_created", "policy_set", "promoted", "rolled_back", "resumed", "evidence", "bridge_added", *_HALTS)


def table_problems(tx: Transaction) -> Iterator[str]:
    """Each difference. The agent's chain of events must be intact."""
    history = events.of_agent(tx, _KINDS)
    for check in (_releases, _policies, _what_is_in_force, _evidence, _bridges):
        try:
            yield from check(tx, history)
        except msgspec.DecodeError as error:
            yield f"a row of the agent's {check.__name__.strip('_').replace('_', ' ')} can't be read: {error}"


def _releases(tx: Transaction, history: list[Event]) -> Iterator[str]:
    intact: set[str] = set()
    for facts in (event.facts for event in history if event.kind == "release_created"):
        row = releases.find(tx, facts["release"])
        release = releases.load(tx, row) if row else None
        if release is None or not release.spec.digest() == release.digest == facts["digest"]:
            yield f"{facts['release']} no longer has the digest that the ledger recorded"
            continue
        intact.update(releases.blobs(tx, set(release.spec.stored_files().values()) - intact))
        if damage := file_damage(release, intact):
            yield damage.message


def _policies(tx: Transaction, history: list[Event]) -> Iterator[str]:
    recorded = {event.facts["policy"]: event.facts["digest"] for event in history if event.kind == "policy_set"}
    for name, digest in recorded.items():
        try:
            is_intact = digest_value(agents.policy(tx, name)) == digest
        except Damaged:
            is_intact = False
        if not is_intact:
            yield f"{name} no longer has the digest that the ledger recorded"


def _what_is_in_force(tx: Transaction, history: list[Event]) -> Iterator[str]:
    policy, halted, active, revoked = agents.AgentRow().policy, False, None, set[str]()
    for event in history:
        facts = event.facts
        if event.kind == "policy_set":
            policy = facts["policy"]
        elif event.kind in (*_HALTS, "resumed"):
            halted = event.kind in _HALTS
        elif event.kind in ("promoted", "rolled_back"):
            revoked = revoked.union(facts.get("revoked", ())) - {facts["release"]}
            active = active if facts.get("stage") == Stage.CANARY else facts["release"]
    agent = agents.get(tx)
    if agent.policy != policy:
        yield f"policy {agent.policy} is in force, and the ledger says {policy}"
    if halted and agent.halted is None:
        yield "the agent is not halted, and the ledger says that it is"
    for row in releases.every(tx):
        if (row.stage == Stage.ACTIVE) != (row.id == active):
            yield f"{row.id} is {row.stage}, and the ledger says that {active or 'none'} is active"
        if row.id in revoked and not row.revoked:
            yield f"{row.id} was rolled back from, and has lost that mark"


def _evidence(tx: Transaction, history: list[Event]) -> Iterator[str]:
    recorded = [event.facts for event in history if event.kind == "evidence"]
    details = {facts["detail"] for facts in recorded}
    expected = [(facts["digest"], facts["kind"], facts["name"], to_text(facts["summary"])) for facts in recorded]
    found = []
    for digest, kind, name, summary, detail in ledger.evidence_rows(tx):
        found.append((digest, kind, name, to_text(decode(summary))))
        # An erased detail is null.
        if detail != "null" and digest_bytes(detail.encode()) not in details:
            yield f"the detail of a result ({kind} {name}) of {digest} was edited"
    missing, extra = Counter(expected) - Counter(found), Counter(found) - Counter(expected)
    for digest, kind, name in dict.fromkeys(result[:3] for result in missing + extra):
        yield f"a result ({kind} {name}) of {digest} is not what the ledger recorded"


def _bridges(tx: Transaction, history: list[Event]) -> Iterator[str]:
    recorded = {event.facts["id"]: event.facts for event in history if event.kind == "bridge_added"}
    for bridge in rehearsals.bridges_in_use(tx):
        facts = recorded.get(bridge.id)
        if (
            not facts
            or msgspec.convert(facts, type(bridge)) != bridge
            or bridge.damage(rehearsals.bridge_files(tx, bridge.id))
        ):
            yield f"bridge {bridge.id} is not the one that the ledger recorded"
