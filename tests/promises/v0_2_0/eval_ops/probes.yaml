env: {CLUSTER_URL: "https://cluster.example.com"}
probes:
  launch-one:
    tool: launch_rerun_job
    args: {case_ids: [c-102]}
    answers:
      - {request: POST */jobs, status: 201, json: {job: job-1}}
    expect:
      calls:
        - {tool: launch_rerun_job, args: {case_ids: [c-102], priority: 3}, effect: write, decision: allowed}
      requests:
        - {request: POST cluster.example.com/jobs, body: {case_ids: [c-102]}}
  too-many:
    tool: launch_rerun_job
    args: {case_ids: [c-1, c-2, c-3]}
    expect:
      calls: [{tool: launch_rerun_job, decision: blocked}]
