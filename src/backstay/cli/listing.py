"""Every list is shown alike: oldest first, so that the newest is beside the prompt, and only the latest of many."""

from collections.abc import Callable, Iterator, Sequence

from backstay.cli import output
from backstay.cli.shell import Invocation
from backstay.control.paging import MAX_PAGE
from backstay.engine.io import T

Render = Callable[[Sequence[T]], None]
Page = Callable[[int, bool, T | None], list[T]]
"""Takes a size, whether the newest come first, and the last item of the page before."""

SHOWN = 50


def show_list(cli: Invocation, found: Sequence[T], limit: int | None, render: Render[T], if_empty: str) -> None:
    """`found` is oldest first."""
    latest = found if cli.as_json and limit is None else found[-(limit or SHOWN) :]
    cli.show(latest, render if latest else lambda _: output.line(if_empty))
    if limit is None and len(latest) < len(found):
        output.line(f"These are the latest {SHOWN}; --limit N or --json gives more.")


def show_pages(cli: Invocation, page: Page[T], limit: int | None, render: Render[T], if_empty: str) -> None:
    """For a list too long to fetch at once."""
    if cli.as_json and limit is None:
        output.json_list(_pages(page, newest_first=False))
        return
    latest = [item for items in _pages(page, newest_first=True, most=limit or SHOWN + 1) for item in items]
    show_list(cli, latest[::-1], limit, render, if_empty)


def _pages(page: Page[T], *, newest_first: bool, most: int | None = None) -> Iterator[list[T]]:
    last, fetched = None, 0
    while size := MAX_PAGE if most is None else min(most - fetched, MAX_PAGE):
        yield (items := page(size, newest_first, last))
        if len(items) < size:
            return
        last, fetched = items[-1], fetched + size
