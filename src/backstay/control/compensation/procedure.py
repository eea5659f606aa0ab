"""The operator's side of compensation: it runs the stored compensators, newest effect first."""

import os
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import groupby
from typing import Literal

from backstay.control.compensation.items import open_items
from backstay.control.compensation.ledger import (
    LEASE_SECONDS,
    PAGE_SIZE,
    Begun,
    Plan,
    Task,
    announce_compensation,
    begin_compensation,
    compensation_tasks,
    end_compensation,
    plan_compensation,
    renew_compensation,
)
from backstay.control.settling import ask_providers, list_unknown
from backstay.core.calls import Effect, Outcome
from backstay.core.errors import BackstayError, Refused, StoreUnavailable
from backstay.core.intents import Report
from backstay.core.record import Record
from backstay.core.release import Spec
from backstay.core.undoing import SENDABLE, Selection, Standing
from backstay.engine.apart import Apart
from backstay.engine.clearance import is_on_the_wire
from backstay.engine.compensators import load_compensator, send_compensation, unanswered
from backstay.engine.endings import Secrets
from backstay.engine.ids import new_id
from backstay.engine.operations import Backend
from backstay.engine.releases import get_bundle

# Each unknown compensation costs a person a look at the provider, so a broken compensator must not make thousands.
_MOST_IN_A_ROW = {Outcome.UNKNOWN: 3, Outcome.NOT_SENT: 20}
_RECORDING_PAUSES = (0.2, 1.0, 3.0, 10.0)


class Step(Record, frozen=True):
    kind: Literal["reconciled", "compensated", "handed_over", "skipped", "stopped"]
    effect: str
    tool: str
    done: int
    total: int
    """Reconciling is counted first, and then the rest from zero."""
    outcome: Outcome | None = None
    detail: str | None = None
    compensation: str | None = None


def missing_credentials(plan: Plan) -> list[str]:
    """Those that the work needs and this process lacks."""
    busy = [tool for tool in plan.tools if tool.compensator and tool.counts.keys() & {*SENDABLE, Standing.UNKNOWN}]
    return sorted({name for tool in busy for name in tool.credentials if not os.environ.get(name, "").strip()})


def compensate(backend: Backend, selection: Selection, reason: str = "") -> Generator[Step, None, None]:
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
    if plan.count(Standing.UNKNOWN):
        yield from _reconcile(backend, selection)
        plan = backend.call(plan_compensation, selection)
    if total := plan.count(*SENDABLE, Standing.IRREVERSIBLE):
        with ExitStack() as stack:
            sender = _Sender(backend, stack)
            for tool in plan.tools:
                if tool.counts.keys() & SENDABLE:
                    sender.prepare(tool.code_of, tool.tool)
            backend.call(announce_compensation, selection, total, reason)
            yield from _work_through(backend, sender, selection, total)
    _wait_for_other_senders(backend, plan)


def _reconcile(backend: Backend, selection: Selection) -> Iterator[Step]:
    unknowns = backend.call(list_unknown, selection.ids, selection.release)
    unknowns = [unknown for unknown in unknowns if not unknown.effect.compensates]
    for done, found in enumerate(ask_providers(backend, unknowns), start=1):
        yield Step("reconciled", found.id, found.tool, done, len(unknowns), found.outcome, found.detail)


def _work_through(backend: Backend, sender: "_Sender", selection: Selection, total: int) -> Iterator[Step]:
    done, in_a_row = 0, 0
    for task, compensation in _carry_out(backend, sender, selection):
        done += 1
        at = (task.effect, task.tool, done, max(done, total))
        if not isinstance(compensation, Effect):
            yield Step("handed_over" if compensation else "skipped", *at)
            continue
        outcome = compensation.outcome
        yield Step("compensated", *at, outcome, compensation.reason, compensation.id)
        in_a_row = in_a_row + 1 if outcome in _MOST_IN_A_ROW else 0
        if outcome in _MOST_IN_A_ROW and in_a_row >= _MOST_IN_A_ROW[outcome] and done < total:
            yield Step(
                "stopped",
                *at,
                outcome,
                f"{in_a_row} compensations in a row got no answer, so check the provider and the compensator",
            )
            return


