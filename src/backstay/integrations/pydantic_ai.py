"""Backstay on Pydantic AI.

agent = Agent(model, tools=tools, capabilities=[Backstay()])
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

from backstay.core.errors import missing_extra

if not find_spec("pydantic_ai"):
    raise missing_extra("pydantic-ai", "fencing a Pydantic AI agent")

from pydantic import ValidationError
from pydantic_ai import (
    ApprovalRequired,
    CallDeferred,
    CallToolsNode,
    DeferredToolRequests,
    ModelRetry,
    RunContext,
    ToolDenied,
    ToolFailed,
)
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.messages import (
    InstructionPart,
    ModelMessage,
    ModelResponse,
    SystemPromptPart,
    ToolCallPart,
    ToolReturn,
    ToolReturnPart,
)
from pydantic_ai.models import Model, ModelRequestContext, infer_model
from pydantic_ai.tools import ToolDefinition
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool, WrapperToolset
from pydantic_core import from_json, to_jsonable_python

from backstay.core.calls import Outcome
from backstay.core.marks import Mark
from backstay.core.release import Release
from backstay.integrations.chats import serving
from backstay.integrations.chats.chat import (
    TENANT,
    Chat,
    Paused,
    ToolCall,
    pause_notice,
    read_mark,
    written,
)
from backstay.integrations.chats.waiting import invoker
from backstay.manifest.functions import is_async
from backstay.runtime.agent import Agent
from backstay.runtime.dispatch import Sender
from backstay.runtime.invoking import ASYNC

__all__ = ["Backstay"]


@dataclass
class Backstay(AbstractCapability[Any]):
    """Fences an agent's tools and serves it the release. A conversation is a run.

    `prompt` names the release's prompt for this agent, `unfenced` the native and external tools that may run
    without a fence, and `models` builds a model from a release's model id.
    """

    connection: Agent | None = None
    prompt: str | None = serving.PROMPT
    unfenced: Collection[str] = ()
    models: Callable[[str], Model] | None = None
    _built: dict[str, tuple[Model, Model]] = field(default_factory=dict, repr=False)

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")

    async def for_run(self, ctx: RunContext[Any]) -> "Backstay":
        return _Invocation(self.connection, self.prompt, self.unfenced, self.models, self._built)


@dataclass
class _Invocation(Backstay):
    chat: Chat = field(init=False, repr=False)
    mark: Mark | None = None
    given: dict[str | None, Any] = field(default_factory=dict)
    """By call id: its arguments as the model gave them, and as they were validated."""
    validated: dict[str | None, Any] = field(default_factory=dict)

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> Any:
        last = ctx.messages[-1] if ctx.messages else None
        asks_anew = last is not None and any(part.part_kind == "user-prompt" for part in last.parts)
        tenant, resumed = (ctx.metadata or {}).get(TENANT), ctx.prompt is None and not asks_anew
        self.chat = chat = Chat(self.connection, ctx.conversation_id, tenant, resumed=resumed)
        await chat.open(ASYNC)
        try:
            result = await handler()
        except BaseException as error:
            await chat.close(ASYNC, error)
            raise
        chat.paused = isinstance(result.output, DeferredToolRequests)
        await chat.close(ASYNC, None)
        return result

    async def before_node_run(self, ctx: RunContext[Any], *, node: Any) -> Any:
        if isinstance(node, CallToolsNode):
            self.mark = read_mark(node.model_response.metadata)
            for call in node.model_response.tool_calls if node.tool_call_results else ():
                if isinstance(denial := (node.tool_call_results or {}).get(call.tool_call_id), ToolDenied):
                    denied = ToolCall(call.tool_call_id, call.tool_name, _arguments(call.args), self.mark)
                    await self.chat.decide_call(ASYNC, denied, approved=False, reason=denial.message)
        return node

    def _prompt(self) -> str | None:
        prompt = self.chat.release.spec.prompts.get(self.prompt or "")
        return prompt.text if prompt else None

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        parameters = request_context.model_request_parameters
        external = [tool.name for tool in parameters.function_tools if tool.kind == "external"]
        serving.refuse_unfenced([*external, *hosted_names(parameters.native_tools)], self.unfenced)
        self.mark = await self.chat.step(ASYNC, partial(_last_step, request_context.messages))
        release = self.chat.release
        tools = ctx.tool_manager.tools if ctx.tool_manager else None
        offers = (_offer(release, tool, (tools or {}).get(tool.name)) for tool in parameters.function_tools)
        parts = parameters.instruction_parts
        if (prompt := self._prompt()) is not None:
            others = [part for part in parts or () if part.dynamic or str(part.id) != "agent"]
            parts = [InstructionPart(prompt), *others]
            if ctx.agent and ctx.agent._system_prompts:
                _drop_own_prompt(request_context.messages, ctx.agent._system_prompts)
        request_context.model_request_parameters = replace(
            parameters, function_tools=[tool for tool in offers if tool], instruction_parts=parts
        )
        settings: Any = {**(request_context.model_settings or {}), **release.sampling}
        request_context.model_settings = settings or None
        request_context.model = self._model(release, request_context.model)
        return request_context

    def _model(self, release: Release, own: Model) -> Model:
        switch = serving.switch_to(release.model.id, *model_name(own))
        if switch is None:
            return own
        built = self._built.get(release.id)
        if not built or built[0] is not own:
            try:
                self._built[release.id] = built = (own, self._build(release, own, switch))
            except Exception as error:
                raise serving.cannot_build(release, error) from error
        return built[1]

    def _build(self, release: Release, own: Model, switch: serving.Switch) -> Model:
        if self.models:
            return self.models(release.model.id or "")
        if switch.provider:
            return infer_model(f"{switch.provider}:{switch.name}")
        kind: Any = type(own)
        built: Model = kind(switch.name, provider=own.provider, settings=own.settings)
        return built

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        assert self.mark is not None
        response.metadata = (response.metadata or {}) | written(self.mark)
        await self.chat.answered_by(ASYNC, response.model_name or model_name(request_context.model)[1])
        return response

    async def before_tool_validate(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: ToolDefinition, args: Any
    ) -> Any:
        self.given[call.tool_call_id] = given = _arguments(args)
        tool = self.chat.release.spec.tools.get(call.tool_name)
        if isinstance(given, dict) and (filled := serving.with_defaults(tool, given)) != given:
            return filled
        return args

    async def on_tool_validate_error(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: Any,
        error: ValidationError | ModelRetry,
    ) -> dict[str, Any]:
        given = self.given.get(call.tool_call_id)
        if self.mark and self.mark.release != self.chat.release.id and isinstance(given, dict):
            return given  # The fence won't send it, and will say that it is stale.
        raise error

    async def after_tool_validate(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: ToolDefinition, args: dict[str, Any]
    ) -> dict[str, Any]:
        self.validated[call.tool_call_id] = _as_json(args)
        return args

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        # Below the hooks, any of which may edit a call's arguments or swallow its error.
        return _Fence(toolset, self)


@dataclass
class _Fence(WrapperToolset[Any]):
    invocation: _Invocation

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        invocation, chat = self.invocation, self.invocation.chat
        given, args = invocation.given.pop(ctx.tool_call_id, None), _as_json(tool_args)
        validated = invocation.validated.pop(ctx.tool_call_id, {})
        if validated == args:
            args = given
        elif isinstance(given, dict):  # A hook has edited them.
            args = {key: value for key, value in args.items() if key in given or validated.get(key) != value}
        function = function_of(tool)
        live = serving.LiveTool(function, lambda: tool.tool_def.parameters_json_schema)
        call = ToolCall(ctx.tool_call_id or "", name, args, invocation.mark, live)
        if call.mark is None and (intent := await chat.awaited(ASYNC, call)):
            # A history that has been through a browser may have lost its metadata.
            mark = Mark(chat.holder.run_id, intent.release, intent.epoch, intent.turn, intent.checkpoint)
            call = call._replace(mark=mark)
        if ctx.tool_call_approved:
            await chat.decide_call(ASYNC, call, approved=True)
        endings: list[Any] = []

        async def run() -> Any:
            try:
                endings.append(await self.wrapped.call_tool(name, tool_args, ctx, tool))
            except CallDeferred as deferral:
                return {"$deferred": deferral.metadata}
            except ApprovalRequired as pause:
                endings.append(pause)
                raise Paused("the tool asked for approval") from pause
            except (ModelRetry, ToolFailed) as error:
                timed_out = isinstance(error.__context__, TimeoutError)
                raise (error if timed_out else chat.meant_for_the_model(name, error)) from None
            return _receipt(endings[-1])

        blocks = function is not None and not is_async(function) and chat.is_write(name)
        result = await chat.call(invoker(in_thread=blocks), call, Sender(lambda **_: run(), True))
        if endings and isinstance(endings[-1], ApprovalRequired):
            raise endings[-1]
        if result.outcome == Outcome.AWAITING_APPROVAL and _can_pause(ctx):
            raise ApprovalRequired(pause_notice(result, call))
        if result.outcome != Outcome.SUCCEEDED:
            raise ToolFailed(chat.tell(result))
        return endings[-1] if endings else _replay(result.receipt)


def _drop_own_prompt(messages: list[Any], own: Collection[str]) -> None:
    """A `system_prompt` is written into the history, where it would outlive every release."""
    parts = [part for part in messages[0].parts if not (isinstance(part, SystemPromptPart) and part.content in own)]
    if len(parts) < len(messages[0].parts):
        messages[0] = replace(messages[0], parts=parts)


def _can_pause(ctx: RunContext[Any]) -> bool:
    """Pausing an agent that doesn't expect it would end its run with an error."""
    wanted = ctx.agent.output_type if ctx.agent else ()
    handled = ctx.root_capability is not None and ctx.root_capability._handles_deferred_tool_calls(ctx)
    return handled or _includes_requests(wanted)


