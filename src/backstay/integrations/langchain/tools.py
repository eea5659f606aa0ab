"""A `ToolNode`'s calls, through the fence."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import BaseTool, ToolException
from langchain_core.utils.function_calling import convert_to_openai_function
from langgraph.errors import GraphBubbleUp
from langgraph.prebuilt import ToolNode
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import interrupt
from pydantic import ValidationError

from backstay.core.calls import Outcome, RefusalCode, Result
from backstay.core.checkpoints import StepCheckpoint
from backstay.core.errors import Failed, InvalidInput, Paused
from backstay.core.keys import Contexts
from backstay.core.release import Schema
from backstay.engine.io import run_blocking
from backstay.integrations.chats.chat import Chat, ToolCall, pause_notice, read_mark
from backstay.integrations.chats.serving import LiveTool
from backstay.integrations.langchain.receipts import RETURNED, answer_from, receipt_of, recording
from backstay.manifest.frameworks import behind
from backstay.runtime.dispatch import Sender
from backstay.runtime.invoking import ASYNC, BLOCKING

CHAT = "__backstay"
_UNMARKED = Result(Outcome.STALE, None, code=RefusalCode.SUPERSEDED)
"""For a plan from before Backstay was added, which the model has to make again."""


class Thread(Chat):
    unmarked: AIMessage | None = None
    """The one plan that may be from before Backstay was added."""

    def __init__(self, *args: Any, resumed: bool) -> None:
        super().__init__(*args, resumed=resumed)
        self.marks: dict[str | None, StepCheckpoint] = {}
        """By call id, for a node that is sent calls without their messages."""


def thread_of(config: Any) -> Thread:
    chat: Thread | None = config.get("configurable", {}).get(CHAT)
    if chat is None:
        raise InvalidInput("this graph is run without its fence", hint="Run the graph that fence(graph) returns.")
    return chat


def messages_in(state: Any, key: str) -> Sequence[Any]:
    """Of a graph's state or input, which is a list of messages or has them as an item or an attribute."""
    if isinstance(state, list):
        return state
    messages = state.get(key, []) if isinstance(state, dict) else getattr(state, key, [])
    return messages if isinstance(messages, list | tuple) else [messages]


def schema_of(tool: BaseTool) -> Schema:
    schema: Schema = convert_to_openai_function(tool).get("parameters", {"type": "object"})
    return schema


def fence_node(node: ToolNode) -> None:
    """The fence goes inside every other wrapper, so that it sees the arguments that are really sent."""
    if getattr(node._wrap_tool_call, "is_fence", False):
        return
    outer, async_outer, key = node._wrap_tool_call, node._awrap_tool_call, node._messages_key

    def wrap(request: ToolCallRequest, handler: Any) -> Any:
        def fenced(request: ToolCallRequest) -> Any:
            return _Attempt(request, handler, key).make()

        return outer(request, fenced) if outer else fenced(request)

    async def awrap(request: ToolCallRequest, handler: Any) -> Any:
        async def fenced(request: ToolCallRequest) -> Any:
            return await _Attempt(request, handler, key).amake()

        return await (async_outer(request, fenced) if async_outer else fenced(request))

    wrap.is_fence = True  # type: ignore[attr-defined]
    node._wrap_tool_call = wrap
    if async_outer or not outer:
        node._awrap_tool_call = awrap


class _Watched:
    """A tool that keeps what it raised and what a write returned, which LangChain may turn into mere text."""

    error: Exception | None = None

    def __init__(self, tool: Any, is_write: bool) -> None:
        self._tool = recording(tool) if is_write else tool
        self.returned: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tool, name)

    def invoke(self, call: Any, config: Any) -> Any:
        token = RETURNED.set(self.returned)
        try:
            return self._tool.invoke(call, config)
        except Exception as error:
            self._keep(call, error)
        finally:
            RETURNED.reset(token)

    async def ainvoke(self, call: Any, config: Any) -> Any:
        token = RETURNED.set(self.returned)
        try:
            return await self._tool.ainvoke(call, config)
        except Exception as error:
            self._keep(call, error)
        finally:
            RETURNED.reset(token)

    def _keep(self, call: Any, error: Exception) -> NoReturn:
        self.error = error
        if isinstance(error, ValidationError):
            # The tool's own code may have raised it, over the provider's answer.
            try:
                self._tool._parse_input(call["args"], call["id"])
            except ValidationError as invalid:
                self.error = Failed(f"invalid arguments: {invalid.json(include_input=False, include_url=False)}")
        raise error


