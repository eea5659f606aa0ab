"""Fences a compiled graph: each invocation enters a run, and answers to its pauses go to the ledger."""

from collections.abc import AsyncIterator, Collection, Iterator, Mapping, Sequence
from contextlib import aclosing, closing
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar, cast

from langchain_core.messages import HumanMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.utils.utils import LC_AUTO_PREFIX
from langgraph.callbacks import GraphCallbackHandler
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.types import Command, StateSnapshot

from backstay.core.errors import InvalidInput
from backstay.engine.current import SENDING
from backstay.engine.operations import run_blocking
from backstay.integrations.chats.chat import MESSAGE, METADATA_KEY, TENANT, Chat, ToolCall
from backstay.integrations.langchain import _private
from backstay.integrations.langchain.invocation import SCOPE_KEY, GraphChat, GraphScope
from backstay.integrations.langchain.tools import fence_tools
from backstay.runtime.agent import Agent
from backstay.runtime.invoking import ASYNC, BLOCKING, Invoker
from backstay.runtime.scope import follow_threads

Graph = TypeVar("Graph", bound=Pregel[Any, Any, Any, Any])
_ANSWERS = {"approve": True, "reject": False}
_END = object()


class _Options(NamedTuple):
    connection: Agent | None
    unfenced: Collection[str]
    in_tool_nodes: Collection[str]


def fence(graph: Graph, *, connection: Agent | None = None, unfenced: Collection[str] = ()) -> Graph:
    """Returns the graph, with each tool that runs in it behind the fence. A thread is a run.

    `unfenced` names the providers' own tools that any model in the graph may use.
    """
    if not isinstance(graph, Pregel):
        raise InvalidInput("fence takes a compiled graph", hint="Write fence(builder.compile()).")
    fence_tools()
    follow_threads()
    options = _Options(connection, unfenced, [name for node in tool_nodes(graph) for name in node.tools_by_name])
    bases = (type(graph),) if is_fenced(graph) else (_FencedGraph, type(graph))
    # The options are on the class, because that is all that a copy of a graph keeps of us.
    fenced: Graph = object.__new__(type(type(graph).__name__, bases, {"backstay": options}))
    vars(fenced).update(vars(graph.copy()))
    return fenced


def is_fenced(graph: object) -> bool:
    """Whether `fence` made this graph."""
    return isinstance(graph, _FencedGraph)


def tool_nodes(graph: Any) -> Iterator[ToolNode]:
    """Yields the tool nodes that can be found in advance, which may not be all."""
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


class _PauseListener(GraphCallbackHandler):
    """Tells the chat when the graph is interrupted."""

    run_inline = True
    # A graph's own events are all that it wants.
    ignore_chain = ignore_llm = ignore_chat_model = ignore_agent = True

    def __init__(self, chat: Chat) -> None:
        self._chat = chat

    def on_interrupt(self, event: Any) -> None:
        self._chat.paused = True


