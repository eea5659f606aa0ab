"""Defines a rollback's request and plan, and chooses its target."""

import math
from typing import Literal

from backstay.control.deadlines import apply_deadlines
from backstay.control.evals import KNOWN_GOOD_PARTS, known_good
from backstay.control.state_compat.survey import RecordGroup
from backstay.core.calls import Effect
from backstay.core.checks import Check, apply_waivers, check_waivable
from backstay.core.errors import Refused
from backstay.core.record import Record
from backstay.core.release import InFlight
from backstay.core.runs import RunStatus
from backstay.core.snapshot import Stage
from backstay.engine.catalog import Catalog, find_release
from backstay.engine.operations import Context, Role, operation
from backstay.store import events, releases
from backstay.store.releases import ReleaseRow
from backstay.store.transaction import Transaction

MayRun = Literal["everything", "readers", "nothing"]
"""How much of the target's code this process may run. For the rest, the rehearsal on record counts.

A server may run `readers`, which include bridges. It has none of the workers' state, so a check of that state there
would replace a real result with none.
"""
SAME_INCIDENT_SECONDS = 300
"""For this long after someone else's rollback, one that names no target may well mean that same rollback."""


class RollbackRequest(Record, frozen=True):
    """What an operator, or policy, asks of a rollback."""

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
    automatic_for: str | None = None
    """The release that policy is rolling back by itself. With no person to read warnings, more is refused."""


class TargetChoice(Record, frozen=True):
    """The release that a rollback goes to, and what was serving when it was chosen."""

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
    """What a rollback does to a release's unfinished runs of one status."""

    release: str
    status: RunStatus
    count: int
    becomes: Literal["replanned", "drained", "cancelled", "parked"]


class WorkerFit(Record, frozen=True):
    """Whether one live worker can serve the target."""

    id: str
    name: str
    problems: dict[str, str]
    """By component. Empty if it can serve the target."""
    supervised: bool = False
    """It runs under `backstay exec`, which replaces it with no deploy."""


class StandingEffects(Record, frozen=True):
    """One tool's effects under a revoked release, which a rollback doesn't undo."""

    release: str
    tool: str
    count: int
    reversible: bool
    owner: str | None


class RollbackPlan(Record, frozen=True):
    """What a rollback would do, or what it did."""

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
        """Whether it is allowed, and nobody has made it already."""
        return self.allowed and not self.done_already


@operation(Role.VIEWER)
def choose_target(context: Context, request: RollbackRequest, asked_ago: float = 0) -> TargetChoice:
    """The release that a rollback goes to. `asked_ago` is how many seconds ago the operator asked for it."""
    check_waivable(request.waive, KNOWN_GOOD_PARTS)
    apply_deadlines(context)
    with context.read() as tx:
        stages = {row.stage: row.id for row in releases.live(tx)}
        serving = _serving(tx)
        row = find_release(tx, request.release) if request.release else _end_of_trial(tx)
        if row and request.rolling and _is_rolling_back_to(tx, row):
            return TargetChoice(row.id, serving, done_already="a rolling rollback to it is under way")
        if row:
            return TargetChoice(row.id, serving, unvalidated=row.activated_at_epoch is None)
        ago, who = _last_rollback(tx)
        said = f"{who} rolled back to {stages.get(Stage.ACTIVE)} {ago:.0f} s ago"
        if ago < asked_ago:
            return TargetChoice(stages[Stage.ACTIVE], serving, done_already=said)
        target, passed_over = _latest_good(tx, context.catalog, request)
        if ago < SAME_INCIDENT_SECONDS and who != context.actor:
            raise Refused(
                f"{said}, so this would go back a second step, to {target}. Nothing changed",
                hint=f"If that is what you want, name it: `backstay rollback {target} --reason TEXT`.",
            )
        return TargetChoice(target, serving, passed_over)


