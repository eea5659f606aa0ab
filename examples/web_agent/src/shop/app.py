"""The agent, as a web application. POST {"chat": ID, "message": ID, "text": TEXT} to /chat."""

import json
import os
from contextlib import asynccontextmanager

import httpx
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

import backstay

MOST_STEPS = 5

agent = backstay.connect("shop")


async def ask_model(release, messages):
    """Returns the next message from an OpenAI-compatible API. All but the messages comes from the release."""
    tools = [
        {"type": "function", "function": {"name": name, "description": tool.description, "parameters": tool.schema}}
        for name, tool in release.spec.tools.items()
    ]
    model, system = release.model_for(), {"role": "system", "content": release.prompt("system")}
    async with httpx.AsyncClient(timeout=60) as client:
        response = await client.post(
            f"{os.environ['MODEL_URL']}/chat/completions",
            headers={"authorization": f"Bearer {os.environ['MODEL_API_KEY']}"},
            json={"model": model.name, "messages": [system, *messages], "tools": tools, **model.sampling},
        )
    return response.raise_for_status().json()["choices"][0]["message"]


async def call_tool(run, function):
    """Returns what the model is told of a call."""
    try:
        return json.dumps(await run.acall(function["name"], json.loads(function["arguments"])))
    except backstay.OutcomeError as error:
        if error.result.outcome == "STALE":
            raise  # The release was replaced, so the turn must begin again.
        return str(error)


async def chat(request):
    asked = await request.json()
    try:
        # With the message's id, a client can send it again and repeat no refund.
        async with agent.run(asked["chat"], message=asked["message"]) as run:
            turns = await run.aload() or {}
            if asked["message"] not in turns:
                history = [message for turn in turns.values() for message in turn]
                turns[asked["message"]] = await take_turn(run, history, asked["text"])
                await run.asave(turns)
    except (backstay.Refused, backstay.OutcomeError) as error:
        return JSONResponse({"error": str(error)}, 503, {"retry-after": "1"})
    return JSONResponse({"answer": turns[asked["message"]][-1]["content"], "release": run.release.id})


async def take_turn(run, history, text):
    """Returns the messages of one turn."""
    turn = [{"role": "user", "content": text}]
    for _ in range(MOST_STEPS):
        turn.append(reply := await ask_model(run.release, history + turn))
        if not reply.get("tool_calls"):
            return turn
        for call in reply["tool_calls"]:
            turn.append({"role": "tool", "tool_call_id": call["id"], "content": await call_tool(run, call["function"])})
    return [*turn, {"role": "assistant", "content": "Sorry, I couldn't finish that."}]


async def ready(request):
    return JSONResponse({}, 200 if await agent.aready() else 503)


@asynccontextmanager
async def lifespan(app):
    yield
    agent.close()


app = Starlette(routes=[Route("/chat", chat, methods=["POST"]), Route("/ready", ready)], lifespan=lifespan)
