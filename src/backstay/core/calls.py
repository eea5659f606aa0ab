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


class RefusalCode(StrEnum):
    """Why a call was not sent. A program reads this, and a person reads the reason that goes with it."""

    HALTED = "halted"
    POLICY = "policy"
    INVALID_ARGUMENTS = "invalid_arguments"
    NO_SUCH_TOOL = "no_such_tool"
    DRIFT = "drift"
    RESTORED = "restored"
    """The run's state was restored to a time before effects that still stand."""
    SUPERSEDED = "superseded"
    """The release, policy or plan that the call was made under has been replaced."""
    WRONG_RELEASE = "wrong_release"
    """The caller runs, or was shown the tools of, another release than its run has."""
    NEEDS_APPROVAL = "needs_approval"
    REJECTED = "rejected"
    ARGUMENTS_CHANGED = "arguments_changed"
    """The arguments are not those that were planned or approved."""
    KEY_TAKEN = "key_taken"
    COMPENSATED = "compensated"
    EQUAL_UNSETTLED = "equal_unsettled"
    """An equal call is on the wire, or is unknown in another run."""
    UNKNOWN_EFFECT = "unknown_effect"
    """The call may be a reworded retry of an effect that is unknown."""
    UNSEEN_SUCCESS = "unseen_success"
    """The call may be a reworded retry of a success that its caller has not seen."""
    STUTTER = "stutter"
    """An equal call was made at the same time, and only that one counts."""
    REPEATS = "repeats"
    """The turn has made as many equal writes as the policy allows."""
    BUDGET = "budget"
    """A budget has no room for the call, or can't count it."""
    DISPLACED = "displaced"
    """The run was left, or another caller has entered it."""
    RUN_REFUSED = "run_refused"
    """The run is cancelled or parked, or can't be entered."""
    STORE_UNAVAILABLE = "store_unavailable"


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
    context: dict[str, Any] | None = None
    """The fields of the call's context that the tool's key names."""
    code: RefusalCode | None = None


class Result(Record, frozen=True, tag=True):
    outcome: Outcome
    intent_id: str | None
    receipt: Any = None
    replayed: bool = False
    reason: str | None = None
    held_by: list[Effect] = []
    code: RefusalCode | None = None
    """Set if the outcome is `BLOCKED`, `STALE` or `AWAITING_APPROVAL`."""
    returned: bool = False
    """The call did not succeed, but its tool returned. What it returned is in `receipt`."""
    only_gets: bool = False
    """A write succeeded, and all that its tool was seen to do was to send HTTP GETs."""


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
