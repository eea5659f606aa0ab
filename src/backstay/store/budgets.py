"""The counters of budgets, for callers that hold the agent's lock. `cas_statements.py` adds to them too.

A counter's row with `frees_at = 0` is its total. If it has a window, each other row is what was spent in one thousandth
of that window. The total includes rows that have freed and are not yet removed, so it is never too low.
"""

import math
import os
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from msgspec.structs import replace

from backstay.core.budgets import SLICES, Charge
from backstay.core.calls import Outcome
from backstay.core.record import Record
from backstay.core.values import decode
from backstay.store.transaction import Transaction, columns

# Calls that are approved or only observed can take a counter far past its limit, but not past a 64-bit integer.
_FULLEST = 4 * 10**18
_COUNTER = "agent = :agent AND counter = :counter"
_ROWS_OF_COUNTER = f"budget_counters {{by_name}} WHERE {_COUNTER}"
_OF_METER = "agent = :agent AND counter >= :meter || ':' AND counter < :meter || ';'"
_ADD = f"""INSERT INTO budget_counters (agent, counter, frees_at, units) VALUES (:agent, :counter, :frees_at, :units)
    ON CONFLICT (agent, counter, frees_at) DO UPDATE SET units = CASE
        WHEN budget_counters.units + excluded.units > {_FULLEST} THEN {_FULLEST}
        ELSE budget_counters.units + excluded.units END"""


class Exhaustion(Record, frozen=True):
    """The record that one counter had no room for a call, under the policy in force."""

    budget: int
    """Its position in the policy."""
    scope: str
    announced_at: float
    last_at: float
    calls: int
    """How many found no room."""
    needed: int
    """The units of the latest."""
    rollback_of: str | None = None
    """The release that is still to be rolled back for it."""
    halt_reason: str | None = None


class SentCall(NamedTuple):
    """An intent that was cleared."""

    id: str
    tool: str
    run: str | None
    turn: int
    tenant: str | None
    release: str
    outcome: Outcome
    first_sent_at: float
    slot: str | None
    attempts: int
    charges: str | None
    amounts: str | None
    returned_at: float | None
    digest: str
    keyed: int
    run_first_turn: int | None
    """Set only in a run of `begin_call`, where a pause ends a turn: the run's first turn since its latest pause."""


_SENT = ", ".join(f"i.{column}" for column in SentCall._fields[:-1])
_SENT += ", (SELECT first_turn FROM runs r WHERE r.agent = i.agent AND r.id = i.run)"


def meter_ids(tx: Transaction) -> dict[str, str]:
    """Returns the id of each meter that is counted, by its definition."""
    return dict(tx.rows("SELECT definition, id FROM budget_meters WHERE agent = :agent"))


def add_meters(tx: Transaction, definitions: Iterable[str]) -> None:
    """Gives each new definition a random id, so that it inherits nothing from a meter that was dropped."""
    tx.execute_many(
        "INSERT INTO budget_meters (agent, id, definition) VALUES (:agent, :id, :definition)",
        ({"id": os.urandom(4).hex(), "definition": each} for each in set(definitions) - meter_ids(tx).keys()),
    )


def keep_only(tx: Transaction, definitions: Iterable[str]) -> bool:
    """Drops every other meter, and forgets which budgets were exhausted. Returns whether there is any to `sweep`."""
    dropped = meter_ids(tx).keys() - set(definitions)
    tx.execute_many(
        "DELETE FROM budget_meters WHERE agent = :agent AND definition = :definition",
        ({"definition": each} for each in dropped),
    )
    tx.execute("DELETE FROM budget_exhaustions WHERE agent = :agent")
    return bool(dropped)


def charges_in(column: str | None) -> list[Charge]:
    """Returns the charges that an intent's column holds."""
    return [Charge(*charge) for charge in decode(column)] if column else []


