"""One run's story: its turns, their calls, and what people did about it."""

from itertools import groupby

from backstay.control.paging import check_page_size
from backstay.control.runs import RunSummary, summarize
from backstay.control.upkeep import apply_deadlines
from backstay.core.calls import Effect
from backstay.core.events import Event
from backstay.core.record import Record
from backstay.core.runs import TurnFailure
from backstay.engine.effects import effects_of
from backstay.engine.operations import Context, Role, operation
from backstay.engine.runs import find_run
from backstay.store import events, search

_FAILURES: dict[TurnFailure, str] = {
    "code": "refused: the worker had other code",
    "load": "refused: the worker could not load the release",
    "state": "refused: the release could not read the run's state or payload",
    "turn": "refused: the worker could not serve the release of its unfinished turn",
}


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
