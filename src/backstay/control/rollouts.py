"""Rollouts: the active release has code that some workers lack, so they go on under an outgoing one."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal

from backstay.control.labels import Labels, describe_labels, labels_of
from backstay.control.stages import drainable, supersede
from backstay.control.state_compat.survey import future_gaps
from backstay.core.checks import Check
from backstay.core.record import Record
from backstay.core.release import InFlight, Release
from backstay.core.snapshot import Stage
from backstay.core.wording import first_few, plural
from backstay.core.workers import WorkerRow, release_taken
from backstay.engine.catalog import Catalog
from backstay.store import agents, events, releases, runs, workers
from backstay.store.releases import ReleaseRow
from backstay.store.transaction import Transaction

RETURN_SECONDS = 5.0
"""After an outage every lease has lapsed. A silent worker gets this long to renew, once the store is seen to work."""
HANDOVER_SECONDS = 2.0
"""How long a rollback waits for the requests that `backstay exec --listen` has already passed to the old code."""
_STALLED_SECONDS = 600.0
_MOST_WORKERS_NAMED = 5

_Change = Literal["overdue", "done", "idle", "in use"]


class Rollout(Record, frozen=True):
    """How far a rollout has come."""

    release: str
    labels: Labels
    """Those of `release`, which say what to deploy."""
    outgoing: dict[str, list[str]]
    """By outgoing release, the names of the workers that still take work under it."""
    backwards: bool
    """`rollback --rolling` began it."""
    epoch: int
    since: float
    seconds_left: float
    moved: int
    """How many workers take work under `release`."""
    workers: int
    waits_for: str
    stalled: bool
    """It has taken ten minutes, or half of its time."""


def _workers_by_release(
    tx: Transaction, catalog: Catalog, target: str, live: Sequence[WorkerRow]
) -> dict[str | None, list[WorkerRow]]:
    """Groups workers by the release that each would take work under, were `target` active. None is for no release."""
    others = [release.id for release in catalog.snapshot(tx).serving if release.id != target]
    preferred = [catalog.release(tx, release) for release in (target, *others)]
    groups: dict[str | None, list[WorkerRow]] = {}
    for worker in live:
        groups.setdefault(release_taken(worker, preferred), []).append(worker)
    return groups


def still_needed(tx: Transaction, catalog: Catalog, target: str) -> dict[str, int]:
    """Returns the releases that workers who can't serve `target` would go on under, each with how many workers."""
    groups = _workers_by_release(tx, catalog, target, workers.live(tx))
    return {release: len(group) for release, group in groups.items() if release and release != target}


def behind_proxies(tx: Transaction, catalog: Catalog, target: str) -> list[str]:
    """Returns the releases that are needed only by workers under `backstay exec --listen`, were `target` active."""
    groups = _workers_by_release(tx, catalog, target, workers.live(tx))
    return [
        release
        for release, group in groups.items()
        if release and release != target and all(worker.attestation.behind_proxy for worker in group)
    ]


def phase_out(tx: Transaction, release: ReleaseRow, mode: InFlight, seconds: float) -> None:
    """Makes a live release outgoing. `mode` applies to the runs that it still has at the end."""
    deadline = release.drain_until or tx.now + seconds
    releases.update(tx, release.id, stage=Stage.OUTGOING, drain_until=deadline, scope=None, in_flight=mode)


def check_both_ways(name: str, first: Release, others: Sequence[Release]) -> Iterator[Check]:
    """Warns of what one of two releases that serve side by side may write, and the other can't read."""
    for other in others:
        for writer, reader in ((first, other), (other, first)):
            fix = f"To avoid that, first ship a release like {reader.id} that reads it, or use sticky sessions."
            for gap in future_gaps(writer, reader):
                yield Check(name, "warning", f"{gap}; a worker of {reader.id} will refuse such a run", fix)


def what_to_deploy(release: str, labels: Labels) -> str:
    """Returns words that follow "deploy"."""
    return describe_labels(labels) or f"its files, which `backstay release checkout {release} DIR` writes"


def due_changes(tx: Transaction, catalog: Catalog) -> list[tuple[ReleaseRow, _Change]]:
    """Returns what time and the workers' leases have brought about for each outgoing release."""
    outgoing = (row for row in releases.live(tx) if row.stage == Stage.OUTGOING)
    return [(row, change) for row in outgoing if (change := _due_change(tx, catalog, row))]


