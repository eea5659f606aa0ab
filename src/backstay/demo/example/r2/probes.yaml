env: {CLUSTER_URL: "http://127.0.0.1"}
probes:
  launch-one:
    tool: launch_rerun_job
    args: {case_ids: [c-001], eval_set_sha: 9f3c2ab}
    answers:
      - {request: POST */jobs, json: {job: job-1}}
    expect:
      calls:
        - {tool: launch_rerun_job, args: {case_ids: [c-001], eval_set_sha: 9f3c2ab}, effect: write, decision: allowed}
      requests:
        - {request: POST 127.0.0.1/jobs, body: {case_ids: [c-001], eval_set_sha: 9f3c2ab}}
