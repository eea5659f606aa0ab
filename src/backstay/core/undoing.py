"""How far an effect is from being undone."""

from enum import StrEnum
from typing import Literal

from backstay.core.calls import Outcome
from backstay.core.record import Record

HOLD_PREFIX = "undo/"
"""With an effect's id, the `hold` of its latest compensation. A unique index lets only one intent have that."""

ItemStatus = Literal["open", "closed"]


class UndoStatus(StrEnum):
    """How far one effect is from being undone."""

    TO_UNDO = "to_undo"
    UNDO_FAILED = "undo_failed"
    IRREVERSIBLE = "irreversible"
    """It has no compensator, or was erased, and its owner has not been handed it yet."""
    UNKNOWN = "unknown"
    ON_THE_WIRE = "on_the_wire"
    UNDOING = "undoing"
    UNDO_UNKNOWN = "undo_unknown"
    OPEN_ITEM = "open_item"
    CLOSED = "closed"
    UNDONE = "undone"

    @property
    def words(self) -> str:
        """The status as a person reads it."""
        return _WORDS[self]


_WORDS = {
    UndoStatus.TO_UNDO: "to undo",
    UndoStatus.UNDO_FAILED: "to try again",
    UndoStatus.IRREVERSIBLE: "irreversible",
    UndoStatus.UNKNOWN: "unknown",
    UndoStatus.ON_THE_WIRE: "still on the wire",
    UndoStatus.UNDOING: "being undone",
    UndoStatus.UNDO_UNKNOWN: "compensation unknown",
    UndoStatus.OPEN_ITEM: "open with the owner",
    UndoStatus.CLOSED: "closed with a note",
    UndoStatus.UNDONE: "undone",
}
SENDABLE = frozenset({UndoStatus.TO_UNDO, UndoStatus.UNDO_FAILED})
DEALT_WITH = frozenset({UndoStatus.UNDONE, UndoStatus.CLOSED, UndoStatus.OPEN_ITEM})


class Selection(Record, frozen=True):
    """The effects to undo: a release's, or these."""

    release: str | None = None
    ids: tuple[str, ...] = ()
    using: str | None = None
    """The release whose compensators run, if not the one that made each effect."""


class UndoFacts(Record, frozen=True):
    """What the store holds about one effect, or about `count` that are alike."""

    release: str
    tool: str
    outcome: Outcome
    undone: bool
    attempt: Outcome | None
    """How its latest compensation ended."""
    item: ItemStatus | None
    erased: bool
    count: int = 1
    id: str = ""
    attempt_id: str | None = None

    def standing(self, has_compensator: bool) -> UndoStatus:
        """Returns the status that follows from these facts."""
        if self.undone:
            return UndoStatus.UNDONE
        if self.outcome != Outcome.SUCCEEDED:
            return UndoStatus.UNKNOWN if self.outcome == Outcome.UNKNOWN else UndoStatus.ON_THE_WIRE
        if self.attempt in (Outcome.SENDING, Outcome.UNKNOWN):
            return UndoStatus.UNDOING if self.attempt == Outcome.SENDING else UndoStatus.UNDO_UNKNOWN
        if self.item == "closed":
            return UndoStatus.CLOSED
        if has_compensator and not self.erased:
            return UndoStatus.UNDO_FAILED if self.attempt else UndoStatus.TO_UNDO
        return UndoStatus.OPEN_ITEM if self.item else UndoStatus.IRREVERSIBLE
