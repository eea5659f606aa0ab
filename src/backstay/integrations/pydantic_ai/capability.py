"""The capability whose hooks open a chat for each run, and serve the release in each request to the model."""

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
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.output import OutputContext
from pydantic_ai.tools import ToolDefinition
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool

from backstay.core.models import model_that_answered
from backstay.core.release import Model as ReleaseModel
from backstay.core.release import NamedModel
from backstay.engine.current import SENDING
from backstay.integrations.chats import serving
from backstay.integrations.chats.chat import (
    Chat,
    LastStep,
    ToolCall,
    checkpoint_metadata,
    read_checkpoint,
)
from backstay.integrations.chats.models import attest_models, cannot_build
from backstay.integrations.chats.serving import Variables, served_prompt
from backstay.integrations.pydantic_ai._private import system_prompts
from backstay.integrations.pydantic_ai.models import (
    CheckedModel,
    chain_of,
    missing_providers,
    model_in_place_of,
    model_name,
    refuse_hosted,
)
from backstay.integrations.pydantic_ai.tools import (
    CallState,
    FencedToolset,
    as_json,
    fencing_inner_agents,
    function_of,
    parse_arguments,
    process_output,
    send,
)
from backstay.runtime.agent import Agent
from backstay.runtime.attesting import ModelBuilder
from backstay.runtime.invoking import ASYNC

_SEARCH_TOOL_KINDS = ("tool-search", "capability-load")
"""The kinds of the framework's own tools, which only reveal deferred tools that are then fenced."""


@dataclass
class Backstay(AbstractCapability[Any]):
    """Fences an agent's tools and serves it the release. A conversation is a run.

    `prompt` names the release's prompt for this agent, and `variables` fills it if it is a template. `model` names
    the release's model for it, by default the one with the prompt's name or else the main one. `unfenced` names the
    native and external tools that may run without a fence, and `models` builds a model from a release's model id.
    """

    connection: Agent | None = None
    prompt: str | None = serving.PROMPT
    unfenced: Collection[str] = ()
    models: Callable[[str], Model] | None = None
    variables: Variables = None
    model: str | None = None
    _built: dict[tuple[str | None, ...], tuple[Model, Model]] = field(default_factory=dict, repr=False)

    def get_ordering(self) -> CapabilityOrdering:
        """Puts this capability innermost, so that it sees what the others have changed."""
        return CapabilityOrdering(position="innermost")

    async def for_run(self, ctx: RunContext[Any]) -> "Backstay":
        """Returns a capability with the state of one run."""
        return _RunCapability(
            self.connection, self.prompt, self.unfenced, self.models, self.variables, self.model, self._built
        )


