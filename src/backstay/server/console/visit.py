"""What a view is given and what it returns, and reading fields, searches and page positions from a request."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Generic, NamedTuple, TypeVar
from urllib.parse import quote, urlencode

import msgspec
from starlette.datastructures import QueryParams

from backstay.control.status import Status, history, status
from backstay.core.errors import BackstayError, InvalidInput, Refused
from backstay.core.events import Event, Search, read_time
from backstay.core.record import Record
from backstay.core.values import note
from backstay.server.access import CheckedBackend
from backstay.server.console.release_code import CompensationJobs, PromotedCode
from backstay.server.console.sessions import Session
from backstay.server.openapi import all_operations

T = TypeVar("T")
PAGE = 50


class Page(NamedTuple):
    """A view's answer: a template and its values."""

    template: str
    values: dict[str, Any]
    live: bool = False
    """Whether it updates itself. A plan or a review doesn't, so that a person confirms what they have read."""
    problem: BackstayError | None = None
    """What was wrong with the request, shown above the page."""


class FormResult(NamedTuple):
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
    """One request to an agent's page or form, with the session and the backend that it acts through."""

    session: Session
    backend: CheckedBackend
    path: Mapping[str, str]
    query: QueryParams
    form: QueryParams
    jobs: CompensationJobs
    runs_code: bool
    agents: list[str]
    """All that the session reaches."""
    is_poll: bool

    @cached_property
    def status(self) -> Status:
        """The agent's status, read once for each request."""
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
        """The reason or note that the form carries."""
        return self.form.get("reason", "").strip()

    def may(self, operation: str) -> bool:
        """Returns whether the session's role allows the operation of this name."""
        return self.backend.may(all_operations()[operation])

    def with_code(self) -> PromotedCode:
        """Returns the backend for procedures that run a release's code."""
        return PromotedCode(self.backend, allowed=self.runs_code)

    def url(self, *parts: str, **query: object) -> str:
        """Returns the address of one of this agent's pages."""
        return agent_url(self.session, self.backend.agent, *parts, **query)

    def is_author_of(self, event: Event) -> bool:
        """Returns whether an event has this session's actor and this form's note."""
        return (event.actor, note_of(event)) == (self.session.token.actor, note(self.reason))

    def too_late(self, what: str, event: Event | None, since: str = "", actor: str | None = None) -> Refused:
        """Returns the refusal for a form that someone else's action, `event`, has overtaken."""
        by = f" by {name}" if (name := actor or (event and event.actor)) else ""
        said = f": “{theirs}”" if (theirs := note_of(event)) else ""
        lost = f"Your note was not recorded: “{self.reason}”" if self.reason else ""
        return Refused(what + by + said, hint=f"{since} {lost}".strip())


def last_event(events: Sequence[Event], *kinds: str) -> Event | None:
    """Returns the latest event of one of these kinds. `events` are oldest first."""
    return next((event for event in reversed(events) if event.kind in kinds), None)


def note_of(event: Event | None) -> str:
    """Returns what a person wrote with an action, or an empty text."""
    known = event.facts | (event.payload or {}) if event else {}
    return str(known.get("note") or known.get("reason") or "")


def agent_url(session: Session, agent: str, *parts: str, **query: object) -> str:
    """Returns the address of an agent's page in a session. Empty query values are left out."""
    path = "/".join(quote(part, safe="") for part in (agent, *parts))
    given = urlencode({name: value for name, value in query.items() if value}, doseq=True)
    return f"{session.root}/agents/{path}{'?' if given else ''}{given}"


def field(values: QueryParams, name: str, kind: type[T]) -> T | None:
    """Returns a query's or a form's field as `kind`, or None if it is absent or empty."""
    if not (text := values.get(name, "").strip()):
        return None
    try:
        return msgspec.convert(text, kind, strict=False)
    except msgspec.ValidationError:
        raise InvalidInput(f"{name} can't be {text[:80]!r}") from None


class Listing(Record, Generic[T], frozen=True):
    """A page of a list, newest first."""

    rows: list[T]
    has_newer: bool
    has_older: bool


def is_search(query: QueryParams) -> bool:
    """Returns whether an address asks for a search, which may read the whole ledger."""
    return any(query.get(name, "").strip() for name in Search.__struct_fields__)


def list_page(
    visit: Visit,
    template: str,
    fetch: Callable[[Search, int, bool, str | None], list[T]],
    filters: dict[str, Any],
    **values: Any,
) -> Page:
    """Returns a page of the list of runs or of effects. It is live unless it shows a search.

    `fetch` takes the search, a size, whether the newest come first, and the id to go on from.
    """
    typed = {name: field(visit.query, name, str) for name in Search.__struct_fields__}
    values |= {"filters": filters | typed, "found": Listing[T]([], False, False), "searched_at": None}
    now = time.time()
    try:
        since, until = (read_time(text, now) if text else None for text in (typed["since"], typed["until"]))
    except InvalidInput as error:
        return Page(template, values, problem=error)
    values["found"] = _listing(visit, partial(fetch, Search(typed["id"], typed["tenant"], typed["text"], since, until)))
    if is_search(visit.query):
        return Page(template, values | {"searched_at": now})
    return Page(template, values, live=True)


def _listing(visit: Visit, fetch: Callable[[int, bool, str | None], list[T]]) -> Listing[T]:
    """Returns the rows that the address asks for, or the first page if none is left there."""
    if newer_than := field(visit.query, "newer", str):
        found = fetch(PAGE + 1, False, newer_than)
        if len(found) > PAGE:
            return Listing(found[:PAGE][::-1], has_newer=True, has_older=True)
    elif (older_than := field(visit.query, "older", str)) and (found := fetch(PAGE + 1, True, older_than)):
        return Listing(found[:PAGE], has_newer=True, has_older=len(found) > PAGE)
    found = fetch(PAGE + 1, True, None)
    return Listing(found[:PAGE], has_newer=False, has_older=len(found) > PAGE)
