"""The long run: `python -m tests.faults [--kills N] [SETTING]...`. It exits with 1 unless every tally is 0."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

from backstay.control.halting import resume
from backstay.store.dialect import LOCK_TIMEOUT
from tests.faults.fleet import PROCESSES, Fleet, Tally, timed
from tests.support.postgres import PostgresServer

_ROUNDS = 4
_TIMINGS = 5
SETTINGS = {
    "sqlite": (False, "direct", [Fleet.fill_the_disk]),
    "postgres": (True, "direct", [Fleet.cut, Fleet.stop_postgres]),
    "pgbouncer": (True, "pgbouncer", [Fleet.cut, Fleet.kill_the_middle]),
    "http-sqlite": (False, "http", [Fleet.cut, Fleet.fill_the_disk, Fleet.kill_the_middle]),
    "http-postgres": (True, "http", [Fleet.cut, Fleet.stop_postgres, Fleet.kill_the_middle]),
}


def under_faults(folder, postgres, route, faults, kills):
    done = Counter()
    with Fleet(folder, postgres, route, cuts=Fleet.cut in faults, workers=4) as fleet:
        for round_ in range(_ROUNDS):
            for fault in [*[Fleet.kill] * len(range(round_, kills, _ROUNDS)), Fleet.operate, Fleet.pause, *faults]:
                fault(fleet)
                done[fault.__name__] += 1
            fleet.wait_for_traffic()
        fleet.lock(LOCK_TIMEOUT + 1)
        done["lock"] += 1
        return fleet.finish(), dict(done + fleet.counts) | ({"cuts": fleet.proxy.cuts} if Fleet.cut in faults else {})


def under_busy_callers(folder, postgres, route):
    """Each time is a new operator's, from opening the store to the answer; `command` adds starting Python."""
    times = {"halt": [], "rollback": [], "halt command": [], "rollback command": []}
    with Fleet(folder, postgres, route, workers=4, lanes=16) as fleet, PROCESSES.Pool(1) as operator:
        for _ in range(_TIMINGS):
            for name, seconds in times.items():
                fleet.wait_for_traffic(100)
                seconds.append(operator.apply(timed, [name, fleet.environment, fleet.project.root]))
                fleet.operator.call(resume) if name.startswith("halt") else fleet.promote_r2()
        shown = {
            name: f"median {statistics.median(all_):.2f} s, most {max(all_):.2f} s" for name, all_ in times.items()
        }
        return fleet.finish(), shown | fleet.counts


def on_a_full_disk(folder, on_postgres):
    """A small file system that really runs out. Mounting one takes root."""
    disk = folder / "disk"
    disk.mkdir()
    folder.chmod(0o755)
    with ExitStack() as stack:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=128m", "tmpfs", disk], check=True)
        stack.callback(subprocess.run, ["umount", disk], check=True)
        postgres = stack.enter_context(closing(PostgresServer(durable=True, parent=disk))) if on_postgres else None
        fleet = stack.enter_context(Fleet(folder, postgres, workers=4, store=disk))
        for _ in range(_ROUNDS):
            with suppress(OSError), (disk / "ballast").open("wb", buffering=0) as ballast:
                while ballast.write(bytes(4096)):
                    pass
            time.sleep(3)
            (disk / "ballast").unlink()
            if postgres and postgres.process.poll() is not None:
                postgres.start()
            fleet.wait_for_traffic(50)
        return fleet.finish(), dict(fleet.counts)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults")
    parser.add_argument("settings", nargs="*", metavar="SETTING", help=f"Of {', '.join(SETTINGS)} and full-disk.")
    parser.add_argument("--part", choices=["faults", "callers"], help="Only the faults, or only the timings.")
    parser.add_argument("--kills", type=int, default=1000, help="In all five settings together.")
    given = parser.parse_args()
    if unknown := set(given.settings) - {*SETTINGS, "full-disk"}:
        parser.error(f"there is no setting {unknown.pop()}")
    for name in [name for name in os.environ if name.startswith("BACKSTAY_")]:
        del os.environ[name]
    with closing(PostgresServer(durable=True)) as server:
        parts = {}
        for name, (on_postgres, route, faults) in SETTINGS.items():
            where = {"postgres": server if on_postgres else None, "route": route}
            kills = -(-given.kills // len(SETTINGS))
            parts[name, "faults"] = partial(under_faults, **where, faults=faults, kills=kills)
            parts[name, "callers"] = partial(under_busy_callers, **where)
        for store in ("sqlite", "postgres") if os.geteuid() == 0 else ():
            parts["full-disk", "faults", store] = partial(on_a_full_disk, on_postgres=store == "postgres")
        if os.geteuid() != 0:
            print("full-disk: left out, since mounting a small file system takes root")
        chosen = [key for key in parts if key[0] in (given.settings or key) and given.part in (None, key[1])]
        clean = [_report(key, parts[key]) for key in chosen]
    sys.exit(not all(clean))


def _report(key, part):
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="backstay-faults-") as folder:
        tally, counts = part(Path(folder))
    print(f"{', '.join(key)} ({time.monotonic() - began:.0f} s, load {os.getloadavg()[0]:.1f})")
    for line in (counts, tally._asdict()):
        print("   ", "; ".join(f"{name}: {value}" for name, value in line.items()), flush=True)
    return tally == Tally()


if __name__ == "__main__":
    main()
