"""The folder that an eval command runs in: a release's files, among a copy of the project's others."""

import os
import shutil
from collections.abc import Collection
from pathlib import Path

from backstay.core.errors import InvalidInput
from backstay.core.release import Bundle
from backstay.manifest.checkout import checkout

MAX_COPIED = 100_000
_LEFT_OUT = frozenset({".git", ".backstay", "__pycache__", ".pytest_cache"})
_MARKS_OF_TOOLING = ("pyvenv.cfg", "CACHEDIR.TAG", "conda-meta")
_ALWAYS_COPIED = 2**20
_LARGE_FILES_COPIED = 2**28
"""Bytes in all. Further files of over `_ALWAYS_COPIED` are linked, and so can only be read."""
_WIDEST_COPIED = 1000


class EvalFolder:
    """Copies, and not links: a script that resolves its own path must find the release beside it."""

    def __init__(self, bundle: Bundle, root: Path, project: Path | None, of_releases: Collection[str]) -> None:
        """`of_releases` are the paths that any release has. One that this release lacks must stay absent."""
        self.root = root
        self._project = project.resolve() if project else None
        self._left = MAX_COPIED
        self._bytes_left = _LARGE_FILES_COPIED
        self.originals = {self._project} if self._project else set()
        """What the command must not change: the project, and whatever its links lead to."""
        checkout(bundle, root)
        self._released = {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}
        self._taken = {*self._released, *(root / path for path in of_releases)}
        self._holding = {parent for path in self._taken for parent in path.parents}
        if self._project:
            self._copy(self._project, root)
        here = self.place(Path.cwd())
        self.cwd = here if here.is_relative_to(root) else root

    def place(self, path: Path) -> Path:
        """Where the command finds what its caller knows by this path."""
        path = Path(os.path.normpath(path.absolute()))
        for spelling in (path, Path(os.path.realpath(path))):
            if self._project and spelling.is_relative_to(self._project):
                return self.root / spelling.relative_to(self._project)
        return path

    def argument(self, text: str) -> str:
        """A path that would mean something else from this folder is spelt out. Other text is left alone."""
        option, equals, value = text.partition("=") if text.startswith("-") else ("", "", text)
        path = value.partition("::")[0]
        if not path or "\n" in path:
            return text
        placed = self.place(Path(path))
        # An absolute path in the project that doesn't exist yet is one that the command will write.
        is_output = path.startswith(os.sep) and placed.is_relative_to(self.root)
        is_needed = placed.exists() if os.path.lexists(path) else is_output
        if not is_needed or Path(os.path.normpath(self.cwd / path)) == placed:
            return text
        return f"{option}{equals}{placed}{value[len(path) :]}"

    def changed(self) -> list[str]:
        """The release's files that are no longer as they were checked out."""
        return [
            path.relative_to(self.root).as_posix()
            for path, content in self._released.items()
            if not path.is_file() or path.read_bytes() != content
        ]

    def _copy(self, source: Path, target: Path) -> None:
        entries = list(os.scandir(source))
        if target not in self._holding and _is_bulk(source.name, {entry.name for entry in entries}):
            _link_bulk(source, target, entries)
            return
        self._left -= len(entries)
        if self._left < 0:
            raise InvalidInput(
                f"{self._project} holds more than {MAX_COPIED:,} files to copy for the eval",
                hint="Put an empty CACHEDIR.TAG in each folder of data, which is then linked instead.",
            )
        target.mkdir(exist_ok=True)
        for entry in entries:
            copy = target / entry.name
            if entry.name in _LEFT_OUT or copy in self._taken or Path(entry.path) == self.root.parent:
                continue
            if entry.is_symlink() and copy not in self._holding:
                original = Path(os.path.realpath(entry))
                copy.symlink_to(self.place(original))
                self.originals |= {original} if original.is_file() or original.is_dir() else set()
            elif not os.access(entry, os.R_OK):
                continue
            elif entry.is_dir():
                self._copy(Path(entry.path), copy)
            elif copy in self._holding:
                continue
            elif entry.is_file() and (entry.name.endswith(".py") or self._has_room_for(entry.stat().st_size)):
                shutil.copy2(entry, copy)
            else:
                copy.symlink_to(entry.path)

    def _has_room_for(self, size: int) -> bool:
        if size <= _ALWAYS_COPIED:
            return True
        has_room = size <= self._bytes_left
        self._bytes_left -= size if has_room else 0
        return has_room


def _link_bulk(source: Path, target: Path, entries: list[os.DirEntry[str]]) -> None:
    if source.name != "node_modules":
        target.symlink_to(source, target_is_directory=True)
        return
    # Test runners write their caches here, so the folder itself is real.
    target.mkdir()
    for entry in entries:
        if not entry.name.startswith((".cache", ".vite")):
            (target / entry.name).symlink_to(entry.path)


def _is_bulk(name: str, names: set[str]) -> bool:
    """Installed packages, caches and data, which import nothing of the project's."""
    if name == "node_modules" or not names.isdisjoint(_MARKS_OF_TOOLING):
        return True
    return len(names) > _WIDEST_COPIED and not any(entry.endswith(".py") for entry in names)
