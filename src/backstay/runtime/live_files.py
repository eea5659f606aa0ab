"""Watches the files that a running process may read at any time, since a change to one is drift."""

import os
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

from backstay.core.canonical import digest_bytes
from backstay.core.errors import InvalidInput, StoreUnavailable
from backstay.core.release import FileDigests
from backstay.core.values import decode, note
from backstay.engine.drift import report_drift
from backstay.engine.operations import Backend
from backstay.manifest.folder import Folder
from backstay.manifest.reading import MANIFEST_NAME, read_stored_form
from backstay.manifest.secrets import SecretGuard

SUPERVISOR = "BACKSTAY_SUPERVISOR"
CHECKOUT = "BACKSTAY_CHECKOUT"
LISTEN_FD = "BACKSTAY_LISTEN_FD"

# A second write within one tick of the file system's clock leaves the times as they were.
_COARSEST_TICK_NS = 2 * 10**9
_MOST_NAMED = 5
_SUPERVISOR_SECONDS = 30.0

_Version = tuple[int, int, int]
_version_of: Callable[[os.stat_result], _Version] = attrgetter("st_ino", "st_ctime_ns", "st_size")


def digest_of(file: str | Path) -> str:
    """Returns a file's digest, which is empty if it can't be read."""
    try:
        return digest_bytes(read_stored_form(Path(file)))
    except InvalidInput:
        return ""


class Digests:
    """Caches the digests of files on disk. A file is read again only once `stat` shows a change."""

    def __init__(self) -> None:
        self._seen: dict[str, tuple[_Version, str]] = {}

    def of(self, file: str) -> str | None:
        """Returns a file's digest, or None if it is gone."""
        try:
            stat = os.stat(file)  # noqa: PTH116 - a Path would double the cost
        except OSError:
            return None
        version = _version_of(stat)
        seen = self._seen.get(file)
        if seen and seen[0] == version:
            return seen[1]
        is_settled = time.time_ns() - stat.st_ctime_ns > _COARSEST_TICK_NS
        digest = digest_of(file)
        if is_settled and digest:
            self._seen[file] = (version, digest)
        return digest

    def version_with(self, file: str, digest: str) -> _Version | None:
        """Returns what `stat` showed while the file had this digest, if that is known."""
        seen = self._seen.get(file)
        return seen[0] if seen and seen[1] == digest else None


class LiveFiles:
    """Compares files on disk with the digests that a release has for them."""

    def __init__(
        self, root: Path, digests: FileDigests, patterns: Sequence[str], elsewhere: Sequence[str] = ()
    ) -> None:
        """A file that matches a pattern is new, unless it has a digest or is accounted for `elsewhere`."""
        self._files = [(path, str(root / path), digest) for path, digest in digests.items()]
        self._known = {*digests, *elsewhere}
        self._patterns = patterns
        self._folder = Folder(root / MANIFEST_NAME, SecretGuard(()), confined=False)
        self._digests = Digests()
        self._root, self._paths = root, [os.fsencode(path) for path in digests]
        self._intact: list[_Version | None] = [None]
        """The version at which each file was last seen to have its digest."""

    def changes(self) -> dict[str, str]:
        """Returns the paths that differ, each as `edited`, `removed` or `added`. It costs one `stat` a file."""
        changes = {}
        if None in self._intact or self._intact != self._versions():
            for path, file, wanted in self._files:
                if (held := self._digests.of(file)) != wanted:
                    changes[path] = "removed" if held is None else "edited"
            self._intact = [self._digests.version_with(file, wanted) for _, file, wanted in self._files]
        return changes | dict.fromkeys(self.added(), "added")

    def _versions(self) -> list[_Version] | None:
        """Returns the version of every file, or None if one can't be found.

        Each `stat` starts from the open folder, so that the kernel walks the folder's own path only once.
        """
        with suppress(OSError):  # Windows can't open a folder.
            folder = os.open(self._root, os.O_RDONLY)
            try:
                return [_version_of(os.stat(path, dir_fd=folder)) for path in self._paths]
            finally:
                os.close(folder)
        return None

    def added(self) -> list[str]:
        """Returns the files that match a pattern, and that the release doesn't have."""
        return [path for path in self._folder.watched(self._patterns) if path not in self._known]


def describe(changes: dict[str, str]) -> str:
    """Puts the first few changes into words."""
    named = [f"{path} was {change}" for path, change in list(changes.items())[:_MOST_NAMED]]
    return ", ".join(named) + f" and {len(changes) - _MOST_NAMED} more" * (len(changes) > _MOST_NAMED)


class DriftWatch:
    """Keeps the store's record of one worker's drift from one release in line with the disk."""

    def __init__(self, backend: Backend, release: str, source: str, files: LiveFiles, advice: str) -> None:
        self._backend = backend
        self._release = release
        self._source = source
        self._files: LiveFiles | None = files
        self._advice = advice
        self._lock = threading.Lock()
        self.reported: str | None = None

    def check(self, *, again: bool = False) -> bool:
        """Looks for drift, reports any change in it, and says whether there is some.

        `again` reports drift that is unchanged too, since the store drops it when a lease lapses.
        """
        with self._lock:
            changes = self._files and self._files.changes()
            detail = note(f"{describe(changes)} {self._advice}") if changes else None
            if detail != self.reported or (again and detail):
                # If the answer is lost, the next check must report whatever it finds.
                self.reported = ""
                self._backend.call(report_drift, self._release, self._source, detail)
                self.reported = detail
            return detail is not None

    def abandon(self) -> None:
        """Notes that nothing reads the files any more, so that the next check ends the drift."""
        self._files = None


def ask_supervisor(path: str, operation: str = "check") -> object:
    """Returns the answer of `backstay exec`. It answers `check` once any drift of the live files is on record."""
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_SUPERVISOR_SECONDS)
            connection.connect(path)
            connection.sendall(f"{operation} {{}}\n".encode())
            with connection.makefile("rb") as stream:
                answer = decode(stream.read())
    except (OSError, ValueError) as error:
        raise StoreUnavailable(f"`backstay exec` didn't say whether the files have drifted: {error}") from None
    if isinstance(answer, dict):
        raise StoreUnavailable(answer["message"])
    return answer