def _includes_requests(output: Any) -> bool:
    inner = output if isinstance(output, list | tuple) else getattr(output, "__args__", ())
    return output is DeferredToolRequests or any(map(_includes_requests, inner))


def model_name(model: Model) -> tuple[str, str]:
    """Its provider and its name. Those of the first model, for a `FallbackModel`."""
    first = getattr(model, "models", [model])[0]
    return first.system, first.model_name


def hosted_names(tools: Sequence[Any]) -> list[str]:
    """Every agent has tool search, which only finds functions that are then fenced."""
    return [tool.kind for tool in tools if getattr(tool, "kind", "tool_search") != "tool_search"]


def function_of(tool: Any) -> Callable[..., Any] | None:
    while inner := getattr(tool, "source_tool", None):
        tool = inner
    return getattr(getattr(getattr(tool, "call_func", None), "__self__", None), "function", None)


def _offer(release: Release, definition: ToolDefinition, tool: ToolsetTool[Any] | None) -> ToolDefinition | None:
    if definition.kind == "external":
        return definition
    released = serving.offered(release, definition.name)
    if released is None:
        return None
    schema = serving.written_schema(released)
    description = serving.written_description(released, function_of(tool))
    if not (schema or description):
        return definition
    schema, description = schema or definition.parameters_json_schema, description or definition.description
    return replace(definition, parameters_json_schema=schema, description=description)


