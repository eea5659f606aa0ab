"""One invocation of an agent. Its chat is a run, and each message that is seen through to the end is a turn."""

import threading
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import msgspec
from msgspec.structs import replace

from backstay.control.approvals import approve, reject
from backstay.core.calls import PENDING, Outcome, Result
from backstay.core.errors import Failed, NotSent, Refused, StoreUnavailable
from backstay.core.intents import IntentRow
from backstay.core.marks import KeptMark, Mark
from backstay.core.release import Release
from backstay.engine import chats
from backstay.engine.current import SENDING
from backstay.engine.ids import new_id
from backstay.engine.io import P, T
from backstay.engine.operations import Operation
from backstay.integrations.chats.serving import LiveTool, difference, log
from backstay.integrations.chats.telling import tell, unseen_successes
from backstay.runtime.agent import Agent, connect
from backstay.runtime.dispatch import Sender
from backstay.runtime.holder import Holder
from backstay.runtime.invoking import Invoker
from backstay.runtime.run import counts_as_failure
from backstay.runtime.worker import Worker

KEY = "backstay"
"""Where a mark is kept, in a framework's metadata."""
TENANT = "backstay_tenant"

_under_approval: WeakKeyDictionary[Worker, dict[str, tuple[int, list[str]]]] = WeakKeyDictionary()
_connecting = threading.Lock()
_shared_connection = cache(connect)


class Paused(NotSent, Failed):
    """The tool asked its framework for a pause, and will be run again from its start. That is not retried."""


class ToolCall(NamedTuple):
    id: str
    name: str
    args: Any
    mark: Mark | None
    live: LiveTool | None = None


def read_mark(metadata: Any) -> Mark | None:
    try:
        return msgspec.convert(metadata[KEY], Mark)
    except (TypeError, KeyError, msgspec.ValidationError):
        return None


def written(mark: Mark) -> dict[str, Any]:
    return {KEY: msgspec.to_builtins(mark)}


def pause_notice(result: Result, call: ToolCall) -> dict[str, Any]:
    """What an approver is shown, in the framework's own pause."""
    return {KEY: result.intent_id, "tool": call.name, "args": call.args, "reason": result.reason}


