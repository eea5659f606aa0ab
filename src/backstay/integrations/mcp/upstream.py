"""The server behind the gateway: how to reach it, and how to list its tools."""

import asyncio
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from backstay.core.errors import InvalidInput
from backstay.core.redaction import secrets_in
from backstay.engine.secrets import add_secrets
from backstay.integrations.mcp.connection import NoAnswer, ServerConnection, ToClient
from backstay.integrations.mcp.messages import (
    CAPABILITIES,
    CLIENT,
    METHOD_NOT_FOUND,
    VERSION,
    Message,
    as_object,
    error,
)
from backstay.integrations.mcp.pipes import ProcessConnection

ToolDefinition = dict[str, Any]
"""A tool as `tools/list` gives it."""

_HEADER = re.compile(r"([!#-'*+.0-9A-Z^-z|~-]+):\s*([ -~]*)")
_MOST_PAGES = 2000
_SECONDS_A_PAGE = 30.0
_HANDSHAKE_VERSION = "2025-11-25"
_STATELESS_VERSION = "2026-07-28"
_SECONDS_TO_START = 120.0


@dataclass(frozen=True)
class Upstream:
    """How to reach the MCP server."""

    target: list[str] | str
    """A command, or a URL."""
    headers: Mapping[str, str] = field(default_factory=dict)
    cwd: Path | None = None

    @classmethod
    def of(cls, words: list[str] | str, headers: Sequence[str] = (), cwd: Path | None = None) -> "Upstream":
        """Reads a command's words or a URL. Each header is `NAME: VALUE`, in which `${VARIABLE}` is expanded."""
        if not words:
            raise InvalidInput("no MCP server is named", hint="Give its URL, or `--` and the command that starts it.")
        if not isinstance(words, str) and len(words) == 1 and words[0].lower().startswith(("http://", "https://")):
            words = words[0]
        if headers and not isinstance(words, str):
            raise InvalidInput("--header is for a server at a URL", hint="A command inherits the environment instead.")
        expanded = dict(map(_header, headers))
        # The server may quote these in an answer, and so too what it reads from a `.env` in its folder.
        command = words if isinstance(words, str) else " ".join(words)
        assigned = ((name, value) for name, _, value in (word.partition("=") for word in command.split()))
        add_secrets(secrets_in([*expanded.items(), *assigned, ("command_line", command)]), cwd)
        return cls(words, expanded, cwd)

    async def connect(self) -> ServerConnection:
        """Opens a new connection. For a command, that starts a new process."""
        connection: ServerConnection
        if isinstance(self.target, str):
            from backstay.integrations.mcp.remote import HttpConnection

            connection = HttpConnection(self.target, self.headers)
        else:
            connection = ProcessConnection(self.target, self.cwd)
        await connection.open()
        return connection


def _header(given: str) -> tuple[str, str]:
    def expand(variable: re.Match[str]) -> str:
        if not (value := os.environ.get(variable[1], "").strip()):
            raise InvalidInput(f"--header names {variable[0]}, which is not set")
        return value

    match = _HEADER.fullmatch(re.sub(r"\$\{(\w+)\}", expand, given).strip())
    if match is None:
        raise InvalidInput("--header takes `NAME: VALUE`, in printable ASCII")
    return match[1], match[2]


@dataclass(frozen=True)
class ToolListing:
    """A server's whole answer to `tools/list`."""

    tools: dict[str, ToolDefinition]
    rest: dict[str, Any]
    """What else the last page said."""


async def list_tools(connection: ServerConnection, envelope: dict[str, Any]) -> ToolListing:
    """Reads every page of tools. `envelope` is the `_meta` that a stateless request needs. Raises `NoAnswer`."""
    tools: dict[str, ToolDefinition] = {}
    params: dict[str, Any] = {"_meta": envelope} if envelope else {}
    followed: list[Any] = []
    for _ in range(_MOST_PAGES):
        answer = await connection.ask("tools/list", params, _SECONDS_A_PAGE)
        if answer.error is not None and params.get("cursor") == "" and "_meta" not in params:
            return ToolListing(tools, {})  # Before 2026-07-28, it may have meant the end.
        if answer.error is not None:
            raise NoAnswer(f"the MCP server refused tools/list: {answer.error.get('message')}", answer)
        page = answer.result
        if not isinstance(listed := page.pop("tools", None), list):
            raise NoAnswer("the MCP server's answer to tools/list holds no list of tools")
        for tool in listed:
            if isinstance(name := as_object(tool).get("name"), str) and tools.setdefault(name, tool) != tool:
                raise NoAnswer(f"the MCP server lists two different tools named {name}")
        # An empty cursor is a cursor. But some older servers end each list with one, and answer it with the first page.
        cursor = page.pop("nextCursor", None)
        if cursor is None or (cursor == "" and cursor in followed):
            return ToolListing(tools, page)
        followed.append(cursor)
        params |= {"cursor": cursor}
    raise NoAnswer(f"the MCP server's list of tools has more than {_MOST_PAGES} pages")


# `npx` and `uvx` may first have to install the server.


def fetch_tools(server: Upstream) -> dict[str, ToolDefinition]:
    """Connects to a server only to list its tools."""
    try:
        return asyncio.run(_fetch(server))
    except NoAnswer as lost:
        raise InvalidInput(f"the server's tools can't be listed: {lost}", hint="Try the server by itself.") from None


async def _fetch(server: Upstream) -> dict[str, ToolDefinition]:
    connection = await server.connect()

    def decline(message: Message, to_client: ToClient | None) -> None:
        if message.is_request:
            connection.post(error(message.id, METHOD_NOT_FOUND, "this client only lists tools"))

    connection.on_message = decline
    try:
        return (await list_tools(connection, await _greet(connection))).tools
    finally:
        await connection.close()


async def _greet(connection: ServerConnection) -> dict[str, Any]:
    """Returns the envelope for further requests. It tries the handshake first: old servers may exit at a new method."""
    client = {"name": "backstay", "version": version("backstay")}
    hello = {"protocolVersion": _HANDSHAKE_VERSION, "capabilities": {}, "clientInfo": client}
    if (await connection.ask("initialize", hello, _SECONDS_TO_START)).error is None:
        connection.post(Message.of(method="notifications/initialized"))
        return {}
    return {VERSION: _STATELESS_VERSION, CAPABILITIES: {}, CLIENT: client}
