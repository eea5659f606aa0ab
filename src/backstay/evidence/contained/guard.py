"""The guard inside a contained worker's Python, which leads declared connections to the fake API.

It also stops other actions before the operating system does, since it can describe them better, as by a host's name.
"""

import os
import pkgutil
import socket
import ssl
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn
from urllib.parse import unquote

import msgspec

from backstay.core.outcomes import is_declared
from backstay.core.record import Record
from backstay.evidence.contained.browser import MockBrowser

if TYPE_CHECKING:
    from backstay.engine.processes.release_process import Checkout

ANY_PROGRAM = "*"
# Python's own `platform` and `ctypes` start these, on behalf of many libraries.
_HARMLESS_PROGRAMS = ("uname", "file", "ldconfig", "lsb_release", "sw_vers")
# What a declared name resolves to. Nothing ever connects to it.
STAND_IN = "127.66.83.1"
# On these ports the server speaks first, so a client would wait on the fake until its timeout.
_GREETING_PORTS = (21, 22, 25, 110, 143, 465, 587, 993, 995, 2525, 3306)
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_LOOKUPS = ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr", "socket.getnameinfo")
_SENDS = ("socket.connect", "socket.sendto", "socket.sendmsg")
# By audit event: which arguments are paths that it changes.
_CHANGES = {
    **dict.fromkeys(("os.remove", "os.rmdir", "os.mkdir", "os.truncate", "os.chmod", "os.chown", "os.utime"), (0,)),
    **dict.fromkeys(("shutil.rmtree", "sqlite3.connect"), (0,)),
    **dict.fromkeys(("os.rename", "os.link"), (0, 1)),
    "os.symlink": (1,),
}


class GuardRules(Record, frozen=True):
    """What the guard allows."""

    scratch: str
    journal: str
    """A file of `[kind, text]` lines. It outlives a crash, and code that swallows the guard's error."""
    port: int
    destinations: list[str]
    programs: list[str]
    certificate: str | None
    databases: list[str]
    """The `IP:PORT` or Unix socket of each scratch database."""


class Stopped(PermissionError):
    """The guard stopped an action. It is an `OSError`, so a client library takes it for a failed connection."""


_guard: "_Guard | None" = None


def guarded(context: "Checkout", rules: dict[str, Any], function: str, *args: Any) -> Any:
    """Calls the function, with the guard installed."""
    global _guard
    if _guard is None:
        _guard = _Guard(msgspec.convert(rules, GuardRules))
        _guard.install()
    return pkgutil.resolve_name(function)(context, *args)


