"""What a drill expected, and what it observed."""

from typing import Literal

from backstay.core.record import Record

Value = str | int | bool | None


class Observation(Record, frozen=True):
    what: str
    expected: Value
    observed: Value

    @property
    def holds(self) -> bool:
        return self.expected == self.observed


class NotExercised(Record, frozen=True):
    what: str
    why: str


Observed = Observation | NotExercised


class Verdict(Record, frozen=True):
    """Of one boundary, for the drill's own agent or for one of the user's tools."""

    boundary: str
    title: str
    tool: str | None
    status: Literal["passed", "failed", "not exercised"]
    observations: list[Observation]
    not_exercised: list[NotExercised]
