"""Calls and commands on a ledger of a million effects: `python -m benchmarks.scale`.

`--only` picks parts: `calls`, `commands`, `ledger` (verify and export), `policy` and `prune`.
"""

import argparse
import json
import statistics
import tempfile
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import backstay
from backstay.client import open_backend
from backstay.control.halting import halt, resume
from benchmarks import harness, ledger
from benchmarks.harness import AGENT, STORES, fresh_stores, timed_command

_PARTS = ("calls", "commands", "ledger", "policy", "prune")
_LONG_RUN = 10_000


def _call_times(agent: backstay.Agent, name: str, count: int) -> list[float]:
    times = []
    with agent.run(name) as run:
        for cents in range(count):
            started = time.perf_counter()
            run.call("free", {"cents": cents})
            times.append(time.perf_counter() - started)
    return times


def _calls(folder: Path, empty_url: str, full_url: str) -> None:
    with (
        backstay.connect(AGENT, manifest=folder, url=empty_url) as empty,
        backstay.connect(AGENT, manifest=folder, url=full_url) as full,
    ):
        turns = [
            [statistics.median(_call_times(agent, f"timed-{turn}", 300)) for agent in (empty, full)]
            for turn in range(10)
        ]
        print(f"  one caller's p50, over an empty ledger's: {statistics.median(b / a for a, b in turns):.2f}x")
        times = _call_times(empty, "long", _LONG_RUN)
        ratio = statistics.median(times[-1000:]) / statistics.median(times[:1000])
        with empty.run("traced") as run:
            tracemalloc.start()
            for cents in range(_LONG_RUN):
                run.call("free", {"cents": cents})
            kept = tracemalloc.get_traced_memory()[0] / _LONG_RUN
    print(
        f"  a run of {_LONG_RUN:,} calls: the last are {ratio:.2f}x the first; {kept:.0f} bytes kept a call", flush=True
    )


def _apart(function, *args) -> None:
    """Uses a process of its own, so that this one stays small: a command's peak memory starts from its parent's."""
    with ProcessPoolExecutor(1) as pool:
        pool.submit(function, *args).result()


def _commands(folder: Path, url: str) -> None:
    latest = json.loads(harness.backstay(folder, url, "effects", "--limit", "1", "--json"))[0]["id"]
    for args in (
        ["health"],
        ["status"],
        ["why", latest],
        ["effects"],
        ["effects", "--release", "r1"],
        ["effects", "--run", "fill-1-7"],
        ["effects", "--outcome", "UNKNOWN"],
        ["effects", "--outcome", "FAILED"],
        ["effects", "--text", "order-4711"],
        ["runs", "list"],
        ["halt"],
        ["resume"],
    ):
        seconds = statistics.median(timed_command(folder, url, *args)[0] for _ in range(5))
        print(f"  {' '.join(args).replace(latest, 'ID'):<28} {seconds * 1000:6.0f} ms", flush=True)


def _while_halting(folder: Path, url: str, *args: str) -> None:
    """Times a long command, and halts again and again meanwhile."""
    waits = [0.0]
    with closing(open_backend(AGENT, url)) as backend, ThreadPoolExecutor(1) as pool:
        command = pool.submit(timed_command, folder, url, *args)
        while not command.done():
            asked = time.perf_counter()
            backend.call(halt)
            waits.append(time.perf_counter() - asked)
            backend.call(resume)
            time.sleep(0.1)
    name = " ".join(arg for arg in args if arg != "policy.yaml")
    print(f"  {name:<28} {command.result()[0]:6.1f} s; a halt took at most {max(waits):.2f} s", flush=True)


def _measure(store: str, folder: Path, effects: int, parts: list[str]) -> None:
    with fresh_stores(store) as new_url:
        print(store, flush=True)
        ledger.ship(folder, url := new_url())
        _apart(ledger.fill, folder, url, effects)
        print(f"  the first health, which counts them: {timed_command(folder, url, 'health')[0]:.0f} s", flush=True)
        if "calls" in parts:
            ledger.ship(folder, empty := new_url())
            _apart(_calls, folder, empty, url)
        if "commands" in parts:
            _commands(folder, url)
        if "ledger" in parts:
            for verb in ("verify", "export"):
                seconds, memory = timed_command(folder, url, "ledger", verb)
                print(f"  ledger {verb:<21} {2 * effects / seconds:,.0f} events/s, {memory:.0f} MB", flush=True)
        policy = folder / "policy.yaml"
        if "policy" in parts:
            policy.write_text(json.dumps({"budgets": [ledger.BUDGETS[1] | {"window": "2d"}]}))
            _while_halting(folder, url, "policy", "suggest")
            _while_halting(folder, url, "policy", "set", "policy.yaml", "--dry-run")
            _while_halting(folder, url, "policy", "set", "policy.yaml")
        if "prune" in parts:
            policy.write_text(json.dumps({"retention": {"runs": 1}}))
            harness.backstay(folder, url, "policy", "set", "policy.yaml")
            _while_halting(folder, url, "ledger", "prune")
            _while_halting(folder, url, "ledger", "verify")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", choices=STORES, action="append")
    parser.add_argument("--only", choices=_PARTS, action="append")
    parser.add_argument("--effects", type=int, default=1_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        ledger.write_agent(Path(folder))
        for store in options.store or STORES:
            _measure(store, Path(folder), options.effects, options.only or list(_PARTS))


if __name__ == "__main__":
    main()
