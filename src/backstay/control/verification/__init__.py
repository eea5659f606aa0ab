"""Showing that the ledger has not been edited."""

from hashlib import sha256

import msgspec

from backstay.control.verification.intents import RECOVERED, IntentFacts, _ChainEvent, must_hold, row_problems
from backstay.control.verification.tables import table_problems
from backstay.core.damage import spec_damage
from backstay.core.events import AGENT_SUBJECT, hash_of, seal_of, sum_of_hashes
from backstay.core.record import Record
from backstay.core.release import Tool
from backstay.core.values import decode
from backstay.engine.operations import Context, Role, operation
from backstay.store import agents, ledger, pruning, releases
from backstay.store.ledger import StoredIntent
from backstay.store.transaction import Transaction

_MOST_PROBLEMS = 100


class Verification(Record, frozen=True):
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
        for problem in table_problems(tx) if walk.agent_is_intact else ():
            walk.note(problem)
    if walk.awaited is not None:
        walk.note(f"the ledger does not lead through {head}: events before it were lost or rewritten")
    return Verification(not walk.problems, walk.count, f"sha256:{walk.head.hexdigest()}", walk.problems, walk.pruned)


class _Walk:
    """One pass in the order of ids. It remembers only the chains that have not yet reached their intent's head."""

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
        for problem in row_problems(row, steps, payload and decode(payload), self._tools[release].get(row.tool)):
            self.note(f"intent {row.id} was edited: {problem}")
        if row.hold is None and must_hold(row, steps):
            self._without_hold.append(row.id)
