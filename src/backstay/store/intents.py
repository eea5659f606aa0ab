"""Intents: finding them, recording what happens to each, and noting whether its answer was delivered."""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from backstay.core.budgets import SPENT
from backstay.core.calls import PAUSE_SECONDS, PENDING, UNSETTLED, IntentRow, Outcome
from backstay.core.runs import EarlierWrite
from backstay.core.values import to_text
from backstay.store import budgets, events
from backstay.store.cas_statements import (
    APPEND_EVENT,
    EQUAL_AND_MAYBE_UNDELIVERED,
    INSERT_INTENT,
    OPEN,
    SUCCEEDED_UNSEEN,
)
from backstay.store.transaction import Transaction, as_records, assignments, columns

_SELECT = f"SELECT {columns(IntentRow)} FROM intents WHERE agent = :agent"
# `|| ''` keeps SQLite off the primary key, by which it would read the whole ledger, and on a partial index.
_SELECT_FEW = f"SELECT {columns(IntentRow)} FROM intents WHERE agent || '' = :agent"
_OVERDUE = """outcome = 'SENDING' AND (deadline <= :now OR :now >= (
    SELECT expires_at FROM workers WHERE workers.agent = :agent AND workers.id = intents.worker))"""
NOT_APPLIED = "(outcome IN ('FAILED', 'NOT_SENT') OR outcome IN ('STALE', 'BLOCKED'))"
"""Like `OPEN`, the condition of a partial index, which a query must repeat word for word."""
_WRITES_OF_RUN = "agent = :agent AND run = :run AND slot IS NOT NULL AND is_write = 1"
_DELIVERED = "coalesce(heard, 1 - was_unknown)"
_OPEN_OUTCOMES = {Outcome.AUTHORIZED, Outcome.AWAITING_APPROVAL, *UNSETTLED}

_LATEST = 200


def get(tx: Transaction, intent_id: str) -> IntentRow | None:
    """Returns an intent by its id."""
    return tx.one(IntentRow, f"{_SELECT} AND id = :id", id=intent_id)


def among(tx: Transaction, ids: Iterable[str]) -> list[IntentRow]:
    """Returns these intents, in the order of their ids."""
    return as_records(IntentRow, sorted(tx.rows_among(f"{_SELECT} AND id IN ({{values}})", ids)))


def by_request(tx: Transaction, run: str, turn: int, slot: str) -> IntentRow | None:
    """Returns the intent that has this request key."""
    sql = f"{_SELECT} AND run = :run AND turn = :turn AND slot = :slot"
    return tx.one(IntentRow, sql, run=run, turn=turn, slot=slot)


def successor_of(tx: Transaction, intent: IntentRow) -> IntentRow | None:
    """Returns the intent that has since made the same call in the same turn."""
    sql = f"""{_SELECT} AND run = :run AND turn = :turn AND slot IS NOT NULL AND tool = :tool AND digest = :digest
        AND created_at >= :since ORDER BY created_at LIMIT 1"""
    where = {"run": intent.run, "turn": intent.turn, "tool": intent.tool, "digest": intent.digest}
    return tx.one(IntentRow, sql, since=intent.created_at, **where)


def by_hold(tx: Transaction, fingerprint: str) -> IntentRow | None:
    """Returns the intent that holds back equal calls with this fingerprint."""
    return tx.one(IntentRow, f"{_SELECT} AND hold = :hold", hold=fingerprint)


def unsettled_by_token(tx: Transaction, token: str) -> IntentRow | None:
    """Returns the open intent that has an attempt with this token."""
    sql = f"{_SELECT_FEW} AND {OPEN} AND (token = :token OR replace(overtaken, :quoted, '') <> overtaken)"
    return tx.one(IntentRow, sql, token=token, quoted=f'"{token}":')


def open_ones(tx: Transaction, run: str | None = None) -> list[IntentRow]:
    """Returns the intents that are pending, being sent or unknown, oldest first."""
    rows = tx.rows(f"{_SELECT} AND {OPEN} AND run = :run" if run else f"{_SELECT_FEW} AND {OPEN}", run=run)
    return as_records(IntentRow, sorted(rows))


def count_open(tx: Transaction) -> dict[Outcome, int]:
    """Returns how many intents are open, by outcome."""
    rows = tx.rows(f"SELECT outcome, count(*) FROM intents WHERE agent || '' = :agent AND {OPEN} GROUP BY 1")
    return {Outcome(outcome): count for outcome, count in rows}


def overdue(tx: Transaction) -> list[IntentRow]:
    """Returns the intents that are being sent past their deadline, or whose worker's lease has lapsed."""
    return tx.all(IntentRow, f"{_SELECT_FEW} AND {OPEN} AND {_OVERDUE}", now=tx.now)


