"""Applies a sandbox on Linux, with no privilege and no namespace.

Landlock denies changes to files. It can't tell hosts apart, doesn't cover a file's mode, owner or times, and doesn't
say what it denied. So a seccomp filter also hands those system calls to a `Monitor` in the parent process, which judges
them and records those that it denies.

The kernel reads a call's arguments again after the verdict. Hostile code could change them in between, so the monitor
guards against mistakes only.
"""

import ctypes
import errno
import ipaddress
import os
import re
import select
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import cache
from pathlib import Path

import landlockpy
import seccompy
from landlockpy import AccessFS, AccessNet, Scope
from seccompy import ArgCmp, CmpOp, Filter, FilterFlag
from seccompy.notify import Listener, Notification, RespFlag

from backstay.child_process.sandbox import Activity, Sandbox

_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty")
_SHARED_MEMORY = "/dev/shm"
"""`multiprocessing` keeps its locks here. A process may change only the entries that it made."""
_WRITE_FLAGS = (os.O_WRONLY, os.O_RDWR, os.O_CREAT, os.O_TRUNC)
_OPEN_FLAGS_AT = {"open": 1, "openat": 2}

# By system call, each path that it changes: the positions of a descriptor and of a path relative to it, and whether a
# final symbolic link is followed.
_Target = tuple[int | None, int | None, bool]
_CONTENT_CALLS: dict[str, list[_Target]] = {
    **{name: [(None, 0, True)] for name in ("open", "creat")},
    **{name: [(None, 0, False)] for name in ("unlink", "rmdir", "mkdir", "mknod")},
    **{name: [(0, 1, False)] for name in ("unlinkat", "mkdirat", "mknodat")},
    **{name: [(None, 0, False), (None, 1, False)] for name in ("rename", "link")},
    **{name: [(0, 1, False), (2, 3, False)] for name in ("renameat", "renameat2", "linkat")},
    "openat": [(0, 1, True)],
    "symlink": [(None, 1, False)],
    "symlinkat": [(1, 2, False)],
}
# Landlock doesn't stop these, or not on every kernel.
_METADATA_CALLS: dict[str, list[_Target]] = {
    **{
        name: [(None, 0, True)] for name in ("truncate", "chmod", "chown", "utime", "utimes", "setxattr", "removexattr")
    },
    **{name: [(None, 0, False)] for name in ("lchown", "lsetxattr", "lremovexattr")},
    **{name: [(0, None, True)] for name in ("fchmod", "fchown", "fsetxattr", "fremovexattr", "ioctl")},
    **{name: [(0, 1, True)] for name in ("fchmodat", "fchmodat2", "fchownat", "futimesat", "utimensat")},
    **{name: [(0, 1, True)] for name in ("setxattrat", "removexattrat", "file_setattr")},
}
_AT_FLAGS_AT = {"fchmodat2": 3, "fchownat": 4, "utimensat": 3, "setxattrat": 2, "removexattrat": 2, "file_setattr": 4}
_SENDING_CALLS = ("connect", "sendto", "sendmsg", "sendmmsg")
_SIGNAL_CALLS = {
    "kill": 1,
    "tkill": 1,
    "tgkill": 2,
    "rt_sigqueueinfo": 1,
    "rt_tgsigqueueinfo": 2,
    "pidfd_send_signal": 1,
}
_IPC_CALLS = ("shmget", "shmat", "shmctl", "semget", "semop", "semtimedop", "semctl", "msgget", "msgsnd", "msgrcv")
_DENIED_CALLS = ("socket", *_IPC_CALLS, "msgctl", "mq_open", "mq_unlink")

_AT_FDCWD = -100
_AT_SYMLINK_NOFOLLOW = 0x100
_LONGEST_PATH = 4096
_MESSAGE_HEADER_SIZE = 64
_MOST_RECORDED = 10_000
_OWN_PROCESS = re.compile(r"^/(?:proc/(?:thread-)?self|dev(?=/fd/))(?=/)")
_STANDARD_STREAMS = {"/dev/stdin": "/dev/fd/0", "/dev/stdout": "/dev/fd/1", "/dev/stderr": "/dev/fd/2"}
# Denied without a record: Python and the C library try these by themselves, and do without them.
_ROUTINE = re.compile(r"/__pycache__|/run/(nscd/|systemd/(userdb|journal)/)|/var/lib/sss/| /dev/log$|:0$")

