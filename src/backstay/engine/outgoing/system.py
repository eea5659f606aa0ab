"""Observes files, child processes and raw sockets."""

import asyncio
import os
import re
import socket
import ssl
import sys
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from types import FrameType
from typing import Any

from backstay.core.outcomes import Action, ActionStatus
from backstay.engine.outgoing import databases
from backstay.engine.outgoing.watch import WATCH, Watch, active

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_NOT_FILES = (os.devnull, "/dev/stdout", "/dev/stderr", "/dev/tty", 1, 2)
_STATSD_LINE = re.compile(rb"[^\s:|]+:[^\s|]+\|(c|g|ms|h|d|s)(\||\n|\Z)")


def install() -> None:
    """Adds the audit hook, and wraps the sends that raise no audit event."""
    sys.addaudithook(_audit)
    for name in ("send", "sendall", "sendto", "sendmsg", "sendfile"):
        _wrap_send(socket.socket, name)
    for name in ("send", "write"):
        _wrap_send(ssl.SSLSocket, name)
    # A stream may be over a pipe, or over one of uvloop's sockets, which are written in C.
    for name in ("write", "writelines"):
        _wrap_send(asyncio.StreamWriter, name)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    # This runs for every audit event in the process, so the usual case is one lookup.
    if event in _HANDLERS and WATCH.get() and (event != "open" or args[2] & _WRITING) and (watch := active()):
        _HANDLERS[event](watch, *args)


def _change_file(verb: str, watch: Watch, path: Any, *_: Any) -> None:
    name = path if isinstance(path, int) else os.fsdecode(path)
    if name in _NOT_FILES or (verb == "create" and Path(str(name)).is_dir()) or _is_pythons_own():
        return
    watch.note_once(verb, str(name))


def _is_pythons_own() -> bool:
    """Says whether Python is caching bytecode, or testing which folder it can use for temporary files."""
    caller = sys._getframe(3)
    module = caller.f_globals.get("__name__")
    if module == "tempfile":
        return caller.f_code.co_name == "_get_default_tempdir"
    return module in ("importlib._bootstrap_external", "_frozen_importlib_external")


def _run(watch: Watch, program: Any, *_: Any) -> None:
    # Only the program's name is kept, since its arguments may hold a secret.
    watch.note_once("run", Path(os.fsdecode(program or "a program")).name)


def _run_unnamed(watch: Watch, *_: Any) -> None:
    watch.note_once("run", "a child process")


def _signal(watch: Watch, process: int, signal: int) -> None:
    if signal and process != os.getpid():
        watch.note_once("signal", "a process")


def _start_bare_thread(watch: Watch, *_: Any) -> None:
    watch.note(Action("start", "a thread", ActionStatus.UNSEEN))


_HANDLERS: dict[str, Callable[..., None]] = {
    "open": partial(_change_file, "write"),
    "os.mkdir": partial(_change_file, "create"),
    "os.rename": partial(_change_file, "rename"),
    **dict.fromkeys(("os.remove", "os.rmdir"), partial(_change_file, "remove")),
    **dict.fromkeys(("os.link", "os.symlink"), partial(_change_file, "link")),
    **dict.fromkeys(
        ("os.truncate", "os.chmod", "os.chown", "os.utime", "os.chflags", "os.setxattr", "os.removexattr"),
        partial(_change_file, "alter"),
    ),
    **dict.fromkeys(("subprocess.Popen", "os.posix_spawn", "os.exec"), _run),
    **dict.fromkeys(("os.system", "os.fork", "os.forkpty", "os.spawn", "os.startfile"), _run_unnamed),
    **dict.fromkeys(("os.kill", "os.killpg"), _signal),
    "_thread.start_new_thread": _start_bare_thread,
    "sqlite3.connect/handle": databases.note_opened,
}


def _wrap_send(owner: type, name: str) -> None:
    original = getattr(owner, name, None)
    if original is None:
        return  # Windows has no sendmsg.

    @wraps(original)
    def send(*args: Any, **options: Any) -> Any:
        if WATCH.get() and not _is_event_loops_own() and not _is_metric(*args) and (watch := active()):
            watch.note_once("send", "bytes on a socket")
        return original(*args, **options)

    setattr(owner, name, send)


def _is_metric(sender: Any, data: Any = None, *_: Any) -> bool:
    """Says whether this is a StatsD datagram, which is no more a part of an effect than a line in a log."""
    is_datagram = isinstance(sender, socket.socket) and sender.type == socket.SOCK_DGRAM
    return is_datagram and isinstance(data, bytes) and bool(_STATSD_LINE.match(data))


def _is_event_loops_own() -> bool:
    """Says whether asyncio is sending for itself, to wake its loop or to open or close TLS."""
    frame: FrameType | None = sys._getframe(2)
    if frame and frame.f_code.co_name == "_write_to_self":
        return True
    in_tls = False
    while frame and (module := frame.f_globals.get("__name__", "")).startswith("asyncio."):
        if module == "asyncio.sslproto":
            if frame.f_code.co_name in ("write", "writelines"):
                return False
            in_tls = True
        frame = frame.f_back
    return in_tls
