"""What an agent holds: a connection, a worker's lease and its runs.

A call goes from `run` through `session` to `dispatch`, which asks `engine/fencing.py` and runs the tool.
"""
