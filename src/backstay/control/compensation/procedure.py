"""The operator's side of compensation: it runs the stored compensators, newest effect first."""

import os
import time
from collections.abc import Generator, Iterator
from functools import partial
from itertools import groupby
from typing import Literal

from msgspec.structs import replace

from backstay.control.compensation.attempts import (
    LEASE_SECONDS,
)
from backstay.control.compensation.items import open_items
from backstay.control.compensation.ledger import (
    CompensationPlan,
    CompensationTask,
    announce_compensation,
    compensation_doubts,
    compensation_tasks,
    plan_compensation,
)
from backstay.control.compensation.sender import Sender
from backstay.control.paging import every_page
from backstay.control.settling import ask_providers
from backstay.core.calls import Outcome
from backstay.core.errors import Refused
from backstay.core.intents import Unsettled
from backstay.core.record import Record
from backstay.core.undoing import SENDABLE, Selection, Standing
from backstay.core.values import decode
from backstay.engine.clearance import is_on_the_wire
from backstay.engine.operations import Backend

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
    busy = [tool for tool in plan.tools if tool.compensator and tool.counts.keys() & {*SENDABLE, Standing.UNKNOWN}]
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
    if total := plan.count(*SENDABLE, Standing.IRREVERSIBLE):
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
            elif standing == Standing.IRREVERSIBLE:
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
