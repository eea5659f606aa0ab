"""Puts a session's tool calls through the fence: picks each one's run, tells a retry from a repeat, and answers it."""

import asyncio
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from msgspec.structs import replace

from backstay.core import model_messages
from backstay.core.calls import CallForm, Effect, Outcome, PlannedAt, RefusalCode, Result
from backstay.core.errors import BackstayError, StoreUnavailable, withheld
from backstay.core.release import Release, Tool
from backstay.core.schemas import digest_of, shape_of
from backstay.core.values import checked_name
from backstay.engine.chats import Undelivered, find_undelivered, note_delivery
from backstay.engine.fencing import NOT_NEW
from backstay.engine.operations import Backend
from backstay.integrations.mcp import replies
from backstay.integrations.mcp.connection import NoAnswer, ServerConnection, log
from backstay.integrations.mcp.forwarding import Forwarder
from backstay.integrations.mcp.messages import CONTEXT, RELEASE, RUN, TENANT, Message, as_object, misspelt
from backstay.integrations.mcp.replies import ClientRequest, GatewayTasks
from backstay.integrations.mcp.run_pool import PooledRun, RunPool
from backstay.integrations.mcp.server_tools import TRUSTED_SECONDS, ServerTools, gateway_tool
from backstay.runtime.dispatch import Sender
from backstay.runtime.invoking import ASYNC
from backstay.runtime.session import RunSession
from backstay.runtime.worker import Worker

_TOGETHER_SECONDS = 0.25
"""Equal calls that arrive closer than this were made side by side, and neither waited for the other's answer."""
_MOST_REENTRIES = 3
_UNCHECKED = "the server's tools can't be checked"


class _DeliveryAcks:
    """Records in the ledger which answers reached the client. One that didn't is given to the next equal call."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._unrecorded: dict[str, bool] = {}
        self._recording = asyncio.Lock()

    def note(self, effect: str, delivered: bool) -> None:
        """Notes whether an answer was delivered. It is recorded before the next write is decided."""
        self._unrecorded[effect] = delivered

    async def record(self) -> None:
        """Writes the notes to the ledger. Those that it can't take are kept for the next try."""
        if not self._unrecorded:
            return
        async with self._recording:
            for effect, delivered in list(self._unrecorded.items()):
                await ASYNC.blocking(self._backend.call, note_delivery, effect, delivered)
                if self._unrecorded[effect] == delivered:
                    del self._unrecorded[effect]


class _CallIdentity:
    """What makes two calls equal. The arguments are digested only if another call of the same tool is open."""

    def __init__(self, call: Message, listed: Tool | None) -> None:
        """Raises `InvalidInput` for a bad tenant or run. `listed` is the tool as the client was last given it."""
        tenant, run = call.meta.get(TENANT), call.meta.get(RUN)
        self.tool: str = call.params["name"]
        self.tenant = None if tenant is None else checked_name(tenant, TENANT)
        self.run = None if run is None else checked_name(run, RUN)
        self._target = self.tool, self.tenant, self.run
        self._call, self._listed = call, listed

    def __hash__(self) -> int:
        return hash(self._target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _CallIdentity) and self._target == other._target and self._digest == other._digest

    @cached_property
    def _digest(self) -> str:
        """The digest of the context and of the arguments, which are in their normal form if the tool is known."""
        args = self._call.params.get("arguments") or {}
        try:
            if self._listed and isinstance(args, dict):
                shape = shape_of(self._listed.schema)
                args = shape.identity(shape.converted(args))
            return digest_of([args, self._call.meta.get(CONTEXT)])
        except (ValueError, RecursionError):
            return ""  # The fence refuses such arguments, and says why.


class _EqualWrites:
    """Lets equal writes go one at a time, since the second is a repeat only if the first's answer was delivered."""

    def __init__(self, is_shared: bool) -> None:
        self._is_shared = is_shared
        self._queues: dict[_CallIdentity, dict[Forwarder, asyncio.Event]] = {}
        """The equal calls in order of arrival, each with the event that is set when its turn comes."""

    def first(self, identity: _CallIdentity) -> Forwarder | None:
        """Returns the call of this identity that is under way, if there is one."""
        return next(iter(self._queues.get(identity, ())), None)

    def __iter__(self) -> Iterator[Forwarder]:
        return (forwarder for queue in self._queues.values() for forwarder in queue)

    async def wait_for_turn(self, identity: _CallIdentity, forwarder: Forwarder) -> None:
        """Waits for the earlier equal calls to end, and notes whether this one is a stutter or a retry of them."""
        queue = self._queues.setdefault(identity, {})
        for earlier in queue:
            if earlier.stutter or earlier.request.done.done():
                continue
            # Where clients share a session, each that still waits has a connection open, so it has not given up.
            if self._is_shared or forwarder.request.arrived_at - earlier.request.arrived_at <= _TOGETHER_SECONDS:
                forwarder.stutter = True
            else:
                earlier.asked_again = True
        queue[forwarder] = is_first = asyncio.Event()
        if len(queue) > 1:
            await is_first.wait()

    def leave(self, identity: _CallIdentity, forwarder: Forwarder) -> None:
        """Takes a call out of its queue, and lets the next one go."""
        queue = self._queues[identity]
        del queue[forwarder]
        if queue:
            next(iter(queue.values())).set()
        else:
            del self._queues[identity]


