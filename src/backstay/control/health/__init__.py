"""Counts and reports what each release does, judges new releases by it, and acts on the verdicts."""
