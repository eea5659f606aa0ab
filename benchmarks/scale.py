"""A ledger of a million effects, all made by real calls: `python -m benchmarks.scale`."""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from itertools import pairwise
from pathlib import Path

from benchmarks.contenders import Backstay
from benchmarks.harness import STORES, backstay, fresh_stores, ship, write_agent

_CALLS_A_RUN = 10
_FILLING_CALLERS = 256
_LONG_RUN = 10_000


def _fill(folder: Path, url: str, effects: int) -> None:
    async def caller(number: int) -> None:
        for run in range(number, effects // _CALLS_A_RUN, _FILLING_CALLERS):
            await worker.work_async(f"fill-{run}", _CALLS_A_RUN)
            worker.ticks.clear()

    async def callers() -> None:
        await asyncio.gather(*map(caller, range(_FILLING_CALLERS)))

    with chdir(folder):
        worker = Backstay(url)
        asyncio.run(callers())
        worker.agent.close()


def _p50(ticks: list[float]) -> float:
    return statistics.median(later - earlier for earlier, later in pairwise(ticks))


def _dispatch_ratio(folder: Path, empty_url: str, full_url: str) -> float:
    with chdir(folder):
        workers = [Backstay(empty_url), Backstay(full_url)]
    figures: list[list[float]] = [[], []]
    for turn in range(10):
        for worker, found in zip(workers, figures, strict=True):
            worker.ticks.clear()
            worker.work(f"timed-{turn}", 300)
            found.append(_p50(worker.ticks))
    for worker in workers:
        worker.agent.close()
    return statistics.median(figures[1]) / statistics.median(figures[0])


def _long_run(folder: Path, url: str) -> tuple[float, float]:
    """The last thousand calls' p50 over the first's, and the bytes that each call leaves in the worker."""
    with chdir(folder):
        worker = Backstay(url)
    worker.work("long", _LONG_RUN)
    ratio = _p50(worker.ticks[-1000:]) / _p50(worker.ticks[:1000])
    with worker.agent.run("traced") as run:
        tracemalloc.start()
        for number in range(_LONG_RUN):
            run.call("send", {"caller": "traced", "number": number})
            worker.ticks.clear()
        kept = tracemalloc.get_traced_memory()[0]
    worker.agent.close()
    return ratio, kept / _LONG_RUN


def _apart(function, *args):
    """A process of its own, so that this one stays small: a command's peak memory starts from its parent's."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def timed_command(folder: Path, url: str, *args: str) -> tuple[float, float]:
    """Seconds from start to exit, and the peak memory in MB."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "backstay", *args]
    process = subprocess.Popen(command, cwd=folder, env=os.environ | {"BACKSTAY_URL": url}, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, args
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def _measure(store: str, folder: Path, effects: int) -> None:
    with fresh_stores(store) as new_url:
        empty, full = new_url(), new_url()
        ship(folder, empty)
        ship(folder, full)
        _apart(_fill, folder, full, effects)
        print(f"{store}, {effects:,} effects")
        print(f"  one caller's p50, over an empty ledger's: {_apart(_dispatch_ratio, folder, empty, full):.2f}x")
        ratio, kept = _apart(_long_run, folder, empty)
        print(f"  a run of {_LONG_RUN:,} calls: the last are {ratio:.2f}x the first; {kept:.0f} bytes kept a call")
        latest = json.loads(backstay(folder, full, "effects", "--limit", "1", "--json"))[0]["id"]
        for args in (
            ["health"],
            ["status"],
            ["why", latest],
            ["effects"],
            ["effects", "--release", "r1"],
            ["effects", "--run", "fill-7"],
            ["effects", "--outcome", "UNKNOWN"],
            ["effects", "--outcome", "FAILED"],
            ["runs", "list"],
            ["halt"],
            ["resume"],
        ):
            seconds = statistics.median(timed_command(folder, full, *args)[0] for _ in range(5))
            print(f"  {' '.join(args).replace(latest, 'ID'):<28} {seconds * 1000:6.0f} ms", flush=True)
        for verb in ("verify", "export"):
            seconds, memory = timed_command(folder, full, "ledger", verb)
            print(f"  ledger {verb:<21} {2 * effects / seconds:,.0f} events/s, {memory:.0f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", choices=STORES, action="append")
    parser.add_argument("--effects", type=int, default=1_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_agent(Path(folder))
        for store in options.store or STORES:
            _measure(store, Path(folder), options.effects)


if __name__ == "__main__":
    main()
