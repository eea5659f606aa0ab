"""Declares operations, and calls them in process."""

import itertools
import os
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar

from backstay.engine.catalog import Catalog
from backstay.store import Store
from backstay.store.commits import Answer, Item, Sharing
from backstay.store.transaction import Transaction

_SEQUENCE_MASK = 2**40 - 1


def _start_sequence() -> None:
    global _sequence
    _sequence = itertools.count(int.from_bytes(os.urandom(5)))


def new_id() -> str:
    """Ordered by time, which keeps the ledger's indexes growing at one end."""
    return f"{time.time_ns() // 1_000_000:011x}{next(_sequence) & _SEQUENCE_MASK:010x}"


_sequence: "itertools.count[int]"
_start_sequence()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_sequence)


P = ParamSpec("P")
T = TypeVar("T")


class Io(Protocol):
    def commit(self, target: Sharing[Item, Answer], item: Item) -> Awaitable[Answer]: ...

    def blocking(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Awaitable[T]: ...

    def sleep(self, seconds: float) -> Awaitable[None]: ...


class BlockingIo:
    """Never suspends, so `run_blocking` needs no event loop."""

    async def commit(self, target: Sharing[Item, Answer], item: Item) -> Answer:
        return target.committer.commit(item)

    async def blocking(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return function(*args, **kwargs)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


def run_blocking(logic: Coroutine[Any, Any, T]) -> T:
    try:
        logic.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    logic.close()
    raise RuntimeError("logic that runs on BlockingIo may await nothing else")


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
