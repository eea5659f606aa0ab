"""One invocation of an agent. Its chat is a run, and each new message is a turn."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import msgspec
from msgspec.structs import replace

from backstay.control.approvals import approve, reject
from backstay.core.calls import Effect, IntentRow, KeptCheckpoint, Outcome, RefusalCode, Result, StepCheckpoint
from backstay.core.errors import Failed, InvalidInput, Refused, StoreUnavailable
from backstay.core.model_messages import shown_successes, tell
from backstay.core.offline import OFFLINE_TURN
from backstay.core.release import Release
from backstay.core.runs import Again, TurnMessage
from backstay.core.tracker import ModelCall
from backstay.engine import chats
from backstay.engine.current import SENDING
from backstay.engine.offline import turn_of_offline_call
from backstay.engine.operations import Operation, P, T, new_id
from backstay.engine.outgoing import WATCH
from backstay.integrations.chats.serving import LiveTool, ToolOverrides, converted_arguments, log, tool_difference
from backstay.manifest.functions import is_async
from backstay.manifest.tool_objects import code_of
from backstay.runtime.agent import Agent, connect
from backstay.runtime.dispatch import Sender
from backstay.runtime.invoking import ASYNC, AsyncInvoker, FunctionResult, Invoker
from backstay.runtime.run import counts_as_failure, priced
from backstay.runtime.session import RunSession
from backstay.runtime.worker import ServedRelease

_running: set["asyncio.Task[Any]"] = set()
"""A loop keeps only weak references to its tasks."""
METADATA_KEY = "backstay"
"""The key under which a framework's metadata holds a checkpoint."""
TENANT = "backstay_tenant"
MESSAGE = "backstay_message"
LastStep = tuple[StepCheckpoint, Iterable[tuple[str, Any]]]
"""A history's last checkpoint, and the tool and arguments of each call of that step that succeeded."""
_POLL_SECONDS = 0.005
_overrides: WeakKeyDictionary[ServedRelease, ToolOverrides] = WeakKeyDictionary()
_connect = cache(connect)
"""Called on first use, because `release create` imports the agent's module before any release exists."""


class _ShieldingInvoker(AsyncInvoker):
    """Awaits a tool that its framework runs in a thread, which nothing can interrupt.

    At its deadline the tool is left to finish, so that its receipt is still recorded.
    """

    async def invoke(self, function: Callable[[], Any], is_async: bool, timeout: float) -> FunctionResult:
        if not is_async:
            return await super().invoke(function, is_async, timeout)  # A reconciler.
        task = asyncio.ensure_future(function())
        ending = await super().invoke(partial(asyncio.shield, task), True, timeout)
        if task.done():
            return ending
        late: Future[Any] = Future()
        _running.add(task)
        task.add_done_callback(partial(_pass_on, late))
        return replace(ending, still_running=late)


def _pass_on(late: "Future[Any]", task: "asyncio.Task[Any]") -> None:
    _running.discard(task)
    if task.cancelled():
        return  # Its thread may yet be running.
    if error := task.exception():
        late.set_exception(error)
    else:
        late.set_result(task.result())


_SHIELDING = _ShieldingInvoker()


class ToolCall(NamedTuple):
    """One call of a tool, as a framework reports it."""

    id: str
    name: str
    args: Any
    checkpoint: StepCheckpoint | None
    live: LiveTool | None = None
    message: Hashable = None
    """Tells apart a sub-agent's answers, if they all have the checkpoint of its caller."""
    context: Any = None
    """What the framework can inject into the tool."""

    @property
    def source(self) -> ModelCall:
        """Where the call stands in the model's answer."""
        return ModelCall(self.id, self.checkpoint, self.message)


def read_checkpoint(metadata: Any) -> StepCheckpoint | None:
    """Returns the checkpoint in a message's metadata, if it has a valid one."""
    try:
        return msgspec.convert(metadata[METADATA_KEY], StepCheckpoint)
    except (TypeError, KeyError, msgspec.ValidationError):
        return None


