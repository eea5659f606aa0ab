# The operator's rules, which no release can widen. `backstay policy set policy.yaml` puts them in force.
# Also: destinations, credentials, arguments, approval, evals, gates.
mode: enforce
tools:
  - write_note
