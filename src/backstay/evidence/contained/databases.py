"""Scratch databases for contained workers, as `databases` in `probes.yaml` describes them."""

import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple
from urllib.parse import quote, urlsplit

import apsw

from backstay.core.errors import InvalidInput, Refused
from backstay.core.record import Record
from backstay.manifest.reading import read_text

_LARGEST_SETUP = 64 << 20
_START_UP_SECONDS = 60.0
_OWNER = "probe"


class Database(Record, frozen=True):
    """A database that Backstay makes, of a `kind`, or a disposable one of the user's, at a `url`."""

    kind: Literal["postgresql", "sqlite"] | None = None
    setup: str | None = None
    """A file of SQL that fills it."""
    scheme: str | None = None
    """The scheme of the tool's URL. By default, PostgreSQL gets `postgresql` and SQLite a bare path."""
    url: str | None = None


class OpenDatabase(NamedTuple):
    """One worker's copy of a database."""

    value: str
    """What the worker finds in the database's variable."""
    address: str | None = None
    """The `IP:PORT` or Unix socket that the worker must be able to reach."""


class ScratchDatabases:
    """Gives each worker a fresh copy of every database. A PostgreSQL server is started when the first needs it."""

    def __init__(self, databases: Mapping[str, Database], folder: Path) -> None:
        self._databases = databases
        self._folder = folder
        self._lock = threading.Lock()
        self._postgres: _Postgres | None = None
        self._templates: dict[str, str] = {}

    @contextmanager
    def open(self, scratch: Path) -> Iterator[dict[str, OpenDatabase]]:
        """Yields one worker's databases, by variable."""
        with ExitStack() as stack:
            opened = {}
            for name, database in self._databases.items():
                if database.url is not None:
                    opened[name] = _by_address(name, database.url)
                elif database.kind == "sqlite":
                    opened[name] = self._sqlite(database, scratch / f"{name.lower()}.sqlite")
                else:
                    server, template = self._template(name, database)
                    copy = server.create_database(template)
                    stack.callback(server.run, f"DROP DATABASE {copy} WITH (FORCE)")
                    url = f"{database.scheme or 'postgresql'}://{_OWNER}@/{copy}?host={quote(str(server.folder))}"
                    opened[name] = OpenDatabase(f"{url}&port=5432", server.socket)
            yield opened

    def close(self) -> None:
        """Stops the server, and removes its data."""
        if self._postgres:
            self._postgres.close()

    def _setup(self, database: Database) -> str:
        return read_text(self._folder / database.setup, _LARGEST_SETUP) if database.setup else ""

    def _sqlite(self, database: Database, path: Path) -> OpenDatabase:
        try:
            with closing(apsw.Connection(str(path))) as connection:
                connection.execute("PRAGMA synchronous = OFF;" + self._setup(database)).fetchall()
        except apsw.Error as error:
            raise InvalidInput(f"{database.setup} failed on the scratch database: {error}") from None
        return OpenDatabase(f"{database.scheme}:///{path}" if database.scheme else str(path))

    def _template(self, name: str, database: Database) -> "tuple[_Postgres, str]":
        with self._lock:
            self._postgres = server = self._postgres or _Postgres()
            if name not in self._templates:
                template = server.create_database("template0")
                try:
                    server.run(self._setup(database), template, _OWNER)
                except Refused as error:
                    hint = "It runs as the database's owner. Give pg_dump --no-owner and --no-privileges."
                    raise InvalidInput(f"{database.setup}: {error.message}", hint=hint) from None
                self._templates[name] = template
            return server, self._templates[name]


def _by_address(name: str, url: str) -> OpenDatabase:
    """Puts the host's IP address in the URL, since a contained worker can't look a name up."""
    parts = urlsplit(url)
    try:
        address = f"{socket.gethostbyname(parts.hostname or '')}:{parts.port}"
    except OSError as error:
        raise InvalidInput(f"the host of the database {name} has no IPv4 address: {error.strerror}") from None
    return OpenDatabase(url.replace(parts.netloc, "".join(parts.netloc.rpartition("@")[:2]) + address, 1), address)


class _Postgres:
    """A throwaway server that listens only on a Unix socket in a private folder."""

    def __init__(self) -> None:
        self._programs = _postgres_programs()
        self._numbers = itertools.count(1)
        self.folder = Path(tempfile.mkdtemp(prefix="backstay-pg-")).resolve()
        self.socket = str(self.folder / ".s.PGSQL.5432")
        # No PGHOST or the like is passed on, so that nothing can lead these programs to a real server.
        self._options: dict[str, Any] = {"cwd": self.folder, "env": {"LC_ALL": "C", "PGCLIENTENCODING": "UTF8"}}
        self._server: subprocess.Popen[Any] | None = None
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def _start(self) -> None:
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            shutil.chown(self.folder, "nobody")
            self._options["user"] = "nobody"
        self._program("initdb", "-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-sync")
        command = [str(self._programs / "postgres"), "-D", "data", "-F", "-h", "", "-k", str(self.folder), "-p", "5432"]
        with (self.folder / "log").open("wb") as log:
            self._server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **self._options)
        deadline = time.monotonic() + _START_UP_SECONDS
        while b"ready to accept connections" not in (said := (self.folder / "log").read_bytes()):
            if self._server.poll() is not None or time.monotonic() > deadline:
                raise Refused(f"the scratch PostgreSQL didn't start: {said.decode(errors='replace')[-300:].strip()}")
            time.sleep(0.02)
        # Tools don't get the superuser, who could have the server run a program or write a file for them.
        self.run(f"CREATE ROLE {_OWNER} LOGIN")

    def create_database(self, template: str) -> str:
        name = f"scratch_{next(self._numbers)}"
        self.run(f"CREATE DATABASE {name} TEMPLATE {template} OWNER {_OWNER}")
        return name

    def run(self, sql: str, database: str = "postgres", user: str = "postgres") -> None:
        connection = ("-h", str(self.folder), "-p", "5432", "-U", user, "-d", database)
        self._program("psql", "-X", "-q", "-v", "ON_ERROR_STOP=1", *connection, given=sql)

    def _program(self, name: str, *arguments: str, given: str = "") -> None:
        done = subprocess.run(
            [self._programs / name, *arguments], input=given.encode(), capture_output=True, **self._options
        )
        if done.returncode:
            said = " ".join(done.stderr.decode(errors="replace").split())[-300:]
            raise Refused(f"{name} failed on the scratch database: {said}")

    def close(self) -> None:
        if self._server:
            self._server.send_signal(signal.SIGQUIT)
            self._server.wait()
        shutil.rmtree(self.folder, ignore_errors=True)


def _postgres_programs() -> Path:
    # Debian and Ubuntu keep the server's programs off the PATH.
    packaged = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    if found := shutil.which("initdb") or (packaged and packaged[-1]):
        return Path(found).resolve().parent
    raise Refused(
        "a scratch PostgreSQL needs the server's programs, and there is no initdb on the PATH",
        hint="Install PostgreSQL, or give the database the `url` of a disposable server in place of its `kind`.",
    )
