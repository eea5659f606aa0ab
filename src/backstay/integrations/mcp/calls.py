"""A session's tool calls: each one's run, whether it is a retry, the fence, and the answer."""

import asyncio
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from msgspec.structs import replace

from backstay.core import model_messages
from backstay.core.calls import Effect, Outcome, RefusalCode, Result
from backstay.core.errors import BackstayError, StoreUnavailable, Withheld
from backstay.core.intents import Form, PlannedAt
from backstay.core.release import Release, Tool
from backstay.engine.clearance import NOT_NEW
from backstay.engine.gateway import Undelivered, find_undelivered
from backstay.integrations.mcp import wording
from backstay.integrations.mcp.carrier import Carrier
from backstay.integrations.mcp.delivery_acks import DeliveryAcks
from backstay.integrations.mcp.equals import Identity, Queues
from backstay.integrations.mcp.jobs import OwnTasks
from backstay.integrations.mcp.link import Link, Lost, log
from backstay.integrations.mcp.messages import CONTEXT, RELEASE, as_object, misspelt
from backstay.integrations.mcp.pins import TRUSTED_SECONDS, Pins, gateway_tool
from backstay.integrations.mcp.request import Request
from backstay.integrations.mcp.run_pool import PooledRun, RunPool
from backstay.integrations.mcp.runner import Runner
from backstay.runtime.dispatch import Sender
from backstay.runtime.invoking import ASYNC
from backstay.runtime.session import RunSession
from backstay.runtime.worker import Worker

_MOST_REENTRIES = 3
_UNCHECKED = "the server's tools can't be checked"


@dataclass
class _Call:
    identity: Identity
    carrier: Carrier
    tool: Tool | None = None
    form: Form | None = None
    undelivered: Undelivered = field(default_factory=Undelivered)
    listing: "asyncio.Task[Lost | None] | None" = None
    """The server's tools, which it lists while the call is being cleared."""
    drift_counts: bool = True
    """False if the policy only observes."""
    met_drift: bool = False

    @property
    def args(self) -> Any:
        return self.carrier.request.message.params.get("arguments")

    @property
    def context(self) -> Any:
        return self.carrier.request.message.meta.get(CONTEXT)

    @property
    def is_write(self) -> bool:
        return self.tool is not None and self.tool.effect == "write"


