"""The latency that a framework's adapter adds, its call included: `python -m benchmarks.adapters`.

Three agents take turns, in a shuffled order: one with no Backstay, one with the adapter, and one whose tool makes a
`run.call` by hand. A step lasts from one request to the scripted model to the next. A turn has one call, and goes on in
a chat that exists. Each figure is the median of the differences within a round, with its 95% interval. The collector
runs between rounds only.
"""

import argparse
import asyncio
import functools
import gc
import importlib
import itertools
import json
import math
import os
import random
import sys
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import backstay
from benchmarks.frameworks import FRAMEWORKS, MODEL, PROMPT, Script, Setup, Turn
from benchmarks.harness import AGENT, STORES, fresh_stores, ship

TOOLS = {"def": "write", "async": "awrite"}
OTHER_TOOLS = [f"other_{number}" for number in range(8)]
CALLS_A_TURN = {"step": 8, "turn": 1}
WARM_UP_ROUNDS = 2
FEWEST_ROUNDS = 8


class Contender(NamedTuple):
    script: Script
    turn: Turn
    around: Callable[[], AbstractContextManager[Any]] = nullcontext

    def times(self, unit: str) -> list[float]:
        """Of one turn, or of each of its steps but the first, in microseconds."""
        self.script.calls, self.script.asked_at = CALLS_A_TURN[unit], []
        sent = importlib.import_module("idle_tools").sent
        sent.clear()
        started = time.perf_counter()
        with self.around():
            self.turn()
        moments = self.script.asked_at[1:] if unit == "step" else [started, time.perf_counter()]
        if len(sent) != self.script.calls:
            sys.exit(f"the tool ran {len(sent)} times for {self.script.calls} calls")
        return [(end - start) * 1e6 for start, end in itertools.pairwise(moments)]


class ByHand:
    """A chat with no adapter: each turn enters the run, and each call is a `run.call`."""

    def __init__(self, connection: Any, tool: str) -> None:
        self.run = connection.run(uuid.uuid4().hex, again="continue")
        self._tool = tool

    def call(self, number: int) -> Any:
        return self.run.call(self._tool, {"number": number})

    async def acall(self, number: int) -> Any:
        return await self.run.acall(self._tool, {"number": number})

    def in_place_of(self, function: Callable[..., Any]) -> Callable[..., Any]:
        async def async_tool(number: int) -> Any:
            return await self.acall(number)

        tool = async_tool if asyncio.iscoroutinefunction(function) else lambda number: self.call(number)
        return functools.wraps(function)(tool)


def bare_contenders(connection: Any, runner: asyncio.Runner) -> dict[str, Contender]:
    """Calls with no framework between them."""
    script, blocking, awaiting = Script(), ByHand(connection, TOOLS["def"]), ByHand(connection, TOOLS["async"])

    def calls() -> None:
        while call := script.next_call():
            blocking.call(**call[1])

    async def acalls() -> None:
        async with awaiting.run:
            while call := script.next_call():
                await awaiting.acall(**call[1])

    return {
        "call": Contender(script, calls, lambda: blocking.run),
        "acall": Contender(script, lambda: runner.run(acalls())),
    }


def contenders(framework: str, kind: str, messages: int, connection: Any, runner: asyncio.Runner) -> dict[str, Any]:
    module = importlib.import_module("idle_tools")
    tool, *others = (getattr(module, name) for name in (TOOLS[kind], *OTHER_TOOLS))
    build, by_hand = FRAMEWORKS[framework], ByHand(connection, TOOLS[kind])
    plain = Setup(script := Script(), [tool, *others], messages, None, runner)
    calling = plain._replace(tools=[by_hand.in_place_of(tool), *others])
    return bare_contenders(connection, runner) | {
        "plain": Contender(script, build(plain)),
        "adapter": Contender(script, build(plain._replace(connection=connection))),
        "by hand": Contender(script, build(calling), lambda: by_hand.run),
    }


