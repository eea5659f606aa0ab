"""The result of validating a release where its code can run."""

from backstay.core.checks import Check
from backstay.core.record import Record

PARTS_RUN = ("schemas", "code", "context", "runtime")
"""The parts that depend on the release alone. The rest depend on the day, so the server judges them."""


class Validation(Record, frozen=True):
    digest: str
    checks: list[Check]
    """One for each of `PARTS_RUN`."""
    credentials: list[str]
    """The declared names that were set and not empty where it ran."""