class _FencedGraph:
    """Wraps `stream` and `astream`, which every way of running a graph goes through."""

    config: RunnableConfig | None
    backstay: _Options

    def stream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Iterator[Any]:
        graph = cast(Any, super())
        chat = self._chat(input, config)
        if chat is None:
            yield from graph.stream(input, config, **options)
            return
        scope, error = GraphScope(chat), None
        try:
            run_blocking(chat.open(BLOCKING))
            if chat.is_answered:
                input = run_blocking(_pass_answers_on(BLOCKING, chat, input, graph.get_state(config)))
            with closing(graph.stream(input, _config_with(config, scope), **options)) as chunks:
                while True:
                    # Entered for each chunk, since the caller's own code runs between them.
                    with scope.entered():
                        if (chunk := next(chunks, _END)) is _END:
                            break
                    yield chunk
        except BaseException as raised:
            error = raised
            raise
        finally:
            run_blocking(chat.close(BLOCKING, error))

    async def astream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> AsyncIterator[Any]:
        graph = cast(Any, super())
        chat = self._chat(input, config)
        if chat is None:
            async with aclosing(graph.astream(input, config, **options)) as chunks:
                async for chunk in chunks:
                    yield chunk
            return
        scope, error = GraphScope(chat), None
        try:
            await chat.open(ASYNC)
            if chat.is_answered:
                input = await _pass_answers_on(ASYNC, chat, input, await graph.aget_state(config))
            async with aclosing(graph.astream(input, _config_with(config, scope), **options)) as chunks:
                while True:
                    with scope.entered():
                        if (chunk := await anext(chunks, _END)) is _END:
                            break
                    yield chunk
            if chat.paused:
                # A ToolNode that is interrupted abandons its other calls, which would leave their effects unknown.
                await chat.wait_for_calls(ASYNC)
        except BaseException as raised:
            error = raised
            raise
        finally:
            await chat.close(ASYNC, error)

    def _chat(self, input: Any, config: RunnableConfig | None) -> GraphChat | None:
        """Returns a new chat, or None for a subgraph, which shares its parent's."""
        merged = _private.ensure_config(self.config, config)
        settings = merged["configurable"]
        parent: GraphScope | None = settings.get(SCOPE_KEY) if SENDING.get() is None else None
        if parent:
            chat = parent.chat
        elif SENDING.get() is None and _private.is_in_node(merged):
            raise InvalidInput("a fenced graph runs inside one that is not", hint="Fence the outermost graph.")
        else:
            labels = {
                TENANT: settings.get(TENANT) or merged["metadata"].get(TENANT),
                # Not from the metadata, which an agent inside a tool inherits for every message that it is sent.
                MESSAGE: settings.get(MESSAGE) or _message_id(input),
            }
            resumed = input is None or isinstance(input, Command)
            chat = GraphChat(self.backstay.connection, settings.get("thread_id"), labels, resumed=resumed)
            chat.is_answered = _is_answer(input)
        chat.accepted.update(self.backstay.unfenced)
        chat.in_tool_nodes.update(self.backstay.in_tool_nodes)
        return None if parent else chat


def _messages_in(input: Any) -> Sequence[Any]:
    """Returns the messages of a graph's input, which is a list of them or has them as an item or an attribute."""
    if isinstance(input, list):
        return input
    messages = input.get("messages", []) if isinstance(input, dict) else getattr(input, "messages", [])
    return messages if isinstance(messages, list | tuple) else [messages]


def _is_answer(input: Any) -> bool:
    return isinstance(input, Command) and input.resume is not None


def _message_id(input: Any) -> tuple[str, Any] | None:
    """Returns the id that the caller gave the user's message, with its content, since an edit keeps the id.

    An id that LangChain made up proves nothing: a scheduled job may send the same object every night.
    """
    match _messages_in(input):
        case [*_, HumanMessage(id=str(given)) as message] if not given.startswith(LC_AUTO_PREFIX):
            return given, message.content
        case [*_, {"id": str(given), "content": content} as fields] if _is_from_the_user(fields):
            return given, content
    return None


def _is_from_the_user(message: Mapping[str, Any]) -> bool:
    return message.get("role", message.get("type")) in ("user", "human")


def _config_with(config: RunnableConfig | None, scope: GraphScope) -> RunnableConfig:
    return _private.merge_configs(
        config, {"configurable": {SCOPE_KEY: scope}, "callbacks": [_PauseListener(scope.chat)]}
    )


async def _pass_answers_on(io: Invoker, chat: Chat, command: Command[Any], state: StateSnapshot) -> Command[Any] | None:
    """Gives each answer to the intent that the approver was shown, and leaves the graph those that are its own."""
    waiting = {pause.id: pause.value for task in state.tasks if not task.result for pause in task.interrupts}
    ours = {pause: notice for pause, notice in waiting.items() if isinstance(notice, dict) and METADATA_KEY in notice}
    resume = command.resume
    by_id = isinstance(resume, dict) and bool(resume.keys() & waiting.keys())
    if not ours or (len(waiting) > 1 and not by_id):
        return command  # LangGraph refuses one answer to several pauses.
    answers = dict(resume) if by_id and resume else dict.fromkeys(ours, resume)
    for pause, notice in ours.items():
        approved, reason = _decision(answers.pop(pause, None))
        if approved is not None:
            call = ToolCall("", notice["tool"], notice["args"], None)
            await chat.decide(io, notice[METADATA_KEY], call, approved=approved, reason=reason)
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
