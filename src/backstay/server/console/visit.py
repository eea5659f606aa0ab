"""What a view is given, and what it answers with."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, urlencode

import msgspec
from starlette.datastructures import QueryParams

from backstay.control.history import history
from backstay.control.status import Status, status
from backstay.core.errors import InvalidInput
from backstay.core.events import Event
from backstay.server.access import CheckedBackend
from backstay.server.console.jobs import Jobs
from backstay.server.console.promoted_code import PromotedCode
from backstay.server.console.sessions import Session
from backstay.server.registry import all_operations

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
