"""The hooks of a run: it holds a chat, and each request to the model is served the release."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from pydantic import ValidationError
from pydantic_ai import (
    CallToolsNode,
    DeferredToolRequests,
    ModelRetry,
    RunContext,
    ToolDenied,
)
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.messages import (
    InstructionPart,
    ModelMessage,
    ModelResponse,
    SystemPromptPart,
    ToolCallPart,
    ToolReturnPart,
)
from pydantic_ai.models import Model, ModelRequestContext, infer_model
from pydantic_ai.tools import ToolDefinition
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool

from backstay.core.release import Release
from backstay.integrations.chats import serving
from backstay.integrations.chats.chat import (
    Chat,
    LastStep,
    ToolCall,
    read_mark,
    written,
)
from backstay.integrations.pydantic_ai.tools import Calls, Fence, arguments, as_json, function_of
from backstay.runtime.agent import Agent
from backstay.runtime.invoking import ASYNC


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
    calls: Calls = field(default_factory=Calls, repr=False)

    @property
    def chat(self) -> Chat:
        return self.calls.chat

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> Any:
        last = ctx.messages[-1] if ctx.messages else None
        asks_anew = last is not None and any(part.part_kind == "user-prompt" for part in last.parts)
        resumed = ctx.prompt is None and not asks_anew
        self.calls.chat = chat = Chat(self.connection, ctx.conversation_id, ctx.metadata or {}, resumed=resumed)
        try:
            await chat.open(ASYNC)
            result = await handler()
        except BaseException as error:
            await chat.close(ASYNC, error)
            raise
        chat.paused = isinstance(result.output, DeferredToolRequests)
        await chat.close(ASYNC, None)
        return result

    async def before_node_run(self, ctx: RunContext[Any], *, node: Any) -> Any:
        if isinstance(node, CallToolsNode):
            self.calls.mark = read_mark(node.model_response.metadata)
            answers = node.tool_call_results or {}
            for call in node.model_response.tool_calls:
                if isinstance(denial := answers.get(call.tool_call_id), ToolDenied):
                    denied = ToolCall(call.tool_call_id, call.tool_name, arguments(call.args), self.calls.mark)
                    await self.chat.decide_call(ASYNC, denied, approved=False, reason=denial.message)
        return node

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        parameters = request_context.model_request_parameters
        external = [tool.name for tool in parameters.function_tools if tool.kind == "external"]
        serving.refuse_unfenced([*external, *hosted_names(parameters.native_tools)], self.unfenced)
        self.calls.mark = await self.chat.step(ASYNC, partial(_last_step, request_context.messages))
        release = self.chat.release
        tools = (ctx.tool_manager and ctx.tool_manager.tools) or {}
        offered = [_offer(self.chat.offers, tool, tools.get(tool.name)) for tool in parameters.function_tools]
        parts = parameters.instruction_parts
        if prompt := release.spec.prompts.get(self.prompt or ""):
            others = [part for part in parts or () if part.dynamic or str(part.id) != "agent"]
            parts = [InstructionPart(prompt.text), *others]
            if ctx.agent and ctx.agent._system_prompts:
                _drop_own_prompt(request_context.messages, ctx.agent._system_prompts)
        request_context.model_request_parameters = replace(
            parameters, function_tools=[tool for tool in offered if tool], instruction_parts=parts
        )
        if release.spec.sampling:
            settings: Any = {**(request_context.model_settings or {}), **release.sampling}
            request_context.model_settings = settings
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
        assert self.calls.mark is not None
        response.metadata = (response.metadata or {}) | written(self.calls.mark)
        await self.chat.answered_by(ASYNC, response.model_name or model_name(request_context.model)[1])
        return response

    async def before_tool_validate(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: ToolDefinition, args: Any
    ) -> Any:
        self.calls.given[call.tool_call_id] = given = arguments(args)
        tool = self.chat.release.spec.tools.get(call.tool_name)
        if isinstance(given, dict) and (filled := serving.for_framework(tool, given)) != given:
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
        given = self.calls.given.get(call.tool_call_id)
        if self.calls.mark and self.calls.mark.release != self.chat.release.id and isinstance(given, dict):
            return given  # The fence won't send it, and will say that it is stale.
        raise error

    async def after_tool_validate(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: ToolDefinition, args: dict[str, Any]
    ) -> dict[str, Any]:
        self.calls.validated[call.tool_call_id] = as_json(args)
        return args

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        # Below the hooks, any of which may edit a call's arguments or swallow its error.
        return Fence(toolset, self.calls)


def _drop_own_prompt(messages: list[Any], own: Collection[str]) -> None:
    """A `system_prompt` is written into the history, where it would outlive every release."""
    parts = [part for part in messages[0].parts if not (isinstance(part, SystemPromptPart) and part.content in own)]
    if len(parts) < len(messages[0].parts):
        messages[0] = replace(messages[0], parts=parts)


def model_name(model: Model) -> tuple[str, str]:
    """Its provider and its name. Those of the first model, for a `FallbackModel`."""
    first = getattr(model, "models", [model])[0]
    return first.system, first.model_name


def hosted_names(tools: Sequence[Any]) -> list[str]:
    """Every agent has tool search, which only finds functions that are then fenced."""
    return [tool.kind for tool in tools if getattr(tool, "kind", "tool_search") != "tool_search"]


def _offer(offers: serving.Offers, definition: ToolDefinition, tool: ToolsetTool[Any] | None) -> ToolDefinition | None:
    if definition.kind == "external":
        return definition
    offer = offers.of(definition.name, tool, function_of)
    if offer is None:
        return None
    if not any(offer):
        return definition
    schema, description = offer.schema or definition.parameters_json_schema, offer.description or definition.description
    return replace(definition, parameters_json_schema=schema, description=description)


def _last_step(messages: Sequence[ModelMessage]) -> LastStep | None:
    succeeded = set()
    for message in reversed(messages):
        if not isinstance(message, ModelResponse):
            returns = (part for part in message.parts if isinstance(part, ToolReturnPart))
            succeeded |= {part.tool_call_id for part in returns if part.outcome == "success"}
        elif mark := read_mark(message.metadata):
            calls = (call for call in message.tool_calls if call.tool_call_id in succeeded)
            return mark, [(call.tool_name, arguments(call.args)) for call in calls]
    return None
