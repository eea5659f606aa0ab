"""The options that `effects` and `runs list` search by."""

import time
from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from backstay.core.events import Search, read_time


def with_search(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options, and passes them to the command as one `search`."""

    @click.option("--id", metavar="PART", help="Only those with this in their id, or in their run's.")
    @click.option("--tenant", metavar="NAME", help="Only this tenant's.")
    @click.option("--text", metavar="TEXT", help="Only those with this in a call's arguments.")
    @click.option("--since", metavar="TIME", help="From how long ago, such as 2h, or from a time in UTC.")
    @click.option("--until", metavar="TIME", help="Up to how long ago, or up to a time in UTC.")
    @wraps(command)
    def searching(*args: Any, **options: Any) -> None:
        given: dict[str, Any] = {name: options.pop(name) or None for name in Search.__struct_fields__}
        given |= {name: read_time(text, time.time()) for name in ("since", "until") if (text := given[name])}
        command(*args, search=Search(**given), **options)

    return searching
