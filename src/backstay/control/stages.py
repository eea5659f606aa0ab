"""Moves releases between stages, with their runs and unsent calls. The caller of a helper here raises the epoch."""

from collections.abc import Iterable

from backstay.core.calls import PENDING, UNSETTLED, Effect, IntentRow, Outcome
from backstay.core.errors import Refused
from backstay.core.record import Record
from backstay.core.release import InFlight
from backstay.core.runs import RunStatus
from backstay.core.snapshot import Stage
from backstay.core.values import note
from backstay.engine.catalog import Catalog, find_release
from backstay.engine.effects import effects_of
from backstay.engine.operations import Context, Role, operation
from backstay.engine.settlement import withdraw
from backstay.store import agents, events, intents, releases, runs
from backstay.store.releases import ReleaseRow
from backstay.store.transaction import Transaction


def make_live(tx: Transaction, release: ReleaseRow, stage: Stage, epoch: int, scope: str | None = None) -> None:
    """Makes a release active or the canary, and clears its mark of having been rolled back from."""
    was_live = release.stage not in (Stage.CANDIDATE, Stage.RETIRED)
    releases.update(
        tx,
        release.id,
        stage=stage,
        live_since=release.live_since if was_live else epoch,
        activated_at_epoch=epoch if stage == Stage.ACTIVE else release.activated_at_epoch,
        revoked=False,
        drain_until=None,
        scope=scope,
        idle_since=None,
    )


def supersede(tx: Transaction, release: ReleaseRow, mode: InFlight, drain_seconds: float) -> int:
    """Takes a live release out of service, and returns how many unfinished runs that touched."""
    if mode == "drain":
        deadline = release.drain_until or tx.now + drain_seconds
        releases.update(tx, release.id, stage=Stage.DRAINING, drain_until=deadline, scope=None)
        return drainable(runs.count_unfinished(tx).get(release.id, {}))
    releases.update(tx, release.id, stage=Stage.RETIRED, live_since=None, drain_until=None, scope=None)
    moved = runs.move_unfinished(tx, release.id, RunStatus.CANCELLED if mode == "cancel" else RunStatus.REPLAN_REQUIRED)
    plans = (intent for intent in intents.open_ones(tx) if intent.release == release.id)
    end_plans(tx, plans, Outcome.STALE, f"{release.id} was superseded")
    return moved


def drainable(counts: dict[RunStatus, int]) -> int:
    """Returns how many of a release's unfinished runs it would still serve while it drains."""
    return sum(count for status, count in counts.items() if status not in (RunStatus.REPLAN_REQUIRED, RunStatus.PARKED))


def end_plans(tx: Transaction, among: Iterable[IntentRow], outcome: Outcome, reason: str) -> set[str]:
    """Ends those that are pending, and returns their runs."""
    plans = [intent for intent in among if intent.outcome in PENDING]
    for plan in plans:
        withdraw(tx, plan, outcome, reason)
    return {plan.run for plan in plans if plan.run}


def on_the_wire(tx: Transaction, catalog: Catalog) -> list[Effect]:
    """Returns the writes that were cleared and whose tool has not returned. No command can call them back."""
    rows = [
        intent
        for intent in intents.open_ones(tx)
        if intent.is_write and intent.outcome in UNSETTLED and intent.under_way
    ]
    return effects_of(tx, catalog, rows)


class RetiredRelease(Record, frozen=True):
    """What retiring a release did."""

    release: str
    replanned: int
    on_the_wire: list[Effect]


@operation(Role.OPERATOR)
def retire(context: Context, release: str, reason: str = "") -> RetiredRelease:
    """Take a release out of use. Its unfinished runs are replanned."""
    with context.write() as tx:
        row = find_release(tx, release)
        if row.stage == Stage.ACTIVE:
            raise Refused(
                f"{row.id} is active",
                hint="Promote another release, `backstay rollback`, or stop all writes with `backstay halt`.",
            )
        replanned = 0
        if row.stage != Stage.RETIRED:
            epoch = agents.raise_epoch(tx)
            replanned = supersede(tx, row, "replan", 0)
            reason = note(reason)
            events.record(tx, "retired", release=row.id, epoch=epoch, reason=reason or None, runs=replanned)
        sent = [effect for effect in on_the_wire(tx, context.catalog) if effect.release == row.id]
        return RetiredRelease(row.id, replanned, sent)
