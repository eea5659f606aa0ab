"""Promoting a release in a test that is about something else."""


def promote(project, release):
    project.cli("promote", release, "--waive", "probe", "--waive", "workers", "--reason", "a test")
