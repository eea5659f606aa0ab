"""The agent: it reads a night's eval results and launches jobs to re-run cases.

`python agent.py` is a worker. It takes the name of a night on each line of its input.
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


def work(agent: backstay.Agent, night: str) -> str:
    results = json.loads(Path(__file__).with_name("results.json").read_text())
    try:
        with agent.run(night) as run:
            outcomes = Counter("replayed" if result.replayed else result.outcome for result in triage(run, results))
    except backstay.Refused as refusal:
        return f"{night} refused: {refusal.message}"
    return f"{night} under {run.release.id}: " + ", ".join(f"{count} {name}" for name, count in outcomes.items())


if __name__ == "__main__":
    with backstay.connect("eval-ops") as agent:
        print("ready", flush=True)
        for line in sys.stdin:
            print(work(agent, line.strip()), flush=True)
