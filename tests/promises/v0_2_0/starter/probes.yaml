# Each probe runs a tool's real code against a fake API. `expect` was recorded from one release:
# read it, correct what is wrong, and commit it. Editing this file makes no new release.
probes:
  write_note:
    tool: write_note
    args: {text: text-1}
    expect:
      calls:
        - tool: write_note
          args: {text: text-1}
          effect: write
          decision: allowed
      requests: []
