"""Applies what time alone brings about: overdue answers, the ends of drains and rollouts, and dead workers' drift."""

from contextlib import suppress

from backstay.control import rollouts
from backstay.control.stages import drainable, supersede
from backstay.core.errors import StoreUnavailable
from backstay.core.snapshot import Stage
from backstay.engine.drift import abandoned, end_abandoned
from backstay.engine.operations import Context
from backstay.engine.settlement import expire_overdue
from backstay.store import agents, events, intents, releases, runs
from backstay.store.releases import ReleaseRow
from backstay.store.transaction import Transaction

SYSTEM_ACTOR = "backstay"


def apply_deadlines(context: Context) -> None:
    """Applies every deadline that has passed, and takes the write lock only if one has.

    Each operation that shows state calls this first, so no daemon is needed.
    """
    with context.read() as tx:
        if not (intents.overdue(tx) or _ended_drains(tx) or abandoned(tx) or rollouts.due_changes(tx, context.catalog)):
            return
    # A store that can be read but not written must still answer questions.
    with suppress(StoreUnavailable), context.write(SYSTEM_ACTOR) as tx:
        for intent in intents.overdue(tx):
            expire_overdue(tx, intent)
        rollouts.apply_changes(tx, rollouts.due_changes(tx, context.catalog))
        end_abandoned(tx)
        for release in _ended_drains(tx):
            epoch = agents.raise_epoch(tx)
            replanned = supersede(tx, release, "replan", 0)
            reason = "its drain ran out of time" if replanned else "its drain is done"
            events.record(tx, "retired", release=release.id, epoch=epoch, reason=reason, runs=replanned)


def _ended_drains(tx: Transaction) -> list[ReleaseRow]:
    draining = [release for release in releases.live(tx) if release.stage == Stage.DRAINING]
    counts = runs.count_unfinished(tx) if draining else {}
    return [
        release
        for release in draining
        if (release.drain_until or 0) <= tx.now or not drainable(counts.get(release.id, {}))
    ]
