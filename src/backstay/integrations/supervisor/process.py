"""One process of `backstay exec`: how it is started, when it is ready, and how it is stopped without losing work."""

import os
import shutil
import signal
import socketserver
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict

from backstay.control.leases import ProcessState
from backstay.core.errors import BackstayError, InvalidInput, Refused
from backstay.core.record import Record
from backstay.core.values import MIB, encode
from backstay.integrations.supervisor.proxy import Proxy, private_socket, wait_for_answer
from backstay.integrations.supervisor.watcher import Installation, ReleaseWatcher
from backstay.runtime.live_files import CHECKOUT, LISTEN_FD, SUPERVISOR
from backstay.runtime.remote_calls import ReportedOutcome, begin_call, end_call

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
_MAX_REQUEST_BYTES = 64 * MIB
HEALTHY_SECONDS = 10.0
"""A process that has run for this long has not failed to start."""
_SIGNAL_SECONDS = 0.1


def reap_orphans(groups: Iterable["ProcessGroup"]) -> None:
    """Collects the exit status of other processes' orphans, which a container's first process inherits."""
    own = {process.pid: process for group in groups for process in group.processes}
    with suppress(ChildProcessError):
        # It only looks at first, so that `subprocess` still gets the status of its own.
        while exited := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if exited.si_pid not in own:
                os.waitpid(exited.si_pid, 0)
            elif own[exited.si_pid].poll() is None:
                return


class ProcessGroup:
    """A running command with all that it starts. They share a process group, which never outlives the supervisor."""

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


class _BeginCall(Record, frozen=True, forbid_unknown_fields=True):
    call: str
    run: str
    tool: str
    args: Any
    tenant: str | None = None
    variables: dict[str, str] = {}


class _EndCall(Record, frozen=True, forbid_unknown_fields=True):
    call: str
    outcome: ReportedOutcome
    intent_id: str | None = None
    receipt: Any = None
    reason: str | None = None
    variables: dict[str, str] = {}


class _CallServer(socketserver.ThreadingUnixStreamServer):
    """The socket that a supervised process asks before each write, so that a fresh edit is never missed.

    A request is one line, `OPERATION JSON`, and its answer is one JSON value.
    """

    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, watcher: ReleaseWatcher, installation: Installation) -> None:
        self._watcher = watcher
        self._installation = installation
        self._is_closed = False
        self.has_said_ready = False
        self.takes_work = True
        """What `agent.ready()` is told."""
        self.may_send = threading.Event()
        """While it is clear, writes wait."""
        self.may_send.set()
        # Not in the project, whose path may be longer than a socket's can be. Only this user can enter it.
        self._folder = tempfile.mkdtemp(prefix="backstay-")
        self.path = str(Path(self._folder, "exec"))
        super().__init__(self.path, _CallHandler)
        threading.Thread(target=self.serve_forever, args=[0.05], name="backstay-calls", daemon=True).start()

    def close(self) -> None:
        """Stops answering, and removes the socket."""
        self._is_closed = True
        self.may_send.set()
        self.shutdown()
        self.server_close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def answer(self, operation: bytes, body: bytes) -> Any:
        """Carries out one request."""
        watcher, installation = self._watcher, self._installation
        if operation == b"ready":
            self.has_said_ready = installation.says_ready = True
            return self.takes_work
        if operation == b"end_call":
            return watcher.backend.call(end_call, **asdict(msgspec.json.decode(body, type=_EndCall)))
        if operation not in (b"check", b"begin_call"):
            raise InvalidInput("the operations are ready, check, begin_call and end_call")
        self.may_send.wait()
        if self._is_closed:
            raise Refused("the process has been stopped")
        watcher.record_drift(installation)
        if operation == b"check":
            return None
        request = asdict(msgspec.json.decode(body, type=_BeginCall))
        return watcher.backend.call(
            begin_call, **request, release=installation.release, worker=watcher.id, place=watcher.place
        )


class _CallHandler(socketserver.StreamRequestHandler):
    server: _CallServer

    def handle(self) -> None:
        operation, _, body = self.rfile.readline(_MAX_REQUEST_BYTES).partition(b" ")
        try:
            answer = self.server.answer(operation, body)
        except (BackstayError, msgspec.DecodeError, RecursionError) as error:
            answer = {"error": type(error).__name__, "message": getattr(error, "message", str(error))}
        with suppress(OSError):
            self.wfile.write(encode(answer))


