"""What the benchmarks share: fresh stores on a real disk, and an agent with a no-op tool."""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.support.postgres import PostgresServer

STORES = ("sqlite", "postgres")
AGENT = "bench"
DISK = os.environ.get("BENCH_DISK", "/var/tmp")
"""Not /tmp, which is often held in memory, where a sync costs nothing."""

_TOOLS = """
import time

ticks = []

def send(caller: str, number: int):
    ticks.append(time.perf_counter())
    return {"id": number}

async def send_async(caller: str, number: int):
    return send(caller, number)
"""


@contextmanager
def fresh_stores(kind: str, *, server_apart: bool = False) -> Iterator[Callable[[], str]]:
    """Gives a function that returns the URL, or for SQLite the path, of an empty database.

    `server_apart` keeps PostgreSQL to half of the cores and its clients to the rest, as if on two machines.
    """
    if kind == "postgres":
        server = PostgresServer(durable=True, parent=DISK)
        cores = sorted(os.sched_getaffinity(0))
        try:
            _run_in(server)
            if server_apart:
                os.sched_setaffinity(server.process.pid, cores[len(cores) // 2 :])
                os.sched_setaffinity(0, cores[: len(cores) // 2])
            yield server.new_database
        finally:
            os.sched_setaffinity(0, cores)
            server.close()
        return
    numbers = itertools.count()
    with tempfile.TemporaryDirectory(prefix="backstay-bench-", dir=DISK) as folder:
        yield lambda: f"{folder}/{next(numbers)}.db"


def _run_in(server: PostgresServer) -> None:
    """A new server has yet to create its log files and touch its buffers, which one in use has long since done."""
    server.execute("ALTER SYSTEM SET min_wal_size = '512MB'")
    server.execute("SELECT pg_reload_conf()")
    server.execute("CREATE TABLE filler (line text)")
    server.execute("INSERT INTO filler SELECT repeat('x', 1500) FROM generate_series(1, 150000)")
    server.execute("DROP TABLE filler")
    server.execute("CHECKPOINT")


def backstay(folder: Path, url: str, *args: str) -> bytes:
    command = [sys.executable, "-m", "backstay", *args]
    environment = os.environ | {"BACKSTAY_URL": url}
    return subprocess.run(command, cwd=folder, env=environment, check=True, stdout=subprocess.PIPE).stdout


def write_agent(folder: Path) -> None:
    tools = {name: {"python": f"noop:{name}"} for name in ("send", "send_async")}
    manifest = {"agent": AGENT, "model": {"id": "anthropic/claude-sonnet-4-6"}, "tools": tools}
    (folder / "noop.py").write_text(_TOOLS)
    (folder / "backstay.yaml").write_text(json.dumps(manifest))


def ship(folder: Path, url: str) -> None:
    release = json.loads(backstay(folder, url, "release", "create", "--reason", "benchmark", "--json"))["id"]
    backstay(folder, url, "promote", release, "--waive", "eval", "--waive", "probe", "--reason", "benchmark")
