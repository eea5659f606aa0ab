"""Releases that differ in one file, each with a folder of its own to start workers from."""

import shutil
from unittest.mock import patch

from tests.support.project import Project
from tests.support.shipping import _findings_once

NO_PROBES = ("--waive", "probe", "--reason", "a test")


def edition(project, name, **manifest):
    """Create and evaluate a release whose prompt is `name`, and return a copy of the project that serves only it."""
    project.write("edition.txt", name)
    project.record_eval(project.create(name, **{"files": ["edition.txt"]} | manifest))
    copy = Project(project.root.with_name(f"deployed-{name}"), project.database_url)
    shutil.copytree(project.root, copy.root, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    copy.agents, copy.processes = project.agents, project.processes
    return copy


def promote(project, release, *options, status=0):
    """Promote with the `workers` gate in force."""
    with patch("backstay.evidence.validation.code_findings", _findings_once):
        return project.json("promote", release, *NO_PROBES, *options, status=status)


def start_rollout(project, first=None, **second):
    """Promote r2 while a worker of r1 is live. Returns that worker, and one of r2."""
    one, two = edition(project, "one", **first or {}), edition(project, "two", **second)
    promote(project, "r1")
    old = one.connect(name="old")
    assert promote(project, "r2")["outgoing"] == {"r1": 1}
    return old, two.connect(name="new")


def stages(project):
    return project.json("status")["stages"]
