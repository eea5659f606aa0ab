budgets:
  - {tool: launch_rerun_job, calls: 200, per: release, window: 1d}
