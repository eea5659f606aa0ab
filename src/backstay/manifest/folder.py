"""The manifest's folder: which files a release takes from it, and their content."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path

from backstay.core.canonical import digest_bytes
from backstay.core.errors import InvalidInput
from backstay.manifest.checks import check_file_count, check_path, check_total_size
from backstay.manifest.modules import split_top
from backstay.manifest.reading import MANIFEST_NAME, MAX_FILES, read_stored_form, suggest
from backstay.manifest.secrets import SecretGuard

_NEVER_MATCHED = frozenset(
    {
        ".git",
        ".backstay",
        "__pycache__",
        ".mypy_cache",
        ".pytest_cache",
        ".ruff_cache",
        ".DS_Store",
        "Thumbs.db",
    }
)
_WILDCARD = re.compile(r"[*?[]")


def is_virtualenv(folder: Path) -> bool:
    """Says whether a folder is a virtual or a conda environment, which no release takes files from."""
    return (folder / "pyvenv.cfg").is_file() or (folder / "conda-meta").is_dir()


class Folder:
    """The manifest's folder. It finds and reads files, and keeps the content of those that the release stores."""

    def __init__(self, manifest: Path, guard: SecretGuard, *, confined: bool = True) -> None:
        """A folder that is not `confined` is one in use: a link may lead out of it, and a subfolder may vanish."""
        self._confined = confined
        self.root = manifest.parent.resolve()
        self.blobs: dict[str, bytes] = {}
        self._manifests = {manifest.name, MANIFEST_NAME}
        self._guard = guard
        self._digests: dict[str, str] = {}
        self._real_folders: set[str] = set()
        self._size = 0
        self._included: dict[str, Path] = {}

    def include(self, top: str, location: Path) -> None:
        """Takes an installed package's folder, or a module's file, as if it lay here under the name `top`."""
        self._included[top] = location

    def file(self, path: str) -> Path:
        """Returns where the file of a stored path is."""
        top, _, inner = path.partition("/")
        return self._included[top] / inner if top in self._included else self.root / path

    def relative(self, written: str) -> str:
        """Returns the stored spelling of a path or a pattern that the manifest gives."""
        path = posixpath.normpath(written.replace("\\", "/"))
        if Path(path).is_absolute() and Path(path).is_relative_to(self.root):
            path = Path(path).relative_to(self.root).as_posix()
        if path.partition("/")[0] in ("", "..") or "\0" in path:
            raise _outside(written)
        # A wheel has no src/, so the repository's manifest must fit it too.
        return path.removeprefix("src/") if split_top(path)[0].removeprefix("src/") in self._included else path

    def read(self, path: str) -> bytes:
        """Returns a file's content in its stored form, or raises `InvalidInput` if a release can't hold it."""
        check_path(path)
        file = self.file(path)
        target = self._target(path, file)
        if not os.path.lexists(file):
            names = [entry.name for entry in file.parent.glob("*")] if os.path.isdir(file.parent) else []  # noqa: PTH112
            raise InvalidInput(f"there is no file {path}", hint=suggest(file.name, names))
        content = read_stored_form(file)
        self._guard.check(path, content)
        if target != path:
            check_path(target)
            self._guard.check(target, b"")
        return content

    def _target(self, path: str, file: Path) -> str:
        """Returns where a file really is. Resolving is slow, so it is skipped in a folder that proved to be no link."""
        folder = posixpath.dirname(path)
        if folder in self._real_folders and not os.path.islink(file):  # noqa: PTH114 - it must not raise
            return path
        if (target := self._inside(path)) == path:
            self._real_folders.add(folder)
        return target

    def store(self, path: str) -> str:
        """Keeps a file for the release, and returns its digest."""
        if path not in self._digests:
            check_file_count(len(self._digests) + 1)
            content = self.read(path)
            self._size += len(content)
            check_total_size(self._size)
            self._digests[path] = digest_bytes(content)
            self.blobs[self._digests[path]] = content
        return self._digests[path]

    def match(self, written: str) -> list[str]:
        """Returns the files that a pattern names, which must be at least one. A folder stands for all that is in it."""
        pattern = self.relative(written)
        if os.path.isfile(self.file(pattern)):  # noqa: PTH113 - Path.is_file raises on a name that is too long
            return [] if pattern in self._manifests else [pattern]
        steps = ["**"] if pattern == "." else pattern.split("/")
        found: set[str] = set()
        start = (f"{steps[0]}/", steps[1:] or ["**"]) if steps[0] in self._included else ("", steps)
        for path in self._walk(*start, (), set()):
            found.add(path)
            if len(found) > MAX_FILES:
                raise InvalidInput(f"{written} matches more than {MAX_FILES:,} files")
        if not found:
            if not _WILDCARD.search(pattern) and not os.path.lexists(self.file(pattern)):
                self.read(pattern)
            raise InvalidInput(f"{written} matches no file", hint="Paths are relative to the manifest.")
        return sorted(found - self._manifests)

    def watched(self, patterns: Iterable[str]) -> list[str]:
        """Returns the files that these patterns match, which may be none."""
        found = (path for pattern in patterns for path in self._walk("", pattern.split("/"), (), set()))
        return sorted(set(islice(found, MAX_FILES + 1)) - self._manifests)

    def _walk(self, prefix: str, steps: list[str], above: tuple[str, ...], seen: set[tuple[str, int]]) -> Iterator[str]:
        """Yields the files under `prefix` that match the rest of a pattern. `above` ends a loop of links."""
        folder = self.file(prefix)
        if (prefix, len(steps)) in seen or (prefix and is_virtualenv(folder)):
            return
        seen.add((prefix, len(steps)))
        real = self._inside(prefix)
        if real in above:
            return
        step, rest = steps[0], steps[1:]
        if step == "**" and rest:
            yield from self._walk(prefix, rest, above, seen)
        try:
            entries = list(os.scandir(folder))
        except OSError as error:
            if not self._confined:
                return
            raise InvalidInput(f"{folder} can't be read: {error.strerror}") from None
        for entry in entries:
            if entry.name in _NEVER_MATCHED or not (entry.name == step or fnmatchcase(entry.name, step)):
                continue
            path = prefix + entry.name
            if not _is_folder(entry):
                if not rest:
                    yield path
            elif step == "**" or rest:
                yield from self._walk(f"{path}/", steps if step == "**" else rest, (*above, real), seen)
            elif entry.name == step:
                yield from self._walk(f"{path}/", ["**"], (*above, real), set())

    def _inside(self, path: str) -> str:
        """Returns where the path really is, relative to the folder."""
        if path.partition("/")[0] in self._included:
            return path  # Some installers link each file to their cache.
        real, root = os.path.realpath(self.root / path) + os.sep, str(self.root).rstrip(os.sep) + os.sep
        if not real.startswith(root):
            if not self._confined:
                return real
            raise _outside(f"{path.rstrip('/')}, by a symbolic link,")
        return real[len(root) : -1].replace(os.sep, "/")


def _is_folder(entry: os.DirEntry[str]) -> bool:
    """Says whether an entry is a folder or a link to one. Only a link costs a `stat`."""
    try:
        return entry.is_dir()
    except OSError:  # It is a loop of links, for example.
        return False


def _outside(what: str) -> InvalidInput:
    return InvalidInput(
        f"{what} lies outside the manifest's folder",
        hint="Copy it into the folder, or move the manifest up to a folder that holds both.",
    )