@dataclass
class _ToolCall:
    """What is known of one call while it is being decided."""

    identity: _CallIdentity
    forwarder: Forwarder
    tool: Tool | None = None
    form: CallForm | None = None
    undelivered: Undelivered = field(default_factory=Undelivered)
    enforces_drift: bool = True
    """False if the policy only observes."""

    @property
    def args(self) -> Any:
        return self.forwarder.request.message.params.get("arguments")

    @property
    def context(self) -> Any:
        return self.forwarder.request.message.meta.get(CONTEXT)

    @property
    def is_write(self) -> bool:
        return self.tool is not None and self.tool.effect == "write"


class ToolCalls:
    """Serves the `tools/call` requests of one session."""

    def __init__(
        self,
        worker: Worker,
        connection: ServerConnection,
        server_tools: ServerTools,
        run_pool: RunPool,
        is_shared: bool,
    ) -> None:
        self.delivery_acks = _DeliveryAcks(worker.store)
        self.gateway_tasks = GatewayTasks()
        self._backend = worker.store
        self._connection = connection
        self._server_tools = server_tools
        self._run_pool = run_pool
        self._equal_writes = _EqualWrites(is_shared)
        self._listed: dict[str, tuple[PlannedAt, Tool | None]] = {}
        """Each tool as the client last saw it, with the release that it came from."""

    def note_listed(self, session: RunSession) -> None:
        """Notes that the client has been given this release's tools, so its model will plan with them."""
        self._listed = {name: (session.planned_at, tool) for name, tool in session.release.spec.tools.items()}

    def drop_questions(self, live: Collection[str] = ()) -> None:
        """Ends the calls that wait for the client's input, unless their release is still live."""
        for forwarder in self._equal_writes:
            forwarder.drop_question(live)

    def stop(self) -> None:
        """Cancels every write that is open or queued."""
        self.drop_questions()
        for forwarder in self._equal_writes:
            forwarder.request.cancel()

    async def make(self, request: ClientRequest) -> None:
        """Serves one request, which is a new call or the client's answer to a question in an open one."""
        try:
            _, shown = self._listed.get(request.message.params["name"], (None, None))
            identity = _CallIdentity(request.message, shown)
        except BackstayError as error:
            result = Result(Outcome.BLOCKED, None, reason=error.message, code=RefusalCode.RUN_REFUSED)
            self.gateway_tasks.reply(request, replies.refusal_result(result))
            return
        if (earlier := self._equal_writes.first(identity)) and earlier.continue_with(request):
            return
        forwarder = Forwarder(self._backend, self._connection, request)
        may_write = shown is None or shown.effect == "write"
        try:
            if may_write:
                await self._equal_writes.wait_for_turn(identity, forwarder)
            await self._decide_and_answer(_ToolCall(identity, forwarder))
        finally:
            if may_write:
                self._equal_writes.leave(identity, forwarder)

    async def _decide_and_answer(self, call: _ToolCall) -> None:
        try:
            result = await self._decide(call)
        except asyncio.CancelledError:
            if call.forwarder.request.cancelled.done():
                return
            raise
        except NoAnswer as lost:
            result = Result(Outcome.NOT_SENT, None, reason=f"{_UNCHECKED}: {lost}")
        except BackstayError as error:
            code = RefusalCode.STORE_UNAVAILABLE if isinstance(error, StoreUnavailable) else RefusalCode.RUN_REFUSED
            result = Result(Outcome.BLOCKED, None, reason=str(error), code=code)
        self._answer(call, result)
        try:
            await self.delivery_acks.record()
        except StoreUnavailable as error:
            log.warning("the ledger can't be written yet: %s", error.message)

    async def _decide(self, call: _ToolCall) -> Result:
        name, tenant, run = call.identity.tool, call.identity.tenant, call.identity.run
        pooled = self._run_pool.named(run, tenant) if run else self._run_pool.own(tenant)
        for _ in range(_MOST_REENTRIES):
            async with pooled.held() as session:
                result = await self._send(call, session, pooled)
            if result.outcome != Outcome.STALE:
                break
            # The session goes on under the active release, and so does the call if it means the same there.
            pooled.outdated = True
            async with pooled.held() as session:
                if self._stale_plan(call, session):
                    tool = gateway_tool(session.release, name)
                    self._listed[name] = session.planned_at, tool
                    reason = model_messages.tool_changed(name, session.release.id, tool)
                    return replace(result, reason=reason, code=RefusalCode.WRONG_RELEASE)
        return result

    def _stale_plan(self, call: _ToolCall, session: RunSession) -> PlannedAt | None:
        """Returns the release that the call was planned under, if the call can't be made under the session's."""
        release, name = session.release, call.identity.tool
        claimed = call.forwarder.request.message.meta.get(RELEASE)
        if isinstance(claimed, str) and claimed != release.id:
            return PlannedAt(claimed[:20], session.planned_at.epoch)
        planned_at, shown = self._listed.get(name, (None, None))
        if planned_at is None or shown is None or planned_at.release == release.id:
            return None
        tool = release.spec.tools.get(name)
        return None if tool and (tool.schema, tool.description) == (shown.schema, shown.description) else planned_at

    async def _send(self, call: _ToolCall, session: RunSession, pooled: PooledRun) -> Result:
        name, forwarder, release = call.identity.tool, call.forwarder, session.release
        call.tool = release.spec.tools.get(name)
        call.undelivered = Undelivered()
        if call.tool:
            await self._check_tools(call, release)
        sender, planned = Sender(partial(self._forward, call, release), True), self._stale_plan(call, session)
        send = partial(
            RunSession.send,
            io=forwarder,
            tool=name,
            args=call.args,
            sender=sender,
            stutter=forwarder.stutter,
            context=call.context,
        )
        if call.is_write:
            await self.delivery_acks.record()
        if call.tool:
            # Most calls have no earlier equal with an undelivered answer, and then the ledger needn't be read.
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

    async def _check_tools(self, call: _ToolCall, release: Release) -> None:
        server_tools = self._server_tools
        server_tools.speak_like(call.forwarder.request.message)
        if server_tools.drift(release) or not server_tools.listing.tools:
            await server_tools.refresh(0)
        else:
            await server_tools.refresh(server_tools.max_age_for_write() if call.is_write else TRUSTED_SECONDS)
        standing = await server_tools.report(release, for_a_call=True)
        call.enforces_drift = standing is None or standing.enforcing

    async def _undelivered(self, call: _ToolCall) -> Undelivered:
        tool, tenant, run, form = call.identity.tool, call.identity.tenant, call.identity.run, call.form
        assert form is not None
        given, fingerprint = (form.as_given or form).digest, None if call.context is None else form.fingerprint
        return await ASYNC.blocking(
            self._backend.call, find_undelivered, tool, form.digest, tenant, run, given, fingerprint
        )

    def _replay(self, session: RunSession, effect: Effect) -> Result:
        session.confirm([effect])
        return Result(Outcome.SUCCEEDED, effect.id, effect.receipt, replayed=True)

    async def _forward(self, call: _ToolCall, release: Release, /, **with_defaults: Any) -> Any:
        """Sends a cleared call to the server, after the checks that the fence can't make."""
        name = call.identity.tool
        tool = gateway_tool(release, name)
        if tool is None or name not in self._server_tools.listing.tools:
            raise withheld(f"{name} is not a tool of this MCP server")
        if call.enforces_drift and (drift := self._server_tools.drift(release).get(name)):
            raise withheld(drift)
        if problem := misspelt(as_object(call.args), as_object(tool.schema.get("properties"))):
            raise withheld(f"the argument {problem}")
        if call.undelivered.contested and not call.forwarder.attempts:
            try:
                call.undelivered = await self._undelivered(call)
            except BackstayError as error:
                raise withheld(error.message) from None
            if call.undelivered.success:
                raise withheld(f"it is a retry of {call.undelivered.success.id}, whose answer was given again")
        return await call.forwarder.forward(tool)

    def _answer(self, call: _ToolCall, result: Result) -> None:
        forwarder = call.forwarder
        request, answer = forwarder.request, forwarder.answer
        if result.outcome != Outcome.SUCCEEDED:
            if answer and result.outcome in (Outcome.FAILED, Outcome.UNKNOWN):
                request.answer(replies.with_hold_note(answer, result) if result.outcome == Outcome.UNKNOWN else answer)
            else:
                self.gateway_tasks.reply(request, replies.refusal_result(result))
            return
        if answer and not result.replayed:
            delivered = request.answer(answer)
        else:
            listed = self._server_tools.listing.tools.get(call.identity.tool, {})
            delivered = self.gateway_tasks.reply(
                request, replies.recorded_result(result, "outputSchema" in listed, call.tool)
            )
        if result.intent_id and call.is_write:
            request.effect = result.intent_id
            delivered = (delivered or forwarder.handle_delivered) and not forwarder.asked_again
            # The ledger assumes that an answer was delivered unless its call was once unknown.
            if not delivered or result.replayed or call.undelivered.contested or forwarder.attempts > 1:
                self.delivery_acks.note(result.intent_id, delivered)
