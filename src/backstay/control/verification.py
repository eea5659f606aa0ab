"""Shows that the ledger has not been edited, and that the tables say what its events say."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from typing import Any, NamedTuple

import msgspec

from backstay.core.calls import UNSETTLED, Outcome, fingerprint_of
from backstay.core.canonical import digest_bytes, digest_value
from backstay.core.errors import Damaged, InvalidInput
from backstay.core.events import AGENT_SUBJECT, Event, hash_of, seal_of, sum_of_hashes
from backstay.core.keys import key_of, render_key
from backstay.core.record import Record
from backstay.core.release import Tool, file_damage, spec_damage
from backstay.core.schemas import defaults_of, is_digest_of
from backstay.core.snapshot import Stage
from backstay.core.undoing import HOLD_PREFIX
from backstay.core.values import canonical, decode, encode, to_text
from backstay.engine.operations import Context, Role, operation
from backstay.store import agents, events, ledger, pruning, rehearsals, releases
from backstay.store.ledger import StoredIntent
from backstay.store.transaction import Transaction

RECOVERED = "recovered"
_MAY_STAND = {Outcome.SUCCEEDED, *UNSETTLED}
_IN_USE = {Outcome.AUTHORIZED, Outcome.AWAITING_APPROVAL, *_MAY_STAND}
_PLAIN_PAYLOAD = {"args", "key", "defaults", "observed", "context", "reason"}
_HALTS = ("halted", "store_sealed")
_KINDS = ("release_created", "policy_set", "promoted", "rolled_back", "resumed", "evidence", "bridge_added", *_HALTS)
_MOST_PROBLEMS = 100


class IntentFacts(Record, frozen=True):
    """The facts of an event that bear on its intent's row."""

    outcome: str | None = None
    release: str | None = None
    policy: str | None = None
    tool: str | None = None
    run: str | None = None
    approver: str | None = None
    follows: str | None = None
    compensates: str | None = None
    by: str | None = None


class _ChainEvent(NamedTuple):
    """One event of an intent."""

    kind: str
    actor: str
    facts: IntentFacts


def _row_problems(row: StoredIntent, steps: list[_ChainEvent], payload: Any, tool: Tool | None) -> Iterator[str]:
    """Yields how an intent's row differs from its events. `payload` is the first's, or None once it is erased.

    The fence reads the row, and only the events are hashed.
    """
    first, last = steps[0].facts, steps[-1].facts
    if last.outcome != row.outcome:
        yield f"it is {row.outcome}, and its events say {last.outcome}"
    if (first.release, first.policy, first.tool, first.run) != (row.release, row.policy, row.tool, row.run):
        yield "its release, policy, tool or run is not that of its events"
        return
    approval = "approved" if first.approver else None
    approver, undone_by = first.approver, None
    for kind, actor, facts in steps:
        if kind == "approval_wanted":
            approval = "wanted"
        elif kind == "approval_withdrawn":
            approval, approver = "wanted", None
        elif kind in ("approved", "rejected"):
            approval, approver = kind, actor
        elif kind in ("compensated", "reinstated"):
            undone_by = facts.by if kind == "compensated" else None
    if (approval, approver) != (row.approval, row.approver):
        yield "its approval is not that of its events"
    if (first.compensates, undone_by) != (row.compensates, row.compensated_by):
        yield "what it undid, or what undid it, is not what its events say"
    if steps[0].kind not in ("refused", RECOVERED) and not _has_its_identity(row, steps, payload, tool):
        yield "its tenant, key or arguments' digest is not that of its events"


def _must_hold(row: StoredIntent, steps: list[_ChainEvent]) -> bool:
    """Returns whether an intent has kept equal calls from being sent ever since it was cleared, and still has to."""
    holds = row.outcome in UNSETTLED or (row.keyed and row.outcome == Outcome.SUCCEEDED)
    return bool(holds and row.is_write and _was_never_replaced(steps))


def _was_never_replaced(steps: list[_ChainEvent]) -> bool:
    """Returns whether no other intent can have taken its keys, which leaves no event on this one."""
    return all(
        facts.outcome in _IN_USE and kind not in ("key_freed", "compensated", RECOVERED) for kind, _, facts in steps
    )


