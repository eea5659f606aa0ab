"""Starts contained children by forking a Python that has already imported Backstay, which saves each its start-up."""

import gc
import importlib
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO, NoReturn

import msgspec

from backstay.child_process import child
from backstay.child_process.sandbox import Activity, Sandbox
from backstay.core.record import Record

# The interpreter or the C library reads these once, at start-up, so children that differ in them share no server.
_START_UP_VARIABLES = ("PYTHON", "LD_", "LC_", "LANG", "TZ", "OPENSSL_")
_START_UP_SECONDS = 60.0


class _ChildSettings(Record, frozen=True):
    env: dict[bytes, bytes]
    cwd: bytes
    sandbox: Sandbox


class ForkServer:
    """A source of child processes. `preload` is imported uncontained, so it never names a user's module."""

    def __init__(self, preload: Sequence[str]) -> None:
        self._preload = preload
        self._lock = threading.Lock()
        self._servers: dict[frozenset[tuple[str, str]], tuple[subprocess.Popen[bytes], socket.socket]] = {}

    def start(
        self, env: Mapping[str, str], cwd: Path, log: IO[bytes], sandbox: Sandbox, activity: Activity
    ) -> "ForkedProcess":
        """Returns a new child that is contained and waits for requests."""
        from seccompy.notify import Listener

        from backstay.child_process.linux import Monitor

        (channel, their_channel), (their_input, requests), (answers, their_output) = (
            socket.socketpair(),
            os.pipe(),
            os.pipe(),
        )
        process = ForkedProcess(channel, os.fdopen(requests, "wb"), os.fdopen(answers, "rb"))
        with their_channel, os.fdopen(their_input), os.fdopen(their_output, "w"), self._lock:
            socket.send_fds(
                self._server(env), [b"."], [their_input, their_output, log.fileno(), their_channel.fileno()]
            )
        channel.settimeout(_START_UP_SECONDS)
        variables = {os.fsencode(name): os.fsencode(value) for name, value in env.items()}
        channel.sendall(msgspec.json.encode(_ChildSettings(variables, bytes(cwd), sandbox)))
        channel.shutdown(socket.SHUT_WR)
        pid, descriptors, _, _ = socket.recv_fds(channel, 32, 1)
        if not descriptors:
            raise OSError("the forked process ended before it was contained")
        process.pid = int(pid)
        Monitor(Listener(descriptors[0]), sandbox, activity, process.pid)
        return process

    def _server(self, env: Mapping[str, str]) -> socket.socket:
        start_up = frozenset(item for item in env.items() if item[0].startswith(_START_UP_VARIABLES))
        if start_up not in self._servers:
            ours, theirs = socket.socketpair()
            with theirs:
                command = [sys.executable, "-B", "-P", "-u", "-c", f"import {__name__} as s; s.serve()", *self._preload]
                server = subprocess.Popen(
                    command,
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    env=dict(start_up),
                    cwd="/",
                    start_new_session=True,
                )
            self._servers[start_up] = server, ours
        return self._servers[start_up][1]

    def close(self) -> None:
        """Ends the servers. Children that are running go on."""
        for server, channel in self._servers.values():
            channel.close()
            server.kill()
            server.wait()


class ForkedProcess:
    """The part of `subprocess.Popen` that `ChildProcess` uses, for a forked child."""

    def __init__(self, channel: socket.socket, stdin: IO[bytes], stdout: IO[bytes]) -> None:
        self.pid = 0
        self.stdin = stdin
        self.stdout = stdout
        self.returncode: int | None = None
        self._channel = channel

    def poll(self) -> int | None:
        """Returns the exit status, or None while it runs."""
        if self.returncode is not None:
            return self.returncode
        poller = select.poll()
        poller.register(self._channel, select.POLLIN)
        return self.wait() if poller.poll(0) else None

    def wait(self) -> int:
        """Waits for the exit status."""
        if self.returncode is None:
            with self._channel:
                self.returncode = int(self._channel.recv(32) or -signal.SIGKILL)
        return self.returncode

    def kill(self) -> None:
        """Kills it, unless it has ended."""
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


def serve() -> None:
    """Runs the server: it forks once for each set of descriptors that arrives on standard input."""
    for module in ("backstay.child_process.linux", *sys.argv[1:]):
        with suppress(ImportError):  # A child that needs it will say so.
            importlib.import_module(module)
    gc.freeze()  # A collection in a child would otherwise copy every shared page.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    requests = socket.socket(fileno=os.dup(0))
    while descriptors := socket.recv_fds(requests, 1, 4)[1]:
        if os.fork() == 0:
            try:
                requests.close()
                _run_and_report(descriptors)
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)


def _run_and_report(descriptors: list[int]) -> None:
    """Forks the child, and sends its exit status, which only its own parent can learn."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    channel = socket.socket(fileno=descriptors.pop())
    if (pid := os.fork()) == 0:
        for number, descriptor in enumerate(descriptors):
            os.dup2(descriptor, number)
            os.close(descriptor)
        _become_child(channel)
    for descriptor in descriptors:
        os.close(descriptor)
    with suppress(BrokenPipeError):
        channel.sendall(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _become_child(channel: socket.socket) -> NoReturn:
    from backstay.child_process.linux import restrict

    with channel, channel.makefile("rb") as stream, ThreadPoolExecutor(1) as unrestricted:
        # This thread starts before the filter, which would hold the very call that hands its listener over.
        settings = msgspec.json.decode(unrestricted.submit(stream.read).result(), type=_ChildSettings)
        os.setsid()
        os.chdir(settings.cwd)
        os.environb.update(settings.env)
        listener = restrict(settings.sandbox)
        unrestricted.submit(socket.send_fds, channel, [b"%d" % os.getpid()], [listener.fileno()]).result()
        listener.close()
    child.serve()