class Calls:
    def __init__(
        self, worker: Worker, runner: Runner, link: Link, pins: Pins, run_pool: RunPool, is_shared: bool
    ) -> None:
        self.delivery_acks = DeliveryAcks(worker.store)
        self.own_tasks = OwnTasks()
        self._backend = worker.store
        self._runner = runner
        self._link = link
        self._pins = pins
        self._run_pool = run_pool
        self._queues = Queues(is_shared)
        self._shown: dict[str, tuple[PlannedAt, Tool | None]] = {}
        """Each tool as the client last saw it, and under which release."""

    def show(self, session: RunSession) -> None:
        """The client has been given this release's tools, and its model will plan with them."""
        self._shown = {name: (session.stamp, tool) for name, tool in session.release.spec.tools.items()}

    def drop_questions(self, live: Collection[str] = ()) -> None:
        """Ends the calls that wait for the client's input, unless their release is still live."""
        for carrier in self._queues:
            carrier.drop_question(live)

    def stop(self) -> None:
        self.drop_questions()
        for carrier in self._queues:
            carrier.request.cancel()

    async def make(self, request: Request) -> None:
        try:
            _, shown = self._shown.get(request.message.params["name"], (None, None))
            identity = Identity.of(request.message, shown)
        except BackstayError as error:
            result = Result(Outcome.BLOCKED, None, reason=error.message, code=RefusalCode.RUN_REFUSED)
            self.own_tasks.reply(request, wording.refusal(result))
            return
        if (earlier := self._queues.first(identity)) and earlier.continue_with(request):
            return
        carrier = Carrier(self._backend, self._runner, self._link, request)
        may_write = shown is None or shown.effect == "write"
        self._runner.open_calls += 1
        try:
            if may_write:
                await self._queues.wait_for_turn(identity, carrier)
            await self._make(_Call(identity, carrier))
        finally:
            self._runner.open_calls -= 1
            if may_write:
                self._queues.leave(identity, carrier)

    async def _make(self, call: _Call) -> None:
        try:
            result = await self._decide(call)
        except asyncio.CancelledError:
            if call.carrier.request.cancelled.done():
                return
            raise
        except Lost as lost:
            result = Result(Outcome.NOT_SENT, None, reason=f"{_UNCHECKED}: {lost}")
        except BackstayError as error:
            code = RefusalCode.STORE_UNAVAILABLE if isinstance(error, StoreUnavailable) else RefusalCode.RUN_REFUSED
            result = Result(Outcome.BLOCKED, None, reason=str(error), code=code)
        self._answer(call, result)
        try:
            await self.delivery_acks.record()
        except StoreUnavailable as error:
            log.warning("the ledger can't be written yet: %s", error.message)

    async def _decide(self, call: _Call) -> Result:
        name, _, tenant, run = call.identity
        pooled = self._run_pool.named(run, tenant) if run else self._run_pool.own(tenant)
        for _ in range(_MOST_REENTRIES):
            async with pooled.held() as session:
                result = await self._send(call, session, pooled)
            if call.met_drift:
                # Once the drift is on the ledger, the fence decides what it means for this call.
                call.met_drift = False
                continue
            if result.outcome != Outcome.STALE:
                break
            # The session goes on under the active release, and so does the call if it means the same there.
            pooled.outdated = True
            async with pooled.held() as session:
                if self._planned(call, session):
                    tool = gateway_tool(session.release, name)
                    self._shown[name] = session.stamp, tool
                    reason = model_messages.tool_changed(name, session.release.id, tool)
                    return replace(result, reason=reason, code=RefusalCode.WRONG_RELEASE)
        return result

    def _planned(self, call: _Call, session: RunSession) -> PlannedAt | None:
        """The release that the call was planned under, if it isn't fit for the session's."""
        release, name = session.release, call.identity.tool
        claimed = call.carrier.request.message.meta.get(RELEASE)
        if isinstance(claimed, str) and claimed != release.id:
            return PlannedAt(claimed[:20], session.stamp.epoch)
        stamp, shown = self._shown.get(name, (None, None))
        if stamp is None or shown is None or stamp.release == release.id:
            return None
        tool = release.spec.tools.get(name)
        return None if tool and (tool.schema, tool.description) == (shown.schema, shown.description) else stamp

    async def _send(self, call: _Call, session: RunSession, pooled: PooledRun) -> Result:
        name, carrier, release = call.identity.tool, call.carrier, session.release
        call.tool = release.spec.tools.get(name)
        call.undelivered = Undelivered()
        if call.tool:
            await self._check_tools(call, release)
        sender, planned = Sender(partial(self._carry, call, release), True), self._planned(call, session)
        send = partial(
            RunSession.send,
            io=carrier,
            tool=name,
            args=call.args,
            sender=sender,
            stutter=carrier.stutter,
            context=call.context,
        )
        if call.is_write:
            await self.delivery_acks.record()
        if call.tool:
            # Most calls have no equal that left anything open, and then the ledger needn't be read.
            result = await send(session, planned=planned, only_if_new=True)
            if result != NOT_NEW:
                return result
            call.form = session.identify(name, call.args, context=call.context)
            call.undelivered = await self._undelivered(call)
            if call.undelivered.success:
                return self._replay(session, call.undelivered.success)

        if (asked_in := call.undelivered.approval_run) and asked_in != pooled.run_id and not planned:
            # An approval binds one intent of one run, so the call is made again where it was first made.
            earlier = self._run_pool.named(asked_in, call.identity.tenant, is_redelivery=False)
            try:
                async with earlier.held() as resumed:
                    if resumed.release.id == release.id:
                        return await send(resumed)
            finally:
                await earlier.vacate()
        result = await send(session, planned=planned)
        if call.undelivered.success:
            return self._replay(session, call.undelivered.success)
        # The refusal shows these to the model, so they hold no other call from here on.
        session.confirm(model_messages.shown_successes(result))
        return result

    async def _check_tools(self, call: _Call, release: Release) -> None:
        pins = self._pins
        pins.follow(call.carrier.request.message)
        max_age = pins.seconds_good_for() if call.is_write else TRUSTED_SECONDS
        if pins.drift(release) or not pins.listing.tools:
            await pins.refresh(0)
        elif not pins.is_fresh(max_age):
            call.listing = pins.refresh_meanwhile(max_age)
            await asyncio.sleep(0)  # The request leaves before the commit begins.
        standing = await pins.report(release, for_a_call=True)
        call.drift_counts = standing is None or standing.enforcing

    async def _undelivered(self, call: _Call) -> Undelivered:
        (tool, _, tenant, run), form = call.identity, call.form
        assert form is not None
        given, fingerprint = (form.as_given or form).digest, None if call.context is None else form.fingerprint
        return await ASYNC.blocking(
            self._backend.call, find_undelivered, tool, form.digest, tenant, run, given, fingerprint
        )

    def _replay(self, session: RunSession, effect: Effect) -> Result:
        session.confirm([effect])
        return Result(Outcome.SUCCEEDED, effect.id, effect.receipt, replayed=True)

    async def _carry(self, call: _Call, release: Release, /, **with_defaults: Any) -> Any:
        """The call is cleared. What the fence can't know is checked here, and then the client's request is sent."""
        name = call.identity.tool
        if listing := call.listing:
            call.listing = None
            if lost := await listing:
                raise Withheld(f"{_UNCHECKED}: {lost}")
            if changes := self._pins.drift(release):
                call.met_drift = True
                raise Withheld("; ".join(changes.values()))
        tool = gateway_tool(release, name)
        if tool is None or name not in self._pins.listing.tools:
            raise Withheld(f"{name} is not a tool of this MCP server")
        if call.drift_counts and (drift := self._pins.drift(release).get(name)):
            raise Withheld(drift)
        if problem := misspelt(as_object(call.args), as_object(tool.schema.get("properties"))):
            raise Withheld(f"the argument {problem}")
        if call.undelivered.contested and not call.carrier.attempts:
            try:
                call.undelivered = await self._undelivered(call)
            except BackstayError as error:
                raise Withheld(error.message) from None
            if call.undelivered.success:
                raise Withheld(f"it is a retry of {call.undelivered.success.id}, whose answer was given again")
        return await call.carrier.carry(tool)

    def _answer(self, call: _Call, result: Result) -> None:
        carrier = call.carrier
        request, answer = carrier.request, carrier.answer
        if result.outcome != Outcome.SUCCEEDED:
            if answer and result.outcome in (Outcome.FAILED, Outcome.UNKNOWN):
                request.answer(wording.with_hold(answer, result) if result.outcome == Outcome.UNKNOWN else answer)
            else:
                self.own_tasks.reply(request, wording.refusal(result))
            return
        if answer and not result.replayed:
            delivered = request.answer(answer)
        else:
            listed = self._pins.listing.tools.get(call.identity.tool, {})
            delivered = self.own_tasks.reply(request, wording.recorded(result, "outputSchema" in listed, call.tool))
        if result.intent_id and call.is_write:
            request.effect = result.intent_id
            delivered = (delivered or carrier.handle_delivered) and not carrier.asked_again
            # The ledger takes an answer as delivered, unless it was once unknown.
            if not delivered or result.replayed or call.undelivered.contested or carrier.attempts > 1:
                self.delivery_acks.note(result.intent_id, delivered)
