"""An agent's folder and its store, in which commands are set up quickly and then timed as a user runs them."""

import json
import os
import re
import resource
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any

from click.testing import CliRunner

from backstay.cli import main
from benchmarks.harness import AGENT

_TOOLS = """
import backstay

def send(number: int):
    return {"id": number}

def lose(number: int):
    raise TimeoutError

def find(effect):
    return backstay.Found({"id": effect.args["number"]})

def undo(effect):
    return {"undone": effect.receipt["id"]}

def read(state):
    return state["done"] >= 0

def down(state):
    return {"done": len(state["finished"])}
"""
_WORKER = """
import asyncio, backstay
from contextlib import suppress

async def caller(first):
    for number in range(first, {runs}, 64):
        with suppress(backstay.OutcomeError, InterruptedError):
            async with agent.run(f"{name}-{{number}}", tenant="{name}") as run:
                {body}

async def callers():
    await asyncio.gather(*map(caller, range(64)))

with backstay.connect() as agent:
    asyncio.run(callers())
"""


def tool(function: str = "send", **settings: Any) -> dict[str, Any]:
    schema = {"type": "object", "properties": {"number": {"type": "integer"}}, "required": ["number"]}
    return {"python": f"tools:{function}", "schema": schema, **settings}


def cpu_of_children() -> float:
    """Returns the CPU time of the commands that have ended, and of the processes that they waited for."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


class Project:
    """`clock` is what commands are timed by: `time.perf_counter`, or `cpu_of_children`."""

    def __init__(
        self, scratch: Path, new_url: Callable[[], str], profiles: Path | None, clock: Callable[[], float]
    ) -> None:
        self.folder = scratch / "agent"
        self.new_url = new_url
        self.url = new_url()
        self.seconds: dict[str, float] = {}
        self._profiles = profiles
        self._clock = clock
        self.write("tools.py", _TOOLS)

    def write(self, name: str, content: Any) -> None:
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))

    def describe(self, **manifest: Any) -> None:
        """As people write it, with the agent's name first."""
        keys = {"model": {"id": "anthropic/claude-sonnet-4-6"}, "tools": {"send": tool()}} | manifest
        lines = [f"agent: {AGENT}", *(f"{key}: {json.dumps(value)}" for key, value in keys.items())]
        self.write("backstay.yaml", "\n".join(lines))

    def do(self, line: str) -> Any:
        """Runs a command in this process, untimed, and returns its JSON."""
        with chdir(self.folder):
            result = CliRunner().invoke(main, [*shlex.split(line), "--json"], env={"BACKSTAY_URL": self.url})
        assert result.exit_code == 0, (line, result.output, result.exception)
        return json.loads(result.stdout)

    def create(self, **manifest: Any) -> str:
        """A new release that has passed its eval."""
        self.describe(**manifest)
        release = self.do("release create --reason x")["id"]
        self.pass_eval(release)
        return release

    def pass_eval(self, release: str) -> None:
        self.write("../passed.json", {"suite": "smoke", "cases": [{"name": "one", "status": "passed"}]})
        self.do(f"eval import {release} ../passed.json --attest")

    def ship(self, **manifest: Any) -> None:
        self.do(f"promote {self.create(**manifest)} --waive probe --reason x")

    def work(self, name: str, runs: int, body: str) -> None:
        """A real worker does the runs `name-0`, `name-1`... `body` is one line, which has `run` and `number`."""
        script = _WORKER.format(name=name, runs=runs, body=body)
        subprocess.run([sys.executable, "-c", script], cwd=self.folder, env=self._environment(), check=True)

    def time(self, title: str, rest: str = "") -> None:
        """Times `backstay TITLE REST` from start to exit. What the title has in brackets is not typed."""
        started = self._clock()
        with self._start(title, rest, subprocess.DEVNULL) as process:
            printed = process.communicate()
        self.seconds[title] = self._clock() - started
        assert process.returncode == 0, (title, *printed)

    @contextmanager
    def running(self, title: str, rest: str = "") -> Iterator[str]:
        """Times a command by the wall clock, up to its first line, which it yields. The block's end stops it."""
        started = time.perf_counter()
        with self._start(title, rest, subprocess.PIPE) as process:
            try:
                line = process.stdout.readline()
                self.seconds[title] = time.perf_counter() - started
                assert line, (title, process.stderr.read())
                yield line.strip()
            finally:
                process.terminate()

    def _start(self, title: str, rest: str, stdin: int) -> subprocess.Popen[str]:
        words = shlex.split(f"{title.partition(' (')[0]} {rest}")
        profiler = []
        if self._profiles:
            self._profiles.mkdir(parents=True, exist_ok=True)
            profiler = ["-m", "cProfile", "-o", self._profiles.absolute() / re.sub(r"\W+", "-", title).strip("-")]
        return subprocess.Popen(
            [sys.executable, *profiler, "-m", "backstay", *(sys.executable if w == "python" else w for w in words)],
            cwd=self.folder,
            env=self._environment(),
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
        )

    def _environment(self) -> dict[str, str]:
        return os.environ | {"BACKSTAY_URL": self.url}
