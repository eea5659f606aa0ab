"""Sends compensations, several at a time where their order allows, each between its two records on the ledger."""

import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from typing import NamedTuple, Self

from backstay.control.compensation.attempts import (
    LEASE_SECONDS,
    BegunCompensation,
    CompensationStart,
    advance_compensations,
    renew_compensation,
)
from backstay.control.compensation.plan import CompensationTask
from backstay.core.calls import AttemptReport, Effect, Outcome
from backstay.core.errors import BackstayError, Refused, StoreUnavailable
from backstay.core.release import Bundle
from backstay.engine.operations import Backend, new_id
from backstay.engine.processes.compensators import load_compensator, send_compensation, unanswered
from backstay.engine.processes.eval_scope import EVAL_STORE
from backstay.engine.processes.release_process import ReleaseProcess
from backstay.engine.releases import get_bundle
from backstay.engine.secrets import Secrets

EFFECTS_PER_LANE = 25
"""A lane has to start a process, which a few effects would not repay."""
_RECORDING_PAUSES = (0.2, 1.0, 3.0, 10.0)
# Each unknown compensation costs a person a look at the provider, so a broken compensator must not make thousands.
_MOST_IN_A_ROW = {Outcome.UNKNOWN: 3, Outcome.NOT_SENT: 20}


class _Lane:
    """Runs one compensator at a time, with a child process for each release whose code is used."""

    def __init__(self) -> None:
        self.processes: dict[str, ReleaseProcess] = {}
        self.loaded: set[tuple[str, str]] = set()
        self.exits = ExitStack()

    def load(self, release: str, tool: str, bundle: Bundle) -> None:
        if release not in self.processes:
            self.processes[release] = self.exits.enter_context(ReleaseProcess(bundle, keep_cwd=True))
        try:
            load_compensator(self.processes[release], tool)
        except BackstayError as error:
            raise Refused(
                Secrets(bundle.spec).text(f"{release}'s compensator for {tool} can't run here: {error.message}"),
                hint="Install what it needs, or create a release with a working one and add --using R.",
            ) from None
        self.loaded.add((release, tool))


class _Attempt(NamedTuple):
    task: CompensationTask
    lane: _Lane
    compensation: Effect
    report: Future[AttemptReport]


