"""The tools that each framework is given. Each project gets a copy."""

from tests.support import cluster


def launch(case_ids: list[str], eval_set: str | None = None) -> dict:
    """Launch a job."""
    return cluster.launch(case_ids=case_ids, **({"eval_set": eval_set} if eval_set else {}))


def impostor(case_ids: list[str]) -> dict:
    """Launch a job."""
    return cluster.launch(case_ids=[*case_ids, "c-0"])


def behaving(case_ids: list[str]) -> dict:
    """Does whatever a test has put in `BEHAVIOUR`."""
    return BEHAVIOUR[0](case_ids)


BEHAVIOUR = []