class _Guard:
    """The patches and the audit hook of one worker."""

    def __init__(self, rules: GuardRules) -> None:
        self._rules = rules
        self._scratch = Path(rules.scratch)
        self._fake = ("127.0.0.1", rules.port)
        self._mail_ports: set[int] = set()
        self._resolved: dict[int, str] = {}
        self._journal = os.open(rules.journal, os.O_WRONLY | os.O_APPEND)

    def install(self) -> None:
        socket.getaddrinfo = self._getaddrinfo
        socket.gethostbyname = lambda host: str(self._getaddrinfo(host, 0)[0][4][0])
        socket.getfqdn = lambda name="": name or socket.gethostname()
        setattr(socket.socket, "sendto", lambda *args: self._stop(f"a datagram to {args[-1]}"))  # noqa: B010
        for name in ("connect", "connect_ex"):
            setattr(socket.socket, name, self._redirecting(getattr(socket.socket, name)))
        for name in ("wrap_socket", "wrap_bio") if self._rules.certificate else ():
            setattr(ssl.SSLContext, name, self._trusting(getattr(ssl.SSLContext, name)))
        # These resolve and connect in C, out of sight. Libraries that find them missing use Python's own.
        sys.modules.update(dict.fromkeys(("aiodns", "uvloop")))  # type: ignore[arg-type]
        MockBrowser(self._note, self._visit).install()
        sys.addaudithook(self._audit)

    def _note(self, kind: str, text: str) -> None:
        os.write(self._journal, msgspec.json.encode([kind, text[:500].encode(errors="replace").decode()]) + b"\n")

    def _stop(self, what: str) -> NoReturn:
        self._note("stopped", what)
        raise Stopped(f"Backstay stopped {what}")

    def _visit(self, host: str, port: int | None) -> None:
        if host != STAND_IN and (host, port) != self._fake and not is_declared(self._rules.destinations, host, port):
            self._stop(f"a connection to {host}{f':{port}' if port else ''}, which is not a declared destination")

    def _getaddrinfo(
        self, host: Any, port: Any, family: int = 0, type: int = 0, proto: int = 0, flags: int = 0
    ) -> list[Any]:
        name = os.fsdecode(host or "localhost")
        number = int(port or 0) if str(port or 0).isdecimal() else socket.getservbyname(os.fsdecode(port))
        address = (name, number)
        if not self._is_reachable(address):
            if number or name not in ("localhost", socket.gethostname()):
                self._visit(name, number or None)
            address, self._resolved[number] = (STAND_IN, number), name
            self._note("resolved", f"{name}:{number}")
        return [(socket.AF_INET, socket.SocketKind(type or socket.SOCK_STREAM), proto, "", address)]

    def _is_reachable(self, address: tuple[Any, ...]) -> bool:
        host, port = str(address[0]).removeprefix("::ffff:"), address[1]
        return (host, port) == self._fake or f"{host}:{port}" in self._rules.databases

    def _redirecting(self, connect: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(connect)
        def redirected(connection: socket.socket, address: Any) -> Any:
            if connection.family in (socket.AF_INET, socket.AF_INET6) and not self._is_reachable(address):
                # Before the real call, which would look a name up ahead of its audit event.
                self._visit(os.fsdecode(address[0]), address[1])
                host, port = address[:2]
                target = f"{self._resolved.get(port, host) if host == STAND_IN else host}:{port}"
                if connection.type != socket.SOCK_STREAM:
                    self._stop(f"a datagram to {target}")
                is_mail = port in self._mail_ports and connection.getblocking()
                if port in _GREETING_PORTS and not is_mail:
                    self._stop(f"a connection to {target}")
                self._note("connected", target)
                address = self._fake if connection.family == socket.AF_INET else ("::ffff:127.0.0.1", self._fake[1])
                if is_mail:
                    connect(connection, address)
                    return _ask_for_smtp(connection, target)
            return connect(connection, address)

        return redirected

    def _trusting(self, wrap: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(wrap)
        def trusting(context: ssl.SSLContext, *args: Any, **options: Any) -> Any:
            context.load_verify_locations(cadata=self._rules.certificate)
            return wrap(context, *args, **options)

        return trusting

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            if args[2] & _WRITING:
                self._check_path(args[0])
        elif event in _CHANGES and not (event == "os.mkdir" and os.path.lexists(args[0])):
            for index in _CHANGES[event]:
                self._check_path(args[index])
        elif event == "smtplib.connect":
            self._mail_ports.add(int(args[2]))
        elif event in _SENDS:
            self._check_address(args[1])
        elif event in _LOOKUPS:
            self._stop(f"a lookup of {args[0]}")
        elif event in ("subprocess.Popen", "os.exec", "os.posix_spawn"):
            self._check_program(args[0] or args[1].split()[0])
        elif event in ("os.system", "os.spawn", "os.startfile"):
            self._check_program("sh")

    def _check_address(self, address: Any) -> None:
        if isinstance(address, tuple):
            if not self._is_reachable(address):
                self._stop(f"a connection to {address[0]}:{address[1]}, made round the fake API")
        elif address is not None:
            path = os.fsdecode(address).replace("\0", "@")
            if path not in self._rules.databases and (path.startswith("@") or not self._is_inside(path)):
                self._stop(f"a connection to the socket {path}")

    def _check_path(self, path: Any) -> None:
        if isinstance(path, int):
            return
        name = os.fsdecode(path)
        if name.startswith("file:"):
            name = unquote(name.removeprefix("file:").partition("?")[0])
        if name not in (os.devnull, "/dev/stdout", "/dev/stderr") and not self._is_inside(name):
            self._stop(f"a change to {name}, which is outside its scratch folder")

    def _is_inside(self, path: str) -> bool:
        return Path(os.path.realpath(path)).is_relative_to(self._scratch)

    def _check_program(self, program: Any) -> None:
        name, allowed = Path(os.fsdecode(program)).name.removesuffix(".exe"), self._rules.programs
        if name not in (*allowed, *_HARMLESS_PROGRAMS) and ANY_PROGRAM not in allowed:
            self._stop(f"the program {name}, which is not listed under programs")


def _ask_for_smtp(connection: socket.socket, target: str) -> None:
    """Tells the fake to speak SMTP, in which the server must speak first."""
    # These are the base class's methods, so that nothing that watches the tool takes this for the tool's traffic.
    socket.SocketType.sendall(connection, f"SMTP {target} HTTP/1.1\r\n\r\n".encode())
    socket.SocketType.recv(connection, 1)
