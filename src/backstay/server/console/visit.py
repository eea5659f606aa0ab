"""What a view is given and what it returns, and reading fields, searches and page positions from a request."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar
from urllib.parse import quote, urlencode

import msgspec
from starlette.datastructures import QueryParams

from backstay.control.status import Status, history, status
from backstay.core.errors import InvalidInput
from backstay.core.events import Event, Search, read_time
from backstay.core.record import Record
from backstay.server.access import CheckedBackend
from backstay.server.console.release_code import Jobs, PromotedCode
from backstay.server.console.sessions import Session
from backstay.server.openapi import all_operations

T = TypeVar("T")


class Page(NamedTuple):
    template: str
    values: dict[str, Any]
    live: bool = False
    """A page that someone confirms from is not live: what they read must be what they confirm."""


class Done(NamedTuple):
    """An action's answer: the page to go to, and what to say there."""

    url: str
    message: str = ""
    effect: str | None = None
    """The effect that the message is about."""
    is_partial: bool = False
    """Some of what was asked for was not done."""
    state: str = ""
    """How things stood when the message was true. It is filled in after the action."""


@dataclass
class Visit:
    session: Session
    backend: CheckedBackend
    path: Mapping[str, str]
    query: QueryParams
    form: QueryParams
    jobs: Jobs
    runs_code: bool
    agents: list[str]
    """All that the session reaches."""
    is_poll: bool

    @cached_property
    def status(self) -> Status:
        return self.backend.call(status)

    @cached_property
    def halt(self) -> Event | None:
        """The halt that is in force."""
        return next(iter(self.backend.call(history, ("halted",), 1)), None) if self.status.halted else None

    def forget_status(self) -> None:
        """Drops what was read before an action."""
        for name in ("status", "halt"):
            vars(self).pop(name, None)

    @property
    def reason(self) -> str:
        return self.form.get("reason", "").strip()

    def may(self, operation: str) -> bool:
        return self.backend.may(all_operations()[operation])

    def with_code(self) -> PromotedCode:
        return PromotedCode(self.backend, allowed=self.runs_code)

    def url(self, *parts: str, **query: object) -> str:
        return agent_url(self.session, self.backend.agent, *parts, **query)


def agent_url(session: Session, agent: str, *parts: str, **query: object) -> str:
    path = "/".join(quote(part, safe="") for part in (agent, *parts))
    given = urlencode({name: value for name, value in query.items() if value}, doseq=True)
    return f"{session.root}/agents/{path}{'?' if given else ''}{given}"


def field(values: QueryParams, name: str, kind: type[T]) -> T | None:
    """None if it is absent or empty."""
    if not (text := values.get(name, "").strip()):
        return None
    try:
        return msgspec.convert(text, kind, strict=False)
    except msgspec.ValidationError:
        raise InvalidInput(f"{name} can't be {text[:80]!r}") from None


PAGE = 50


class Listing(Record, Generic[T], frozen=True):
    """A page of a list, newest first."""

    rows: list[T]
    has_newer: bool
    has_older: bool


def search_of(visit: Visit) -> tuple[Search, dict[str, str | None]]:
    """Returns the search that the address asks for, and its fields as they were typed."""
    typed = {name: field(visit.query, name, str) for name in Search.__struct_fields__}
    since, until = (read_time(text, time.time()) if text else None for text in (typed["since"], typed["until"]))
    return Search(typed["id"], typed["tenant"], typed["text"], since, until), typed


def listing(visit: Visit, fetch: Callable[[int, bool, str | None], list[T]]) -> Listing[T]:
    """Returns the page that the address asks for, or the first if that one has emptied.

    `fetch` takes a size, whether the newest come first, and the id to go on from.
    """
    if newer_than := field(visit.query, "newer", str):
        found = fetch(PAGE + 1, False, newer_than)
        if len(found) > PAGE:
            return Listing(found[:PAGE][::-1], has_newer=True, has_older=True)
    elif (older_than := field(visit.query, "older", str)) and (found := fetch(PAGE + 1, True, older_than)):
        return Listing(found[:PAGE], has_newer=True, has_older=len(found) > PAGE)
    found = fetch(PAGE + 1, True, None)
    return Listing(found[:PAGE], has_newer=False, has_older=len(found) > PAGE)
