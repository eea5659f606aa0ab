"""Durable calls, beside the peers: `python -m benchmarks.dispatch`.

There are two kinds of work. `effects` is one write after another, in long runs. `runs` is what agents do: short runs
of three reads and one write, with a credential, a budget and the watch on. Each is measured in four shapes of calling.

In each round a contender gets fresh processes and a fresh database. Contenders take turns, so that a slow minute hits
them all, and each figure is the median of its rounds. `--store`, `--work`, `--shape` and `--peer` each narrow the run.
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
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise, product
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.contenders import CONTENDERS, Contender
from benchmarks.harness import STORES, backstay, fresh_stores, ship, write_agent


class Shape(NamedTuple):
    processes: int
    callers: int
    is_async: bool


LONE = "one caller"
SHAPES = {
    LONE: Shape(1, 1, False),
    "64 async callers": Shape(1, 64, True),
    "64 threads": Shape(1, 64, False),
    "4 processes of 16": Shape(4, 16, True),
}
WORK = {
    "effects": {"Backstay": 6_400, "exactly-once": 1_920, "LangGraph": 1_024, "DBOS": 1_024, LONE: 1_000},
    "runs": {"Backstay": 1_024, "exactly-once": 512, "LangGraph": 128, "DBOS": 128, LONE: 200},
}
"""How many each contender makes, which is a second's worth or two, and how many a lone caller makes."""

Figures = dict[str, dict[str, float]]
"""By shape and contender: microseconds each for one caller, and how many a second for many."""


def _call(contender: Contender, work: str, caller: str, count: int) -> None:
    if work == "effects":
        contender.work(caller, count)
    else:
        for number in range(count):
            contender.short_run(f"{caller}-{number}")


async def _call_async(contender: Contender, work: str, caller: str, count: int) -> None:
    if work == "effects":
        await contender.work_async(caller, count)
    else:
        for number in range(count):
            await contender.short_run_async(f"{caller}-{number}")


async def _call_together(contender: Contender, work: str, callers: list[str], count: int) -> None:
    await asyncio.gather(*(_call_async(contender, work, caller, count) for caller in callers))


def _child(name: str, url: str) -> None:
    """Carries out each line of its input: a kind of work, how many callers, whether async, and how many each makes."""
    contender, loop = CONTENDERS[name](url), asyncio.new_event_loop()
    loop.run_until_complete(contender.start_async())
    print("{}", flush=True)
    for order, line in enumerate(sys.stdin):
        work, many, is_async, count = json.loads(line)
        callers = [f"{os.getpid()}-{order}-{number}" for number in range(many)]
        contender.ticks.clear()
        started = time.time()
        if is_async:
            loop.run_until_complete(_call_together(contender, work, callers, count))
        else:
            with ThreadPoolExecutor(len(callers)) as pool:
                list(pool.map(lambda caller, work=work, count=count: _call(contender, work, caller, count), callers))
        ended = time.time()
        assert len(contender.ticks) == count * len(callers)
        # Only the second half, since a sync is slower until a new SQLite log has reached its full size.
        ticks = contender.ticks[len(contender.ticks) // 2 :]
        p50 = statistics.median(later - earlier for earlier, later in pairwise(ticks))
        print(json.dumps({"started": started, "ended": ended, "p50": p50}), flush=True)
    # Some peers leave threads that would hold the process.
    os._exit(0)


def _ask(children: list[subprocess.Popen[str]], *order: object) -> list[dict[str, Any]]:
    for child in children:
        print(json.dumps(order), file=child.stdin, flush=True)
    return [json.loads(child.stdout.readline()) for child in children]


def _measure(name: str, url: str, folder: Path, options: argparse.Namespace) -> Iterator[tuple[str, str, float]]:
    """Yields one contender's figure for each kind of work and each shape."""
    command = [sys.executable, "-m", "benchmarks.dispatch", "--child", name, url]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent.parent)}
    settings = {"cwd": folder, "env": environment, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        children: list[subprocess.Popen[str]] = []
        for label, work in product([each for each in SHAPES if each in options.shape], options.work):
            processes, callers, is_async = SHAPES[label]
            while len(children) < processes:
                # The first starts alone, since it sets the database up.
                more = processes - len(children) if children else 1
                children += [stack.enter_context(subprocess.Popen(command, **settings)) for _ in range(more)]
                assert all(child.stdout.readline() for child in children[-more:])
            _ask(children, work, 1, is_async, 5)  # To warm up.
            count = WORK[work][LONE] if label == LONE else WORK[work][name] // (processes * callers)
            results = _ask(children, work, callers, is_async, count)
            seconds = max(one["ended"] for one in results) - min(one["started"] for one in results)
            yield work, label, results[0]["p50"] * 1e6 if label == LONE else count * processes * callers / seconds


def _rounds(store: str, names: list[str], folder: Path, options: argparse.Namespace) -> dict[str, Figures]:
    """Returns the figures for each kind of work."""
    rounds: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    with fresh_stores(store, server_apart=options.server_apart) as new_url:
        for _, name in product(range(options.rounds), names):
            url = new_url()
            if name == "Backstay":
                ship(folder, url)
                backstay(folder, url, "policy", "set", "budget.yaml")
            for work, label, figure in _measure(name, url, folder, options):
                rounds[work, label, name].append(figure)
    figures: dict[str, Figures] = defaultdict(dict)
    for (work, label, name), values in rounds.items():
        figures[work].setdefault(label, {})[name] = statistics.median(values)
    return figures


def _draw(figures: dict[str, Figures], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "backstay", "font.size": 9})
    labels = [label for label in next(iter(figures.values())) if label != LONE]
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


def _print_rows(store: str, work: str, figures: Figures) -> None:
    rates = [by_name for label, by_name in figures.items() if label != LONE]
    if len(rates) > 1:
        # A peer is judged by its best way of calling, which need not be ours.
        figures = figures | {"each at its best": {name: max(rate[name] for rate in rates) for name in rates[0]}}
    for label, by_name in figures.items():
        ours, *theirs = by_name.values()
        unit = "µs" if label == LONE else "/s"
        peers = [f"{figure:,.0f} {unit} ({ours / figure:.2f}x)" for figure in theirs]
        print(f"| {store} | {work} | {label} | {ours:,.0f} {unit} | {' | '.join(peers)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", choices=STORES, nargs="+", default=STORES)
    parser.add_argument("--work", choices=WORK, nargs="+", default=list(WORK))
    parser.add_argument("--shape", choices=SHAPES, nargs="+", default=list(SHAPES))
    parser.add_argument("--peer", choices=list(CONTENDERS)[1:], nargs="+", default=list(CONTENDERS)[1:])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--server-apart", action="store_true", help="give PostgreSQL cores of its own")
    parser.add_argument("--chart", type=Path, help="draw the throughputs of effects into this SVG file")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        _child(*options.child)
    if options.chart and ("effects" not in options.work or options.shape == [LONE]):
        parser.error("--chart needs the effects of many callers")

    names, effects = ["Backstay", *options.peer], {}
    print(f"| Store | Work | Shape | {' | '.join(names)} |\n|---|---|---|{'---:|' * len(names)}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        write_agent(Path(folder), short_runs=True)
        for store in options.store:
            by_work = _rounds(store, names, Path(folder), options)
            effects[store] = by_work.get("effects", {})
            for work, figures in by_work.items():
                _print_rows(store, work, figures)
    if options.chart:
        _draw(effects, options.chart)


if __name__ == "__main__":
    main()
