"""A call on its way through the fence: what is asked, what the store keeps, and what the caller gets back."""

from enum import StrEnum
from hashlib import sha256
from typing import Any, Literal

from msgspec import field

from backstay.core.errors import BackstayError
from backstay.core.record import Count, Record
from backstay.core.values import decode, encode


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


_SHORT_DIGEST_LENGTH = 32

PAUSE_SECONDS = 60.0
"""Where a caller can't say that a turn has ended, a pause of this length between calls stands for that."""


class PlannedAt(Record, frozen=True):
    """When something was planned. An epoch, so that a plan stays stale when its release comes back."""

    release: str
    epoch: int


class Identity(Record, frozen=True):
    """The digest of a call's arguments, and its fingerprint."""

    digest: str
    fingerprint: str


class CallForm(Record, frozen=True):
    """A call's arguments, and the identity that follows from them."""

    args: Any
    """A private copy: what the caller or a hook does to its own afterwards is never sent."""
    digest: str
    fingerprint: str
    key: str | None = None
    redacted: Any = None
    problem: str | None = None
    context: Any = None
    """The fields of its context that its key names."""
    as_given: Identity | None = None
    """The identity of the arguments before they were converted, if it is another. An older effect may have it."""


class Call(Record, frozen=True):
    token: str
    """Names this attempt, so that asking twice clears it once. A new intent takes it as its id."""
    run: str
    holder: str
    worker: str
    release: str
    tenant: str | None
    tool: str
    args: Any
    digest: str
    fingerprint: str
    turn: int
    slot: str | None
    """With the run and the turn, the request key. A read has none."""
    checkpoint: int
    """How many saves came before it."""
    key: str | None = None
    redacted: Any = None
    """What the ledger keeps in place of `args`, if they hold a credential."""
    unconfirmed_effects: tuple[str, ...] = ()
    """Effects of this tool in this run that the caller has not seen succeed."""
    stutter: bool = False
    """An equal call was made in the same model message, or at the same time."""
    problem: str | None = None
    """Why the caller could not even form the call."""
    plan_only: bool = False
    planned: PlannedAt | None = None
    intent: str | None = None
    """The recorded plan that this call dispatches."""
    head: str | None = None
    """That plan's, when it was last seen."""
    asked: tuple[str, ...] = ()
    """Unknown effects that a reconciler has already failed to settle."""
    only_if_new: bool = False
    """Clear it by one swap or not at all, since an MCP client may be owed the answer of an equal call."""
    context: Any = None
    as_given: Identity | None = None
    equal_before: int = 0
    """For a caller whose every call is a turn of its own: how many equal writes it has just made."""
    first_turn: int | None = None
    """For such a caller: its first turn since it last paused, which budgets per turn charge."""

    @property
    def ordinal(self) -> int:
        """How many equal writes of its turn have succeeded, or are under way."""
        return max(int((self.slot or "").partition(".")[2] or 0), self.equal_before)


class Cleared(Record, frozen=True, tag=True):
    """The intent is on disk as `SENDING`: send it, once."""

    intent_id: str
    head: str
    policy: str
    idempotency_key: str
    created_at: float
    retries: int
    is_resend: bool = False


class Unsettled(Record, frozen=True, tag=True):
    """An effect to wait for if it is `SENDING`, or to ask a reconciler about if it is `UNKNOWN`.

    If the token is the caller's own, it was cleared, but given up on before the caller heard so.
    """

    effect: Effect
    token: str
    as_of: float
    """An answer shows no more than what the provider held at this time."""


class Planned(Record, frozen=True, tag=True):
    intent_id: str
    planned_at: PlannedAt = field(name="stamp")
    head: str


class AttemptReport(Record, frozen=True):
    """How one attempt ended."""

    intent_id: str
    token: str
    head: str
    outcome: Outcome
    payload: str
    """A JSON object, with `receipt` or `reason`."""
    returned: bool = True
    """False while the tool is still running, past its deadline."""
    holds_only_equal: bool = False


class IntentRow(Record, frozen=True):
    id: str
    run: str | None
    tenant: str | None
    turn: int
    slot: str | None
    hold: str | None
    """The fingerprint, for as long as this row keeps equal calls from being sent."""
    digest: str
    keyed: bool
    is_write: bool
    tool: str
    release: str
    policy: str
    epoch: int
    outcome: Outcome
    head: str
    token: str
    worker: str | None
    idempotency_key: str
    checkpoint: int
    attempts: int
    timeout: float
    created_at: float
    first_sent_at: float
    deadline: float
    returned_at: float | None
    approval: Literal["wanted", "approved", "rejected"] | None
    approver: str | None
    compensates: str | None
    compensated_by: str | None
    was_unknown: bool
    holds_only_equal: bool
    conflict: bool
    overtaken: str | None
    resend_refused: bool
    carried_to: int | None = None
    """The latest turn that began while its caller had not seen it succeed."""
    charges: str | None = None
    """What it takes from budgets while it may stand, as JSON."""

    @property
    def under_way(self) -> dict[str, str | None]:
        """By token, the worker of each attempt that has not returned. A resend doesn't stop the one before it."""
        latest = {self.token: self.worker} if self.attempts and self.returned_at is None else {}
        return decode(self.overtaken) | latest if self.overtaken else latest

    @property
    def fingerprint(self) -> str:
        return (self.slot or self.hold or "")[:_SHORT_DIGEST_LENGTH]

    @property
    def planned_at(self) -> PlannedAt:
        return PlannedAt(self.release, self.epoch)

    def as_planned(self) -> Planned:
        return Planned(self.id, self.planned_at, self.head)


def short_digest(content: bytes) -> str:
    return sha256(content).hexdigest()[:_SHORT_DIGEST_LENGTH]


def fingerprint_of(tenant: str | None, tool: str, identity: str | list[str]) -> str:
    """What makes two writes the same effect. The release is no part of it, or a rollback would repeat all."""
    return short_digest(encode((tenant, tool, identity)))


def within_run(run: str, digest: str) -> list[str]:
    """The identity of a write that is equal only to writes of its own run."""
    return ["run", run, digest]


def request_key(run: str | None, turn: int, slot: str | None, key: str | None, intent_id: str) -> str:
    return key or (f"{run}:{turn}:{slot}" if slot else intent_id)


class StepCheckpoint(Record, frozen=True):
    """When a model was asked, and what it had been shown: its turn's earlier steps, less `unseen`."""

    run: str
    release: str
    epoch: Count
    turn: Count
    step: Count
    unseen: list[str] = []
    """Slots."""

    @property
    def planned_at(self) -> PlannedAt:
        return PlannedAt(self.release, self.epoch)


class KeptCheckpoint(Record, frozen=True):
    checkpoint: StepCheckpoint = field(name="mark")
    anchors: list[str]
    """The mark holds for a history that has an item with one of these ids."""
