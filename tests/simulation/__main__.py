"""Long runs: `python -m tests.simulation --steps 1000000`. Episodes take seeds one after another."""

import argparse
import itertools
import sys
import time
from collections import Counter
from contextlib import closing, nullcontext
from functools import partial

from tests.simulation import stores
from tests.simulation.world import World
from tests.support.postgres import PostgresServer


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000, help="stop after the episode that reaches this many")
    parser.add_argument("--seed", type=int, default=0, help="the first episode's seed")
    parser.add_argument("--about", action="append", help="of a failure's trace, show only lines with this word")
    parser.add_argument("--keep-going", action="store_true", help="list every seed that fails, with no trace")
    parser.add_argument("--postgres", action="store_true", help="use a PostgreSQL server that it starts")
    options = parser.parse_args()
    with closing(PostgresServer()) if options.postgres else nullcontext() as server:
        simulate(options, server)


def episode(seed, server):
    if server is None:
        return World(seed).run()
    url = server.new_database()
    try:
        return World(seed, open_dialect=partial(stores.postgres, url)).run()
    finally:
        server.drop_database(url)


def simulate(options, server):
    tally, steps, failures, began = Counter(), 0, 0, time.monotonic()
    for seed in itertools.count(options.seed):
        world = episode(seed, server)
        tally += world.scheduler.tally
        steps += world.scheduler.steps
        if violation := world.scheduler.violation:
            failures += 1
            if not options.keep_going:
                sys.exit(world.story(options.about))
            print(f"seed {seed}: {violation}", flush=True)
        if steps >= options.steps:
            break
    for name, count in sorted(tally.items()):
        print(f"{count:>9,}  {name}")
    seconds = f"{time.monotonic() - began:.0f} s ({time.process_time():.0f} s of CPU)"
    print(f"{steps:,} steps over seeds {options.seed} to {seed}, in {seconds}: {failures} failed")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
