"""Where an effect's time goes, beside the least that two synced commits cost: `python -m benchmarks.breakdown`."""

import argparse
import asyncio
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from pathlib import Path

import apsw
import psycopg

from benchmarks.contenders import Backstay
from benchmarks.harness import STORES, fresh_stores, ship, write_agent

_ROUNDS = 9
_numbers = itertools.count()


def _bare(url: str) -> Callable[[], int]:
    """One row, inserted and then updated: no fence, no event, and no index but its key."""
    if url.startswith("postgresql"):
        database = psycopg.connect(url, autocommit=True, prepare_threshold=0, cursor_factory=psycopg.RawCursor)
    else:
        database = apsw.Connection(url)
        database.execute("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL").fetchall()
    database.execute("CREATE TABLE effects (id INTEGER PRIMARY KEY, outcome TEXT)")

    def work() -> int:
        for number in itertools.islice(_numbers, 300):
            database.execute("INSERT INTO effects VALUES ($1, 'SENDING')", (number,))
            database.execute("UPDATE effects SET outcome = 'SUCCEEDED' WHERE id = $1", (number,))
        return 300

    # Until SQLite's log has been filled once, each sync also has to grow the file.
    work(), work()
    return work


def _shapes(worker: Backstay) -> dict[str, Callable[[], int]]:
    """Each makes some effects, and says how many."""

    def names(callers: int) -> list[str]:
        return [f"run-{next(_numbers)}" for _ in range(callers)]

    def alone() -> int:
        worker.work(*names(1), 300)
        return 300

    def on_a_loop(callers: int, count: int) -> int:
        async def work() -> None:
            await asyncio.gather(*(worker.work_async(name, count) for name in names(callers)))

        asyncio.run(work())
        return callers * count

    def on_threads() -> int:
        with ThreadPoolExecutor(64) as threads:
            list(threads.map(worker.work, names(64), [50] * 64))
        return 64 * 50

    return {
        "one caller": alone,
        "one async caller": lambda: on_a_loop(1, 300),
        "64 async callers": lambda: on_a_loop(64, 50),
        "64 threads": on_threads,
    }


def _measure(store: str, folder: Path) -> None:
    with fresh_stores(store) as new_url, chdir(folder):
        ship(folder, url := new_url())
        worker = Backstay(url)
        committer = worker.agent.worker.backend.context.store.committer
        commit, commits = committer._commit, []

        def timed(swaps: Sequence[object]) -> object:
            started = time.perf_counter()
            answers = commit(swaps)
            commits.append(time.perf_counter() - started)
            return answers

        committer._commit = timed
        shapes = {"two bare commits": _bare(new_url())} | _shapes(worker)
        figures: dict[str, list[tuple[float, ...]]] = {name: [] for name in shapes}
        for _, (name, work) in itertools.product(range(_ROUNDS), shapes.items()):
            commits.clear()
            started, processor = time.perf_counter(), time.process_time()
            effects = work()
            spent = (time.perf_counter() - started, sum(commits), time.process_time() - processor)
            figures[name].append(tuple(seconds / effects * 1e6 for seconds in spent))
        worker.agent.close()
    for name, rounds in figures.items():
        cells = (f"{statistics.median(column):,.0f}" if any(column) else "" for column in zip(*rounds, strict=True))
        print(f"| {store} | {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", choices=STORES, action="append")
    stores = parser.parse_args().store or STORES
    print("| Store | Work | µs an effect | In commits | This process's CPU |\n|---|---|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as scratch:
        write_agent(Path(scratch))
        for store in stores:
            _measure(store, Path(scratch))


if __name__ == "__main__":
    main()
