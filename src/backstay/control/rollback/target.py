"""Choosing the release that a rollback goes to, and noticing that someone has just rolled back."""

import math

from backstay.control.known_good import KNOWN_GOOD_PARTS, known_good
from backstay.control.rollback.plan import RollbackRequest, TargetChoice
from backstay.control.upkeep import apply_deadlines
from backstay.core.checks import apply_waivers, check_waivable
from backstay.core.errors import Refused
from backstay.core.snapshot import Stage
from backstay.engine.catalog import Catalog, find_release
from backstay.engine.operations import Context, Role, operation
from backstay.store import events, releases
from backstay.store.releases import ReleaseRow
from backstay.store.transaction import Transaction

SAME_INCIDENT_SECONDS = 300
"""For this long after someone else's rollback, one that names no target may well mean that same rollback."""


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
    """With the later releases that it passed over, and why."""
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
    """Those that were once active, the latest first."""
    earlier = [row for row in releases.every(tx) if row.activated_at_epoch and row.stage != Stage.ACTIVE]
    return sorted(earlier, key=lambda row: -(row.activated_at_epoch or 0))


def already_done(tx: Transaction, choice: TargetChoice) -> str | None:
    """Why nothing is left to roll back. Refuses if things have moved on in another way since the target was chosen."""
    serving = _serving(tx)
    only_the_target = serving == [f"{choice.target} {Stage.ACTIVE}"]
    has_changed = serving != choice.serving
    if has_changed and not only_the_target:
        raise Refused(
            f"someone changed the releases meanwhile, to {', '.join(serving)}, so nothing was rolled back",
            hint="Look at `backstay status`, and roll back again if it is still needed.",
        )
    nothing_to_revoke = only_the_target and len(releases.live(tx)) == 1
    return choice.done_already or ("no other release takes new work" if has_changed or nothing_to_revoke else None)


def _serving(tx: Transaction) -> list[str]:
    return [f"{row.id} {row.stage}" for row in releases.live(tx) if row.stage != Stage.DRAINING]


def _last_rollback(tx: Transaction) -> tuple[float, str | None]:
    """How many seconds ago it was made, and by whom. One that a promotion has followed doesn't count."""
    for last in events.of_agent(tx, ("promoted", "rolled_back"))[-1:]:
        if last.kind == "rolled_back":
            return max(tx.now - last.facts["store_time"], 0), last.actor
    return math.inf, None