def is_overdue(tx: Transaction, intent_id: str) -> bool:
    """Returns whether `overdue` would list this intent."""
    sql = f"SELECT 1 FROM intents WHERE agent = :agent AND id = :id AND {_OVERDUE}"
    return bool(tx.rows(sql, id=intent_id, now=tx.now))


def in_conflict(tx: Transaction) -> list[IntentRow]:
    """Returns the intents whose outcome a later answer contradicted."""
    return tx.all(IntentRow, f"{_SELECT_FEW} AND conflict = 1")


def earlier(tx: Transaction, run: str, from_turn: int) -> list[EarlierWrite]:
    """Returns the run's writes that bear on this turn or a later one, in the order in which they were sent."""
    return tx.all(
        EarlierWrite,
        f"""SELECT id, tool, release, turn, slot, outcome, checkpoint, carried_to,
            CASE WHEN outcome = 'SUCCEEDED' THEN {_DELIVERED} ELSE 0 END
        FROM intents WHERE {_WRITES_OF_RUN} AND (outcome = 'UNKNOWN'
            OR coalesce(carried_to, turn) >= :turn AND (outcome = 'SUCCEEDED' OR carried_to IS NOT NULL))
        ORDER BY first_sent_at""",
        run=run,
        turn=from_turn,
    )


def sent_since(tx: Transaction, run: str, since: float, other_than: str) -> bool:
    """Returns whether any worker but this one has sent a write of the run since then."""
    sql = f"""SELECT 1 FROM intents WHERE {_WRITES_OF_RUN}
        AND attempts > 0 AND first_sent_at > :since AND worker <> :worker LIMIT 1"""
    return bool(tx.rows(sql, run=run, since=since, worker=other_than))


def turn_of_first_since(tx: Transaction, run: str, tool: str, since: float) -> int | None:
    """Returns the turn of the run's first write of this tool since then."""
    sql = f"SELECT min(turn) FROM intents WHERE {_WRITES_OF_RUN} AND tool || '' = :tool AND created_at >= :since"
    turn: int | None = tx.value(sql, run=run, tool=tool, since=since)
    return turn


def equal_since_pause(tx: Transaction, run: str, tool: str, digest: str) -> int:
    """Returns how many equal writes of the run have succeeded since its calls last paused."""
    sql = """SELECT created_at, coalesce(returned_at, created_at),
            CASE WHEN tool = :tool AND digest = :digest AND outcome = 'SUCCEEDED' AND is_write = 1 THEN 1 ELSE 0 END
        FROM intents WHERE agent || '' = :agent AND run = :run ORDER BY turn DESC LIMIT 500"""
    count, later = 0, tx.now
    for began, ended, is_equal in sorted(tx.page(sql, run=run, tool=tool, digest=digest), reverse=True):
        if later - ended > PAUSE_SECONDS:
            break
        count, later = count + is_equal, began
    return count


def put_to_approval(tx: Transaction, run: str, turn: int) -> list[str]:
    """Returns the slots of the turn's writes that needed approval."""
    sql = f"SELECT slot FROM intents WHERE {_WRITES_OF_RUN} AND turn = :turn AND approval || '' <> ''"
    return [slot for (slot,) in tx.rows(sql, run=run, turn=turn)]


def carry_unseen(tx: Transaction, run: str, turn: int) -> None:
    """Makes a new turn inherit the run's recent successes that were unknown when their caller last heard of them."""
    tx.execute(f"UPDATE intents SET carried_to = :turn WHERE {SUCCEEDED_UNSEEN}", run=run, turn=turn)


def carry_over(tx: Transaction, run: str, turn: int, *, successes: bool) -> None:
    """Makes a new turn inherit what is pending, unknown or undelivered and, if asked, the last turn's successes."""
    tx.execute(
        f"""UPDATE intents SET carried_to = :turn WHERE agent = :agent AND run = :run AND (
            outcome || '' IN ('UNKNOWN', 'AUTHORIZED', 'AWAITING_APPROVAL') AND (slot IS NOT NULL OR is_write = 0)
            OR slot IS NOT NULL AND coalesce(carried_to, turn) + 1 = :turn AND (
                outcome || '' IN ('SUCCEEDED', 'NOT_SENT') AND {_DELIVERED} = 0
                OR outcome = 'SUCCEEDED' AND :successes = 1))""",
        run=run,
        turn=turn,
        successes=int(successes),
    )


