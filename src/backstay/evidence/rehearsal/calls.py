"""Puts recorded calls to a release's schemas, and then to its real tools in a contained worker."""

import inspect
from typing import Any

from backstay.child_process.sandbox import require_containment
from backstay.core.calls import Effect, Outcome
from backstay.core.checks import Check
from backstay.core.errors import BackstayError
from backstay.core.release import Bundle
from backstay.core.schemas import compile_schema, defaults_of, violation
from backstay.core.stored import RecordToRead, StoredRecord
from backstay.core.values import decode
from backstay.core.wording import plural
from backstay.engine.current import SENDING, Sending
from backstay.engine.processes.release_process import Checkout
from backstay.engine.readers import raised
from backstay.evidence.contained.worker import ContainedProcess
from backstay.evidence.probes.running import rehearsal_worker

_RUN_PER_TOOL = 5
_LONGEST_CALL = 20.0


def check_calls(release: str, bundle: Bundle, calls: dict[str, list[RecordToRead]]) -> list[Check]:
    """Returns a check for each tool. A call that its schema rejects only warns: no release is sent another's plan."""
    if any(tool.python for name, tool in bundle.spec.tools.items() if name in calls):
        require_containment()
    with rehearsal_worker(bundle, {}) as worker:
        return [
            _check_tool(worker, release, bundle, name, [pending.record for pending in found])
            for name, found in sorted(calls.items())
        ]


def _check_tool(worker: ContainedProcess, release: str, bundle: Bundle, name: str, calls: list[StoredRecord]) -> Check:
    label, tool = f"tools.{name}", bundle.spec.tools.get(name)
    if tool is None:
        return Check(label, "warning", f"{release} has no such tool, and {calls[0].writer} has called it")
    validator = compile_schema(tool.schema)
    problems = {call.kind: violation(validator, decode(call.body)) for call in calls}
    valid = [call for call in calls if not problems[call.kind]]
    lines = [f"its schema accepts {len(valid):,} of {plural(len(calls), 'recorded call')}"]
    lines += [f"{call.kind} of {call.writer}: {problems[call.kind]}" for call in calls if problems[call.kind]][:1]
    doubtful = len(valid) < len(calls)
    tried = _varied(valid) if tool.python else []
    for call in tried:
        before, stopped = len(worker.api.requests), worker.stopped()
        args = defaults_of(tool.schema) | decode(call.body)
        timeout = min(bundle.spec.timeout_of(name), _LONGEST_CALL)
        try:
            worker.call(f"{__name__}:_load", name)
        except BackstayError as error:
            # A module that was stopped as it connected may load well in production.
            return Check(label, "warning" if worker.stopped() else "failed", error.message)
        try:
            problem, is_sure = worker.call(f"{__name__}:_call", release, name, args, timeout=timeout)
        except BackstayError as error:
            problem, is_sure = error.message, False
        # Once it has made its request, what follows depends on the fake answer.
        if problem and len(worker.api.requests) == before:
            cause = next((f"Backstay stopped {what}" for what in worker.stopped() if what not in stopped), problem)
            lines.append(f"on {call.kind} of {call.writer} it got no further than this: {cause}")
            return Check(label, "failed" if is_sure else "warning", "\n".join(lines))
    if tried:
        lines[0] += f"; its code took {len(tried)}, against a fake API"
    return Check(label, "warning" if doubtful else "passed", "\n".join(lines))


def _varied(calls: list[StoredRecord]) -> list[StoredRecord]:
    """Picks a few of the calls, among them one for each writer and set of argument names."""
    shapes = {(call.writer, *sorted(decode(call.body))): call for call in reversed(calls)}
    return list({call.body: call for call in [*shapes.values(), *calls]}.values())[: max(_RUN_PER_TOOL, len(shapes))]


def _load(child: Checkout, name: str) -> None:
    child.loader.tool(child.spec, name)


def _call(child: Checkout, release: str, name: str, args: dict[str, Any]) -> Any:
    """Returns what the tool raised, if anything, and whether that proves that it can't take these arguments."""
    tool = child.spec.tools[name]
    key = "rehearsal"
    effect = Effect(key, name, release, "", Outcome.SENDING, key, None, args, key, key, False, tool.owner, 0.0)
    sending = Sending(child.spec, lambda: effect)

    def ended(error: Exception) -> tuple[str, bool]:
        return raised(error), isinstance(error, TypeError) and "argument" in str(error)

    async def awaited(pending: Any) -> tuple[str | None, bool]:
        SENDING.set(sending)
        try:
            await pending
        except Exception as error:
            return ended(error)
        return None, False

    SENDING.set(sending)
    try:
        result = child.loader.tool(child.spec, name).function(**args)
    except Exception as error:
        return ended(error)
    return awaited(result) if inspect.isawaitable(result) else (None, False)
