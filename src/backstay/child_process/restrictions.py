"""Applies a sandbox on Linux, with no privilege and no namespace.

Landlock denies changes to files. It can't tell hosts apart, doesn't cover a file's mode, owner or times, and doesn't
say what it denied, so a seccomp filter also hands those system calls to a monitor in the parent process.
"""

import ctypes
import errno
import os
import socket
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import landlockpy
import seccompy
from landlockpy import AccessFS, AccessNet, Scope
from seccompy import ArgCmp, CmpOp, Filter, FilterFlag
from seccompy.notify import Listener

from backstay.child_process import monitor
from backstay.child_process.sandbox import Activity, Sandbox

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
        watching = monitor.Monitor(thread.submit(restrict, sandbox).result(), sandbox, activity)
        process = thread.submit(start).result()
    watching.leader = process.pid
    return process


def restrict(sandbox: Sandbox) -> Listener:
    """Restricts the calling thread and its future children for good. The caller gives the result to a `Monitor`."""
    is_closed = sandbox.reachable is not None
    handled = _FOLDER_RIGHTS | AccessFS.MAKE_CHAR | AccessFS.MAKE_BLOCK
    scope = Scope.SIGNAL if is_closed else Scope.NONE
    with landlockpy.Ruleset(handled_fs=handled, handled_net=AccessNet.NONE, scoped=scope) as rules:
        for path in (*sandbox.writable, *monitor.DEVICES, monitor.SHARED_MEMORY):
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
        name: [[ArgCmp(index, CmpOp.MASKED_EQ, flag, flag)] for flag in monitor.WRITE_FLAGS]
        for name, index in monitor.OPEN_FLAGS_AT.items()
    }
    conditions["ioctl"] = [[ArgCmp(1, CmpOp.MASKED_EQ, request, 0xFFFFFFFF)] for request in _SET_FILE_ATTRIBUTES]
    conditions["sendto"] = [[ArgCmp(4, CmpOp.NE, 0)]]
    conditions["socket"] = [[ArgCmp(0, CmpOp.NE, family) for family in _ORDINARY_FAMILIES]]
    for name in monitor.watched_calls(is_closed).values():
        for arguments in conditions.get(name, [[]]):
            rules.notify(name, args=arguments)
    return rules
