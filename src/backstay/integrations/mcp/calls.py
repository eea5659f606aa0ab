"""A session's tool calls: each one's run, whether it is a retry, the fence, and the answer."""

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from backstay.core.calls import Effect, Outcome, Result
from backstay.core.errors import BackstayError, StoreUnavailable
from backstay.core.intents import Stamp, short_digest
from backstay.core.release import Release, Tool
from backstay.core.values import canonical, checked_name, encode
from backstay.engine.gateway import Owed, Standing, find_owed, gateway_standing, note_heard
from backstay.engine.operations import LocalBackend
from backstay.integrations.mcp import wording
from backstay.integrations.mcp.carrier import Carrier, Withheld
from backstay.integrations.mcp.link import Link, Lost, log
from backstay.integrations.mcp.messages import Message, as_object, misspelt
from backstay.integrations.mcp.pins import TRUSTED_SECONDS, Pins, gateway_tool
from backstay.integrations.mcp.request import Request
from backstay.integrations.mcp.seats import Seat, Seats
from backstay.runtime.dispatch import Sender
from backstay.runtime.holder import Holder
from backstay.runtime.invoking import ASYNC, BLOCKING
from backstay.runtime.worker import Worker

RUN, TENANT, RELEASE = "backstay/run", "backstay/tenant", "backstay/release"

_MOST_REENTRIES = 3
_TOGETHER_SECONDS = 0.25
"""Equal calls that arrive closer than this were made side by side, and neither waited for the other's answer."""
_UNCHECKED = "the server's tools can't be checked"

Identity = tuple[str, str, str | None, str | None]
"""What makes two calls equal: the tool, the digest of the arguments, the tenant and the run that is named."""


@dataclass(eq=False)
class _Call:
    identity: Identity
    carrier: Carrier
    owed: Owed = field(default_factory=Owed)
    listing: "asyncio.Future[tuple[BaseException | None]] | None" = None
    met_drift: bool = False
    asked_again: bool = False
    """Its client made it again before it had the answer, so it has probably stopped waiting for this one."""


