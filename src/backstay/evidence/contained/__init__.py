"""A disposable worker: a checkout, a fake API, a guard, and none of the caller's credentials.

It is there to catch mistakes in code that means no harm. It is no sandbox; docs/probes.md says where it stops.
"""
