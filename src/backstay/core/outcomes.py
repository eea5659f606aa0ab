"""The outcome of a write, from what its tool was seen to do and how the tool ended.

`judge` holds the rule. A *change* is an action that may alter something outside the process, such as a POST or a
committed INSERT.
"""

from collections.abc import Iterable, Sequence
from enum import StrEnum
from fnmatch import fnmatchcase
from typing import Literal

from msgspec import Struct

from backstay.core.calls import Outcome
from backstay.core.release import Tool

End = Literal["returned", "raised", "interrupted"]
"""How a tool ended. A timeout or a cancellation is `interrupted`."""


class ActionStatus(StrEnum):
    """What became of an action."""

    ACCEPTED = "accepted"
    MADE = "made"
    """It was done, on a channel that gives no answer that we can read, such as a file or a raw socket."""
    REFUSED = "refused"
    NO_CONNECTION = "no connection"
    STOPPED = "stopped by Backstay"
    IN_FLIGHT = "still in flight"
    UNANSWERED = "no clear answer"
    UNSEEN = "can't be watched"
    """It may or may not have changed anything."""


_NOT_APPLIED = (ActionStatus.REFUSED, ActionStatus.NO_CONNECTION, ActionStatus.STOPPED)
_LOOKUP_FAILED = (ActionStatus.REFUSED, ActionStatus.NO_CONNECTION, ActionStatus.UNANSWERED)


class Action(Struct):
    """One thing that a tool did outside its process. It holds no body, header, query or SQL value."""

    verb: str
    """An HTTP method, an SQL keyword, or a word such as `mail`."""
    target: str
    """A host, a path or a program."""
    answer: ActionStatus
    is_change: bool = True
    status: int | str | None = None
    is_undeclared: bool = False
    """The tool declares its destinations, and this request went elsewhere."""
    is_request: bool = False
    """It is an HTTP request."""
    is_lookup: bool = False
    """It is a POST that only asks for something, such as a token."""

    def __str__(self) -> str:
        status = "" if self.status is None else f" ({self.status})"
        return f"{self.verb} {self.target}: {self.answer}{status}"


class JudgedOutcome(Struct, frozen=True):
    """An outcome, and the action that decided it if one did."""

    outcome: Outcome
    cause: Action | None = None


def is_change(method: str, tool: Tool) -> bool:
    """Says whether an HTTP request with this method counts as a change."""
    return tool.gets_write if method == "GET" else method not in ("HEAD", "OPTIONS")


def answer_of_status(status: int, has_key: bool) -> ActionStatus:
    """Says what an HTTP status proves about a change. `has_key` is whether the request had an idempotency key."""
    # 408 and 499 are timeouts. With a key, 409 means that an earlier request is still being worked on.
    # After a 301, clients go on with a GET, whose answer says nothing about the change.
    if status >= 500 or status in (301, 408, 499) or (status == 409 and has_key):
        return ActionStatus.UNANSWERED
    return ActionStatus.REFUSED if status >= 400 or status in (307, 308) else ActionStatus.ACCEPTED


def judge(actions: Sequence[Action], end: End) -> JudgedOutcome:
    """Decides a write's outcome. It is `FAILED` or `NOT_SENT` only if no change can have been applied."""
    if end == "interrupted":
        return JudgedOutcome(Outcome.UNKNOWN)
    changes = [action for action in actions if action.is_change]
    declared = [action for action in changes if not action.is_undeclared]
    # Once a declared change was applied, a request elsewhere, such as telemetry, can't unsettle the success.
    if end == "returned" and _first(declared, ActionStatus.ACCEPTED, ActionStatus.MADE):
        changes = declared
    if open_change := _first(changes, ActionStatus.UNANSWERED, ActionStatus.IN_FLIGHT):
        return JudgedOutcome(Outcome.UNKNOWN, open_change)

    applied = _first(changes, ActionStatus.ACCEPTED) or _first(changes, ActionStatus.MADE)
    if end == "returned" and applied and not (applied.is_undeclared and _first(declared, *_NOT_APPLIED)):
        return JudgedOutcome(Outcome.SUCCEEDED)
    not_applied = _first(changes, ActionStatus.REFUSED) or _first(changes, *_NOT_APPLIED)
    if not_applied is None and actions:
        # The tool may have failed to connect, or to get a token, before it got as far as a change.
        last = next((action for action in reversed(actions) if action.answer != ActionStatus.UNSEEN), actions[-1])
        not_applied = (
            last if last.answer in (_LOOKUP_FAILED if last.is_lookup else (ActionStatus.NO_CONNECTION,)) else None
        )
    if end == "returned" and not_applied is None:
        return JudgedOutcome(Outcome.SUCCEEDED)
    # The tool failed, or one of its changes did. That settles it only if no other change can have been applied.
    if possible := applied or _first(changes, ActionStatus.UNSEEN):
        return JudgedOutcome(Outcome.UNKNOWN, possible)
    if not_applied and not_applied.answer != ActionStatus.REFUSED:
        return JudgedOutcome(Outcome.NOT_SENT, not_applied)
    return JudgedOutcome(Outcome.FAILED, not_applied)


def has_failed_change(actions: Sequence[Action]) -> bool:
    """Says whether a change that is part of the effect was refused, or never left."""
    return any(each.is_change and not each.is_undeclared and each.answer in _NOT_APPLIED for each in actions)


def _first(actions: Sequence[Action], *answers: ActionStatus) -> Action | None:
    for action in actions:
        if action.answer in answers:
            return action
    return None


def is_declared(destinations: Iterable[str], host: str, port: int | None = None) -> bool:
    """Says whether a connection goes to a declared destination: a host or a pattern, with or without a port.

    A DNS lookup has no port yet, so it fits any.
    """
    host = host.lower().strip("[]").rstrip(".")
    return any(
        fnmatchcase(host, pattern) and (port is None or wanted in (None, port))
        for pattern, wanted in map(split_destination, destinations)
    )


def address_of(destination: str) -> str:
    """Returns a destination without the scheme and the path of a URL, which no connection is held to."""
    return destination.lower().rpartition("://")[2].partition("/")[0]


def split_destination(destination: str) -> tuple[str, int | None]:
    """Returns a destination's host or pattern, and its port if it names one. It may be written as a URL."""
    address = address_of(destination)
    host, _, port = address.rpartition(":")
    if port.isdecimal() and (":" not in host or host.endswith("]")):
        return host.strip("[]"), int(port)
    return address.strip("[]"), None
