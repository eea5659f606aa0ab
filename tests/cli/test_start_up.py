"""The commands that an operator reaches for first import nothing heavy."""

import subprocess
import sys

import pytest

_SCRIPT = """
import sys
from backstay.cli import main

for line in ("status", "effects", "runs list", "release list", "halt", "resume"):
    main(line.split(), standalone_mode=False)
heavy = {"asyncio", "genai_prices", "httpx", "httpx2", "jsonschema_rs", "pydantic", "rich", "ruamel.yaml", "yaml"}
sys.exit(sorted(heavy & set(sys.modules)) or 0)
"""


@pytest.mark.parametrize("store_kind", ["sqlite"], indirect=True)
def test_the_first_commands_import_no_heavy_library(project):
    project.ship()
    project.write("backstay.yaml", "agent: eval-ops\ntools: {}\n")

    done = subprocess.run([sys.executable, "-c", _SCRIPT], cwd=project.root, capture_output=True, text=True)

    assert (done.returncode, done.stderr) == (0, "")
