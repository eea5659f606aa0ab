"""Handles Ctrl-C and SIGTERM for the commands that run for long."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from typing import Any


@contextmanager
def _handled(handler: Callable[..., Any], *numbers: signal.Signals) -> Iterator[None]:
    may_handle = threading.current_thread() is threading.main_thread()
    usual = {number: signal.signal(number, handler) for number in numbers if may_handle}
    try:
        yield
    finally:
        for number, previous in usual.items():
            signal.signal(number, previous)


def sigterm_as_ctrl_c() -> AbstractContextManager[None]:
    """Makes SIGTERM raise `KeyboardInterrupt`, so that a command cleans up when its CI job is cancelled."""
    return _handled(signal.default_int_handler, signal.SIGTERM)


@contextmanager
def stop_request() -> Iterator[threading.Event]:
    """Yields an event that the first Ctrl-C or SIGTERM sets. A second one interrupts."""
    asked, earlier = threading.Event(), count()

    def ask(*_: object) -> None:
        if next(earlier):  # One step, since the second signal can interrupt this handler.
            raise KeyboardInterrupt
        asked.set()

    with _handled(ask, signal.SIGINT, signal.SIGTERM):
        yield asked
