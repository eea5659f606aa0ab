"""Serves a release to a model: as middleware for `create_agent`, or through `serve` in a graph of your own."""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Sequence
from copy import copy
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, Self

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, SystemMessage, ToolMessage, convert_to_messages
from langchain_core.outputs import LLMResult
from langchain_core.prompt_values import PromptValue
from langchain_core.runnables import Runnable, RunnableConfig, ensure_config
from langchain_core.runnables.base import RunnableBindingBase
from langchain_core.tools import BaseTool
from langchain_core.tools import tool as as_tool

from backstay.core.calls import StepCheckpoint
from backstay.core.errors import InvalidInput, Refused
from backstay.core.model_messages import is_refusal
from backstay.core.models import model_that_answered, named_provider
from backstay.core.release import NamedModel, Release
from backstay.engine.operations import run_blocking
from backstay.integrations.chats import serving
from backstay.integrations.chats.chat import LastStep, checkpoint_metadata, read_checkpoint
from backstay.integrations.chats.models import attest_models, cannot_build
from backstay.integrations.chats.serving import Variables, served_prompt
from backstay.integrations.langchain import _private, switching
from backstay.integrations.langchain.invocation import GraphChat, chat_of, function_name, hosted_name, refuse_hosted
from backstay.integrations.langchain.switching import Models, chat_models_in, not_overridden
from backstay.integrations.langchain.tools import guard
from backstay.manifest.tool_objects import decorated, function_of_tool, is_a
from backstay.runtime.attesting import ModelBuilder
from backstay.runtime.invoking import ASYNC, BLOCKING, Invoker

_ENTRY_POINTS = ("invoke", "ainvoke", "run", "arun")
_OPTIONS = ("prompt", "model", "variables", "unfenced", "models")
_PROMPT_START_LENGTH = 40
"""How much of a prompt's start shows that a new text was built on it."""


def release_prompt(name: str = serving.PROMPT, /, **values: object) -> str:
    """Returns the release's prompt with its variables filled, for a node of a fenced graph.

    A system message that holds this text reaches the model as it is, so you can add to it.
    """
    chat = chat_of(None)
    text = chat.release.prompt(name, **values)
    chat.prompts[text] = (name, values)
    return text


class _ReleaseModel(NamedTuple):
    """A release's model, for one of the agent's own."""

    runnable: Any
    settings: dict[str, Any]
    """The sampling that is no field of the model."""
    wanted: NamedModel
    asked: str
    """The name that its requests carry."""


class _ModelStep(NamedTuple):
    """One request to a model."""

    chat: GraphChat
    checkpoint: StepCheckpoint
    model: _ReleaseModel
    system: SystemMessage | None

    def add_checkpoint(self, message: AIMessage) -> None:
        """Writes on an answer under which release it was asked for."""
        message.response_metadata = message.response_metadata | checkpoint_metadata(self.checkpoint)

    async def answered(self, io: Invoker, messages: Sequence[Any]) -> None:
        """Notes the calls that the model planned, and which model it was."""
        chat = self.chat
        for message in messages:
            if isinstance(message, AIMessage):
                self.add_checkpoint(message)
                chat.checkpoints |= {call["id"]: self.checkpoint for call in message.tool_calls}
                chat.plans |= {call["name"]: message for call in message.tool_calls}
                named = message.response_metadata.get("model_name") or message.response_metadata.get("model")
                if usage := message.usage_metadata:
                    cached = (usage.get("input_token_details") or {}).get("cache_read")
                    chat.used(named or self.model.asked, usage["input_tokens"], usage["output_tokens"], cached)
                await chat.answered_by(io, model_that_answered(self.model.asked, named))


