"""A `ToolNode`'s calls, through the fence."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage, message_to_dict, messages_from_dict
from langchain_core.tools import BaseTool, ToolException
from langchain_core.utils.function_calling import convert_to_openai_function
from langgraph.errors import GraphBubbleUp
from langgraph.prebuilt import ToolNode
from langgraph.prebuilt.tool_node import ToolCallRequest, msg_content_output
from langgraph.types import Command, interrupt
from pydantic import ValidationError

from backstay.core.calls import Outcome, Result
from backstay.core.errors import Failed, InvalidInput
from backstay.core.marks import Mark
from backstay.core.release import Schema
from backstay.engine.io import run_blocking
from backstay.integrations.chats.chat import Chat, Paused, ToolCall, pause_notice, read_mark
from backstay.integrations.chats.serving import LiveTool, with_defaults
from backstay.integrations.chats.waiting import invoker
from backstay.manifest.frameworks import behind
from backstay.manifest.functions import is_async
from backstay.runtime.dispatch import Sender
from backstay.runtime.invoking import BLOCKING, Invoker

CHAT = "__backstay"


class Thread(Chat):
    unmarked: AIMessage | None = None
    """The one plan that may be from before Backstay was added."""

    def __init__(self, *args: Any, resumed: bool) -> None:
        super().__init__(*args, resumed=resumed)
        self.marks: dict[str | None, Mark] = {}
        """By call id, for a node that is sent calls without their messages."""


def thread_of(config: Any) -> Thread:
    chat: Thread | None = config.get("configurable", {}).get(CHAT)
    if chat is None:
        raise InvalidInput("this graph is run without its fence", hint="Run the graph that fence(graph) returns.")
    return chat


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
            attempt = _Attempt(request, handler, key)
            return run_blocking(attempt.through_the_fence(BLOCKING, Sender(lambda **_: attempt.run(), False)))

        return outer(request, fenced) if outer else fenced(request)

    async def awrap(request: ToolCallRequest, handler: Any) -> Any:
        async def fenced(request: ToolCallRequest) -> Any:
            attempt = _Attempt(request, handler, key)
            return await attempt.through_the_fence(
                invoker(in_thread=attempt.blocks), Sender(lambda **_: attempt.arun(), True)
            )

        return await (async_outer(request, fenced) if async_outer else fenced(request))

    wrap.is_fence = True  # type: ignore[attr-defined]
    node._wrap_tool_call = wrap
    if async_outer or not outer:
        node._awrap_tool_call = awrap


class _Watched:
    """A tool that keeps what it raised, which a `ToolNode` may turn into mere text."""

    error: Exception | None = None

    def __init__(self, tool: Any) -> None:
        self._tool = tool

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tool, name)

    def invoke(self, call: Any, config: Any) -> Any:
        try:
            return self._tool.invoke(call, config)
        except Exception as error:
            self._keep(call, error)

    async def ainvoke(self, call: Any, config: Any) -> Any:
        try:
            return await self._tool.ainvoke(call, config)
        except Exception as error:
            self._keep(call, error)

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
    def __init__(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any], messages_key: str) -> None:
        self._request = request
        self._handler = handler
        self._messages_key = messages_key
        self._chat = thread_of(request.runtime.config)
        self._name, self._id = request.tool_call["name"], request.tool_call["id"]
        self._function = behind(request.tool)
        self._answer: Any = None
        self._pause: GraphBubbleUp | None = None

    @property
    def blocks(self) -> bool:
        runs_async = getattr(self._request.tool, "coroutine", None) or not self._function or is_async(self._function)
        return not runs_async and self._chat.is_write(self._name)

    async def through_the_fence(self, io: Invoker, sender: Sender) -> Any:
        tool, chat = self._request.tool, self._chat
        mark = chat.marks.get(self._id) or self._saved_mark()
        live = None if tool is None else LiveTool(self._function, partial(schema_of, tool))
        call = ToolCall(self._id or "", self._name, self._request.tool_call["args"], mark, live)
        result = await chat.call(io, call, sender) if mark else Result(Outcome.STALE, None)
        if self._pause:
            raise self._pause
        while result.outcome == Outcome.AWAITING_APPROVAL:
            # An answer to this pause never gets here: it goes to the ledger before the graph runs.
            interrupt(pause_notice(result, call))
        if result.outcome != Outcome.SUCCEEDED:
            return ToolMessage(chat.tell(result), tool_call_id=self._id, name=self._name, status="error")
        return self._replay(result.receipt) if self._answer is None else self._answer

    def _saved_mark(self) -> Mark | None:
        state, key, chat = self._request.state, self._messages_key, self._chat
        messages = state if isinstance(state, list) else state.get(key) if isinstance(state, dict) else None
        plans = (each for each in reversed(messages or getattr(state, key, ())) if isinstance(each, AIMessage))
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

    def run(self) -> Any:
        request, tool = self._cleared()
        try:
            return self._receipt(self._handler(request), tool)
        except Exception as error:
            self._raise(tool.error or error)

    async def arun(self) -> Any:
        request, tool = self._cleared()
        try:
            return self._receipt(await self._handler(request), tool)
        except Exception as error:
            self._raise(tool.error or error)

    def _cleared(self) -> tuple[ToolCallRequest, Any]:
        if self._request.tool is None:
            raise Failed(f"the agent has no tool {self._name}")
        call = self._request.tool_call.copy()
        call["args"] = with_defaults(self._chat.release.spec.tools[self._name], call["args"])
        tool: Any = _Watched(self._request.tool)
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
        if not isinstance(answer, ToolMessage):
            return {"$graph": _as_data(answer)}
        content = _as_returned(answer.content)
        return content if answer.artifact is None else {"$content": content, "$artifact": answer.artifact}

    def _replay(self, receipt: Any) -> Any:
        artifact = None
        match receipt:
            case {"$graph": data}:
                return _from_data(data, self._id)
            case {"$content": content, "$artifact": artifact}:
                receipt = content
        shown: Any = msg_content_output(receipt)
        return ToolMessage(shown, artifact=artifact, tool_call_id=self._id, name=self._name)


def _as_returned(content: Any) -> Any:
    """LangChain has turned a tool's dict or list into text. A compensator wants it back."""
    if isinstance(content, str) and content.startswith(("{", "[")):
        try:
            value = json.loads(content)
        except (ValueError, RecursionError):
            return content
        if msg_content_output(value) == content:
            return value
    return content


def _as_data(value: Any) -> Any:
    match value:
        case Command():
            return {"$command": _as_data({"graph": value.graph, "update": value.update, "goto": value.goto})}
        case BaseMessage():
            return {"$message": message_to_dict(value)}
        case dict():
            return {key: _as_data(inner) for key, inner in value.items()}
        case list() | tuple():
            return [_as_data(inner) for inner in value]
    return value


def _from_data(value: Any, call_id: str | None) -> Any:
    match value:
        case {"$command": fields}:
            return Command(**_from_data(fields, call_id))
        case {"$message": data}:
            [message] = messages_from_dict([data])
            answers = isinstance(message, ToolMessage)
            return message.model_copy(update={"tool_call_id": call_id, "id": None}) if answers else message
        case dict():
            return {key: _from_data(inner, call_id) for key, inner in value.items()}
        case list():
            return [_from_data(inner, call_id) for inner in value]
    return value
