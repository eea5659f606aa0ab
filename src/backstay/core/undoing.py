"""How far an effect is from being undone."""

from enum import StrEnum
from typing import Literal

from backstay.core.calls import Outcome
from backstay.core.record import Record

HOLD_PREFIX = "undo/"
"""With an effect's id, the hold of its latest compensation. The index of holds lets only one row have it."""

ItemStatus = Literal["open", "closed"]


class Standing(StrEnum):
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
        return _WORDS[self]


_WORDS = {
    Standing.TO_UNDO: "to undo",
    Standing.UNDO_FAILED: "to try again",
    Standing.IRREVERSIBLE: "irreversible",
    Standing.UNKNOWN: "unknown",
    Standing.ON_THE_WIRE: "still on the wire",
    Standing.UNDOING: "being undone",
    Standing.UNDO_UNKNOWN: "compensation unknown",
    Standing.OPEN_ITEM: "open with the owner",
    Standing.CLOSED: "closed with a note",
    Standing.UNDONE: "undone",
}
SENDABLE = frozenset({Standing.TO_UNDO, Standing.UNDO_FAILED})
DEALT_WITH = frozenset({Standing.UNDONE, Standing.CLOSED, Standing.OPEN_ITEM})


class Selection(Record, frozen=True):
    """The effects to undo: a release's, or these."""

    release: str | None = None
    ids: tuple[str, ...] = ()
    using: str | None = None
    """The release whose compensators run, if not the one that made each effect."""


class Position(Record, frozen=True):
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

    def standing(self, has_compensator: bool) -> Standing:
        if self.undone:
            return Standing.UNDONE
        if self.outcome != Outcome.SUCCEEDED:
            return Standing.UNKNOWN if self.outcome == Outcome.UNKNOWN else Standing.ON_THE_WIRE
        if self.attempt in (Outcome.SENDING, Outcome.UNKNOWN):
            return Standing.UNDOING if self.attempt == Outcome.SENDING else Standing.UNDO_UNKNOWN
        if self.item == "closed":
            return Standing.CLOSED
        if has_compensator and not self.erased:
            return Standing.UNDO_FAILED if self.attempt else Standing.TO_UNDO
        return Standing.OPEN_ITEM if self.item else Standing.IRREVERSIBLE
