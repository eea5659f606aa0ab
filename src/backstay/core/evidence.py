"""A validation, eval, probe or rehearsal result, keyed by release digest."""

from typing import Any

from backstay.core.record import Record


class Evidence(Record, frozen=True):
    id: int
    digest: str
    kind: str
    name: str
    """Tells results of one kind apart, as a suite's name does. The latest of each name counts."""
    summary: Any
    actor: str
    created_at: float
