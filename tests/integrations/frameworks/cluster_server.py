"""An MCP server whose one tool, `launch`, reaches the provider. Its schema is the first argument."""

import json
import os
import sys
from http.client import HTTPConnection
from uuid import uuid4


def launch(args):
    connection = HTTPConnection(os.environ["CLUSTER_URL"].removeprefix("http://"))
    try:
        connection.request("POST", "/launch", json.dumps({"key": uuid4().hex, "args": args}))
        response = connection.getresponse()
    except ConnectionError:
        return {"error": {"code": -32001, "message": "the cluster did not answer"}}
    return {
        "result": {"content": [{"type": "text", "text": response.read().decode()}], "isError": response.status > 200}
    }


for line in sys.stdin:
    request = json.loads(line)
    match request["method"]:
        case "initialize":
            answer = {"result": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}}
            answer["result"]["serverInfo"] = {"name": "cluster", "version": "1"}
        case "tools/list":
            answer = {"result": {"tools": [{"name": "launch", "inputSchema": json.loads(sys.argv[1])}]}}
        case "tools/call":
            answer = launch(request["params"]["arguments"])
        case _:
            answer = {"error": {"code": -32601, "message": "no such method"}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