class _RequestBuilder:
    """Serves a release to one of an agent's models. Its options are those of `Backstay`."""

    def __init__(
        self,
        *,
        prompt: str | None = serving.PROMPT,
        model: str | None = None,
        variables: Variables = None,
        unfenced: Collection[str] = (),
        models: switching.Models | None = None,
    ) -> None:
        self._prompt = prompt
        self._name = model or prompt
        self._variables = variables
        self._unfenced = unfenced
        self._models = models
        self._served: dict[str, tuple[Any, Release, _ReleaseModel]] = {}

    async def step(
        self, io: Invoker, config: RunnableConfig, own: Any, system: SystemMessage | None, messages: Sequence[Any]
    ) -> _ModelStep:
        """Prepares a request. The chat moves to the active release first, if its last plan went stale."""
        chat = chat_of(config)
        chat.accepted.update(self._unfenced)
        checkpoint = await chat.step(io, partial(_last_step, messages))
        model = self._model(chat, _private.configured(own, config))
        for layer in switching.layers_of(model.runnable):
            if isinstance(layer, RunnableBindingBase):
                self.offered(chat, [each for each in layer.kwargs.get("tools") or () if isinstance(each, dict)])
        return _ModelStep(chat, checkpoint, model, self._system(chat, config, system))

    def _model(self, chat: GraphChat, own: Any) -> _ReleaseModel:
        release, name, models = chat.release, self._name, self._models
        for first in islice(switching.chat_models_in(own), 1):
            provider, own_name = switching.model_name(first)
            key = (type(first), own_name, name, getattr(models, "__code__", None))
            attest_models(chat.worker, key, partial(self._model_builder, own, provider))
        if (known := self._served.get(release.id)) and known[0] is own and known[1] is release:
            return known[2]
        wanted = release.model_for(name)
        try:
            runnable, settings = switching.switched(own, wanted, models)
        except Exception as error:
            raise cannot_build(release, error, name) from error
        served = _ReleaseModel(
            runnable, settings, wanted, switching.model_name(next(switching.chat_models_in(runnable)))[1]
        )
        # A canary and the active release take turns, so the last two are kept.
        self._served = dict([*self._served.items()][-1:]) | {release.id: (own, release, served)}
        return served

    def _model_builder(self, own: Any, provider: str) -> ModelBuilder:
        # A stand-in, as in a test, is never swapped for a provider's model.
        needs_packages = not self._models and named_provider(f"{provider}/any")
        return ModelBuilder(
            None if self._name == serving.PROMPT else self._name,
            lambda model_id: switching.switched(own, NamedModel(model_id), self._models),
            switching.missing_providers() if needs_packages else {},
        )

    def _system(self, chat: GraphChat, config: RunnableConfig, own: SystemMessage | None) -> SystemMessage | None:
        text: str | None = None
        for filled, (name, values) in reversed(chat.prompts.copy().items()):
            if own and filled and filled in own.text:
                # The chat may have moved to another release since the node asked for the prompt.
                text = own.text.replace(filled, chat.release.prompt(name, **values))
                break
        else:
            context = getattr(_private.runtime_of(config), "context", None)
            text = served_prompt(chat.release, self._prompt, self._variables, context)
        return own if text is None or (own and own.text == text) else SystemMessage(text)

    def offered(self, chat: GraphChat, tools: Sequence[Any]) -> list[Any]:
        """Returns the tools as the release has them. Raises `Refused` for a write that could run with no fence."""
        refuse_hosted(chat, filter(None, map(hosted_name, tools)), self._unfenced)
        return [served for tool in tools if (served := self._offer(chat, tool)) is not None]

    def _offer(self, chat: GraphChat, tool: Any) -> Any:
        is_tool = isinstance(tool, BaseTool)
        name = tool.name if is_tool else function_name(tool) or ""
        if chat.is_write(name) and name not in self._unfenced:
            _refuse_unless_fenced(chat, name, tool)
        if isinstance(tool, dict | type):
            return tool
        override = chat.overrides.of(name, tool, function_of_tool)
        if override is None or not any(override):
            return None if override is None else tool
        tool = tool if is_tool else as_tool(tool)
        changes = {
            "args_schema": override.schema or tool.args_schema,
            "description": override.description or tool.description,
        }
        return tool.model_copy(update=changes)


def _refuse_unless_fenced(chat: GraphChat, name: str, tool: Any) -> None:
    if isinstance(tool, BaseTool):
        own = (vars(kind) for kind in type(tool).__mro__ if not kind.__module__.startswith("langchain_core."))
        method = next((method for members in own for method in _ENTRY_POINTS if method in members), None)
        if method is None:
            return guard(tool)
        why, fix = f"its class has its own {method}()", "Move that code to _run(), or put @backstay.tool on _run()."
    elif name in chat.in_tool_nodes:
        return None
    else:
        why = "the model is given only its schema, and no ToolNode is known to run it"
        fix = "Give serve() a LangChain @tool, or put @backstay.tool on the function."
    if not decorated(chat.worker.attester.loader.tool(chat.release.spec, name).function):
        raise Refused(f"Backstay can't fence the write {name}: {why}", hint=fix)
    return None


