"""Finds the events that people are to be notified of. It reads no payload, so a notification holds no arguments.

Each recipient has a cursor in the ledger for each topic. A topic that was just sent stays quiet for a while, and all
that happened meanwhile becomes one item. The others go out at once, so a storm of unknown effects never delays a halt.
"""

from typing import Any

from backstay.core.record import Record
from backstay.core.values import checked_name, decode
from backstay.engine.operations import Context, Role, operation
from backstay.store import intents, webhooks
from backstay.store.transaction import Transaction

_QUIET_SECONDS = {
    "halted": 0.0,
    "resumed": 0.0,
    "rolled_back": 0.0,
    "verdict": 0.0,
    "budget": 300.0,
    "drift": 300.0,
    "unknown": 300.0,
    "approval": 60.0,
}
_SENDING_SECONDS = 120.0
_RETRY_SECONDS = 30.0


class Notification(Record, frozen=True):
    """The new events of one topic."""

    topic: str
    count: int
    kind: str
    """That of the latest event, which `facts` is also of."""
    facts: dict[str, Any]


class NotificationBatch(Record, frozen=True):
    """The notifications that one sender has claimed, and must then pass to `finish_news`."""

    news: list[Notification]
    """In the order of their latest events."""
    last_event: int


@operation(Role.OPERATOR)
def take_news(context: Context, recipient: str, sender: str) -> NotificationBatch | None:
    """Take what a recipient has yet to be told, unless another sender has. A new recipient is told nothing earlier."""
    checked_name(recipient, "a recipient")
    checked_name(sender, "a sender")
    with context.read() as tx:
        cursors, last = _free_cursors(tx, recipient), webhooks.last_event(tx)
        is_known = webhooks.delivered(tx, f"{recipient}:halted") is not None
        is_far_behind = last - min(cursors.values(), default=last) >= webhooks.QUIET_EVENTS
        if is_known and not (is_far_behind or webhooks.count_topics(tx, cursors, last)):
            return None
    last = context.store.last_settled_event(context.agent)
    with context.read() as tx:
        cursors = _free_cursors(tx, recipient)
        found = webhooks.count_topics(tx, cursors, last)
    with context.write() as tx:
        for topic in () if is_known else _QUIET_SECONDS:
            webhooks.start(tx, f"{recipient}:{topic}", last)
        if not cursors.items() <= _free_cursors(tx, recipient).items():
            return None  # Another sender got there first.
        for topic, cursor in cursors.items():
            webhooks.claim(tx, f"{recipient}:{topic}", sender, _SENDING_SECONDS)
            if topic not in found:
                webhooks.advance(tx, f"{recipient}:{topic}", sender, max(cursor, last), 0)
        news = [_notification(tx, topic, *found[topic]) for topic in sorted(found, key=lambda topic: found[topic][1])]
    return NotificationBatch(news, last) if news else None


@operation(Role.OPERATOR)
def finish_news(context: Context, recipient: str, sender: str, topics: list[str], last_event: int | None) -> None:
    """Note that these topics were sent up to `last_event`. With none, sending failed and is tried again later."""
    with context.write() as tx:
        for topic in _QUIET_SECONDS.keys() & topics:
            endpoint = f"{recipient}:{topic}"
            if last_event is None:
                webhooks.advance(tx, endpoint, sender, webhooks.delivered(tx, endpoint) or 0, _RETRY_SECONDS)
            else:
                webhooks.advance(tx, endpoint, sender, last_event, _QUIET_SECONDS[topic])


def _free_cursors(tx: Transaction, recipient: str) -> dict[str, int]:
    free = webhooks.free_cursors(tx)
    return {topic: free[endpoint] for topic in _QUIET_SECONDS if (endpoint := f"{recipient}:{topic}") in free}


def _notification(tx: Transaction, topic: str, count: int, latest: int) -> Notification:
    [event] = webhooks.notable(tx, latest - 1, latest)
    return Notification(topic, count, event.kind, facts_of(tx, event))


def facts_of(tx: Transaction, event: webhooks.Notable) -> dict[str, Any]:
    """Returns what may be said of an event outside Backstay."""
    if row := intents.get(tx, event.subject):
        return {"intent": row.id, "tool": row.tool, "run": row.run, "release": row.release}
    # What a budget has spent may be the argument of a single call.
    return {name: value for name, value in decode(event.facts).items() if name != "spent"}
