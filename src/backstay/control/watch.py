"""Does the work that needs no person. Each change is a compare-and-swap, so any number of watchers may run."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from backstay.control.deadlines import apply_deadlines
from backstay.control.effects import ask_providers, list_unknown
from backstay.control.health.actions import Alert, CanaryAction, judge_active, steer_canary
from backstay.control.rollback.procedure import roll_back_for_budgets
from backstay.control.state_compat.rehearsal import rehearse_forward
from backstay.control.state_compat.survey import COMPATIBILITY_GATE
from backstay.core.calls import Outcome
from backstay.core.errors import BackstayError, StoreUnavailable
from backstay.core.record import Record
from backstay.core.snapshot import Stage
from backstay.engine.catalog import find_release
from backstay.engine.operations import Backend, Context, Role, operation
from backstay.engine.reconcile import Reconciled
from backstay.store import releases

_FIRST_WAIT = 10.0
_LONGEST_WAIT = 900.0
_RECONCILING_SECONDS = 30.0


class WatchRound(Record, frozen=True):
    """What one round of `watch` did."""

    retired: list[str]
    """Releases whose drain or rollout this step found done, or out of time."""
    canary: CanaryAction | None
    settled: list[Reconciled]
    unknown: int
    """Effects that are still unknown."""
    errors: list[str]
    alert: Alert | None = None
    """That the active release is worse, or has changed."""


class Backoff:
    """Spaces out questions to a provider that can't tell. Each about an effect waits twice as long as the last."""

    def __init__(self) -> None:
        self._asked: dict[str, tuple[float, float]] = {}

    def due_at(self, subject: str) -> float:
        """Returns the monotonic time from which an effect may be asked about again."""
        return self._asked.get(subject, (0.0, 0.0))[0]

    def is_due(self, subject: str) -> bool:
        """Returns whether an effect may be asked about now."""
        return self.due_at(subject) <= time.monotonic()

    def asked(self, subject: str) -> None:
        """Notes that an effect was just asked about, and doubles its wait."""
        wait = min(max(2 * self._asked.get(subject, (0.0, 0.0))[1], _FIRST_WAIT), _LONGEST_WAIT)
        self._asked[subject] = (time.monotonic() + wait, wait)

    def keep_only(self, subjects: set[str]) -> None:
        """Forgets every effect but these."""
        self._asked = {subject: times for subject, times in self._asked.items() if subject in subjects}


@operation(Role.OPERATOR)
def pass_deadlines(context: Context) -> list[str]:
    """Give up on overdue answers, and retire the releases whose drain or rollout has ended. Returns those."""
    with context.read() as tx:
        draining = [row.id for row in releases.live(tx) if row.stage in (Stage.DRAINING, Stage.OUTGOING)]
    apply_deadlines(context)
    with context.read() as tx:
        return [release for release in draining if find_release(tx, release).stage == Stage.RETIRED]


def watch_step(backend: Backend, backoff: Backoff | None = None) -> WatchRound:
    """Does one round, on the caller's side. It runs only code that was promoted, and only in a child process.

    A loop passes the same `backoff` each time. Only `StoreUnavailable` is raised.
    """
    retired = backend.call(pass_deadlines)
    errors: list[str] = []
    steering, alert = None, None
    with _noting(errors):
        backend.call(roll_back_for_budgets)
    # The canary first: a slow reconciler must not keep a bad one in service.
    with _noting(errors):
        steering = backend.call(steer_canary)
        if steering and any(check.name == COMPATIBILITY_GATE for check in steering.checks):
            rehearse_forward(backend, steering.release)
            steering = backend.call(steer_canary)
    with _noting(errors):
        alert = backend.call(judge_active)
    settled, unknown = _reconcile(backend, backoff or Backoff(), errors)
    return WatchRound(retired, steering, settled, unknown, errors, alert)


def _reconcile(backend: Backend, backoff: Backoff, errors: list[str]) -> tuple[list[Reconciled], int]:
    unknowns = backend.call(list_unknown)
    backoff.keep_only({unknown.effect.id for unknown in unknowns})
    # A compensation may have used a release that was never promoted, whose code only an operator's command may run.
    due = [unknown for unknown in unknowns if not unknown.effect.compensates and backoff.is_due(unknown.effect.id)]
    due.sort(key=lambda unknown: backoff.due_at(unknown.effect.id))
    settled: list[Reconciled] = []
    stop_at = time.monotonic() + _RECONCILING_SECONDS
    for release in dict.fromkeys(unknown.effect.release for unknown in due):
        own = (unknown for unknown in due if unknown.effect.release == release)
        with _noting(errors):
            for answer in ask_providers(backend, own) if time.monotonic() < stop_at else ():
                backoff.asked(answer.id)
                if answer.outcome != Outcome.UNKNOWN:
                    settled.append(answer)
                if time.monotonic() >= stop_at:
                    break
    return settled, len(unknowns) - len(settled)


@contextmanager
def _noting(errors: list[str]) -> Iterator[None]:
    """Adds an error to the list, so that one job's failure does not stop the others."""
    try:
        yield
    except StoreUnavailable:
        raise
    except BackstayError as error:
        errors.append(error.message)
