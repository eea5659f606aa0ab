"""Sending one compensation at a time, each between its two records on the ledger."""

import os
import threading
import time
from contextlib import ExitStack, suppress
from typing import Self

from backstay.control.compensation.attempts import (
    LEASE_SECONDS,
    BegunCompensation,
    begin_compensation,
    end_compensation,
    renew_compensation,
)
from backstay.control.compensation.ledger import (
    CompensationTask,
)
from backstay.core.calls import Effect, Outcome
from backstay.core.errors import BackstayError, Refused, StoreUnavailable
from backstay.core.intents import Report
from backstay.core.release import Spec
from backstay.engine.compensators import load_compensator, send_compensation, unanswered
from backstay.engine.eval_scope import EVAL_STORE
from backstay.engine.ids import new_id
from backstay.engine.operations import Backend
from backstay.engine.release_process import ReleaseProcess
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

    def undo(self, task: CompensationTask) -> Report | None:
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

    def _send(self, process: ReleaseProcess, spec: Spec, begun: BegunCompensation, asked_at: float) -> Report:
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

    def _record(self, report: Report) -> None:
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
