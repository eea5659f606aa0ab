from pathlib import Path

import pytest

from tests.integrations.frameworks import jobs
from tests.integrations.frameworks.scripts import MODEL, driver


@pytest.fixture
def store_kind():
    return "sqlite"


@pytest.fixture
def ship(project):
    """Ships a release whose `launch` is the function that the agents have."""
    project.write("jobs.py", Path(jobs.__file__).read_text().replace("from tests.support import", "import"))
    project.describe()

    def ship(*prompt, model=MODEL, tool=None, sampling=None, **launch):
        launch = {"python": "jobs:launch", "reconcile": None} | launch
        return project.ship(
            *prompt, launch=launch, model={"id": f"openai/{model}"}, sampling=sampling or {}, tools=tool
        )

    return ship


@pytest.fixture
def chat_on(project, ship, tmp_path):
    return lambda name, mode="sync", **options: driver(name, tmp_path, project.connect(worker=False), mode, **options)


@pytest.fixture
def behave(monkeypatch):
    """Gives the tool `jobs.behaving` its body."""
    return lambda body: monkeypatch.setattr(jobs, "BEHAVIOUR", [body])
