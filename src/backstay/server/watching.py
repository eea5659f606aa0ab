"""The `watch` step and notifications, for every agent."""

from collections import defaultdict
from collections.abc import Callable

from backstay.control.watch import Backoff, watch_step
from backstay.engine.operations import Context, LocalBackend
from backstay.integrations.notifying import Notifier
from backstay.server.background import Task
from backstay.server.faults import log


def notifying(notifier: Notifier) -> Task:
    """Returns the task that sends one recipient's messages."""
    return Task("notify", 1.0, lambda context, _: notifier.step(LocalBackend(context)))


def watching(seconds: float) -> Task:
    backoffs: dict[str, Backoff] = defaultdict(Backoff)
    reported: dict[str, list[str]] = {}

    def step(context: Context, _: Callable[[], bool]) -> None:
        errors = watch_step(LocalBackend(context), backoffs[context.agent]).errors
        if errors and errors != reported.get(context.agent):
            log.warning("watching %s: %r", context.agent, errors)
        reported[context.agent] = errors

    return Task("watch", seconds, step)
