"""The operator's side of compensation: it runs the stored compensators, newest effect first."""

import os
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import groupby
from typing import Literal, Self

from msgspec.structs import replace

from backstay.control.compensation.attempts import (
    LEASE_SECONDS,
    BegunCompensation,
    begin_compensation,
    end_compensation,
    renew_compensation,
)
from backstay.control.compensation.plan import (
    CompensationPlan,
    CompensationTask,
    announce_compensation,
    compensation_doubts,
    compensation_tasks,
    open_items,
    plan_compensation,
)
from backstay.control.effects import ask_providers
from backstay.control.paging import every_page
from backstay.core.calls import AttemptReport, Effect, Outcome, Unsettled
from backstay.core.errors import BackstayError, Refused, StoreUnavailable
from backstay.core.record import Record
from backstay.core.release import Spec
from backstay.core.undoing import SENDABLE, Selection, UndoStatus
from backstay.core.values import decode
from backstay.engine.fencing import is_on_the_wire
from backstay.engine.operations import Backend, new_id
from backstay.engine.processes.compensators import load_compensator, send_compensation, unanswered
from backstay.engine.processes.eval_scope import EVAL_STORE
from backstay.engine.processes.release_process import ReleaseProcess
from backstay.engine.releases import get_bundle
from backstay.engine.secrets import Secrets

_RECORDING_PAUSES = (0.2, 1.0, 3.0, 10.0)


class Sender:
    """One child process for each release whose code is used."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._stack = ExitStack()
        self._children: dict[str, tuple[ReleaseProcess, Spec]] = {}
        self._loaded: set[tuple[str, str]] = set()
        self._on_the_wire: Effect | None = None
        self._closed = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._keep_renewing, daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self._closed.set()
        self._stack.close()

    def prepare(self, release: str, tool: str) -> tuple[ReleaseProcess, Spec]:
        """Raises unless the tool's compensator loads here."""
        if os.environ.get(EVAL_STORE):
            raise Refused("an eval sends no write, so it can't run a compensator")
        if release not in self._children:
            bundle = self._backend.call(get_bundle, release)
            self._children[release] = self._stack.enter_context(ReleaseProcess(bundle, keep_cwd=True)), bundle.spec
        process, spec = self._children[release]
        if (release, tool) not in self._loaded:
            try:
                load_compensator(process, tool)
            except BackstayError as error:
                raise Refused(
                    Secrets(spec).text(f"{release}'s compensator for {tool} can't run here: {error.message}"),
                    hint="Install what it needs, or create a release with a working one and add --using R.",
                ) from None
            self._loaded.add((release, tool))
        return process, spec

    def undo(self, task: CompensationTask) -> AttemptReport | None:
        """None if someone else has dealt with the effect meanwhile."""
        process, spec = self.prepare(task.code_of, task.tool)
        asked_at = time.monotonic()
        begun = self._backend.call(begin_compensation, task.effect, new_id(), task.code_of)
        if begun is None:
            return None
        report = unanswered(begun.compensation, Outcome.UNKNOWN, "the operator interrupted it")
        try:
            report = self._send(process, spec, begun, asked_at)
        finally:
            self._on_the_wire = None
            self._record(report)
        if report.outcome == Outcome.UNKNOWN:
            # Its process may have ended, and loading the code again must not count against the next one's timeout.
            self._loaded.clear()
        return report

    def _send(self, process: ReleaseProcess, spec: Spec, begun: BegunCompensation, asked_at: float) -> AttemptReport:
        compensation = begun.compensation
        # After a pause it may have been given up on, resolved, and sent by another.
        paused = time.monotonic() - asked_at > LEASE_SECONDS / 2
        if paused and not self._renew(compensation):
            return unanswered(compensation, Outcome.NOT_SENT, "its clearance came too late to be used")
        self._on_the_wire = compensation
        return send_compensation(process, spec, begun.effect, compensation)

    def _renew(self, compensation: Effect) -> bool:
        with suppress(BackstayError):
            return self._backend.call(renew_compensation, compensation.id)
        return False

    def _keep_renewing(self) -> None:
        while not self._closed.wait(LEASE_SECONDS / 4):
            if compensation := self._on_the_wire:
                self._renew(compensation)

    def _record(self, report: AttemptReport) -> None:
        for pause in _RECORDING_PAUSES:
            with suppress(StoreUnavailable):
                return self._backend.call(end_compensation, report)
            time.sleep(pause)
        try:
            return self._backend.call(end_compensation, report)
        except StoreUnavailable as error:
            command = f"backstay resolve {report.intent_id} --as {report.outcome} --reason TEXT"
            raise StoreUnavailable(
                f"compensation {report.intent_id} ended as {report.outcome} with {report.payload[:500]}, "
                f"but that can't be recorded: {error.message}",
                hint=None if report.outcome == Outcome.UNKNOWN else f"Once the store is back: `{command}`.",
            ) from None


