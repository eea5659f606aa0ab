env: {CLUSTER_URL: "http://127.0.0.1"}
probes:
  launch-one:
    tool: launch_rerun_job
    args: {case_ids: [c-001]}
    answers:
      - {request: POST */jobs, json: {job: job-1}}
    expect:
      calls:
        - {tool: launch_rerun_job, args: {case_ids: [c-001]}, effect: write, decision: allowed}
      requests:
        - {request: POST 127.0.0.1/jobs, body: {case_ids: [c-001]}}
