"""One invocation of an agent. Its chat is a run, and each message that is seen through to the end is a turn."""

import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import msgspec
from msgspec.structs import replace

from backstay.control.approvals import approve, reject
from backstay.core.calls import PENDING, Outcome, Result
from backstay.core.canonical import digest_bytes
from backstay.core.checkpoints import KeptCheckpoint, StepCheckpoint
from backstay.core.errors import Failed, NotSent, Refused, StoreUnavailable
from backstay.core.intents import IntentRow
from backstay.core.model_messages import tell, unseen_successes
from backstay.core.release import Release
from backstay.core.runs import Again
from backstay.engine import chats
from backstay.engine.current import SENDING
from backstay.engine.ids import new_id
from backstay.engine.io import P, T
from backstay.engine.operations import Operation
from backstay.integrations.chats.serving import LiveTool, Offers, difference, log
from backstay.integrations.chats.waiting import OUTLASTING
from backstay.manifest.functions import is_async
from backstay.runtime.agent import Agent, connect
from backstay.runtime.dispatch import Sender
from backstay.runtime.invoking import ASYNC, Invoker
from backstay.runtime.run import counts_as_failure
from backstay.runtime.session import RunSession
from backstay.runtime.worker import Served

KEY = "backstay"
"""Where a mark is kept, in a framework's metadata."""
TENANT = "backstay_tenant"
MESSAGE = "backstay_message"

LastStep = tuple[StepCheckpoint, Iterable[tuple[str, Any]]]
"""A history's last mark, and the tool and arguments of each call of that step that it shows to have succeeded."""

_POLL_SECONDS = 0.005

_offers: WeakKeyDictionary[Served, Offers] = WeakKeyDictionary()
_connecting = threading.Lock()
_shared_connection = cache(connect)


class Paused(NotSent, Failed):
    """The tool asked its framework for a pause, and will be run again from its start. That is not retried."""


class ToolCall(NamedTuple):
    id: str
    name: str
    args: Any
    mark: StepCheckpoint | None
    live: LiveTool | None = None


def read_mark(metadata: Any) -> StepCheckpoint | None:
    try:
        return msgspec.convert(metadata[KEY], StepCheckpoint)
    except (TypeError, KeyError, msgspec.ValidationError):
        return None


def written(mark: StepCheckpoint) -> dict[str, Any]:
    return {KEY: msgspec.to_builtins(mark)}


def pause_notice(result: Result, call: ToolCall) -> dict[str, Any]:
    """What an approver is shown, in the framework's own pause."""
    return {KEY: result.intent_id, "tool": call.name, "args": call.args, "reason": result.reason}


