"""Reading saved state and queued work for a rehearsal, and storing its results and the bridges that passed it."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import Any

import msgspec

from backstay.core.checks import Check
from backstay.core.record import Record
from backstay.core.stored import Bridge, Reading
from backstay.core.values import to_text
from backstay.store.cas_statements import OPEN
from backstay.store.intents import NOT_APPLIED
from backstay.store.runs import UNFINISHED
from backstay.store.transaction import Transaction, columns

_IN_UNDOING = "(compensates IS NOT NULL OR compensated_by IS NOT NULL)"

_PAGE_SIZE = 2000
_INLINE_BYTES = 8192
"""A longer body is fetched by itself, so that a page stays small."""
_NO_READING = (None, None, None, None)


def _of_run(column: str) -> str:
    return f"(SELECT r.{column} FROM runs r WHERE r.agent = :agent AND r.id = s.run)"


# The table, then its writer, version, revision and time.
_SOURCES = {
    "state": ("states", "s.release", "s.version", "s.revision", "s.saved_at"),
    "queue": ("payloads", _of_run("payload_release"), _of_run("payload_version"), "0", _of_run("created_at")),
}


class Rehearsed(Record, frozen=True):
    """A release's latest rehearsal. Its readers have seen every record that was written before `read_until`."""

    read_until: float
    checked_at: float
    checks: list[Check]


def walk(
    tx: Transaction, kind: str, release: str, *, bodies: bool, after: str = "", runs: Collection[str] | None = None
) -> Iterator[Any]:
    """Yields the records that another release wrote, in the order of run ids.

    Each is its run, the run's release and status, its writer, version, revision, time and body (None if long or not
    asked for), then the stamp, verdict and bridge of the release's reading of it and, unless converted, the reason.
    """
    if runs is not None:
        yield from _page(kind, release, bodies, partial(_among, tx, sorted(runs)))
        return
    page_end = f"""SELECT max(run) FROM (
        SELECT run FROM {_SOURCES[kind][0]} WHERE agent = :agent AND run > :after ORDER BY run LIMIT {_PAGE_SIZE}) p"""
    while last := tx.value(page_end, after=after):
        yield from _page(kind, release, bodies, partial(_between, tx, after, last))
        after = last


def _page(kind: str, release: str, bodies: bool, select: Callable[..., Iterable[Any]]) -> Iterator[Any]:
    """Joins records to readings in Python: with no statistics yet, PostgreSQL would pair every row with every other."""
    table, writer, version, revision, at = _SOURCES[kind]
    body = f"CASE WHEN octet_length(body) <= {_INLINE_BYTES} THEN body END" if bodies else "NULL"
    records = f"""SELECT run, {_of_run("release")}, {_of_run("status")}, {writer}, {version}, {revision}, {at}, {body}
        FROM {table} s WHERE agent = :agent"""
    readings = """SELECT run, stamp, verdict, bridge, CASE WHEN verdict <> 'converted' THEN detail END
        FROM readings WHERE agent = :agent AND release = :release AND kind = :kind"""
    said = {row[0]: row[1:] for row in select(readings, release=release, kind=kind)}
    for record in select(records):
        run, _, status, written_by = record[:4]
        if status != "CANCELLED" and written_by not in (release, None):
            yield record + said.get(run, _NO_READING)


def _among(tx: Transaction, runs: list[str], sql: str, **params: str) -> Iterable[Any]:
    return tx.rows_among(f"{sql} AND run IN ({{values}}) ORDER BY run", runs, **params)


def _between(tx: Transaction, after: str, last: str, sql: str, **params: str) -> Iterable[Any]:
    return tx.rows(f"{sql} AND run > :after AND run <= :last ORDER BY run", after=after, last=last, **params)


def body(tx: Transaction, kind: str, run: str) -> str:
    """Returns a run's saved state or queued payload, as JSON."""
    return str(tx.value(f"SELECT body FROM {_SOURCES[kind][0]} WHERE agent = :agent AND run = :run", run=run))


