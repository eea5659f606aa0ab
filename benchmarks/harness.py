"""What the benchmarks share: fresh stores on a real disk, and an agent with a no-op tool."""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.support.postgres import PostgresServer

STORES = ("sqlite", "postgres")
AGENT = "bench"
DISK = os.environ.get("BENCH_DISK", "/var/tmp")
"""Not /tmp, which is often held in memory, where a sync costs nothing."""

_TOOLS = """
import os
import time

ticks = []

def send(caller: str, number: int):
    ticks.append(time.perf_counter())
    return {"id": number}

async def send_async(caller: str, number: int):
    return send(caller, number)

def look(caller: str, number: int):
    return {"id": number, "is_signed_in": bool(os.environ["SHOP_TOKEN"])}

async def look_async(caller: str, number: int):
    return look(caller, number)

def refund(caller: str, number: int):
    return look(caller, number) | send(caller, number)

async def refund_async(caller: str, number: int):
    return refund(caller, number)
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


def timed_command(folder: Path, url: str, *args: str) -> tuple[float, float]:
    """Runs a command. Returns the seconds from start to exit, and the peak memory in MB."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "backstay", *args]
    process = subprocess.Popen(command, cwd=folder, env=os.environ | {"BACKSTAY_URL": url}, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, args
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def write_agent(folder: Path, *, short_runs: bool = False) -> None:
    """With `short_runs`, it also has a read and a write that use a credential, and `budget.yaml` for that write."""
    tools = {name: {"python": f"noop:{name}"} for name in ("send", "send_async")}
    if short_runs:
        for name, effect in {"look": "read", "look_async": "read", "refund": "write", "refund_async": "write"}.items():
            tools[name] = {"python": f"noop:{name}", "effect": effect, "credentials": {"SHOP_TOKEN": ["orders"]}}
        budget = {"tool": "refund*", "calls": 10**8, "per": "release", "window": "1h"}
        (folder / "budget.yaml").write_text(json.dumps({"budgets": [budget]}))
    manifest = {"agent": AGENT, "model": {"id": "anthropic/claude-sonnet-4-6"}, "tools": tools}
    (folder / "noop.py").write_text(_TOOLS)
    (folder / "backstay.yaml").write_text(json.dumps(manifest))


def ship(folder: Path, url: str) -> None:
    release = json.loads(backstay(folder, url, "release", "create", "--reason", "benchmark", "--json"))["id"]
    backstay(folder, url, "promote", release, "--waive", "eval", "--waive", "probe", "--reason", "benchmark")
