"""SQL, dialects, migrations and shared commits. The SQL holds no policy."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from backstay.core.errors import InvalidInput, StoreUnavailable, missing_extra
from backstay.store.commits import Committer
from backstay.store.dialect import Dialect, migrate
from backstay.store.transaction import Transaction

_GAP_SECONDS = 0.003
_MOUNTS = Path("/proc/self/mounts")
_NETWORK_FILE_SYSTEMS = (
    "nfs",
    "nfs4",
    "cifs",
    "smb3",
    "ceph",
    "fuse.sshfs",
    "fuse.glusterfs",
    "fuse.s3fs",
    "fuse.gcsfuse",
)
# A scheme, which is longer than a drive's letter; libpq's keywords; or a variable that nothing expanded.
_ADDRESS = re.compile(r"""[\s"']*(?:[\w+.-]{2,}:/*|\w+\s*=|\$)""")


class Store:
    """An open store, at this version's format. It gives transactions, and `committer` for shared commits."""

    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self.committer = Committer(dialect.commit)
        try:
            migrate(dialect)
        except BaseException:
            dialect.close()
            raise

    @contextmanager
    def read(self, agent: str) -> Iterator[Transaction]:
        """Opens a transaction that sees one moment, and writes nothing."""
        with self.dialect.reading() as connection:
            yield Transaction(connection, agent, "")

    @contextmanager
    def write(self, agent: str, actor: str) -> Iterator[Transaction]:
        """Opens a transaction under the agent's lock. An exception undoes it all."""
        with self.dialect.writing(agent) as connection:
            yield Transaction(connection, agent, actor)

    def last_settled_event(self, agent: str) -> int:
        """Returns an event id at or below which no event of the agent is still to commit."""
        with self.dialect.settled(agent) as connection:
            return int(connection.query("SELECT coalesce(max(id), 0) FROM events", {})[0][0])

    def let_others_write(self) -> None:
        """Pauses between the batches of a long job. SQLite keeps no queue, so a writer gets in only through a gap."""
        time.sleep(_GAP_SECONDS)

    def close(self) -> None:
        """Closes the idle connections."""
        self.dialect.close()


def is_postgres(url: str) -> bool:
    """Returns whether this is a PostgreSQL URL."""
    return url.startswith(("postgresql://", "postgres://"))


def sqlite_path(url: str) -> Path:
    """Returns the database file that a SQLite URL, a file's path or a folder's path stands for."""
    path = Path(url.removeprefix("sqlite:///")).expanduser().absolute()
    return path / "backstay.db" if path.is_dir() else path


def open_store(url: str, *, for_workers: bool = False) -> Store:
    """Opens `postgresql://…`, `sqlite:///PATH` or a plain path. Workers leave the last connections to operators."""
    if is_postgres(url):
        try:
            from backstay.store.postgres import Postgres
        except ImportError as error:
            raise missing_extra("postgres", "PostgreSQL") from error
        return Store(Postgres(url, for_workers=for_workers))
    # Taken for a path, a mistyped address would give a new, empty store, in which a halt halts nothing.
    if (start := _ADDRESS.match(url)) and not url.startswith("sqlite:///"):
        raise InvalidInput(
            f"Backstay has no store for an address that starts with {start[0]!r}",
            hint="Use postgresql://…, sqlite:///PATH, a path, or a server's https:// URL.",
        )
    from backstay.store.sqlite import Sqlite

    return Store(Sqlite(_private_file(url)))


def _refuse_network_share(path: Path) -> None:
    """Refuses a path on a share. Two machines can't share SQLite's log, so each would clear the same call."""
    mounts = [line.split() for line in _MOUNTS.read_text(errors="replace").splitlines()] if _MOUNTS.exists() else []
    kinds = {Path(folder.replace("\\040", " ")): kind for _, folder, kind, *_ in mounts}
    kind = next((kinds[folder] for folder in path.resolve().parents if folder in kinds), "")
    if kind in _NETWORK_FILE_SYSTEMS:
        raise InvalidInput(
            f"{path} is on a network share ({kind}), where SQLite can lose or repeat what it records",
            hint="Set BACKSTAY_URL to a path on a local disk, or to PostgreSQL.",
        )


def _private_file(url: str) -> Path:
    try:
        path = sqlite_path(url)
        if not path.exists():
            _refuse_network_share(path)
        if not path.parent.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            (path.parent / ".gitignore").write_text("*\n")
        if not path.exists():
            path.touch(mode=0o600)
    except OSError as error:
        raise StoreUnavailable(f"the store at {url} can't be created: {error.strerror}") from error
    return path
