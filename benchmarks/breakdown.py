"""Where an effect's time goes, beside the least that two synced commits cost: `python -m benchmarks.breakdown`."""

import argparse
import asyncio
import itertools
import signal
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from pathlib import Path
from types import FrameType

import apsw
import psycopg

from benchmarks.contenders import Backstay
from benchmarks.harness import STORES, fresh_stores, ship, write_agent

_ROUNDS = 9
_numbers = itertools.count()
_SAMPLE_SECONDS = 0.0003
# A sample belongs to the first part that lists the start of its function's `module:name`.
_PARTS = {
    "Converting and identifying the arguments": "backstay.runtime.dispatch:identify_call backstay.core.schemas "
    "backstay.manifest backstay.core.calls:short_digest backstay.core.calls:fingerprint_of",
    "Redaction, and the receipt as JSON": "backstay.core.redaction backstay.core.secrets backstay.core.receipts "
    "backstay.engine.secrets",
    "Telling a retry from a repeat": "backstay.core.tracker",
    "The fence's verdict": "backstay.core.fence backstay.core.snapshot backstay.core.calls:Call.ordinal",
    "Salting and hashing two events": "backstay.store.events backstay.core.events",
    "Building two statements": "backstay.engine.fencing backstay.engine.settlement backstay.engine.call_history",
    "Handing them to the writer": "backstay.store backstay.engine.async_io backstay.engine.operations",
    "The watch and the outcome": "backstay.engine.outgoing",
    "The tool's deadline": "backstay.runtime.invoking",
    "The session and the attempt": "backstay.runtime backstay.engine backstay.client",
}
_REST = "The event loop, the caller and the tool"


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

        def timed(batch: Sequence[object]) -> object:
            started = time.perf_counter()
            answers = commit(batch)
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


def _part_of(frame: FrameType | None) -> str:
    """Returns the part of the innermost frame that has one, so that a library's time goes to its caller."""
    # Python runs a signal's handler as the next function starts, so such a sample is of that function's caller.
    if frame and frame.f_lineno == frame.f_code.co_firstlineno:
        frame = frame.f_back
    while frame:
        function = f"{frame.f_globals.get('__name__')}:{frame.f_code.co_qualname}"
        for part, starts in _PARTS.items():
            if function.startswith(tuple(starts.split())):
                return part
        frame = frame.f_back
    return _REST


def _profile(store: str, folder: Path) -> None:
    """Splits the CPU of a write among 64 async callers. The shares are sampled, and the totals are timed apart."""
    samples: Counter[str] = Counter()
    sampled_at = 0

    def sample(_: int, frame: FrameType | None) -> None:
        # Weighed by the CPU used since the last, so that waiting for the GIL counts for nothing.
        nonlocal sampled_at
        samples[_part_of(frame)] += time.thread_time_ns() - sampled_at
        sampled_at = time.thread_time_ns()

    signal.signal(signal.SIGALRM, sample)
    with fresh_stores(store) as new_url, chdir(folder):
        ship(folder, url := new_url())
        worker = Backstay(url)
        work, totals = _shapes(worker)["64 async callers"], []
        for _ in range(_ROUNDS):
            process, thread = time.process_time(), time.thread_time()
            effects = work()
            totals.append(((time.process_time() - process) / effects, (time.thread_time() - thread) / effects))
            sampled_at = time.thread_time_ns()
            signal.setitimer(signal.ITIMER_REAL, _SAMPLE_SECONDS, _SAMPLE_SECONDS)
            work()
            signal.setitimer(signal.ITIMER_REAL, 0)
        worker.agent.close()
    process, thread = (statistics.median(column) * 1e6 for column in zip(*totals, strict=True))
    rows = {part: thread * count / samples.total() for part, count in samples.most_common()}
    for part, microseconds in (
        rows | {"**The loop's thread**": thread, "The writer's thread": process - thread}
    ).items():
        print(f"| {store} | {part} | {microseconds:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", choices=STORES, action="append")
    parser.add_argument("--parts", action="store_true", help="split this process's CPU by the part that spends it")
    options = parser.parse_args()
    if options.parts:
        print("| Store | Part | µs of CPU an effect |\n|---|---|---:|")
    else:
        print("| Store | Work | µs an effect | In commits | This process's CPU |\n|---|---|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as scratch:
        write_agent(Path(scratch))
        for store in options.store or STORES:
            (_profile if options.parts else _measure)(store, Path(scratch))


if __name__ == "__main__":
    main()
