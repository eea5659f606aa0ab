"""A tool's answer as a receipt, and back again for a replay."""

import json
from typing import Any

from langchain_core.messages import BaseMessage, ToolMessage, message_to_dict, messages_from_dict
from langgraph.prebuilt.tool_node import msg_content_output
from langgraph.types import Command


def receipt_of(answer: Any) -> Any:
    if not isinstance(answer, ToolMessage):
        return {"$graph": _as_data(answer)}
    content = _as_returned(answer.content)
    return content if answer.artifact is None else {"$content": content, "$artifact": answer.artifact}


def answer_from(receipt: Any, tool: str, call_id: str | None) -> Any:
    artifact = None
    match receipt:
        case {"$graph": data}:
            return _from_data(data, call_id)
        case {"$content": content, "$artifact": artifact}:
            receipt = content
    shown: Any = msg_content_output(receipt)
    return ToolMessage(shown, artifact=artifact, tool_call_id=call_id, name=tool)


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
