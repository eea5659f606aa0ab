arguments:
  launch_rerun_job: {properties: {case_ids: {maxItems: 2}}}