def writes(
    tx: Transaction, equal: dict[str, object], limit: int, newest_first: bool, beyond: str | None
) -> list[IntentRow]:
    """Returns a page of writes. A pending outcome also lists the reads that were put to an approver.

    `equal` gives columns' values, and `beyond` the last id of the page before.
    """
    given = {name: value for name, value in equal.items() if value is not None}
    keys, indexed, is_few = _index_for(given)
    if "release" in keys and "release" not in given:
        releases = tx.rows("SELECT id FROM releases WHERE agent = :agent")
        pages = (writes(tx, given | {"release": release}, limit, newest_first, beyond) for (release,) in releases)
        return sorted((row for page in pages for row in page), key=lambda row: row.id, reverse=newest_first)[:limit]
    conditions = "".join(f" AND {name} = :{name}" if name in keys else f" AND {name} || '' = :{name}" for name in given)
    # SQLite takes the primary key for `agent = :agent`. Given a range, it takes the index that has the keys first.
    back, forth, direction = ("<", ">=", "DESC") if newest_first else (">", "<=", "ASC")
    start = f"(agent, id) {back} (:agent, :beyond)" if beyond else f"agent {back}= :agent"
    order = f"id || '' {direction}" if is_few else f"agent {direction}, id {direction}"
    bounds = (
        "agent || '' = :agent" + f" AND id {back} :beyond" * bool(beyond)
        if is_few
        else f"{start} AND agent {forth} :agent"
    )
    listed = "(is_write = 1 OR approval IS NOT NULL)" if given.get("outcome") in PENDING else "is_write = 1"
    sql = f"""SELECT {columns(IntentRow)} FROM intents WHERE {bounds} AND {listed}{conditions} {indexed}
        ORDER BY {order} LIMIT :limit"""
    return as_records(IntentRow, (tx.rows if is_few else tx.page)(sql, beyond=beyond, limit=limit, **given))


def _index_for(given: dict[str, object]) -> tuple[tuple[str, ...], str, bool]:
    """Returns the columns to search by, the index's own condition, and whether the rows are few enough to sort."""
    if "run" in given:
        return ("run",), "", True
    if given.get("outcome") in _OPEN_OUTCOMES:
        return (), f"AND {OPEN}", True
    if given.get("outcome", Outcome.SUCCEEDED) != Outcome.SUCCEEDED:
        return ("outcome",), f"AND {NOT_APPLIED}", False
    if "tool" in given:
        return ("release", "tool"), "AND is_write > 0", False
    return ("release",) if "release" in given else (), "", False


def count_writes(tx: Transaction, release: str) -> dict[Outcome, int]:
    """Returns a release's writes by outcome, less the compensations and what they undid."""
    rows = tx.rows(
        """SELECT outcome, count(*) FROM intents WHERE agent = :agent AND release = :release AND is_write = 1
            AND compensates IS NULL AND compensated_by IS NULL GROUP BY 1""",
        release=release,
    )
    return {Outcome(outcome): count for outcome, count in rows}


def insert(tx: Transaction, params: dict[str, Any], **extra: object) -> None:
    """Inserts an intent and its first event. `params` are those of `ADMIT`, and `extra` sets other columns."""
    tx.execute(INSERT_INTENT, **params)
    tx.execute(APPEND_EVENT, **params)
    if extra:
        update(tx, params["subject"], **extra)


def update(tx: Transaction, intent_id: str, /, **changes: object) -> None:
    """Sets columns of an intent, with no event."""
    sql = f"UPDATE intents SET {assignments(changes)} WHERE agent = :agent AND id = :id"
    tx.execute(sql, id=intent_id, **changes)


def advance(
    tx: Transaction,
    intent: IntentRow,
    kind: str,
    outcome: Outcome | None = None,
    *,
    facts: dict[str, Any] | None = None,
    payload: str | None = None,
    **changes: Any,
) -> IntentRow:
    """Appends an event to the intent's chain, and brings its row and its budgets in line."""
    outcome = outcome or intent.outcome
    head = events.append(tx, intent.id, intent.head, kind, {"outcome": outcome} | (facts or {}), payload)
    changes |= {"outcome": outcome, "head": head}
    if outcome == Outcome.UNKNOWN:
        changes["was_unknown"] = True
    elif outcome not in UNSETTLED and not intent.keyed:
        changes["hold"] = None
    update(tx, intent.id, **changes)
    changes.pop("amounts", None)
    row = msgspec.structs.replace(intent, **changes)
    if row.charges and outcome in SPENT and intent.outcome not in SPENT:
        budgets.spend(tx, ((charge, row.first_sent_at) for charge in budgets.charges_in(row.charges)))
    elif row.charges and outcome not in SPENT and intent.outcome in SPENT:
        budgets.give_back(tx, budgets.charges_in(row.charges), row.first_sent_at)
    return row


