"""Adds new calls and turns to the totals of health.

It runs apart from calls: with a worker's lease, in `watch`, and before anyone reads the totals. A page is worked out
in a read, and stored only if nobody else has stored one meanwhile, so each call is counted exactly once.
"""

import math
import time
from contextlib import suppress

from backstay.core.calls import Outcome, RefusalCode
from backstay.core.errors import StoreUnavailable
from backstay.core.health import Counts, RunHealth, add, contribution, count_turn, duration_bin, slice_start
from backstay.core.runs import RunStatus
from backstay.core.values import decode
from backstay.engine.operations import Context
from backstay.store import health
from backstay.store.health import ChangedRun, EndedCalls, SliceKey
from backstay.store.transaction import Transaction

_EVENTS_PER_PAGE = 4000
_RUNS_PER_PAGE = 500
_LARGEST_AMOUNT = 1e18
_NOT_THE_RELEASES_DOING = frozenset(
    {
        RefusalCode.HALTED,
        RefusalCode.DRIFT,
        RefusalCode.RESTORED,
        RefusalCode.SUPERSEDED,
        RefusalCode.DISPLACED,
        RefusalCode.RUN_REFUSED,
        RefusalCode.STUTTER,
    }
)
_ENDED = (RunStatus.FINISHED, RunStatus.INTERRUPTED, RunStatus.WAITING)


def count_new(context: Context, seconds: float = math.inf, *, unless_within: float = 0) -> bool:
    """Counts what is new, for about `seconds` at most. Returns whether it has counted everything.

    It does nothing if someone caught up less than `unless_within` seconds ago.
    """
    stop_at = time.monotonic() + seconds
    with context.read() as tx:
        done = health.progress(tx)
        if not done.is_behind:
            is_recent = 0 <= tx.now - done.counted_at < unless_within
            if is_recent or not (health.has_events_after(tx, done.last_event) or health.changed_runs(tx, 1)):
                return True
    # A store that can be read but not written must still answer questions.
    with suppress(StoreUnavailable):
        last = context.store.last_settled_event(context.agent)
        while not _count_page(context, last):
            if time.monotonic() >= stop_at:
                return False
        return True
    return False


def _count_page(context: Context, last: int) -> bool:
    with context.read() as tx:
        done = health.progress(tx)
        until = max(min(done.last_event + _EVENTS_PER_PAGE, last), done.last_event)
        calls = health.ended_calls(tx, done.last_event, until) if until > done.last_event else []
        runs = health.changed_runs(tx, _RUNS_PER_PAGE)
        page = _Page(health.of_runs(tx, {each.run for each in calls} | {run.id for run in runs}), tx.now)
    for each in calls:
        page.add_calls(each)
    for run in runs:
        page.add_run(run)
    changes = page.changes()
    is_behind = until < last or len(runs) == _RUNS_PER_PAGE
    with context.write() as tx:
        if health.progress(tx).version != done.version:
            return False
        health.mark_counted(tx, runs)
        health.put_runs(tx, page.changed)
        _add_to_totals(tx, changes)
        health.set_progress(tx, done.version + 1, until, is_behind=is_behind)
    return not is_behind


def _add_to_totals(tx: Transaction, changes: dict[SliceKey, Counts]) -> None:
    """Adds changes to the stored totals, and merges the slices that have grown old into wider ones."""
    starts = {key.at for key in changes} | {at for at in health.slice_starts(tx) if at != slice_start(at, tx.now)}
    starts |= {slice_start(at, tx.now) for at in starts}
    totals: dict[SliceKey, Counts] = {}
    for key, counts in (*health.slices_at(tx, starts).items(), *changes.items()):
        add(totals.setdefault(key._replace(at=slice_start(key.at, tx.now)), {}), counts)
    health.replace_slices(tx, starts, totals)