@dataclass
class _RunCapability(Backstay):
    """`Backstay` for one run, with the hooks."""

    calls: CallState = field(default_factory=CallState, repr=False)

    @property
    def chat(self) -> Chat:
        return self.calls.chat

    def _capability_for(self, capabilities: list[Any]) -> "Backstay | None":
        if any(isinstance(each, Backstay) for each in capabilities):
            return None
        return _WritesOnly(self.connection, outer=self.calls)

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> Any:
        self.calls.capability_for = self._capability_for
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
            self.calls.checkpoint = read_checkpoint(node.model_response.metadata)
            answers = node.tool_call_results or {}
            for call in node.model_response.tool_calls:
                if isinstance(denial := answers.get(call.tool_call_id), ToolDenied):
                    denied = ToolCall(
                        call.tool_call_id, call.tool_name, parse_arguments(call.args), self.calls.checkpoint
                    )
                    await self.chat.decide_call(ASYNC, denied, approved=False, reason=denial.message)
        return node

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        parameters = request_context.model_request_parameters
        self.calls.checkpoint = await self.chat.step(ASYNC, partial(_last_step, request_context.messages))
        tools = (ctx.tool_manager and ctx.tool_manager.tools) or {}
        offered = [self._offer(tool, tools.get(tool.name)) for tool in parameters.function_tools]
        request_context.model_request_parameters = replace(parameters, function_tools=list(filter(None, offered)))
        if not self.calls.writes_only:
            self._serve_prompt(ctx, request_context)
            self._serve_model(ctx, request_context)
            self._refuse_hosted(request_context)
        return request_context

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: Any
    ) -> Any:
        if not (self.calls.writes_only or hasattr(AbstractCapability, "get_wrapper_model")):
            self._refuse_hosted(request_context)  # In older versions, this is the last hook before the request.
        return await handler(request_context)

    def get_wrapper_model(self, model: Model) -> Model | None:
        return None if self.calls.writes_only else CheckedModel(model, self.unfenced)

    def _refuse_hosted(self, request: ModelRequestContext) -> None:
        refuse_hosted(request.model, request.model_settings, request.model_request_parameters, self.unfenced)

    def _is_exempt(self, definition: ToolDefinition, tool: ToolsetTool[Any] | None) -> bool:
        """Whether the tool is offered and run as it would be without Backstay."""
        if definition.kind == "external" or not self.calls.is_fenced(definition.name, tool):
            return True
        is_added = definition.name not in self.calls.wrapped_tools
        return is_added and (definition.tool_kind in _SEARCH_TOOL_KINDS or definition.name in self.unfenced)

    def _offer(self, definition: ToolDefinition, tool: ToolsetTool[Any] | None) -> ToolDefinition | None:
        if self._is_exempt(definition, tool):
            return definition
        override = self.chat.overrides.of(definition.name, tool, function_of)
        if override is None or not any(override):
            return override and definition
        schema = override.schema or definition.parameters_json_schema
        return replace(
            definition, parameters_json_schema=schema, description=override.description or definition.description
        )

    def _serve_prompt(self, ctx: RunContext[Any], request: ModelRequestContext) -> None:
        if prompt := served_prompt(self.chat.release, self.prompt, self.variables, ctx.deps):
            parameters = request.model_request_parameters
            others = [part for part in parameters.instruction_parts or () if part.dynamic or str(part.id) != "agent"]
            request.model_request_parameters = replace(parameters, instruction_parts=[InstructionPart(prompt), *others])
            if ctx.agent and (own := system_prompts(ctx.agent)):
                _drop_own_prompt(request.messages, own)

    def _serve_model(self, ctx: RunContext[Any], request: ModelRequestContext) -> None:
        own, name, build = request.model, self.model or self.prompt, self.models
        wanted = self.chat.release.model_for(name)
        attest_models(
            self.chat.worker,
            (__name__, name, type(own).__name__, model_name(own), build is None),
            lambda: ModelBuilder(
                name,
                lambda model_id: model_in_place_of(own, ReleaseModel(model_id), build),
                {} if build else missing_providers(own),
            ),
        )
        request.model = self._model_in_place_of(own, wanted)
        settings: Any = dict(request.model_settings or {})
        if chain_of(request.model)[0].provider is not chain_of(own)[0].provider:
            # The framework has merged in what the agent's own model was built with, such as a gateway's headers.
            of_agent = getattr(ctx.agent, "model_settings", None)
            for key, value in (own.settings or {}).items():
                if settings.get(key) == value and not (isinstance(of_agent, dict) and key in of_agent):
                    settings.pop(key, None)
        if request.model is not own or wanted.sampling:
            request.model_settings = settings | wanted.sampling

    def _model_in_place_of(self, own: Model, wanted: NamedModel) -> Model:
        built = self._built.get(key := (wanted.id, *wanted.fallbacks))
        if not built or built[0] is not own:
            try:
                self._built[key] = built = (own, model_in_place_of(own, wanted, self.models))
            except Exception as error:
                raise cannot_build(self.chat.release, error, self.model or self.prompt) from error
        return built[1]

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        assert self.calls.checkpoint is not None
        response.metadata = (response.metadata or {}) | checkpoint_metadata(self.calls.checkpoint)
        usage = response.usage
        self.chat.used(response.model_name, usage.input_tokens, usage.output_tokens, usage.cache_read_tokens)
        if not self.calls.writes_only:
            asked = model_name(request_context.model)[1]
            await self.chat.answered_by(ASYNC, model_that_answered(asked, response.model_name))
        return response

    async def before_tool_validate(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: ToolDefinition, args: Any
    ) -> Any:
        self.calls.given[call.tool_call_id] = given = parse_arguments(args)
        tool = self.chat.release.spec.tools.get(call.tool_name)
        if self.calls.writes_only and not self.chat.is_write(call.tool_name):
            return args
        if isinstance(given, dict) and (filled := serving.converted_arguments(tool, given)) != given:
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
        if self.calls.checkpoint and self.calls.checkpoint.release != self.chat.release.id and isinstance(given, dict):
            return given  # The fence won't send it, and will say that it is stale.
        raise error

    async def after_tool_validate(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: ToolDefinition, args: dict[str, Any]
    ) -> dict[str, Any]:
        self.calls.validated[call.tool_call_id] = as_json(args)
        return args

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: ToolDefinition, args: Any, handler: Any
    ) -> Any:
        """Fences a tool that another capability has added around `FencedToolset`."""
        calls, name = self.calls, call.tool_name
        tool = ((ctx.tool_manager and ctx.tool_manager.tools) or {}).get(name)
        if tool is None or name in calls.wrapped_tools or self._is_exempt(tool_def, tool):
            return await handler(args)
        calls.sending.add(call.tool_call_id)
        try:
            return await send(calls, name, args, ctx, tool, partial(handler, args))
        finally:
            calls.sending.discard(call.tool_call_id)

    async def wrap_output_process(
        self, ctx: RunContext[Any], *, output_context: OutputContext, output: Any, handler: Any
    ) -> Any:
        with fencing_inner_agents(self._capability_for):
            if not output_context.has_function:
                return await handler(output)
            return await process_output(self.calls, ctx, output_context, output, partial(handler, output))

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        # Below the hooks, any of which may edit a call's arguments or swallow its error.
        return FencedToolset(toolset, self.calls)


