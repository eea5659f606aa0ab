"""Runs, with their queued payloads, saved state, chat messages and refused turns."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import msgspec

from backstay.core.calls import PAUSE_SECONDS, IntentRow, KeptCheckpoint
from backstay.core.runs import RunRow, RunStatus, SavedState, StateHeader, TurnFailure
from backstay.core.values import decode
from backstay.store.cas_statements import NOTE_TURN_END
from backstay.store.transaction import Transaction, as_records, assignments, columns

UNFINISHED = "status NOT IN ('FINISHED', 'CANCELLED')"
"""Spelt as in the index, or SQLite won't use it."""

# `|| ''` keeps SQLite off the primary key, by which it would read every run there ever was.
_OURS_UNFINISHED = f"agent || '' = :agent AND {UNFINISHED}"
_SELECT = f"SELECT {columns(RunRow)} FROM runs WHERE agent = :agent"
# It must outlast any outage through which a worker goes on resending what it did offline.
_LATEST_COPY_SECONDS = 30 * 24 * 3600


def get(tx: Transaction, run_id: str) -> RunRow | None:
    """Returns a run by its id."""
    return tx.one(RunRow, f"{_SELECT} AND id = :id", id=run_id)


def among(tx: Transaction, ids: Iterable[str]) -> list[RunRow]:
    """Returns these runs."""
    return as_records(RunRow, list(tx.rows_among(f"{_SELECT} AND id IN ({{values}})", ids)))


def page(
    tx: Transaction,
    release: str | None,
    status: RunStatus | None,
    limit: int,
    newest_first: bool,
    beyond: tuple[float, str] | None,
) -> list[RunRow]:
    """Returns a page of runs. `beyond` is the creation time and the id of the last run of the page before."""
    further, direction = ("<", "DESC") if newest_first else (">", "ASC")
    conditions = {
        "release = :release": release,
        "status = :status": status,
        UNFINISHED: status not in (None, RunStatus.FINISHED, RunStatus.CANCELLED),
        f"(created_at, id) {further} (:created_at, :id)": beyond,
    }
    where = "".join(f" AND {condition}" for condition, applies in conditions.items() if applies)
    created_at, run_id = beyond or (None, None)
    sql = f"{_SELECT}{where} ORDER BY created_at {direction}, id {direction} LIMIT :limit"
    query = tx.rows if conditions[UNFINISHED] else tx.page
    return as_records(RunRow, query(sql, release=release, status=status, limit=limit, created_at=created_at, id=run_id))


def unfinished_ids(tx: Transaction, release: str) -> list[str]:
    """Returns the ids of a release's unfinished runs."""
    sql = f"SELECT id FROM runs WHERE agent = :agent AND release = :release AND {UNFINISHED}"
    return [run_id for (run_id,) in tx.rows(sql, release=release)]


def running(tx: Transaction, limit: int) -> list[tuple[str, int]]:
    """Returns the id and the turn of runs that are held now, the most recently entered first."""
    sql = f"SELECT id, turn FROM runs WHERE {_OURS_UNFINISHED} AND status = 'RUNNING' ORDER BY updated_at DESC"
    return tx.rows(f"{sql} LIMIT :limit", limit=limit)


def set_status(tx: Transaction, ids: Iterable[str], status: RunStatus) -> int:
    """Sets the status of these runs, and returns how many there are."""
    sql = "UPDATE runs SET status = :status, updated_at = {now} WHERE agent = :agent AND id IN ({values})"
    return tx.execute_among(sql, ids, status=status)


def blocked(tx: Transaction, limit: int) -> list[RunRow]:
    """Returns runs that are blocked."""
    sql = f"SELECT {columns(RunRow)} FROM runs WHERE agent || '' = :agent AND blocked IS NOT NULL LIMIT :limit"
    return tx.all(RunRow, sql, limit=limit)


def insert(tx: Transaction, run_id: str, tenant: str | None, release: str, epoch: int) -> None:
    """Adds a queued run."""
    tx.execute(
        """INSERT INTO runs (agent, id, tenant, release, status, bound_epoch, created_at, updated_at)
        VALUES (:agent, :id, :tenant, :release, 'QUEUED', :epoch, {now}, {now})""",
        id=run_id,
        tenant=tenant,
        release=release,
        epoch=epoch,
    )


