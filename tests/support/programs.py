"""Other makers' programs that tests run, installed at pinned versions into `.tools/` on first use."""

import fcntl
import subprocess
import sys
from pathlib import Path

TOOLS = Path(__file__).parents[2] / ".tools"


def installed(name, *commands):
    folder = TOOLS / name
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "installed").open("a+") as marker:
        fcntl.flock(marker, fcntl.LOCK_EX)
        marker.seek(0)
        if marker.read() != (wanted := repr(commands[-1])):
            for command in commands:
                subprocess.run(command, cwd=folder, check=True)
            marker.truncate(0)
            marker.write(wanted)
    return folder


def installed_from_pypi(name, *pins):
    """In an environment of its own, whose `bin` folder it returns."""
    return installed(name, [sys.executable, "-m", "venv", "."], ["bin/python", "-m", "pip", "install", *pins]) / "bin"