_FILE_RIGHTS = AccessFS.WRITE_FILE | AccessFS.TRUNCATE
_FOLDER_RIGHTS = (
    _FILE_RIGHTS
    | AccessFS.REFER
    | AccessFS.REMOVE_DIR
    | AccessFS.REMOVE_FILE
    | AccessFS.MAKE_DIR
    | AccessFS.MAKE_REG
    | AccessFS.MAKE_SOCK
    | AccessFS.MAKE_FIFO
    | AccessFS.MAKE_SYM
)
_SET_FILE_ATTRIBUTES = (0x40086602, 0x401C5820)  # FS_IOC_SETFLAGS and FS_IOC_FSSETXATTR, which chattr uses
_ORDINARY_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)
_CAPABILITY_VERSION = 0x20080522
_FILE_CAPABILITIES = 0b11111  # CAP_CHOWN, CAP_DAC_OVERRIDE, CAP_DAC_READ_SEARCH, CAP_FOWNER and CAP_FSETID


def missing_support() -> str | None:
    """Says what the kernel lacks or forbids, if anything."""
    try:
        if not landlockpy.supported():
            return "its kernel has no Landlock"
        with ThreadPoolExecutor(1) as thread:
            thread.submit(restrict, Sandbox([], [])).result().close()
    except OSError as error:
        return f"Landlock or seccomp can't be used: {error}"
    yama = Path("/proc/sys/kernel/yama/ptrace_scope")
    if yama.exists() and int(yama.read_text()) > 1:
        return "kernel.yama.ptrace_scope keeps a process from watching its children"
    return None


def start_restricted(
    sandbox: Sandbox, activity: Activity, start: Callable[[], subprocess.Popen[bytes]]
) -> subprocess.Popen[bytes]:
    """Calls `start` in a thread that has the sandbox, so that the new process inherits it and the caller doesn't."""
    with ThreadPoolExecutor(1) as thread:
        watching = Monitor(thread.submit(restrict, sandbox).result(), sandbox, activity)
        process = thread.submit(start).result()
    watching.leader = process.pid
    return process


def restrict(sandbox: Sandbox) -> Listener:
    """Restricts the calling thread and its future children for good. The caller gives the result to a `Monitor`."""
    is_closed = sandbox.reachable is not None
    handled = _FOLDER_RIGHTS | AccessFS.MAKE_CHAR | AccessFS.MAKE_BLOCK
    scope = Scope.SIGNAL if is_closed else Scope.NONE
    with landlockpy.Ruleset(handled_fs=handled, handled_net=AccessNet.NONE, scoped=scope) as rules:
        for path in (*sandbox.writable, *_DEVICES, _SHARED_MEMORY):
            with suppress(FileNotFoundError, PermissionError):
                rules.allow_path(path, _FOLDER_RIGHTS if Path(path).is_dir() else _FILE_RIGHTS)
        rules.restrict()
    if is_closed:
        _drop_capabilities()
    listener = _filter(is_closed).load()
    assert listener is not None
    return listener


