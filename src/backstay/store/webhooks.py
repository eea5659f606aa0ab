"""Each webhook's place in an agent's ledger, and the events that it announces."""

from backstay.core.record import Record
from backstay.store.transaction import Transaction, columns

_PAGE_SIZE = 100
_THIS = "agent = :agent AND endpoint = :endpoint"


class Notable(Record, frozen=True):
    id: int
    subject: str
    kind: str
    at: int
    actor: str
    facts: str
    hash: str


def last_event(tx: Transaction) -> int:
    """Of any agent. Lower ids may be yet to commit."""
    return int(tx.value("SELECT coalesce(max(id), 0) FROM events"))


def notable(tx: Transaction, after: int, last: int) -> list[Notable]:
    # The concatenation keeps the planner on the primary key.
    return tx.all(
        Notable,
        f"""SELECT {columns(Notable)} FROM events WHERE agent || '' = :agent AND id > :after AND id <= :last AND (
            kind IN ('approval_wanted', 'canary_verdict', 'rolled_back')
            OR (kind IN ('settled', 'expired') AND facts LIKE :unknown)
        ) ORDER BY id LIMIT :limit""",
        after=after,
        last=last,
        unknown='{"outcome":"UNKNOWN"%',
        limit=_PAGE_SIZE,
    )


def delivered(tx: Transaction, endpoint: str) -> int | None:
    found: int | None = tx.value(f"SELECT delivered FROM webhook_cursors WHERE {_THIS}", endpoint=endpoint)
    return found


def start(tx: Transaction, endpoint: str, after: int) -> None:
    sql = "INSERT INTO webhook_cursors VALUES (:agent, :endpoint, :after, '', 0) ON CONFLICT DO NOTHING"
    tx.execute(sql, endpoint=endpoint, after=after)


def claim(tx: Transaction, endpoint: str, replica: str, seconds: float) -> int | None:
    """The last event delivered, or None while the cursor is held."""
    found: int | None = tx.value(
        f"""UPDATE webhook_cursors SET replica = :replica, held_until = {{now}} + :seconds
        WHERE {_THIS} AND held_until <= {{now}} RETURNING delivered""",
        endpoint=endpoint,
        replica=replica,
        seconds=seconds,
    )
    return found


def advance(tx: Transaction, endpoint: str, replica: str, after: int, hold_seconds: float) -> bool:
    """False if another replica has taken over."""
    sql = f"""UPDATE webhook_cursors SET delivered = :after, held_until = {{now}} + :seconds
        WHERE {_THIS} AND replica = :replica"""
    return bool(tx.execute(sql, endpoint=endpoint, replica=replica, after=after, seconds=hold_seconds))
