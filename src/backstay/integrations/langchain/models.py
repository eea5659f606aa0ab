"""A model's requests: served the release's prompt, model and settings, and marked with it."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain.chat_models import init_chat_model
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, SystemMessage, ToolMessage, convert_to_messages
from langchain_core.runnables import Runnable, RunnableConfig, ensure_config
from langchain_core.tools import BaseTool
from langchain_core.tools import tool as as_tool
from langgraph.config import get_config

from backstay.core.checkpoints import StepCheckpoint
from backstay.core.errors import InvalidInput
from backstay.core.release import Release
from backstay.engine.io import run_blocking
from backstay.integrations.chats import serving
from backstay.integrations.chats.chat import LastStep, read_mark, written
from backstay.integrations.langchain.tools import Thread, thread_of
from backstay.manifest.frameworks import behind
from backstay.runtime.invoking import ASYNC, BLOCKING, Invoker

Models = Callable[[str], BaseChatModel]
_NAME_FIELDS = ("model_name", "model", "model_id")


class Backstay(AgentMiddleware[Any, Any, Any]):
    """Serves the release to `create_agent`. List it first, so that other middleware builds on the release.

    `prompt` names the release's prompt for this agent, `unfenced` the provider's own tools that may run without
    a fence, and `models` builds a model from a release's model id.
    """

    def __init__(
        self, *, prompt: str | None = serving.PROMPT, unfenced: Collection[str] = (), models: Models | None = None
    ) -> None:
        self._prompt = prompt
        self._unfenced = unfenced
        self._models = models
        self._served: tuple[BaseChatModel, Release, tuple[BaseChatModel, dict[str, Any]]] | None = None

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[[Any], ModelResponse[Any]]) -> Any:
        chat = thread_of(get_config())
        mark, request = run_blocking(self.prepare(BLOCKING, chat, request))
        response = handler(request)
        run_blocking(_mark_answers(BLOCKING, chat, mark, request.model, response.result))
        return response

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[Any], Awaitable[ModelResponse[Any]]]
    ) -> Any:
        chat = thread_of(get_config())
        mark, request = await self.prepare(ASYNC, chat, request)
        response = await handler(request)
        await _mark_answers(ASYNC, chat, mark, request.model, response.result)
        return response

    async def prepare(
        self, io: Invoker, chat: Thread, request: ModelRequest[Any]
    ) -> tuple[StepCheckpoint, ModelRequest[Any]]:
        """The mark for the answer, and the request as the release has it."""
        serving.refuse_unfenced(filter(None, map(hosted_name, request.tools)), self._unfenced)
        mark = await chat.step(io, partial(_last_step, request.messages))
        release = chat.release
        model, settings = self._model(release, request.model)
        prompt = release.spec.prompts.get(self._prompt or "")
        system = request.system_message
        if prompt and not (system and system.text == prompt.text):
            system = SystemMessage(prompt.text)
        tools = [served for tool in request.tools if (served := _offer(chat.offers, tool))]
        settings = request.model_settings | settings
        return mark, request.override(model=model, model_settings=settings, system_message=system, tools=tools)

    def _model(self, release: Release, own: BaseChatModel) -> tuple[BaseChatModel, dict[str, Any]]:
        """The release's model, and those of its settings that are not fields of a model."""
        if (served := self._served) and served[0] is own and served[1] is release:
            return served[2]
        model, fields = own, release.sampling
        if switch := serving.switch_to(release.model.id, *model_name(own)):
            try:
                if self._models:
                    model = self._models(release.model.id or "")
                elif switch.provider:
                    model = init_chat_model(switch.name, model_provider=switch.provider)
                else:
                    fields |= {name: switch.name for name in _NAME_FIELDS if name in type(own).model_fields}
            except Exception as error:
                raise serving.cannot_build(release, error) from error
        settings = {name: fields.pop(name) for name in list(fields) if name not in type(model).model_fields}
        model = model.model_copy(update=fields) if fields else model
        self._served = (own, release, (model, settings))
        return model, settings