def touched_since(tx: Transaction, since: float) -> set[str]:
    """Returns the runs that have saved state since then, or have been queued or opened again."""
    since_then = "agent || '' = :agent AND {} >= :since"  # Or SQLite reads every row, by the primary key.
    saved = tx.rows(f"SELECT run FROM states WHERE {since_then.format('saved_at')}", since=since)
    opened = tx.rows(f"SELECT id FROM runs WHERE {UNFINISHED} AND {since_then.format('updated_at')}", since=since)
    return {run for (run,) in saved + opened}


def has_continued(tx: Transaction) -> bool:
    """Returns whether any run has had a second turn."""
    return bool(tx.rows("SELECT 1 FROM runs WHERE agent = :agent AND turn > 0 LIMIT 1"))


def readings_of(tx: Transaction, run: str, release: str) -> dict[str, Reading]:
    """Returns, by kind, what a release's readers and bridges made of one run's records."""
    sql = f"SELECT {columns(Reading)} FROM readings WHERE agent = :agent AND run = :run AND release = :release"
    return {reading.kind: reading for reading in tx.all(Reading, sql, run=run, release=release)}


def keep_readings(tx: Transaction, release: str, readings: Iterable[Reading]) -> None:
    """Stores what a release made of some records. One that it reads as it stands needs no row."""
    rows = [msgspec.structs.asdict(reading) | {"release": release} for reading in readings]
    tx.execute_many(
        "DELETE FROM readings WHERE agent = :agent AND run = :run AND release = :release AND kind = :kind",
        (row for row in rows if row["verdict"] == "read"),
    )
    tx.execute_many(
        f"""INSERT INTO readings (agent, release, {columns(Reading)})
        VALUES (:agent, :release, :kind, :run, :stamp, :verdict, :bridge, :detail)
        ON CONFLICT (agent, run, release, kind) DO UPDATE SET
            stamp = excluded.stamp, verdict = excluded.verdict, bridge = excluded.bridge, detail = excluded.detail""",
        (row for row in rows if row["verdict"] != "read"),
    )


def rehearsed(tx: Transaction, release: str) -> Rehearsed | None:
    """Returns a release's latest rehearsal."""
    sql = f"SELECT {columns(Rehearsed)} FROM rehearsals WHERE agent = :agent AND release = :release"
    for read_until, checked_at, checks in tx.rows(sql, release=release):
        return Rehearsed(read_until, checked_at, msgspec.json.decode(checks, type=list[Check]))
    return None


def set_rehearsed(tx: Transaction, release: str, rehearsal: Rehearsed) -> None:
    """Stores a release's latest rehearsal."""
    tx.execute(
        """INSERT INTO rehearsals VALUES (:agent, :release, :read_until, :checked_at, :checks)
        ON CONFLICT (agent, release) DO UPDATE SET
            read_until = excluded.read_until, checked_at = excluded.checked_at, checks = excluded.checks""",
        release=release,
        read_until=rehearsal.read_until,
        checked_at=rehearsal.checked_at,
        checks=to_text(rehearsal.checks),
    )


def standing_by_tool(tx: Transaction, release: str) -> dict[str, int]:
    """Counts a release's successful writes by tool, less the compensations and what they undid."""
    # Its writes are counted in an index alone. Each kind that doesn't stand has a small index, and is taken off.
    less = "".join(
        f""" UNION ALL SELECT tool || '', -count(*) FROM intents
            WHERE agent || '' = :agent AND release || '' = :release AND is_write = 1 AND {kind} GROUP BY 1"""
        for kind in (OPEN, NOT_APPLIED, f"outcome || '' = 'SUCCEEDED' AND {_IN_UNDOING}")
    )
    sql = f"""SELECT tool, CAST(sum(writes) AS BIGINT) FROM (
        SELECT tool, count(*) AS writes FROM intents
        WHERE release = :release AND agent BETWEEN :agent AND :agent AND is_write > 0 GROUP BY 1
        {less}) AS parts GROUP BY 1 HAVING sum(writes) > 0 ORDER BY 1"""
    return dict(tx.rows(sql, release=release))


