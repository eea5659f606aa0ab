"""A chat agent behind a real web server: `web_agent:app`, or a script that is given a listening socket."""

import os
import socket
import sys
from contextlib import asynccontextmanager

import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

import backstay

agent = backstay.connect()


async def chat(request):
    """One turn: it launches two jobs, and counts itself in the chat's state."""
    asked = await request.json()
    try:
        async with agent.run(asked["chat"], message=asked["message"]) as run:
            turns = (await run.aload() or {"turns": 0})["turns"] + 1
            prompt = run.release.prompts["system"]
            for part in "ab":
                await run.acall("launch", {"case_ids": [asked["chat"], asked["message"], part, prompt]})
            await run.asave({"turns": turns})
    except (backstay.Refused, backstay.OutcomeError) as error:
        return JSONResponse({"error": str(error)}, 503)
    return JSONResponse({"release": run.release.id, "turns": turns, "pid": os.getpid()})


async def ready(request):
    return JSONResponse({}, 200 if await agent.aready() else 503)


@asynccontextmanager
async def lifespan(app):
    yield
    agent.close()


app = Starlette(routes=[Route("/chat", chat, methods=["POST"]), Route("/ready", ready)], lifespan=lifespan)

if __name__ == "__main__":
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([socket.socket(fileno=int(sys.argv[1]))])