# Each unknown compensation costs a person a look at the provider, so a broken compensator must not make thousands.
_MOST_IN_A_ROW = {Outcome.UNKNOWN: 3, Outcome.NOT_SENT: 20}


class CompensationProgress(Record, frozen=True):
    kind: Literal["reconciled", "compensated", "handed_over", "skipped", "stopped"]
    effect: str
    tool: str
    done: int = 0
    total: int = 0
    """Reconciling is counted apart from the rest."""
    outcome: Outcome | None = None
    detail: str | None = None
    compensation: str | None = None


def missing_credentials(plan: CompensationPlan) -> list[str]:
    """Those that the work needs and this process lacks."""
    busy = [tool for tool in plan.tools if tool.compensator and tool.counts.keys() & {*SENDABLE, UndoStatus.UNKNOWN}]
    return sorted({name for tool in busy for name in tool.credentials if not os.environ.get(name, "").strip()})


def compensate(backend: Backend, selection: Selection, reason: str = "") -> Generator[CompensationProgress, None, None]:
    """Undoes what can be undone, and hands the rest to its owners. `plan_compensation` then says what is left.

    All progress is in the ledger, so it may be stopped at any point, run again, or run by two operators at once.
    """
    plan = backend.call(plan_compensation, selection)
    selection = plan.selection
    if missing := missing_credentials(plan):
        raise Refused(
            f"the compensators need {', '.join(missing)}, which is not set here. Nothing was sent",
            hint="Set it, and run this again.",
        )
    doubts = backend.call(compensation_doubts, selection) if plan.in_doubt else []
    if doubts:
        yield from _reconcile(backend, doubts)
        plan = backend.call(plan_compensation, selection)
    if total := plan.count(*SENDABLE, UndoStatus.IRREVERSIBLE):
        with Sender(backend) as sender:
            for tool in plan.tools:
                if tool.counts.keys() & SENDABLE:
                    sender.prepare(tool.code_of, tool.tool)
            backend.call(announce_compensation, selection, total, reason)
            yield from _work_through(backend, sender, selection, total)
    _wait_for_other_senders(backend, plan)
    asked = {doubt.effect.id for doubt in doubts}
    new = (doubt for doubt in backend.call(compensation_doubts, selection) if doubt.effect.id not in asked)
    yield from _reconcile(backend, [doubt for doubt in new if doubt.effect.compensates])


def _reconcile(backend: Backend, unknowns: list[Unsettled]) -> Iterator[CompensationProgress]:
    for done, found in enumerate(ask_providers(backend, unknowns), start=1):
        yield CompensationProgress("reconciled", found.id, found.tool, done, len(unknowns), found.outcome, found.detail)


def _work_through(backend: Backend, sender: Sender, selection: Selection, total: int) -> Iterator[CompensationProgress]:
    in_a_row = 0
    for done, step in enumerate(_steps(backend, sender, selection), start=1):
        yield (step := replace(step, done=done, total=max(done, total)))
        if step.outcome is None:
            continue
        most = _MOST_IN_A_ROW.get(step.outcome)
        in_a_row = in_a_row + 1 if most else 0
        if most and in_a_row >= most and done < total:
            why = f"{in_a_row} compensations in a row got no answer, so check the provider and the compensator"
            yield replace(step, kind="stopped", detail=why, compensation=None)
            return


def _steps(backend: Backend, sender: Sender, selection: Selection) -> Iterator[CompensationProgress]:
    """One for each effect that is sendable or irreversible, not yet counted."""
    for page in every_page(partial(_tasks_after, backend, selection)):
        for standing, group in groupby(page, key=lambda task: task.standing):
            tasks = list(group)
            if standing in SENDABLE:
                yield from (_undo(sender, task) for task in tasks)
            elif standing == UndoStatus.IRREVERSIBLE:
                opened = set(backend.call(open_items, tuple(task.effect for task in tasks), selection.using))
                for task in tasks:
                    yield CompensationProgress(
                        "handed_over" if task.effect in opened else "skipped", task.effect, task.tool
                    )


def _tasks_after(backend: Backend, selection: Selection, last: CompensationTask | None) -> list[CompensationTask]:
    return backend.call(compensation_tasks, selection, last.effect if last else None)


def _undo(sender: Sender, task: CompensationTask) -> CompensationProgress:
    report = sender.undo(task)
    if report is None:
        return CompensationProgress("skipped", task.effect, task.tool)
    reason = decode(report.payload).get("reason")
    return CompensationProgress(
        "compensated", task.effect, task.tool, outcome=report.outcome, detail=reason, compensation=report.intent_id
    )


def _wait_for_other_senders(backend: Backend, plan: CompensationPlan) -> None:
    """Long enough to tell an operator who was killed from one who is still at work."""
    give_up_at = time.monotonic() + LEASE_SECONDS
    for effect in plan.in_doubt:
        while effect.compensates and time.monotonic() < give_up_at and backend.call(is_on_the_wire, effect.id):
            time.sleep(0.05)
