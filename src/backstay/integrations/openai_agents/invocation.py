"""One call of `Runner.run`: its chat, the release that it is served, and the tokens that it uses."""

import asyncio
import json
from collections.abc import Callable, Collection, Mapping
from contextvars import ContextVar
from dataclasses import replace
from functools import wraps
from inspect import signature
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import msgspec
from agents import (
    FunctionTool,
    RunConfig,
    RunContextWrapper,
    RunState,
    ToolApprovalItem,
    Trace,
    Usage,
    get_current_trace,
)
from agents.models.fake_id import FAKE_RESPONSES_ID
from agents.run import CallModelData, ModelInputData
from agents.tracing.provider import DefaultTraceProvider

from backstay.core.calls import KeptCheckpoint, Outcome, StepCheckpoint
from backstay.core.errors import Refused, StoreUnavailable
from backstay.core.model_messages import is_refusal
from backstay.engine import chats
from backstay.engine.current import SENDING
from backstay.integrations.chats import serving
from backstay.integrations.chats.chat import Chat, LastStep, ToolCall, checkpoint_metadata, find_write, read_checkpoint
from backstay.integrations.chats.models import cannot_build
from backstay.integrations.chats.serving import hosted_in, served_prompt
from backstay.integrations.openai_agents import _private
from backstay.integrations.openai_agents.models import (
    FenceOptions,
    attest_agent_models,
    choose_model,
    hosted_name,
    is_fenced,
    model_key,
    model_name,
    prompt_name,
    settings_under,
    stand_in_name,
)
from backstay.manifest.tool_objects import function_of_tool
from backstay.runtime.invoking import ASYNC
from backstay.runtime.worker import Worker

_trace_labels: WeakKeyDictionary[Trace, Mapping[str, Any]] = WeakKeyDictionary()
_traces_in_use: WeakSet[Trace] = WeakSet()
CURRENT: ContextVar["RunnerInvocation | None"] = ContextVar("backstay_invocation", default=None)
_OUTPUT = "function_call_output"
_SERVED = ("model", "model_provider", "model_settings", "tool_not_found_behavior")
"""The fields of a `RunConfig` that depend on the release and the agent."""
_under_approval: WeakKeyDictionary[Worker, dict[str, tuple[int, list[str]]]] = WeakKeyDictionary()


class _TraceChat:
    """The current trace's group and metadata. Runs that overlap in one trace are not turns of one chat."""

    def __init__(self) -> None:
        trace = get_current_trace()
        given = _trace_labels.get(trace, vars(trace)) if trace else {}
        self.metadata: Mapping[str, Any] = given.get("metadata") or {}
        self._group: str | None = given.get("group_id")
        self._trace, self._holds = trace, False

    def take_id(self) -> str | None:
        """Returns the group's id, unless another run of this trace has it."""
        if self._trace is None or self._trace in _traces_in_use:
            return None
        _traces_in_use.add(self._trace)
        self._holds = True
        return self._group

    def release(self) -> None:
        """Lets the trace's next run be the chat's next turn."""
        if self._trace and self._holds:
            _traces_in_use.discard(self._trace)


def remember_groups() -> None:
    """Notes each trace's group and metadata, which the SDK drops when tracing is off."""
    original = DefaultTraceProvider.create_trace
    parameters = signature(original)

    @wraps(original)
    def create_trace(*args: Any, **options: Any) -> Trace:
        trace, given = original(*args, **options), parameters.bind(*args, **options).arguments
        _trace_labels[trace] = {name: given.get(name) for name in ("group_id", "metadata")}
        return trace

    setattr(DefaultTraceProvider, "create_trace", create_trace)  # noqa: B010


