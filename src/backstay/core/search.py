"""What a person searches runs and effects by."""

import re
from datetime import UTC, datetime

from backstay.core.errors import InvalidInput
from backstay.core.policy import seconds_in
from backstay.core.record import Record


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
