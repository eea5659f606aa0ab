"""What budgets cost a call, and how fast `health` answers on a large ledger: `python -m benchmarks.budgets`.

One worker calls two equal tools by turns. One of them is under three budgets, and the other is under none.
"""

import argparse
import asyncio
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import backstay
from benchmarks import ledger
from benchmarks.harness import AGENT, STORES, fresh_stores, timed_command
from benchmarks.ledger import CALLS_A_RUN, TENANTS

_ROUNDS, _CALLS_A_ROUND, _CALLERS = 31, 100, 64
_runs = itertools.count()


def _new_run(agent: backstay.Agent):
    number = next(_runs)
    return agent.run(f"run-{number:08}", tenant=f"tenant-{number % TENANTS}")


def _one_caller(agent: backstay.Agent, tool: str) -> float:
    times = []
    for _ in range(_CALLS_A_ROUND // CALLS_A_RUN):
        with _new_run(agent) as run:
            for cents in range(CALLS_A_RUN):
                started = time.perf_counter()
                run.call(tool, {"cents": cents + 1})
                times.append(time.perf_counter() - started)
    return statistics.median(times)


def _many_callers(agent: backstay.Agent, tool: str) -> float:
    async def caller() -> None:
        async with _new_run(agent) as run:
            for cents in range(CALLS_A_RUN):
                await run.acall(f"{tool}_async", {"cents": cents + 1})

    async def callers() -> None:
        await asyncio.gather(*(caller() for _ in range(_CALLERS)))

    started = time.perf_counter()
    asyncio.run(callers())
    return (time.perf_counter() - started) / (_CALLERS * CALLS_A_RUN)


def _compare(folder: Path, url: str) -> None:
    with backstay.connect(AGENT, manifest=folder, url=url) as agent:
        for name, measure in (("one caller's p50", _one_caller), (f"{_CALLERS} callers, a call", _many_callers)):
            pairs = [(measure(agent, "free"), measure(agent, "budgeted")) for _ in range(_ROUNDS)]
            ratio, free = statistics.median(b / a for a, b in pairs), statistics.median(a for a, _ in pairs)
            print(f"  {name}: {free * 1e6:.0f} µs under no budget, and {ratio:.2f}x that under three", flush=True)


def _measure(store: str, folder: Path, effects: int) -> None:
    with fresh_stores(store) as new_url:
        ledger.ship(folder, url := new_url())
        print(f"{store}, a new ledger")
        _compare(folder, url)
        if not effects:
            return
        print(f"{store}, a large ledger")
        ledger.fill(folder, url, effects)
        first, *later = (timed_command(folder, url, "health")[0] for _ in range(6))
        print(f"  health: {statistics.median(later) * 1000:.0f} ms, after a first that counts them in {first:.0f} s")
        _compare(folder, url)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", choices=STORES, action="append")
    parser.add_argument("--effects", type=int, default=1_000_000, help="0 measures only a new ledger")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        ledger.write_agent(Path(folder))
        for store in options.store or STORES:
            _measure(store, Path(folder), options.effects)


if __name__ == "__main__":
    main()
