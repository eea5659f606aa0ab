"""Asks a release's reader about a stored record, and refuses a run whose record it can't read."""

import inspect
from collections.abc import Callable
from contextvars import copy_context
from shlex import quote
from typing import Any

from backstay.core.errors import Refused
from backstay.core.stored import NOUNS, StoredRecord
from backstay.core.values import decode, storable
from backstay.manifest.functions import describe_error

_LONGEST_REASON = 600


def answer_of(function: Callable[[Any], Any], value: Any) -> Any:
    """Calls a user's function, `def` or `async def`, and waits for its answer."""
    answer = function(value)
    if not inspect.iscoroutine(answer):
        return answer
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    # On a thread of its own, since the caller's may have a loop running.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(copy_context().run, asyncio.run, answer).result()


def raised(error: BaseException) -> str:
    """Describes an error in few enough words to store."""
    return storable(describe_error(error))[:_LONGEST_REASON]


def rejection(reader: Callable[[Any], Any], body: str, release: str) -> str | None:
    """Returns why the reader rejects the record, if it does. The reader is given a copy of its own."""
    try:
        if answer_of(reader, decode(body)) is False and body != "false":
            return f"the reader of {release} returned False"
    except (Exception, SystemExit) as error:
        return f"the reader of {release} raised {raised(error)}"
    return None


def unreadable(record: StoredRecord, release: str, problem: str) -> Refused:
    """Returns the refusal of a run whose record the release can't read, with the ways out."""
    run = quote(record.run)
    ways = [
        f"Convert it: `backstay bridge add MODULE:FUNCTION --{record.kind} --from {record.writer} --to {release}`, "
        f"or `backstay rehearse {release}` if there is such a bridge. Or promote a release that reads it.",
        f"Or go back to a snapshot: `backstay state restore --run {run}`. Or to no state: `backstay state reset {run}`."
        if record.kind == "state"
        else f"Or give the work up with `backstay runs cancel {run}`, and submit it again under a new id.",
    ]
    return Refused(
        f"{release} can't read the {NOUNS[record.kind]} of run {record.run}: {problem}",
        hint="\n".join(ways),
        details={"release": release, "cause": "state"},
    )
