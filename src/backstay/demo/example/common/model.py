"""A scripted stand-in for a language model. Like a real one, it does what its prompt says."""


def complete(model: str, prompt: str, results: dict, **sampling: object) -> list[tuple[str, dict]]:
    """The tool calls that it answers with."""
    cases = results["flaky"] if "only the flaky" in prompt else results["flaky"] + results["broken"]
    extra = {"eval_set_sha": results["eval_set_sha"]} if "eval_set_sha" in prompt else {}
    return [("launch_rerun_job", {"case_ids": [case], **extra}) for case in cases]