def checkpoint_metadata(checkpoint: StepCheckpoint) -> dict[str, Any]:
    """Returns the metadata that records a checkpoint on a message."""
    return {METADATA_KEY: msgspec.to_builtins(checkpoint)}


def pause_notice(result: Result, call: ToolCall) -> dict[str, Any]:
    """Returns what an approver is shown in the framework's own pause."""
    return {METADATA_KEY: result.intent_id, "tool": call.name, "args": call.args, "reason": result.reason}


class Chat:
    """One invocation's hold on its run. An adapter opens it, reports each step and call to it, and closes it."""

    session: RunSession
    overrides: ToolOverrides

    def __init__(self, connection: Agent | None, chat_id: object, labels: Mapping[str, Any], *, resumed: bool) -> None:
        """`labels` may give the `TENANT` and the `MESSAGE`'s id. A `resumed` invocation brings no new message."""
        self.id = new_id() if chat_id is None else str(chat_id)
        if (sending := SENDING.get()) and (effect := sending.effect()).run == self.id:
            # An agent inside a tool must not displace the one that called it.
            self.id = f"{self.id}/{effect.idempotency_key}"
        if watch := WATCH.get():
            watch.runs_an_agent = True
        self.resumed = resumed
        self.paused = False
        self.is_open = False
        self.is_sub_agent = False
        """It runs inside a tool, and shares the session of the agent that called the tool."""
        self._connection = connection
        self._tenant = labels.get(TENANT)
        self._message = None if resumed else TurnMessage.with_id(labels.get(MESSAGE), has_history=True)
        self._replays: list[int] = []
        """The turns that took this message before."""
        self._redeliveries: dict[int, list[int]] = {}
        """For a resumed invocation: what each turn that a redelivery began replays."""
        self._resumed_turns: tuple[int, Collection[int]] | None = None
        self._lock = threading.Lock()
        self._knows_its_turn = False
        self._has_stepped = False
        self._has_stale_plan = False
        self._calls_in_flight = 0
        self._has_written = False
        self._offline_history: LastStep | None = None
        """What the history showed at the first step, if the store was down then."""
        self._newly_shown: list[Effect] = []
        """The unseen successes that the model's next request tells it of."""
        self._rejected: set[tuple[str, str]] = set()
        """Tool and digest of each rejection that the ledger would not take."""
        self._checked_models: set[str] = set()
        self._checked_tools: set[tuple[str, int]] = set()

    @property
    def release(self) -> Release:
        """The release that the chat is served now."""
        return self.session.release

    async def open(self, io: Invoker) -> None:
        """Enters the chat's run or, inside a tool, joins the caller's. Call `close` even if this raises."""
        self.worker = (self._connection or await io.blocking(_connect)).worker
        if caller := RunSession.of_calling_tool(self.worker, self._tenant):
            self.is_open = self.is_sub_agent = self._knows_its_turn = self._has_stepped = True
            self._use(caller)
        else:
            await self._open_own_run(io)

    async def _open_own_run(self, io: Invoker) -> None:
        try:
            await self._enter(io, self.id, self._message)
        except Refused:
            run_id = await self.ask(io, chats.run_of_chat, self.id)
            if run_id == self.id:
                raise
            await self._enter(io, run_id, self._message)
        self.is_open, self.is_sub_agent = True, False
        if offline := self.session.offline:
            offline.after_joining = self._after_joining
        await self._find_replays(io)

    async def _after_joining(self, io: Invoker) -> None:
        """Does what `open` and the first `step` could not, because the turn began while the store was down."""
        await self._find_replays(io)
        with self._lock:
            self._knows_its_turn = False
            if self._has_stepped and self.session.earlier:
                self._read_history(self._offline_history)
            self._knows_its_turn = self._has_stepped

    async def _find_replays(self, io: Invoker) -> None:
        self._replays = self.session.replays
        if self.resumed and self.session.earlier:
            self._redeliveries = await self.ask(io, chats.redeliveries, self.session.run_id)
            self._resume_turn(self.session.turn)

    async def _enter(self, io: Invoker, run_id: str, message: TurnMessage | None = None) -> None:
        # Resuming what has already finished replays it.
        again: Again = "replay" if self.resumed else "continue"
        self._use(await RunSession.enter(io, self.worker, run_id, self._tenant, again, message))

    def _use(self, session: RunSession) -> None:
        self.session = session
        self.overrides = _overrides.setdefault(self.worker.served(session.release.id), ToolOverrides(session.release))

    def _resume_turn(self, turn: int, also: Collection[int] = ()) -> None:
        self._replays = self._redeliveries.get(turn, [])
        self._resumed_turns = (turn, [*self._replays, *also])
        self.session.limit_to(*self._resumed_turns)

    async def close(self, io: Invoker, error: BaseException | None) -> None:
        """Leaves the run. A pause leaves the turn unfinished, as an exception does."""
        was_open, self.is_open = self.is_open, False
        if was_open and not self.is_sub_agent:
            await self.session.leave(io, raised=self.paused or error is not None, failed=counts_as_failure(error))

    def ask(self, io: Invoker, operation: Operation[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Awaitable[T]:
        """Calls an operation on the store."""
        return io.blocking(self.worker.store.call, operation, *args, **kwargs)

    async def refresh(self, io: Invoker) -> None:
        """Moves to the active release if a plan went stale, but not during a call, which that would make unknown."""
        if self.is_sub_agent:
            if self.session.has_left:
                # The tool started it in the background, and it has outlived its caller.
                await self._open_own_run(io)
        elif self._has_stale_plan and not self._calls_in_flight and not self.worker.store.error:
            self._has_stale_plan = False
            before = self.session
            if before.offline:
                # It never joined its run, so its message is still to be delivered.
                await before.leave(io, raised=True, failed=False)
                self._checked_models.clear()
                self._checked_tools.clear()
                await self._open_own_run(io)
                await self._after_joining(io)
                return
            await self._enter(io, before.run_id)
            before.has_left = True
            if self.resumed:
                self.session.limit_to(*self._resumed_turns or (before.turn, ()))
            self.session.confirm_before(before.checkpoint())
            if self.session.offline:
                await before.leave(io, raised=True, failed=False)
            self._checked_models.clear()
            self._checked_tools.clear()

    @property
    def needs_history(self) -> bool:
        """Whether the history has yet to say which earlier effects the model has seen."""
        return bool(self.session.earlier) and not self._has_stepped

    async def step(self, io: Invoker, last_step: Callable[[], LastStep | None]) -> StepCheckpoint:
        """Prepares for a request to the model, and returns the checkpoint for its answer."""
        with self._lock:
            last = None if self._has_stepped else last_step()
            if self.needs_history:
                self._read_history(last)
            elif self.session.offline and last:
                self._offline_history = last[0], list(last[1])
            if last:
                self.session.number_steps_after(last[0])
            self._knows_its_turn = self._has_stepped = True
        if self._newly_shown:
            shown, self._newly_shown = self._newly_shown, []
            self.session.confirm(shown)
        await self.refresh(io)
        return self.session.checkpoint()

    def _read_history(self, last: LastStep | None) -> None:
        session = self.session
        last_turn = last[0].turn if last and last[0].run == session.run_id else 0
        if self._replays:
            if last_turn >= min(self._replays):
                return  # What the history shows of a message's first delivery is what must not be repeated.
        elif self.resumed and not self._knows_its_turn and last_turn < session.turn:
            # The chat may be run again from an old checkpoint. The model has then seen nothing that came after it.
            self._resume_turn(session.turn, range(last_turn, session.turn))
        if last:
            answered = [(name, self._arguments(ToolCall("", name, args, None))) for name, args in last[1]]
            session.confirm_before(last[0], answered)

    async def _join_turn_of(self, io: Invoker, call: ToolCall) -> None:
        """Puts a call that an earlier invocation planned in the turn in which it was planned."""
        if self._knows_its_turn:
            return
        session, checkpoint = self.session, call.checkpoint
        if session.offline and await session.obstacle_to(io, call.name):
            return
        if checkpoint and checkpoint.turn == OFFLINE_TURN and self.resumed and session.earlier:
            turn = await self.ask(io, turn_of_offline_call, session.run_id, call.name, checkpoint.step / 1000 - 0.001)
            checkpoint = checkpoint if turn is None else replace(checkpoint, turn=turn, step=0)
        with self._lock:
            if checkpoint and not self._knows_its_turn and checkpoint.run == self.session.run_id:
                if self.resumed and checkpoint.turn < self.session.turn:
                    self._resume_turn(checkpoint.turn)
                self.session.confirm_before(checkpoint)
            self._knows_its_turn = True

    @property
    def has_effects(self) -> bool:
        """Whether a later invocation may need to know what the model has seen."""
        return not self.is_sub_agent and bool(self._has_written or self.session.earlier)

    async def keep(self, io: Invoker, kept: KeptCheckpoint) -> None:
        """Stores a checkpoint if the store is up. Losing one costs only a question to the model."""
        with suppress(StoreUnavailable):
            await self.worker.store.perform(io, chats.keep_mark, kept)

    async def answered_by(self, io: Invoker, model: str) -> None:
        """Reports which model answered, once for each model, so that another than the release's is drift."""
        if model not in self._checked_models:
            self._checked_models.add(model)
            await self.session.report_model(io, model)

    def used(self, model: str | None, input_tokens: int, output_tokens: int, cached_tokens: int | None = 0) -> None:
        """Adds a model call to the release's health. Counts that make no sense are no reason to fail a turn."""
        if self.is_open and (input_tokens or output_tokens):
            with suppress(InvalidInput):
                model = model or self.release.model.id
                self.session.add_usage(priced(model, input_tokens, output_tokens, cached_tokens or 0))

    async def needs_approval(self, io: Invoker, call: ToolCall) -> bool:
        """Whether the call has to wait for an approver."""
        await self._join_turn_of(io, call)
        return await self.session.needs_approval(io, call.name, self._arguments(call), call.source, self._context(call))

    def acall(self, call: ToolCall, run: Callable[[], Awaitable[Any]], *, in_thread: bool = True) -> Awaitable[Result]:
        """Like `call`, on an event loop. `in_thread` is whether the framework runs a plain `def` in a thread."""
        function = call.live and call.live.function
        blocks = in_thread and function is not None and self.is_write(call.name) and not is_async(function)
        return self.call(_SHIELDING if blocks else ASYNC, call, Sender(lambda **_: run(), is_async=True))

    async def call(self, io: Invoker, call: ToolCall, sender: Sender) -> Result:
        """Puts a call through the fence, which runs `sender` if it is cleared."""
        await self._join_turn_of(io, call)
        if self._rejected and (call.name, self._digest(call)) in self._rejected:
            return Result(Outcome.BLOCKED, None, reason="an approver rejected it", code=RefusalCode.REJECTED)
        with self._lock:
            self._calls_in_flight += 1
        try:
            if call.live and (checked := (call.name, id(call.live.function))) not in self._checked_tools:
                await self._report_drift(io, call.name, call.live)
                self._checked_tools.add(checked)
            args, context = self._arguments(call), self._context(call)
            result = await self.session.send(io, call.name, args, planned=call.source, sender=sender, context=context)
        finally:
            with self._lock:
                self._calls_in_flight -= 1
        # An offline turn can't know that the chat's run was cancelled, and that the chat goes on in another.
        if result.outcome == Outcome.STALE or (self.session.offline and result.code == RefusalCode.RUN_REFUSED):
            self._has_stale_plan = True
        elif result.outcome == Outcome.SUCCEEDED and self.is_write(call.name):
            self._has_written = True
        return result

    async def wait_for_calls(self, io: Invoker) -> None:
        """Waits for the calls in flight, except inside a tool, whose own call is one of them."""
        while self._calls_in_flight and SENDING.get() is None:
            await io.sleep(_POLL_SECONDS)

    def _digest(self, call: ToolCall) -> str:
        return self.session.identify(call.name, self._arguments(call), context=self._context(call)).digest

    def _arguments(self, call: ToolCall) -> Any:
        """Returns the call's arguments, less those that the tool doesn't take and its framework would drop."""
        if not isinstance(call.args, dict) or not (spares := self.session.types_of(call.name).spares(call.args)):
            return call.args
        if call.live:
            spares -= call.live.schema().get("properties", {}).keys()
        return {name: value for name, value in call.args.items() if name not in spares}

    def _context(self, call: ToolCall) -> Any:
        """Returns the framework's context if the tool has a key. Only then does it bear on the call's identity."""
        tool = self.release.spec.tools.get(call.name)
        return call.context if tool and tool.key else None

    def arguments_to_send(self, call: ToolCall) -> dict[str, Any]:
        """Returns the arguments that the fence judged, for the framework to run the cleared call with."""
        return converted_arguments(self.release.spec.tools[call.name], self._arguments(call))

    async def _report_drift(self, io: Invoker, name: str, live: LiveTool) -> None:
        spec = self.release.spec
        if name in spec.tools:
            released = self.worker.attester.loader.tool(spec, name).function
            if found := tool_difference(spec.tools[name], released, live):
                detail = f"the agent's tool {name} {found}, unlike that of {self.release.id}"
                await self.session.report_drift(io, f"tools.{name}", detail)

    def is_write(self, name: str) -> bool:
        """Whether the release has a write of this name."""
        tool = self.release.spec.tools.get(name)
        return tool is not None and tool.effect == "write"

    def tool_error(self, name: str, error: Exception) -> Exception:
        """Returns what to raise for a framework's own kind of tool error. It is a failure only under `on_error`."""
        return Failed(str(error)) if self.release.spec.tools[name].error_is_failure else error

    def tell(self, result: Result) -> str:
        """Returns the text that the model gets for a call that did not succeed."""
        self._newly_shown += shown_successes(result)
        return tell(result, to_sub_agent=self.is_sub_agent)

    async def pending_approval(self, io: Invoker, call: ToolCall) -> IntentRow | None:
        """Returns the intent for which exactly this call paused, if there is one."""
        await self._join_turn_of(io, call)
        await self.session.reach_store(io)
        run, turn, digest = self.session.run_id, self.session.turn, self._digest(call)
        return await self.ask(io, chats.asked_approval, run, turn, call.name, digest, call.checkpoint)

    async def decide(self, io: Invoker, intent_id: str, call: ToolCall, *, approved: bool, reason: str = "") -> None:
        """Records an approver's answer. If the ledger refuses it, a yes counts for nothing, and a no still holds."""
        try:
            await self.ask(io, approve if approved else reject, intent_id, reason)
        except Refused as refusal:
            log.warning("the answer to %s was not recorded: %s", intent_id, refusal.message)
            if not approved:
                self._rejected.add((call.name, self._digest(call)))

    async def decide_call(self, io: Invoker, call: ToolCall, *, approved: bool, reason: str = "") -> None:
        """Records an approver's answer to a call, unless the ledger has that answer already."""
        if (intent := await self.pending_approval(io, call)) and intent.approval != (
            "approved" if approved else "rejected"
        ):
            await self.decide(io, intent.id, call, approved=approved, reason=reason)


def find_write(chat: Chat, name: str, function: Callable[..., Any] | None) -> str | None:
    """Returns the release's name for the write that has this name or runs this function."""
    if chat.is_write(name):
        return name
    spec, loader = chat.release.spec, chat.worker.attester.loader
    writes = (each for each, tool in spec.tools.items() if function and tool.python and tool.effect == "write")
    return next(
        (each for each in writes if function and code_of(loader.tool(spec, each).function) == code_of(function)), None
    )