def latest_calls(tx: Transaction, release: str, limit: int) -> list[tuple[str, str, str]]:
    """Returns the id, run and tool of a release's latest calls that were sent or planned."""
    sql = """SELECT id, run, tool FROM intents WHERE agent = :agent AND release = :release AND run IS NOT NULL
        AND outcome <> 'BLOCKED' ORDER BY id DESC LIMIT :limit"""
    return tx.page(sql, release=release, limit=limit)


def unsent_plans(tx: Transaction, release: str, tool: str, run: str | None = None) -> list[tuple[str, str, str]]:
    """Returns the id, run and outcome of plans, with no approval, that an unfinished run has not sent or remade."""
    sql = f"""SELECT i.id, i.run, i.outcome FROM intents i
        WHERE i.agent = :agent AND i.release || '' = :release AND i.tool = :tool AND i.approval IS NULL
            AND i.outcome IN ('AUTHORIZED', 'STALE') AND (i.run, i.turn) IN (
                SELECT id, turn FROM runs WHERE agent = :agent AND {UNFINISHED}{" AND id = :run" * bool(run)})
            AND NOT EXISTS (SELECT 1 FROM intents later WHERE later.agent = :agent AND later.run = i.run
                AND later.tool = i.tool AND later.id > i.id AND later.outcome IN ('SUCCEEDED', 'SENDING', 'UNKNOWN')
                AND (later.release <> i.release OR later.digest = i.digest))"""
    return sorted(tx.rows(sql, release=release, tool=tool, run=run))


def still_there(tx: Transaction, readings: list[Reading]) -> list[Reading]:
    """Returns the readings whose records have not been erased."""
    present: set[tuple[str, str]] = set()
    for kind, (table, *_) in _SOURCES.items():
        sql = f"SELECT run FROM {table} WHERE agent = :agent AND run IN ({{values}})"
        present |= {(kind, run) for (run,) in tx.rows_among(sql, (r.run for r in readings if r.kind == kind))}
    sql = """SELECT i.id, i.run FROM intents i WHERE i.agent = :agent AND i.id IN ({values}) AND NOT EXISTS (
        SELECT 1 FROM events WHERE agent = :agent AND subject = i.id AND kind = 'erased')"""
    present.update(tx.rows_among(sql, (reading.kind for reading in readings if reading.kind not in _SOURCES)))
    return [reading for reading in readings if (reading.kind, reading.run) in present]


def bridges_in_use(tx: Transaction, target: str | None = None) -> list[Bridge]:
    """Returns the bridges that have not been withdrawn, to one release or to any, oldest first."""
    rows = tx.rows("SELECT target, body FROM bridges WHERE agent = :agent AND in_use = 1 ORDER BY number")
    return [msgspec.json.decode(body, type=Bridge) for to, body in rows if target in (None, to)]


def insert_bridge(tx: Transaction, bridge: Bridge, files: dict[str, bytes]) -> Bridge:
    """Stores a bridge that has passed on real records, with its files. Returns it with its new id."""
    number = tx.value("SELECT count(*) + 1 FROM bridges WHERE agent = :agent")
    bridge = msgspec.structs.replace(bridge, id=f"b{number}")
    tx.execute(
        "INSERT INTO bridges VALUES (:agent, :id, :number, :target, 1, :body, :files)",
        id=bridge.id,
        number=number,
        target=bridge.target,
        body=to_text(bridge),
        files=to_text(files),
    )
    return bridge


def bridge_files(tx: Transaction, bridge_id: str) -> dict[str, bytes]:
    """Returns a bridge's files, by path."""
    text = tx.value("SELECT files FROM bridges WHERE agent = :agent AND id = :id", id=bridge_id)
    return msgspec.json.decode(text, type=dict[str, bytes])


def withdraw_bridge(tx: Transaction, bridge_id: str) -> None:
    """Takes a bridge out of use, and drops its conversions that no run has taken up yet."""
    tx.execute("UPDATE bridges SET in_use = 0 WHERE agent = :agent AND id = :id", id=bridge_id)
    tx.execute("DELETE FROM readings WHERE agent = :agent AND bridge = :id", id=bridge_id)
    tx.execute("UPDATE rehearsals SET read_until = 0 WHERE agent = :agent")
