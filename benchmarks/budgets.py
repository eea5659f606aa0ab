"""What budgets cost a call, on a new ledger and a large one, and what pruning takes: `python -m benchmarks.budgets`.

One worker calls two equal tools by turns. One of them is under three budgets, and the other is under none.
"""

import argparse
import asyncio
import itertools
import json
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import backstay
from backstay.client import open_backend
from backstay.control.halting import halt, resume
from benchmarks import harness
from benchmarks.harness import AGENT, STORES, fresh_stores, ship

_ROUNDS, _CALLS_A_ROUND, _CALLS_A_RUN, _CALLERS, _TENANTS = 31, 100, 10, 64, 1000
_TOOLS = """
def free(cents: int):
    return {"id": cents}

def budgeted(cents: int):
    return {"id": cents}

async def free_async(cents: int):
    return {"id": cents}

async def budgeted_async(cents: int):
    return {"id": cents}
"""
_BUDGETS = [
    {"tool": "budgeted*", "calls": 1000, "per": "run"},
    {"tool": "budgeted*", "sum": "cents", "max": 10**11, "per": "tenant", "window": "1d"},
    {"tool": "budgeted*", "calls": 10**8, "per": "release", "window": "1h", "then": "halt"},
]
_runs = itertools.count()


def _new_run(agent: backstay.Agent):
    number = next(_runs)
    return agent.run(f"run-{number:08}", tenant=f"tenant-{number % _TENANTS}")


def _one_caller(agent: backstay.Agent, tool: str) -> float:
    times = []
    for _ in range(_CALLS_A_ROUND // _CALLS_A_RUN):
        with _new_run(agent) as run:
            for cents in range(_CALLS_A_RUN):
                started = time.perf_counter()
                run.call(tool, {"cents": cents + 1})
                times.append(time.perf_counter() - started)
    return statistics.median(times)


def _many_callers(agent: backstay.Agent, tool: str, runs_each: int = 1) -> float:
    async def caller() -> None:
        for _ in range(runs_each):
            async with _new_run(agent) as run:
                for cents in range(_CALLS_A_RUN):
                    await run.acall(f"{tool}_async", {"cents": cents + 1})

    async def callers() -> None:
        await asyncio.gather(*(caller() for _ in range(_CALLERS)))

    started = time.perf_counter()
    asyncio.run(callers())
    return (time.perf_counter() - started) / (_CALLERS * runs_each * _CALLS_A_RUN)


def _compare(agent: backstay.Agent) -> None:
    for name, measure in (("one caller's p50", _one_caller), (f"{_CALLERS} callers, a call", _many_callers)):
        pairs = [(measure(agent, "free"), measure(agent, "budgeted")) for _ in range(_ROUNDS)]
        ratio, free = statistics.median(b / a for a, b in pairs), statistics.median(a for a, _ in pairs)
        print(f"  {name}: {free * 1e6:.0f} µs under no budget, and {ratio:.2f}x that under three", flush=True)


def _timed(folder: Path, url: str, *args: str) -> None:
    """Runs a command, and halts again and again meanwhile."""
    backend, waits, started = open_backend(AGENT, url), [0.0], time.perf_counter()
    with ThreadPoolExecutor(1) as pool:
        command = pool.submit(harness.backstay, folder, url, *args)
        while not command.done():
            asked = time.perf_counter()
            backend.call(halt)
            waits.append(time.perf_counter() - asked)
            backend.call(resume)
            time.sleep(0.1)
        command.result()
    backend.close()
    name = " ".join(arg for arg in args if arg != "policy.yaml")
    print(f"  {name}: {time.perf_counter() - started:.1f} s; a halt took at most {max(waits):.2f} s", flush=True)


def _measure(store: str, folder: Path, effects: int) -> None:
    with fresh_stores(store) as new_url:
        os.environ["BACKSTAY_URL"] = url = new_url()
        ship(folder, url)
        (policy := folder / "policy.yaml").write_text(json.dumps({"budgets": _BUDGETS}))
        harness.backstay(folder, url, "policy", "set", "policy.yaml")
        with backstay.connect(AGENT, manifest=folder) as agent:
            print(f"{store}, a new ledger")
            _compare(agent)
            if not effects:
                return
            _many_callers(agent, "budgeted", effects // (_CALLERS * _CALLS_A_RUN) + 1)
            print(f"{store}, {effects:,} more effects that all count against the budgets")
            _compare(agent)
        _timed(folder, url, "status")
        policy.write_text(json.dumps({"budgets": [_BUDGETS[1] | {"window": "2d"}]}))
        _timed(folder, url, "policy", "set", "policy.yaml", "--dry-run")
        _timed(folder, url, "policy", "set", "policy.yaml")
        policy.write_text(json.dumps({"retention": {"runs": 1}}))
        harness.backstay(folder, url, "policy", "set", "policy.yaml")
        _timed(folder, url, "ledger", "prune")
        _timed(folder, url, "ledger", "verify")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", choices=STORES, action="append")
    parser.add_argument("--effects", type=int, default=1_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tools = {tool: {"python": f"tools:{tool}"} for tool in ("free", "budgeted", "free_async", "budgeted_async")}
        manifest = {"agent": AGENT, "model": {"id": "anthropic/claude-sonnet-4-6"}, "tools": tools}
        (folder / "tools.py").write_text(_TOOLS)
        (folder / "backstay.yaml").write_text(json.dumps(manifest))
        for store in options.store or STORES:
            _measure(store, folder, options.effects)


if __name__ == "__main__":
    main()
