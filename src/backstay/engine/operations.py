"""Declares operations, which the runtime and the commands call in process or over HTTP.

An operation is a function of a `Context` and of arguments that convert to and from JSON by their annotations. The
server's routes, their roles and the client all follow from `OPERATIONS`.
"""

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
_sequence: "itertools.count[int]"
P = ParamSpec("P")
T = TypeVar("T")
RequestT = TypeVar("RequestT")


class Io(Protocol):
    """The ways in which logic waits. Logic is written once, as coroutines, and its `Io` makes it blocking or async."""

    def commit(self, target: Sharing[Item, Answer], item: Item) -> Awaitable[Answer]:
        """Commits the item together with those of concurrent callers."""

    def blocking(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Awaitable[T]:
        """Calls a function that may block."""

    def sleep(self, seconds: float) -> Awaitable[None]:
        """Waits for this long."""


class Role(StrEnum):
    """What the holder of a token may do."""

    VIEWER = "viewer"
    AGENT = "agent"
    CI = "ci"
    APPROVER = "approver"
    OPERATOR = "operator"

    def includes(self, needed: "Role") -> bool:
        """Says whether this role may call an operation that needs the other."""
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
        """Opens a transaction that only reads."""
        return self.store.read(self.agent)

    def write(self, actor: str | None = None) -> AbstractContextManager[Transaction]:
        """Opens a transaction that holds the agent's lock."""
        return self.store.write(self.agent, actor or self.actor)


@dataclass(frozen=True)
class Operation(Generic[P, T]):
    """A function that callers reach by its name, if they have its role."""

    name: str
    role: Role
    function: Callable[Concatenate[Context, P], T]


@dataclass(frozen=True)
class HotOperation(Generic[RequestT, T]):
    """An operation that takes one record, and shares its commit with concurrent callers. It is safe to ask twice."""

    name: str
    role: Role
    function: Callable[[Context, Io, RequestT], Coroutine[Any, Any, T]]


OPERATIONS: dict[str, Operation[..., Any] | HotOperation[Any, Any]] = {}


def operation(role: Role) -> Callable[[Callable[Concatenate[Context, P], T]], Operation[P, T]]:
    """Declares the decorated function as an operation that needs this role."""

    def declare(function: Callable[Concatenate[Context, P], T]) -> Operation[P, T]:
        declared = Operation(function.__name__, role, function)
        _register(declared)
        return declared

    return declare


def hot_operation(
    function: Callable[[Context, Io, RequestT], Coroutine[Any, Any, T]],
) -> HotOperation[RequestT, T]:
    """Declares the decorated coroutine as a `HotOperation`, which agents may call."""
    declared = HotOperation(function.__name__, Role.AGENT, function)
    _register(declared)
    return declared


def _register(declared: Operation[..., Any] | HotOperation[Any, Any]) -> None:
    if OPERATIONS.setdefault(declared.name, declared).function.__module__ != declared.function.__module__:
        raise TypeError(f"two operations are named {declared.name}")


class Backend(Protocol):
    """Carries out one agent's operations, in this process or on a server."""

    agent: str

    def call(self, operation: Operation[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Carries out an operation, and blocks until it is done."""

    def perform(self, io: Io, operation: HotOperation[RequestT, T], request: RequestT) -> Awaitable[T]:
        """Carries out a hot operation, waiting through `io`."""

    def close(self) -> None:
        """Closes its connections."""


class LocalBackend:
    """A `Backend` on the database itself. It checks no role, since a process that can open the database is trusted."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.agent = context.agent

    def call(self, operation: Operation[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Calls the operation's function."""
        return operation.function(self.context, *args, **kwargs)

    def perform(self, io: Io, operation: HotOperation[RequestT, T], request: RequestT) -> Coroutine[Any, Any, T]:
        """Calls the hot operation's function."""
        return operation.function(self.context, io, request)

    def close(self) -> None:
        """Closes the store."""
        self.context.store.close()


class BlockingIo:
    """An `Io` that blocks the thread. It never suspends, so `run_blocking` needs no event loop."""

    async def commit(self, target: Sharing[Item, Answer], item: Item) -> Answer:
        """Commits the item, and waits for its answer."""
        return target.committer.commit(item)

    async def blocking(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Calls the function in this thread."""
        return function(*args, **kwargs)

    async def sleep(self, seconds: float) -> None:
        """Blocks for this long."""
        time.sleep(seconds)


def run_blocking(logic: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that waits only through `BlockingIo`, and returns its result."""
    try:
        logic.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    logic.close()
    raise RuntimeError("logic that runs on BlockingIo may await nothing else")


def new_id() -> str:
    """Returns an id that the caller chooses itself, so that it can find a commit whose answer was lost.

    Ids are ordered by time, which keeps the ledger's indexes growing at one end.
    """
    return f"{time.time_ns() // 1_000_000:011x}{next(_sequence) & _SEQUENCE_MASK:010x}"


def _start_sequence() -> None:
    global _sequence
    _sequence = itertools.count(int.from_bytes(os.urandom(5)))


_start_sequence()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_sequence)
