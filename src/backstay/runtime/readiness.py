"""Says whether a worker can take a turn now, which a load balancer asks before it sends one."""

import os
from contextlib import suppress

from backstay.core.errors import BackstayError, StoreUnavailable
from backstay.core.record import Record
from backstay.core.workers import Attestation, WorkerRow, by_problem, cannot_serve, release_taken
from backstay.engine.operations import Context, Role, operation
from backstay.runtime.live_files import SUPERVISOR, ask_supervisor
from backstay.runtime.worker import Worker
from backstay.store import agents, workers


class Readiness(Record, frozen=True):
    """The answer of `backstay ready`."""

    ready: bool
    releases: list[str]
    """Those that the workers take work under."""
    reason: str | None = None


class Serving(Record, frozen=True):
    """The releases that take new work, the most preferred first, and some live workers."""

    releases: list[str]
    workers: list[WorkerRow]


@operation(Role.VIEWER)
def current_epoch(context: Context) -> int:
    """A number that rises with every change of what may run."""
    with context.read() as tx:
        return agents.get(tx).epoch


@operation(Role.AGENT)
def serving_on(context: Context, name: str) -> Serving:
    """The releases that take new work, and the live workers that have this name."""
    with context.read() as tx:
        named = [worker for worker in workers.live(tx) if worker.name == name]
        return Serving([release.id for release in context.catalog.snapshot(tx).serving], named)


def is_ready(worker: Worker) -> bool:
    """Returns whether this process can serve a release that takes new work. It costs one read of the store."""
    if not _can_take_work(worker):
        return False
    if supervisor := os.environ.get(SUPERVISOR):
        # This tells `backstay exec` that the process is ready, and learns whether it is being replaced.
        with suppress(StoreUnavailable):
            return bool(ask_supervisor(supervisor, "ready"))
    return True


def _can_take_work(worker: Worker) -> bool:
    with suppress(BackstayError):
        try:
            worker.start()
            if worker.is_behind(worker.store.call(current_epoch)):
                worker.catch_up()
        except StoreUnavailable as outage:
            return any(release.id in worker.serves for release in worker.offline_snapshot(outage).serving)
        return any(release not in worker.cannot_serve and not worker.load(release) for release in worker.serving)
    return False


def readiness_by_name(asker: Worker) -> Readiness:
    """Judges the live workers that have the asker's name. The asker takes no lease, and imports no tool."""
    serving = asker.backend.call(serving_on, asker.name)
    releases = [asker.served(release).release for release in serving.releases]
    if not releases:
        return Readiness(False, [], "no release is active")

    def not_ready(subject: str, attestation: Attestation) -> Readiness:
        problems = by_problem(cannot_serve(attestation, releases[0].digest, releases[0].spec))
        why = "".join(f"; {component}: {problem}" for component, problem in problems.items())
        return Readiness(False, [], f"{subject} can't serve {' or '.join(serving.releases)}{why}")

    judged, subject = serving.workers, f"a worker named {asker.name}"
    if not judged:
        # An adapter connects at its first request, which would never come if readiness waited for a worker.
        on_disk = asker.attester.attestation(release.spec for release in releases)
        judged, subject = [WorkerRow("", asker.name, None, on_disk, 0)], f"the code in {asker.attester.root}"
    taken = set()
    for worker in judged:
        if (release := release_taken(worker, releases)) is None:
            return not_ready(subject, worker.attestation)
        taken.add(release)
    return Readiness(True, sorted(taken))
