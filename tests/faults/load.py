"""The workers' side: lanes of runs, each of which wants three effects, once each."""

import asyncio
import logging
import os
import threading
import time
import traceback

import backstay
from tests.support.project import AGENT, cases

TOOLS = ("launch", "launch_keyed", "launch")
_TRIES = 3
_EXPECTED = (backstay.OutcomeError, backstay.StoreUnavailable, backstay.Refused)


def run_id(lane, number):
    return f"{lane}-{number}"


def effects_of(run):
    return [f"{run}/{step}" for step in range(len(TOOLS))]


def attempt(agent, run_id):
    """Whether the run got to its end."""
    try:
        with agent.run(run_id, again="replay") as run:
            for tool, effect in zip(TOOLS, effects_of(run_id), strict=True):
                run.call(tool, cases(effect))
                run.save({"last": effect})
    except _EXPECTED:
        return False
    return True


async def attempt_async(agent, run_id):
    try:
        async with agent.run(run_id, again="replay") as run:
            for tool, effect in zip(TOOLS, effects_of(run_id), strict=True):
                await run.acall(tool, cases(effect))
    except _EXPECTED:
        return False
    return True


def _connect_once_the_store_is_up(root):
    while True:
        try:
            return backstay.connect(AGENT, manifest=root, worker=False)
        except backstay.StoreUnavailable:
            time.sleep(0.05)


def work(root, environment, lanes, progress, surprises, stop):
    """Starts each lane at the run that its last worker had reached. Odd lanes are async."""
    os.environ.update(environment)
    logging.disable()
    agent = _connect_once_the_store_is_up(root)

    def follow(lane):
        with asyncio.Runner() as runner:
            while not stop.value:
                run = run_id(lane, progress[lane])
                for _ in range(_TRIES):
                    try:
                        if runner.run(attempt_async(agent, run)) if lane % 2 else attempt(agent, run):
                            break
                    except Exception:
                        surprises[lane] += 1
                        traceback.print_exc()
                    time.sleep(0.05)
                progress[lane] += 1

    threads = [threading.Thread(target=follow, args=[lane]) for lane in lanes]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    agent.close()
