"""How module names and the files under a manifest correspond."""

import sys
from importlib.util import find_spec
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


def split_top(path: str) -> tuple[str, str]:
    """Splits a path after its top-level package or module: `src/shop/a/b.py` gives `src/shop` and `a/b.py`."""
    folder = "src/" if path.startswith("src/") else ""
    top, _, inner = path.removeprefix(folder).partition("/")
    return folder + top, inner


def import_locations(top: str) -> list[Path]:
    """Returns the file or folders from which this process imports a top-level name. The standard library has none."""
    try:
        spec = find_spec(top) if top.isidentifier() and top not in sys.stdlib_module_names else None
    except (ImportError, ValueError):
        return []
    if spec is None:
        return []
    return [Path(place) for place in spec.submodule_search_locations or filter(None, [spec.origin])]


def is_installed(location: Path) -> bool:
    """Whether an installer copied a top-level package or module here, which it doesn't for an editable install."""
    return location.parent.name in ("site-packages", "dist-packages") or any(location.parent.glob("*.dist-info"))


def with_parents(name: str) -> list[str]:
    """`a.b` gives `a` and `a.b`: all that importing it runs."""
    parts = name.split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]
