"""The agent: it reads each eval suite's results for a night, and launches jobs to re-run cases.

`python agent.py` is a worker. Each line of its input has a night, and the first and last suite to look at.
"""

import json
import sys
from collections import Counter
from pathlib import Path

import model

import backstay


def triage(run: backstay.Run, results: dict) -> list[backstay.Result]:
    # The model, its settings and the prompt come from the release, so they roll back with it.
    release = run.release
    calls = model.complete(release.model.id, release.prompts["system"], results, **release.sampling)
    return [run.plan(tool, args).dispatch() for tool, args in calls]


def work(agent: backstay.Agent, night: str, first: str, last: str) -> str:
    results = json.loads(Path(__file__).with_name("results.json").read_text())
    name = f"{night}, suite {first}," if first == last else f"{night}, suites {first} to {last},"
    outcomes = Counter()
    try:
        for suite in range(int(first), int(last) + 1):
            with agent.run(f"{night}-{suite}") as run:
                outcomes.update("replayed" if each.replayed else each.outcome for each in triage(run, results))
    except backstay.Refused as refusal:
        return f"{name} refused: {refusal.message}"
    return f"{name} under {run.release.id}: " + ", ".join(f"{count} {name}" for name, count in outcomes.items())


if __name__ == "__main__":
    with backstay.connect("eval-ops") as agent:
        print("ready", flush=True)
        for line in sys.stdin:
            print(work(agent, *line.split()), flush=True)
