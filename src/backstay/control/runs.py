"""Lists and shows runs, and lets an operator cancel, unblock, park and unpark them."""

from collections.abc import Collection
from itertools import groupby

from backstay.control.deadlines import apply_deadlines
from backstay.control.paging import check_page_size
from backstay.control.stages import end_plans
from backstay.control.state_compat.survey import Survey, audit
from backstay.core.calls import UNSETTLED, Effect, Outcome
from backstay.core.errors import InvalidInput, Refused
from backstay.core.events import Event, Search
from backstay.core.fence import how_to_settle
from backstay.core.record import Record
from backstay.core.release import Release
from backstay.core.runs import Place, RunRow, RunStatus, TurnFailure
from backstay.core.snapshot import Snapshot
from backstay.core.values import checked_reason, note, storable
from backstay.engine.catalog import Catalog, find_release
from backstay.engine.effects import effects_of
from backstay.engine.operations import Context, Role, operation
from backstay.engine.readers import unreadable
from backstay.engine.runs import RunRecords, find_run, find_runs
from backstay.store import agents, events, intents, runs, search
from backstay.store import search as matches
from backstay.store.transaction import Transaction

_FAILURES: dict[TurnFailure, str] = {
    "code": "refused: the worker had other code",
    "load": "refused: the worker could not load the release",
    "state": "refused: the release could not read the run's state or payload",
    "turn": "refused: the worker could not serve the release of its unfinished turn",
}
_UNPARKED_AT_ONCE = 500
_PARKED_AT_ONCE = 5000
_MOST_NAMED = 20


class RunSummary(Record, frozen=True):
    """A run as operators see it."""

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
    """Returns a run without its holder's token, which is all that it takes to act as the run."""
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
def unblock_run(context: Context, run: str, reason: str, shown: str | None = None) -> RunSummary:
    """Let a run that is held write again. Given the hold's reason as `shown`, it lifts no other hold."""
    reason = checked_reason(reason)
    with context.write() as tx:
        row = find_run(tx, run)
        if shown is not None and row.blocked is None:
            raise Refused("this run is no longer held")
        # A form may change the whitespace of the text that it sends back.
        if shown is not None and shown.split() != (row.blocked or "").split():
            raise Refused("this run is now held for another reason, so nothing was done", hint="Read that first.")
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


class Turn(Record, frozen=True):
    """The calls of one turn under one release. A turn that was replanned appears once for each release."""

    number: int
    """The first is 1."""
    release: str
    calls: list[Effect]


class FailedTurns(Record, frozen=True):
    """Turns of a run that were refused for one cause under one release."""

    release: str
    problem: str
    count: int
    last_at: float


class RunDetail(Record, frozen=True):
    """A run, with a page of its calls."""

    run: RunSummary
    turns: list[Turn]
    """Oldest first. A turn that made no call is left out."""
    reads: list[str]
    """The ids of the calls that are reads."""
    earlier: str | None
    """If it has earlier calls, the `before` that gives them."""
    failed_turns: list[FailedTurns]
    actions: list[Event]
    """Each time that an operator cancelled, parked, brought back or unblocked it by name."""


@operation(Role.VIEWER)
def show_run(context: Context, run: str, limit: int = 200, before: str | None = None) -> RunDetail:
    """A run's turns, with its latest reads and writes, or those before the call `before`."""
    check_page_size(limit)
    apply_deadlines(context)
    with context.read() as tx:
        row = find_run(tx, run)
        latest = search.calls_of_run(tx, row.id, limit + 1, before)
        rows = latest[:limit][::-1]
        calls = zip(rows, effects_of(tx, context.catalog, rows), strict=True)
        turns = groupby(calls, key=lambda call: (call[0].turn, call[0].release))
        actions = events.of_agent(tx, ("runs_cancelled", "runs_parked", "runs_unparked", "run_unblocked"))
        return RunDetail(
            run=summarize(row),
            turns=[Turn(turn + 1, release, [effect for _, effect in group]) for (turn, release), group in turns],
            reads=[call.id for call in rows if not call.is_write],
            earlier=rows[0].id if len(latest) > limit else None,
            failed_turns=[
                FailedTurns(release, _FAILURES[cause], count, at)
                for release, cause, count, at in search.failed_turns_of_run(tx, row.id)
            ],
            actions=[each for each in actions if row.id in (each.facts.get("run"), *each.facts.get("runs", ()))],
        )


class Parked(Record, frozen=True):
    """How many runs were set aside."""

    count: int


class Unparked(Record, frozen=True):
    """Which parked runs were brought back."""

    runs: list[str]
    refused: dict[str, str]
    """The runs that stay parked, each with why."""
    hint: str | None
    after: str | None
    """With no ids given, pass it back for the next batch, if there is one."""


def park(tx: Transaction, ids: Collection[str], reason: str) -> int:
    """Sets runs aside on the record, and returns how many."""
    parked = runs.park(tx, sorted(ids))
    if parked:
        events.record(tx, "runs_parked", runs=parked[:_MOST_NAMED], count=len(parked), reason=reason)
    return len(parked)


def park_unreadable(tx: Transaction, catalog: Catalog, active: Release) -> int:
    """Parks the unfinished runs that the active release is known not to read. Call it before ending a canary."""
    unreadable_runs = Survey(catalog, active, "replan").look(tx).runs(["unreadable"], finished=False)
    return park(tx, unreadable_runs, f"{active.id} can't read them")


def park_in_batches(context: Context, ids: Collection[str], reason: str) -> int:
    """Parks runs in several transactions, so that workers get the lock in between."""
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
    if rejected := RunRecords(tx, catalog, run, release).rejected:
        record, problem = rejected[0]
        raise unreadable(record, release.id, problem)
