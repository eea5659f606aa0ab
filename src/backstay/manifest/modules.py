"""How module names and the files under a manifest correspond."""

import sys
from pathlib import Path

SOURCE_FOLDERS = ("", "src/")
"""Where local modules are looked for, in this order."""


def import_roots(root: Path) -> list[str]:
    return [str(root / folder) for folder in SOURCE_FOLDERS if (root / folder).is_dir()]


def module_files(name: str) -> list[str]:
    """The paths at which a local module of this name could be, in the order that Python tries them."""
    if name in sys.builtin_module_names:
        return []
    stem = name.replace(".", "/")
    return [f"{folder}{stem}{ending}" for folder in SOURCE_FOLDERS for ending in ("/__init__.py", ".py")]


def module_names(path: str) -> list[str]:
    """The names under which a local file could be imported."""
    stem = path.removesuffix(".py").removesuffix("/__init__")
    return [stem.removeprefix(folder).replace("/", ".") for folder in SOURCE_FOLDERS if stem.startswith(folder)]


def with_parents(name: str) -> list[str]:
    """`a.b` gives `a` and `a.b`: all that importing it runs."""
    parts = name.split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]
