"""Each webhook's and recipient's place in an agent's ledger, and the events that it announces."""

from backstay.core.record import Record
from backstay.store.transaction import Transaction, columns

_PAGE_SIZE = 100
_THIS = "agent = :agent AND endpoint = :endpoint"

QUIET_EVENTS = 2000
"""So many events with nothing to announce are read again each time, rather than paying for a write."""

_TOPICS = {
    "halted": "kind = 'halted'",
    "resumed": "kind = 'resumed'",
    "rolled_back": "kind = 'rolled_back'",
    "verdict": """kind IN ('canary_verdict', 'health_verdict')
        AND replace(replace(facts, '"verdict":"worse","reason"', ''), '"verdict":"changed","reason"', '') <> facts""",
    "budget": "kind = 'budget_exhausted'",
    "drift": "kind = 'drift'",
    "unknown": """kind IN ('settled', 'expired') AND substr(facts, 2, 19) = '"outcome":"UNKNOWN"'""",
    "approval": "kind = 'approval_wanted'",
}
"""What people are told. A webhook also gets each canary's other verdicts, and what ends an alert."""
_NOTABLE = f"(kind IN ('canary_verdict', 'health_accepted', 'drift_ended') OR {' OR '.join(_TOPICS.values())})"


class Notable(Record, frozen=True):
    """An event that a webhook announces, less its payload."""

    id: int
    subject: str
    kind: str
    at: int
    actor: str
    facts: str
    hash: str


def last_event(tx: Transaction) -> int:
    """Returns the highest event id of any agent. Lower ids may be yet to commit."""
    return int(tx.value("SELECT coalesce(max(id), 0) FROM events"))


def notable(tx: Transaction, after: int, last: int) -> list[Notable]:
    """Returns a page of the events in this range that a webhook announces."""
    # The concatenation keeps the planner on the primary key.
    return tx.all(
        Notable,
        f"""SELECT {columns(Notable)} FROM events WHERE agent || '' = :agent AND id > :after AND id <= :last
        AND {_NOTABLE} ORDER BY id LIMIT :limit""",
        after=after,
        last=last,
        limit=_PAGE_SIZE,
    )


def count_topics(tx: Transaction, places: dict[str, int], last: int) -> dict[str, tuple[int, int]]:
    """Returns, for each topic that has events after its place, how many there are and the id of the latest."""
    if not places:
        return {}
    cases = " ".join(f"WHEN {_TOPICS[topic]} AND id > :after_{topic} THEN '{topic}'" for topic in places)
    sql = f"""SELECT CASE {cases} END, count(*), max(id) FROM events
        WHERE agent || '' = :agent AND id > :after AND id <= :last AND {_NOTABLE} GROUP BY 1"""
    afters = {f"after_{topic}": place for topic, place in places.items()}
    rows = tx.by_index(sql, after=min(places.values()), last=last, **afters)
    return {topic: (count, latest) for topic, count, latest in rows if topic}


def free_cursors(tx: Transaction) -> dict[str, int]:
    """Returns the last event delivered to each endpoint whose cursor nobody holds."""
    return dict(tx.rows("SELECT endpoint, delivered FROM webhook_cursors WHERE agent = :agent AND held_until <= {now}"))


def delivered(tx: Transaction, endpoint: str) -> int | None:
    """Returns the last event that was delivered to an endpoint, or None if the endpoint is new."""
    found: int | None = tx.value(f"SELECT delivered FROM webhook_cursors WHERE {_THIS}", endpoint=endpoint)
    return found


def start(tx: Transaction, endpoint: str, after: int) -> None:
    """Gives a new endpoint a cursor after this event."""
    sql = "INSERT INTO webhook_cursors VALUES (:agent, :endpoint, :after, '', 0) ON CONFLICT DO NOTHING"
    tx.execute(sql, endpoint=endpoint, after=after)


def claim(tx: Transaction, endpoint: str, replica: str, seconds: float) -> int | None:
    """Takes an endpoint's cursor and returns the last event delivered, or None while a replica holds it."""
    found: int | None = tx.value(
        f"""UPDATE webhook_cursors SET replica = :replica, held_until = {{now}} + :seconds
        WHERE {_THIS} AND held_until <= {{now}} RETURNING delivered""",
        endpoint=endpoint,
        replica=replica,
        seconds=seconds,
    )
    return found


def advance(tx: Transaction, endpoint: str, replica: str, after: int, hold_seconds: float) -> bool:
    """Moves a cursor on. Returns False if another replica has taken it over."""
    sql = f"""UPDATE webhook_cursors SET delivered = :after, held_until = {{now}} + :seconds
        WHERE {_THIS} AND replica = :replica"""
    return bool(tx.execute(sql, endpoint=endpoint, replica=replica, after=after, seconds=hold_seconds))
