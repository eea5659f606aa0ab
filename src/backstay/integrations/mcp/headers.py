"""The HTTP headers in which a stateless request repeats parts of its body."""

import base64
from collections.abc import Iterator
from typing import Any

from backstay.integrations.mcp.messages import VERSION, Message, as_object

_NAMED_BY = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"} | dict.fromkeys(
    ("tasks/get", "tasks/update", "tasks/cancel"), "taskId"
)


def routing_headers(message: Message, schema: Any = None) -> Iterator[tuple[str, str]]:
    """`schema` is that of the tool which the message calls."""
    if not message.is_stateless:
        return
    yield "mcp-protocol-version", header_value(message.meta[VERSION])
    yield "mcp-method", message.method
    if (name := message.params.get(_NAMED_BY.get(message.method, ""))) is not None:
        yield "mcp-name", header_value(name)
    yield from _argument_headers(schema, message.params.get("arguments"))


def _argument_headers(schema: Any, value: Any) -> Iterator[tuple[str, str]]:
    for name, rule in as_object(as_object(schema).get("properties")).items():
        given = as_object(value).get(name)
        if isinstance(given, dict):
            yield from _argument_headers(rule, given)
        elif isinstance(given, str | int | float) and (header := as_object(rule).get("x-mcp-header")):
            yield f"mcp-param-{header}", header_value(given)


def header_value(value: Any) -> str:
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if text.isascii() and text.isprintable() and text == text.strip() and not text.startswith("=?base64?"):
        return text
    return f"=?base64?{base64.b64encode(text.encode()).decode()}?="