class Process:
    """The command, running on one installation."""

    def __init__(
        self,
        installation: Installation,
        arguments: Sequence[str],
        watcher: ReleaseWatcher,
        proxy: Proxy | None,
        url: str,
        grace: float,
    ) -> None:
        self.installation = installation
        self.release = installation.release
        self.began_on_edits = bool(installation.checkout.files.changes())
        self.is_closed = False
        self.port: int | None = None
        """The port of its private socket, under `--listen`."""
        self.answered_at: float | None = None
        """When it first answered a request there."""
        self._watcher = watcher
        self._proxy = proxy
        self._grace = grace
        self._calls = _CallServer(watcher, installation)
        root = installation.checkout.root
        variables = os.environ | installation.setup.variables | {"BACKSTAY_URL": url, SUPERVISOR: self._calls.path}
        variables |= {"BACKSTAY_AGENT": installation.checkout.spec.agent, "BACKSTAY_RELEASE": self.release}
        variables |= {CHECKOUT: str(root), "PWD": str(root)}
        # Only the process keeps its socket open, so that a connection to a dead one is refused.
        with ExitStack() as sockets, ExitStack() as on_failure:
            on_failure.callback(self._calls.close)
            fds = []
            if proxy:
                listener = sockets.enter_context(private_socket())
                self.port, fds = listener.getsockname()[1], [listener.fileno()]
                variables |= _variables_for_socket(listener.fileno())
            self.group = ProcessGroup(arguments, root, variables, grace, fds)
            on_failure.pop_all()
        watcher.process_started(self._calls.path)
        if self.port:
            threading.Thread(target=self._await_answer, args=[self.port], name="backstay-ready", daemon=True).start()

    @property
    def age(self) -> float:
        """Seconds since it was started."""
        return time.monotonic() - self.group.started_at

    @property
    def state(self) -> ProcessState:
        """What the store last said of its workers. It says nothing while this process alone runs the target."""
        return self._watcher.view.releases.processes.get(self._calls.path, ProcessState())

    def is_ready(self, *, must_say_so: bool) -> bool:
        """Returns whether it can take over. With `must_say_so`, only a call of `agent.ready()` counts."""
        if self._proxy:
            # The store must have been asked since, or a release that failed to load could pass.
            return self.answered_at is not None and self._watcher.view.asked_at > self.answered_at
        if self._calls.has_said_ready or self.state.turns:
            return True
        return not must_say_so and self.state.loaded and self.age > HEALTHY_SECONDS

    def _await_answer(self, port: int) -> None:
        while self.group.status() is None:
            if wait_for_answer(port):
                self.answered_at = time.monotonic()
                self._watcher.poll_now()
                return
            time.sleep(_SIGNAL_SECONDS)

    def finish_work(self) -> Iterator[None]:
        """Waits, for `grace` at most, for a moment at which a signal cuts nothing off. It yields while it waits."""
        give_up_at = time.monotonic() + self._grace

        def wait_while(is_busy: Callable[[], object]) -> Iterator[None]:
            # Work that was just let through has to reach the store before the store is asked.
            since = time.monotonic() + _SIGNAL_SECONDS
            while self.group.status() is None and time.monotonic() < give_up_at:
                if self._watcher.view.asked_at > since and not is_busy():
                    return
                yield

        if self._proxy:
            while self._proxy.is_busy(self.port) and self.group.status() is None and time.monotonic() < give_up_at:
                yield
        elif self._calls.has_said_ready:
            self._calls.takes_work = False
            yield from wait_while(lambda: self.state.turns)
        self._calls.may_send.clear()
        # A signal would leave a call in flight UNKNOWN.
        yield from wait_while(lambda: self.state.on_the_wire)

    def stop(self, number: int, say: Callable[[str], None]) -> Iterator[None]:
        """Signals the process group, and kills what is left of it after `grace`. It yields while it waits."""
        self.group.signal_all(number)
        signalled_at = time.monotonic()
        while not self.group.has_gone():
            if (waited := time.monotonic() - signalled_at) >= self._grace:
                say(f"killed what was still running {self._grace:g} s after {signal.Signals(number).name}")
                break
            if waited > _SIGNAL_SECONDS:
                # It handles the signal, and may need to send in order to finish its work.
                self._calls.may_send.set()
            yield
        self.group.close()
        self.is_closed = True
        self._calls.close()
        self._watcher.process_ended(self._calls.path)


def _variables_for_socket(fd: int) -> dict[str, str]:
    gunicorn = f"{os.environ.get('GUNICORN_CMD_ARGS', '')} --bind fd://{fd}".strip()
    return {LISTEN_FD: str(fd), "UVICORN_FD": str(fd), "GUNICORN_CMD_ARGS": gunicorn}
