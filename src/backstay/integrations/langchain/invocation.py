"""One invocation of a fenced graph: how the code that runs in it finds its chat, and which hosted tools it refuses."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tracers.context import register_configure_hook

from backstay.core.calls import StepCheckpoint
from backstay.core.errors import InvalidInput
from backstay.engine.operations import run_blocking
from backstay.integrations.chats import serving
from backstay.integrations.chats.chat import Chat
from backstay.integrations.chats.serving import hosted_in
from backstay.runtime.agent import Agent
from backstay.runtime.invoking import BLOCKING
from backstay.runtime.scope import current_scope, enter_scope
from backstay.runtime.session import RunSession

_FUNCTION_TYPES = ("function", "custom", "namespace", "object")
_NOT_HOSTED = ("tool_search", "bash_", "text_editor_", "memory_")
"""The types of a search that only finds functions, and of the tools that Anthropic defines but the agent runs."""
_FUNCTION_KEYS = {
    "parameters",
    "input_schema",
    "function_declarations",
    "functionDeclarations",
    "toolSpec",
    "cachePoint",
}
SCOPE_KEY = "__backstay"
"""Where a config carries the `GraphScope`, for a thread that is given the config but not the context."""


def hosted_name(tool: Any) -> str | None:
    """Returns the name of a provider's own tool, or None for any other."""
    if not isinstance(tool, dict) or _FUNCTION_KEYS & tool.keys():
        return None
    kind = str(tool.get("type", ""))
    if kind in _FUNCTION_TYPES or kind.startswith(_NOT_HOSTED) or (not kind and {"name", "title"} & tool.keys()):
        return None
    return str(tool.get("name") or kind or next(iter(tool), ""))


def function_name(tool: Any) -> str | None:
    """Returns the name of the function that a dict or a class describes."""
    if not isinstance(tool, dict):
        return getattr(tool, "__name__", None)
    inner = tool.get("function") or tool.get("toolSpec") or tool
    name: str | None = inner.get("name") or inner.get("title")
    return name


def hosted_in_request(serialized: Mapping[str, Any], parameters: Mapping[str, Any]) -> Iterator[str]:
    """Yields the hosted tools of a request, from its model's serialized form and its own parameters."""
    fields = (serialized or {}).get("kwargs") or {}
    for settings in (fields, fields.get("model_kwargs"), parameters, parameters.get("model_kwargs")):
        if isinstance(settings, Mapping):
            yield from filter(None, map(hosted_name, settings.get("tools") or ()))
            yield from hosted_in({**settings, "tools": None})


class GraphChat(Chat):
    """A chat on LangGraph."""

    plan_without_checkpoint: AIMessage | None = None
    """Only one answer may lack a checkpoint: the one from before Backstay was added."""
    is_answered = False
    """The invocation resumes with the answer to a pause, and not after a crash."""

    def __init__(self, connection: Agent | None, *args: Any, resumed: bool) -> None:
        super().__init__(connection, *args, resumed=resumed)
        self.connection = connection
        self.checkpoints: dict[str | None, StepCheckpoint] = {}
        """Each call's checkpoint by its id, for a node that is sent calls without their messages."""
        self.plans: dict[str, AIMessage] = {}
        """By tool, the latest answer that called it."""
        self.calls_by_hand: Counter[object] = Counter()
        self.in_tool_nodes: set[str] = set()
        """The tools that are known to be run by a `ToolNode`."""
        self.accepted: set[str] = set()
        """The names that a request may have among its hosted tools."""
        self.prompts: dict[str, tuple[str, dict[str, object]]] = {}
        """The name and the values of each text that `release_prompt` gave."""


class GraphScope(BaseCallbackHandler):
    """Where code runs: in a fenced graph, and perhaps inside one of its tools.

    As a callback it sees each model's request as it is about to leave, after all middleware.
    """

    raise_error = run_inline = True
    ignore_chain = ignore_llm = ignore_agent = ignore_retriever = ignore_retry = ignore_custom_event = True

    def __init__(self, chat: GraphChat, tool: str | None = None, node: str = "") -> None:
        self.chat = chat
        self.tool = tool
        self.node = node
        """The node that runs `tool`."""
        self.sub_agent: GraphChat | None = None

    def __call__(self) -> RunSession:
        return self.chat.session

    def current_chat(self) -> GraphChat:
        """Returns the chat of the models and tools that run here. Inside a tool, they are a sub-agent."""
        if self.tool is None:
            return self.chat
        if self.sub_agent is None:
            inner = GraphChat(self.chat.connection, self.chat.id, {}, resumed=self.chat.resumed)
            run_blocking(inner.open(BLOCKING))  # It joins the calling session, with no I/O.
            inner.in_tool_nodes = self.chat.in_tool_nodes
            self.sub_agent = inner
        return self.sub_agent

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Makes this the scope of the code inside the block."""
        token = _SCOPE.set(self)
        leave = None if self.tool else enter_scope(self)
        try:
            yield
        finally:
            if leave:
                leave()
            _SCOPE.reset(token)

    def on_chat_model_start(self, serialized: dict[str, Any], messages: Any, **details: Any) -> None:
        """Refuses a request that has a hosted tool which the agent has not accepted."""
        if self.tool is None:  # What a tool does is covered by its own call.
            hosted = hosted_in_request(serialized, details.get("invocation_params") or {})
            refuse_hosted(self.chat, hosted, ())


_SCOPE: ContextVar[GraphScope | None] = ContextVar("backstay_langchain", default=None)
register_configure_hook(_SCOPE, inheritable=False)


def refuse_hosted(chat: GraphChat, names: Iterator[str], unfenced: Collection[str]) -> None:
    """Raises `Refused` for a hosted tool that the agent has not accepted."""
    serving.refuse_unfenced((name for name in names if name not in chat.accepted), unfenced)


def graph_scope(config: RunnableConfig | None) -> GraphScope | None:
    """Returns where the calling code runs, or None outside a fenced graph."""
    run_scope = current_scope()
    if scope := _SCOPE.get():
        # Inside a call that the adapter didn't send, such as a decorated function's, nothing is the graph's.
        return None if run_scope and run_scope.inside and scope.tool is None else scope
    if run_scope:
        return run_scope.session if isinstance(run_scope.session, GraphScope) else None
    carried: GraphScope | None = (config or {}).get("configurable", {}).get(SCOPE_KEY)
    return carried


def chat_of(config: RunnableConfig | None) -> GraphChat:
    """Returns the chat that a model's request belongs to."""
    scope = graph_scope(config) or _SCOPE.get()
    if scope is None:
        raise InvalidInput("this graph is run without its fence", hint="Run the graph that fence(graph) returns.")
    return scope.current_chat()
