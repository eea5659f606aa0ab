"""What the drivers share: a scripted model, and a chat as an application holds one."""

import asyncio
import uuid
from importlib import import_module
from typing import NamedTuple

from tests.integrations.frameworks import jobs

MODEL = "gpt-4.1-2025-04-14"
CHAT = "chat-1"
OWN_PROMPT = "The prompt in the code."


class Request(NamedTuple):
    model: str
    prompt: str
    temperature: float | None
    tools: dict
    results: list[str]
    """The tool results since the model last spoke."""


class Script:
    """A step is a tool's arguments, a list of them, or a function to run while the model thinks."""

    def __init__(self):
        self.tool = "launch"
        self.steps = []
        self.requests = []

    def answer(self, request):
        """Calls, each under a new id. With none, the model ends its turn."""
        self.requests.append(request)
        while self.steps and callable(self.steps[0]):
            self.steps.pop(0)()
        step = self.steps.pop(0) if self.steps else []
        calls = [(f"call_{uuid.uuid4().hex}", args) for args in (step if isinstance(step, list) else [step])]
        self.last_id = calls[-1][0] if calls else None
        return calls


def fail():
    raise ConnectionError("the model is down")


class Driver:
    """`mode` is sync, async or stream. Whatever an application would persist is kept in `folder`."""

    def __init__(self, folder, connection, mode, function=jobs.launch, **options):
        self.folder, self.connection, self.mode = folder, connection, mode
        self.function, self.options = function, options
        self.id, self.context = options.get("id", CHAT), options.get("context")
        self.labels = {}
        self.script = Script()
        self.paused = False

    def say(self, *steps, message=None):
        """Sends a user's message, perhaps with an id. Returns the tool results that the model was shown."""
        self.labels = {"backstay_message": message} if message else {}
        return self._with(steps, lambda: self.send("Re-run the flaky cases."))

    def resume(self, *steps, answer=None):
        return self._with(steps, lambda: self.go_on(answer))

    def recover(self, *steps):
        """What the application does when it finds that it has crashed."""
        return self.say(*steps)

    def _with(self, steps, action):
        self.script.steps[:], start = steps, len(self.script.requests)
        if asyncio.iscoroutine(outcome := action()):
            asyncio.run(outcome)
        return [result for request in self.script.requests[start:] for result in request.results]


def driver(name, *args, **options):
    return import_module(f"tests.integrations.frameworks.on_{name.partition('/')[0]}").make(name, *args, **options)
