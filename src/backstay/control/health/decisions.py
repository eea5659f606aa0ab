"""What the ledger says has been noticed about a live release, and what a person has accepted."""

from typing import Any

from msgspec.structs import replace

from backstay.core.rates import Rate
from backstay.core.snapshot import LiveRelease
from backstay.core.verdicts import Comparison
from backstay.store import events
from backstay.store.transaction import Transaction

ACCEPTED = "health_accepted"


def with_decisions(tx: Transaction, release: LiveRelease, how: Comparison) -> Comparison:
    """Returns the comparison, with what was noticed and accepted since the release last went live."""
    noticed: set[str] = set()
    accepted: dict[str, float] = {}
    for event in events.of_agent(tx, ("canary_verdict", "health_verdict", ACCEPTED)):
        if event.facts["release"] == release.id and event.facts.get("step", 0) >= release.since:
            if event.kind == ACCEPTED:
                noticed, accepted = set(), accepted | event.facts["differences"]
            else:
                noticed.update(event.facts.get("changed", ()))
    return replace(how, noticed=frozenset(noticed), accepted=accepted)


def changes_in(rates: list[Rate]) -> dict[str, Any]:
    """Returns the facts by which a verdict's event keeps the rates that it found changed."""
    return {"changed": [rate.name for rate in rates if rate.changed]}