def _last_step(messages: Sequence[ModelMessage]) -> tuple[Mark, list[tuple[str, Any]]] | None:
    succeeded = set()
    for message in reversed(messages):
        if not isinstance(message, ModelResponse):
            returns = (part for part in message.parts if isinstance(part, ToolReturnPart))
            succeeded |= {part.tool_call_id for part in returns if part.outcome == "success"}
        elif mark := read_mark(message.metadata):
            calls = (call for call in message.tool_calls if call.tool_call_id in succeeded)
            return mark, [(call.tool_name, _arguments(call.args)) for call in calls]
    return None


def _arguments(args: Any) -> Any:
    try:
        return from_json(args) if args and isinstance(args, str) else _as_json(args or {})
    except ValueError:
        return args


def _as_json(value: Any) -> Any:
    return to_jsonable_python(value, bytes_mode="base64", serialize_unknown=True)


def _receipt(value: Any) -> Any:
    if isinstance(value, ToolReturn):
        content = value.content if isinstance(value.content, str) else None
        return _as_json({"$return": value.return_value, "content": content, "metadata": value.metadata})
    return _as_json(value)


def _replay(receipt: Any) -> Any:
    match receipt:
        case {"$deferred": metadata}:
            raise CallDeferred(metadata)
        case {"$return": value, "content": content, "metadata": metadata}:
            return ToolReturn(value, content=content, metadata=metadata)
    return receipt
