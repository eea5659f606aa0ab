"""The tasks that the server repeats for every agent, such as watching and sending notifications."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from backstay.control.deadlines import SYSTEM_ACTOR
from backstay.control.watch import Backoff, watch_step
from backstay.core.errors import BackstayError
from backstay.engine.operations import Context, LocalBackend
from backstay.integrations.notifying import Notifier
from backstay.server.access import Access
from backstay.server.monitoring import Metrics, log

_STOPPING_SECONDS = 5.0
_TURN_SECONDS = 1.0


class BackgroundTask(NamedTuple):
    """A step that the server repeats for every agent."""

    name: str
    seconds: float
    """The pause between rounds."""
    step: Callable[[Context, Callable[[], bool]], object]
    """Takes an agent's context, and a function that says whether the server is stopping. Every replica runs it."""


class Background:
    """Runs the tasks for as long as it is entered. Each has a thread, so a slow webhook delays no canary.

    A task steps one agent at a time. A step that takes over a second goes on in parallel with the others, and its agent
    is skipped until it ends.
    """

    def __init__(self, access: Access, metrics: Metrics, tasks: Sequence[BackgroundTask]) -> None:
        self._access = access
        self._metrics = metrics
        self._stopping = threading.Event()
        self._threads = [
            threading.Thread(target=self._repeat, args=[task], name=f"backstay-{task.name}", daemon=True)
            for task in tasks
        ]

    def __enter__(self) -> None:
        for thread in self._threads:
            thread.start()

    def __exit__(self, *exception: object) -> None:
        self._stopping.set()
        for thread in self._threads:
            thread.join(_STOPPING_SECONDS)

    def _repeat(self, task: BackgroundTask) -> None:
        steps: dict[str, threading.Thread] = {}
        while not self._stopping.wait(task.seconds):
            try:
                agents = self._access.agents()
            except BackstayError as error:
                self._failed(task, "any agent", error)
                continue
            for agent in agents:
                if not self._stopping.is_set() and not (agent in steps and steps[agent].is_alive()):
                    steps[agent] = threading.Thread(target=self._step, args=[task, agent], daemon=True)
                    steps[agent].start()
                    steps[agent].join(_TURN_SECONDS)
        for step in steps.values():
            step.join()

    def _step(self, task: BackgroundTask, agent: str) -> None:
        try:
            task.step(self._access.context(agent, SYSTEM_ACTOR), self._stopping.is_set)
        except Exception as error:
            self._failed(task, agent, error)

    def _failed(self, task: BackgroundTask, agent: str, error: Exception) -> None:
        self._metrics.failures.labels(task.name).inc()
        expected = isinstance(error, BackstayError)
        log.warning("%s failed for %s: %r", task.name, agent, str(error), exc_info=None if expected else error)


def notifying(notifier: Notifier) -> BackgroundTask:
    """Returns the task that sends one recipient's messages."""
    return BackgroundTask("notify", 1.0, lambda context, _: notifier.step(LocalBackend(context)))


def watching(seconds: float) -> BackgroundTask:
    """Returns the task that does what `backstay watch` does. It logs errors when they change."""
    backoffs: dict[str, Backoff] = defaultdict(Backoff)
    reported: dict[str, list[str]] = {}

    def step(context: Context, _: Callable[[], bool]) -> None:
        errors = watch_step(LocalBackend(context), backoffs[context.agent]).errors
        if errors and errors != reported.get(context.agent):
            log.warning("watching %s: %r", context.agent, errors)
        reported[context.agent] = errors

    return BackgroundTask("watch", seconds, step)
