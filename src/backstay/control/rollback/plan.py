"""What an operator asks of a rollback, and its plan: one record that says what it would do, or what it did."""

from typing import Literal

from backstay.control.takeover.survey import RecordGroup
from backstay.core.calls import Effect
from backstay.core.checks import Check
from backstay.core.record import Record
from backstay.core.release import InFlight
from backstay.core.runs import RunStatus

MayRun = Literal["everything", "readers", "nothing"]
"""How much of the target's code this process may run. For the rest, the rehearsal on record counts.

A server may run `readers`, which include bridges. It has none of the workers' state, so a check of that state there
would replace a real result with none.
"""


class RollbackRequest(Record, frozen=True):
    release: str | None = None
    in_flight: InFlight = "replan"
    waive: tuple[str, ...] = ()
    park: bool = False
    unread: Literal["defer"] | None = None
    """Records written since the rehearsal count as unreadable. A dry run defers them, as the real one reads them."""
    rolling: bool = False
    """Workers that lack the target's code go on under their own release until they are replaced."""
    confirmed: tuple[str, ...] | None = None
    """The `terms` of the plan that the operator was shown. A plan that has any other is refused."""


class TargetChoice(Record, frozen=True):
    target: str
    serving: list[str]
    """The releases that took new work when it was made. The rollback is for that state of things only."""
    passed_over: list[str] = []
    """Later releases that a rollback with no target did not take, each with why."""
    done_already: str | None = None
    """Who has just made this same rollback."""
    unvalidated: bool = False
    """It has never been active, so no promotion has validated it."""


class RunsMoved(Record, frozen=True):
    release: str
    status: RunStatus
    count: int
    becomes: Literal["replanned", "drained", "cancelled", "parked"]


class WorkerFit(Record, frozen=True):
    id: str
    name: str
    problems: dict[str, str]
    """By component. Empty if it can serve the target."""
    supervised: bool = False
    """It runs under `backstay exec`, which replaces it with no deploy."""


class StandingEffects(Record, frozen=True):
    release: str
    tool: str
    count: int
    reversible: bool
    owner: str | None


class RollbackPlan(Record, frozen=True):
    target: str
    active: str
    """Before the rollback."""
    serving: list[str] = []
    """The releases that took new work before it, each with its stage."""
    allowed: bool = True
    applied: bool = False
    revoked: list[str] = []
    labels: dict[str, str] = {}
    """The target's, which say what to deploy."""
    changes: list[str] = []
    """The components that differ between the target and what it replaces."""
    widens: list[str] = []
    checks: list[Check] = []
    alternative: str | None = None
    """The next good target, if this one is refused."""
    passed_over: list[str] = []
    done_already: str | None = None
    records: list[RecordGroup] = []
    runs: list[RunsMoved] = []
    parked: int = 0
    stale_plans: int = 0
    workers: list[WorkerFit] = []
    refusing: int = 0
    """How many live workers will refuse every turn, until they are redeployed."""
    outgoing: dict[str, int] = {}
    """If it is a rollout: the revoked releases that go on serving, each with the number of workers that need it."""
    handed_over: list[str] = []
    """The revoked releases whose requests in flight, under `backstay exec --listen`, get a moment to finish."""
    on_the_wire: list[Effect] = []
    unknown: int = 0
    standing: int = 0
    effects: list[StandingEffects] = []
    epoch: int | None = None
    halted: bool = False
    """A rollback doesn't end a halt."""

    def terms(self) -> list[str]:
        """Returns what an operator agrees to. Counts move all the time, so only their size is a term."""
        lost = sum(move.count for move in self.runs if move.becomes == "cancelled") + self.parked
        return [
            f"to {self.target} from {', '.join(self.serving)}, revoking {', '.join(self.revoked)}",
            *(f"{old} {'goes on' if old in self.outgoing else 'stops'}" for old in self.revoked),
            *(f"{check.name} {check.status}" for check in self.checks if check.status != "passed"),
            *(f"sets aside {10**power} or more runs" for power in range(10) if lost >= 10**power),
        ]

    @property
    def goes_ahead(self) -> bool:
        return self.allowed and not self.done_already