class Served(Runnable[Any, AIMessage]):
    """What `serve` returns."""

    def __init__(self, model: BaseChatModel, tools: Sequence[Any], middleware: Backstay) -> None:
        self.model = model
        self.tools = [tool if isinstance(tool, BaseTool | dict) else as_tool(tool) for tool in tools]
        self._middleware = middleware
        self._bound: tuple[Release, Runnable[Any, AIMessage]] | None = None

    def invoke(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> AIMessage:
        chat = thread_of(ensure_config(config))
        mark, request = run_blocking(self._middleware.prepare(BLOCKING, chat, self._request(input)))
        answer = self._model_for(chat.release, request).invoke(_with_prompt(request), config, **options)
        run_blocking(_mark_answers(BLOCKING, chat, mark, request.model, [answer]))
        return answer

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> AIMessage:
        chat = thread_of(ensure_config(config))
        mark, request = await self._middleware.prepare(ASYNC, chat, self._request(input))
        answer = await self._model_for(chat.release, request).ainvoke(_with_prompt(request), config, **options)
        await _mark_answers(ASYNC, chat, mark, request.model, [answer])
        return answer

    def _request(self, input: Any) -> ModelRequest[Any]:
        # The model converts a list's messages itself, and doing it twice would grow with the history.
        messages: list[Any] = input if isinstance(input, list) else self.model._convert_input(input).to_messages()
        system = next((each for each in convert_to_messages(messages[:1]) if isinstance(each, SystemMessage)), None)
        rest = messages[1:] if system else messages
        return ModelRequest(model=self.model, messages=rest, system_message=system, tools=self.tools)

    def _model_for(self, release: Release, request: ModelRequest[Any]) -> Runnable[Any, AIMessage]:
        """Bound once for each release, since binding converts every tool's schema."""
        bound = self._bound
        if bound is None or bound[0] is not release:
            bind = partial(request.model.bind_tools, request.tools) if request.tools else request.model.bind
            self._bound = bound = (release, bind(**request.model_settings))
        return bound[1]


def serve(model: BaseChatModel, tools: Sequence[Any] = (), **options: Any) -> Runnable[Any, AIMessage]:
    """Stands for `model.bind_tools(tools)` in a graph of your own. It takes the options of `Backstay`."""
    if not isinstance(model, BaseChatModel):
        raise InvalidInput("serve takes a chat model and its tools", hint="Write serve(model, tools).")
    return Served(model, tools, Backstay(**options))


def _with_prompt(request: ModelRequest[Any]) -> Sequence[BaseMessage]:
    return [request.system_message, *request.messages] if request.system_message else request.messages


def model_name(model: BaseChatModel) -> tuple[str, str]:
    """Its provider and its name."""
    known = model._get_ls_params()
    return known.get("ls_provider", ""), known.get("ls_model_name", "")


def hosted_name(tool: Any) -> str | None:
    """A dict is a provider's own tool, unless it only describes a function."""
    if not isinstance(tool, dict) or tool.get("type") == "function" or {"parameters", "input_schema"} & tool.keys():
        return None
    return str(tool.get("name") or tool.get("type") or next(iter(tool), ""))


def _offer(offers: serving.Offers, tool: BaseTool | dict[str, Any]) -> BaseTool | dict[str, Any] | None:
    if isinstance(tool, dict):
        return tool
    offer = offers.of(tool.name, tool, behind)
    if offer is None:
        return None
    if not any(offer):
        return tool
    changes = {"args_schema": offer.schema or tool.args_schema, "description": offer.description or tool.description}
    return tool.model_copy(update=changes)


def _last_step(messages: Sequence[Any]) -> LastStep | None:
    succeeded = set()
    for message in reversed(convert_to_messages(messages)):
        if isinstance(message, ToolMessage) and message.status == "success":
            succeeded.add(message.tool_call_id)
        elif isinstance(message, AIMessage) and (mark := read_mark(message.response_metadata)):
            return mark, [(call["name"], call["args"]) for call in message.tool_calls if call["id"] in succeeded]
    return None


async def _mark_answers(
    io: Invoker, chat: Thread, mark: StepCheckpoint, model: BaseChatModel, messages: list[BaseMessage]
) -> None:
    for message in messages:
        if isinstance(message, AIMessage):
            metadata = message.response_metadata = message.response_metadata | written(mark)
            chat.marks |= {call["id"]: mark for call in message.tool_calls}
            await chat.answered_by(io, metadata.get("model_name") or metadata.get("model") or model_name(model)[1])
