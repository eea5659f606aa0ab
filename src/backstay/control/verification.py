"""Showing that the ledger has not been edited."""

from hashlib import sha256

import msgspec

from backstay.core.canonical import digest_value
from backstay.core.events import AGENT_SUBJECT, hash_of, seal_of
from backstay.core.record import Record
from backstay.engine.operations import Context, Role, operation
from backstay.store import agents, events, ledger, releases
from backstay.store.transaction import Transaction

_MOST_PROBLEMS = 100


class Verification(Record, frozen=True):
    ok: bool
    events: int
    head: str
    """Keep it elsewhere: given back later, it shows any loss or rewrite up to here."""
    problems: list[str]


class _Facts(Record, frozen=True):
    outcome: str | None = None
    release: str | None = None
    policy: str | None = None
    tool: str | None = None
    run: str | None = None


_read_facts = msgspec.json.Decoder(_Facts).decode


@operation(Role.VIEWER)
def verify_ledger(context: Context, head: str | None = None) -> Verification:
    """Check every chain, that the tables agree with the events, and that an earlier head still leads here."""
    last_settled = context.store.last_settled_event(context.agent)
    walk = _Walk(context.agent, head and head.strip().lower().removeprefix("sha256:"))
    with context.read() as tx:
        walk.over(tx, last_settled)
        _check_releases_and_policies(tx, walk)
    if walk.awaited is not None:
        walk.note(f"the ledger does not lead through {head}: events before it were lost or rewritten")
    return Verification(not walk.problems, walk.count, f"sha256:{walk.head.hexdigest()}", walk.problems)


class _Walk:
    """One pass in the order of ids. It remembers only the chains that have not yet reached their intent's head."""

    def __init__(self, agent: str, awaited: str | None) -> None:
        self.agent = agent
        self.head = sha256(agent.encode())
        self.awaited = None if awaited == self.head.hexdigest() else awaited
        self.count = 0
        self.problems: list[str] = []

    def note(self, problem: str) -> None:
        if len(self.problems) < _MOST_PROBLEMS:
            self.problems.append(problem)

    def over(self, tx: Transaction, last_settled: int) -> None:
        tips: dict[str, str] = {}
        unexplained_erasures: set[str] = set()
        chains = 0
        for event in ledger.events_with_their_intents(tx):
            number, subject, kind, at, actor, facts, digest, seal, salt, payload, *row = event
            self.count += 1
            previous = tips.pop(subject, "")
            if payload is not None:
                seal = seal_of(salt or "", payload)
            elif seal:
                unexplained_erasures.add(subject)
            if kind == "erased":
                unexplained_erasures.discard(subject)
            intact = digest == hash_of(previous, self.agent, subject, kind, at, actor, facts, seal or "")
            if not intact:
                self.note(f"event {number} ({subject or 'the agent'}) was edited, or one before it was removed")
            if digest != row[0]:
                tips[subject] = digest
            if subject != AGENT_SUBJECT:
                chains += not previous
                if intact and row[0] is not None:
                    self._compare(subject, _read_facts(facts), row, first=not previous, last=digest == row[0])
            if number <= last_settled:
                self.head.update(digest.encode())
                if self.awaited and self.awaited == self.head.hexdigest():
                    self.awaited = None

        if tips.pop(AGENT_SUBJECT, "") != agents.get(tx).head:
            self.note("the agent's latest events were removed")
        for subject in tips:
            self.note(f"intent {subject} was removed, or its latest events were")
        for subject in unexplained_erasures:
            self.note(f"a payload of {subject} was erased, and no event says so")
        if self.problems or chains != ledger.count_intents(tx):
            for subject in ledger.intents_without_events(tx, _MOST_PROBLEMS):
                self.note(f"the events of intent {subject} were removed")

    def _compare(self, subject: str, facts: _Facts, row: list[str], first: bool, last: bool) -> None:
        if last and facts.outcome != row[1]:
            self.note(f"intent {subject} was edited: it is {row[1]}, and its events say {facts.outcome}")
        if first and [facts.release, facts.policy, facts.tool, facts.run] != row[2:]:
            self.note(f"intent {subject} was edited: its release, policy, tool or run is not that of its events")


def _check_releases_and_policies(tx: Transaction, walk: _Walk) -> None:
    for event in events.of_agent(tx, ["release_created", "policy_set"]) if not walk.problems else ():
        name = event.facts.get("release") or event.facts["policy"]
        try:
            if event.kind == "release_created":
                row = releases.find(tx, name)
                digest = row and releases.load(tx, row).spec.digest()
            else:
                digest = digest_value(agents.policy(tx, name))
        except msgspec.DecodeError:
            digest = None
        if digest != event.facts["digest"]:
            walk.note(f"{name} no longer has the digest that the ledger recorded")