def _last_step(messages: Sequence[Any]) -> LastStep | None:
    succeeded = set()
    for message in reversed(convert_to_messages(messages)):
        if isinstance(message, ToolMessage) and message.status == "success" and not is_refusal(message.content):
            succeeded.add(message.tool_call_id)
        elif isinstance(message, AIMessage) and (checkpoint := read_checkpoint(message.response_metadata)):
            return checkpoint, [(call["name"], call["args"]) for call in message.tool_calls if call["id"] in succeeded]
    return None


class Backstay(AgentMiddleware[Any, Any, Any]):
    """Serves the release to `create_agent`. List it first, so that other middleware builds on the release.

    `prompt` names the release's prompt for this agent, and `model` its named model, which is by default the one of
    the prompt's name. `variables` fills a template. `unfenced` names the provider's own tools that may run without a
    fence, and `models` builds a model from a release's model id.
    """

    def __init__(
        self,
        *,
        prompt: str | None = serving.PROMPT,
        model: str | None = None,
        variables: Variables = None,
        unfenced: Collection[str] = (),
        models: Models | None = None,
    ) -> None:
        self._prompt = prompt
        self._builder = _RequestBuilder(
            prompt=prompt, model=model, variables=variables, unfenced=unfenced, models=models
        )

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[[Any], ModelResponse[Any]]) -> Any:
        """Serves the release in one request, and records the checkpoint on its answer."""
        step, request = run_blocking(self._prepare(BLOCKING, request))
        response = handler(request)
        run_blocking(step.answered(BLOCKING, response.result))
        return response

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[Any], Awaitable[ModelResponse[Any]]]
    ) -> Any:
        """Like `wrap_model_call`, on an event loop."""
        step, request = await self._prepare(ASYNC, request)
        response = await handler(request)
        await step.answered(ASYNC, response.result)
        return response

    async def _prepare(self, io: Invoker, request: ModelRequest[Any]) -> tuple[_ModelStep, ModelRequest[Any]]:
        step = await self._builder.step(io, ensure_config(), request.model, request.system_message, request.messages)
        served = _ServedRequest(
            model=step.model.runnable,
            messages=request.messages,
            system_message=step.system,
            tool_choice=request.tool_choice,
            tools=self._builder.offered(step.chat, request.tools),
            response_format=request.response_format,
            state=request.state,
            runtime=request.runtime,
            model_settings=not_overridden(request.model_settings, step.model.wanted) | step.model.settings,
        )
        prompt = step.system.text if step.system and self._prompt in step.chat.release.spec.prompts else ""
        vars(served)["backstay"] = (prompt, partial(self._builder.offered, step.chat))
        return step, served


class _ServedRequest(ModelRequest[Any]):
    """Holds later middleware to the release: a new prompt builds on the release's, and a new tool is checked."""

    def override(self, **overrides: Any) -> ModelRequest[Any]:
        # A copy that middleware made by other means has nothing of ours.
        prompt, offered = vars(self).get("backstay", ("", list))
        if "tools" in overrides:
            overrides["tools"] = offered(overrides["tools"])
        request = super().override(**overrides)
        system = request.system_message
        if prompt and not (system and prompt.strip()[:_PROMPT_START_LENGTH] in system.text):
            rest = system.content if system else ""
            joined: Any = f"{prompt}\n\n{rest}" if isinstance(rest, str) else [{"type": "text", "text": prompt}, *rest]
            vars(request)["system_message"] = SystemMessage(joined if rest else prompt)
        vars(request)["backstay"] = (prompt, offered)
        return request


class _AnswerCollector(BaseCallbackHandler):
    """Collects a model's messages, which a parser after it would hide."""

    run_inline = ignore_chain = True

    def __init__(self) -> None:
        self.messages: list[Any] = []

    def on_llm_end(self, response: LLMResult, **details: Any) -> None:
        self.messages += [getattr(each[0], "message", None) for each in response.generations if each]

    def added_to(self, config: RunnableConfig) -> RunnableConfig:
        callbacks = config.get("callbacks") or []
        if isinstance(callbacks, list):
            return config | {"callbacks": [*callbacks, self]}
        callbacks = callbacks.copy()
        callbacks.add_handler(self)
        return config | {"callbacks": callbacks}


