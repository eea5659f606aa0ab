"""Searching runs and effects.

Arguments have no index, since every call would pay for one. A search first reads the rows in order, a window at a
time, which fills a page quickly while matches are common. If they are rare, it scans the whole table once instead.
"""

import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, TypeVar

from backstay.core.calls import IntentRow
from backstay.core.events import Search
from backstay.core.runs import RunRow, RunStatus
from backstay.core.values import decode, storable, to_text
from backstay.store import intents, runs
from backstay.store.transaction import Transaction, as_records, columns

Row = TypeVar("Row", IntentRow, RunRow)

WINDOW = 1000
_RUNS_READ_WHOLE = 60
_RARE = 0.01
_CANDIDATES = 20_000
_HAS_TEXT = "payload {like} :text ESCAPE '!'"
# This counts, because PostgreSQL would answer EXISTS by reading every event.
_CALL_HAS_TEXT = f"0 < (SELECT count(*) FROM events e WHERE e.subject = i.id AND e.agent = i.agent AND {_HAS_TEXT})"
_RUN_HAS_TEXT = f"""1 = (
    SELECT 1 FROM intents i WHERE i.run = runs.id AND i.agent || '' = :agent AND {_CALL_HAS_TEXT} LIMIT 1)"""
_OF_EFFECT = {
    "id": "(id {like} :id ESCAPE '!' OR run {like} :id ESCAPE '!')",
    "tenant": "tenant = :tenant",
    "since": "created_at >= :since",
    "until": "created_at < :until",
}
# `+ 0` keeps a query off the index by age, through which it would fetch each row of a large table.
_OF_RUN = {
    "id": "id {like} :id ESCAPE '!'",
    "tenant": "tenant = :tenant",
    "since": "updated_at >= :since",
    "until": "created_at + 0 < :until",
}


def effects(
    tx: Transaction, equal: dict[str, object], search: Search, limit: int, newest_first: bool, beyond: str | None
) -> list[IntentRow]:
    """Returns a page of the writes that match the search, and whose columns have the values in `equal`."""
    params = _params(search)
    if not params:
        return intents.writes(tx, equal, limit, newest_first, beyond)
    given = {name: value for name, value in equal.items() if value is not None}
    where = _where(_OF_EFFECT, params) + "".join(f" AND {name} || '' = :{name}" for name in given)
    params |= given

    def window(last: IntentRow | None) -> list[IntentRow]:
        return intents.writes(tx, equal, WINDOW, newest_first, last.id if last else beyond)

    def matching(ids: list[str]) -> set[str]:
        has_text = f" AND {_CALL_HAS_TEXT}" * bool(search.text)
        sql = f"SELECT id FROM intents i WHERE agent = :agent AND id IN ({{values}}){where}{has_text}"
        return {found for (found,) in tx.rows_among(sql, ids, **params)}

    def scan(last: IntentRow) -> Iterator[IntentRow]:
        candidates = _candidates(tx, search, where, params, newest_first, last.id)
        while ids := list(islice(candidates, WINDOW)):
            rows = intents.among(tx, matching(ids))
            yield from (row for row in (rows[::-1] if newest_first else rows) if row.is_write or "outcome" in given)

    return list(islice(_in_order_then_scan(WINDOW, window, matching, scan), limit))


def _candidates(
    tx: Transaction, search: Search, where: str, params: dict[str, Any], newest_first: bool, beyond: str
) -> Iterator[str]:
    """Yields, in order, the ids of all the intents that match, and perhaps others."""
    ours = "agent || '' = :agent"
    if search.tenant:
        source = f"""SELECT id FROM intents WHERE {ours}
                AND run IN (SELECT id FROM runs WHERE {ours} AND tenant = :tenant)
            UNION ALL SELECT id FROM intents WHERE {ours} AND run IS NULL AND tenant = :tenant"""
    elif search.text:
        source = f"SELECT subject AS id FROM events WHERE {_HAS_TEXT}"
    else:
        source = f"SELECT id FROM intents WHERE {ours}{where}"
    further, direction = ("<", "DESC") if newest_first else (">", "ASC")
    sql = f"SELECT id || '' FROM ({source}) found WHERE id || '' {further} :beyond ORDER BY 1 {direction} LIMIT :most"
    while True:
        ids = [found for (found,) in tx.rows(sql, beyond=beyond, most=_CANDIDATES, **params)]
        yield from dict.fromkeys(ids)
        if len(ids) < _CANDIDATES:
            return
        beyond = ids[-1]


