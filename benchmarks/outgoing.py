"""What the watch costs, inside a call and outside one: `python -m benchmarks.outgoing`.

An audit hook can't be removed, so one process has the watch and another never installs it. They take turns.
"""

import asyncio
import copy
import itertools
import json
import logging
import multiprocessing
import os
import sqlite3
import statistics
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from unittest.mock import patch

import httpx
import requests

import backstay
from benchmarks.harness import AGENT, fresh_stores, ship
from tests.support.services import Api

_ROUNDS = 41
_SECONDS_A_TURN = 0.03
_TOOLS = """
import requests

session = requests.Session()

def nothing(number: int):
    return {"id": number}

def post(number: int, url: str):
    return session.post(url, json={"number": number}).json()
"""


def _workloads(run: backstay.Run, url: str) -> dict[str, Callable[[], object]]:
    numbers, session, client, database = itertools.count(), requests.Session(), httpx.Client(), sqlite3.connect("")
    log, loop = logging.Logger("benchmark"), asyncio.new_event_loop()
    log.addHandler(logging.FileHandler(os.devnull))
    messages = [{"role": "user", "content": [str(number)]} for number in range(20)]

    async def tasks() -> None:
        await asyncio.gather(*(asyncio.sleep(0) for _ in range(20)))

    return {
        "run.call, a tool that does nothing": lambda: run.call("nothing", {"number": next(numbers)}),
        "run.call, a tool that POSTs": lambda: run.call("post", {"number": next(numbers), "url": url}),
        "outside: requests": lambda: session.post(url, json={}),
        "outside: httpx": lambda: client.post(url, json={}),
        "outside: sqlite3": lambda: database.execute("SELECT 1").fetchall(),
        "outside: reading a file": Path(__file__).read_bytes,
        "outside: asyncio tasks": lambda: loop.run_until_complete(tasks()),
        "outside: logging": lambda: log.error("a line"),
        "outside: copy.deepcopy": lambda: copy.deepcopy(messages),
    }


def _serve(pipe: Connection, folder: Path, store: str, url: str, is_watched: bool) -> None:
    os.environ["BACKSTAY_URL"] = store
    if not is_watched:
        patch("backstay.runtime.dispatch.Watch", lambda *_: None).start()
    with backstay.connect(AGENT, manifest=folder).run("benchmark") as run:
        workloads = _workloads(run, url)
        for work in workloads.values():
            work()
        pipe.send(list(workloads))
        for name in iter(pipe.recv, None):
            work, count, cpu, start = workloads[name], 0, time.process_time(), time.perf_counter()
            while time.perf_counter() - start < _SECONDS_A_TURN:
                work()
                count += 1
            pipe.send(((time.process_time() - cpu) / count, (time.perf_counter() - start) / count))


def main() -> None:
    api, context, pipes = Api(), multiprocessing.get_context("spawn"), []
    with fresh_stores("sqlite") as new_store, tempfile.TemporaryDirectory() as name:
        folder, processes = Path(name), []
        tools = {tool: {"python": f"tools:{tool}"} for tool in ("nothing", "post")}
        (folder / "tools.py").write_text(_TOOLS)
        manifest = {"agent": AGENT, "model": {"id": "anthropic/claude-sonnet-4-6"}, "tools": tools}
        (folder / "backstay.yaml").write_text(json.dumps(manifest))
        for is_watched in (False, True):
            ship(folder, store := new_store())
            ours, theirs = context.Pipe()
            processes.append(context.Process(target=_serve, args=(theirs, folder, store, api.url, is_watched)))
            processes[-1].start()
            pipes.append(ours)

        def turn(pipe: Connection, workload: str) -> tuple[float, float]:
            pipe.send(workload)
            return pipe.recv()

        print(f"{'':36}{'CPU, unwatched':>16}{'CPU ratio':>11}{'wall ratio':>12}")
        for workload in [pipe.recv() for pipe in pipes][0]:  # noqa: RUF015
            rounds = [[turn(pipe, workload) for pipe in pipes] for _ in range(_ROUNDS)]
            cost = statistics.median(bare[0] for bare, _ in rounds)
            cpu, wall = (statistics.median(watched[i] / bare[i] for bare, watched in rounds) for i in (0, 1))
            print(f"{workload:36}{cost * 1e6:13.1f} µs{cpu:11.2f}{wall:12.2f}")
        for pipe, process in zip(pipes, processes, strict=True):
            pipe.send(None)
            process.join()
    api.close()


if __name__ == "__main__":
    main()
