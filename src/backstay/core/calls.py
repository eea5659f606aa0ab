"""What a caller, a tool and a reconciler see of a call."""

from enum import StrEnum
from typing import Any

from backstay.core.errors import BackstayError
from backstay.core.record import Record


class Outcome(StrEnum):
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"
    NOT_SENT = "NOT_SENT"
    UNKNOWN = "UNKNOWN"
    STALE = "STALE"
    BLOCKED = "BLOCKED"
    AWAITING_APPROVAL = "AWAITING_APPROVAL"
    AUTHORIZED = "AUTHORIZED"
    SENDING = "SENDING"


PENDING = frozenset({Outcome.AUTHORIZED, Outcome.AWAITING_APPROVAL})
UNSETTLED = frozenset({Outcome.SENDING, Outcome.UNKNOWN})


class Effect(Record, frozen=True):
    """An intent as the ledger knows it."""

    id: str
    tool: str
    release: str
    policy: str
    outcome: Outcome
    run: str | None
    tenant: str | None
    args: Any
    """As they are sent, defaults included. None once erased."""
    request_key: str
    idempotency_key: str
    reversible: bool
    owner: str | None
    created_at: float
    receipt: Any = None
    reason: str | None = None
    approval: str | None = None
    """`wanted`, `approved` or `rejected`."""
    approver: str | None = None
    compensates: str | None = None
    compensated_by: str | None = None
    conflict: bool = False
    """A late answer contradicts how it was settled."""
    erased: bool = False


class Result(Record, frozen=True, tag=True):
    outcome: Outcome
    intent_id: str | None
    receipt: Any = None
    replayed: bool = False
    reason: str | None = None
    held_by: list[Effect] = []


class Found(Record, frozen=True):
    """A reconciler's answer: the provider has the effect."""

    receipt: Any = None


class Absent(Record, frozen=True):
    """A reconciler's answer: the provider does not have the effect."""


class OutcomeError(BackstayError):
    """A call did not succeed. `result.outcome` says how it ended."""

    def __init__(self, result: Result) -> None:
        super().__init__(f"{result.outcome}: {result.reason}")
        self.result = result

    def __reduce__(self) -> tuple[type["OutcomeError"], tuple[Result]]:
        return type(self), (self.result,)
