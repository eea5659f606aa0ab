"""Setting runs aside with their state and payload, and bringing them back."""

from collections.abc import Collection

from backstay.control.takeover.survey import Survey, audit
from backstay.core.errors import InvalidInput, Refused
from backstay.core.record import Record
from backstay.core.release import Release
from backstay.core.runs import Place, RunRow, RunStatus
from backstay.core.snapshot import Snapshot
from backstay.core.values import checked_reason, note, storable
from backstay.engine.catalog import Catalog
from backstay.engine.handover import Handover
from backstay.engine.operations import Context, Role, operation
from backstay.engine.readers import unreadable
from backstay.engine.runs import find_run, find_runs
from backstay.store import agents, events, runs
from backstay.store.transaction import Transaction

_UNPARKED_AT_ONCE = 500
_PARKED_AT_ONCE = 5000
_MOST_NAMED = 20


class Parked(Record, frozen=True):
    count: int


class Unparked(Record, frozen=True):
    runs: list[str]
    refused: dict[str, str]
    """The runs that stay parked, each with why."""
    hint: str | None
    after: str | None
    """With no ids given, pass it back for the next batch, if there is one."""


def park(tx: Transaction, ids: Collection[str], reason: str) -> int:
    parked = runs.park(tx, sorted(ids))
    if parked:
        events.record(tx, "runs_parked", runs=parked[:_MOST_NAMED], count=len(parked), reason=reason)
    return len(parked)


def park_unreadable(tx: Transaction, catalog: Catalog, active: Release) -> int:
    """Before a canary is ended: its unfinished runs that the active release is known not to read."""
    unreadable_runs = Survey(catalog, active, "replan").look(tx).runs(["unreadable"], finished=False)
    return park(tx, unreadable_runs, f"{active.id} can't read them")


def park_in_batches(context: Context, ids: Collection[str], reason: str) -> int:
    """Workers get the lock in between."""
    ordered, count = sorted(ids), 0
    for start in range(0, len(ordered), _PARKED_AT_ONCE):
        with context.write() as tx:
            count += park(tx, ordered[start : start + _PARKED_AT_ONCE], reason)
    return count


@operation(Role.OPERATOR)
def park_runs(context: Context, reason: str, ids: tuple[str, ...] = (), unreadable_by: str | None = None) -> Parked:
    """Set runs aside with their state and payload: those named, or all that a release can't read."""
    reason = checked_reason(reason)
    if not ids and not unreadable_by:
        raise InvalidInput("say which runs to park", hint="Give their ids, or --unreadable-by R.")
    with context.read() as tx:
        chosen = {find_run(tx, run_id).id for run_id in ids}
        if unreadable_by:
            survey = audit(tx, context.catalog, context.catalog.release(tx, unreadable_by))
            chosen |= survey.runs(["unreadable"])
    return Parked(park_in_batches(context, chosen, reason))


@operation(Role.OPERATOR)
def unpark_runs(context: Context, ids: tuple[str, ...] = (), reason: str = "", after: str = "") -> Unparked:
    """Bring back the parked runs that their release can now read: those named, or else the next batch of all."""
    with context.write() as tx:
        chosen = list(dict.fromkeys(ids)) or runs.parked_ids(tx, storable(after), _UNPARKED_AT_ONCE)
        back, refused, hint = [], {}, None
        snapshot = context.catalog.snapshot(tx)
        for run in find_runs(tx, chosen):
            if run.status != RunStatus.PARKED:
                raise Refused(f"run {run.id} is {run.status}, not PARKED", hint="`backstay runs list --status PARKED`.")
            try:
                _check_readable(tx, context.catalog, snapshot, run)
            except Refused as refusal:
                refused[run.id], hint = refusal.message, hint or refusal.hint
            else:
                back.append(run.id)
        if back:
            runs.unpark(tx, back)
            agents.update(tx, queued_at_most=agents.get(tx).queued_at_most + len(back))
            events.record(tx, "runs_unparked", runs=back[:_MOST_NAMED], count=len(back), reason=note(reason) or None)
        has_more = not ids and len(chosen) == _UNPARKED_AT_ONCE
        return Unparked(back, refused, hint, chosen[-1] if has_more else None)


def _check_readable(tx: Transaction, catalog: Catalog, snapshot: Snapshot, run: RunRow) -> None:
    stays = any(live and live.id == run.release for live in (snapshot.active, snapshot.canary))
    release = catalog.release(tx, run.release if stays else snapshot.route(run.id, run.tenant, Place()).id)
    if rejected := Handover(tx, catalog, run, release).rejected:
        record, problem = rejected[0]
        raise unreadable(record, release.id, problem)
