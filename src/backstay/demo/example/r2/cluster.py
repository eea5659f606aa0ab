"""The agent's one tool, with the means to look for its effect and to undo it."""

import json
import os
from urllib.request import Request, urlopen

import backstay


def launch_rerun_job(case_ids: list[str], eval_set_sha: str) -> dict:
    """Launch a job that runs these eval cases again, from this revision of the eval set."""
    job = {"key": backstay.current().idempotency_key, "case_ids": case_ids, "eval_set_sha": eval_set_sha}
    return _ask("POST", "/jobs", job)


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