def spend(tx: Transaction, spending: Iterable[tuple[Charge, float]]) -> None:
    """Adds each charge to its counter, as of the time that goes with it."""
    added: Counter[tuple[str, int]] = Counter()
    for charge, at in spending:
        counter, window, units = charge.counter, charge.window, charge.units
        added[counter, 0] += units
        if window:
            added[counter, (math.floor(at * SLICES) // window + SLICES + 1) * window] += units
    rows = ({"counter": key[0], "frees_at": key[1], "units": min(units, _FULLEST)} for key, units in added.items())
    tx.execute_many(_ADD, rows)


def give_back(tx: Transaction, charges: list[Charge], at: float) -> None:
    """Takes charges that were spent at this time off their counters."""
    spend(tx, ((replace(charge, units=-charge.units), at) for charge in charges))
    for charge in charges:
        # If it had freed already, the total is too low until the row that was just added is removed.
        refresh(tx, charge.counter)


def refresh(tx: Transaction, counter: str) -> int:
    """Removes what has freed from a counter, and returns what is left."""
    sql = f"DELETE FROM {_ROWS_OF_COUNTER} AND frees_at > 0 AND frees_at <= :now"
    if tx.execute(sql, counter=counter, now=_in_slices(tx.now)):
        units = min(sum(units for _, units in to_free(tx, counter)), _FULLEST)
        sql = f"UPDATE budget_counters SET units = :units WHERE {_COUNTER} AND frees_at = 0"
        tx.execute(sql, counter=counter, units=units)
    return total(tx, counter)


def total(tx: Transaction, counter: str) -> int:
    """Returns a counter's total."""
    return int(tx.value(f"SELECT units FROM budget_counters WHERE {_COUNTER} AND frees_at = 0", counter=counter) or 0)


def to_free(tx: Transaction, counter: str) -> list[tuple[float, int]]:
    """Returns when each part of a counter's spending frees, soonest first."""
    sql = f"SELECT frees_at, units FROM {_ROWS_OF_COUNTER} AND frees_at > :now AND units <> 0"
    return [(at / SLICES, units) for at, units in sorted(tx.rows(sql, counter=counter, now=_in_slices(tx.now)))]


def fullest(tx: Transaction, meter: str, *, has_window: bool, most: int) -> list[str]:
    """Returns the scopes that have spent the most of a meter."""
    sql = f"""SELECT counter FROM budget_counters WHERE {_OF_METER} AND frees_at > :after
        GROUP BY counter ORDER BY sum(CAST(units AS DOUBLE PRECISION)) DESC, counter LIMIT :most"""
    rows = tx.rows(sql, meter=meter, after=_in_slices(tx.now) if has_window else -1, most=most)
    return [counter.partition(":")[2] for (counter,) in rows]


def sweep(tx: Transaction, after: str, most: int) -> str | None:
    """Removes dropped and freed rows from a page of counters. Returns where the next page starts, if there is one."""
    sql = """SELECT counter, frees_at FROM budget_counters WHERE agent = :agent AND counter > :after
        ORDER BY agent, counter LIMIT :most"""
    rows, meters = tx.page(sql, after=after, most=most), set(meter_ids(tx).values())
    dropped = {counter for counter, _ in rows if counter.partition(":")[0] not in meters}
    freed = {counter for counter, frees_at in rows if 0 < frees_at <= _in_slices(tx.now)} - dropped
    empty = {counter for counter in freed if not refresh(tx, counter)}
    tx.execute_many(f"DELETE FROM {_ROWS_OF_COUNTER}", ({"counter": each} for each in dropped | empty))
    return rows[-1][0] if len(rows) == most else None


def _in_slices(seconds: float) -> int:
    return math.floor(seconds * SLICES)


def exhaustion(tx: Transaction, budget: int, scope: str) -> Exhaustion | None:
    """Returns the record that a counter had no room, if there is one."""
    sql = f"""SELECT {columns(Exhaustion)} FROM budget_exhaustions
        WHERE agent = :agent AND budget = :budget AND scope = :scope"""
    return tx.one(Exhaustion, sql, budget=budget, scope=scope)


def exhaustions(tx: Transaction, budget: int, since: float, most: int) -> list[Exhaustion]:
    """Returns the counters of one budget that have had no room since then, the latest first."""
    sql = f"""SELECT {columns(Exhaustion)} FROM budget_exhaustions
        WHERE agent = :agent AND budget = :budget AND last_at >= :since ORDER BY last_at DESC LIMIT :most"""
    return tx.all(Exhaustion, sql, budget=budget, since=since, most=most)


def awaiting_rollback(tx: Transaction) -> list[Exhaustion]:
    """Returns those whose rollback has yet to be tried."""
    sql = f"SELECT {columns(Exhaustion)} FROM budget_exhaustions WHERE agent || '' = :agent AND rollback_of IS NOT NULL"
    return tx.all(Exhaustion, sql)


def end_rollback(tx: Transaction, release: str) -> None:
    """Notes that the rollback of a release was tried."""
    sql = "UPDATE budget_exhaustions SET rollback_of = NULL WHERE agent || '' = :agent AND rollback_of = :release"
    tx.execute(sql, release=release)


def put_exhaustion(tx: Transaction, record: Exhaustion) -> None:
    """Stores the record, in place of any for the same counter."""
    names = Exhaustion.__struct_fields__
    tx.execute(
        f"""INSERT INTO budget_exhaustions (agent, {columns(Exhaustion)}) VALUES (:agent, :{", :".join(names)})
        ON CONFLICT (agent, budget, scope) DO UPDATE SET {", ".join(f"{name} = excluded.{name}" for name in names)}""",
        **{name: getattr(record, name) for name in names},
    )


def sent_between(tx: Transaction, after: int, last: int, since: float) -> list[SentCall]:
    """Returns the calls that a range of events cleared, in order, less compensations and those sent before `since`."""
    # The concatenation keeps the planner on the events' primary key.
    sql = f"""SELECT e.id, {_SENT} FROM events e JOIN intents i ON i.agent = e.agent AND i.id = e.subject
        WHERE e.agent || '' = :agent AND e.id > :after AND e.id <= :last AND e.kind IN ('cleared', 'recovered')
            AND i.compensates || '' IS NULL AND i.first_sent_at >= :since ORDER BY e.id"""
    rows = tx.page(sql, after=after, last=last, since=since)
    return list({row[1]: SentCall(*row[1:]) for row in rows}.values())


def sent_among(tx: Transaction, ids: Iterable[str]) -> list[SentCall]:
    """Returns these calls as they stand now."""
    sql = f"SELECT {_SENT} FROM intents i WHERE agent = :agent AND id IN ({{values}})"
    return [SentCall(*row) for row in tx.rows_among(sql, ids)]


def arguments_of(tx: Transaction, ids: Iterable[str]) -> dict[str, Any]:
    """Returns the arguments of these intents, less those that were erased."""
    sql = """SELECT subject, payload FROM events
        WHERE agent || '' = :agent AND subject IN ({values}) AND substr(payload, 1, 8) = '{"args":'"""
    return {subject: decode(payload)["args"] for subject, payload in tx.rows_among(sql, ids)}


def set_charges(tx: Transaction, rows: Iterable[dict[str, Any]]) -> None:
    """Sets intents' budget columns. Each row has an intent's `id`, `charges` and `amounts`."""
    tx.execute_many("UPDATE intents SET charges = :charges, amounts = :amounts WHERE agent = :agent AND id = :id", rows)