def measure(racing: dict[str, Contender], unit: str, seconds: float) -> dict[str, list[float]]:
    """By contender, the median of each round."""
    order, shuffler = list(racing), random.Random(0)
    for name in order * WARM_UP_ROUNDS:
        racing[name].times(unit)
    gc.collect()
    gc.freeze()
    rounds: dict[str, list[float]] = defaultdict(list)
    stop_at = time.monotonic() + seconds
    while time.monotonic() < stop_at or len(rounds["plain"]) < FEWEST_ROUNDS:
        gc.collect()
        shuffler.shuffle(order)
        for name in order:
            rounds[name].append(median(racing[name].times(unit)))
    gc.unfreeze()
    return rounds


def added(rounds: dict[str, list[float]], name: str) -> tuple[float, float]:
    """The median, and half the width of its 95% interval, which order statistics give."""
    differences = sorted(ours - plain for ours, plain in zip(rounds[name], rounds["plain"], strict=True))
    outside = max(0, round(len(differences) / 2 - 0.98 * math.sqrt(len(differences))) - 1)
    return median(differences), (differences[-1 - outside] - differences[outside]) / 2


def figures(rounds: dict[str, list[float]]) -> list[str]:
    call, acall, plain = (median(rounds[name]) for name in ("call", "acall", "plain"))
    adapter, by_hand = added(rounds, "adapter"), added(rounds, "by hand")
    return [
        *(f"{time:,.0f}" for time in (plain, call, acall)),
        *(f"{time:,.0f} ± {error:,.0f}" for time, error in (by_hand, adapter)),
        *(f"{adapter[0] / other:.2f}" for other in (call, acall, by_hand[0])),
    ]


def write_agent(folder: Path) -> None:
    names = [*TOOLS.values(), *OTHER_TOOLS]
    body = '(number: int) -> dict:\n    """Does nothing."""\n    sent.append(number)\n    return {"id": number}\n'
    source = "\n".join(f"{'async ' * (name == TOOLS['async'])}def {name}{body}" for name in names)
    tools = {name: {"python": f"idle_tools:{name}"} for name in names}
    manifest = {"agent": AGENT, "model": {"id": MODEL}, "prompts": {"system": "system.md"}, "tools": tools}
    (folder / "idle_tools.py").write_text(f"sent = []\n\n{source}")
    (folder / "system.md").write_text(PROMPT)
    (folder / "backstay.yaml").write_text(json.dumps(manifest))


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", choices=STORES, nargs="+", default=STORES)
    parser.add_argument("--unit", choices=CALLS_A_TURN, nargs="+", default=CALLS_A_TURN)
    parser.add_argument("--framework", choices=FRAMEWORKS, nargs="+", default=FRAMEWORKS)
    parser.add_argument("--tool", choices=TOOLS, nargs="+", default=TOOLS)
    parser.add_argument("--messages", type=int, nargs="+", default=(0, 1000), help="the length of the history")
    parser.add_argument("--seconds", type=float, default=5, help="for each row")
    args = parser.parse_args()
    os.environ.update(OPENAI_AGENTS_DISABLE_TRACING="1", LANGSMITH_TRACING="false")
    gc.disable()
    headings = ["Store", "Unit", "Framework", "Tool", "Messages", "No Backstay, µs", "`call`", "`acall`"]
    headings += ["Added by hand", "Added by the adapter", "Over `call`", "Over `acall`", "Over by hand"]
    print_row(*headings)
    print_row(*["---"] * len(headings))
    with tempfile.TemporaryDirectory() as scratch, asyncio.Runner() as runner:
        write_agent(folder := Path(scratch))
        sys.path.insert(0, scratch)
        for store in args.store:
            with fresh_stores(store) as new_url:
                ship(folder, url := new_url())
                with backstay.connect(url=url, manifest=folder) as connection:
                    for unit, *case in itertools.product(args.unit, args.framework, args.tool, args.messages):
                        rounds = measure(contenders(*case, connection, runner), unit, args.seconds)
                        print_row(store, unit, *case, *figures(rounds))


if __name__ == "__main__":
    main()