def update(tx: Transaction, run_id: str, /, **changes: object) -> None:
    """Sets columns of a run, and marks it for health to count again."""
    sql = f"""UPDATE runs SET updated_at = {{now}}, uncounted = coalesce(uncounted, '') || ' ', {assignments(changes)}
        WHERE agent = :agent AND id = :id"""
    tx.execute(sql, id=run_id, **changes)


def note_pause(tx: Transaction, run_id: str) -> None:
    """Starts `first_turn_since_pause` afresh if the run has been idle. Call it before entering the run."""
    sql = """UPDATE runs SET first_turn = NULL
        WHERE agent = :agent AND id = :id AND status || '' <> 'RUNNING' AND updated_at < :before"""
    tx.execute(sql, id=run_id, before=tx.now - PAUSE_SECONDS)


def first_turn_since_pause(tx: Transaction, run_id: str) -> int:
    """Returns the run's first turn since its calls last paused, which may be the turn that it is in."""
    sql = (
        "UPDATE runs SET first_turn = coalesce(first_turn, turn) WHERE agent = :agent AND id = :id RETURNING first_turn"
    )
    return int(tx.value(sql, id=run_id))


def note_failed_turn(tx: Transaction, run_id: str) -> None:
    """Makes health count a failed turn against the release that the run has now."""
    tx.execute(f"UPDATE runs SET {NOTE_TURN_END} WHERE agent = :agent AND id = :id", id=run_id, ending="true]")


def note_repeated_entry(tx: Transaction, holder: str) -> None:
    """Records the id of a request of which another copy may still arrive, and forgets the ids that are too old to."""
    sql = "DELETE FROM repeated_entries WHERE agent || '' = :agent AND noted_at < :before"
    tx.execute(sql, before=tx.now - _LATEST_COPY_SECONDS)
    sql = "INSERT INTO repeated_entries VALUES (:agent, :holder, :now) ON CONFLICT DO NOTHING"
    tx.execute(sql, holder=holder, now=tx.now)


def was_entry_repeated(tx: Transaction, holder: str) -> bool:
    """Returns whether `note_repeated_entry` has recorded this id."""
    return bool(tx.rows("SELECT 1 FROM repeated_entries WHERE agent = :agent AND holder = :holder", holder=holder))


def move_unfinished(tx: Transaction, release: str, status: RunStatus) -> int:
    """Sets the status of a release's unfinished runs, less the parked. Returns how many changed."""
    return tx.execute(
        f"""UPDATE runs SET status = :status, updated_at = {{now}}
        WHERE {_OURS_UNFINISHED} AND release = :release AND status NOT IN ('PARKED', :status)""",
        release=release,
        status=status,
    )


def count_unfinished(tx: Transaction) -> dict[str, dict[RunStatus, int]]:
    """Counts the unfinished runs by release, then by status."""
    sql = f"SELECT release, status, count(*) FROM runs WHERE agent = :agent AND {UNFINISHED} GROUP BY 1, 2"
    counts: dict[str, dict[RunStatus, int]] = {}
    for release, status, count in tx.rows(sql):
        counts.setdefault(release, {})[RunStatus(status)] = count
    return counts


def count_among(tx: Transaction, ids: Iterable[str]) -> Counter[tuple[str, str]]:
    """Counts these runs by release and status."""
    return Counter(tx.rows_among("SELECT release, status FROM runs WHERE agent = :agent AND id IN ({values})", ids))


def count_queued(tx: Transaction) -> int:
    """Counts the runs that were submitted and never entered, those to be replanned included."""
    sql = f"SELECT count(*) FROM runs WHERE {_OURS_UNFINISHED} AND status <> 'PARKED' AND worker IS NULL"
    return int(tx.value(sql))


def set_payload(tx: Transaction, run_id: str, body: str, release: str, version: int) -> None:
    """Stores a run's queued payload, with the release and the version that wrote it."""
    tx.execute(
        """INSERT INTO payloads (agent, run, body) VALUES (:agent, :run, :body)
        ON CONFLICT (agent, run) DO UPDATE SET body = excluded.body""",
        run=run_id,
        body=body,
    )
    update(tx, run_id, payload_release=release, payload_version=version)


