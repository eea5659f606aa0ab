"""Gathers the evidence that a release works: validation, evals, probes and rehearsals."""
