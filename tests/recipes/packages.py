"""The packages that the recipes are tested against. Each set has an environment of its own in `.tools/`."""

import shutil
import sys
import tomllib
from pathlib import Path

from tests.support.namespace import unavailable
from tests.support.programs import installed

ROOT = Path(__file__).parents[2]
PINS = {
    "anthropic": ["anthropic==2.25.0", "celery==5.7.0", "temporalio==1.38.0"],
    "claude-agent-sdk": ["claude-agent-sdk==0.2.205"],
    "google-adk": ["google-adk==2.17.1"],
    "crewai": ["crewai==1.15.44"],
}
TEMPORAL = "temporalio-cli=1.7.0"


def python_with(name):
    """Returns a Python that has those packages and this checkout."""
    uv = [sys.executable, "-m", "uv", "--quiet"]
    # Listed, so that a change to them installs again.
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    create = [*uv, "venv", "--allow-existing", "--no-project", "--python", sys.executable, "."]
    install = [*uv, "pip", "install", "--python", "bin/python", "--editable", str(ROOT), *needs, *PINS[name]]
    return installed(f"recipes-{name}", create, install) / "bin/python"


def temporal_server():
    """Returns the program that runs Temporal's development server."""
    if not shutil.which("micromamba"):
        unavailable("these tests install Temporal's server with micromamba")
    create = ["micromamba", "create", "-y", "-q", "-p", "./server", "-c", "conda-forge", TEMPORAL]
    return installed("temporal", create) / "server/bin/temporal"
