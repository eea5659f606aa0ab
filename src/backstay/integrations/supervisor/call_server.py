"""The socket that a supervised process asks before each write, so that an edit made just before is never missed.

A request is one line, `OPERATION JSON`, and its answer one JSON value.
"""

import shutil
import socketserver
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict

from backstay.core.errors import BackstayError, InvalidInput, Refused
from backstay.core.record import Record
from backstay.core.values import MIB, encode
from backstay.integrations.supervisor.watcher import Installation, ReleaseWatcher
from backstay.runtime.calling import Ending, begin_call, end_call

_MAX_REQUEST_BYTES = 64 * MIB


class _Begin(Record, frozen=True, forbid_unknown_fields=True):
    call: str
    run: str
    tool: str
    args: Any
    tenant: str | None = None
    variables: dict[str, str] = {}


class _End(Record, frozen=True, forbid_unknown_fields=True):
    call: str
    outcome: Ending
    intent_id: str | None = None
    receipt: Any = None
    reason: str | None = None
    variables: dict[str, str] = {}


class CallServer(socketserver.ThreadingUnixStreamServer):
    """Answers one supervised process, and all that it starts."""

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
        super().__init__(self.path, _Handler)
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
            return watcher.backend.call(end_call, **asdict(msgspec.json.decode(body, type=_End)))
        if operation not in (b"check", b"begin_call"):
            raise InvalidInput("the operations are ready, check, begin_call and end_call")
        self.may_send.wait()
        if self._is_closed:
            raise Refused("the process has been stopped")
        watcher.record_drift(installation)
        if operation == b"check":
            return None
        request = asdict(msgspec.json.decode(body, type=_Begin))
        return watcher.backend.call(
            begin_call, **request, release=installation.release, worker=watcher.id, place=watcher.place
        )


class _Handler(socketserver.StreamRequestHandler):
    server: CallServer

    def handle(self) -> None:
        operation, _, body = self.rfile.readline(_MAX_REQUEST_BYTES).partition(b" ")
        try:
            answer = self.server.answer(operation, body)
        except (BackstayError, msgspec.DecodeError, RecursionError) as error:
            answer = {"error": type(error).__name__, "message": getattr(error, "message", str(error))}
        with suppress(OSError):
            self.wfile.write(encode(answer))