class _Page:
    """What some calls and runs change."""

    def __init__(self, runs: dict[str, dict[str, RunHealth]], now: float) -> None:
        self.changed: dict[tuple[str, str], RunHealth] = {}
        self._runs = runs
        self._now = now
        self._totals: dict[SliceKey, Counts] = {}

    def add_calls(self, calls: EndedCalls) -> None:
        at, count, tool = calls.minute * 60, calls.calls, calls.tool
        outcome = "failed" if calls.outcome == Outcome.NOT_SENT else calls.outcome.lower()
        of_run: Counts = {}
        of_time: Counts = {f"{outcome}_calls:{tool}": count}
        if calls.refusal is None:
            of_run["calls"] = count
            of_time |= {f"timed_calls:{tool}": calls.timed, f"call_seconds:{tool}": calls.seconds}
        elif decode(calls.refusal).get("code") not in _NOT_THE_RELEASES_DOING:
            of_run |= {"calls": count, "blocked_calls": count}
        if outcome in ("failed", "unknown"):
            of_run["failed_calls" if outcome == "failed" else "unknown"] = count
        if outcome in ("succeeded", "unknown"):
            if calls.is_write:
                of_run |= {"writes": count, f"writes:{tool}": count}
                of_time[f"sent_writes:{tool}"] = count
            for name, amount in decode(calls.amounts or "{}").items():
                spent = count * min(float(amount), _LARGEST_AMOUNT)
                of_run |= {f"amount:{tool}.{name}": spent, f"given:{tool}.{name}": count}
        add(self._slice(at, calls.release, 0), of_time)
        add(self._run(calls.run, calls.release, calls.epoch, at).counts, of_run)

    def add_run(self, run: ChangedRun) -> None:
        turn_ends, known = run.turn_ends, self._runs.get(run.id, {})
        # A prune removes what was counted of a run, so its turns up to then must not be counted again.
        pruned = 0 if run.pruned_turn is None else run.pruned_turn + 1
        if run.status == RunStatus.QUEUED or (run.turn < pruned and not turn_ends):
            return
        at = self._now if known or pruned else run.created_at
        for turn in turn_ends:
            record = self._run(run.id, turn.release, turn.epoch, at)
            count_turn(record.counts, turn)
            if turn.seconds is not None:
                add(self._slice(record.at, turn.release, record.epoch), {duration_bin(turn.seconds): 1})
        counts = self._run(run.id, run.release, run.bound_epoch, at).counts
        # Turns that ended while the store was down, or under an earlier version, left no note.
        noted = pruned + sum(record.counts.get("turns", 0) for record in self._runs[run.id].values())
        if (unnoted := run.turn + (run.status in _ENDED) - noted) > 0:
            add(counts, {"turns": unnoted})
        if run.failed:
            counts["failed"] = 1
        if run.score is not None:
            counts["score"] = run.score
        record = self._runs[run.id][run.release]
        if run.bound_epoch < record.epoch:
            record.epoch = run.bound_epoch  # Its calls were counted first, and they know only their own epoch.

    def changes(self) -> dict[SliceKey, Counts]:
        """Returns what to add to the totals. Call it once, at the end."""
        for (_, release), record in self.changed.items():
            add(self._slice(record.at, release, record.epoch), contribution(record.counts))
        return {key: counts for key, counts in self._totals.items() if counts}

    def _run(self, run: str, release: str, epoch: int, at: float) -> RunHealth:
        """Returns a run's record to change, with what it had added to the totals taken off them."""
        if (record := self.changed.get((run, release))) is None:
            record = self._runs.setdefault(run, {}).setdefault(release, RunHealth(epoch, int(at)))
            add(self._slice(record.at, release, record.epoch), contribution(record.counts), -1)
            self.changed[run, release] = record
        return record

    def _slice(self, at: float, release: str, epoch: int) -> Counts:
        return self._totals.setdefault(SliceKey(slice_start(at, self._now), release, epoch), {})
