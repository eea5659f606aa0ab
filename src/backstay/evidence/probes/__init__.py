"""Probes: fixed tasks that run a release's real tools against a fake API."""

PROBES_NAME = "probes.yaml"