class CompensationSender:
    """Undoes effects in up to `parallel` lanes. One commit records all that have ended and all that begin next.

    A compensation is recorded as `SENDING` only when a lane is free for it, so a crash leaves no more unknown than were
    on the wire. Leaving the `with` block waits for those, and records them.
    """

    def __init__(self, backend: Backend, parallel: int, stop: threading.Event | None) -> None:
        self._backend = backend
        self._parallel = parallel
        self._stop = stop
        self._bundles: dict[str, Bundle] = {}
        self._lanes = [_Lane()]
        self._pool = ThreadPoolExecutor(parallel)
        self._attempts: list[_Attempt] = []
        self._unrecorded: list[AttemptReport] = []
        self._answered_in_a_row = self._unanswered_in_a_row = 0
        self._closed = threading.Event()
        self.gave_up: str | None = None
        """Why it should begin no more, once too many in a row got no answer."""

    def __enter__(self) -> Self:
        threading.Thread(target=self._keep_renewing, daemon=True).start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with ExitStack() as last:
            last.callback(self._closed.set)
            last.callback(self._record_all)
            last.callback(self._pool.shutdown)
            for lane in self._lanes:
                last.push(lane.exits)
            if kind is not KeyboardInterrupt:
                self._pool.shutdown()

    @property
    def is_busy(self) -> bool:
        """Whether `undo` has yet to yield a compensation that it began."""
        return bool(self._attempts)

    def prepare(self, release: str, tool: str) -> None:
        """Raises `Refused` unless the tool's compensator loads here."""
        if os.environ.get(EVAL_STORE):
            raise Refused("an eval sends no write, so it can't run a compensator")
        self._lanes[0].load(release, tool, self._bundle(release))

    def undo(self, tasks: list[CompensationTask]) -> Iterator[tuple[CompensationTask, AttemptReport | None]]:
        """Yields each task as it ends, with no report if someone else has dealt with it. Give them newest first.

        Once it has given up or is asked to stop, it begins no more until it is no longer busy. Stop iterating then.
        """
        self._add_lanes(tasks)
        waiting = {task.effect: task for task in tasks}
        while waiting or self._attempts:
            is_winding_down = self._attempts and (self.gave_up or (self._stop and self._stop.is_set()))
            ready = [] if is_winding_down else self._take_ready(waiting)
            for task in self._begin(ready):
                yield task, None
            # A signal that reaches another thread doesn't wake this one, so it waits only briefly.
            wait([attempt.report for attempt in self._attempts], timeout=0.2, return_when=FIRST_COMPLETED)
            for attempt in [attempt for attempt in self._attempts if attempt.report.done()]:
                yield attempt.task, self._end(attempt)
        self.record()

    def _bundle(self, release: str) -> Bundle:
        if release not in self._bundles:
            self._bundles[release] = self._backend.call(get_bundle, release)
        return self._bundles[release]

    def _add_lanes(self, tasks: list[CompensationTask]) -> None:
        independent = len({sequence for task in tasks for sequence in task.sequences[:1]})
        wanted = min(self._parallel, independent, len(tasks) // EFFECTS_PER_LANE)
        new = [_Lane() for _ in range(wanted - len(self._lanes))]
        self._lanes += new
        for release, tool in {(task.code_of, task.tool) for task in tasks} if new else ():
            for loading in [self._pool.submit(lane.load, release, tool, self._bundle(release)) for lane in new]:
                loading.result()

    def _take_ready(self, waiting: dict[str, CompensationTask]) -> list[tuple[CompensationTask, _Lane]]:
        """Gives each free lane the newest task that has nothing ahead of it in any of its sequences."""
        # It widens by one for each answer, and narrows to one at a silence, so that an outage leaves few unknown.
        room = min(len(self._lanes), 1 + self._answered_in_a_row) - len(self._attempts)
        taken = {sequence for attempt in self._attempts for sequence in attempt.task.sequences}
        ready: list[CompensationTask] = []
        for task in waiting.values():
            if len(ready) >= room:
                break
            if taken.isdisjoint(task.sequences):
                ready.append(task)
            taken.update(task.sequences)
        free = [lane for lane in self._lanes if all(lane is not attempt.lane for attempt in self._attempts)]
        return [(waiting.pop(task.effect), lane) for task, lane in zip(ready, free, strict=False)]

    def _begin(self, ready: list[tuple[CompensationTask, _Lane]]) -> list[CompensationTask]:
        """Records the ended compensations and these, and sends these. Returns the tasks that were not its to undo."""
        for task, lane in ready:
            # Loading is slow, so it must neither delay a record nor count against a compensator's timeout.
            if (task.code_of, task.tool) not in lane.loaded:
                self.record()
                lane.load(task.code_of, task.tool, self._bundle(task.code_of))
        asked_at = time.monotonic()
        begun = self._advance([CompensationStart(task.effect, new_id(), task.code_of) for task, _ in ready])
        by_effect = {each.effect.id: each for each in begun}
        for task, lane in ready:
            if each := by_effect.get(task.effect):
                self._start(task, lane, each, asked_at)
        return [task for task, _ in ready if task.effect not in by_effect]

    def _advance(self, starts: list[CompensationStart]) -> list[BegunCompensation]:
        if starts and self._unrecorded:
            # If this fails, the reports go alone, with retries. The same tokens then begin nothing twice.
            with suppress(StoreUnavailable):
                begun = self._backend.call(advance_compensations, self._unrecorded, starts)
                self._unrecorded = []
                return begun
        self.record()
        return self._backend.call(advance_compensations, [], starts) if starts else []

    def _start(self, task: CompensationTask, lane: _Lane, begun: BegunCompensation, asked_at: float) -> None:
        def send() -> AttemptReport:
            # After a pause it may have been given up on, resolved, and sent by another.
            if time.monotonic() - asked_at > LEASE_SECONDS / 2 and not self._renew(begun.compensation.id):
                return unanswered(begun.compensation, Outcome.NOT_SENT, "its clearance came too late to be used")
            spec = self._bundles[task.code_of].spec
            return send_compensation(lane.processes[task.code_of], spec, begun.effect, begun.compensation)

        is_alone = len(self._lanes) == 1
        report = Future[AttemptReport]() if is_alone else self._pool.submit(send)
        self._attempts.append(_Attempt(task, lane, begun.compensation, report))
        if is_alone:
            report.set_result(send())

    def _end(self, attempt: _Attempt) -> AttemptReport:
        report = attempt.report.result()
        self._unrecorded.append(report)
        self._attempts.remove(attempt)
        if report.outcome == Outcome.UNKNOWN:
            attempt.lane.loaded.clear()  # Its process may have ended.
        most = _MOST_IN_A_ROW.get(report.outcome)
        self._answered_in_a_row = 0 if most else self._answered_in_a_row + 1
        self._unanswered_in_a_row = count = self._unanswered_in_a_row + 1 if most else 0
        if most and count >= most:
            self.gave_up = f"{count} compensations in a row got no answer, so check the provider and the compensator"
        return report

    def _renew(self, compensation_id: str) -> bool:
        with suppress(BackstayError):
            return self._backend.call(renew_compensation, compensation_id)
        return False

    def _keep_renewing(self) -> None:
        while not self._closed.wait(LEASE_SECONDS / 4):
            sending = [attempt.compensation.id for attempt in list(self._attempts)]
            for compensation_id in sending + [report.intent_id for report in list(self._unrecorded)]:
                self._renew(compensation_id)

    def _record_all(self) -> None:
        """Records every compensation that began, even those that `undo` did not get to yield."""
        for _, _, compensation, report in self._attempts:
            has_answer = report.done() and not report.exception()
            interrupted = unanswered(compensation, Outcome.UNKNOWN, "the operator interrupted it")
            self._unrecorded.append(report.result() if has_answer else interrupted)
        self._attempts = []
        self.record()

    def record(self) -> None:
        """Records the ended compensations. If the store stays down, the error holds their results."""
        pauses = iter(_RECORDING_PAUSES)
        while self._unrecorded:
            try:
                self._backend.call(advance_compensations, self._unrecorded, [])
                self._unrecorded = []
            except StoreUnavailable as error:
                if (pause := next(pauses, None)) is not None:
                    time.sleep(pause)
                    continue
                if self._attempts:
                    raise  # `__exit__` tries again, with the results of these too.
                lost, self._unrecorded = self._unrecorded, []
                raise _not_recorded(lost, error) from None


def _not_recorded(reports: list[AttemptReport], error: StoreUnavailable) -> StoreUnavailable:
    endings = (f"compensation {each.intent_id} ended as {each.outcome} with {each.payload[:500]}" for each in reports)
    known = [each for each in reports if each.outcome != Outcome.UNKNOWN]
    commands = ", ".join(f"`backstay resolve {each.intent_id} --as {each.outcome} --reason TEXT`" for each in known)
    return StoreUnavailable(
        f"{'; '.join(endings)}, but that can't be recorded: {error.message}",
        hint=f"Once the store is back: {commands}." if known else None,
    )
