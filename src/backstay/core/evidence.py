"""A validation, eval, probe or rehearsal result, keyed by release digest."""

from typing import Any

import msgspec

from backstay.core.record import Record


class Provenance(Record, frozen=True):
    """Where, by whom and when an imported result was made."""

    store: str
    actor: str
    at: float


class Evidence(Record, frozen=True):
    id: int
    digest: str
    kind: str
    name: str
    """Tells results of one kind apart, as a suite's name does. The latest of each name counts."""
    summary: Any
    actor: str
    created_at: float

    @property
    def imported(self) -> Provenance | None:
        """None for a result that was made in this store."""
        return msgspec.convert(self.summary.get("imported"), Provenance | None)
