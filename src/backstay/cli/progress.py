"""A spinner on standard error that shows a command still at work. It goes as soon as anything is printed."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_QUIET_SECONDS = 0.7
_REDRAW_SECONDS = 0.1


class _Spinner(threading.Thread):
    def __init__(self, doing: str) -> None:
        super().__init__(daemon=True)
        self.doing = doing
        self.ended = threading.Event()

    def run(self) -> None:
        started = time.monotonic()
        if self.ended.wait(_QUIET_SECONDS):
            return
        from rich.console import Console
        from rich.live import Live
        from rich.spinner import Spinner
        from rich.text import Text

        spinner, console = Spinner("dots"), Console(stderr=True)
        with Live(
            spinner, console=console, transient=True, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
        ) as live:
            # A command that is killed must not leave the cursor hidden.
            console.show_cursor()
            while not self.ended.wait(_REDRAW_SECONDS):
                spinner.update(text=Text(f"{self.doing} ({time.monotonic() - started:.0f} s)"))
                live.refresh()


_spinner: _Spinner | None = None


@contextmanager
def shown(doing: str) -> Iterator[None]:
    """Shows the spinner during the block: only on a terminal, and only once the block has taken a while."""
    global _spinner
    if sys.stderr.isatty():
        _spinner = _Spinner(doing)
        _spinner.start()
    try:
        yield
    finally:
        end()


def report(doing: str, done: int, total: int) -> None:
    """Puts a count of what is done beside the spinner."""
    if _spinner:
        _spinner.doing = f"{doing} {done:,} of {total:,}"


def end() -> None:
    """Removes the spinner. A command calls this before it hands the terminal to another program."""
    global _spinner
    if spinner := _spinner:
        _spinner = None
        spinner.ended.set()
        spinner.join()
