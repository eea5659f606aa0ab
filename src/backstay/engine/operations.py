"""The protocol of whole operations, which the runtime and the commands call in process or over HTTP.

An operation is a function of a `Context` and of arguments that convert to and from JSON by their annotations.
Declaring one is all it takes: the server's routes, their roles and the client follow from `OPERATIONS`.
"""

from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Concatenate, Generic, Protocol, TypeVar

from backstay.engine.catalog import Catalog
from backstay.engine.io import Io, P, T
from backstay.store import Store
from backstay.store.transaction import Transaction

RequestT = TypeVar("RequestT")


class Role(StrEnum):
    VIEWER = "viewer"
    AGENT = "agent"
    CI = "ci"
    APPROVER = "approver"
    OPERATOR = "operator"

    def includes(self, needed: "Role") -> bool:
        return needed in (self, Role.VIEWER) or self == Role.OPERATOR or (self, needed) == (Role.CI, Role.AGENT)


@dataclass
class Context:
    """One caller's access to one agent."""

    store: Store
    agent: str
    actor: str
    catalog: Catalog = field(default_factory=Catalog)
    scope: tuple[str, ...] | None = None
    """The agents that the caller's token is for. None if it may know of all."""

    def read(self) -> AbstractContextManager[Transaction]:
        return self.store.read(self.agent)

    def write(self, actor: str | None = None) -> AbstractContextManager[Transaction]:
        return self.store.write(self.agent, actor or self.actor)


@dataclass(frozen=True)
class Operation(Generic[P, T]):
    name: str
    role: Role
    function: Callable[Concatenate[Context, P], T]


@dataclass(frozen=True)
class HotOperation(Generic[RequestT, T]):
    """Takes one record, and shares its commit with concurrent callers. Asking twice does it once."""

    name: str
    role: Role
    function: Callable[[Context, Io, RequestT], Coroutine[Any, Any, T]]


OPERATIONS: dict[str, Operation[..., Any] | HotOperation[Any, Any]] = {}


def operation(role: Role) -> Callable[[Callable[Concatenate[Context, P], T]], Operation[P, T]]:
    def declare(function: Callable[Concatenate[Context, P], T]) -> Operation[P, T]:
        declared = Operation(function.__name__, role, function)
        _register(declared)
        return declared

    return declare


def hot_operation(
    function: Callable[[Context, Io, RequestT], Coroutine[Any, Any, T]],
) -> HotOperation[RequestT, T]:
    declared = HotOperation(function.__name__, Role.AGENT, function)
    _register(declared)
    return declared


def _register(declared: Operation[..., Any] | HotOperation[Any, Any]) -> None:
    if OPERATIONS.setdefault(declared.name, declared).function.__module__ != declared.function.__module__:
        raise TypeError(f"two operations are named {declared.name}")


class Backend(Protocol):
    agent: str

    def call(self, operation: Operation[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...

    def perform(self, io: Io, operation: HotOperation[RequestT, T], request: RequestT) -> Awaitable[T]: ...

    def close(self) -> None: ...


class LocalBackend:
    """A process that can open the database is trusted, so no role is checked."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.agent = context.agent

    def call(self, operation: Operation[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return operation.function(self.context, *args, **kwargs)

    def perform(self, io: Io, operation: HotOperation[RequestT, T], request: RequestT) -> Coroutine[Any, Any, T]:
        return operation.function(self.context, io, request)

    def close(self) -> None:
        self.context.store.close()