def annotate(
    tx: Transaction, notes: Iterable[tuple[IntentRow, dict[str, Any]]], kind: str, payload: str | None = None
) -> None:
    """Appends an event to each of many different intents, whose outcomes stay. Each comes with its event's facts."""
    new = [
        events.new_event(
            tx.agent, tx.actor, intent.id, intent.head, kind, to_text({"outcome": intent.outcome} | facts), payload
        )
        for intent, facts in notes
    ]
    tx.execute_many(APPEND_EVENT, new)
    tx.execute_many("UPDATE intents SET head = :hash WHERE agent = :agent AND id = :subject", new)


def any_in_turn(tx: Transaction, run: str, turn: int) -> bool:
    """Returns whether any call of this turn is on the ledger."""
    sql = "SELECT 1 FROM intents WHERE run = :run AND agent || '' = :agent AND turn = :turn LIMIT 1"
    return bool(tx.rows(sql, run=run, turn=turn))


def undelivered_equal_to(tx: Transaction, tool: str, digest: str, seconds: float) -> list[IntentRow]:
    """Returns the equal calls that succeeded undelivered within `seconds`, or that wait for or hold an approval."""
    # The concatenation keeps the planner off the index of open intents.
    sql = f"""SELECT {columns(IntentRow)} FROM intents
        WHERE {EQUAL_AND_MAYBE_UNDELIVERED} AND tool = :tool AND (
            outcome || '' IN ('AWAITING_APPROVAL', 'AUTHORIZED')
            OR outcome = 'SUCCEEDED' AND is_write = 1 AND created_at > {{now}} - :seconds
                AND compensates IS NULL AND compensated_by IS NULL AND coalesce(heard, 1 - was_unknown) = 0)"""
    return sorted(tx.all(IntentRow, sql, tool=tool, digest=digest, seconds=seconds), key=lambda row: row.id)


def set_delivered(tx: Transaction, intent_id: str, delivered: bool) -> None:
    """Records whether an intent's answer reached its caller."""
    tx.execute(
        "UPDATE intents SET heard = :heard WHERE agent = :agent AND id = :id", id=intent_id, heard=int(delivered)
    )


def deliver_to(tx: Transaction, intent_id: str, call: str) -> None:
    """Records that the answer to this `begin_call` shows a success."""
    sql = "UPDATE intents SET heard = 1, delivered_to = :call WHERE agent = :agent AND id = :id"
    tx.execute(sql, id=intent_id, call=call)


def undo_delivery(tx: Transaction, call: str) -> None:
    """Undoes `deliver_to`, because that answer was lost. The successes then count in their run's next call."""
    sql = """UPDATE intents SET heard = 0, delivered_to = NULL, carried_to = (
            SELECT CASE status WHEN 'FINISHED' THEN turn + 1 ELSE turn END FROM runs
            WHERE runs.agent = :agent AND runs.id = intents.run)
        WHERE agent || '' = :agent AND delivered_to = :call"""
    tx.execute(sql, call=call)


def latest_arguments(tx: Transaction, release: str, tool: str) -> dict[str, dict[str, Any]]:
    """Returns, by intent, the arguments of the tool's successes among the release's latest calls."""
    rows = tx.page(
        """SELECT id FROM (
            SELECT id, tool, outcome, compensates FROM intents WHERE agent = :agent AND release = :release
            ORDER BY id DESC LIMIT :limit
        ) latest WHERE tool = :tool AND outcome = 'SUCCEEDED' AND compensates IS NULL""",
        release=release,
        tool=tool,
        limit=_LATEST,
    )
    firsts = {name: chain[0].payload for name, chain in events.of_subjects(tx, (name for (name,) in rows)).items()}
    return {name: first["args"] for name, first in firsts.items() if first and not first.get("redacted")}


def insert_offline_runs(tx: Transaction, rows: Iterable[dict[str, Any]]) -> None:
    """Adds runs that were begun while the store was down. No worker holds them."""
    tx.execute_many(
        """INSERT INTO runs (agent, id, tenant, release, status, worker, bound_epoch, failed, score, created_at,
            updated_at)
        VALUES (:agent, :id, :tenant, :release, :status, :worker, :epoch, :failed, :score, :at, {now})""",
        rows,
    )


def insert_offline_reads(tx: Transaction, rows: Iterable[dict[str, Any]], events: Sequence[dict[str, Any]]) -> None:
    """Adds reads that were made while the store was down, and their events."""
    tx.execute_many(
        """INSERT INTO intents (
            agent, id, run, tenant, turn, digest, keyed, is_write, tool, release, policy, epoch, outcome, head, token,
            worker, idempotency_key, checkpoint, attempts, timeout, created_at, first_sent_at, deadline, returned_at)
        VALUES (
            :agent, :id, :run, :tenant, :turn, :digest, 0, 0, :tool, :release, :policy, :epoch, :outcome, :head, :id,
            :worker, :id, 0, 1, 0, :at, :at, :at, :at)""",
        rows,
    )
    tx.execute_many(APPEND_EVENT, events)
