"""Keeps the record of what one attempt at a write has done."""

import sys
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from types import FrameType
from typing import Any
from weakref import WeakValueDictionary

from backstay.core.outcomes import Action, ActionStatus
from backstay.core.release import Tool

_CHANNELS = ("system", "threads", "http", "mail", "databases")
# What these modules do on a tool's behalf is no part of its effect: they log, trace, look at the machine, or keep
# the ledger for a call that the tool makes.
_HOUSEKEEPING = (
    *("logging.", "loguru._handler.", "structlog._output.", "tqdm._monitor."),
    *("sentry_sdk.client.", "sentry_sdk.transport.", "sentry_sdk.worker.", "opentelemetry.sdk.", "langsmith.client."),
    *("platform.", "ctypes.util.", "uuid.", "dns.resolver.", "dns.asyncresolver.", "stripe._telemetry_id."),
    *("backstay.store.", "backstay.client.", "backstay.engine.async_io.", "backstay.runtime.worker."),
    "backstay.runtime.outage.",
)


SLACK_CALLS = "slack"
"""The key in `Watch.state` of the accepted requests that look like calls of Slack's Web API."""
# Slack documents that part of the operation may have succeeded before these errors.
_SLACK_UNDECIDED = ("internal_error", "fatal_error", "request_timeout", "service_unavailable")


class Stopped(Exception):
    """Raised inside a tool in place of a change that must not leave. It is no `OSError`, which clients retry."""


class Watch:
    """Collects a tool's actions, from any number of threads and tasks, and stops the changes that must not leave."""

    connect_error: BaseException | None = None
    """What the latest failure to connect raised."""
    traced: frozenset[int] = frozenset()
    """The ids of the SQLite connections that the tool opened, and that were traced from their start."""
    runs_an_agent = False
    """The tool runs a fenced agent, whose requests to its model may be repeated and whose writes are fenced."""

    def __init__(
        self, tool: Tool, function: Any, deadline: float = 0.0, renew: Callable[[], float] | None = None
    ) -> None:
        """`deadline` is on the monotonic clock. After it, `renew` gives a new one or raises `Stopped`."""
        if id(function) not in _prepared:
            _prepare(function)
        self.tool = tool
        self.function = function
        self.actions: list[Action] = []
        self.is_open = True
        self.at_end: list[Callable[[], None]] = []
        """Checks that complete the record once the tool has ended."""
        self.jobs: list[Future[Any]] = []
        """What the tool has given to pools of threads."""
        self.state: dict[Hashable, Any] = {}
        """What the channels need to remember during the call."""
        self._deadline = deadline
        self._renew = renew

    def note(self, action: Action) -> Action:
        """Records an action that needs no permission."""
        self.actions.append(action)
        return action

    def begin(self, action: Action) -> Action:
        """Records an action that is about to leave. Raises `Stopped` if it is a change and the fence now forbids it."""
        if action.is_change:
            try:
                self.check_deadline()
            except Stopped:
                action.answer = ActionStatus.STOPPED
                self.note(action)
                raise
        return self.note(action)

    def note_once(self, verb: str, target: str) -> None:
        """Like `begin`, for a change that has no answer and may be repeated very often, such as a send on a socket."""
        if (verb, target) in self.state:
            self.check_deadline()
            self.state[verb, target].status = "repeatedly"
        else:
            self.state[verb, target] = self.begin(Action(verb, target, ActionStatus.MADE))

    def note_slack_error(self, code: object) -> None:
        """Corrects the record of the latest call to Slack, which refuses with status 200 and `ok: false`."""
        if isinstance(code, str) and (calls := self.state.get(SLACK_CALLS)):
            action = self.state["slack error"] = calls.pop()
            action.answer = ActionStatus.UNANSWERED if code in _SLACK_UNDECIDED else ActionStatus.REFUSED
            action.status = "ok: false"

    def note_slack_receipt(self, code: object) -> None:
        """Takes a tool's result for Slack's answer, if the last thing that the tool did was to call Slack."""
        calls = self.state.get(SLACK_CALLS)
        if calls and calls[-1] is self.actions[-1] and "slack error" not in self.state:
            self.note_slack_error(code)

    def check_deadline(self) -> None:
        """Asks the fence again if the call's deadline has passed. By then another worker may have sent the effect."""
        if self._renew and time.monotonic() > self._deadline:
            token = WATCH.set(None)
            try:
                self._deadline = self._renew()
            finally:
                WATCH.reset(token)

    def close(self) -> list[Action]:
        """Ends the watch, and returns the complete record. Threads and tasks that outlive it are left alone."""
        self.is_open = False
        for check in self.at_end:
            check()
        self.at_end.clear()
        self.jobs.clear()
        self.state.clear()
        self._renew = None
        return self.actions


WATCH: ContextVar[Watch | None] = ContextVar("backstay_watch", default=None)


def active() -> Watch | None:
    """Returns the watch of the write that the calling code is part of, unless that code only logs or traces."""
    watch = WATCH.get()
    if watch is None or not watch.is_open:
        return None
    frame: FrameType | None = sys._getframe(1)
    while frame and (module := frame.f_globals.get("__name__")) != "backstay.runtime.invoking":
        if _is_housekeeping(module):
            return None
        frame = frame.f_back
    return watch


@cache
def _is_housekeeping(module: str | None) -> bool:
    return f"{module}.".startswith(_HOUSEKEEPING)


_prepared: "WeakValueDictionary[int, Any]" = WeakValueDictionary()
"""The functions that have been watched before, by id."""
_preparing = threading.Lock()


def _prepare(function: Any) -> None:
    with _preparing:
        _install()
        import_module(f"{__package__}.reach").adopt_connections(function)
        with suppress(TypeError):  # It has no weak references, so it is prepared each time.
            _prepared[id(function)] = function


@cache
def _install() -> None:
    for channel in _CHANNELS:
        import_module(f"{__package__}.{channel}").install()
