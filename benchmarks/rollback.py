"""Time `backstay rollback` on a large store: the whole command, from start to exit, in a process of its own.

python -m benchmarks.rollback [--store sqlite|postgres] [--effects N] [--states N]

Every effect and every state belongs to the release that is rolled back from, and every run is unfinished.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from backstay.store import open_store
from benchmarks.harness import AGENT, STORES, fresh_stores

STATE = json.dumps({"done": 7, "notes": [{"case": f"c-{n}", "verdict": "flaky, and worth a re-run"} for n in range(8)]})
NOTE = {"type": "object", "properties": {"case": {"type": "string"}}, "required": ["case"]}
SCHEMA = {"type": "object", "properties": {"done": {"type": "integer"}, "notes": {"items": NOTE}}, "required": ["done"]}
# By what the target must check. Each is a release, oldest first; the last is the one that wrote the states.
TARGETS = {
    "nothing: the same contract": {"writes": 2},
    "versions, and it is refused": {"writes": 1},
    "a schema": {"writes": 2, "schema": SCHEMA},
    "a schema and a reader": {"writes": 2, "schema": SCHEMA, "reader": "tools:read"},
}
CODE = "def launch(case: str): ...\n\ndef read(state):\n    return state['done'] + len(state['notes'])\n"
NUMBERS = (
    "WITH RECURSIVE numbers (n) AS (SELECT 100000000 UNION ALL SELECT n + 1 FROM numbers WHERE n < 99999999 + :count)"
)


def backstay(folder: Path, url: str, *args: str) -> tuple[float, float, dict]:
    """Seconds, the peak memory in MB of the largest process, and what it printed."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "backstay", *args, "--json"]
    process = subprocess.Popen(command, cwd=folder, env=os.environ | {"BACKSTAY_URL": url}, stdout=subprocess.PIPE)
    printed = json.loads(process.stdout.read())
    _, _, usage = os.wait4(process.pid, 0)
    if "error" in printed:
        sys.exit(printed["message"])
    return time.perf_counter() - started, usage.ru_maxrss / 1024, printed


def ship(folder: Path, url: str) -> str:
    (folder / "tools.py").write_text(CODE)
    (folder / "eval.xml").write_text("<testsuite name='suite'><testcase name='case'/></testsuite>")
    for number, state in enumerate([*TARGETS.values(), {"writes": 2}]):
        manifest = {"agent": AGENT, "model": {"id": "anthropic/claude-sonnet-4-5-20250929"}}
        manifest |= {"tools": {"launch": {"python": "tools:launch"}}, "sampling": {"seed": number}}
        (folder / "backstay.yaml").write_text(json.dumps(manifest | {"contract": {"state": state}}))
        release = backstay(folder, url, "release", "create", "--reason", "a benchmark")[2]["id"]
        backstay(folder, url, "eval", "import", release, "eval.xml", "--attest")
        backstay(folder, url, "promote", release, "--waive", "probe", "--reason", "a benchmark")
    return release


def fill(url: str, release: str, effects: int, states: int) -> None:
    """The rows that a rollback reads. It reads no effect's events, so those are left out."""
    store = open_store(url)
    with store.write(AGENT, "benchmark") as tx:
        tx.execute(
            f"""{NUMBERS} INSERT INTO runs (agent, id, release, status, bound_epoch, created_at, updated_at)
            SELECT :agent, 'run-' || n, :release, 'INTERRUPTED', 1, 1, 1 FROM numbers""",
            count=states,
            release=release,
        )
        tx.execute(
            "INSERT INTO states SELECT agent, id, release, 2, 1, 1, '[]', :body FROM runs WHERE agent = :agent",
            body=STATE,
        )
        tx.execute(
            f"""{NUMBERS} INSERT INTO intents (agent, id, run, turn, slot, digest, keyed, is_write, tool, release,
                policy, epoch, outcome, head, token, idempotency_key, checkpoint, attempts, timeout, created_at,
                first_sent_at, deadline, returned_at)
            SELECT :agent, :pad || n, 'run-' || (100000000 + (n - 100000000) / :each), 0, :hash || n, :hash, 0, 1,
                'launch', :release, 'p0', 1, 'SUCCEEDED', :hash || :hash, :pad || n, :pad || n, 0, 1, 30, 1, 1, 31, 2
            FROM numbers""",
            count=effects,
            each=-(-effects // states),
            release=release,
            pad="0" * 17,
            hash="f" * 32,
        )
    store.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", choices=STORES, default="sqlite")
    parser.add_argument("--effects", type=int, default=1_000_000)
    parser.add_argument("--states", type=int, default=100_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, fresh_stores(options.store) as new_url:
        folder, url = Path(scratch), new_url()
        fill(url, ship(folder, url), options.effects, options.states)
        if options.store == "postgres":
            import psycopg

            # As autovacuum would have done while the rows came in.
            with psycopg.connect(url, autocommit=True) as connection:
                connection.execute("VACUUM ANALYZE")
        print(f"{options.store}: {options.effects:,} effects, {options.states:,} states of {len(STATE)} bytes")
        for number, name in enumerate(TARGETS, start=1):
            seconds, memory, plan = min(
                (backstay(folder, url, "rollback", f"r{number}", "--dry-run") for _ in range(3)), key=lambda run: run[0]
            )
            assert (plan["standing"], plan["allowed"]) == (options.effects, "refused" not in name), plan
            print(f"dry run that checks {name:<28} {seconds:5.2f} s {memory:4.0f} MB (best of 3)")
        seconds, memory, _ = backstay(folder, url, "rollback", "r3", "--reason", "a benchmark")
        print(f"{'rollback that checks a schema':<48} {seconds:5.2f} s {memory:4.0f} MB")


if __name__ == "__main__":
    main()
