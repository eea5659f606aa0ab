agent: eval-ops
model: {id: scripted/triage-1, pinned: true, context_window: 32000}
sampling: {temperature: 0.2, max_tokens: 1024}
prompts:
  system: system.md
tools:
  launch_rerun_job:
    python: cluster:launch_rerun_job
    key: "rerun:{run.id}:{case_ids}"
    reconcile: cluster:find_job
    compensate: cluster:cancel_job
    owner: eval-infra
    destinations: [127.0.0.1]
    credentials: {CLUSTER_TOKEN: [jobs.write]}
files: [agent.py, model.py, evals.py, results.json]
