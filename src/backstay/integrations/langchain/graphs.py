"""A graph whose every invocation holds a run."""

from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import aclosing, closing
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar, cast

from langchain_core.messages import HumanMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.utils.utils import LC_AUTO_PREFIX
from langgraph._internal._config import ensure_config, merge_configs
from langgraph.callbacks import GraphCallbackHandler
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.types import Command, StateSnapshot

from backstay.core.errors import InvalidInput
from backstay.engine.current import SENDING
from backstay.engine.io import run_blocking
from backstay.integrations.chats.chat import KEY, MESSAGE, TENANT, Chat, ToolCall
from backstay.integrations.langchain.tools import CHAT, Thread, fence_node, messages_in
from backstay.integrations.langchain.untraced import untrace
from backstay.runtime.agent import Agent
from backstay.runtime.invoking import ASYNC, BLOCKING, Invoker

Graph = TypeVar("Graph", bound=Pregel[Any, Any, Any, Any])
_CONNECTION = "__backstay_connection"
_ANSWERS = {"approve": True, "reject": False}


def fence(graph: Graph, *, connection: Agent | None = None) -> Graph:
    """The graph, with each `ToolNode` in it behind the fence. A thread is a run."""
    nodes = list(tool_nodes(graph))
    if not nodes:
        raise InvalidInput(
            "the graph has no ToolNode, so Backstay would fence none of its tools",
            hint="Add a ToolNode as a node of its own, or call the tools with run.call(...).",
        )
    for node in nodes:
        fence_node(node)
    untrace(graph)
    fenced: Graph = object.__new__(_holding(type(graph)))
    vars(fenced).update(vars(graph.with_config(configurable={_CONNECTION: connection})))
    return fenced


def is_fenced(graph: object) -> bool:
    return isinstance(graph, _Holding)


def tool_nodes(graph: Any) -> Iterator[ToolNode]:
    for node in getattr(graph, "nodes", {}).values():
        if tools := _tool_node(node.bound):
            yield tools
        for subgraph in node.subgraphs:
            yield from tool_nodes(subgraph)


def _tool_node(runnable: Any) -> ToolNode | None:
    """Looks through `with_fallbacks`, `with_retry` and `with_config`."""
    if runnable is None or isinstance(runnable, ToolNode):
        return runnable
    return _tool_node(getattr(runnable, "runnable", None) or getattr(runnable, "bound", None))


class _Pauses(GraphCallbackHandler):
    run_inline = True
    # A graph's own events are all that it wants.
    ignore_chain = ignore_llm = ignore_chat_model = ignore_agent = True

    def __init__(self, chat: Chat) -> None:
        self._chat = chat

    def on_interrupt(self, event: Any) -> None:
        self._chat.paused = True


class _Holding:
    """Every way of running a graph goes through `stream` or `astream`."""

    config: RunnableConfig | None
    checkpointer: Any

    def stream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Iterator[Any]:
        graph = cast(Any, super())
        chat = self._chat(input, config)
        if chat is None:
            yield from graph.stream(input, config, **options)
            return
        error = None
        try:
            run_blocking(chat.open(BLOCKING))
            if _is_answer(input):
                input = run_blocking(_pass_answers_on(BLOCKING, chat, input, graph.get_state(config)))
            with closing(graph.stream(input, _carrying(config, chat), **options)) as chunks:
                yield from chunks
        except BaseException as raised:
            error = raised
            raise
        finally:
            run_blocking(chat.close(BLOCKING, error))

    async def astream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> AsyncIterator[Any]:
        graph = cast(Any, super())
        chat, error = self._chat(input, config), None
        try:
            if chat:
                await chat.open(ASYNC)
                if _is_answer(input):
                    input = await _pass_answers_on(ASYNC, chat, input, await graph.aget_state(config))
                config = _carrying(config, chat)
            async with aclosing(graph.astream(input, config, **options)) as chunks:
                async for chunk in chunks:
                    yield chunk
        except BaseException as raised:
            error = raised
            raise
        finally:
            if chat:
                await chat.close(ASYNC, error)

    def _chat(self, input: Any, config: RunnableConfig | None) -> Thread | None:
        """None for a subgraph, which shares its parent's."""
        merged = ensure_config(self.config, config)
        settings = merged["configurable"]
        if SENDING.get() is None:
            if CHAT in settings:
                return None
            if "__pregel_task_id" in settings:
                raise InvalidInput("a fenced graph runs inside one that is not", hint="Fence the outermost graph.")
        labels = {
            TENANT: settings.get(TENANT) or merged["metadata"].get(TENANT),
            # Not from the metadata, which an agent inside a tool inherits for every message that it is sent.
            MESSAGE: settings.get(MESSAGE) or _message_id(input),
        }
        resumed = input is None or isinstance(input, Command)
        return Thread(settings.get(_CONNECTION), settings.get("thread_id"), labels, resumed=resumed)


def _is_answer(input: Any) -> bool:
    return isinstance(input, Command) and input.resume is not None


def _message_id(input: Any) -> tuple[str, Any] | None:
    """The id that the caller gave the user's message, with its content, since an edited message keeps its id.

    One that LangChain made up proves nothing: a scheduled job may send the same object every night.
    """
    match messages_in(input, "messages"):
        case [*_, HumanMessage(id=str(given)) as message] if not given.startswith(LC_AUTO_PREFIX):
            return given, message.content
        case [*_, {"id": str(given), "content": content} as fields] if _is_from_the_user(fields):
            return given, content
    return None


def _is_from_the_user(message: Mapping[str, Any]) -> bool:
    return message.get("role", message.get("type")) in ("user", "human")


@cache
def _holding(kind: type) -> Any:
    return kind if issubclass(kind, _Holding) else type(kind.__name__, (_Holding, kind), {})


def _carrying(config: RunnableConfig | None, chat: Chat) -> RunnableConfig:
    return merge_configs(config, {"configurable": {CHAT: chat}, "callbacks": [_Pauses(chat)]})


async def _pass_answers_on(io: Invoker, chat: Chat, command: Command[Any], state: StateSnapshot) -> Command[Any] | None:
    """Gives each answer to the intent that the approver was shown, and leaves the graph those that are its own."""
    waiting = {pause.id: pause.value for task in state.tasks if task.result is None for pause in task.interrupts}
    ours = {pause: notice for pause, notice in waiting.items() if isinstance(notice, dict) and KEY in notice}
    resume = command.resume
    by_id = isinstance(resume, dict) and bool(resume.keys() & waiting.keys())
    if not ours or (len(waiting) > 1 and not by_id):
        return command  # LangGraph refuses one answer to several pauses.
    answers = dict(resume) if by_id and resume else dict.fromkeys(ours, resume)
    for pause, notice in ours.items():
        approved, reason = _decision(answers.pop(pause, None))
        if approved is not None:
            call = ToolCall("", notice["tool"], notice["args"], None)
            await chat.decide(io, notice[KEY], call, approved=approved, reason=reason)
    rest = replace(command, resume=answers or None)
    return rest if rest.resume or rest.update or rest.goto else None


def _decision(answer: Any) -> tuple[bool | None, str]:
    match answer:
        case bool():
            return answer, ""
        case str():
            return _ANSWERS.get(answer), ""
        case {"decisions": [decision]}:
            return _decision(decision)
        case {"type": str(kind)}:
            return _ANSWERS.get(kind), str(answer.get("message") or "")
    return None, ""
