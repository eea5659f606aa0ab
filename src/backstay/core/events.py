"""The ledger's events, the hashes that chain them, and what a person searches the ledger by.

Each intent has a chain of its own, and the agent has one for what operators do, so no two calls wait for one head. A
hash covers a salted digest of the payload (its *seal*) and not the payload, which can therefore be erased.
"""

import re
from collections.abc import Iterable
from datetime import UTC, datetime
from hashlib import sha256
from typing import Any

from backstay.core.errors import InvalidInput
from backstay.core.policy import seconds_in
from backstay.core.record import Record

AGENT_SUBJECT = ""
"""The subject of the agent's own chain."""

PRUNED, PAYLOADS_PRUNED = "pruned", "payloads_pruned"
"""The kinds of event that account for what `ledger prune` has removed."""


class Event(Record, frozen=True):
    """One entry of the ledger. Its subject is an intent's id, or `AGENT_SUBJECT`."""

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
    """Returns the salted digest that stands for a payload in its event's hash."""
    return sha256((salt + payload).encode()).hexdigest()


def hash_of(previous: str, agent: str, subject: str, kind: str, at: int, actor: str, facts: str, seal: str) -> str:
    """Returns an event's hash. `at` is in microseconds. No part may hold a line break; JSON and names don't."""
    return sha256(f"{previous}\n{agent}\n{subject}\n{kind}\n{at}\n{actor}\n{facts}\n{seal}".encode()).hexdigest()


def sum_of_hashes(hashes: Iterable[str]) -> str:
    """Returns one value that changes if a hash is added or removed, in whatever order or groups they come."""
    return f"{sum(int(each, 16) for each in hashes) % 2**256:064x}"


class Search(Record, frozen=True):
    """A run or an effect matches if it meets every condition that is given. ASCII letters match in either case."""

    id: str | None = None
    """Part of its id. An effect also matches by its run's id."""
    tenant: str | None = None
    """The tenant's whole name, exactly."""
    text: str | None = None
    """Text in a call's arguments."""
    since: float | None = None
    until: float | None = None


def read_time(text: str, now: float) -> float:
    """Reads a time ago, such as `2h`, or an ISO 8601 date and time, which is in UTC unless it names a zone."""
    text = text.strip()
    if (ago := seconds_in(text)) is not None:
        return now - ago
    try:
        moment = datetime.fromisoformat(re.sub(r" ?UTC$", "", text.upper()))
    except ValueError:
        hint = "Write how long ago, such as 30m, 6h or 7d, or a time in UTC, such as 2026-03-01 14:30."
        raise InvalidInput(f"{text[:80]!r} is not a time", hint=hint) from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