class _UsageMeter:
    """Passes the SDK's token counts on to the release's health. Agents used as tools share it, as they do `Usage`."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[Usage, int]] = {}
        self._models: dict[int, str] = {}

    def expect(self, chat: Chat, usage: Usage, model: str) -> None:
        """Notes which model answers next. What a resumed run had used before is left out."""
        self.report(chat)
        self._seen.setdefault(id(usage), (usage, len(usage.request_usage_entries)))
        self._models[id(usage)] = model

    def report(self, chat: Chat) -> None:
        """Adds each request since the last report."""
        for key, (usage, seen) in list(self._seen.items()):
            for each in usage.request_usage_entries[seen:]:
                chat.used(
                    self._models[key], each.input_tokens, each.output_tokens, each.input_tokens_details.cached_tokens
                )
            self._seen[key] = (usage, len(usage.request_usage_entries))


class RunnerInvocation:
    """One call of `Runner.run`. An agent that is used as a tool has one of its own, in its caller's chat."""

    def __init__(self, options: FenceOptions, input: Any, given: dict[str, Any]) -> None:
        parent = CURRENT.get()
        self._parent = parent if parent and parent.chat.is_open and SENDING.get() is None else None
        self._owns_provider = given.get("run_config") is None
        config = RunConfig() if self._owns_provider else _private.as_run_config(given["run_config"])
        self._own: RunConfig = _as_given(config)
        self.config: RunConfig = replace(self._own, call_model_input_filter=self._before_model)
        self.options = options
        """The options of the agent that is running."""
        self.has_started = False
        self.trace = _TraceChat()
        self._meter: _UsageMeter = self._parent._meter if self._parent else _UsageMeter()
        self._has_fenced_tools = False
        self._state = input if isinstance(input, RunState) else None
        self._conversation, self._previous = given.get("conversation_id"), given.get("previous_response_id")
        self._session = given.get("session")
        self._context: RunContextWrapper[Any] | None = None
        self._anchors: list[str] = []
        """Ids of items that a history holds if the model got as far as `checkpoint`."""
        self._keeping: asyncio.Task[None] | None = None
        self.has_new_write = False
        """A write has succeeded since the model was last asked."""
        self.under_approval: Collection[str] = ()
        self._served_as: object = None
        self.checkpoint: StepCheckpoint | None
        self.message = object() if self._parent else None
        """An object that identifies the latest answer of an agent that is used as a tool."""
        if self._parent:
            self.chat: Chat = self._parent.chat
            self.checkpoint = self._parent.checkpoint
        else:
            saved = self._state and _private.saved_context(self._state)
            self.checkpoint = read_checkpoint(saved.tool_input if saved else None)
            session = self._session.session_id if self._session else None
            chat = self.checkpoint.run if self.checkpoint else session or self._conversation or config.group_id
            # Inside another run, the trace names that run's chat.
            chat = chat or (None if parent else self.trace.take_id())
            labels = config.trace_metadata or ({} if parent else self.trace.metadata)
            self.chat = Chat(options.connection, chat, labels, resumed=self._state is not None)

    async def serve(
        self, agent: Any, context: RunContextWrapper[Any], tools: list[Any], fence: Callable[[FunctionTool], Any]
    ) -> list[Any]:
        """Serves the agent the release's model, and returns the tools that it may be offered."""
        self.options, self.has_started, chat = agent.backstay, True, self.chat
        if is_fenced(agent):
            serving.refuse_unfenced(filter(None, map(hosted_name, tools)), self.options.unfenced)
        else:
            self._use_own_model()
            self._expect_usage(agent, context)
            if not any(isinstance(tool, FunctionTool) for tool in tools):
                return tools
        if not chat.is_open:
            await chat.open(ASYNC)
        if self._state and self._context is None:
            for item in self._state.get_interruptions():
                await self._pass_answer_on(context, item, tools)
        self._context = context
        await chat.refresh(ASYNC)
        # Code that runs an agent which was never fenced doesn't expect a pause, so its model is told to wait.
        self.under_approval = await _tools_under_approval(chat) if is_fenced(agent) else ()
        if is_fenced(agent):
            await self._serve_model(agent)
            self._expect_usage(agent, context)
        served = []
        for tool in tools:
            if not _private.is_function(tool) or not (
                is_fenced(agent) or find_write(chat, tool.name, function_of_tool(tool))
            ):
                served.append(tool)  # Handing work to another agent is no effect: that agent's own tools are fenced.
                continue
            self._has_fenced_tools = True
            if offered := self._offer(tool):
                served.append(fence(offered))
        return served

    def _expect_usage(self, agent: Any, context: RunContextWrapper[Any]) -> None:
        self._meter.expect(self.chat, context.usage, model_name(self.config.model or agent.model)[1])

    def _use_own_model(self) -> None:
        self._served_as = None
        for name in _SERVED:
            setattr(self.config, name, getattr(self._own, name))

    async def _serve_model(self, agent: Any) -> None:
        release, config = self.chat.release, self.config
        if self._served_as != (release.id, id(agent)):
            self._use_own_model()
            wanted = release.model_for(key := model_key(agent, release))
            attest_agent_models(self.chat.worker, agent, self._own, key)
            try:
                choice = wanted.id and choose_model(agent, self._own, wanted.id, wanted.fallbacks)
            except Exception as error:
                raise cannot_build(release, error, key) from error
            if choice:
                config.model, config.model_provider = choice
            elif name := stand_in_name(config.model or agent.model):
                await self.chat.answered_by(ASYNC, name)  # The SDK doesn't say which model answered.
            config.model_settings = settings_under(wanted, config.model_settings)
            # A model may still call a tool that a rollback has taken away.
            config.tool_not_found_behavior = "return_error_to_model"
            self._served_as = (release.id, id(agent))

    async def _pass_answer_on(self, context: RunContextWrapper[Any], item: ToolApprovalItem, tools: list[Any]) -> None:
        if nested := self._state and _private.nested_approval(self._state, item):
            context, item = _private.saved_context(nested[0]) or context, nested[1]
            tools = item.agent.tools
        name, call_id = item.tool_name or "", item.call_id or ""
        call = ToolCall(call_id, name, parse_arguments(item.arguments), self.checkpoint)
        approved = context.get_approval_status(name, call_id, existing_pending=item)
        if approved is not None:
            reason = context.get_rejection_message(name, call_id, existing_pending=item) or ""
            await self.chat.decide_call(ASYNC, call, approved=approved, reason=reason)
        elif any(tool.name == name and getattr(tool, "needs_approval", True) is False for tool in tools):
            intent = await self.chat.pending_approval(ASYNC, call)
            if intent and intent.outcome != Outcome.AWAITING_APPROVAL:
                context.approve_tool(item)  # It was settled in Backstay, so the fence has the answer.

    def _offer(self, tool: FunctionTool) -> FunctionTool | None:
        override = self.chat.overrides.of(tool.name, tool, function_of_tool)
        if override is None:
            return None
        changes: dict[str, Any] = {"description": override.description} if override.description else {}
        if override.schema and override.schema != tool.params_json_schema:
            changes |= {"params_json_schema": override.schema, "strict_json_schema": False}
        return copy_tool(tool, **changes) if changes else tool

    async def _before_model(self, data: CallModelData[Any]) -> ModelInputData:
        agent: Any = data.agent
        if not hasattr(agent, "backstay"):
            raise Refused(f"the agent {agent.name} is not fenced", hint="Pass it to fence() too.")
        if is_fenced(agent):
            settings = agent.model_settings.resolve(self.config.model_settings)
            serving.refuse_unfenced(hosted_in(vars(settings)), agent.backstay.unfenced)
            if prompt := served_prompt(self.chat.release, prompt_name(agent), agent.backstay.variables, data.context):
                computed = data.model_data.instructions if callable(agent.instructions) else None
                data.model_data.instructions = "\n\n".join(filter(None, [prompt, computed]))
        shown = data.model_data
        if own := self._own.call_model_input_filter:
            answer: Any = own(data)
            shown = answer if isinstance(answer, ModelInputData) else await answer
        if self.chat.is_open and (self._parent is None or is_fenced(agent) or self._has_fenced_tools):
            await self._step(shown.input)
        return shown

    async def _step(self, history: list[Any]) -> None:
        chat, parent = self.chat, self._parent
        if parent and parent.checkpoint:
            # Its history is lost with its caller's step, so its calls are of that step.
            self.checkpoint = msgspec.structs.replace(await chat.step(ASYNC, lambda: None), step=parent.checkpoint.step)
            self.message = object()
            return
        last = await self._last_step(history) if chat.needs_history else None
        self.checkpoint = await chat.step(ASYNC, lambda: last)
        if self._context and (self._context.tool_input is None or read_checkpoint(self._context.tool_input)):
            # This is the one field of a saved state that a top-level agent doesn't use.
            self._context.tool_input = checkpoint_metadata(self.checkpoint)
        self._anchors = [history[-1]["call_id"]] if history and history[-1].get("type") == _OUTPUT else []
        if self.has_new_write and self._session:
            self._keep_checkpoint()
        self.has_new_write = False

    async def _last_step(self, history: list[Any]) -> LastStep | None:
        if self.checkpoint:
            return self.checkpoint, _answered(history)
        try:
            kept = await self.chat.ask(ASYNC, chats.kept_mark, self.chat.session.run_id)
        except StoreUnavailable:
            return None  # Every earlier effect then counts as unseen.
        ids = {self._conversation, self._previous, *(item.get(key) for item in history for key in ("id", "call_id"))}
        return (kept.checkpoint, []) if kept and ids.intersection(kept.anchors) else None

    def _keep_checkpoint(self) -> None:
        """Stores the checkpoint in the background, since this SDK's history has no metadata to hold it."""
        if self.checkpoint and self._anchors and self.chat.has_effects:
            self._keeping = asyncio.create_task(
                self._keep(KeptCheckpoint(self.checkpoint, [*self._anchors]), self._keeping)
            )

    async def _keep(self, kept: KeptCheckpoint, before: "asyncio.Task[None] | None") -> None:
        if before:
            await before
        await self.chat.keep(ASYNC, kept)

    async def close(self, result: Any, error: BaseException | None) -> None:
        """Reports the usage, stores the last checkpoint and leaves the run."""
        chat = self.chat
        self.trace.release()
        self._meter.report(chat)
        if self._parent is None and chat.is_open:
            chat.paused = result is not None and (bool(result.interruptions) or result.final_output is None)
            if result is not None and not chat.paused and result.raw_responses:
                answer = result.raw_responses[-1]
                ids = [self._conversation, answer.response_id, *(getattr(item, "id", None) for item in answer.output)]
                self._anchors += [each for each in ids if each and each != FAKE_RESPONSES_ID]
            # It shares the commit that leaves the run.
            self._keep_checkpoint()
            await chat.close(ASYNC, error)
        if self._keeping:
            await self._keeping
        if self._owns_provider:
            await self._own.model_provider.aclose()