@dataclass
class _WritesOnly(_RunCapability):
    """An agent with no `Backstay`, run by a fenced one. Only its writes of the release are fenced."""

    outer: CallState | None = None

    async def for_run(self, ctx: RunContext[Any]) -> "Backstay":
        return replace(self, calls=CallState(writes_only=True))

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> Any:
        if self.outer is None or not self.outer.chat.is_open or SENDING.get():
            return await super().wrap_run(ctx, handler=handler)
        # Outside a fenced call, as in an output function, it can't find the outer agent's chat by itself.
        self.calls.chat, self.calls.capability_for = self.outer.chat, self._capability_for
        return await handler()


def _drop_own_prompt(messages: list[Any], own: Collection[str]) -> None:
    """Takes the agent's own `system_prompt` out of the history, where it would outlive every release."""
    parts = [part for part in messages[0].parts if not (isinstance(part, SystemPromptPart) and part.content in own)]
    if len(parts) < len(messages[0].parts):
        messages[0] = replace(messages[0], parts=parts)


def _last_step(messages: Sequence[ModelMessage]) -> LastStep | None:
    succeeded = set()
    for message in reversed(messages):
        if not isinstance(message, ModelResponse):
            returns = (part for part in message.parts if isinstance(part, ToolReturnPart))
            succeeded |= {part.tool_call_id for part in returns if part.outcome == "success"}
        elif checkpoint := read_checkpoint(message.metadata):
            calls = (call for call in message.tool_calls if call.tool_call_id in succeeded)
            return checkpoint, [(call.tool_name, parse_arguments(call.args)) for call in calls]
    return None
