"""The supervised process, with all that it starts. They share a process group, which never outlives the supervisor."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from backstay.core.errors import InvalidInput

# The pipe closes however the supervisor ends, also by SIGKILL. No portable signal says that a parent has died.
_GUARD = """
import os, signal, sys, time
group = int(sys.stdin.read() or 0)
try:
    if group:
        os.killpg(group, signal.SIGTERM)
        give_up_at = time.monotonic() + float(sys.argv[1])
        while time.monotonic() < give_up_at:
            time.sleep(0.05)
            os.killpg(group, 0)
        os.killpg(group, signal.SIGKILL)
except OSError:
    pass
"""
_ORPHAN_SECONDS = 5.0


def reap_orphans(children: Iterable["Child"]) -> None:
    """Collects the exit status of other processes' orphans, which a container's first process inherits."""
    own = {process.pid: process for child in children for process in child.processes}
    with suppress(ChildProcessError):
        # It only looks at first, so that `subprocess` still gets the status of its own.
        while exited := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if exited.si_pid not in own:
                os.waitpid(exited.si_pid, 0)
            elif own[exited.si_pid].poll() is None:
                return


class Child:
    """A running command, and its process group."""

    def __init__(
        self, command: Sequence[str], cwd: Path, environment: Mapping[str, str], grace: float, fds: Sequence[int] = ()
    ) -> None:
        self.started_at = time.monotonic()
        self._guard = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _GUARD, str(min(grace, _ORPHAN_SECONDS))],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        assert self._guard.stdin
        try:
            # In a session of its own it still reads the terminal, and gets Ctrl-C once: from the supervisor.
            self._process = subprocess.Popen(command, cwd=cwd, env=environment, pass_fds=fds, start_new_session=True)
        except OSError as error:
            self._dismiss_guard()
            raise InvalidInput(f"{command[0]} can't be run: {error.strerror}") from None
        self.pid = self._process.pid
        self.processes = (self._process, self._guard)
        self._guard.stdin.write(str(self.pid).encode())

    def status(self) -> int | None:
        """Returns the exit status as a shell gives it, so 128 plus the number of a signal. None while it runs."""
        status = self._process.poll()
        return 128 - status if status and status < 0 else status

    def signal(self, number: int) -> None:
        """Signals the process alone, since the rest of its group may not expect the signal."""
        self._process.send_signal(number)

    def signal_all(self, number: int) -> bool:
        """Signals the whole group. Returns False if none of it is left."""
        try:
            os.killpg(self.pid, number)
        except (ProcessLookupError, PermissionError):
            return False
        return True

    def has_gone(self) -> bool:
        """Returns whether the process and all of its group have exited."""
        return self._process.poll() is not None and not self.signal_all(0)

    def close(self) -> None:
        """Kills what is left of the group."""
        self.signal_all(signal.SIGKILL)
        self._process.wait()
        self._dismiss_guard()

    def _dismiss_guard(self) -> None:
        self._guard.kill()
        self._guard.communicate()
