"""What the lists of runs and of effects share: the search, and going from page to page."""

import time
from collections.abc import Callable
from typing import Generic

from backstay.core.record import Record
from backstay.core.search import Search, read_time
from backstay.server.console.visit import T, Visit, field

PAGE = 50


class Listing(Record, Generic[T], frozen=True):
    """A page of a list, newest first."""

    rows: list[T]
    has_newer: bool
    has_older: bool


def search_of(visit: Visit) -> tuple[Search, dict[str, str | None]]:
    """Returns the search that the address asks for, and its fields as they were typed."""
    typed = {name: field(visit.query, name, str) for name in Search.__struct_fields__}
    since, until = (read_time(text, time.time()) if text else None for text in (typed["since"], typed["until"]))
    return Search(typed["id"], typed["tenant"], typed["text"], since, until), typed


def listing(visit: Visit, fetch: Callable[[int, bool, str | None], list[T]]) -> Listing[T]:
    """Returns the page that the address asks for, or the first if that one has emptied.

    `fetch` takes a size, whether the newest come first, and the id to go on from.
    """
    if newer_than := field(visit.query, "newer", str):
        found = fetch(PAGE + 1, False, newer_than)
        if len(found) > PAGE:
            return Listing(found[:PAGE][::-1], has_newer=True, has_older=True)
    elif (older_than := field(visit.query, "older", str)) and (found := fetch(PAGE + 1, True, older_than)):
        return Listing(found[:PAGE], has_newer=True, has_older=len(found) > PAGE)
    found = fetch(PAGE + 1, True, None)
    return Listing(found[:PAGE], has_newer=False, has_older=len(found) > PAGE)
