"""Stands in for the model and the payment provider, so that the example runs with no key: `uvicorn fakes:app`."""

import json
import re

from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

refunds = []


async def complete(request):
    last = (await request.json())["messages"][-1]
    message = {"role": "assistant", "content": "How can I help?"}
    if last["role"] == "tool":
        message["content"] = f"The refund says: {last['content']}"
    elif asked := re.search(r"refund (\d+) cents of order (\w+)", last["content"], re.IGNORECASE):
        function = {"name": "refund", "arguments": json.dumps({"order": asked[2], "cents": int(asked[1])})}
        message |= {"content": None, "tool_calls": [{"id": "call-1", "type": "function", "function": function}]}
    return JSONResponse({"choices": [{"message": message}]})


async def refund(request):
    if request.method == "GET":
        return JSONResponse(refunds)
    refunds.append(await request.json())
    return JSONResponse({"id": f"refund-{len(refunds)}"}, 201)


app = Starlette(
    routes=[Route("/chat/completions", complete, methods=["POST"]), Route("/refunds", refund, methods=["GET", "POST"])]
)
