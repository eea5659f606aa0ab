"""Where a module comes from: a file under the manifest's folder, or an installed package."""

import re
import sys
from functools import cached_property
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from backstay.core.errors import InvalidInput

SOURCE_FOLDERS = ("", "src/")
"""Where local modules are looked for, in this order."""

_REQUIREMENT = re.compile(r"\s*([A-Za-z0-9][\w.-]*)\s*(?:\[[^]]*\])?\s*(?:==\s*([\w.!+-]+)\s*)?", re.ASCII)
_RECORDED_MODULE = re.compile(r"^([\w/]+?)(?:/__init__)?\.(?:py|[\w.-]*so|[\w.-]*pyd),", re.MULTILINE)


def import_roots(root: Path) -> list[str]:
    """Returns the folders under a manifest's folder from which its modules are imported."""
    return [str(root / folder) for folder in SOURCE_FOLDERS if (root / folder).is_dir()]


def module_files(name: str) -> list[str]:
    """Returns the paths at which a local module of this name could be, in the order that Python tries them."""
    if name in sys.builtin_module_names:
        return []
    stem = name.replace(".", "/")
    return [f"{folder}{stem}{ending}" for folder in SOURCE_FOLDERS for ending in ("/__init__.py", ".py")]


def module_names(path: str) -> list[str]:
    """Returns the names under which a local file could be imported."""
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
    """Says whether an installer copied a top-level package or module here, which it doesn't for an editable one."""
    return location.parent.name in ("site-packages", "dist-packages") or any(location.parent.glob("*.dist-info"))


def with_parents(name: str) -> list[str]:
    """Returns a module and the packages that importing it runs: `a.b` gives `a` and `a.b`."""
    parts = name.split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]


def installed_version(name: str) -> str | None:
    """Returns the version of an installed package, or None if it is not installed."""
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def same_version(first: str, second: str) -> bool:
    """Says whether two versions are the same, as `2.1` and `2.1.0` are."""
    return re.sub(r"(\.0)+$", "", first) == re.sub(r"(\.0)+$", "", second)


def pin(requirement: str) -> str:
    """Returns a requirement as `name==version`. One with no version gets the installed one."""
    match = _REQUIREMENT.fullmatch(requirement)
    if match is None:
        raise InvalidInput("expected a package's name, or name==version", hint="A range is not one release.")
    name = re.sub(r"[-_.]+", "-", match[1]).lower()
    version = match[2] or installed_version(name)
    if version is None:
        raise InvalidInput(f"{name} is not installed", hint=f"Install it, or write {name}==VERSION.")
    return f"{name}=={version}"


class Suppliers:
    """Says which installed packages a module comes from."""

    def __init__(self) -> None:
        self._by_module: dict[str, list[str]] | None = None
        self._pins: dict[str, list[str] | None] = {}

    def pins(self, module: str) -> list[str] | None:
        """Returns the pins of a module's packages: none for the standard library, and None if no package has it."""
        top = module.partition(".")[0]
        if top not in self._pins:
            self._pins[top] = [] if top in sys.stdlib_module_names else self._look_up(top)
        return self._pins[top]

    def pins_of_import(self, name: str) -> list[str] | None:
        """Like `pins`, but of the packages that share a namespace, such as `google`, it gives only the one in use."""
        package = self._package_of(name)
        return [pin(package.name)] if package else self.pins(name)

    def is_from_a_file(self, module: str) -> bool:
        """Says whether the module's package was installed from a file or a repository, and not from an index."""
        package = self._package_of(module)
        installer = (package and package.read_text("INSTALLER")) or ""
        # conda builds its packages from files, and keeps that record.
        return bool(package and package.read_text("direct_url.json") and "conda" not in installer)

    def _package_of(self, name: str) -> metadata.Distribution | None:
        paths = (module.replace(".", "/") for module in reversed(with_parents(name)))
        return next((self._recorded[path] for path in paths if path in self._recorded), None)

    @cached_property
    def _recorded(self) -> dict[str, metadata.Distribution]:
        """The package that installed each module, by the module's path. The first on `sys.path` wins."""
        packages = reversed(list(metadata.distributions()))
        return {path: each for each in packages for path in _RECORDED_MODULE.findall(each.read_text("RECORD") or "")}

    def _look_up(self, top: str) -> list[str] | None:
        if top not in sys.modules and find_spec(top) is None:
            return None
        # An editable install lists no modules, and listing every package's modules is slow.
        if installed_version(top):
            return [pin(top)]
        if self._by_module is None:
            self._by_module = dict(metadata.packages_distributions())
        return [pin(name) for name in self._by_module.get(top, [])] or None
