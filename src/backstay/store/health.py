"""The totals of health, and the calls and runs that have yet to be added to them."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec

from backstay.core.health import Counts, RunHealth, TurnEnd
from backstay.core.values import to_text
from backstay.store.transaction import Transaction

_RUN_HEALTH = msgspec.json.Decoder(RunHealth)
_TURN_ENDS = msgspec.json.Decoder(list[TurnEnd])
_COUNTS = msgspec.json.Decoder(Counts)

_ENDINGS = ("SUCCEEDED", "FAILED", "NOT_SENT", "UNKNOWN", "BLOCKED", "STALE")
_ENDING = "CASE {} END".format(
    " ".join(f"WHEN substr({{0}}.facts, 13, {len(each) + 1}) = '{each}\"' THEN '{each}'" for each in _ENDINGS)
)
"""The outcome that an intent's event gives it, unless that is pending. Its facts begin `{"outcome":"`."""

# `LIMIT` keeps the planner from merging the queries, and `|| ''` keeps it off the other indexes.
_ENDED_CALLS = f"""
    SELECT i.run, i.release, i.tool, i.is_write, e.ending, e.refusal, i.amounts,
        CAST(floor(i.created_at / 60) AS BIGINT),
        count(*), min(i.epoch), count(i.returned_at), coalesce(sum(i.returned_at - i.first_sent_at), 0)
    FROM (
        SELECT id, subject, {_ENDING.format("events")} AS ending,
            CASE WHEN facts LIKE :blocked THEN facts END AS refusal
        FROM events WHERE agent || '' = :agent AND id > :after AND id <= :last AND subject || '' <> ''
            AND kind <> 'cleared'
        LIMIT 9223372036854775807
    ) AS e CROSS JOIN intents i
    WHERE e.ending <> 'STALE' AND i.agent = :agent AND i.id = e.subject
        AND i.run || '' IS NOT NULL AND i.compensates || '' IS NULL AND (i.attempts > 0 OR e.ending = 'BLOCKED')
        AND (SELECT 1 FROM events earlier WHERE earlier.subject = e.subject AND earlier.id + 0 < e.id
            AND {_ENDING.format("earlier")} IS NOT NULL LIMIT 1) IS NULL
    GROUP BY 1, 2, 3, 4, 5, 6, 7, 8"""


class Progress(NamedTuple):
    """How far counting has come."""

    version: int = 0
    last_event: int = 0
    counted_at: float = 0.0
    is_behind: int = 0


class EndedCalls(NamedTuple):
    """Like calls of one run, by the first outcome that they ended with."""

    run: str
    release: str
    tool: str
    is_write: int
    outcome: str
    refusal: str | None
    """The facts of the event that blocked them."""
    amounts: str | None
    minute: int
    calls: int
    epoch: int
    timed: int
    seconds: float


class ChangedRun(NamedTuple):
    """A run whose row has changed since it was counted."""

    id: str
    release: str
    bound_epoch: int
    status: str
    turn: int
    failed: int
    score: float | None
    created_at: float
    uncounted: str
    pruned_turn: int | None

    @property
    def turn_ends(self) -> list[TurnEnd]:
        """The turns that have ended since."""
        return _TURN_ENDS.decode(f"[{self.uncounted.strip(', ')}]")


class SliceKey(NamedTuple):
    """Which row of the totals something belongs in."""

    at: int
    release: str
    epoch: int
    """When its runs came to the release, or 0 for the calls that were made at this time."""


def progress(tx: Transaction) -> Progress:
    """Returns how far counting has come."""
    rows = tx.rows(f"SELECT {', '.join(Progress._fields)} FROM health_progress WHERE agent = :agent")
    return Progress(*rows[0]) if rows else Progress()


def set_progress(tx: Transaction, version: int, last_event: int, *, is_behind: bool) -> None:
    """Notes that a page has been counted."""
    tx.execute("DELETE FROM health_progress WHERE agent = :agent")
    sql = "INSERT INTO health_progress VALUES (:agent, :version, :last_event, {now}, :is_behind)"
    tx.execute(sql, version=version, last_event=last_event, is_behind=is_behind)


def has_events_after(tx: Transaction, after: int) -> bool:
    """Returns whether the agent has a later event."""
    return bool(
        tx.page("SELECT id FROM events WHERE id > :after AND agent || '' = :agent ORDER BY id LIMIT 1", after=after)
    )


