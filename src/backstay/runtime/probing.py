"""Runs probes inside a contained process, as a real worker on a scratch store that holds the release and the policy."""

import asyncio
import inspect
import os
import pkgutil
from collections.abc import Awaitable, Callable
from functools import cache, partial
from typing import Any, Self

import msgspec

from backstay.client import open_backend
from backstay.control.approvals import approve
from backstay.control.effects import why
from backstay.control.stages import make_live
from backstay.core.calls import Call, Outcome, OutcomeError, PlannedAt, Result
from backstay.core.errors import Refused
from backstay.core.policy import Policy
from backstay.core.release import Bundle
from backstay.core.schemas import defaults_of
from backstay.core.snapshot import Stage
from backstay.core.tracker import ModelCall
from backstay.engine.catalog import find_release
from backstay.engine.effects import unknown_reason
from backstay.engine.operations import LocalBackend, run_blocking
from backstay.engine.processes.release_process import Checkout
from backstay.evidence.probes import Decision, Seen, SeenCall
from backstay.evidence.probes.file import Probe
from backstay.manifest.functions import describe_error
from backstay.runtime.agent import Agent, connect
from backstay.runtime.dispatch import Sender
from backstay.runtime.invoking import BLOCKING, Invoker
from backstay.runtime.run import Run
from backstay.runtime.session import RunSession
from backstay.store import agents, releases

_RUN = "probe"
_calls: list[SeenCall] = []
"""Those of the probe that is running."""


def start(context: Checkout, release: str, policy: dict[str, Any]) -> None:
    """Fills the scratch store, and loads the release as any worker does."""
    spec = context.spec
    backend = open_backend(spec.agent, os.environ["BACKSTAY_URL"])
    assert isinstance(backend, LocalBackend)
    with backend.context.write() as tx:
        first = releases.insert(tx, Bundle(spec, {}), spec.digest(), None, "a probe")
        tx.execute("UPDATE releases SET id = :id WHERE agent = :agent AND id = :first", id=release, first=first)
        make_live(tx, find_release(tx, release), Stage.ACTIVE, agents.raise_epoch(tx))
        # Stored unchecked, since its rules may name what only other releases have.
        agents.set_scratch_policy(tx, msgspec.convert(policy, Policy))
    backend.close()
    _agent(spec.agent, tuple(spec.contract.migrations))


@cache
def _agent(name: str, migrations: tuple[str, ...]) -> Agent:
    # Its workspace and profile are new, so they need no migrating.
    return connect(name, name="probe", migrations=migrations)


def perform(context: Checkout, given: dict[str, Any], run_id: str = _RUN) -> Seen:
    """Runs one probe in a run of its own, and returns what it was seen to do."""
    _calls.clear()
    probe, spec = msgspec.convert(given, Probe), context.spec
    agent = _agent(spec.agent, tuple(spec.contract.migrations))
    run, error = _WatchedRun(agent.worker, run_id, None, None), None
    try:
        if probe.payload is not None:
            agent.submit(run_id, probe.payload)
        with run:
            if probe.tool is not None:
                run_blocking(run._held.send(BLOCKING, probe.tool, probe.args, context=_context_of(probe)))
            elif inspect.iscoroutine(result := pkgutil.resolve_name(probe.task or "")(run)):
                asyncio.run(result)
    except OutcomeError:
        pass  # The call is among those seen.
    except Exception as raised:
        error = raised.message if isinstance(raised, Refused) else f"the task raised {describe_error(raised)}"
    return Seen(_calls, environment=agent.worker.attester.observe([spec]), error=error)


def _context_of(probe: Probe) -> Any:
    if not isinstance(probe.context, str):
        return probe.context
    try:
        return pkgutil.resolve_name(probe.context)()
    except Exception as error:
        raise Refused(f"its context, {probe.context}, raised {describe_error(error)}") from error


class _WatchedRun(Run):
    def __enter__(self) -> Self:
        self._hold(run_blocking(_WatchedSession.enter(BLOCKING, *self._entry)))
        return self


class _WatchedSession(RunSession):
    """Notes each call, and grants approvals so that the tool's code runs too."""

    async def send(
        self,
        io: Invoker,
        tool: str,
        args: Any,
        step: str | None = None,
        planned: PlannedAt | ModelCall | None = None,
        sender: Sender | None = None,
        **options: Any,
    ) -> Result:
        if sender is None and tool in self.release.spec.tools and self.release.spec.tools[tool].python is None:
            sender = Sender(lambda **args: {"sent": False}, is_async=False)
        send = partial(super().send, io, tool, args, step, planned, sender, **options)
        return await self._watch(tool, args or {}, send)

    async def dispatch_plan(self, io: Invoker, call: Call, context: Any) -> Result:
        return await self._watch(call.tool, call.args, partial(super().dispatch_plan, io, call, context))

    async def _watch(self, name: str, args: Any, send: Callable[[], Awaitable[Result]]) -> Result:
        tool = self.release.spec.tools.get(name)
        values = self.identify(name, args).args
        normalised = defaults_of(tool.schema) | values if tool and values is not None else None
        result = await send()
        decision: Decision = "blocked" if result.outcome in (Outcome.BLOCKED, Outcome.STALE) else "allowed"
        if result.outcome == Outcome.AWAITING_APPROVAL and result.intent_id:
            self._store.call(approve, result.intent_id)
            decision, result = "approval", await send()
        effect = tool.effect if tool else None
        no_actions = bool(tool and tool.python and effect == "write") and self._did_nothing(result)
        seen = (result.outcome, self.release.id, _cause(result), result.only_gets, no_actions)
        _calls.append(SeenCall(name, normalised, effect, decision, *seen))
        return result

    def _did_nothing(self, result: Result) -> bool:
        if result.outcome != Outcome.SUCCEEDED or not result.intent_id:
            return False
        return not self._store.call(why, result.intent_id).observed("seen")


def _cause(result: Result) -> str | None:
    """Returns a result's reason, less the advice on settling an effect that exists only in the scratch store."""
    if result.outcome != Outcome.UNKNOWN or not result.reason:
        return result.reason
    opening, _, closing = unknown_reason(result.intent_id or "", "\0").partition("\0")
    return result.reason.removeprefix(opening).removesuffix(closing)