def _drop_capabilities() -> None:
    """Leaves root only its access to files, so that it can't set the clock, the firewall or the host's name."""
    libc = ctypes.CDLL(None, use_errno=True)
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    libc.capget(header, sets)
    kept = sets[1] & _FILE_CAPABILITIES
    if libc.capset(header, (ctypes.c_uint32 * 6)(kept, kept)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _filter(is_closed: bool) -> Filter:
    # Without the second flag (Linux 5.19), a signal can interrupt a call that the monitor is judging.
    steady = FilterFlag.NEW_LISTENER | FilterFlag.WAIT_KILLABLE_RECV
    rules = Filter(flags=steady if seccompy.flag_supported(steady) else FilterFlag.NEW_LISTENER)
    # These would do the same work out of the monitor's sight. Their users fall back to the ordinary calls.
    for name in ("io_uring_setup", "openat2"):
        rules.errno(name, errno.ENOSYS)
    conditions: dict[str, list[list[ArgCmp]]] = {
        name: [[ArgCmp(index, CmpOp.MASKED_EQ, flag, flag)] for flag in _WRITE_FLAGS]
        for name, index in _OPEN_FLAGS_AT.items()
    }
    conditions["ioctl"] = [[ArgCmp(1, CmpOp.MASKED_EQ, request, 0xFFFFFFFF)] for request in _SET_FILE_ATTRIBUTES]
    conditions["sendto"] = [[ArgCmp(4, CmpOp.NE, 0)]]
    conditions["socket"] = [[ArgCmp(0, CmpOp.NE, family) for family in _ORDINARY_FAMILIES]]
    for name in _watched_calls(is_closed).values():
        for arguments in conditions.get(name, [[]]):
            rules.notify(name, args=arguments)
    return rules


@cache
def _watched_calls(is_closed: bool) -> dict[int, str]:
    """Returns the names of the system calls to judge, by their numbers on this architecture."""
    names = [*_CONTENT_CALLS, *_METADATA_CALLS]
    if is_closed:
        names += [*_SENDING_CALLS, *_SIGNAL_CALLS, *_DENIED_CALLS]
    numbered = {}
    for name in names:
        with suppress(ValueError):  # ARM has only the newer form of many calls.
            numbered[seccompy.syscall_nr(name)] = name
    return numbered


class Monitor:
    """A thread that answers one filter's notifications until the last process under it has ended."""

    def __init__(self, listener: Listener, sandbox: Sandbox, activity: Activity, leader: int = 0) -> None:
        self.leader = leader
        """The id of the first contained process."""
        self._listener = listener
        self._writable = {*sandbox.writable, *_DEVICES}
        self._reachable = sandbox.reachable or []
        self._names = _watched_calls(sandbox.reachable is not None)
        self._activity = activity
        self._shared_memory: set[str] = set()
        threading.Thread(target=self._serve, name="backstay-monitor", daemon=True).start()

    def _serve(self) -> None:
        # If this thread fails, the listener is closed, and every watched call then fails too.
        with closing(self._listener):
            poller = select.poll()
            poller.register(self._listener, select.POLLIN)
            while poller.poll()[0][1] & select.POLLIN:
                with suppress(seccompy.SeccompError):  # The caller was killed or interrupted.
                    self._answer(self._listener.recv())
        for path in self._shared_memory:
            with suppress(OSError):
                Path(path).unlink()

    def _answer(self, call: Notification) -> None:
        name = self._names[call.nr]
        try:
            denied = next(self._violations(name, call), None)
        except (OSError, ValueError, OverflowError, struct.error):
            # The arguments can't be read. Landlock still judges a change to a file's content.
            denied = None if name in _CONTENT_CALLS else f"the system call {name}, whose target could not be read"
        if denied is None:
            self._listener.respond(call.id, flags=RespFlag.CONTINUE)
        elif self._listener.valid(call.id):
            if not _ROUTINE.search(denied) and len(self._activity.stopped) < _MOST_RECORDED:
                self._activity.stopped.append(denied.encode(errors="replace").decode())
            self._listener.respond(call.id, error=errno.EACCES)

    def _violations(self, name: str, call: Notification) -> Iterator[str]:
        if name in _SENDING_CALLS:
            for address in filter(None, _addresses(name, call)):
                if address in self._reachable:
                    self._activity.reached.append(address)
                elif not address.startswith("/") or not self._is_writable(address):
                    yield _describe_connection(name, address)
        elif name in _SIGNAL_CALLS:
            target = _signal_target(name, call)
            if _as_int(call.args[_SIGNAL_CALLS[name]]) and not self._is_contained(target):
                yield f"a signal to process {target}, which it didn't start"
        elif name in _DENIED_CALLS:
            yield f"the system call {name}, which reaches other processes or machines"
        else:
            for target_at in _CONTENT_CALLS.get(name) or _METADATA_CALLS[name]:
                path = _changed_path(name, call, *target_at)
                if not self._may_change(name, path, call.pid):
                    yield f"a change to {path}, which is outside its scratch folder"

    def _may_change(self, name: str, path: str, pid: int) -> bool:
        # A path that stays under /proc is a pipe, a socket or a setting of the process itself.
        if self._is_writable(path) or path.startswith((f"/proc/{pid}/", "/memfd:")):
            return True
        if name.startswith("mkdir") and os.path.lexists(path):
            return True  # The kernel answers that it exists, which callers expect.
        if path.rpartition("/")[0] == _SHARED_MEMORY and not os.path.lexists(path):
            self._shared_memory.add(path)
        return path in self._shared_memory

    def _is_writable(self, path: str) -> bool:
        while path and path not in self._writable:
            path = path.rpartition("/")[0]
        return bool(path) or "/" in self._writable

    def _is_contained(self, target: int) -> bool:
        """Tells whether a signal's target descends from the leader. 0 is the caller's group, and -N is group N."""
        if target == 0:
            return True
        pid = abs(target)
        try:
            while pid > 1 and self.leader not in (pid, os.getsid(pid)):
                pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
        except (ProcessLookupError, FileNotFoundError):
            return True  # The kernel answers that there is no such process.
        return pid > 1


def _read(pid: int, address: int, size: int) -> bytes:
    descriptor = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
    try:
        return os.pread(descriptor, size, address)
    finally:
        os.close(descriptor)


def _as_int(argument: int) -> int:
    """Reads a register as a C int."""
    return (argument + 2**31) % 2**32 - 2**31


def _changed_path(name: str, call: Notification, descriptor_at: int | None, path_at: int | None, follows: bool) -> str:
    descriptor = _AT_FDCWD if descriptor_at is None else _as_int(call.args[descriptor_at])
    pointer = 0 if path_at is None else call.args[path_at]
    given = _read(call.pid, pointer, _LONGEST_PATH).partition(b"\0")[0] if pointer else b""
    if name in _AT_FLAGS_AT and call.args[_AT_FLAGS_AT[name]] & _AT_SYMLINK_NOFOLLOW:
        follows = False
    return _resolve(call.pid, descriptor, os.fsdecode(given), follows)


def _resolve(pid: int, descriptor: int, given: str, follows: bool) -> str:
    """Returns the absolute path that `given` has for that process."""
    given = _OWN_PROCESS.sub(f"/proc/{pid}", _STANDARD_STREAMS.get(given, given))
    path = Path(f"/proc/{pid}", "cwd" if descriptor == _AT_FDCWD else f"fd/{descriptor}", given)
    if follows or given in ("", ".") or path.name == "..":
        return os.path.realpath(path).removesuffix(" (deleted)")
    return str(Path(os.path.realpath(path.parent), path.name))


def _addresses(name: str, call: Notification) -> Iterator[str | None]:
    """Yields each address that the call names, or None for one that leads nowhere new."""
    if name in ("connect", "sendto"):
        places = [call.args[1:3] if name == "connect" else call.args[4:6]]
    else:
        count = min(_as_int(call.args[2]), 1024) if name == "sendmmsg" else 1
        headers = (_read(call.pid, call.args[1] + index * _MESSAGE_HEADER_SIZE, 12) for index in range(count))
        places = [struct.unpack("=QI", header) for header in headers]
    for pointer, size in places:
        if pointer and _as_int(size):
            yield _address(call.pid, _read(call.pid, pointer, min(_as_int(size), 128)))


def _address(pid: int, raw: bytes) -> str | None:
    family, port = int.from_bytes(raw[:2], sys.byteorder), int.from_bytes(raw[2:4], "big")
    if family == socket.AF_NETLINK or (family == socket.AF_UNSPEC and not any(raw)):
        return None
    if family == socket.AF_INET6:
        host = ipaddress.IPv6Address(raw[8:24])
        return f"{host.ipv4_mapped or f'[{host}]'}:{port}"
    if family != socket.AF_UNIX:
        return f"{ipaddress.IPv4Address(raw[4:8])}:{port}"
    if raw[2:3] == b"\0":
        return "@" + os.fsdecode(raw[2:].strip(b"\0"))
    return _resolve(pid, _AT_FDCWD, os.fsdecode(raw[2:].partition(b"\0")[0]), follows=True)


def _describe_connection(name: str, address: str) -> str:
    if address.startswith(("/", "@")):
        return f"a connection to the socket {address}"
    if address.endswith(":53"):
        return "a DNS lookup, made outside Python"
    return f"a {'connection' if name == 'connect' else 'datagram'} to {address}"


def _signal_target(name: str, call: Notification) -> int:
    if name != "pidfd_send_signal":
        return _as_int(call.args[0])
    about = Path(f"/proc/{call.pid}/fdinfo/{_as_int(call.args[0])}").read_text()
    return max(int(about.partition("Pid:")[2].partition("\n")[0]), 0)
