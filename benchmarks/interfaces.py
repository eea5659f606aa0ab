"""What else users wait for, beside one `run.call` in the same run: `python -m benchmarks.interfaces`."""

import argparse
import asyncio
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from pathlib import Path

from benchmarks.contenders import Backstay
from benchmarks.harness import STORES, backstay, fresh_stores, ship, write_agent
from tests.support.postgres import free_port
from tests.support.project import wait_until

_TEXT = 'Some "words", é, and\nso on. '
_numbers = itertools.count()


def _arguments() -> dict[str, object]:
    return {"caller": "timed", "number": next(_numbers)}


def _medians(actions: dict[str, Callable[[], object]]) -> dict[str, float]:
    """In microseconds. The actions take turns."""
    times: dict[str, list[float]] = {name: [] for name in actions}
    for _, (name, action), _ in itertools.product(range(10), actions.items(), range(30)):
        started = time.perf_counter()
        action()
        times[name].append(time.perf_counter() - started)
    return {name: statistics.median(found) * 1e6 for name, found in times.items()}


def _one_caller(worker: Backstay) -> dict[str, float]:
    agent = worker.agent

    def enter(run_id: str, **options: str) -> None:
        with agent.run(run_id, **options):
            pass

    def queued() -> None:
        enter(agent.submit(f"queued-{next(_numbers)}", {"suite": "x"}).run)

    with agent.run(f"timed-{next(_numbers)}") as run:
        return _medians(
            {
                "run.call": lambda: run.call("send", _arguments()),
                "run.call, 10 KB": lambda: run.call("send", _arguments() | {"caller": _TEXT * 400}),
                "run.call, 300 KB": lambda: run.call("send", _arguments() | {"caller": _TEXT * 12_000}),
                "plan, then dispatch": lambda: run.plan("send", _arguments()).dispatch(),
                "a replay": lambda: run.call("send", {"caller": "replayed", "number": 0}, step="one"),
                "run.save": lambda: run.save(_arguments()),
                "open and close a run": lambda: enter(f"new-{next(_numbers)}"),
                "a chat's next turn": lambda: enter("chat", again="continue"),
                "submit, open and close": queued,
            }
        )


def _throughput(worker: Backstay, calls_a_run: int) -> float:
    async def caller() -> None:
        for _ in range(60 // calls_a_run):
            await worker.work_async(f"busy-{next(_numbers)}", calls_a_run)

    async def callers() -> float:
        started = time.perf_counter()
        await asyncio.gather(*(caller() for _ in range(64)))
        return 64 * 60 / (time.perf_counter() - started)

    return statistics.median(asyncio.run(callers()) for _ in range(3))


@contextmanager
def _served(folder: Path, url: str) -> Iterator[str]:
    import httpx

    port = free_port()
    created = backstay(folder, url, "token", "create", "--role", "agent", "--json")
    os.environ["BACKSTAY_TOKEN"] = json.loads(created)["token"]
    command = [sys.executable, "-m", "backstay", "serve", "--port", str(port), "--rate", "1000000"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    server = subprocess.Popen(command, cwd=folder, env=os.environ | {"BACKSTAY_URL": url}, **quiet)

    def is_up() -> bool:
        try:
            return bool(httpx.get(f"http://127.0.0.1:{port}/openapi.json"))
        except httpx.TransportError:
            return False

    try:
        wait_until(is_up)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.terminate()
        server.wait()


def _runtime(folder: Path, url: str) -> None:
    with chdir(folder), _served(folder, url) as served:
        workers = [Backstay(url), Backstay(served)]
        local, remote = map(_one_caller, workers)
        print(f"  {'':<34} {'in process':>20} {'over HTTP':>20}")
        for name in local:
            cells = [f"{found[name]:,.0f} µs ({found[name] / local['run.call']:.1f}x)" for found in (local, remote)]
            print(f"  {name:<34} {cells[0]:>20} {cells[1]:>20}", flush=True)
        for calls_a_run in (60, 1):
            cells = [f"{_throughput(worker, calls_a_run):,.0f} /s" for worker in workers]
            print(f"  {f'64 async callers, {calls_a_run} to a run':<34} {cells[0]:>20} {cells[1]:>20}", flush=True)
        for worker in workers:
            worker.agent.close()


def _with_live_files(url: str) -> None:
    """Each write first looks at the release's data files, for drift."""
    for files in (20, 2000):
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            write_agent(folder := Path(scratch))
            manifest = json.loads((folder / "backstay.yaml").read_text()) | {"files": ["*.md"]}
            (folder / "backstay.yaml").write_text(json.dumps(manifest))
            for number in range(files):
                (folder / f"{number}.md").write_text(f"Skill {number}.\n" * 200)
            ship(folder, url)
            time.sleep(2)  # A file that is any newer is read each time.
            worker = Backstay(url)
            with worker.agent.run(f"timed-{next(_numbers)}") as run:
                [alone] = _medians({"": lambda run=run: run.call("send", _arguments())}).values()
            print(f"  with {files:,} data files: {alone:,.0f} µs alone, {_throughput(worker, 60):,.0f} /s for 64")
            worker.agent.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", choices=STORES, action="append")
    with tempfile.TemporaryDirectory() as scratch:
        write_agent(folder := Path(scratch))
        for store in parser.parse_args().store or STORES:
            with fresh_stores(store) as new_url:
                print(store)
                ship(folder, url := new_url())
                _runtime(folder, url)
                _with_live_files(url)


if __name__ == "__main__":
    main()