def _due_change(tx: Transaction, catalog: Catalog, row: ReleaseRow) -> _Change | None:
    if (row.drain_until or 0) <= tx.now:
        return "overdue"
    # Each renewal of a lease asks this, so the usual answer needs no attestation.
    lease_end = workers.last_lease_end(tx, row.id)
    if (lease_end or 0) > tx.now or _is_needed(tx, catalog, row):
        return None if row.idle_since is None else "in use"
    if lease_end is None:
        return "done"
    if row.idle_since is None or row.idle_since < lease_end:
        return "idle"
    return "done" if tx.now - row.idle_since >= RETURN_SECONDS else None


def _is_needed(tx: Transaction, catalog: Catalog, row: ReleaseRow) -> bool:
    """Returns whether an outgoing release must go on serving.

    With no worker on another release, the old ones may only be restarting, or between jobs.
    """
    active = catalog.snapshot(tx).serving[0].id
    taken = _workers_by_release(tx, catalog, active, workers.live(tx)).keys() - {None}
    return row.id in taken or not taken or bool(runs_to_drain(tx, row))


def runs_to_drain(tx: Transaction, row: ReleaseRow) -> int:
    """Returns how many unfinished runs an outgoing release has to finish before it is retired."""
    return drainable(runs.count_unfinished(tx).get(row.id, {})) if row.in_flight == "drain" else 0


def apply_changes(tx: Transaction, changes: list[tuple[ReleaseRow, _Change]]) -> None:
    """Supersedes each outgoing release that is done or overdue."""
    for row, change in changes:
        if change in ("idle", "in use"):
            releases.update(tx, row.id, idle_since=tx.now if change == "idle" else None)
            continue
        epoch = agents.raise_epoch(tx)
        moved = supersede(tx, row, "cancel" if row.in_flight == "cancel" else "replan", 0)
        reason = "its last worker has gone" if change == "done" else "its rollout ran out of time"
        events.record(tx, "retired", release=row.id, epoch=epoch, reason=reason, runs=moved)


def report_on_rollout(tx: Transaction, catalog: Catalog, live: Sequence[WorkerRow]) -> Rollout | None:
    """Returns the rollout that is under way, if there is one."""
    rows = [row for row in releases.live(tx) if row.stage == Stage.OUTGOING]
    if not rows:
        return None
    # No canary starts during a rollout, so the last such event began it.
    began = events.of_agent(tx, ("promoted", "rolled_back"))[-1]
    release, since = began.facts["release"], began.facts["store_time"]
    groups = _workers_by_release(tx, catalog, release, live)
    outgoing = {row.id: [worker.name for worker in groups.get(row.id, [])] for row in rows}
    left = max(min(row.drain_until or 0 for row in rows) - tx.now, 0)
    moved = len(groups.get(release, []))
    return Rollout(
        release=release,
        labels=labels_of(tx, release),
        outgoing=outgoing,
        backwards=began.kind == "rolled_back",
        epoch=began.facts["epoch"],
        since=since,
        seconds_left=left,
        moved=moved,
        workers=len(live),
        waits_for="; ".join(_waits_for(tx, row, outgoing[row.id], release, moved) for row in rows),
        stalled=tx.now - since >= min(_STALLED_SECONDS, left),
    )


def _waits_for(tx: Transaction, row: ReleaseRow, names: list[str], release: str, moved: int) -> str:
    if names:
        hosts = [name if count == 1 else f"{count} on {name}" for name, count in sorted(Counter(names).items())]
        return f"{plural(len(names), 'worker')} of {row.id} to stop ({first_few(hosts, _MOST_WORKERS_NAMED)})"
    if not moved:
        return f"a worker of {release} to start"
    if count := runs_to_drain(tx, row):
        return f"{plural(count, 'run')} of {row.id} to drain, with no worker that can serve it"
    return f"a few seconds, in case a worker of {row.id} comes back"


def refused_runs(tx: Transaction) -> dict[str, int]:
    """Returns, by release, how many runs have had a turn refused since the active release became active."""
    active = next((row for row in releases.live(tx) if row.stage == Stage.ACTIVE), None)
    return runs.count_refused(tx, active.activated_at_epoch or 0) if active else {}
