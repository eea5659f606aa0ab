"""A call on its way through the fence: what is asked, what the store keeps, and what the caller gets back.

A tool's arguments become a `CallForm`, from which the tracker builds a `Call`. The store answers with `Cleared`,
`Planned`, `Unsettled` or a `Result`, and keeps an `IntentRow`. Once the tool has run, an `AttemptReport` settles that
intent.

Two writes with one *fingerprint* are the same effect. A *request key* (run, turn and slot) names one request for an
effect, so a call that has the request key of an earlier one is its retry. An intent's *head* is the hash of its latest
ledger event.
"""

from enum import StrEnum
from hashlib import sha256
from typing import Any, Literal

from msgspec import field

from backstay.core.errors import BackstayError
from backstay.core.record import Count, Record
from backstay.core.values import decode, encode

_SHORT_DIGEST_LENGTH = 32

PAUSE_SECONDS = 60.0
"""A pause between calls that is taken for the end of a turn, where a caller can't say that one has ended."""


class Outcome(StrEnum):
    """How a call ended, or how far it has come.

    `FAILED` and `NOT_SENT` mean that nothing was applied, and `UNKNOWN` that something may have been. `STALE` and
    `BLOCKED` are the fence's refusals. The last three are not final.
    """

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
    """Why a call was not sent, for a program to read. `core/fence.py` says where each code is decided."""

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
    """An equal call is being sent, or is unknown in another run."""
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
    """What a caller gets for a call: its outcome, and the tool's receipt or the reason why there is none."""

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


class PlannedAt(Record, frozen=True):
    """The release and epoch at which a call was planned. The epoch keeps it stale if that release comes back."""

    release: str
    epoch: int


class StepCheckpoint(Record, frozen=True):
    """What is written on a model's answer, so that its calls can be made after a pause or a crash.

    It says when the model was asked, and what it had been shown: its turn's earlier steps, less `unseen`.
    """

    run: str
    release: str
    epoch: Count
    turn: Count
    step: Count
    unseen: list[str] = []
    """The slots of the writes whose success the model had not been shown."""

    @property
    def planned_at(self) -> PlannedAt:
        """The release and epoch under which the model was asked."""
        return PlannedAt(self.release, self.epoch)


class KeptCheckpoint(Record, frozen=True):
    """A checkpoint that the store keeps, for a framework whose history has no room for one."""

    checkpoint: StepCheckpoint = field(name="mark")
    anchors: list[str]
    """The checkpoint applies to a history that has an item with one of these ids."""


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
    """One attempt at a call, as it is put to the fence."""

    token: str
    """Names this attempt, so that asking twice clears it once. A new intent takes it as its id."""
    run: str
    holder: str
    """The token with which the caller entered the run."""
    worker: str
    release: str
    tenant: str | None
    tool: str
    args: Any
    digest: str
    fingerprint: str
    turn: int
    slot: str | None
    """The last part of its request key, which the tracker chooses. A read has none."""
    checkpoint: int
    """How many saves, or steps of the model, came before it."""
    key: str | None = None
    """Its business key, if its tool has one."""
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
    """The head of that plan when the caller last saw it."""
    asked: tuple[str, ...] = ()
    """Unknown effects that a reconciler has already failed to settle."""
    only_if_new: bool = False
    """Clear it only if it repeats nothing, since an MCP client may still await the answer of an equal call."""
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
    """The answer that the intent is on disk as `SENDING`, so the caller must send it, once."""

    intent_id: str
    head: str
    policy: str
    idempotency_key: str
    created_at: float
    retries: int
    is_resend: bool = False


class Unsettled(Record, frozen=True, tag=True):
    """The answer that an effect is in the way: wait for it if it is `SENDING`, or reconcile it if it is `UNKNOWN`.

    If the token is the caller's own, its call was cleared, but was given up on before the caller got that answer.
    """

    effect: Effect
    token: str
    as_of: float
    """The store's time. A reconciler's answer is only taken to show what the provider held then."""


class Planned(Record, frozen=True, tag=True):
    """The answer that the call is recorded as a plan, to be dispatched later."""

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
    """The effect is unknown, but a different call of its tool is a correction and is not held."""


class IntentRow(Record, frozen=True):
    """An intent as the store keeps it, without its arguments and receipt."""

    id: str
    run: str | None
    tenant: str | None
    turn: int
    slot: str | None
    hold: str | None
    """The fingerprint, for as long as this row keeps equal calls from being sent."""
    digest: str
    keyed: bool
    """Its tool has a business key."""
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
    """A late answer contradicts how it was settled."""
    overtaken: str | None
    """The attempts that were still running when it was resent: their workers by token, as JSON."""
    resend_refused: bool
    carried_to: int | None = None
    """The latest turn that began while its caller had not seen it succeed."""
    charges: str | None = None
    """What it takes from budgets unless it is known to have had no effect, as JSON."""

    @property
    def under_way(self) -> dict[str, str | None]:
        """The worker of each attempt that has not returned, by token. A resend doesn't stop the attempt before it."""
        latest = {self.token: self.worker} if self.attempts and self.returned_at is None else {}
        return decode(self.overtaken) | latest if self.overtaken else latest

    @property
    def fingerprint(self) -> str:
        """The fingerprint of its call. It is empty for a read."""
        return (self.slot or self.hold or "")[:_SHORT_DIGEST_LENGTH]

    @property
    def planned_at(self) -> PlannedAt:
        """The release and epoch under which it was last admitted."""
        return PlannedAt(self.release, self.epoch)

    def as_planned(self) -> Planned:
        """Returns the answer for a caller that plans this call again."""
        return Planned(self.id, self.planned_at, self.head)


def short_digest(content: bytes) -> str:
    """Returns the first 128 bits of the content's SHA-256, in hexadecimal."""
    return sha256(content).hexdigest()[:_SHORT_DIGEST_LENGTH]


def fingerprint_of(tenant: str | None, tool: str, identity: str | list[str]) -> str:
    """Returns a write's fingerprint. The release is no part of it, or a rollback would repeat every effect."""
    return short_digest(encode((tenant, tool, identity)))


def within_run(run: str, digest: str) -> list[str]:
    """Returns the identity of a write that is equal only to writes of its own run."""
    return ["run", run, digest]


def request_key(run: str | None, turn: int, slot: str | None, key: str | None, intent_id: str) -> str:
    """Returns the request key as people see it: the business key, the write's position, or a read's id."""
    return key or (f"{run}:{turn}:{slot}" if slot else intent_id)
