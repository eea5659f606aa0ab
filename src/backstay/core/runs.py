"""A run, which is one unit of work, and the requests and answers by which a caller enters, saves and leaves it.

The caller that entered a run last is its *holder*, and the store knows it by a random token in the field `holder`. Only
the holder may make calls, save state or leave.
"""

from collections.abc import Collection
from enum import StrEnum
from typing import Any, Literal

from msgspec import field

from backstay.core.calls import Outcome, PlannedAt
from backstay.core.canonical import digest_bytes
from backstay.core.health import Usage
from backstay.core.record import Record
from backstay.core.stored import StoredRecord

Again = Literal["replay", "continue"]

TurnFailure = Literal["code", "load", "state", "turn"]
"""Why a turn counts against a release.

It was refused because the worker has other `code`, has the release's and can't `load` it, can't read the run's `state`
or payload, or got an unfinished `turn` of a release that it can't serve.
"""


class RunStatus(StrEnum):
    """Where a run stands."""

    QUEUED = "QUEUED"
    RUNNING = "RUNNING"
    INTERRUPTED = "INTERRUPTED"
    """Its block ended with an exception."""
    WAITING = "WAITING"
    """Its block ended with something pending or unknown."""
    REPLAN_REQUIRED = "REPLAN_REQUIRED"
    PARKED = "PARKED"
    CANCELLED = "CANCELLED"
    FINISHED = "FINISHED"


class RunRow(Record, frozen=True):
    """A run as the store keeps it, without its payload and state."""

    id: str
    tenant: str | None
    release: str
    status: RunStatus
    turn: int
    holder: str | None
    """The token of the caller that is inside the run, if one is."""
    worker: str | None
    bound_epoch: int
    """The epoch at which it was bound to its release."""
    blocked: str | None
    """Why its writes are held."""
    blocked_by: Literal["drift", "restore"] | None
    failed: bool
    """A block of it has ended with an exception under this release."""
    score: float | None
    payload_release: str | None
    payload_version: int | None
    created_at: float
    updated_at: float


class Place(Record, frozen=True):
    """The worker and the workspace in which a run is entered, which a canary's scope may name."""

    worker: str | None = None
    workspace: str | None = None


class TurnMessage(Record, frozen=True):
    """The user's message that a run is entered for."""

    digest: str | None
    """The digest of its id, which tells a redelivery from a new message. None if it has no id."""
    has_history: bool = False
    """The caller has a model's history, which shows what was seen of an earlier turn that broke off."""

    @classmethod
    def with_id(cls, message_id: object, *, has_history: bool = False) -> "TurnMessage":
        """Returns the message with this id. Only a digest is kept, because an id may hold a user's data."""
        if message_id in (None, ""):
            return cls(None, has_history)
        return cls(digest_bytes(str(message_id).encode(errors="surrogatepass")), has_history)


class BeganOffline(Record, frozen=True):
    """How a turn began while the store was down."""

    planned_at: PlannedAt = field(name="stamp")
    at: float
    """When, by the worker's estimate of the store's clock."""


class RunEntry(Record, frozen=True):
    """A request to enter a run, and so to become its holder."""

    run: str
    tenant: str | None
    again: Again | None
    holder: str
    """A new token, by which the store will know this caller."""
    worker: str
    place: Place
    serves: tuple[str, ...]
    """The releases that the worker has found itself able to serve."""
    read: tuple[str, ...] = ()
    """Stamps of the records that the worker's reader has accepted."""
    is_repeat: bool = False
    """The first request got no answer, and may yet arrive."""
    message: TurnMessage | None = None
    began_offline: BeganOffline | None = None
    cannot_serve: tuple[str, ...] = ()
    """The releases that the worker has tried and failed to load."""


class EarlierWrite(Record, frozen=True, array_like=True):
    """A write of an earlier holder that may have been applied, or that was carried into a later turn."""

    id: str
    tool: str
    release: str
    turn: int
    slot: str
    outcome: Outcome
    checkpoint: int
    carried_to: int | None = None
    delivered: bool = True
    """It succeeded, and as far as the ledger knows a caller got that answer."""

    @property
    def may_stand(self) -> bool:
        """Whether it was applied, or may have been."""
        return self.outcome in (Outcome.SUCCEEDED, Outcome.UNKNOWN)

    @property
    def fingerprint(self) -> str:
        """Its slot, without the ordinal or the digest."""
        return self.slot.partition(".")[0].partition(":")[0]

    def counts_in(self, turns: Collection[int]) -> bool:
        """Says whether it bears on the calls of any of these turns. An unknown effect bears on all."""
        if self.outcome == Outcome.UNKNOWN or self.turn in turns:
            return True
        return self.carried_to is not None and any(self.turn < turn <= self.carried_to for turn in turns)


class Entered(Record, frozen=True, tag=True):
    """The answer that the caller now holds the run, with what it needs to go on where earlier holders stopped."""

    release: str
    epoch: int
    tenant: str | None
    turn: int = 0
    saves: int = 0
    payload: Any = None
    earlier: list[EarlierWrite] = []
    rekeyed: list[str] = []
    """The ids of the earlier writes that were made under another key template than this release has."""
    put_to_approval: list[str] = []
    """The slots of the turn's writes that needed approval."""
    replays: list[int] = []
    """The earlier turns that had this turn's message."""

    def identities(self) -> set[str]:
        """Returns the slot, less its ordinal, of each earlier write that an equal call must be matched with."""
        return {slot.partition(".")[0] for slot in (*(effect.slot for effect in self.earlier), *self.put_to_approval)}


class Unchecked(Record, frozen=True, tag=True):
    """The answer that the worker must first check that it can serve the run's release. Nothing changed."""

    release: str
    records: list[StoredRecord] = []
    """The records to put to the release's reader, which only a worker can run."""


class RunExit(Record, frozen=True):
    """A request to leave a run, which says how the turn ended."""

    run: str
    holder: str
    raised: bool
    failed: bool
    """It counts against the release. Being paused, displaced or halted does not."""
    stale: bool = False
    """It met a plan that had gone stale, and made no call after that."""
    seconds: float | None = None
    """How long the block took."""
    usage: Usage | None = None


class StateSave(Record, frozen=True):
    """A request to save a run's state. `body` is JSON, and `version` that of its format."""

    run: str
    holder: str
    version: int
    body: str
    revision: int
    unseen: list[str]
    """Slots of the calls before this save whose success the caller had not seen."""


class StateHeader(Record, frozen=True):
    """Who saved a run's state, and when, without the state itself."""

    run: str
    release: str
    version: int
    revision: int
    saved_at: float


class SavedState(StateHeader, frozen=True):
    """A run's saved state. `body` and `unseen` are those of its `StateSave`, as JSON."""

    unseen: str
    body: str
