"""Time each page of the console on a large ledger: a real `backstay serve`, asked over loopback by one client.

python -m benchmarks.console [--store sqlite|postgres] [--effects N]

Each effect has two events. The pages that count a release's effects are timed twice: when the active release has made
a hundredth of them, and when it has made all. It exits with 1 if a page's median is over 200 ms.
Searches that match nothing read a whole table, and are timed apart.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import httpx

from backstay.client import open_backend
from backstay.control.health.report import health
from backstay.core.values import to_text
from backstay.store import open_store
from benchmarks.harness import STORES, fresh_stores
from benchmarks.rollback import AGENT, fill, ship

LIMIT_MS = 200
ROUNDS = 7
SEARCHES = {
    f"{what} by {name}": f"/{what}?{query}"
    for what in ("effects", "runs")
    for name, query in {
        "common text": "text=flaky",
        "text that none has": "text=order-4711",
        "a tenant that none has": "tenant=acme",
        "an id that none has": "id=zzz",
        "a time that none has": "since=2999-01-01",
    }.items()
}
RUNS = 1000
EARLIER = "r1"
EVENTS = {
    "cleared": {"args": {"case": "c-102", "note": "flaky, and worth a re-run " * 4}},
    "settled": {"receipt": {"job": "job-1042"}},
}


def sql(url: str, statement: str, **params: object) -> list:
    with closing(open_store(url)) as store, store.write(AGENT, "benchmark") as tx:
        return tx.rows(statement, **params) if statement.startswith("SELECT") else [tx.execute(statement, **params)]


def add_events(url: str) -> None:
    for kind, payload in EVENTS.items():
        statement = """INSERT INTO events (agent, subject, kind, at, actor, facts, hash, salt, payload)
            SELECT agent, id, :kind, 1000000, 'worker', '{}', head, digest, :payload
            FROM intents WHERE agent = :agent"""
        sql(url, statement, kind=kind, payload=to_text(payload))


def analyze(url: str) -> None:
    """As autovacuum would have done while the rows came in."""
    if url.startswith("postgres"):
        import psycopg

        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute("VACUUM ANALYZE")


@contextmanager
def signed_in(folder: Path, url: str) -> Iterator[httpx.Client]:
    command = [sys.executable, "-m", "backstay", "serve", "--port", "0", "--json"]
    with subprocess.Popen(
        command, cwd=folder, env=os.environ | {"BACKSTAY_URL": url}, stdout=subprocess.PIPE
    ) as server:
        try:
            served = json.loads(server.stdout.readline())
            with httpx.Client(base_url=served["url"], trust_env=False, timeout=120) as client:
                client.base_url = served["url"] + client.get(served["link"]).headers["location"]
                yield client
        finally:
            server.terminate()


def time_pages(client: httpx.Client, pages: dict[str, str]) -> list[float]:
    medians = []
    for name, path in pages.items():
        times = []
        for _ in range(ROUNDS):
            started = time.perf_counter()
            client.get(f"/agents/{AGENT}{path}").raise_for_status()
            times.append((time.perf_counter() - started) * 1000)
        medians.append(statistics.median(times))
        print(f"  {name:<40} median {medians[-1]:6.0f} ms, slowest {max(times):6.0f} ms", flush=True)
    return medians


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", choices=STORES, default="sqlite")
    parser.add_argument("--effects", type=int, default=1_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, fresh_stores(options.store) as new_url:
        folder, url = Path(scratch), new_url()
        active = ship(folder, url)
        fill(url, EARLIER, options.effects, RUNS)
        add_events(url)
        nth_newest = "SELECT id, run FROM intents WHERE agent = :agent ORDER BY id DESC LIMIT 1 OFFSET :skip"
        (middle, run), (cut, _) = (sql(url, nth_newest, skip=options.effects // part)[0] for part in (2, 100))
        sql(url, "UPDATE intents SET release = :active WHERE agent = :agent AND id > :cut", active=active, cut=cut)
        analyze(url)
        pages = {
            "the list of agents": "/..",
            "overview": "",
            "overview, with 30 days of writes": "?last=30d",
            "releases": "/releases",
            "a release, with its gates": "/releases/r4",
            "diff and matrix": f"/compare?before={EARLIER}&after={active}",
            "effects": "/effects",
            "effects, half way back": f"/effects?older={middle}",
            "effects of a release": f"/effects?release={EARLIER}",
            "effects of a run": f"/effects?run={run}",
            "effects that are unknown": "/effects?outcome=UNKNOWN",
            "effects of an outcome that none has": "/effects?outcome=FAILED",
            "effects of a tool that none has": "/effects?tool=rare",
            "an effect": f"/effects/{middle}",
            "runs": "/runs",
            "a run": f"/run?id={run}",
            "approvals": "/approvals",
            "unknown effects": "/unknown",
            "open items": "/items",
            "rollback plan": f"/rollback?release={EARLIER}",
            "what stands": f"/compensation?release={active}",
        }
        # Count the rows into the releases' health, as `watch` would have done while they came in.
        with closing(open_backend(AGENT, url)) as backend:
            while not backend.call(health).is_complete:
                pass
        with signed_in(folder, url) as client:
            print(f"{options.store}: {options.effects:,} effects, a hundredth of them by the active release")
            medians = time_pages(client, pages)
            time_pages(client, SEARCHES)
            sql(url, "UPDATE intents SET release = :active WHERE agent = :agent AND id <= :cut", active=active, cut=cut)
            analyze(url)
            print("all of them by the active release")
            medians += time_pages(client, {name: pages[name] for name in ("overview", "rollback plan", "what stands")})
    sys.exit(max(medians) > LIMIT_MS)


if __name__ == "__main__":
    main()