def ended_calls(tx: Transaction, after: int, last: int) -> list[EndedCalls]:
    """Returns the calls that first ended in this range of events, less compensations and stale or withdrawn plans."""
    rows = tx.by_index(_ENDED_CALLS, after=after, last=last, blocked='{"outcome":"BLOCKED"%')
    return [EndedCalls(*row) for row in rows]


def changed_runs(tx: Transaction, most: int) -> list[ChangedRun]:
    """Returns some of the runs that have changed since they were counted."""
    sql = f"SELECT {', '.join(ChangedRun._fields)} FROM runs WHERE agent || '' = :agent AND uncounted IS NOT NULL"
    return [ChangedRun(*row) for row in tx.by_index(f"{sql} LIMIT :most", most=most)]


def mark_counted(tx: Transaction, runs: Iterable[ChangedRun]) -> None:
    """Removes the changes that were read from each run's row, and leaves any later ones."""
    tx.execute_many(
        "UPDATE runs SET uncounted = nullif(substr(uncounted, :length + 1), '') WHERE agent = :agent AND id = :id",
        ({"id": run.id, "length": len(run.uncounted)} for run in runs),
    )


def of_runs(tx: Transaction, runs: Iterable[str]) -> dict[str, dict[str, RunHealth]]:
    """Returns what has been counted of these runs, by run and release."""
    found: dict[str, dict[str, RunHealth]] = {}
    sql = "SELECT run, release, body FROM run_health WHERE agent = :agent AND run IN ({values})"
    for run, release, body in tx.rows_among(sql, runs):
        found.setdefault(run, {})[release] = _RUN_HEALTH.decode(body)
    return found


def put_runs(tx: Transaction, runs: Mapping[tuple[str, str], RunHealth]) -> None:
    """Stores what has been counted, by run and release."""
    tx.execute_many(
        """INSERT INTO run_health VALUES (:agent, :run, :release, :body)
        ON CONFLICT (agent, run, release) DO UPDATE SET body = excluded.body""",
        ({"run": run, "release": release, "body": to_text(body)} for (run, release), body in runs.items()),
    )


def slices(tx: Transaction, since: float = 0) -> dict[SliceKey, Counts]:
    """Returns the totals that start at this time or later, oldest first."""
    sql = "SELECT at, release, epoch, counts FROM health_totals WHERE agent = :agent AND at >= :since ORDER BY at"
    return {SliceKey(*key): _COUNTS.decode(counts) for *key, counts in tx.rows(sql, since=int(since))}


def slice_starts(tx: Transaction) -> list[int]:
    """Returns the times at which totals start."""
    return [at for (at,) in tx.rows("SELECT DISTINCT at FROM health_totals WHERE agent = :agent")]


def slices_at(tx: Transaction, starts: Iterable[int]) -> dict[SliceKey, Counts]:
    """Returns the totals that start at these times."""
    sql = "SELECT at, release, epoch, counts FROM health_totals WHERE agent = :agent AND at IN ({values})"
    return {SliceKey(*key): _COUNTS.decode(counts) for *key, counts in tx.rows_among(sql, starts)}


def replace_slices(tx: Transaction, starts: Iterable[int], new: Mapping[SliceKey, Counts]) -> None:
    """Removes the totals that start at these times, and stores new ones."""
    tx.execute_many("DELETE FROM health_totals WHERE agent = :agent AND at = :at", ({"at": at} for at in starts))
    tx.execute_many(
        "INSERT INTO health_totals VALUES (:agent, :at, :release, :epoch, :counts)",
        (key._asdict() | {"counts": to_text(counts)} for key, counts in new.items()),
    )


def abandoned_runs(tx: Transaction, epoch: int) -> dict[str, int]:
    """Returns, by release, how many runs that came to it from this epoch on are held by a worker that has died."""
    sql = """SELECT release, count(*) FROM runs
        WHERE agent || '' = :agent AND status NOT IN ('FINISHED', 'CANCELLED') AND status = 'RUNNING' AND failed = 0
            AND bound_epoch >= :epoch
            AND worker NOT IN (SELECT id FROM workers WHERE agent = :agent AND expires_at > :now)
        GROUP BY 1"""
    return dict(tx.rows(sql, epoch=epoch, now=tx.now))
