"""What a store notes about having been restored.

It can't know which epochs and event ids were given out after its backup, so it takes its next ones from the clock.
"""

from collections.abc import Iterable
from typing import NamedTuple

from backstay.store import agents
from backstay.store.transaction import Transaction

_EPOCHS_AN_ERA = 1_000_000


class StoredEvent(NamedTuple):
    """An event's columns, as they are stored."""

    id: int
    hash: str
    agent: str
    subject: str
    kind: str
    at: int
    actor: str
    facts: str
    seal: str | None
    salt: str | None
    payload: str | None


def era_of(epoch: int) -> int:
    """A restore starts a new era, in which a forgotten release's id may come to mean another."""
    return epoch // _EPOCHS_AN_ERA


def start_era(tx: Transaction) -> int:
    epoch = max(int(tx.now), era_of(agents.raise_epoch(tx)) + 1) * _EPOCHS_AN_ERA
    agents.update(tx, epoch=epoch)
    return epoch


def renumber_last_event(tx: Transaction) -> None:
    """So that whoever tails the ledger from a forgotten id misses nothing."""
    number = max(int(tx.now * 1e6), tx.value("SELECT max(id) + 1 FROM events"))
    last = "SELECT max(id) FROM events WHERE agent = :agent AND subject = ''"
    tx.execute(f"UPDATE events SET id = :number WHERE id = ({last})", number=number)


def remembers_until(tx: Transaction) -> float | None:
    """None unless a restore awaits the operator's word."""
    moment: float | None = tx.value("SELECT remembers_until FROM restores WHERE agent = :agent")
    return moment


def begin_restore(tx: Transaction, moment: float) -> None:
    tx.execute("INSERT INTO restores VALUES (:agent, :moment)", moment=moment)


def end_restore(tx: Transaction) -> None:
    tx.execute("DELETE FROM restores WHERE agent = :agent")


def last_event_time(tx: Transaction) -> float:
    """Of any agent."""
    return float(tx.value("SELECT at FROM events ORDER BY id DESC LIMIT 1") or 0) / 1e6


def held_runs(tx: Transaction) -> list[str]:
    return [run for (run,) in tx.rows("SELECT id FROM runs WHERE agent = :agent AND holder IS NOT NULL")]


def event_hashes(tx: Transaction, ids: Iterable[int]) -> set[str]:
    """Of any agent."""
    return {digest for (digest,) in tx.rows_among("SELECT hash FROM events WHERE id IN ({values})", ids)}


def stored_events(tx: Transaction, ids: Iterable[int]) -> dict[int, StoredEvent]:
    """Of any agent, by id."""
    sql = f"SELECT {', '.join(StoredEvent._fields)} FROM events WHERE id IN ({{values}})"
    return {row[0]: StoredEvent(*row) for row in tx.rows_among(sql, ids)}


def chain_hashes(tx: Transaction, subject: str) -> list[str]:
    """The hashes of one chain, oldest first."""
    rows = tx.rows("SELECT id, hash FROM events WHERE agent = :agent AND subject = :subject", subject=subject)
    return [digest for _, digest in sorted(rows)]


def suspend_tokens(tx: Transaction) -> None:
    tx.execute("INSERT INTO suspended_tokens SELECT id FROM tokens WHERE revoked_at IS NULL")
    tx.execute("UPDATE tokens SET revoked_at = {now} WHERE revoked_at IS NULL")


def suspended_tokens(tx: Transaction) -> set[str]:
    return {token for (token,) in tx.rows("SELECT id FROM suspended_tokens")}


def end_suspension(tx: Transaction, token: str, *, trusted: bool) -> None:
    if tx.execute("DELETE FROM suspended_tokens WHERE id = :id", id=token) and trusted:
        tx.execute("UPDATE tokens SET revoked_at = NULL WHERE id = :id", id=token)
