"""What a view is given, and what it answers with."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, urlencode

import msgspec
from starlette.datastructures import QueryParams

from backstay.control.rollback.plan import Choice
from backstay.control.status import Status, status
from backstay.core.errors import InvalidInput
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
    url: str
    message: str = ""


@dataclass
class Visit:
    session: Session
    backend: CheckedBackend
    path: Mapping[str, str]
    query: QueryParams
    form: QueryParams
    jobs: Jobs
    runs_code: bool

    @cached_property
    def status(self) -> Status:
        return self.backend.call(status)

    def forget_status(self) -> None:
        vars(self).pop("status", None)

    @property
    def reason(self) -> str:
        return self.form.get("reason", "").strip()

    def may(self, operation: str) -> bool:
        return self.backend.may(all_operations()[operation])

    def with_code(self, confirmed: Choice | None = None) -> PromotedCode:
        return PromotedCode(self.backend, allowed=self.runs_code, confirmed=confirmed)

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
