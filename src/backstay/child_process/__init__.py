"""Runs a user's code in a child Python, which the operating system can contain."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, TYPE_CHECKING, Any, Literal, Self

import msgspec

from backstay.child_process.child import PREFIX, ChildAnswer, ChildRequest
from backstay.child_process.sandbox import Activity, Sandbox, enforced
from backstay.core.errors import BackstayError, InvalidInput, Refused, StoreUnavailable

if TYPE_CHECKING:
    from backstay.child_process.fork_server import ForkedProcess, ForkServer

DEFAULT_TIMEOUT = 60.0
_STARTUP_TIMEOUT = 60.0
_OUTPUT_KEPT = 2000
_OUR_ERRORS = {error.__name__: error for error in (BackstayError, Refused, InvalidInput, StoreUnavailable)}
_SERVE = "from backstay.child_process.child import serve; serve()"

Cause = Literal["raised", "exited", "timeout"]


class ChildError(BackstayError):
    """A call gave no result. If `started` is false, none of it ran."""

    def __init__(
        self, message: str, *, cause: Cause, started: bool, output: str = "", status: int | None = None
    ) -> None:
        super().__init__(message, details={"cause": cause, "started": started, "output": output})
        self.cause = cause
        self.started = started
        self.output = output
        """The end of what the child printed."""
        self.status = status
        """The child's exit status, if it ended."""


def start_process(
    command: Sequence[str], sandbox: Sandbox | None, activity: Activity, **options: Any
) -> subprocess.Popen[bytes]:
    """Starts any program, as `subprocess.Popen` does. What the sandbox denies is added to `activity`."""
    start: partial[subprocess.Popen[Any]] = partial(subprocess.Popen, command, **options)
    if sandbox is None or enforced(sandbox) is None:
        return start()
    from backstay.child_process.linux import start_restricted

    return start_restricted(sandbox, activity, start)


class ChildProcess:
    """A child Python that takes one call at a time. It starts at the first call, and is replaced if it ends.

    `scratch` is a folder for its log, and `env` its whole environment. With no `sandbox`, it only keeps the user's
    modules and crashes away from the caller.
    """

    def __init__(
        self,
        scratch: Path,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        sandbox: Sandbox | None = None,
        forks: "ForkServer | None" = None,
    ) -> None:
        self.activity = Activity()
        self._log = scratch / "output.log"
        self._env = env
        self._cwd = cwd
        self._sandbox = sandbox
        self._forks = forks
        self._lock = threading.Lock()
        self._connection: _Connection | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def call(
        self, function: str, *args: Any, timeout: float = DEFAULT_TIMEOUT, context: ChildRequest | None = None
    ) -> Any:
        """Returns the JSON result of `module:function` in the child. The timeout counts from when it starts.

        Backstay's own errors are raised again here, and any other ending is a `ChildError`.
        """
        request = msgspec.json.encode(ChildRequest(function, list(args), context))
        with self._lock:
            if self._connection is None or self._connection.has_ended():
                self.stop()
                self._connection = _Connection(self._start(), self._log)
            try:
                answer = self._connection.ask(request, timeout)
            except BaseException:
                self.stop()
                raise
            if answer.kind == "returned":
                return answer.value
            if answer.error in _OUR_ERRORS:
                raise _OUR_ERRORS[answer.error](answer.message, hint=answer.hint, details=answer.value)
            started, output = answer.kind == "raised", self._connection.output()
            raise ChildError(answer.message, cause="raised", started=started, output=output)

    def stop(self) -> None:
        """Kills the child and its process group."""
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.kill()

    def _start(self) -> "subprocess.Popen[bytes] | ForkedProcess":
        sandbox = self._sandbox and enforced(self._sandbox)
        try:
            with self._log.open("wb") as log:
                if sandbox and self._forks and self._env and self._cwd:
                    return self._forks.start(self._env, self._cwd, log, sandbox, self.activity)
                return start_process(
                    [sys.executable, "-B", "-P", "-u", "-c", _SERVE],
                    sandbox,
                    self.activity,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    cwd=self._cwd,
                    env=self._env,
                    start_new_session=True,
                )
        except OSError as error:
            raise ChildError(f"no process could be started: {error}", cause="exited", started=False) from None


class _Connection:
    """The pipes to one running child."""

    def __init__(self, process: "subprocess.Popen[bytes] | ForkedProcess", log: Path) -> None:
        self._process = process
        self._log = log
        self._answers: SimpleQueue[ChildAnswer | None] = SimpleQueue()
        self._requests: SimpleQueue[bytes | None] = SimpleQueue()
        self._is_drained = False
        """The pipe has closed, and every answer has been taken."""
        self._killed = False
        # Threads do the I/O, so that a child that neither reads nor writes can't hold the caller past its timeout.
        threading.Thread(target=self._write, args=[process.stdin], daemon=True).start()
        threading.Thread(target=self._read, args=[process.stdout], daemon=True).start()

    def ask(self, request: bytes, timeout: float) -> ChildAnswer:
        self._requests.put(request)
        started, allowed = False, _STARTUP_TIMEOUT
        while answer := self._next(allowed):
            if answer.kind != "started":
                return answer
            started, allowed = True, timeout
        timed_out = not self.has_ended() and not self._is_drained
        self.kill()
        # An answer that was written just before the child died still counts.
        while not self._is_drained and (answer := self._remaining()):
            if answer.kind != "started":
                return answer
            started = True
        started = started or not self._is_drained
        status = self._process.wait()
        if timed_out:
            message = f"the release's code gave no answer in {allowed:g} s, and was stopped"
        else:
            message = f"the release's code ended its process ({'signal' if status < 0 else 'status'} {abs(status)})"
        cause: Cause = "timeout" if timed_out else "exited"
        raise ChildError(message, cause=cause, started=started, output=self.output(), status=status)

    def _next(self, timeout: float) -> ChildAnswer | None:
        deadline = time.monotonic() + timeout
        # The waits are short, because a process that the child forked can keep the pipe open after it.
        while (left := deadline - time.monotonic()) > 0 and not self.has_ended():
            with suppress(Empty):
                return self._take(min(left, 0.2))
        return None

    def _remaining(self) -> ChildAnswer | None:
        with suppress(Empty):
            return self._take(2.0)
        return None

    def _take(self, timeout: float) -> ChildAnswer | None:
        answer = self._answers.get(timeout=timeout)
        self._is_drained = answer is None
        return answer

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def output(self) -> str:
        with self._log.open("rb") as log:
            log.seek(max(0, self._log.stat().st_size - _OUTPUT_KEPT))
            return log.read(_OUTPUT_KEPT).decode(errors="replace")

    def kill(self) -> None:
        if self._killed:
            return
        self._killed = True
        if sys.platform != "win32":
            # The child leads its own group, so this also ends whatever it started.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.wait()
        self._requests.put(None)

    def _write(self, pipe: IO[bytes]) -> None:
        with suppress(OSError), pipe:
            while request := self._requests.get():
                pipe.write(request + b"\n")
                pipe.flush()

    def _read(self, pipe: IO[bytes]) -> None:
        with suppress(msgspec.DecodeError), pipe:
            for line in pipe:
                # Start-up hooks can print before the child has moved its output aside.
                if line.startswith(PREFIX):
                    self._answers.put(msgspec.json.decode(line[len(PREFIX) :], type=ChildAnswer))
        self._answers.put(None)