class _Attempt:
    """One call, from the node's request to the message that answers it."""

    def __init__(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any], messages_key: str) -> None:
        self._request = request
        self._handler = handler
        self._messages_key = messages_key
        self._chat = thread_of(request.runtime.config)
        self._name, self._id = request.tool_call["name"], request.tool_call["id"]
        self._answer: Any = None
        self._pause: GraphBubbleUp | None = None
        tool, chat = request.tool, self._chat
        live = None if tool is None else LiveTool(behind(tool), partial(schema_of, tool))
        mark = chat.marks.get(self._id) or self._saved_mark()
        runtime = request.runtime
        context = Contexts((runtime.context, runtime.config.get("configurable"), request.state))
        self._call = ToolCall(self._id or "", self._name, request.tool_call["args"], mark, live, context=context)

    def make(self) -> Any:
        if self._call.mark is None:
            return self._reply(_UNMARKED)
        return self._reply(run_blocking(self._chat.call(BLOCKING, self._call, Sender(self._run, is_async=False))))

    async def amake(self) -> Any:
        if self._call.mark is None:
            return self._reply(_UNMARKED)
        has_coroutine = getattr(self._request.tool, "coroutine", None) is not None
        result = await self._chat.acall(self._call, self._arun, in_thread=not has_coroutine)
        if self._pause or result.outcome == Outcome.AWAITING_APPROVAL:
            # A ToolNode that is interrupted abandons its other calls, which would leave their effects unknown.
            await self._chat.let_calls_end(ASYNC)
        return self._reply(result)

    def _reply(self, result: Result) -> Any:
        if self._pause:
            raise self._pause
        while result.outcome == Outcome.AWAITING_APPROVAL:
            # An answer to this pause never gets here: it goes to the ledger before the graph runs.
            interrupt(pause_notice(result, self._call))
        if result.outcome != Outcome.SUCCEEDED and not result.returned:
            return ToolMessage(self._chat.tell(result), tool_call_id=self._id, name=self._name, status="error")
        shown = self._chat.worker.served(self._chat.release.id).secrets.for_model(result.receipt)
        is_whole = self._answer is not None and shown is result.receipt
        return (
            self._answer
            if is_whole
            else answer_from(shown, self._name, self._id, self._chat.session.types_of(self._name))
        )

    def _saved_mark(self) -> StepCheckpoint | None:
        """The mark on the message that planned this call, in an earlier invocation."""
        chat, messages = self._chat, messages_in(self._request.state, self._messages_key)
        plans = (each for each in reversed(messages) if isinstance(each, AIMessage))
        plan = next((each for each in plans if any(call["id"] == self._id for call in each.tool_calls)), None)
        mark = read_mark(plan and plan.response_metadata)
        if mark is None:
            if not (plan and chat.resumed) or (chat.unmarked and chat.unmarked != plan):
                raise InvalidInput(
                    f"nothing says under which release the call of {self._name} was planned",
                    hint="Pass middleware=[Backstay()] to create_agent, or call the model through serve(model).",
                )
            chat.unmarked = plan
        return mark

    def _run(self, /, **_: Any) -> Any:
        request, tool = self._cleared()
        try:
            return self._receipt(self._handler(request), tool)
        except Exception as error:
            self._raise(tool.error or error)

    async def _arun(self) -> Any:
        request, tool = self._cleared()
        try:
            return self._receipt(await self._handler(request), tool)
        except Exception as error:
            self._raise(tool.error or error)

    def _cleared(self) -> tuple[ToolCallRequest, Any]:
        if self._request.tool is None:
            raise Failed(f"the agent has no tool {self._name}")
        call = self._request.tool_call.copy()
        call["args"] = self._chat.arguments_to_send(self._call)
        tool: Any = _Watched(self._request.tool, self._chat.is_write(self._name))
        return self._request.override(tool_call=call, tool=tool), tool

    def _raise(self, error: Exception) -> NoReturn:
        if isinstance(error, GraphBubbleUp):
            self._pause = error
            raise Paused("the tool paused its graph") from error
        raise self._chat.meant_for_the_model(self._name, error) if isinstance(error, ToolException) else error

    def _receipt(self, answer: Any, tool: _Watched) -> Any:
        if tool.error or (isinstance(answer, ToolMessage) and answer.status == "error"):
            raise tool.error or ToolException(answer.text)
        self._answer = answer
        return receipt_of(answer, tool.returned[-1] if tool.returned else None)
