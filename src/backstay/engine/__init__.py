"""The operations that a worker asks of the store, and what a worker needs in order to run a release's code.

The modules here hold operations: `fencing` and `settlement` are the two halves of a call, and `runs` enters and leaves
a run. `loading` loads a release's code, `outgoing` watches what a tool sends, and `processes` runs code in a child.
"""
