"""A model's request, as the release has it: its model, settings, prompt and tools."""

from collections.abc import Collection, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage, SystemMessage, ToolMessage, convert_to_messages
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.base import RunnableBindingBase
from langchain_core.tools import BaseTool
from langchain_core.tools import tool as as_tool

from backstay.core.checkpoints import StepCheckpoint
from backstay.core.errors import Refused
from backstay.core.model_messages import is_refusal
from backstay.core.models import model_that_answered, named_provider
from backstay.core.release import NamedModel, Release
from backstay.integrations.chats import serving
from backstay.integrations.chats.chat import LastStep, read_mark, written
from backstay.integrations.chats.prompts import Variables, served_prompt
from backstay.integrations.langchain import _private, switching
from backstay.integrations.langchain.hosted import function_name, hosted_name
from backstay.integrations.langchain.invocation import Thread, refuse_hosted, thread_of
from backstay.integrations.langchain.tools import guard
from backstay.manifest.decorated import decorated
from backstay.manifest.frameworks import behind
from backstay.runtime.invoking import Invoker
from backstay.runtime.model_builders import ModelBuilder

_ENTRY_POINTS = ("invoke", "ainvoke", "run", "arun")


def release_prompt(name: str = serving.PROMPT, /, **values: object) -> str:
    """Returns the release's prompt with its variables filled, for a node of a fenced graph.

    A system message that holds this text reaches the model as it is, so you can add to it.
    """
    chat = thread_of(None)
    text = chat.release.prompt(name, **values)
    chat.prompts[text] = (name, values)
    return text


class ServedModel(NamedTuple):
    """A release's model, for one of the agent's own."""

    runnable: Any
    settings: dict[str, Any]
    """The sampling that is no field of the model."""
    wanted: NamedModel
    asked: str
    """The name that its requests carry."""


class Step(NamedTuple):
    """One request to a model."""

    chat: Thread
    mark: StepCheckpoint
    model: ServedModel
    system: SystemMessage | None

    def stamp(self, message: AIMessage) -> None:
        """Writes on an answer under which release it was asked for."""
        message.response_metadata = message.response_metadata | written(self.mark)

    async def answered(self, io: Invoker, messages: Sequence[Any]) -> None:
        """Notes the calls that the model planned, and which model it was."""
        chat = self.chat
        for message in messages:
            if isinstance(message, AIMessage):
                self.stamp(message)
                chat.marks |= {call["id"]: self.mark for call in message.tool_calls}
                chat.plans |= {call["name"]: message for call in message.tool_calls}
                named = message.response_metadata.get("model_name") or message.response_metadata.get("model")
                if usage := message.usage_metadata:
                    cached = (usage.get("input_token_details") or {}).get("cache_read")
                    chat.used(named or self.model.asked, usage["input_tokens"], usage["output_tokens"], cached)
                await chat.answered_by(io, model_that_answered(self.model.asked, named))


class Server:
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
        self._served: dict[str, tuple[Any, Release, ServedModel]] = {}

    async def step(
        self, io: Invoker, config: RunnableConfig, own: Any, system: SystemMessage | None, messages: Sequence[Any]
    ) -> Step:
        """Prepares a request. The chat moves to the active release first, if its last plan went stale."""
        chat = thread_of(config)
        chat.accepted.update(self._unfenced)
        mark = await chat.step(io, partial(_last_step, messages))
        model = self._model(chat, _private.configured(own, config))
        for layer in switching.layers_of(model.runnable):
            if isinstance(layer, RunnableBindingBase):
                self.offered(chat, [each for each in layer.kwargs.get("tools") or () if isinstance(each, dict)])
        return Step(chat, mark, model, self._system(chat, config, system))

    def _model(self, chat: Thread, own: Any) -> ServedModel:
        release, name, models = chat.release, self._name, self._models
        for first in islice(switching.chat_models_in(own), 1):
            provider, own_name = switching.model_name(first)
            key = (type(first), own_name, name, getattr(models, "__code__", None))
            serving.attest_models(chat.worker, key, partial(self._builder, own, provider))
        if (known := self._served.get(release.id)) and known[0] is own and known[1] is release:
            return known[2]
        wanted = release.model_for(name)
        try:
            runnable, settings = switching.switched(own, wanted, models)
        except Exception as error:
            raise serving.cannot_build(release, error, name) from error
        served = ServedModel(
            runnable, settings, wanted, switching.model_name(next(switching.chat_models_in(runnable)))[1]
        )
        # A canary and the active release take turns, so the last two are kept.
        self._served = dict([*self._served.items()][-1:]) | {release.id: (own, release, served)}
        return served

    def _builder(self, own: Any, provider: str) -> ModelBuilder:
        # A stand-in, as in a test, is never swapped for a provider's model.
        needs_packages = not self._models and named_provider(f"{provider}/any")
        return ModelBuilder(
            None if self._name == serving.PROMPT else self._name,
            lambda model_id: switching.switched(own, NamedModel(model_id), self._models),
            switching.missing_providers() if needs_packages else {},
        )

    def _system(self, chat: Thread, config: RunnableConfig, own: SystemMessage | None) -> SystemMessage | None:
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

    def offered(self, chat: Thread, tools: Sequence[Any]) -> list[Any]:
        """Returns the tools as the release has them. Raises `Refused` for a write that could run with no fence."""
        refuse_hosted(chat, filter(None, map(hosted_name, tools)), self._unfenced)
        return [served for tool in tools if (served := self._offer(chat, tool)) is not None]

    def _offer(self, chat: Thread, tool: Any) -> Any:
        is_tool = isinstance(tool, BaseTool)
        name = tool.name if is_tool else function_name(tool) or ""
        if chat.is_write(name) and name not in self._unfenced:
            _refuse_unless_fenced(chat, name, tool)
        if isinstance(tool, dict | type):
            return tool
        offer = chat.offers.of(name, tool, behind)
        if offer is None or not any(offer):
            return None if offer is None else tool
        tool = tool if is_tool else as_tool(tool)
        changes = {
            "args_schema": offer.schema or tool.args_schema,
            "description": offer.description or tool.description,
        }
        return tool.model_copy(update=changes)


def _refuse_unless_fenced(chat: Thread, name: str, tool: Any) -> None:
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
        elif isinstance(message, AIMessage) and (mark := read_mark(message.response_metadata)):
            return mark, [(call["name"], call["args"]) for call in message.tool_calls if call["id"] in succeeded]
    return None
