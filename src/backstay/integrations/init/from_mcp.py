"""Drafts a manifest from the tools that an MCP server lists."""

import json
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from backstay.core.errors import InvalidInput
from backstay.core.schemas import compile_schema
from backstay.integrations.init import Draft, agent_name_for
from backstay.integrations.mcp.messages import (
    as_object,
)
from backstay.integrations.mcp.upstream import Upstream, fetch_tools
from backstay.manifest.reading import check_name

# A call may be waiting for a person's answer to the server's question.
_TIMEOUT = 300


def draft_from_server(upstream: list[str] | str, root: Path, headers: Sequence[str] = ()) -> Draft:
    """Drafts from `upstream`, which is a URL or a command to run in `root`. No tool is called."""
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
    """Returns an unused path for a tool's schema. Two names may differ only in case, which many file systems ignore."""
    lowered = {path.lower() for path in taken}
    while (path := f"schemas/{name}.json").lower() in lowered:
        name += "_"
    return path