def _has_its_identity(row: StoredIntent, steps: list[_ChainEvent], payload: Any, tool: Tool | None) -> bool:
    if row.compensates:
        return bool(row.is_write) and row.hold in (None, HOLD_PREFIX + row.compensates)
    if row.idempotency_key != row.id and not any(step.facts.follows for step in steps):
        return False
    if tool is None:
        return True
    if bool(row.is_write) != (tool.effect == "write"):
        return False
    if row.is_write and row.slot is None and _was_never_replaced(steps):
        return False
    if row.hold and row.slot and not row.slot.startswith(row.hold):
        return False
    fingerprint = (row.slot or row.hold or "")[:32] or None
    return fits_payload(payload, tool, steps[0].facts, row.tenant, row.digest, bool(row.keyed), fingerprint)


def fits_payload(
    payload: Any, tool: Tool, facts: IntentFacts, tenant: str | None, digest: str, keyed: bool, fingerprint: str | None
) -> bool:
    """Returns whether a write's identity follows from its recorded arguments. True if they were erased or redacted."""
    if not isinstance(payload, dict) or not isinstance(args := payload.get("args"), dict):
        return True
    if keyed != ("key" in payload):
        return False
    if not payload.keys() <= _PLAIN_PAYLOAD:
        return True
    if not is_digest_of(digest, args, tool.schema):
        return False
    if fingerprint is None:
        return True
    name, run = facts.tool or "", facts.run or ""
    if not keyed:
        return fingerprint == fingerprint_of(tenant, name, digest) or fingerprint == fingerprint_of(
            None, name, ["run", run, digest]
        )
    found = False
    for text, parts in _keys(tool, payload, run, tenant):
        if text == payload["key"]:
            if fingerprint == fingerprint_of(tenant, name, parts):
                return True
            found = True
    # A key that held a secret was redacted, and can't be compared.
    return not found and "[redacted" in payload["key"]


def _keys(tool: Tool, payload: dict[str, Any], run: str, tenant: str | None) -> Iterator[tuple[str, list[str]]]:
    args, key = payload["args"], payload["key"]
    if not tool.key:
        yield key, ["step", run, key.removeprefix(f"{run}:")]
        return
    with suppress(InvalidInput):
        yield key_of(tool, args, run, tenant, payload.get("context"))
    with suppress(InvalidInput):
        # Up to 0.2.0 a key was made of the arguments as they were spelt.
        yield render_key(tool.key, decode(canonical(encode(defaults_of(tool.schema) | args))), run, tenant)


def _table_problems(tx: Transaction) -> Iterator[str]:
    """Yields how the agent's tables differ from its own chain of events, which must be intact."""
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


class Verification(Record, frozen=True):
    """The result of verifying an agent's ledger."""

    ok: bool
    events: int
    head: str
    """Keep it elsewhere: given back later, it shows any loss or rewrite up to here."""
    problems: list[str]
    pruned: int = 0
    """Events of which only the hash is left."""


_read_facts = msgspec.json.Decoder(IntentFacts).decode


@operation(Role.VIEWER)
def verify_ledger(context: Context, head: str | None = None) -> Verification:
    """Check every chain, that the tables agree with the events, and that an earlier head still leads here."""
    last_settled = context.store.last_settled_event(context.agent)
    walk = _Walk(context.agent, head and head.strip().lower().removeprefix("sha256:"))
    with context.read() as tx:
        walk.over(tx, last_settled)
        for problem in _table_problems(tx) if walk.agent_is_intact else ():
            walk.note(problem)
    if walk.awaited is not None:
        walk.note(f"the ledger does not lead through {head}: events before it were lost or rewritten")
    return Verification(not walk.problems, walk.count, f"sha256:{walk.head.hexdigest()}", walk.problems, walk.pruned)


