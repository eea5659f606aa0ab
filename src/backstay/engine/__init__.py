"""Clearing, sending and settling calls."""
