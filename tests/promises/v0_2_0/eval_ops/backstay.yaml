agent: eval-ops
model:
  id: anthropic/claude-sonnet-4-5-20250929
sampling: {temperature: 0.2, max_tokens: 1024}
prompts:
  system: system.md
tools:
  launch_rerun_job:
    python: cluster:launch_rerun_job
    key: "rerun:{run.id}:{case_ids}"
    reconcile: cluster:find_job
    compensate: cluster:cancel_job
    destinations: [cluster.example.com]
    credentials: {CLUSTER_TOKEN: [jobs.write]}
files: [agent.py, "skills/**"]
