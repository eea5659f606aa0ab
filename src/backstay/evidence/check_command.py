"""Runs a release's check command. Call it in a child process, whose end also ends whatever the command started."""

import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence

from backstay.engine.processes.release_process import Checkout
from backstay.engine.secrets import Secrets

_OUTPUT_READ = 2**16


def run_for_tail(
    child: Checkout, command: Sequence[str], length: int, environment: Mapping[str, str] | None = None
) -> tuple[int, str]:
    """Returns the command's exit status and the end of its output, on one line and with credentials redacted."""
    # A file and not a pipe, which a daemon left behind by the command would hold open.
    with tempfile.TemporaryFile() as log:
        status = subprocess.call(command, cwd=child.root, env=environment, stdout=log, stderr=log)
        log.seek(max(0, log.seek(0, os.SEEK_END) - _OUTPUT_READ))
        # Redacted before it is cut, or the cut could leave half a secret.
        printed = Secrets(child.spec).text(log.read().decode(errors="replace"))
    return status, " ".join(printed.split())[-length:] or "no output"
