"""A run: one unit of work, and what its holder and the store say to each other about it."""

from enum import StrEnum
from typing import Any, Literal

from backstay.core.calls import Outcome
from backstay.core.record import Record
from backstay.core.stored import Stored

Again = Literal["replay", "continue"]


class RunStatus(StrEnum):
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
    id: str
    tenant: str | None
    release: str
    status: RunStatus
    turn: int
    holder: str | None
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
    """Where a run is taken up, as far as a canary's scope cares."""

    worker: str | None = None
    workspace: str | None = None


class Entry(Record, frozen=True):
    run: str
    tenant: str | None
    again: Again | None
    holder: str
    worker: str
    place: Place
    serves: tuple[str, ...]
    """The releases that the worker has found itself able to serve."""
    read: tuple[str, ...] = ()
    """Stamps of the records that the worker's reader has accepted."""
    is_repeat: bool = False
    """The first request got no answer, and may yet arrive."""


class Earlier(Record, frozen=True, array_like=True):
    """A write of an earlier holder that was applied, or may have been."""

    id: str
    tool: str
    release: str
    turn: int
    slot: str
    outcome: Outcome
    checkpoint: int


class Entered(Record, frozen=True, tag=True):
    release: str
    epoch: int
    tenant: str | None
    turn: int = 0
    saves: int = 0
    payload: Any = None
    earlier: list[Earlier] = []


class Unchecked(Record, frozen=True, tag=True):
    """The run belongs to a release that the worker has yet to check itself against. Nothing changed."""

    release: str
    records: list[Stored] = []
    """For the release's reader, which only a worker can run."""


class Exit(Record, frozen=True):
    run: str
    holder: str
    raised: bool
    failed: bool
    """It counts against the release. Being paused, displaced or halted does not."""
    stale: bool = False
    """It met a plan that had gone stale, and made no call after that."""


class Save(Record, frozen=True):
    run: str
    holder: str
    version: int
    body: str
    revision: int
    unseen: list[str]
    """Slots of the calls before this save whose success the caller had not seen."""


class StateHeader(Record, frozen=True):
    run: str
    release: str
    version: int
    revision: int
    saved_at: float


class SavedState(StateHeader, frozen=True):
    unseen: str
    body: str