class _Walk:
    """Checks every event in one pass by id. It remembers only the chains that have not reached their intent's head."""

    def __init__(self, agent: str, awaited: str | None) -> None:
        self.agent = agent
        self.head = sha256(agent.encode())
        self.awaited = None if awaited == self.head.hexdigest() else awaited
        self.count = self.pruned = 0
        self.problems: list[str] = []
        self.agent_is_intact = True
        self._tools: dict[str, dict[str, Tool]] = {}
        self._without_hold: list[str] = []

    def note(self, problem: str) -> None:
        if len(self.problems) < _MOST_PROBLEMS:
            self.problems.append(problem)

    def over(self, tx: Transaction, last_settled: int) -> None:
        tips: dict[str, str] = {}
        # By intent, while its chain is intact: its events so far, and the first one's payload.
        steps: dict[str, tuple[list[_ChainEvent], str | None]] = {}
        unexplained_erasures: set[str] = set()
        chains = 0
        prunings = pruning.records(tx)
        pruned_until = max((each.until for each in prunings), default=0)
        pruned = pruning.pruned_events(tx)
        next_pruned, found_sum = next(pruned, None), sum_of_hashes(())
        for event in ledger.events_with_their_intents(tx):
            number, subject, kind, at, actor, facts, digest, seal, salt, payload, *row = event
            self.count += 1
            # The record of a pruning comes after all that it removed, so none is left over at the end.
            while next_pruned and next_pruned[0] < number:
                self._extend_head(*next_pruned, last_settled)
                self.pruned, found_sum = self.pruned + 1, sum_of_hashes((found_sum, next_pruned[1]))
                next_pruned = next(pruned, None)
            previous = tips.pop(subject, "")
            if payload is not None:
                seal = seal_of(salt or "", payload)
            elif seal and at > pruned_until:
                unexplained_erasures.add(subject)
            if kind == "erased":
                unexplained_erasures.discard(subject)
            intact = digest == hash_of(previous, self.agent, subject, kind, at, actor, facts, seal or "")
            if not intact:
                self.note(f"event {number} ({subject or 'the agent'}) was edited, or one before it was removed")
                steps.pop(subject, None)
                self.agent_is_intact &= subject != AGENT_SUBJECT
            if digest != row[0]:
                tips[subject] = digest
            if subject != AGENT_SUBJECT:
                chains += not previous
                if intact and not previous:
                    steps[subject] = [], payload
                if subject in steps:
                    steps[subject][0].append(_ChainEvent(kind, actor, _read_facts(facts)))
                    if digest == row[0]:
                        self._compare(tx, StoredIntent(subject, *row[1:]), *steps.pop(subject))
                if kind == RECOVERED:
                    self._without_hold.clear()  # A recovered effect takes its key from whichever had it.
            self._extend_head(number, digest, last_settled)

        if next_pruned or found_sum != sum_of_hashes(each.hashes for each in prunings):
            self.note("the events that are gone are not those that the ledger says were pruned")
        if tips.pop(AGENT_SUBJECT, "") != agents.get(tx).head:
            self.note("the agent's latest events were removed")
            self.agent_is_intact = False
        for subject in self._without_hold:
            self.note(f"intent {subject} was edited: it no longer holds its key")
        for subject in tips:
            self.note(f"intent {subject} was removed, or its latest events were")
        for subject in unexplained_erasures:
            self.note(f"a payload of {subject} was erased, and no event says so")
        if self.problems or chains != ledger.count_intents(tx):
            for subject in ledger.intents_without_events(tx, _MOST_PROBLEMS):
                self.note(f"the events of intent {subject} were removed")

    def _extend_head(self, number: int, digest: str, last_settled: int) -> None:
        if number <= last_settled:
            self.head.update(digest.encode())
            if self.awaited and self.awaited == self.head.hexdigest():
                self.awaited = None

    def _compare(self, tx: Transaction, row: StoredIntent, steps: list[_ChainEvent], payload: str | None) -> None:
        release = steps[0].facts.release or ""
        if release not in self._tools:
            found = releases.find(tx, release)
            loaded = found and releases.load(tx, found)
            self._tools[release] = loaded.spec.tools if loaded and not spec_damage(loaded) else {}
        for problem in _row_problems(row, steps, payload and decode(payload), self._tools[release].get(row.tool)):
            self.note(f"intent {row.id} was edited: {problem}")
        if row.hold is None and _must_hold(row, steps):
            self._without_hold.append(row.id)
