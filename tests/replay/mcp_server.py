"""An MCP server over the recorded provider. It dies when the provider's answer is lost, so it gives none either."""

import json
import os
import sys
from http.client import HTTPConnection
from pathlib import Path

TOOLS = json.loads(Path("tools.json").read_text())
provider = HTTPConnection(os.environ["PROVIDER_URL"].removeprefix("http://"))


def call(name, arguments, **_):
    is_write = TOOLS[name]["effect"] == "write"
    provider.request("POST" if is_write else "GET", f"/{name}", json.dumps(arguments) if is_write else None)
    try:
        response = provider.getresponse()
    except ConnectionError:
        os._exit(1)
    return {"content": [{"type": "text", "text": response.read().decode()}], "isError": response.status != 200}


for request in map(json.loads, sys.stdin):
    match request.get("method"):
        case "initialize":
            result = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}
            result["serverInfo"] = {"name": "recorded", "version": "1"}
        case "tools/list":
            result = {"tools": [{"name": name, "inputSchema": tool["schema"]} for name, tool in TOOLS.items()]}
        case "tools/call":
            result = call(**request["params"])
        case _:
            continue
    print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
