"""Runs the stored compensators on the operator's side, newest effect first."""

import os
import threading
import time
from collections.abc import Generator, Iterator
from functools import partial
from typing import Literal

from msgspec.structs import replace

from backstay.control.compensation.attempts import (
    LEASE_SECONDS,
    MOST_AT_ONCE,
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
from backstay.control.compensation.sender import CompensationSender
from backstay.control.effects import ask_providers
from backstay.control.paging import every_page
from backstay.core.calls import Outcome, Unsettled
from backstay.core.errors import InvalidInput, Refused
from backstay.core.record import Record
from backstay.core.undoing import SENDABLE, Selection, UndoStatus
from backstay.core.values import decode
from backstay.engine.fencing import is_on_the_wire
from backstay.engine.operations import Backend


class CompensationProgress(Record, frozen=True):
    """What `compensate` has just done about one effect, or why it stopped."""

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
    """Returns the credentials that the compensators need and this process lacks."""
    busy = [tool for tool in plan.tools if tool.compensator and tool.counts.keys() & {*SENDABLE, UndoStatus.UNKNOWN}]
    return sorted({name for tool in busy for name in tool.credentials if not os.environ.get(name, "").strip()})


def compensate(
    backend: Backend,
    selection: Selection,
    reason: str = "",
    *,
    parallel: int = 1,
    stop: threading.Event | None = None,
) -> Generator[CompensationProgress, None, None]:
    """Undoes what can be undone, and hands the rest to its owners. `plan_compensation` then says what is left.

    All progress is in the ledger, so it may be stopped at any point, run again, or run by two operators at once.
    Setting `stop`, or closing the generator, lets the requests on the wire finish. `parallel` is 1 by default:
    only the operator knows whether separate runs changed the same thing, and so must be undone in order.
    """
    if not 1 <= parallel <= MOST_AT_ONCE:
        raise InvalidInput(f"from 1 to {MOST_AT_ONCE} compensations can be sent at once, not {parallel}")
    with CompensationSender(backend, parallel, stop) as sender:
        for step in _steps(backend, sender, selection, reason):
            yield step
            if stop and stop.is_set() and not sender.is_busy:
                yield replace(step, kind="stopped", detail="it was interrupted")
                return


def _steps(
    backend: Backend, sender: CompensationSender, selection: Selection, reason: str
) -> Iterator[CompensationProgress]:
    plan = backend.call(plan_compensation, selection)
    selection = plan.selection
    if missing := missing_credentials(plan):
        raise Refused(
            f"the compensators need {', '.join(missing)}, which is not set here. Nothing was sent",
            hint="Set it, and run this again.",
        )
    unknowns = backend.call(compensation_doubts, selection) if plan.in_doubt else []
    if unknowns:
        yield from _reconcile(backend, unknowns)
        plan = backend.call(plan_compensation, selection)
    if total := plan.count(*SENDABLE, UndoStatus.IRREVERSIBLE):
        for tool in plan.tools:
            if tool.counts.keys() & SENDABLE:
                sender.prepare(tool.code_of, tool.tool)
        backend.call(announce_compensation, selection, total, reason)
        for done, step in enumerate(_undo_all(backend, sender, selection), start=1):
            yield (step := replace(step, done=done, total=max(done, total)))
            if sender.gave_up and not sender.is_busy and done < total:
                yield replace(step, kind="stopped", detail=sender.gave_up, compensation=None)
                break
        sender.record()
    _wait_for_other_senders(backend, plan)
    asked = {each.effect.id for each in unknowns}
    new = (each for each in backend.call(compensation_doubts, selection) if each.effect.id not in asked)
    yield from _reconcile(backend, [each for each in new if each.effect.compensates])


def _reconcile(backend: Backend, unknowns: list[Unsettled]) -> Iterator[CompensationProgress]:
    for done, found in enumerate(ask_providers(backend, unknowns), start=1):
        yield CompensationProgress("reconciled", found.id, found.tool, done, len(unknowns), found.outcome, found.detail)


def _undo_all(backend: Backend, sender: CompensationSender, selection: Selection) -> Iterator[CompensationProgress]:
    """Yields a step, not yet numbered, for each effect that can be sent or is irreversible."""
    for page in every_page(partial(_tasks_after, backend, selection)):
        if irreversible := [task for task in page if task.standing == UndoStatus.IRREVERSIBLE]:
            opened = set(backend.call(open_items, tuple(task.effect for task in irreversible), selection.using))
            for task in irreversible:
                yield CompensationProgress(
                    "handed_over" if task.effect in opened else "skipped", task.effect, task.tool
                )
        for task, report in sender.undo([task for task in page if task.standing in SENDABLE]):
            step = CompensationProgress("compensated" if report else "skipped", task.effect, task.tool)
            if report:
                reason = decode(report.payload).get("reason")
                step = replace(step, outcome=report.outcome, detail=reason, compensation=report.intent_id)
            yield step


def _tasks_after(backend: Backend, selection: Selection, last: CompensationTask | None) -> list[CompensationTask]:
    return backend.call(compensation_tasks, selection, last.effect if last else None)


def _wait_for_other_senders(backend: Backend, plan: CompensationPlan) -> None:
    """Waits long enough to tell an operator who was killed from one who is still at work."""
    give_up_at = time.monotonic() + LEASE_SECONDS
    for effect in plan.in_doubt:
        while effect.compensates and time.monotonic() < give_up_at and backend.call(is_on_the_wire, effect.id):
            time.sleep(0.05)
