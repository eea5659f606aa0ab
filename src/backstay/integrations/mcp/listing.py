"""Asking an MCP server for its tools, outside any session."""

import asyncio
from importlib.metadata import version
from typing import Any

from backstay.core.errors import InvalidInput
from backstay.integrations.mcp.link import Link, Lost, Outlet
from backstay.integrations.mcp.messages import (
    CAPABILITIES,
    CLIENT,
    METHOD_NOT_FOUND,
    VERSION,
    Message,
    error,
)
from backstay.integrations.mcp.upstream import Definition, Upstream, list_tools

_HANDSHAKE_VERSION = "2025-11-25"
_STATELESS_VERSION = "2026-07-28"
# `npx` and `uvx` may first have to install the server.
_SECONDS_TO_START = 120.0


def fetch_tools(server: Upstream) -> dict[str, Definition]:
    try:
        return asyncio.run(_fetch(server))
    except Lost as lost:
        raise InvalidInput(f"the server's tools can't be listed: {lost}", hint="Try the server by itself.") from None


async def _fetch(server: Upstream) -> dict[str, Definition]:
    link = await server.connect()

    def decline(message: Message, outlet: Outlet | None) -> None:
        if message.is_request:
            link.post(error(message.id, METHOD_NOT_FOUND, "this client only lists tools"))

    link.on_message = decline
    try:
        return (await list_tools(link, await _greet(link))).tools
    finally:
        await link.close()


async def _greet(link: Link) -> dict[str, Any]:
    """The handshake comes first: some older servers exit at a method that they don't know."""
    client = {"name": "backstay", "version": version("backstay")}
    hello = {"protocolVersion": _HANDSHAKE_VERSION, "capabilities": {}, "clientInfo": client}
    if (await link.ask("initialize", hello, _SECONDS_TO_START)).error is None:
        link.post(Message.of(method="notifications/initialized"))
        return {}
    return {VERSION: _STATELESS_VERSION, CAPABILITIES: {}, CLIENT: client}
