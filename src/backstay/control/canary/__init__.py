"""Judging the canary, and acting on the verdict."""
