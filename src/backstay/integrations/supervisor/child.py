"""The supervised process, with all that it starts. They share a process group, which never outlives the supervisor."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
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


class Child:
    def __init__(self, command: Sequence[str], cwd: Path, environment: Mapping[str, str], grace: float) -> None:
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
            self._process = subprocess.Popen(command, cwd=cwd, env=environment, start_new_session=True)
        except OSError as error:
            self._dismiss_guard()
            raise InvalidInput(f"{command[0]} can't be run: {error.strerror}") from None
        self.pid = self._process.pid
        self._guard.stdin.write(str(self.pid).encode())

    def status(self) -> int | None:
        """As a shell gives it: 128 and the signal's number, if one ended it."""
        status = self._process.poll()
        return 128 - status if status and status < 0 else status

    def signal(self, number: int) -> None:
        """To the process alone: its helpers may not expect the signal."""
        self._process.send_signal(number)

    def signal_all(self, number: int) -> bool:
        """False if none is left."""
        try:
            os.killpg(self.pid, number)
        except (ProcessLookupError, PermissionError):
            return False
        return True

    def finish(self, grace: float) -> bool:
        """Waits for them all, and then kills what is left. False if it had to."""
        give_up_at = time.monotonic() + grace
        while (lives := self._any_lives()) and time.monotonic() < give_up_at:
            time.sleep(0.02)
        if lives:
            self.signal_all(signal.SIGKILL)
        self._process.wait()
        self._dismiss_guard()
        return not lives

    def _any_lives(self) -> bool:
        if self._process.poll() is None:
            return True
        # As a container's first process, the supervisor inherits the orphans, and a zombie counts as a member.
        with suppress(ChildProcessError):
            while os.waitpid(-self.pid, os.WNOHANG)[0]:
                pass
        return self.signal_all(0)

    def _dismiss_guard(self) -> None:
        self._guard.kill()
        self._guard.communicate()