def payload(tx: Transaction, run_id: str) -> Any:
    """Returns a run's queued payload, or None."""
    body = tx.value("SELECT body FROM payloads WHERE agent = :agent AND run = :run", run=run_id)
    return None if body is None else decode(body)


def state(tx: Transaction, run_id: str) -> SavedState | None:
    """Returns a run's saved state."""
    sql = f"SELECT {columns(SavedState)} FROM states WHERE agent = :agent AND run = :run"
    return tx.one(SavedState, sql, run=run_id)


def state_header(tx: Transaction, run_id: str) -> StateHeader | None:
    """Returns a run's saved state, less its body."""
    sql = f"SELECT {columns(StateHeader)} FROM states WHERE agent = :agent AND run = :run"
    return tx.one(StateHeader, sql, run=run_id)


def replace_state(tx: Transaction, run_id: str, release: str, version: int, body: str) -> None:
    """Replaces a state by its conversion. Its revision and `unseen` stay, since it marks the same point in the run."""
    sql = "UPDATE states SET release = :release, version = :version, body = :body WHERE agent = :agent AND run = :run"
    tx.execute(sql, run=run_id, release=release, version=version, body=body)


def park(tx: Transaction, ids: Iterable[str]) -> list[str]:
    """Parks these runs, and returns the ids of those that were not parked or cancelled already."""
    sql = """UPDATE runs SET parked_from = status, status = 'PARKED', holder = NULL, updated_at = {now}
        WHERE agent = :agent AND id IN ({values}) AND status NOT IN ('PARKED', 'CANCELLED') RETURNING id"""
    return [run_id for (run_id,) in tx.rows_among(sql, ids)]


def parked_ids(tx: Transaction, after: str, limit: int) -> list[str]:
    """Returns a page of the ids of parked runs."""
    sql = f"""SELECT id FROM runs WHERE agent = :agent AND {UNFINISHED} AND status = 'PARKED' AND id > :after
        ORDER BY id LIMIT :limit"""
    return [run_id for (run_id,) in tx.rows(sql, after=after, limit=limit)]


def unpark(tx: Transaction, ids: Iterable[str]) -> None:
    """Takes runs out of parking. A finished run is finished again, and any other is replanned."""
    sql = """UPDATE runs SET parked_from = NULL, updated_at = {now},
            status = CASE WHEN parked_from = 'FINISHED' THEN 'FINISHED' ELSE 'REPLAN_REQUIRED' END
        WHERE agent = :agent AND id IN ({values}) AND status || '' = 'PARKED'"""
    tx.execute_among(sql, ids)


def displace(tx: Transaction, ids: Iterable[str]) -> None:
    """Removes these runs' holders, which can then no longer call or save."""
    sql = """UPDATE runs SET holder = NULL, updated_at = {now},
            status = CASE WHEN status = 'RUNNING' THEN 'INTERRUPTED' ELSE status END
        WHERE agent = :agent AND id IN ({values}) AND holder IS NOT NULL"""
    tx.execute_among(sql, ids)


def hold_for_restore(tx: Transaction, reasons: dict[str, str], since: float) -> None:
    """Blocks runs whose state was restored. One that an earlier restore still holds keeps the earlier time."""
    tx.execute_many(
        """UPDATE runs SET blocked = :blocked, blocked_by = 'restore', updated_at = {now},
            restored_to = CASE WHEN blocked_by = 'restore' AND restored_to < :since THEN restored_to ELSE :since END
        WHERE agent = :agent AND id = :id""",
        ({"id": run_id, "blocked": reason, "since": since} for run_id, reason in reasons.items()),
    )


def restored_to(tx: Transaction, run_id: str) -> float:
    """Returns the time of the snapshot whose restoring holds a run, or 0."""
    return float(tx.value("SELECT restored_to FROM runs WHERE agent = :agent AND id = :id", id=run_id) or 0)


def chat_checkpoint(tx: Transaction, run: str) -> KeptCheckpoint | None:
    """Returns what a chat's model had seen, for a framework whose history has no room to say so."""
    text = tx.value("SELECT mark FROM chat_marks WHERE agent = :agent AND run = :run", run=run)
    return msgspec.json.decode(text, type=KeptCheckpoint) if text else None