def _as_given(config: RunConfig) -> RunConfig:
    """Undoes what an outer invocation has served, in a config that an agent used as a tool inherits."""
    outer = getattr(config.call_model_input_filter, "__self__", None)
    if not isinstance(outer, RunnerInvocation):
        return config
    served = [
        name for name in (*_SERVED, "call_model_input_filter") if getattr(config, name) == getattr(outer.config, name)
    ]
    return replace(config, **{name: getattr(outer._own, name) for name in served})


async def _tools_under_approval(chat: Chat) -> list[str]:
    """Returns the tools that may need approval. It asks once for each epoch, which a change of policy raises."""
    planned_at, known = chat.session.planned_at, _under_approval.setdefault(chat.worker, {})
    epoch, tools = known.get(planned_at.release, (None, []))
    if epoch != planned_at.epoch:
        try:
            tools = await chat.ask(ASYNC, chats.tools_under_approval, planned_at.release)
        except StoreUnavailable:
            return list(chat.release.spec.tools)
        known[planned_at.release] = (planned_at.epoch, tools)
    return tools


def _answered(history: list[Any]) -> list[tuple[str, Any]]:
    """Returns the last step's calls that were not refused."""
    succeeded, calls = set(), []
    for item in reversed(history):
        if item.get("type") == "function_call" and item["call_id"] in succeeded:
            calls.append((item["name"], parse_arguments(item["arguments"])))
        elif item.get("type") == _OUTPUT and calls:
            break
        elif item.get("type") == _OUTPUT and not is_refusal(item["output"]):
            succeeded.add(item["call_id"])
    return calls


def parse_arguments(text: str | None) -> Any:
    """Returns a call's arguments, or their text if it is no JSON."""
    try:
        return json.loads(text or "{}")
    except (ValueError, RecursionError):
        return text


def copy_tool(tool: FunctionTool, **changes: Any) -> FunctionTool:
    """Returns a changed copy. Unlike the SDK's own, it doesn't process the schema again."""
    other = object.__new__(type(tool))
    vars(other).update(vars(tool), **changes)
    return other
