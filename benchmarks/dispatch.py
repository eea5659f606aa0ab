"""One durable effect, beside the peers: `python -m benchmarks.dispatch`.

Each measurement is a fresh process on a fresh database. Contenders take turns within each round, so that a slow
minute hits them all, and each figure is the median of its rounds.
"""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from benchmarks.contenders import CONTENDERS, Contender
from benchmarks.harness import STORES, fresh_stores, ship, write_agent


class Shape(NamedTuple):
    processes: int
    callers: int
    is_async: bool


SHAPES = {
    "one caller": Shape(1, 1, False),
    "64 async callers": Shape(1, 64, True),
    "64 threads": Shape(1, 64, False),
    "4 processes of 16": Shape(4, 16, True),
}
EFFECTS = {"Backstay": 12_800, "exactly-once": 3_200, "LangGraph": 1_280, "DBOS": 1_280}
"""About a second's worth for each."""
LONE_EFFECTS = 2_000


def _wait_for_the_others(contender: Contender) -> float:
    contender.ticks.clear()
    print("ready", flush=True)
    input()
    return time.time()


def _run_threads(contender: Contender, callers: list[str], count: int) -> float:
    contender.work(f"warm-{callers[0]}", 20)
    with ThreadPoolExecutor(len(callers)) as pool:
        started = _wait_for_the_others(contender)
        list(pool.map(contender.work, callers, [count] * len(callers)))
    return started


async def _run_tasks(contender: Contender, callers: list[str], count: int) -> float:
    await contender.start_async()
    await contender.work_async(f"warm-{callers[0]}", 20)
    started = _wait_for_the_others(contender)
    await asyncio.gather(*(contender.work_async(caller, count) for caller in callers))
    return started


def _child(name: str, url: str, shape: Shape, count: int) -> None:
    contender = CONTENDERS[name](url)
    callers = [f"{os.getpid()}-{number}" for number in range(shape.callers)]
    if shape.is_async:
        started = asyncio.new_event_loop().run_until_complete(_run_tasks(contender, callers, count))
    else:
        started = _run_threads(contender, callers, count)
    ended = time.time()
    assert len(contender.ticks) == count * shape.callers
    p50 = statistics.median(later - earlier for earlier, later in pairwise(contender.ticks))
    print(json.dumps({"started": started, "ended": ended, "p50": p50}), flush=True)
    # Some peers leave threads that would hold the process.
    os._exit(0)


def measure(name: str, url: str, label: str, folder: Path) -> float:
    """Microseconds an effect for one caller, and effects a second for many."""
    shape = SHAPES[label]
    callers = shape.processes * shape.callers
    count = LONE_EFFECTS if callers == 1 else EFFECTS[name] // callers
    command = [sys.executable, "-m", "benchmarks.dispatch", "--child", name, url, label, str(count)]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent.parent)}
    children = []
    for _ in range(shape.processes):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        children.append(subprocess.Popen(command, cwd=folder, env=environment, **pipes))
        assert children[-1].stdout.readline() == "ready\n"
    for child in children:
        print(file=child.stdin, flush=True)
    results = [json.loads(child.communicate()[0]) for child in children]
    if callers == 1:
        return results[0]["p50"] * 1e6
    return count * callers / (max(one["ended"] for one in results) - min(one["started"] for one in results))


def _rounds(store: str, label: str, names: list[str], options: argparse.Namespace, folder: Path) -> dict[str, float]:
    figures: dict[str, list[float]] = {name: [] for name in names}
    with fresh_stores(store, server_apart=options.server_apart) as new_url:
        for _ in range(options.rounds):
            for name in names:
                url = new_url()
                if name == "Backstay":
                    ship(folder, url)
                figures[name].append(measure(name, url, label, folder))
    return {name: statistics.median(values) for name, values in figures.items()}


def _draw(figures: dict[str, dict[str, dict[str, float]]], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "backstay", "font.size": 9})
    labels = [label for label in next(iter(figures.values())) if label != "one caller"]
    chart = Figure(figsize=(10, 3.8), layout="constrained")
    chart.suptitle("Durable effects a second", fontweight="bold")
    panels = chart.subplots(len(figures), len(labels), sharex=True, squeeze=False)
    for row, (store, by_label) in zip(panels, figures.items(), strict=True):
        for panel, label in zip(row, labels, strict=True):
            names, rates = zip(*reversed(by_label[label].items()), strict=True)
            colours = ["#1f56c4" if name == "Backstay" else "#a9b1bd" for name in names]
            panel.bar_label(panel.barh(names, rates, color=colours), fmt="{:,.0f}", padding=3)
            panel.set_title(f"{'SQLite' if store == 'sqlite' else 'PostgreSQL'}, {label}", loc="left")
            panel.margins(x=0.2)
            panel.set_xticks([])
            panel.spines[["top", "right", "bottom"]].set_visible(False)
    chart.savefig(path, metadata={"Date": None, "Creator": None})


def _print_row(store: str, label: str, figures: dict[str, float]) -> None:
    ours, *theirs = figures.values()
    unit = "µs" if label == "one caller" else "/s"
    peers = [f"{figure:,.0f} {unit} ({ours / figure:.2f}x)" for figure in theirs]
    print(f"| {store} | {label} | {ours:,.0f} {unit} | {' | '.join(peers)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", choices=STORES, action="append")
    parser.add_argument("--shape", choices=SHAPES, action="append")
    parser.add_argument("--peer", choices=list(CONTENDERS)[1:], action="append")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--server-apart", action="store_true", help="give PostgreSQL cores of its own")
    parser.add_argument("--chart", type=Path, help="draw the throughputs into this SVG file")
    parser.add_argument("--child", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        name, url, label, count = options.child
        _child(name, url, SHAPES[label], int(count))

    names = ["Backstay", *(options.peer or list(CONTENDERS)[1:])]
    print(f"| Store | Work | {' | '.join(names)} |\n|---|---|{'---:|' * len(names)}")
    saved: dict[str, dict[str, dict[str, float]]] = {}
    with tempfile.TemporaryDirectory() as folder:
        write_agent(Path(folder))
        for store in options.store or STORES:
            for label in options.shape or SHAPES:
                figures = _rounds(store, label, names, options, Path(folder))
                saved.setdefault(store, {})[label] = figures
                _print_row(store, label, figures)
            # A peer is judged by its best way of calling, which need not be ours.
            rates = [figures for label, figures in saved[store].items() if label != "one caller"]
            if len(rates) > 1:
                _print_row(store, "each at its best", {name: max(rate[name] for rate in rates) for name in names})
    if options.chart:
        _draw(saved, options.chart)


if __name__ == "__main__":
    main()