def _carry_out(backend: Backend, sender: "_Sender", selection: Selection) -> Iterator[tuple[Task, Effect | bool]]:
    """Each task with its compensation, or else with whether it was handed over."""
    beyond = None
    while True:
        page = backend.call(compensation_tasks, selection, beyond)
        for standing, group in groupby(page, key=lambda task: task.standing):
            tasks = list(group)
            if standing in SENDABLE:
                yield from ((task, sender.undo(task) or False) for task in tasks)
            elif standing == Standing.IRREVERSIBLE:
                opened = set(backend.call(open_items, tuple(task.effect for task in tasks), selection.using))
                yield from ((task, task.effect in opened) for task in tasks)
        if len(page) < PAGE_SIZE:
            return
        beyond = page[-1].effect


def _wait_for_other_senders(backend: Backend, plan: Plan) -> None:
    """Long enough to tell an operator who was killed from one who is still at work."""
    give_up_at = time.monotonic() + LEASE_SECONDS
    for effect in plan.in_doubt:
        while effect.compensates and time.monotonic() < give_up_at and backend.call(is_on_the_wire, effect.id):
            time.sleep(0.05)


class _Sender:
    """One child process for each release whose code is used."""

    def __init__(self, backend: Backend, stack: ExitStack) -> None:
        self._backend = backend
        self._stack = stack
        self._children: dict[str, tuple[Apart, Spec]] = {}
        self._loaded: set[tuple[str, str]] = set()

    def prepare(self, release: str, tool: str) -> tuple[Apart, Spec]:
        if release not in self._children:
            bundle = self._backend.call(get_bundle, release)
            self._children[release] = self._stack.enter_context(Apart(bundle, keep_cwd=True)), bundle.spec
        apart, spec = self._children[release]
        if (release, tool) not in self._loaded:
            try:
                load_compensator(apart, tool)
            except BackstayError as error:
                raise Refused(
                    Secrets(spec).text(f"{release}'s compensator for {tool} can't run here: {error.message}"),
                    hint="Install what it needs, or create a release with a working one and add --using R.",
                ) from None
            self._loaded.add((release, tool))
        return apart, spec

    def undo(self, task: Task) -> Effect | None:
        """None if someone else has dealt with the effect meanwhile."""
        apart, spec = self.prepare(task.code_of, task.tool)
        asked_at = time.monotonic()
        begun = self._backend.call(begin_compensation, task.effect, new_id(), task.code_of)
        if begun is None:
            return None
        report = unanswered(begun.compensation, Outcome.UNKNOWN, "the operator interrupted it")
        try:
            report = self._send(apart, spec, begun, asked_at)
        finally:
            ended = self._record(report)
        if report.outcome == Outcome.UNKNOWN:
            # Its process may have ended, and loading the code again must not count against the next one's timeout.
            self._loaded.clear()
        return ended

    def _send(self, apart: Apart, spec: Spec, begun: Begun, asked_at: float) -> Report:
        compensation = begun.compensation
        # After a pause it may have been given up on, resolved, and sent by another.
        paused = time.monotonic() - asked_at > LEASE_SECONDS / 2
        if paused and not self._renew(compensation):
            return unanswered(compensation, Outcome.NOT_SENT, "its clearance came too late to be used")
        with self._renewing(compensation):
            return send_compensation(apart, spec, begun.effect, compensation)

    def _renew(self, compensation: Effect) -> bool:
        with suppress(BackstayError):
            return self._backend.call(renew_compensation, compensation.id)
        return False

    @contextmanager
    def _renewing(self, compensation: Effect) -> Iterator[None]:
        ended = threading.Event()

        def renew() -> None:
            while not ended.wait(LEASE_SECONDS / 4):
                self._renew(compensation)

        threading.Thread(target=renew, daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    def _record(self, report: Report) -> Effect:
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
