"""A disposable worker: a checkout, a fake API, scratch databases, and none of the caller's credentials.

The operating system contains it. docs/containment.md says how, and where that ends.
"""
