"""Recorded chats, and a model that makes their calls again."""

import gzip
import json
import random
from pathlib import Path
from typing import NamedTuple

AIRLINE = Path(__file__).parents[3] / "shared" / "data" / "airline-chats.json.gz"


class Step(NamedTuple):
    """One recorded call. An answer that starts with "Error" is a refusal that changed nothing."""

    id: str
    tool: str
    args: dict
    answer: str

    @property
    def refused(self):
        return self.answer.startswith("Error")


class Recording(NamedTuple):
    tools: dict[str, dict]
    """By name: `effect` and `parameters`."""
    chats: dict[str, list[list[Step]]]
    """By id: the calls of each turn."""

    def writes(self):
        steps = [step for turns in self.chats.values() for turn in turns for step in turn]
        return [step for step in steps if self.tools[step.tool]["effect"] == "write"]

    def answers_to_lose(self):
        """The ids of a tenth of the writes that succeed."""
        applied = [step.id for step in self.writes() if not step.refused]
        return set(random.Random(1).sample(applied, -(-len(applied) // 10)))


def airline():
    """GPT-4o as an airline's agent, from τ-bench (Sierra, MIT licence). The file is not part of the project."""
    data = json.loads(gzip.decompress(AIRLINE.read_bytes()))
    chats = {}
    for number, chat in enumerate(data["chats"]):
        turns = chats[f"chat-{number}"] = []
        for index, message in enumerate(chat["messages"]):
            if message["role"] == "user":
                turns.append([])
            for offset, call in enumerate(message.get("tool_calls") or (), start=1):
                name, args = call["function"]["name"], json.loads(call["function"]["arguments"])
                answer = chat["messages"][index + offset]["content"]
                turns[-1].append(Step(f"{number}.{index + offset}", name, args, answer))
    return Recording({tool["name"]: tool for tool in data["tools"]}, chats)


def shop():
    """Chats in which a model corrects a refused call, insists on one, and repeats a success in a later turn."""
    order = {"order": {"type": "string"}}
    tools = {
        "look_up": {"effect": "read", "parameters": {"properties": order}},
        "refund": {"effect": "write", "parameters": {"properties": order | {"cents": {"type": "integer"}}}},
    }

    def chat(name):
        calls = [
            [("look_up", {"order": "?"}, "Error: no such order"), ("look_up", {"order": name}, "2 items")],
            [("refund", {"order": name, "cents": 9000}, "Error: over the total")] * 2,
            [
                ("refund", {"order": name, "cents": -5}, "Error: not positive"),
                ("refund", {"order": name, "cents": 5}, "ok"),
            ],
            [],
            [("refund", {"order": name, "cents": 5}, "ok")],
        ]
        return [[Step(f"{name}.{t}.{c}", *call) for c, call in enumerate(turn)] for t, turn in enumerate(calls)]

    return Recording(tools, {name: chat(name) for name in ("a-1", "a-2", "a-3")})


class Model:
    """Makes a turn's recorded calls, one at a time, and tells the provider which it is making.

    When an answer is lost it tries again at once in the same words and in others, and does both again in the next turn.
    """

    def __init__(self, provider):
        self.provider = provider
        self._calls = iter(())
        self._lost = []

    def new_chat(self):
        self._lost = []

    def new_turn(self, steps):
        self._calls = self._plan(steps)

    def next_call(self):
        """The next step, or None at the end of the turn."""
        self.provider.step = next(self._calls, None)
        return self.provider.step

    def _plan(self, steps):
        earlier, self._lost = self._lost, []
        for step in earlier:
            yield from _retries(step)
        for step in steps:
            yield step
            if step.id in self.provider.lost:
                self._lost.append(step)
                yield from _retries(step)


def _retries(step):
    name = next(name for name, value in step.args.items() if isinstance(value, str))
    return [step, step._replace(args=step.args | {name: f"#{step.args[name]}"})]
