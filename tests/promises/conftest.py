import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.promises.cluster import Cluster
from tests.support.project import Project

FROZEN = Path(__file__).with_name("v0_2_0")


@pytest.fixture
def cluster(monkeypatch):
    with Cluster() as cluster:
        for name, value in cluster.environment.items():
            monkeypatch.setenv(name, value)
        yield cluster


@pytest.fixture
def frozen(tmp_path, monkeypatch):
    """Gives a project in a copy of one of the folders that 0.2.0 documented or drafted."""
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    projects = []

    def copy(name):
        projects.append(Project(tmp_path / name, None))
        shutil.copytree(FROZEN / name, tmp_path / name, dirs_exist_ok=True)
        return projects[-1]

    yield copy
    for project in projects:
        project.close()
