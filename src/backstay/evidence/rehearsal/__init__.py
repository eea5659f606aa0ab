"""Tries a release's own code on copies of real state, queued work and calls."""