class Chat:
    session: RunSession
    offers: Offers

    def __init__(self, connection: Agent | None, chat_id: object, labels: Mapping[str, Any], *, resumed: bool) -> None:
        """`labels` may give the `TENANT` and the `MESSAGE`'s id. A `resumed` invocation brings no new message."""
        self.id = new_id() if chat_id is None else str(chat_id)
        if (sending := SENDING.get()) and (effect := sending.effect()).run == self.id:
            # An agent inside a tool must not displace the one that called it.
            self.id = f"{self.id}/{effect.idempotency_key}"
        self.resumed = resumed
        self.paused = False
        self.is_open = False
        self._connection = connection
        self._tenant = labels.get(TENANT)
        self._message = None if resumed else labels.get(MESSAGE)
        self._replayed_turns: list[int] = []
        """The turns that took this message before."""
        self._redeliveries: dict[int, list[int]] = {}
        """For a resumed invocation: what each turn that a redelivery began replays."""
        self._lock = threading.Lock()
        self._knows_its_turn = False
        self._has_stepped = False
        self._has_stale_plan = False
        self._calls_in_flight = 0
        self._preferred: set[str] = set()
        self._newly_shown: list[str] = []
        """Ids of the unseen successes that the model's next request tells it of."""
        self._rejected: set[tuple[str, str]] = set()
        """Tool and digest of each rejection that the ledger would not take."""
        self._checked_models: set[str] = set()
        self._checked_tools: set[tuple[str, int]] = set()
        self._successes: dict[tuple[int, str, str], tuple[Any, Result]] = {}
        """The arguments and result of each write, by step, call id and tool."""

    @property
    def release(self) -> Release:
        return self.session.release

    async def open(self, io: Invoker) -> None:
        """Call `close` even if this raises."""
        self.worker = (self._connection or await io.blocking(_connect)).worker
        # Resuming what has already finished replays it.
        again: Again = "replay" if self.resumed else "continue"
        try:
            await self._enter(io, self.id, again)
        except Refused:
            run_id = await self.ask(io, chats.run_of_chat, self.id)
            if run_id == self.id:
                raise
            await self._enter(io, run_id, again)
        self.is_open = True
        if self.resumed and self.session.earlier:
            self._redeliveries = await self.ask(io, chats.redeliveries, self.session.run_id)
            self._resume_turn(self.session.turn)
        elif self._message not in (None, ""):
            digest = digest_bytes(str(self._message).encode(errors="surrogatepass"))
            delivery = chats.Delivery(self.session.run_id, self.session.turn, digest)
            self._replayed_turns = await self.worker.perform_twice(io, chats.note_delivery, delivery)
            if self._replayed_turns:
                await self._enter(io, self.session.run_id, "replay")

    async def _enter(self, io: Invoker, run_id: str, again: Again) -> None:
        session = await RunSession.enter(io, self.worker, run_id, self._tenant, again)
        if again == "replay":
            session.keep_to(session.turn, self._replayed_turns)
        self.session = session
        self.offers = _offers.setdefault(self.worker.served(session.release.id), Offers(session.release))

    def _resume_turn(self, turn: int) -> None:
        self._replayed_turns = self._redeliveries.get(turn, [])
        self.session.keep_to(turn, self._replayed_turns)

    async def close(self, io: Invoker, error: BaseException | None) -> None:
        """A pause leaves the turn unfinished, as an exception does."""
        if self.is_open:
            self.is_open = False
            await self.session.leave(io, raised=self.paused or error is not None, failed=counts_as_failure(error))

    def ask(self, io: Invoker, operation: Operation[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Awaitable[T]:
        return io.blocking(self.worker.backend.call, operation, *args, **kwargs)

    async def refresh(self, io: Invoker) -> None:
        """Moves to the active release if a plan went stale. Entering would make a call in flight unknown."""
        if self._has_stale_plan and not self._calls_in_flight:
            self._has_stale_plan = False
            before = self.session
            await self._enter(io, before.run_id, "replay" if self._replayed_turns else "continue")
            self.session.take_up(before.mark())
            self._checked_models.clear()
            self._checked_tools.clear()

    @property
    def needs_history(self) -> bool:
        """Whether the history has yet to say which earlier effects the model has seen.

        For a redelivery it is not asked: what it shows of the first delivery is what must not be repeated.
        """
        return bool(self.session.earlier) and not (self._has_stepped or self._replayed_turns)

    async def step(self, io: Invoker, last_step: Callable[[], LastStep | None]) -> StepCheckpoint:
        """Before a model is asked. It returns the mark for the model's answer."""
        with self._lock:
            if self.needs_history and (last := last_step()):
                self.session.take_up(*last)
            self._knows_its_turn = self._has_stepped = True
        if self._newly_shown:
            shown, self._newly_shown = self._newly_shown, []
            await self.session.acknowledge(io, shown)
        await self.refresh(io)
        return self.session.mark()

    def _join_turn_of(self, mark: StepCheckpoint | None) -> None:
        """Before a call that an earlier invocation planned: it belongs to the turn in which it was planned."""
        with self._lock:
            if mark and not self._knows_its_turn and mark.run == self.session.run_id:
                if self.resumed and mark.turn < self.session.turn:
                    self._resume_turn(mark.turn)
                self.session.take_up(mark)
            self._knows_its_turn = True

    @property
    def has_effects(self) -> bool:
        return bool(self._successes or self.session.earlier)

    async def keep(self, io: Invoker, kept: KeptCheckpoint) -> None:
        """Losing a mark costs only a question to the model, so it is no reason to fail."""
        with suppress(StoreUnavailable):
            await self.worker.backend.perform(io, chats.keep_mark, kept)

    async def answered_by(self, io: Invoker, model: str) -> None:
        if model not in self._checked_models:
            self._checked_models.add(model)
            await self.session.report_model(io, model)

    async def needs_approval(self, io: Invoker, call: ToolCall) -> bool:
        self._join_turn_of(call.mark)
        return await self.session.needs_approval(io, call.name, call.args, call.mark)

    def acall(self, call: ToolCall, run: Callable[[], Awaitable[Any]], *, in_thread: bool = True) -> Awaitable[Result]:
        """`call`, on an event loop. `in_thread` is whether the framework would run a plain `def` in a thread."""
        function = call.live and call.live.function
        blocks = in_thread and function is not None and self.is_write(call.name) and not is_async(function)
        return self.call(OUTLASTING if blocks else ASYNC, call, Sender(lambda **_: run(), is_async=True))

    async def call(self, io: Invoker, call: ToolCall, sender: Sender) -> Result:
        self._join_turn_of(call.mark)
        if self._rejected and (call.name, self._digest(call)) in self._rejected:
            return Result(Outcome.BLOCKED, None, reason="an approver rejected it")
        # A framework that retries a step makes its calls again, even those that succeeded.
        identity = (call.mark.step if call.mark else 0, call.id, call.name)
        if (done := self._successes.get(identity)) and done[0] == call.args:
            return replace(done[1], replayed=True)
        with self._lock:
            self._calls_in_flight += 1
        try:
            if call.live and (checked := (call.name, id(call.live.function))) not in self._checked_tools:
                await self._report_drift(io, call.name, call.live)
                self._checked_tools.add(checked)
            if self.resumed and self.session.earlier and not self._has_stepped:
                await self._find_waiting_twin(io, call)
            result = await self.session.send(io, call.name, call.args, planned=call.mark, sender=sender)
        finally:
            with self._lock:
                self._calls_in_flight -= 1
        if result.outcome == Outcome.STALE:
            self._has_stale_plan = True
        elif result.outcome == Outcome.SUCCEEDED and self.is_write(call.name):
            self._successes[identity] = (call.args, result)
        return result

    async def let_calls_end(self, io: Invoker) -> None:
        """Not from inside a tool, whose own call is one of them."""
        while self._calls_in_flight and SENDING.get() is None:
            await io.sleep(_POLL_SECONDS)

    def _digest(self, call: ToolCall) -> str:
        return self.session.identify(call.name, call.args).digest

    async def _find_waiting_twin(self, io: Invoker, call: ToolCall) -> None:
        """Of two equal calls of a step, a resume may make only the one that still waits for approval."""
        intent = await self.awaited(io, call, *PENDING)
        with self._lock:
            if intent and intent.id not in self._preferred:
                self._preferred.add(intent.id)
                self.session.prefer(intent)

    async def _report_drift(self, io: Invoker, name: str, live: LiveTool) -> None:
        spec = self.release.spec
        if name in spec.tools:
            released = self.worker.attester.loader.tool(spec, name).function
            if found := difference(spec.tools[name], released, live):
                detail = f"the agent's tool {name} {found}, unlike that of {self.release.id}"
                await self.session.report_drift(io, f"tools.{name}", detail)

    def is_write(self, name: str) -> bool:
        tool = self.release.spec.tools.get(name)
        return tool is not None and tool.effect == "write"

    def meant_for_the_model(self, name: str, error: Exception) -> Exception:
        """A framework's own kind of tool error proves no more than any other, unless the manifest says so."""
        tool = self.release.spec.tools[name]
        return Failed(str(error)) if tool.effect == "read" or tool.on_error == "failed" else error

    def tell(self, result: Result) -> str:
        self._newly_shown += [effect.id for effect in unseen_successes(result)]
        return tell(result)

    async def awaited(self, io: Invoker, call: ToolCall, *outcomes: Outcome) -> IntentRow | None:
        """The intent for which exactly this call paused."""
        self._join_turn_of(call.mark)
        run, turn, digest = self.session.run_id, self.session.turn, self._digest(call)
        return await self.ask(io, chats.asked_approval, run, turn, call.name, digest, call.mark, outcomes)

    async def decide(self, io: Invoker, intent_id: str, call: ToolCall, *, approved: bool, reason: str = "") -> None:
        """Passes on a resume value. If the ledger won't take it, a yes counts for nothing, and a no still holds."""
        try:
            await self.ask(io, approve if approved else reject, intent_id, reason)
        except Refused as refusal:
            log.warning("the answer to %s was not recorded: %s", intent_id, refusal.message)
            if not approved:
                self._rejected.add((call.name, self._digest(call)))

    async def decide_call(self, io: Invoker, call: ToolCall, *, approved: bool, reason: str = "") -> None:
        if (intent := await self.awaited(io, call)) and intent.approval != ("approved" if approved else "rejected"):
            await self.decide(io, intent.id, call, approved=approved, reason=reason)


def _connect() -> Agent:
    # On first use, because `release create` imports the agent's module before any release exists.
    with _connecting:
        return _shared_connection()