class Chat:
    holder: Holder

    def __init__(self, connection: Agent | None, chat_id: object, tenant: str | None, *, resumed: bool) -> None:
        """`resumed` is for an invocation that brings no new message."""
        self.id = new_id() if chat_id is None else str(chat_id)
        if (sending := SENDING.get()) and (effect := sending.effect()).run == self.id:
            # An agent inside a tool must not displace the one that called it.
            self.id = f"{self.id}/{effect.idempotency_key}"
        self.resumed = resumed
        self.paused = False
        self.is_open = False
        self._connection = connection
        self._tenant = tenant
        self._lock = threading.Lock()
        self._oriented = False
        self._stepped = False
        self._stale = False
        self._in_flight: list[None] = []
        self._preferred: set[str] = set()
        self._told: list[str] = []
        self._rejected: set[tuple[str, str]] = set()
        self._checked: set[tuple[str, object]] = set()
        self._successes: dict[tuple[int, str, str], tuple[Any, Result]] = {}

    @property
    def release(self) -> Release:
        return self.holder.release

    async def open(self, io: Invoker) -> None:
        self._worker = (self._connection or await io.blocking(_connect)).worker
        # Resuming what has already finished replays it.
        again: Any = "replay" if self.resumed else "continue"
        try:
            self.holder = await Holder.enter(io, self._worker, self.id, self._tenant, again)
        except Refused:
            run_id = await self.ask(io, chats.run_of_chat, self.id)
            if run_id == self.id:
                raise
            self.holder = await Holder.enter(io, self._worker, run_id, self._tenant, again)
        if self.resumed:
            self.holder.keep_to(self.holder.turn)
        self.is_open = True

    async def close(self, io: Invoker, error: BaseException | None) -> None:
        """A pause leaves the turn unfinished, as an exception does."""
        if self.is_open:
            self.is_open = False
            await self.holder.leave(io, raised=self.paused or error is not None, failed=counts_as_failure(error))

    def ask(self, io: Invoker, operation: Operation[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Awaitable[T]:
        return io.blocking(self._worker.backend.call, operation, *args, **kwargs)

    async def refresh(self, io: Invoker) -> None:
        """Moves to the active release if a plan went stale. Entering would make a call in flight unknown."""
        if self._stale and not self._in_flight:
            self._stale = False
            holder = await Holder.enter(io, self._worker, self.holder.run_id, self._tenant, "continue")
            holder.take_up(self.holder.mark())
            self.holder, self._checked = holder, set()

    async def step(self, io: Invoker, shown: Callable[[], tuple[Mark, Iterable[tuple[str, Any]]] | None]) -> Mark:
        """Before a model is asked. `shown` finds the history's last mark, and that step's calls that succeeded."""
        with self._lock:
            if not self._stepped and self.holder.earlier and (last := shown()):
                self.holder.take_up(*last)
            self._oriented = self._stepped = True
        if self._told:
            told, self._told = self._told, []
            await self.holder.acknowledge(io, told)
        await self.refresh(io)
        return self.holder.mark()

    def orient(self, mark: Mark | None) -> None:
        """Before a call that an earlier invocation planned: it belongs to the turn in which it was planned."""
        with self._lock:
            if mark and not self._oriented and mark.run == self.holder.run_id:
                if self.resumed and mark.turn < self.holder.turn:
                    self.holder.keep_to(mark.turn)
                self.holder.take_up(mark)
            self._oriented = True

    async def keep(self, io: Invoker, kept: KeptMark) -> None:
        """Losing a mark costs only a question to the model, so it is no reason to fail."""
        if self._successes or self.holder.earlier:
            with suppress(StoreUnavailable):
                await self.ask(io, chats.keep_mark, kept)

    async def tools_under_approval(self, io: Invoker) -> list[str]:
        stamp = self.holder.stamp
        known = _under_approval.setdefault(self._worker, {})
        if known.get(stamp.release, (None,))[0] != stamp.epoch:
            known[stamp.release] = (stamp.epoch, await self.ask(io, chats.tools_under_approval, stamp.release))
        return known[stamp.release][1]

    async def answered_by(self, io: Invoker, model: str) -> None:
        if ("", model) not in self._checked:
            self._checked.add(("", model))
            await self.holder.report_model(io, model)

    async def call(self, io: Invoker, call: ToolCall, sender: Sender) -> Result:
        self.orient(call.mark)
        if self._rejected and (call.name, self.holder.identify(call.name, call.args).digest) in self._rejected:
            return Result(Outcome.BLOCKED, None, reason="an approver rejected it")
        # A framework that retries a step makes its calls again, even those that succeeded.
        identity = (call.mark.step if call.mark else 0, call.id, call.name)
        if (done := self._successes.get(identity)) and done[0] == call.args:
            return replace(done[1], replayed=True)
        self._in_flight.append(None)
        try:
            await self._check(io, call)
            if self.resumed and not self._stepped and self.holder.earlier:
                await self._find_waiting_twin(io, call)
            result = await self.holder.send(io, call.name, call.args, planned=call.mark, sender=sender)
        finally:
            self._in_flight.pop()
        if result.outcome == Outcome.STALE:
            self._stale = True
        elif result.outcome == Outcome.SUCCEEDED and self.is_write(call.name):
            self._successes[identity] = (call.args, result)
        return result

    async def _find_waiting_twin(self, io: Invoker, call: ToolCall) -> None:
        intent = await self.awaited(io, call)
        with self._lock:
            if intent and intent.outcome in PENDING and intent.id not in self._preferred:
                self._preferred.add(intent.id)
                self.holder.prefer(intent)

    async def _check(self, io: Invoker, call: ToolCall) -> None:
        release, live = self.release, call.live
        if live and call.name in release.spec.tools and (call.name, id(live.function)) not in self._checked:
            released = self._worker.attester.loader.tool(release.spec, call.name).function
            if found := difference(release.spec.tools[call.name], released, live):
                detail = f"the agent's tool {call.name} {found}, unlike that of {release.id}"
                await self.holder.report_drift(io, f"tools.{call.name}", detail)
            self._checked.add((call.name, id(live.function)))

    def is_write(self, name: str) -> bool:
        tool = self.release.spec.tools.get(name)
        return tool is not None and tool.effect == "write"

    def meant_for_the_model(self, name: str, error: Exception) -> Exception:
        """A framework's own kind of tool error proves no more than any other, unless the manifest says so."""
        tool = self.release.spec.tools[name]
        return Failed(str(error)) if tool.effect == "read" or tool.on_error == "failed" else error

    def tell(self, result: Result) -> str:
        self._told += [effect.id for effect in unseen_successes(result)]
        return tell(result)

    async def awaited(self, io: Invoker, call: ToolCall) -> IntentRow | None:
        """The intent for which exactly this call paused."""
        self.orient(call.mark)
        holder = self.holder
        digest = holder.identify(call.name, call.args).digest
        return await self.ask(io, chats.asked_approval, holder.run_id, holder.turn, call.name, digest, call.mark)

    async def decide(self, io: Invoker, intent_id: str, call: ToolCall, *, approved: bool, reason: str = "") -> None:
        """Passes on a resume value. If the ledger won't take it, a yes counts for nothing, and a no still holds."""
        try:
            await self.ask(io, approve if approved else reject, intent_id, reason)
        except Refused as refusal:
            log.warning("the answer to %s was not recorded: %s", intent_id, refusal.message)
            if not approved:
                self._rejected.add((call.name, self.holder.identify(call.name, call.args).digest))

    async def decide_call(self, io: Invoker, call: ToolCall, *, approved: bool, reason: str = "") -> None:
        if (intent := await self.awaited(io, call)) and intent.approval != ("approved" if approved else "rejected"):
            await self.decide(io, intent.id, call, approved=approved, reason=reason)


def _connect() -> Agent:
    # On first use, because `release create` imports the agent's module before any release exists.
    with _connecting:
        return _shared_connection()
