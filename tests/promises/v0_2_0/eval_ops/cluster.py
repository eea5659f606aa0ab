import os

import httpx

import backstay

client = httpx.Client(base_url=os.environ.get("CLUSTER_URL", ""))


def launch_rerun_job(case_ids: list[str], priority: int = 3) -> dict:
    """Run the cases again."""
    headers = {"Idempotency-Key": backstay.current().idempotency_key}
    return client.post("/jobs", json={"case_ids": case_ids}, headers=headers).raise_for_status().json()


def find_job(effect):
    job = client.get(f"/keys/{effect.idempotency_key}").raise_for_status().json()
    return backstay.Found(job) if job else backstay.Absent()


def cancel_job(effect):
    response = client.delete(
        f"/jobs/{effect.receipt['job']}",
        headers={"Idempotency-Key": backstay.current().idempotency_key},
    )
    if response.status_code == 409:
        raise backstay.Failed("the job has already finished")
    return response.raise_for_status().json()


def notify(text: str) -> dict:
    return {"told": text}
