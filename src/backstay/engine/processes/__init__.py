"""Runs a release's code in child processes, and lets a process know that an eval started it."""
