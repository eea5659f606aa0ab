tools: [launch_*, refund]
destinations: ["*.internal.example.com", pay.example.com]
credentials:
  CLUSTER_TOKEN: [jobs.*]
limits: {timeout: 60, retries: 3, queue: 5000}
arguments:
  refund: {properties: {cents: {maximum: 50000}}}
approval:
  refund: {properties: {cents: {minimum: 10000}}}
  launch_training: true
evals: {min_pass_rate: 0.95, suites: [smoke]}
gates: {probe: false}
canary: {failed_margin: 0.02, min_seconds: 1800}
drain_timeout: 600
