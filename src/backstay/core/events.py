"""Ledger events, and the hashes that chain them.

Each intent has a chain of its own and the agent has one for what operators do, so no two calls wait for one head.
A hash covers a salted digest of the payload rather than the payload, which can therefore be erased.
"""

from collections.abc import Iterable
from hashlib import sha256
from typing import Any

from backstay.core.record import Record

AGENT_SUBJECT = ""
"""The subject of the agent's own chain."""

PRUNED, PAYLOADS_PRUNED = "pruned", "payloads_pruned"
"""The kinds of event that account for what `ledger prune` has removed."""


class Event(Record, frozen=True):
    id: int
    subject: str
    kind: str
    at: float
    actor: str
    facts: dict[str, Any]
    payload: Any
    """None if there never was one, or if it was erased."""
    hash: str


def seal_of(salt: str, payload: str) -> str:
    return sha256((salt + payload).encode()).hexdigest()


def hash_of(previous: str, agent: str, subject: str, kind: str, at: int, actor: str, facts: str, seal: str) -> str:
    """`at` is in microseconds. No part may hold a line break; JSON and names don't."""
    return sha256(f"{previous}\n{agent}\n{subject}\n{kind}\n{at}\n{actor}\n{facts}\n{seal}".encode()).hexdigest()


def sum_of_hashes(hashes: Iterable[str]) -> str:
    """Returns one value that changes if a hash is added or removed, in whatever order or groups they come."""
    return f"{sum(int(each, 16) for each in hashes) % 2**256:064x}"
