"""A tool's answer as a receipt, and back again for a replay."""

import json
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import WRAPPER_UPDATES, lru_cache, wraps
from typing import Any

from langchain_core.messages import BaseMessage, ToolMessage, message_to_dict, messages_from_dict
from langchain_core.tools import BaseTool, StructuredTool, Tool
from langgraph.prebuilt.tool_node import msg_content_output
from langgraph.types import Command

from backstay.core.receipts import split_text, with_floats, with_text
from backstay.manifest.functions import is_async
from backstay.manifest.tool_types import ToolTypes


class FunctionRecord:
    """What the function of a `recording` tool did."""

    def __init__(self) -> None:
        self.has_begun = False
        self.returned: list[Any] = []
        self.error: Exception | None = None


RECORD: ContextVar[FunctionRecord] = ContextVar("backstay_record")


def recording(tool: BaseTool) -> BaseTool:
    """Returns a copy of the tool that notes what its function returns, of which LangChain keeps only `str()`."""
    names = ("func", "coroutine") if type(tool) in (StructuredTool, Tool) else ("_run", "_arun")
    functions = {name: function for name in names if isinstance(function := getattr(tool, name), Hashable) and function}
    recorded = {name: _recorded(function) for name, function in functions.items()}
    # Invalid arguments must raise, since they show that nothing was done.
    return tool.model_copy(update={**recorded, "handle_validation_error": False})


@contextmanager
def _noted() -> Iterator[list[Any]]:
    record = RECORD.get()
    record.has_begun = True
    try:
        yield record.returned
    except Exception as error:
        record.error = error
        raise


@lru_cache(maxsize=1024)
def _recorded(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function, updated=() if isinstance(function, type) else WRAPPER_UPDATES)
    def call(*args: Any, **kwargs: Any) -> Any:
        with _noted() as returned:
            returned.append(value := function(*args, **kwargs))
        return value

    @wraps(function)
    async def acall(*args: Any, **kwargs: Any) -> Any:
        with _noted() as returned:
            returned.append(value := await function(*args, **kwargs))
        return value

    return acall if is_async(function) else call


def receipt_of(answer: Any, returned: Any, *, is_bare: bool) -> Any:
    """Returns what the ledger keeps of a tool's answer, given what its function returned, if that is known.

    An answer is bare if the tool was called with no call id, and so gave its value and not a message.
    """
    if is_bare and not isinstance(answer, Command | BaseMessage):
        return answer
    if not isinstance(answer, ToolMessage):
        return {"$graph": _as_data(answer)}
    content = _as_returned(answer.content)
    # A tuple is a content with its artifact.
    is_object = not isinstance(returned, str | float | int | tuple | BaseMessage | None)
    if is_object and isinstance(content, str):
        return with_text(returned, content)
    return content if answer.artifact is None else {"$content": content, "$artifact": answer.artifact}


def answer_from(receipt: Any, tool: str, call_id: str | None, types: ToolTypes) -> Any:
    """Rebuilds the answer that a receipt was made from."""
    artifact = None
    match receipt:
        case {"$graph": data}:
            return _from_data(data, call_id)
        case {"$content": content, "$artifact": artifact}:
            receipt, artifact = content, types.restored([content, artifact])[1]
    data, text = split_text(receipt)
    shown: Any = msg_content_output(with_floats(data)) if text is None else text
    return ToolMessage(shown, artifact=artifact, tool_call_id=call_id, name=tool)


def _as_returned(content: Any) -> Any:
    """Returns the dict or list that LangChain turned into text, since a compensator needs the data."""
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
