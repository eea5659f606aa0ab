"""What the end of an attempt means."""

from backstay.core.calls import Outcome
from backstay.core.errors import Failed, NotSent


def outcome_of(error: BaseException | None, is_write: bool) -> Outcome:
    if error is None:
        return Outcome.SUCCEEDED
    if isinstance(error, NotSent):
        return Outcome.NOT_SENT
    return Outcome.FAILED if isinstance(error, Failed) or not is_write else Outcome.UNKNOWN
