"""A model's requests: served the release's prompt, model and settings, and marked with it."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain.chat_models import init_chat_model
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, SystemMessage, ToolMessage
from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda
from langchain_core.tools import BaseTool
from langchain_core.tools import tool as as_tool
from langgraph.config import get_config

from backstay.core.errors import InvalidInput
from backstay.core.marks import Mark
from backstay.core.release import Release
from backstay.engine.io import run_blocking
from backstay.integrations.chats import serving
from backstay.integrations.chats.chat import read_mark, written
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
        mark, request = run_blocking(self._before(BLOCKING, chat, request))
        response = handler(request)
        run_blocking(_after(BLOCKING, chat, mark, request.model, response.result))
        return response

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[Any], Awaitable[ModelResponse[Any]]]
    ) -> Any:
        chat = thread_of(get_config())
        mark, request = await self._before(ASYNC, chat, request)
        response = await handler(request)
        await _after(ASYNC, chat, mark, request.model, response.result)
        return response

    async def _before(self, io: Invoker, chat: Thread, request: ModelRequest[Any]) -> tuple[Mark, ModelRequest[Any]]:
        serving.refuse_unfenced(filter(None, map(hosted_name, request.tools)), self._unfenced)
        mark = await chat.step(io, partial(_last_step, request.messages))
        release = chat.release
        model, settings = self._model(release, request.model)
        prompt = release.spec.prompts.get(self._prompt or "")
        system = request.system_message
        if prompt and not (system and system.text == prompt.text):
            system = SystemMessage(prompt.text)
        tools = [served for tool in request.tools if (served := _offer(release, tool))]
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
        others = {name: fields.pop(name) for name in list(fields) if name not in type(model).model_fields}
        self._served = (own, release, result := (model.model_copy(update=fields) if fields else model, others))
        return result


class Served(RunnableLambda[Any, AIMessage]):
    """It keeps what it was made of, for `backstay init` to find."""

    model: BaseChatModel
    tools: Sequence[Any]


def serve(model: BaseChatModel, tools: Sequence[Any] = (), **options: Any) -> Runnable[Any, AIMessage]:
    """Stands for `model.bind_tools(tools)` in a graph of your own. It takes the options of `Backstay`."""
    if not isinstance(model, BaseChatModel):
        raise InvalidInput("serve takes a chat model and its tools", hint="Write serve(model, tools).")
    middleware = Backstay(**options)
    tools = [tool if isinstance(tool, BaseTool | dict) else as_tool(tool) for tool in tools]

    def request_for(input: Any) -> ModelRequest[Any]:
        messages: list[Any] = model._convert_input(input).to_messages()
        system = messages.pop(0) if messages and isinstance(messages[0], SystemMessage) else None
        return ModelRequest(model=model, messages=messages, system_message=system, tools=list(tools))

    def bound(request: ModelRequest[Any]) -> tuple[Runnable[Any, AIMessage], list[BaseMessage]]:
        bind = partial(request.model.bind_tools, request.tools) if request.tools else request.model.bind
        return bind(**request.model_settings), [*filter(None, [request.system_message]), *request.messages]

    def call(input: Any, config: RunnableConfig) -> Any:
        def ask(request: ModelRequest[Any]) -> ModelResponse[Any]:
            runnable, messages = bound(request)
            return ModelResponse([runnable.invoke(messages, config)])

        return middleware.wrap_model_call(request_for(input), ask).result[0]

    async def acall(input: Any, config: RunnableConfig) -> Any:
        async def ask(request: ModelRequest[Any]) -> ModelResponse[Any]:
            runnable, messages = bound(request)
            return ModelResponse([await runnable.ainvoke(messages, config)])

        return (await middleware.awrap_model_call(request_for(input), ask)).result[0]

    served = Served(call, acall, name="backstay")
    served.model, served.tools = model, tools
    return served


def model_name(model: BaseChatModel) -> tuple[str, str]:
    """Its provider and its name."""
    known = model._get_ls_params()
    return known.get("ls_provider", ""), known.get("ls_model_name", "")


def hosted_name(tool: Any) -> str | None:
    """A dict is a provider's own tool, unless it only describes a function."""
    if not isinstance(tool, dict) or tool.get("type") == "function" or {"parameters", "input_schema"} & tool.keys():
        return None
    return str(tool.get("name") or tool.get("type") or next(iter(tool), ""))


def _offer(release: Release, tool: BaseTool | dict[str, Any]) -> BaseTool | dict[str, Any] | None:
    if isinstance(tool, dict):
        return tool
    released = serving.offered(release, tool.name)
    if released is None:
        return None
    schema, description = serving.written_schema(released), serving.written_description(released, behind(tool))
    changes = {name: value for name, value in {"args_schema": schema, "description": description}.items() if value}
    return tool.model_copy(update=changes) if changes else tool


def _last_step(messages: Sequence[BaseMessage]) -> tuple[Mark, list[tuple[str, Any]]] | None:
    succeeded = set()
    for message in reversed(messages):
        if isinstance(message, ToolMessage) and message.status == "success":
            succeeded.add(message.tool_call_id)
        elif isinstance(message, AIMessage) and (mark := read_mark(message.response_metadata)):
            return mark, [(call["name"], call["args"]) for call in message.tool_calls if call["id"] in succeeded]
    return None


async def _after(io: Invoker, chat: Thread, mark: Mark, model: BaseChatModel, messages: list[BaseMessage]) -> None:
    for message in messages:
        if isinstance(message, AIMessage):
            metadata = message.response_metadata = message.response_metadata | written(mark)
            chat.marks |= {call["id"]: mark for call in message.tool_calls}
            await chat.answered_by(io, metadata.get("model_name") or metadata.get("model") or model_name(model)[1])
