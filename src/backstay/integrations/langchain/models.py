"""The two ways to serve a release to a model: middleware for `create_agent`, and `serve` for a graph of your own."""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Sequence
from copy import copy
from functools import partial
from typing import Any, Self

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, SystemMessage, convert_to_messages
from langchain_core.outputs import LLMResult
from langchain_core.prompt_values import PromptValue
from langchain_core.runnables import Runnable, RunnableConfig, ensure_config
from langchain_core.tools import BaseTool

from backstay.core.errors import InvalidInput
from backstay.engine.io import run_blocking
from backstay.integrations.chats import serving
from backstay.integrations.chats.prompts import Variables
from backstay.integrations.langchain.requests import Server, Step
from backstay.integrations.langchain.switching import Models, chat_models_in, not_overridden
from backstay.integrations.langchain.tools import guard
from backstay.manifest.frameworks import is_a
from backstay.runtime.invoking import ASYNC, BLOCKING, Invoker

_OPTIONS = ("prompt", "model", "variables", "unfenced", "models")
_OPENING = 40
"""How much of a prompt's start shows that a new text was built on it."""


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
        self._server = Server(prompt=prompt, model=model, variables=variables, unfenced=unfenced, models=models)

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[[Any], ModelResponse[Any]]) -> Any:
        step, request = run_blocking(self._prepare(BLOCKING, request))
        response = handler(request)
        run_blocking(step.answered(BLOCKING, response.result))
        return response

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[Any], Awaitable[ModelResponse[Any]]]
    ) -> Any:
        step, request = await self._prepare(ASYNC, request)
        response = await handler(request)
        await step.answered(ASYNC, response.result)
        return response

    async def _prepare(self, io: Invoker, request: ModelRequest[Any]) -> tuple[Step, ModelRequest[Any]]:
        step = await self._server.step(io, ensure_config(), request.model, request.system_message, request.messages)
        served = _ServedRequest(
            model=step.model.runnable,
            messages=request.messages,
            system_message=step.system,
            tool_choice=request.tool_choice,
            tools=self._server.offered(step.chat, request.tools),
            response_format=request.response_format,
            state=request.state,
            runtime=request.runtime,
            model_settings=not_overridden(request.model_settings, step.model.wanted) | step.model.settings,
        )
        prompt = step.system.text if step.system and self._prompt in step.chat.release.spec.prompts else ""
        vars(served)["backstay"] = (prompt, partial(self._server.offered, step.chat))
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
        if prompt and not (system and prompt.strip()[:_OPENING] in system.text):
            rest = system.content if system else ""
            joined: Any = f"{prompt}\n\n{rest}" if isinstance(rest, str) else [{"type": "text", "text": prompt}, *rest]
            vars(request)["system_message"] = SystemMessage(joined if rest else prompt)
        vars(request)["backstay"] = (prompt, offered)
        return request


class _Answers(BaseCallbackHandler):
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


class Served(Runnable[Any, Any]):
    """What `serve` returns: a chat model whose model, settings, prompt and tools are the release's."""

    def __init__(self, model: Any, server: Server) -> None:
        self.model = model
        self.tools: Sequence[Any] = ()
        self._server = server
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
        step, answers, send = run_blocking(self._prepare(BLOCKING, input, config, options))
        answer = send("invoke")
        run_blocking(step.answered(BLOCKING, [answer] if isinstance(answer, AIMessage) else answers.messages))
        return answer

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
        step, answers, send = await self._prepare(ASYNC, input, config, options)
        answer = await send("ainvoke")
        await step.answered(ASYNC, [answer] if isinstance(answer, AIMessage) else answers.messages)
        return answer

    def stream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Iterator[Any]:
        step, answers, send = run_blocking(self._prepare(BLOCKING, input, config, options))
        is_first = True
        for chunk in send("stream"):
            yield _stamped(step, chunk) if is_first else chunk
            is_first = False
        run_blocking(step.answered(BLOCKING, answers.messages))

    async def astream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> AsyncIterator[Any]:
        step, answers, send = await self._prepare(ASYNC, input, config, options)
        is_first = True
        async for chunk in send("astream"):
            yield _stamped(step, chunk) if is_first else chunk
            is_first = False
        await step.answered(ASYNC, answers.messages)

    async def _prepare(
        self, io: Invoker, input: Any, config: RunnableConfig | None, options: dict[str, Any]
    ) -> tuple[Step, _Answers, Callable[[str], Any]]:
        """Returns the step, what collects its answer, and a function that calls a method of the release's model."""
        config, answers = ensure_config(config), _Answers()
        # The model converts a list's messages itself, and doing it twice would grow with the history.
        messages = (
            input.to_messages() if isinstance(input, PromptValue) else [input] if isinstance(input, str) else input
        )
        system = next((each for each in convert_to_messages(messages[:1]) if isinstance(each, SystemMessage)), None)
        rest = messages[1:] if system else messages
        step = await self._server.step(io, config, self.model, system, rest)
        model, sent = self._model_for(step), [step.system, *rest] if step.system else rest
        options = not_overridden(options, step.model.wanted) | step.model.settings
        return step, answers, lambda method: getattr(model, method)(sent, answers.added_to(config), **options)

    def _model_for(self, step: Step) -> Runnable[Any, Any]:
        """Binds once for each release, since binding converts every tool's schema."""
        tools, bound = self._server.offered(step.chat, self.tools), self._bound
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


def _stamped(step: Step, chunk: Any) -> Any:
    """One chunk carries the mark, so that the sum of the chunks has it."""
    if isinstance(chunk, AIMessage):
        step.stamp(chunk := chunk.model_copy())
    return chunk


def serve(model: Runnable[Any, Any], /, tools: Sequence[Any] = (), **options: Any) -> Served:
    """Stands for a chat model, or for `model.bind_tools(tools, **options)`, in a graph of your own.

    It also takes the options of `Backstay`. The model may be wrapped, as by `with_fallbacks` or `bind`.
    """
    if next(chat_models_in(model), None) is None and not is_a(model, "_ConfigurableModel", "DynamicRunnable"):
        raise InvalidInput("serve takes a chat model and its tools", hint="Write serve(model, tools).")
    server = Server(**{name: options.pop(name) for name in _OPTIONS if name in options})
    return Served(model, server).bind_tools(tools, **options)
