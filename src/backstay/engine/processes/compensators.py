"""Runs a release's compensator, in a process of its own."""

import inspect
from typing import Any

import msgspec

from backstay.child_process import ChildError
from backstay.core.calls import AttemptReport, Effect, Outcome
from backstay.core.errors import BackstayError, NotSent, Refused
from backstay.core.release import Spec
from backstay.core.values import to_text
from backstay.engine.current import SENDING, Sending
from backstay.engine.outgoing import WATCH, Watch
from backstay.engine.outgoing.conclusion import conclude
from backstay.engine.processes.release_process import Checkout, ReleaseProcess
from backstay.engine.secrets import Secrets


def load_compensator(process: ReleaseProcess, tool: str) -> None:
    """Raises unless the compensator can be called with an effect. It sends nothing."""
    process.call(f"{__name__}:_load_in_child", tool)


def send_compensation(process: ReleaseProcess, spec: Spec, effect: Effect, compensation: Effect) -> AttemptReport:
    """Runs an effect's compensator in the child, and returns the report of how that ended."""
    try:
        outcome, payload = process.call(
            f"{__name__}:_send_in_child", effect, compensation, timeout=spec.timeout_of(effect.tool)
        )
    except BackstayError as error:
        started = not isinstance(error, ChildError) or error.started
        return unanswered(
            compensation, Outcome.UNKNOWN if started else Outcome.NOT_SENT, Secrets(spec).text(error.message)
        )
    return AttemptReport(compensation.id, compensation.id, "", Outcome(outcome), payload)


def unanswered(compensation: Effect, outcome: Outcome, reason: str) -> AttemptReport:
    """Returns the report of a compensation whose compensator gave no answer."""
    return AttemptReport(compensation.id, compensation.id, "", outcome, to_text({"reason": reason}))


def _load_in_child(child: Checkout, tool: str) -> None:
    compensator = child.loader.tool(child.spec, tool).compensator
    assert compensator is not None
    if inspect.isgeneratorfunction(compensator) or inspect.isasyncgenfunction(compensator):
        raise Refused("it is a generator, so calling it would run none of its code")
    try:
        inspect.signature(compensator).bind(None)
    except TypeError as error:
        raise Refused(f"it must take one argument, the effect ({error})") from None


def _send_in_child(child: Checkout, effect_data: Any, compensation_data: Any) -> Any:
    effect, compensation = msgspec.convert([effect_data, compensation_data], tuple[Effect, Effect])
    secrets = Secrets(child.spec)

    # What the manifest says of the tool's errors and results, it doesn't say of the compensator's.
    tool = msgspec.structs.replace(child.spec.tools[effect.tool], failed_on=[], failed_when=None, idempotent=False)
    watch: Watch | None = None

    def ended(receipt: Any, error: Exception | None) -> tuple[Outcome, str]:
        WATCH.set(None)
        conclusion = conclude(tool, watch, receipt, error)
        return conclusion.outcome, conclusion.payload(secrets, receipt, conclusion.reason(secrets, error))

    async def awaited(pending: Any) -> tuple[Outcome, str]:
        SENDING.set(sending)
        WATCH.set(watch)
        try:
            return ended(await pending, None)
        except Exception as error:
            return ended(None, error)

    try:
        compensator = child.loader.tool(child.spec, effect.tool).compensator
        assert compensator is not None
    except Exception as error:
        return ended(None, NotSent(f"the compensator can't be loaded: {error}"))
    SENDING.set(sending := Sending(child.spec, lambda: compensation))
    WATCH.set(watch := Watch(tool, compensator))
    try:
        receipt = compensator(effect)
    except Exception as error:
        return ended(None, error)
    WATCH.set(None)
    return awaited(receipt) if inspect.isawaitable(receipt) else ended(receipt, None)
