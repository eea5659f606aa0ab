import backstay

agent = backstay.connect("eval-ops")

with agent.run("nightly-0102", tenant="acme") as run:
    prompt = run.release.prompts["system"]  # with run.release.model.id and run.release.sampling
    receipt = run.call("launch_rerun_job", {"case_ids": ["c-102"]})
    run.save({"done": 1})