def _end_of_trial(tx: Transaction) -> ReleaseRow | None:
    """Returns the release that is left if the canary or the rollout is ended, if there is one.

    A rolling rollback is ended by finishing it at once.
    """
    live = releases.live(tx)
    active = next((row for row in live if row.stage == Stage.ACTIVE), None)
    if any(row.stage == Stage.CANARY for row in live):
        return active
    if not any(row.stage == Stage.OUTGOING for row in live):
        return None
    if events.of_agent(tx, ("promoted", "rolled_back"))[-1].kind == "rolled_back":
        return active
    return next((row for row in earlier_releases(tx) if row.stage == Stage.OUTGOING and not row.revoked), None)


def _is_rolling_back_to(tx: Transaction, target: ReleaseRow) -> bool:
    others = [row for row in releases.live(tx) if row.id != target.id]
    is_rolling = bool(others) and all(row.stage == Stage.OUTGOING and row.revoked for row in others)
    return target.stage == Stage.ACTIVE and is_rolling


def _latest_good(tx: Transaction, catalog: Catalog, request: RollbackRequest) -> tuple[str, list[str]]:
    """Returns the latest known-good release, and the later ones that it passed over with why."""
    earlier = earlier_releases(tx)
    if not earlier:
        raise Refused("no earlier release was ever active", hint="`backstay halt --reason TEXT` stops all writes.")
    passed_over: list[str] = []
    for row in earlier:
        checks = apply_waivers(known_good(tx, catalog, row), request.waive, KNOWN_GOOD_PARTS)
        if not (gaps := [check.detail for check in checks if check.blocks]):
            return row.id, passed_over
        passed_over.append(f"{row.id}: {'; '.join(gaps)}")
    # None is known-good. The refusal names the likeliest: the latest that nobody has rolled back from.
    for row in earlier:
        if not row.revoked:
            return row.id, []
    # Every earlier release was rolled back from, so a waiver would lead back to the cause of an incident.
    last = events.of_agent(tx, ("promoted", "rolled_back"))[-1]
    if last.kind == "rolled_back":
        raise Refused(
            f"already rolled back to {last.facts['release']}, by {last.actor}, and no earlier release is known-good",
            hint=f"`backstay compensate --release {last.facts['revoked'][-1]}` shows what still stands. "
            "`backstay halt --reason TEXT` stops all writes.",
        )
    raise Refused(
        f"no earlier release is known-good: {'; '.join(passed_over[:5])}",
        hint="`backstay halt --reason TEXT` stops all writes. To return to one anyway, add --waive revoked.",
    )


def earlier_releases(tx: Transaction) -> list[ReleaseRow]:
    """Returns the releases that were once active, the latest first."""
    earlier = [row for row in releases.every(tx) if row.activated_at_epoch and row.stage != Stage.ACTIVE]
    return sorted(earlier, key=lambda row: -(row.activated_at_epoch or 0))


def already_done(tx: Transaction, choice: TargetChoice) -> str | None:
    """Returns why nothing is left to roll back, if so. Refuses if the releases changed otherwise since the choice."""
    serving = _serving(tx)
    only_the_target = serving == [f"{choice.target} {Stage.ACTIVE}"]
    # A rollout ends by itself when its last old worker goes, and that is no reason to keep a bad release.
    lasting = [each for each in choice.serving if each in serving or not each.endswith(Stage.OUTGOING)]
    if serving != lasting and not only_the_target:
        raise Refused(
            f"someone changed the releases meanwhile, to {', '.join(serving)}, so nothing was rolled back",
            hint="Look at `backstay status`, and roll back again if it is still needed.",
        )
    nothing_to_revoke = only_the_target and (serving != choice.serving or len(releases.live(tx)) == 1)
    return choice.done_already or ("no other release takes new work" if nothing_to_revoke else None)


def _serving(tx: Transaction) -> list[str]:
    return [f"{row.id} {row.stage}" for row in releases.live(tx) if row.stage != Stage.DRAINING]


def _last_rollback(tx: Transaction) -> tuple[float, str | None]:
    """Returns how many seconds ago the last rollback was made, and by whom, unless a promotion has followed it."""
    for last in events.of_agent(tx, ("promoted", "rolled_back"))[-1:]:
        if last.kind == "rolled_back":
            return max(tx.now - last.facts["store_time"], 0), last.actor
    return math.inf, None
