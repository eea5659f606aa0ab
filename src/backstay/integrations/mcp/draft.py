"""Drafting a manifest from what a server really lists."""

import asyncio
import json
import shlex
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from backstay.core.errors import InvalidInput
from backstay.core.schemas import compile_schema
from backstay.integrations.drafts import Draft, agent_name_for
from backstay.integrations.mcp.link import Link, Lost, Outlet
from backstay.integrations.mcp.messages import (
    CAPABILITIES,
    CLIENT,
    METHOD_NOT_FOUND,
    VERSION,
    Message,
    as_object,
    error,
)
from backstay.integrations.mcp.upstream import Definition, Upstream, list_tools
from backstay.manifest.limits import check_name

_HANDSHAKE_VERSION = "2025-11-25"
_STATELESS_VERSION = "2026-07-28"
# `npx` and `uvx` may first have to install the server.
_SECONDS_TO_START = 120.0
# A call may be waiting for a person's answer to the server's question.
_TIMEOUT = 300


def draft_from_server(upstream: list[str] | str, root: Path, headers: Sequence[str] = ()) -> Draft:
    """`upstream` is a command, which runs in `root`, or a URL. No tool is called."""
    server = Upstream.of(upstream, headers, root)
    tools: dict[str, Any] = {}
    files: dict[str, str] = {}
    reads, unfenced = [], {}
    for name, tool in fetch_tools(server).items():
        try:
            check_name(name)
            compile_schema(schema := as_object(tool.get("inputSchema")))
        except InvalidInput as problem:
            unfenced[name] = f"{problem.message}, so the gateway will neither list nor send it"
            continue
        path = _free_path(name, files)
        files[path] = json.dumps(schema, indent=2, ensure_ascii=False) + "\n"
        tools[name] = {"description": tool.get("description") or "", "schema": path}
        if as_object(tool.get("annotations")).get("readOnlyHint") is True:
            reads.append(name)
    if not tools:
        raise InvalidInput("the MCP server lists no tool that can be fenced", details=unfenced)
    notes = [
        "A write's error is UNKNOWN, and holds the equal call until it is settled. If a tool changes nothing when it "
        "answers with an error, give it `on_error: failed`."
    ]
    agent = agent_name_for(root)
    target = [server.target] if isinstance(server.target, str) else ["--", *server.target]
    options = [word for header in headers for word in ("--header", header)]
    command = shlex.join(["backstay", "mcp", "--manifest", str(root.resolve()), *options, *target])
    manifest = {"agent": agent, "tools": tools, "limits": {"timeout": _TIMEOUT}}
    return Draft(manifest, files, reads, unfenced, notes, [command])


def _free_path(name: str, taken: Mapping[str, str]) -> str:
    """Two names may differ only in case, which many file systems ignore."""
    lowered = {path.lower() for path in taken}
    while (path := f"schemas/{name}.json").lower() in lowered:
        name += "_"
    return path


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
