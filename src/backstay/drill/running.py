"""Running the boundaries side by side, and judging each."""

import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from backstay.core.errors import BackstayError
from backstay.drill import effects, releases
from backstay.drill.findings import NotExercised, Observation, Observed, Verdict
from backstay.drill.own import UserTool, user_harness, user_tools
from backstay.drill.rig import Harness, sample_harness
from backstay.evidence.contained.worker import Contained

_AT_ONCE = 4


class Boundary(NamedTuple):
    name: str
    title: str
    play: Callable[[Harness], Iterator[Observed]]
    fits_any_tool: bool = False


BOUNDARIES = (
    Boundary("A1", "A candidate validates, but its canary can't load a tool", releases.unloadable_tool),
    Boundary("A2", "A promotion races a worker's lease renewal", releases.racing_renewal),
    Boundary("A3", "A call is planned under one release and dispatched under the next", effects.late_dispatch, True),
    Boundary("A4", "The worker dies after the intent is saved", effects.death_before_the_request, True),
    Boundary("A5", "The provider applies the change, and its answer is lost", effects.lost_answer, True),
    Boundary("A6", "A rollback starts while newer work is queued", releases.queued_work),
    Boundary("A7", "The old release would read state that the new one wrote", releases.newer_state),
    Boundary("A8", "Releases can be read, but the ledger can't be written", effects.unwritable_ledger, True),
)


def drill(
    postgres: str | None = None, manifest: Path | None = None, only: tuple[str, ...] = ()
) -> Generator[Verdict, None, None]:
    """Closing the iterator stops the workers and removes the scratch stores."""
    stopping = threading.Event()
    chosen = [boundary for boundary in BOUNDARIES if not only or boundary.name in only]
    jobs = [partial(_play, boundary, None, partial(sample_harness, postgres, stopping)) for boundary in chosen]
    with ExitStack() as stack:
        tools = stack.enter_context(user_tools(manifest)) if manifest else {}
        jobs += _user_jobs(tools, [boundary for boundary in chosen if boundary.fits_any_tool], stopping)
        pool = ThreadPoolExecutor(_AT_ONCE)
        try:
            for future in [pool.submit(job) for job in jobs]:
                yield future.result()
        finally:
            stopping.set()
            pool.shutdown(cancel_futures=True)


def _user_jobs(
    tools: dict[str, UserTool | NotExercised], boundaries: list[Boundary], stopping: threading.Event
) -> Iterator[partial[Verdict]]:
    for name, tool in tools.items():
        if isinstance(tool, UserTool):
            yield from (
                partial(_play, boundary, name, partial(user_harness, tool, stopping)) for boundary in boundaries
            )
        elif boundaries:
            names = ", ".join(boundary.name for boundary in boundaries)
            yield partial(Verdict, names, "Its boundaries", name, "not exercised", [], [tool])


def _play(boundary: Boundary, tool: str | None, set_up: Callable[[], AbstractContextManager[Harness]]) -> Verdict:
    findings: list[Observed] = []
    with set_up() as harness:
        try:
            # One at a time, so that an error keeps what was found before it.
            for finding in boundary.play(harness):
                findings.append(finding)
        except BackstayError as error:
            findings.append(Observation("the boundary is played", "to its end", error.message))
        if isinstance(harness.process, Contained) and (stopped := harness.process.stopped()):
            findings.append(Observation("containment stopped", "nothing", "; ".join(stopped)))
    observations = [finding for finding in findings if isinstance(finding, Observation)]
    skipped = [finding for finding in findings if isinstance(finding, NotExercised)]
    holds = all(observation.holds for observation in observations)
    return Verdict(boundary.name, boundary.title, tool, "passed" if holds else "failed", observations, skipped)
