"""Listing runs, cancelling them, and lifting their holds."""

from backstay.control.paging import check_page_size
from backstay.control.stages import end_plans
from backstay.control.upkeep import apply_deadlines
from backstay.core.calls import UNSETTLED, Outcome
from backstay.core.errors import InvalidInput, Refused
from backstay.core.fence import how_to_settle
from backstay.core.record import Record
from backstay.core.runs import RunRow, RunStatus
from backstay.core.search import Search
from backstay.core.values import checked_reason, note, storable
from backstay.engine.catalog import find_release
from backstay.engine.operations import Context, Role, operation
from backstay.engine.runs import find_run
from backstay.store import events, intents, runs
from backstay.store import search as matches


class RunSummary(Record, frozen=True):
    id: str
    release: str
    status: RunStatus
    tenant: str | None
    turn: int
    blocked: str | None
    score: float | None
    created_at: float
    updated_at: float


def summarize(run: RunRow) -> RunSummary:
    """Without the holder's token, which is all that it takes to act as the run."""
    return RunSummary(*(getattr(run, name) for name in RunSummary.__struct_fields__))


@operation(Role.VIEWER)
def list_runs(
    context: Context,
    release: str | None = None,
    status: RunStatus | None = None,
    limit: int = 100,
    newest_first: bool = True,
    beyond: RunSummary | None = None,
    search: Search | None = None,
) -> list[RunSummary]:
    """A page of runs. `beyond` is the last of the page before."""
    check_page_size(limit)
    apply_deadlines(context)
    with context.read() as tx:
        last = (beyond.created_at, storable(beyond.id)) if beyond else None
        release = release and find_release(tx, release).id
        found = matches.of_runs(tx, release, status, search or Search(), limit, newest_first, last)
        return [summarize(run) for run in found]


@operation(Role.OPERATOR)
def cancel_runs(context: Context, ids: tuple[str, ...] = (), release: str | None = None, reason: str = "") -> list[str]:
    """Give up unfinished runs: those named, or all of a release's. Their effects stand."""
    if not ids and not release:
        raise InvalidInput("say which runs to cancel", hint="Give their ids, or --release R.")
    with context.write() as tx:
        cancelled = runs.unfinished_ids(tx, find_release(tx, release).id) if release else []
        for run_id in ids:
            status = find_run(tx, run_id).status
            if status == RunStatus.FINISHED:
                raise Refused(f"run {run_id} is finished", hint=f"`backstay effects --run {run_id}` lists what it did.")
            if status != RunStatus.CANCELLED:
                cancelled.append(run_id)
        chosen = set(cancelled)
        runs.set_status(tx, chosen, RunStatus.CANCELLED)
        plans = (intent for intent in intents.open_ones(tx) if intent.run in chosen)
        end_plans(tx, plans, Outcome.NOT_SENT, "its run was cancelled")
        if chosen:
            reason = note(reason)
            events.record(tx, "runs_cancelled", runs=list(ids), release=release, count=len(chosen), reason=reason)
        return sorted(chosen)


@operation(Role.OPERATOR)
def unblock_run(context: Context, run: str, reason: str) -> RunSummary:
    """Let a run that is held write again."""
    reason = checked_reason(reason)
    with context.write() as tx:
        row = find_run(tx, run)
        if row.blocked_by == "restore":
            for intent in intents.open_ones(tx, run):
                if intent.is_write and intent.outcome in UNSETTLED:
                    raise Refused(
                        f"effect {intent.id} of run {run} is {intent.outcome}",
                        hint=f"First {how_to_settle(intent.id)}.",
                    )
        if held_for := row.blocked:
            runs.update(tx, run, blocked=None, blocked_by=None)
            events.record(tx, "run_unblocked", run=run, held_for=held_for, reason=reason)
        return summarize(find_run(tx, run))
