import subprocess
import sys

import pytest


@pytest.fixture
def backstay(tmp_path):
    """The command as a user runs it, in an empty folder with the default store."""

    def run(*args, status=0):
        command = [sys.executable, "-m", "backstay", *args]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done

    return run
