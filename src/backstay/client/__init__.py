"""Reaching the operations, in process or over HTTP."""
