"""Limits what one listing operation returns, and walks through its pages."""

from collections.abc import Callable, Iterator

from backstay.core.errors import InvalidInput
from backstay.engine.operations import T

MAX_PAGE = 1000


def check_page_size(limit: int) -> None:
    """Raises `InvalidInput` unless a page may hold this many items."""
    if not 1 <= limit <= MAX_PAGE:
        raise InvalidInput(f"a page holds from 1 to {MAX_PAGE} items, not {limit}")


def every_page(page_after: Callable[[T | None], list[T]]) -> Iterator[list[T]]:
    """Yields pages until one is empty. `page_after` is given the last item so far, or None at first."""
    last = None
    while page := page_after(last):
        yield page
        last = page[-1]
