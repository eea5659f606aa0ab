"""Running a release's own code in a child process, on a temporary checkout."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, Any, Literal, Self

import msgspec

from backstay.core.errors import BackstayError, InvalidInput, Refused, StoreUnavailable
from backstay.core.release import Bundle
from backstay.engine.apart.child import MARK, Answer, Context, Request
from backstay.manifest.checkout import checkout

__all__ = ["Apart", "ApartError", "Context"]

DEFAULT_TIMEOUT = 60.0
_STARTUP_TIMEOUT = 60.0
_OUTPUT_KEPT = 2000
_OUR_ERRORS = {error.__name__: error for error in (BackstayError, Refused, InvalidInput, StoreUnavailable)}

Cause = Literal["raised", "exited", "timeout"]


class ApartError(BackstayError):
    """A call gave no result. If `started` is false, none of it ran."""

    def __init__(self, message: str, *, cause: Cause, started: bool, output: str = "") -> None:
        super().__init__(message, details={"cause": cause, "started": started, "output": output})
        self.cause = cause
        self.started = started
        self.output = output
        """The end of what the child printed."""


class Apart:
    """One child for many calls, one call at a time. `env` is the child's whole environment.

    This keeps a release's modules and crashes away from the caller. It is no sandbox.
    """

    def __init__(self, bundle: Bundle, env: Mapping[str, str] | None = None, *, keep_cwd: bool = False) -> None:
        self._bundle = bundle
        self._env = env
        self._keep_cwd = keep_cwd
        self._lock = threading.Lock()
        self._child: _Child | None = None

    def __enter__(self) -> Self:
        self._scratch = tempfile.TemporaryDirectory(prefix="backstay-", ignore_cleanup_errors=True)
        self.root = Path(self._scratch.name).resolve() / "release"
        try:
            checkout(self._bundle, self.root)
            self.root.with_name("spec.json").write_bytes(msgspec.json.encode(self._bundle.spec))
        except BaseException:
            self._scratch.cleanup()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self._stop()
        self._scratch.cleanup()

    def call(self, function: str, *args: Any, timeout: float = DEFAULT_TIMEOUT) -> Any:
        """The JSON result of `function(context, *args)` in the child, for one of our own `module:function`.

        The timeout counts from when the function starts. Backstay's own errors are raised again here;
        any other ending is an `ApartError`.
        """
        request = msgspec.json.encode(Request(function, list(args)))
        with self._lock:
            if self._child is None or self._child.has_ended():
                self._stop()
                self._child = _Child(self.root, self._env, None if self._keep_cwd else self.root)
            try:
                answer = self._child.ask(request, timeout)
            except BaseException:
                self._stop()
                raise
            if answer.kind == "returned":
                return answer.value
            if answer.error in _OUR_ERRORS:
                raise _OUR_ERRORS[answer.error](answer.message, hint=answer.hint, details=answer.value)
            started, output = answer.kind == "raised", self._child.output()
            raise ApartError(answer.message, cause="raised", started=started, output=output)

    def _stop(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            child.kill()


class _Child:
    def __init__(self, root: Path, env: Mapping[str, str] | None, cwd: Path | None) -> None:
        self._log = root.with_name("output.log")
        self._answers: SimpleQueue[Answer | None] = SimpleQueue()
        self._requests: SimpleQueue[bytes | None] = SimpleQueue()
        self._silent = False
        """The channel has closed, so all that the child said has been heard."""
        self._killed = False
        arguments = ["-B", "-P", "-u", "-m", "backstay.engine.apart.child", str(root), str(os.getpid())]
        try:
            with self._log.open("wb") as log:
                self._process = subprocess.Popen(
                    [sys.executable, *arguments],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    cwd=cwd,
                    env=env,
                    start_new_session=True,
                )
        except OSError as error:
            raise ApartError(f"no process could be started: {error}", cause="exited", started=False) from None
        # Threads, so that a child that neither reads nor writes can't hold the caller past its timeout.
        threading.Thread(target=self._write, args=[self._process.stdin], daemon=True).start()
        threading.Thread(target=self._read, args=[self._process.stdout], daemon=True).start()

    def ask(self, request: bytes, timeout: float) -> Answer:
        self._requests.put(request)
        started, allowed = False, _STARTUP_TIMEOUT
        while answer := self._next(allowed):
            if answer.kind != "started":
                return answer
            started, allowed = True, timeout
        timed_out = not self.has_ended() and not self._silent
        self.kill()
        # What it said just before it died still counts.
        while not self._silent and (answer := self._last_words()):
            if answer.kind != "started":
                return answer
            started = True
        started = started or not self._silent
        if timed_out:
            message = f"the release's code gave no answer in {allowed:g} s, and was stopped"
        else:
            status = self._process.returncode
            message = f"the release's code ended its process ({'signal' if status < 0 else 'status'} {abs(status)})"
        raise ApartError(message, cause="timeout" if timed_out else "exited", started=started, output=self.output())

    def _next(self, timeout: float) -> Answer | None:
        deadline = time.monotonic() + timeout
        # In short waits, because a process that the child forked can keep the channel open after it.
        while (left := deadline - time.monotonic()) > 0 and not self.has_ended():
            with suppress(Empty):
                return self._take(min(left, 0.2))
        return None

    def _last_words(self) -> Answer | None:
        with suppress(Empty):
            return self._take(2.0)
        return None

    def _take(self, timeout: float) -> Answer | None:
        answer = self._answers.get(timeout=timeout)
        self._silent = answer is None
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
                if line.startswith(MARK):
                    self._answers.put(msgspec.json.decode(line[len(MARK) :], type=Answer))
        self._answers.put(None)
