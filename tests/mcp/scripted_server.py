"""An MCP server whose tools are in `tools.json`, one a page. It keeps every line that it gets in `received`.

A call's `then` says what it does: `error`, a JSON-RPC error's code, `hang`, `die`, or `wait` until the file `go`
exists. With `task`, it answers with a handle first.
"""

import json
import os
import sys
import threading
import time
from pathlib import Path

printing = threading.Lock()
tasks = {}


def send(**message):
    with printing:
        print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def call(request, number):
    args = request["params"].get("arguments", {})
    then = args.get("then")
    is_stateless = "io.modelcontextprotocol/protocolVersion" in request["params"].get("_meta", {})
    if args.get("task"):
        handle = tasks[str(number)] = {"taskId": str(number), "status": "working"}
        send(id=request["id"], result=handle | {"resultType": "task"} if is_stateless else {"task": handle})
    if then and then.startswith("-"):
        send(id=request["id"], error={"code": int(then), "message": "it went wrong afterwards"})
        return
    if then == "die":
        os._exit(7)
    while then == "hang" or (then == "wait" and not Path("go").exists()):
        time.sleep(0.01)
    if token := request["params"].get("_meta", {}).get("progressToken"):
        send(method="notifications/progress", params={"progressToken": token, "progress": 1})
    content = [{"type": "text", "text": "no such note" if then == "error" else f"note {number}"}]
    result = {"content": content, "structuredContent": args, "isError": then == "error"}
    if args.get("task"):
        tasks[str(number)] = handle | {"status": "completed", "result" if is_stateless else "kept": result}
    else:
        send(id=request["id"], result=result)


print("starting up", flush=True)
calls = 0
for line in sys.stdin:
    with Path("received").open("a") as received:
        received.write(line)
    request = json.loads(line)
    match request.get("method"):
        case "initialize":
            result = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}
            send(id=request["id"], result=result | {"serverInfo": {"name": "notes", "version": "1"}})
        case "tools/list":
            # The second page's cursor is empty, which is as good as any other.
            cursor = request["params"].get("cursor")
            tools, page = json.loads(Path("tools.json").read_text()), 0 if cursor is None else int(cursor or 1)
            more = {"nextCursor": str(page + 1) if page else ""} if tools[page + 1 :] else {}
            send(id=request["id"], result={"tools": tools[page : page + 1], **more})
        case "tools/call":
            calls += 1
            threading.Thread(target=call, args=[request, calls], daemon=True).start()
        case "tasks/get":
            send(id=request["id"], result=tasks[request["params"]["taskId"]])
        case "tasks/result":
            send(id=request["id"], result=tasks[request["params"]["taskId"]]["kept"])
        case "environment":
            send(id=request["id"], result=dict(os.environ))
        case "echo":
            send(id=request["id"], result=request["params"])
