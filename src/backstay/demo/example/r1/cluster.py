"""The agent's one tool, with the means to look for its effect and to undo it."""

import json
import os
from urllib.request import Request, urlopen

import backstay


def launch_rerun_job(case_ids: list[str]) -> dict:
    """Launch a job that runs these eval cases again."""
    return _ask("POST", "/jobs", {"key": backstay.current().idempotency_key, "case_ids": case_ids})


def find_job(effect: backstay.Effect) -> backstay.Found | backstay.Absent:
    jobs = _ask("GET", f"/jobs?key={effect.idempotency_key}")["jobs"]
    return backstay.Found(jobs[0]) if jobs else backstay.Absent()


def cancel_job(effect: backstay.Effect) -> dict:
    return _ask("DELETE", f"/jobs/{effect.receipt['job']}")


def _ask(method: str, path: str, body: dict | None = None) -> dict:
    headers = {"Authorization": f"Bearer {os.environ['CLUSTER_TOKEN']}"}
    request = Request(os.environ["CLUSTER_URL"] + path, body and json.dumps(body).encode(), headers, method=method)
    with urlopen(request, timeout=10) as response:
        return json.load(response)
