"""Knows which run the calling code is inside, for `@backstay.tool`."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache, partial, wraps
from typing import Any, NamedTuple

from backstay.engine.current import SENDING, Sending
from backstay.runtime.session import RunSession


class Scope(NamedTuple):
    """Where some code runs."""

    session: Callable[[], RunSession | None]
    """Gives the session of the run. A chat changes its session when it moves to another release."""
    inside: Sending | None
    """The tool, reconciler or compensator that the code is part of."""
    set_during: Sending | None
    """What was being sent when this scope was set. A call that starts later is nearer to the code."""


_SCOPE: ContextVar[Scope | None] = ContextVar("backstay_scope", default=None)


def enter_scope(session: Callable[[], RunSession | None]) -> Callable[[], object]:
    """Makes decorated tools use this session, here and in the work that starts here. Call the result to undo that."""
    previous = _SCOPE.get()
    _SCOPE.set(scope := Scope(session, None, SENDING.get()))
    # No token, because a web framework may leave a `with` block in another context than it entered it in.
    return lambda: _SCOPE.get() is scope and _SCOPE.set(previous)


def current_scope() -> Scope | None:
    """Returns the innermost of the run that was entered and the call that is being sent."""
    scope, sending = _SCOPE.get(), SENDING.get()
    if sending is None or (scope and scope.set_during is sending):
        return scope
    return Scope(lambda: sending.session, sending, sending)


@cache
def follow_threads() -> None:
    """Carries the scope into the jobs of executors and into new threads, since Python doesn't.

    A daemon thread is left out. It usually serves a queue, whose later jobs belong to other runs.
    """
    submit: Any = ThreadPoolExecutor.submit
    start = threading.Thread.start

    @wraps(submit)
    def submit_in_scope(pool: ThreadPoolExecutor, function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        if (scope := current_scope()) is None:
            return submit(pool, function, *args, **options)
        # The job belongs to this run. A thread that the pool starts for it does not.
        no_run = Scope(lambda: None, None, SENDING.get())
        return _within(no_run, submit, pool, partial(_within, scope, function), *args, **options)

    @wraps(start)
    def start_in_scope(thread: threading.Thread) -> None:
        if not thread.daemon and (scope := current_scope()):
            run = thread.run
            thread.run = lambda *_: _within(scope, run)  # type: ignore[method-assign]  # Sentry may pass the thread.
        start(thread)

    ThreadPoolExecutor.submit = submit_in_scope  # type: ignore[method-assign,assignment]
    threading.Thread.start = start_in_scope  # type: ignore[method-assign,assignment]


def _within(scope: Scope, function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    token = _SCOPE.set(scope)
    try:
        return function(*args, **options)
    finally:
        _SCOPE.reset(token)