def of_runs(
    tx: Transaction,
    release: str | None,
    status: RunStatus | None,
    search: Search,
    limit: int,
    newest_first: bool,
    beyond: tuple[float, str] | None,
) -> list[RunRow]:
    """Returns a page like that of `runs.page`, of the rows that match. A run matches a period that it overlaps."""
    params = _params(search)
    if not params:
        return runs.page(tx, release, status, limit, newest_first, beyond)
    given = {name: value for name, value in (("release", release), ("status", status)) if value}
    where = _where(_OF_RUN, params) + "".join(f" AND {name} || '' = :{name}" for name in given)
    params |= given
    # A run may have very many calls, and each must be read to know that the run doesn't match.
    size = min(WINDOW, _RUNS_READ_WHOLE) if search.text else WINDOW

    def window(last: RunRow | None) -> list[RunRow]:
        return runs.page(tx, release, status, size, newest_first, (last.created_at, last.id) if last else beyond)

    def matching(ids: list[str]) -> set[str]:
        has_text = f" AND {_RUN_HAS_TEXT}" * bool(search.text)
        sql = f"SELECT id FROM runs WHERE agent = :agent AND id IN ({{values}}){where}{has_text}"
        return {run for (run,) in tx.rows_among(sql, ids, **params)}

    def scan(last: RunRow) -> Iterator[RunRow]:
        further, direction = ("<", "DESC") if newest_first else (">", "ASC")
        rest = f"{where} AND (created_at + 0, id) {further} (:at, :last)"
        values = params | {"at": last.created_at, "last": last.id}
        if search.text and not search.tenant:
            calls = tx.rows(f"SELECT facts FROM events WHERE agent = :agent AND {_HAS_TEXT}", **params)
            named = {decode(facts).get("run") for (facts,) in calls} - {None}
            sql = f"SELECT created_at, id FROM runs WHERE agent = :agent AND id IN ({{values}}){rest}"
            found = sorted(tx.rows_among(sql, named, **values), reverse=newest_first)
        else:
            sql = f"""SELECT created_at + 0, id FROM runs WHERE agent || '' = :agent{rest}
                ORDER BY 1 {direction}, 2 {direction}{"" if search.text else " LIMIT :limit"}"""
            found = tx.rows(sql, limit=limit, **values)
        for start in range(0, len(found), size):
            rows = runs.among(tx, matching([run for _, run in found[start : start + size]]))
            yield from sorted(rows, key=lambda run: (run.created_at, run.id), reverse=newest_first)

    return list(islice(_in_order_then_scan(size, window, matching, scan), limit))


def _in_order_then_scan(
    size: int,
    window: Callable[[Row | None], list[Row]],
    matching: Callable[[list[str]], set[str]],
    scan: Callable[[Row], Iterator[Row]],
) -> Iterator[Row]:
    """Yields the rows that match, a window at a time while matches are common, and then from one scan.

    `window` returns the next `size` rows, and `matching` picks ids among them. `window` and `scan` go on from
    the row that they are given.
    """
    last = None
    while True:
        rows = window(last)
        found = matching([row.id for row in rows])
        yield from (row for row in rows if row.id in found)
        if len(rows) < size:
            return
        last = rows[-1]
        if len(found) < _RARE * size:
            yield from scan(last)
            return


def _params(search: Search) -> dict[str, Any]:
    """Returns the conditions that are given, as SQL parameters."""
    params = {
        "id": search.id and f"%{_literal(search.id)}%",
        "tenant": search.tenant and storable(search.tenant),
        # A call's first payload is JSON that starts with its arguments. No other payload does.
        "text": search.text and '{"args":%' + _literal(to_text(storable(search.text))[1:-1]) + "%",
        "since": search.since,
        "until": search.until,
    }
    return {name: value for name, value in params.items() if value not in (None, "")}


def _literal(text: str) -> str:
    """Escapes text for a LIKE pattern."""
    return re.sub("[%_!]", r"!\g<0>", storable(text))


def _where(conditions: dict[str, str], params: dict[str, Any]) -> str:
    return "".join(f" AND {condition}" for name, condition in conditions.items() if name in params)


def calls_of_run(tx: Transaction, run: str, limit: int, before: str | None) -> list[IntentRow]:
    """Returns a run's latest reads and writes, newest first."""
    earlier = " AND id || '' < :before" * bool(before)
    sql = f"""SELECT {columns(IntentRow)} FROM intents WHERE agent || '' = :agent AND run = :run{earlier}
        ORDER BY id || '' DESC LIMIT :limit"""
    return as_records(IntentRow, tx.rows(sql, run=run, before=before, limit=limit))


def failed_turns_of_run(tx: Transaction, run: str) -> list[Any]:
    """Returns the release, cause, count and latest time of a run's turns that were refused."""
    return tx.rows(
        """SELECT release, cause, turns, at FROM failed_turns WHERE agent = :agent AND run = :run
        AND release IN (SELECT id FROM releases WHERE agent = :agent) ORDER BY at""",
        run=run,
    )
