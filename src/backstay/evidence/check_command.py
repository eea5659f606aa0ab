"""Running a release's check command. Call it in a child process, whose end also ends whatever the command started."""

import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path


def run_for_tail(
    command: Sequence[str], cwd: Path, tail_bytes: int, environment: Mapping[str, str] | None = None
) -> tuple[int, str]:
    """Its exit status, and the end of what it printed on either stream."""
    # A file and not a pipe, which a daemon left behind by the command would hold open.
    with tempfile.TemporaryFile() as log:
        status = subprocess.call(command, cwd=cwd, env=environment, stdout=log, stderr=log)
        log.seek(max(0, log.seek(0, os.SEEK_END) - tail_bytes))
        return status, log.read().decode(errors="replace")