class Calls:
    def __init__(self, worker: Worker, link: Link, pins: Pins, seats: Seats, is_shared: bool) -> None:
        self._is_shared = is_shared
        self._backend = worker.backend
        self._link = link
        self._pins = pins
        self._seats = seats
        self._shown: dict[str, tuple[Stamp, Tool | None]] = {}
        self._carriers: dict[Identity, Carrier] = {}
        self._turns: dict[Identity, asyncio.Lock] = {}
        self._waiting: dict[Identity, list[_Call]] = {}
        self._unrecorded: dict[str, bool] = {}
        self._recording = asyncio.Lock()

    def show(self, holder: Holder) -> None:
        """The client has been given this release's tools, and its model will plan with them."""
        self._shown = {name: (holder.stamp, tool) for name, tool in holder.release.spec.tools.items()}

    def note_heard(self, effect: str, heard: bool) -> None:
        """It is recorded before the next write is decided."""
        self._unrecorded[effect] = heard

    async def record(self) -> None:
        async with self._recording:
            for effect, heard in list(self._unrecorded.items()):
                await ASYNC.blocking(self._backend.call, note_heard, effect, heard)
                if self._unrecorded[effect] == heard:
                    del self._unrecorded[effect]

    def drop_questions(self, live: Collection[str] = ()) -> None:
        """Ends the calls that wait for the client's input, unless their release is still live."""
        for carrier in self._carriers.values():
            carrier.drop_question(live)

    def stop(self) -> None:
        self.drop_questions()
        for carrier in self._carriers.values():
            carrier.request.cancel()

    def _may_block(self) -> bool:
        return len(self._waiting) <= 1 and isinstance(self._backend, LocalBackend)

    async def make(self, request: Request) -> None:
        try:
            identity = _identity(request.message)
        except BackstayError as error:
            request.reply(wording.refusal(Result(Outcome.BLOCKED, None, reason=error.message)))
            return
        earlier = self._carriers.get(identity)
        if earlier and _is_continuation(request.message) and earlier.continue_with(request):
            return
        call = _Call(identity, Carrier(self._link, request, self._may_block))
        async with self._turn_of(call):
            try:
                result = await self._decide(call)
            except asyncio.CancelledError:
                if call.carrier.request.cancelled.done():
                    return
                raise
            except Lost as lost:
                result = Result(Outcome.NOT_SENT, None, reason=f"{_UNCHECKED}: {lost}")
            except BackstayError as error:
                result = Result(Outcome.BLOCKED, None, reason=str(error))
            self._answer(call, result)
            try:
                await self.record()
            except StoreUnavailable as error:
                log.warning("the ledger can't be written yet: %s", error.message)

    @asynccontextmanager
    async def _turn_of(self, call: _Call) -> AsyncIterator[None]:
        """Equal writes go one at a time: the second is a repeat only if the first one's answer was heard."""
        identity = call.identity
        _, tool = self._shown.get(identity[0], (None, None))
        if tool and tool.effect == "read":
            yield
            return
        waiting = self._waiting.setdefault(identity, [])
        # Where clients share a session, each that still waits has a connection open, and is owed its own effect.
        for earlier in () if self._is_shared else waiting:
            request = earlier.carrier.request
            if not request.done.done() and call.carrier.request.arrived_at - request.arrived_at > _TOGETHER_SECONDS:
                earlier.asked_again = True
        waiting.append(call)
        try:
            async with self._turns.setdefault(identity, asyncio.Lock()):
                self._carriers[identity] = call.carrier
                try:
                    yield
                finally:
                    del self._carriers[identity]
        finally:
            waiting.remove(call)
            if not waiting:
                del self._waiting[identity], self._turns[identity]

    async def _decide(self, call: _Call) -> Result:
        name, _, tenant, run = call.identity
        seat = self._seats.named(run, tenant) if run else self._seats.own(tenant)
        for _ in range(_MOST_REENTRIES):
            async with seat.held() as holder:
                result = await self._send(call, holder, seat)
            if call.met_drift:
                # Once the drift is on the ledger, the fence decides what it means for this call.
                call.met_drift = False
                continue
            if result.outcome != Outcome.STALE:
                break
            # The session goes on under the active release, and so does the call if it means the same there.
            seat.outdated = True
            async with seat.held() as holder:
                if self._planned(call, holder):
                    tool = gateway_tool(holder.release, name)
                    self._shown[name] = holder.stamp, tool
                    return replace(result, reason=wording.redefined(name, holder.release.id, tool))
        return result

    def _planned(self, call: _Call, holder: Holder) -> Stamp | None:
        """The release that the call was planned under, if it isn't fit for the holder's."""
        release, name = holder.release, call.identity[0]
        claimed = call.carrier.request.message.meta.get(RELEASE)
        if isinstance(claimed, str) and claimed != release.id:
            return Stamp(claimed[:20], holder.stamp.epoch)
        stamp, shown = self._shown.get(name, (None, None))
        if stamp is None or shown is None or stamp.release == release.id:
            return None
        tool = release.spec.tools.get(name)
        return None if tool and (tool.schema, tool.description) == (shown.schema, shown.description) else stamp

    async def _send(self, call: _Call, holder: Holder, seat: Seat) -> Result:
        name, _, tenant, _ = call.identity
        carrier, release = call.carrier, holder.release
        args = carrier.request.message.params.get("arguments")
        carrier.tool = tool = release.spec.tools.get(name)
        is_write = tool is not None and tool.effect == "write"
        standing = await self._check_tools(call, release, is_write) if tool else None
        if is_write:
            await self.record()
            call.owed = await self._owed(call)
            if call.owed.success:
                return await self._replay(holder, call.owed.success)
        carrier.before_sending = partial(self._before_sending, call, release, not standing or standing.enforcing)
        carrier.objection_to_going_on = self._objection_to_going_on
        sender, planned = Sender(carrier.carry, True), self._planned(call, holder)

        if call.owed.approval_run not in (None, seat.run_id) and not planned:
            # An approval binds one intent of one run, so the call is made again where it was first made.
            earlier = self._seats.named(call.owed.approval_run or "", tenant, is_redelivery=False)
            try:
                async with earlier.held() as resumed:
                    if resumed.release.id == release.id:
                        return await resumed.send(carrier, name, args, sender=sender)
            finally:
                await earlier.vacate()
        result = await holder.send(carrier, name, args, planned=planned, sender=sender)
        if call.owed.success:
            return await self._replay(holder, call.owed.success)
        # The refusal shows these to the model, so they hold no other call from here on.
        if (unseen := _unseen_successes(result)) and (told := await holder.acknowledge(ASYNC, unseen)):
            return replace(result, reason=wording.after_unseen(told))
        return result

    async def _check_tools(self, call: _Call, release: Release, is_write: bool) -> Standing | None:
        pins = self._pins
        pins.follow(call.carrier.request.message)
        max_age = pins.seconds_good_for() if is_write else TRUSTED_SECONDS
        if pins.drift(release) or not pins.listing.tools:
            await pins.refresh(0)
        elif not pins.is_fresh(max_age):
            # The server answers while the call is being cleared, and nothing is sent until it has.
            call.listing = asyncio.gather(pins.refresh(max_age), return_exceptions=True)
            await asyncio.sleep(0)
        return await pins.report(release, for_a_call=True)

    async def _owed(self, call: _Call) -> Owed:
        name, digest, tenant, run = call.identity
        io = BLOCKING if self._may_block() else ASYNC
        return await io.blocking(self._backend.call, find_owed, name, digest, tenant, run)

    async def _replay(self, holder: Holder, effect: Effect) -> Result:
        await holder.acknowledge(ASYNC, [effect.id])
        return Result(Outcome.SUCCEEDED, effect.id, effect.receipt, replayed=True)

    async def _before_sending(self, call: _Call, release: Release, enforcing: bool) -> None:
        """What the fence can't know."""
        name = call.identity[0]
        if call.listing:
            [answer], call.listing = await asyncio.shield(call.listing), None
            if isinstance(answer, BaseException):
                raise Withheld(f"{_UNCHECKED}: {answer}")
            if changes := self._pins.drift(release):
                call.met_drift = True
                raise Withheld("; ".join(changes.values()))
        tool = gateway_tool(release, name)
        if tool is None or name not in self._pins.listing.tools:
            raise Withheld(f"{name} is not a tool of this MCP server")
        if enforcing and (drift := self._pins.drift(release).get(name)):
            raise Withheld(drift)
        args = as_object(call.carrier.request.message.params.get("arguments"))
        if problem := misspelt(args, as_object(tool.schema.get("properties"))):
            raise Withheld(f"the argument {problem}")
        if call.owed.contested and not call.carrier.attempts:
            try:
                call.owed = await self._owed(call)
            except BackstayError as error:
                raise Withheld(error.message) from None
            if call.owed.success:
                raise Withheld(f"it is a retry of {call.owed.success.id}, whose answer was given again")

    async def _objection_to_going_on(self, release: str, policy: str) -> str | None:
        standing = await ASYNC.blocking(self._backend.call, gateway_standing)
        if standing.halted:
            return "the agent is halted"
        if release not in standing.stages or policy != standing.policy:
            return "its release or policy was superseded"
        return f"{release} has drifted" if standing.enforcing and release in standing.drift else None

    def _answer(self, call: _Call, result: Result) -> None:
        carrier = call.carrier
        request, answer = carrier.request, carrier.answer
        if result.outcome != Outcome.SUCCEEDED:
            if answer and result.outcome in (Outcome.FAILED, Outcome.UNKNOWN):
                request.answer(wording.with_hold(answer, result) if result.outcome == Outcome.UNKNOWN else answer)
            else:
                request.reply(wording.refusal(result))
            return
        if answer and not result.replayed:
            heard = request.answer(answer)
        else:
            listed = self._pins.listing.tools.get(call.identity[0], {})
            is_keyless = carrier.tool is not None and carrier.tool.key is None
            heard = request.reply(wording.recorded(result, "outputSchema" in listed, is_keyless))
        if result.intent_id and carrier.tool and carrier.tool.effect == "write":
            request.effect = result.intent_id
            heard = (heard or carrier.handle_heard) and not call.asked_again
            # The ledger takes an answer as heard, unless it was once unknown.
            if not heard or result.replayed or call.owed.contested or carrier.attempts > 1:
                self.note_heard(result.intent_id, heard)


def _identity(message: Message) -> Identity:
    args = message.params.get("arguments")
    digest = ""
    # Arguments with no digest are refused by the fence, which says why.
    with suppress(ValueError, RecursionError):
        digest = short_digest(canonical(encode({} if args is None else args)))
    run, tenant = message.meta.get(RUN), message.meta.get(TENANT)
    return (
        message.params["name"],
        digest,
        None if tenant is None else checked_name(tenant, TENANT),
        None if run is None else checked_name(run, RUN),
    )


def _is_continuation(message: Message) -> bool:
    return "requestState" in message.params or "inputResponses" in message.params


def _unseen_successes(result: Result) -> list[str]:
    """The effects that a call was refused for, as their reworded retry, if all of them succeeded."""
    if "reworded retry" in (result.reason or "") and all(e.outcome == Outcome.SUCCEEDED for e in result.held_by):
        return [effect.id for effect in result.held_by]
    return []
