"""Where this process has a release's files: in the manifest's folder, or in an installed copy of the project."""

import os
import sys
from collections import defaultdict
from pathlib import Path

from backstay.core.release import Spec
from backstay.manifest.modules import SOURCE_FOLDERS, import_locations, is_installed, split_top


class Locations:
    """Finds each of a release's files by its module, so that a flat layout, a `src` layout and a wheel are alike.

    `is_checkout` says that the folder was written from the release, and so outranks an installed copy of its tools.
    """

    def __init__(self, root: Path, *, is_checkout: bool = False) -> None:
        self._root = root
        self._is_checkout = is_checkout
        self._moved: dict[str, Path] = {}

    def learn(self, spec: Spec) -> None:
        """Looks for each top-level package and module of the release. It imports nothing."""
        modules: defaultdict[str, list[str]] = defaultdict(list)
        for path in spec.stored_files():
            if path.endswith(".py"):
                top, inner = split_top(path)
                modules[top].append(inner)
        of_entry = {split_top(path)[0] for path in spec.entry.code} if spec.entry else set()
        for top in modules.keys() - self._moved.keys():
            found = self._find(top, modules[top], top in of_entry)
            if found and os.path.realpath(found) != os.path.realpath(self._root / top):
                self._moved[top] = found

    def file(self, path: str) -> Path:
        """Returns the file that stands for one of a release's paths."""
        top, inner = split_top(path)
        return self._moved.get(top, self._root / top) / inner

    def is_moved(self, path: str) -> bool:
        """Whether the file is somewhere other than at its own path in the manifest's folder."""
        return split_top(path)[0] in self._moved

    def is_in_folder(self, path: str) -> bool:
        """Whether the file's package lies in the manifest's folder, in either layout."""
        moved = self._moved.get(split_top(path)[0])
        return moved is None or any(moved.parent == self._root / folder for folder in SOURCE_FOLDERS)

    def _find(self, top: str, modules: list[str], is_of_entry: bool) -> Path | None:
        # Any package has an __init__.py, so that alone doesn't show it to be the project's.
        telling = [inner for inner in modules if inner != "__init__.py"] or modules

        def with_modules(places: list[Path]) -> Path | None:
            return next((place for place in places if any((place / inner).is_file() for inner in telling)), None)

        file_name = top.rpartition("/")[2]
        name = file_name.removesuffix(".py")
        local = with_modules([self._root / top, *(self._root / folder / file_name for folder in SOURCE_FOLDERS)])
        imported = with_modules(import_locations(name))
        if not (local and imported):
            return local or imported
        # With two copies, the one that the program runs counts. Only tools can be imported from the other.
        runs_installed = name in sys.modules and is_installed(imported) and not self._is_checkout
        return imported if is_of_entry or runs_installed else local