class ServedModel(Runnable[Any, Any]):
    """What `serve` returns: a chat model whose model, settings, prompt and tools are the release's."""

    def __init__(self, model: Any, builder: _RequestBuilder) -> None:
        self.model = model
        self.tools: Sequence[Any] = ()
        self._builder = builder
        self._options: dict[str, Any] = {}
        self._schema: Any = None
        self._bound: tuple[Any, Runnable[Any, Any]] | None = None

    def bind_tools(self, tools: Sequence[Any], **options: Any) -> Self:
        """Returns a copy that offers these tools. It takes the options of the model's own `bind_tools`."""
        for tool in tools:
            if isinstance(tool, BaseTool):
                guard(tool)
        return self._with(tools=list(tools), _options=options)

    def with_structured_output(self, schema: Any, **options: Any) -> Self:
        """Returns a copy that answers in this form. It takes the options of the model's own method."""
        return self._with(tools=(), _schema=schema, _options=options)

    def _with(self, **fields: Any) -> Self:
        changed = copy(self)
        vars(changed).update(fields, _bound=None)
        return changed

    def invoke(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
        """Asks the release's model."""
        step, answers, send = run_blocking(self._prepare(BLOCKING, input, config, options))
        answer = send("invoke")
        run_blocking(step.answered(BLOCKING, [answer] if isinstance(answer, AIMessage) else answers.messages))
        return answer

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
        """Like `invoke`, on an event loop."""
        step, answers, send = await self._prepare(ASYNC, input, config, options)
        answer = await send("ainvoke")
        await step.answered(ASYNC, [answer] if isinstance(answer, AIMessage) else answers.messages)
        return answer

    def stream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Iterator[Any]:
        """Streams the answer of the release's model."""
        step, answers, send = run_blocking(self._prepare(BLOCKING, input, config, options))
        is_first = True
        for chunk in send("stream"):
            yield _with_checkpoint(step, chunk) if is_first else chunk
            is_first = False
        run_blocking(step.answered(BLOCKING, answers.messages))

    async def astream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> AsyncIterator[Any]:
        """Like `stream`, on an event loop."""
        step, answers, send = await self._prepare(ASYNC, input, config, options)
        is_first = True
        async for chunk in send("astream"):
            yield _with_checkpoint(step, chunk) if is_first else chunk
            is_first = False
        await step.answered(ASYNC, answers.messages)

    async def _prepare(
        self, io: Invoker, input: Any, config: RunnableConfig | None, options: dict[str, Any]
    ) -> tuple[_ModelStep, _AnswerCollector, Callable[[str], Any]]:
        """Returns the step, what collects its answer, and a function that calls a method of the release's model."""
        config, answers = ensure_config(config), _AnswerCollector()
        # The model converts a list's messages itself, and doing it twice would grow with the history.
        messages = (
            input.to_messages() if isinstance(input, PromptValue) else [input] if isinstance(input, str) else input
        )
        system = next((each for each in convert_to_messages(messages[:1]) if isinstance(each, SystemMessage)), None)
        rest = messages[1:] if system else messages
        step = await self._builder.step(io, config, self.model, system, rest)
        model, sent = self._model_for(step), [step.system, *rest] if step.system else rest
        options = not_overridden(options, step.model.wanted) | step.model.settings
        return step, answers, lambda method: getattr(model, method)(sent, answers.added_to(config), **options)

    def _model_for(self, step: _ModelStep) -> Runnable[Any, Any]:
        """Returns the release's model with the tools bound. It is kept, since binding converts every schema."""
        tools, bound = self._builder.offered(step.chat, self.tools), self._bound
        if bound is None or bound[0] is not step.model:
            model, options = step.model.runnable, not_overridden(self._options, step.model.wanted)
            if self._schema is not None:
                model = model.with_structured_output(self._schema, **options)
            elif tools:
                model = model.bind_tools(tools, **options)
            elif options and not self.tools:
                model = model.bind(**options)
            self._bound = bound = (step.model, model)
        return bound[1]


def _with_checkpoint(step: _ModelStep, chunk: Any) -> Any:
    """Adds the checkpoint to one chunk, so that the sum of the chunks has it."""
    if isinstance(chunk, AIMessage):
        step.add_checkpoint(chunk := chunk.model_copy())
    return chunk


def serve(model: Runnable[Any, Any], /, tools: Sequence[Any] = (), **options: Any) -> ServedModel:
    """Stands for a chat model, or for `model.bind_tools(tools, **options)`, in a graph of your own.

    It also takes the options of `Backstay`. The model may be wrapped, as by `with_fallbacks` or `bind`.
    """
    if next(chat_models_in(model), None) is None and not is_a(model, "_ConfigurableModel", "DynamicRunnable"):
        raise InvalidInput("serve takes a chat model and its tools", hint="Write serve(model, tools).")
    builder = _RequestBuilder(**{name: options.pop(name) for name in _OPTIONS if name in options})
    return ServedModel(model, builder).bind_tools(tools, **options)