def note_message(tx: Transaction, run: str, message: str, turn: int) -> list[int]:
    """Records that a turn took a message. Returns the turns that took it before, which may include that one."""
    before = turns_of_message(tx, run, message)
    sql = """INSERT INTO chat_messages (agent, run, message, turn, again) VALUES (:agent, :run, :message, :turn, :again)
        ON CONFLICT (agent, run, message, turn) DO UPDATE SET again = 1"""
    tx.execute(sql, run=run, message=message, turn=turn, again=int(bool(before)))
    return before


def turns_of_message(tx: Transaction, run: str, message: str) -> list[int]:
    """Returns the turns that took a message."""
    sql = "SELECT turn FROM chat_messages WHERE agent = :agent AND run = :run AND message = :message"
    return [turn for (turn,) in tx.rows(sql, run=run, message=message)]


def message_deliveries(tx: Transaction, run: str) -> list[tuple[str, int, int]]:
    """Returns each message of a chat, its turn and whether it had come before, in the order of turns."""
    sql = "SELECT message, turn, again FROM chat_messages WHERE agent = :agent AND run = :run ORDER BY turn"
    return tx.rows(sql, run=run)


def approvals(tx: Transaction, run: str, turn: int, tool: str, digest: str) -> list[IntentRow]:
    """Returns the intents that asked for this call to be approved, newest first."""
    sql = f"""SELECT {columns(IntentRow)} FROM intents
        WHERE agent = :agent AND run = :run AND tool = :tool AND digest = :digest AND approval IS NOT NULL
            AND turn <= :turn AND coalesce(carried_to, turn) >= :turn
        ORDER BY created_at DESC, id DESC"""
    return tx.all(IntentRow, sql, run=run, turn=turn, tool=tool, digest=digest)


def add_refused_turn(
    tx: Transaction, release: str, run: str, cause: TurnFailure, came_from: str | None, epoch: int
) -> None:
    """Counts a refused turn against the release that should have taken it. A run's refusals share one row."""
    tx.execute(
        """INSERT INTO failed_turns (agent, release, run, cause, came_from, turns, epoch, at)
        VALUES (:agent, :release, :run, :cause, :came_from, 1, :epoch, {now})
        ON CONFLICT (agent, release, run, cause) DO UPDATE SET
            came_from = excluded.came_from, turns = failed_turns.turns + 1, epoch = excluded.epoch, at = excluded.at""",
        release=release,
        run=run,
        cause=cause,
        came_from=came_from,
        epoch=epoch,
    )


def count_refused_or_blamed(tx: Transaction, epoch: int, blamed: str) -> dict[str, int]:
    """Returns, by release, how many runs have had such a turn from this epoch on.

    `blamed` also answers for the runs that it left in a state that another release can't read.
    """
    sql = """SELECT CASE WHEN cause = 'state' AND came_from = :blamed THEN came_from ELSE release END,
            count(DISTINCT run)
        FROM failed_turns WHERE agent || '' = :agent AND epoch >= :epoch GROUP BY 1"""
    return dict(tx.rows(sql, epoch=epoch, blamed=blamed))


def count_refused(tx: Transaction, epoch: int) -> dict[str, int]:
    """Returns, by release, how many runs have had a turn refused from this epoch on."""
    sql = """SELECT release, count(DISTINCT run) FROM failed_turns
        WHERE agent || '' = :agent AND epoch >= :epoch GROUP BY 1 ORDER BY 1"""
    return dict(tx.rows(sql, epoch=epoch))


def count_refused_turns(tx: Transaction, since: float) -> dict[str, int]:
    """Returns, by release, the refused turns of the runs that have had one since then."""
    sql = (
        "SELECT release, CAST(sum(turns) AS BIGINT) FROM failed_turns WHERE agent = :agent AND at >= :since GROUP BY 1"
    )
    return dict(tx.rows(sql, since=since))


def count_unserved(tx: Transaction, epoch: int, release: str) -> int:
    """Returns how many runs the release has refused from this epoch on by a fault of its own, and not of a deploy."""
    sql = """SELECT count(DISTINCT run) FROM failed_turns WHERE agent = :agent AND release = :release
        AND epoch >= :epoch AND cause IN ('load', 'state')"""
    return int(tx.value(sql, epoch=epoch, release=release))
