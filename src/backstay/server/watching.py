"""The `watch` step, for every agent."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable
from urllib.parse import quote, urlsplit

from backstay.control.watch import Backoff, watch_step
from backstay.engine.operations import Context, LocalBackend
from backstay.server.background import Task

log = logging.getLogger("backstay.server")


def watching(seconds: float) -> Task:
    backoffs: dict[str, Backoff] = defaultdict(Backoff)
    reported: dict[str, list[str]] = {}

    def step(context: Context, _: Callable[[], bool]) -> None:
        errors = watch_step(LocalBackend(context), backoffs[context.agent]).errors
        if errors and errors != reported.get(context.agent):
            log.warning("watching %s: %r", context.agent, errors)
        reported[context.agent] = errors

    return Task("watch", seconds, step)


def take_out_of_the_environment(url: str) -> str:
    """Leaves no way into the store for a release's code to inherit, and returns a URL that needs none of it."""
    password = os.environ.get("PGPASSWORD") if url.startswith("postgres") else None
    for name, value in list(os.environ.items()):
        if name.startswith("BACKSTAY_") or value == url or (password and name == "PGPASSWORD"):
            del os.environ[name]
    if password and "password=" not in url and not urlsplit(url).password:
        return f"{url}{'&' if '?' in url else '?'}password={quote(password, safe='')}"
    return url
