"""The agent's eval. No case in it is broken rather than flaky, which is how a bad release gets through."""

import json
import os
from pathlib import Path

from agent import triage

import backstay

NIGHTS = {"quiet night": [], "one flaky case": ["c-001"], "two flaky cases": ["c-001", "c-002"]}

cases = []
with backstay.connect("eval-ops") as agent:
    for name, flaky in NIGHTS.items():
        with agent.run(name) as run:
            results = triage(run, {"eval_set_sha": "0000000", "flaky": flaky, "broken": []})
        passed = [result.outcome for result in results] == [backstay.Outcome.SUCCEEDED] * len(flaky)
        cases.append({"name": name, "status": "passed" if passed else "failed"})

Path(os.environ["BACKSTAY_EVAL_REPORT"]).write_text(json.dumps({"suite": "triage", "cases": cases}))
