"""Finds the agent's own code, and the packages that it imports, without running any of it."""

import ast
import sys
import warnings
from collections.abc import Iterable, Iterator
from importlib.util import resolve_name
from typing import Literal

from backstay.core.errors import InvalidInput
from backstay.core.release import EntryPoint, FileDigests
from backstay.manifest.folder import Folder, is_virtualenv
from backstay.manifest.modules import (
    SOURCE_FOLDERS,
    Suppliers,
    import_locations,
    is_installed,
    module_files,
    with_parents,
)
from backstay.manifest.reading import suggest

Need = Literal["always", "sometimes", "optional"]
"""Whether an import runs with its module, only in a function or a branch, or is one that the code can do without."""


class LocalModules:
    """The project's own modules: those in the manifest's folder, and in the packages added to it.

    With `follow_editable`, a package that they import from an editable install or `PYTHONPATH` is the project's too.
    """

    def __init__(self, folder: Folder, *, follow_editable: bool = False) -> None:
        self._folder = folder
        self._follow_editable = follow_editable
        self._script_folder = ""
        self._paths: dict[str, str] = {}
        self._tops: dict[str, bool] = {}
        self._imports: dict[str, list[tuple[str, Need]]] = {}
        self._code: dict[str, FileDigests] = {}

    def path_of(self, name: str) -> str | None:
        """Returns the stored path of one of the project's modules."""
        if name not in self._paths:
            path = next((path for path in module_files(name) if self._folder.file(path).is_file()), None)
            if path is None or is_virtualenv(self._folder.root / path.partition("/")[0]):
                return None
            self._paths[name] = path
        return self._paths[name]

    def has(self, name: str) -> bool:
        """Says whether the module, or a package that it is in, is the project's."""
        return any(map(self.path_of, with_parents(name)))

    def add_package(self, module: str) -> None:
        """Takes the module's top-level package, wherever this process would import it from, as the project's."""
        top, *inner = module.split(".")
        locations = import_locations(top)
        # A namespace package can have several folders.
        with_module = (place for place in locations if inner and any(place.glob(f"{inner[0]}*")))
        location = next(with_module, locations[0] if locations else None)
        if location and (location.is_dir() or location.suffix == ".py"):
            self._folder.include(top if location.is_dir() else f"{top}.py", location)

    def add_script_folder(self, module: str) -> None:
        """Also looks beside this module for a name that is found nowhere else, as Python does for a script."""
        self._script_folder = module.rpartition(".")[0]

    def code_of(self, module: str) -> FileDigests:
        """Stores the module and every local module that it can import, and returns their digests."""
        if module not in self._code:
            code: FileDigests = {}
            waiting = with_parents(module)
            seen = set(waiting)
            while waiting:
                name = waiting.pop()
                if path := self.path_of(name):
                    code[path] = self._folder.store(path)
                    new = {each for found, _ in self._imported_by(name, path) for each in with_parents(found)} - seen
                    seen |= new
                    waiting += new
            self._code[module] = dict(sorted(code.items()))
        return self._code[module]

    def outside_imports(self, paths: Iterable[str]) -> Iterator[tuple[str, str, Need]]:
        """Yields the path, name and need of each import, in these stored modules, of something not the project's."""
        for path in paths:
            for name, need in self._imports.get(path, ()):
                if not self.has(name):
                    yield path, name, need

    def tree_of(self, path: str) -> ast.Module:
        """Returns the syntax tree of a stored module."""
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.parse(self._folder.blobs[self._folder.store(path)], path)
        except SyntaxError as error:
            raise InvalidInput(f"{path}, line {error.lineno or 1}, is not valid Python: {error.msg}") from None
        except (ValueError, RecursionError, MemoryError) as error:
            raise InvalidInput(f"{path} is not valid Python: {error}") from None

    def _imported_by(self, name: str, path: str) -> list[tuple[str, Need]]:
        if path not in self._imports:
            package = name if path.endswith("/__init__.py") else name.rpartition(".")[0]
            found = []
            for written, need in _written_imports(self.tree_of(path)):
                try:
                    found.append((self._located(resolve_name(written, package)), need))
                except ImportError:
                    continue  # Such an import fails when it runs, too.
            self._imports[path] = found
        return self._imports[path]

    def _located(self, name: str) -> str:
        """Returns the name under which an import is stored, after adding its package if that is the project's."""
        if not self._follow_editable or self.has(name):
            return name
        top = name.partition(".")[0]
        if top not in self._tops:
            locations = import_locations(top)
            self._tops[top] = bool(locations)
            is_here = any((self._folder.root / folder / top).is_dir() for folder in SOURCE_FOLDERS)
            if top != "backstay" and not is_here and locations and not any(map(is_installed, locations)):
                self.add_package(name)
        beside = f"{self._script_folder}.{name}"
        is_beside = self._script_folder and not self._tops[top] and top not in sys.stdlib_module_names
        return beside if is_beside and self.path_of(f"{self._script_folder}.{top}") else name


def add_own_packages(modules: LocalModules, suppliers: Suppliers, entry: str | None, functions: Iterable[str]) -> None:
    """Takes the user's installed packages as the project's code, since their versions don't identify them.

    Those are the entry's package, and any package of a `module:function` that didn't come from an index.
    """
    if entry:
        module = entry.partition(":")[0]
        if not modules.has(module):
            modules.add_package(module)
        modules.add_script_folder(module)
    for module in dict.fromkeys(function.partition(":")[0] for function in functions):
        top = module.partition(".")[0]
        if not all(map(str.isidentifier, module.split("."))):
            continue  # The mistake is reported later, with its line.
        if top == "backstay" or modules.has(module) or not (locations := import_locations(top)):
            continue
        if not all(map(is_installed, locations)) or suppliers.is_from_a_file(module):
            modules.add_package(module)


def build_entry(modules: LocalModules, suppliers: Suppliers, entry: str, other_code: Iterable[str]) -> EntryPoint:
    """Stores the entry's modules, and pins what they and the release's other modules import."""
    module, _, name = entry.partition(":")
    path = modules.path_of(module)
    if path is None:
        raise InvalidInput(f"there is no module {module} in the manifest's folder, or in an installed package")
    if name:
        _check_defines(modules.tree_of(path), path, name.partition(".")[0])
    code = modules.code_of(module)
    pins: set[str] = set()
    for importer, imported, need in modules.outside_imports({*code, *other_code}):
        top = imported.partition(".")[0]
        # Backstay's own version is left out, or upgrading it would leave no release to roll back to.
        if need == "optional" or top == "backstay":
            continue
        found = suppliers.pins_of_import(imported)
        if found is None and need == "always" and not import_locations(top):
            raise InvalidInput(
                f"{importer} imports {top}, which is not installed here, so the release can't record its version",
                hint="Create the release where the agent's packages are installed. If it is yours, set PYTHONPATH.",
            )
        pins.update(found or ())
    return EntryPoint(entry, code, sorted(pins))


def _check_defines(tree: ast.Module, path: str, name: str) -> None:
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Name(ctx=ast.Store()):
                names.add(node.id)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                names.add(node.name)
            case ast.alias():
                names.add(node.asname or node.name)
    if names.isdisjoint({name, "*", "__getattr__"}):
        raise InvalidInput(f"{path} has no {name}", hint=suggest(name, sorted(names)))


def _written_imports(tree: ast.Module) -> Iterator[tuple[str, Need]]:
    waiting: list[tuple[ast.AST, Need]] = [(tree, "always")]
    while waiting:
        node, need = waiting.pop()
        yield from ((name, need) for name in _names_imported(node))
        if need != "optional" and _is_optional(node):
            need = "optional"
        elif need == "always" and node is not tree:
            need = "sometimes"
        waiting += [(child, need) for child in ast.iter_child_nodes(node)]


def _is_optional(node: ast.AST) -> bool:
    match node:
        case ast.If(test=ast.Name(id="TYPE_CHECKING") | ast.Attribute(attr="TYPE_CHECKING")):
            return True
        case ast.Try():
            caught = " ".join(ast.unparse(handler.type) for handler in node.handlers if handler.type)
            return "ImportError" in caught or "ModuleNotFoundError" in caught
    return False


def _names_imported(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.Import():
            yield from (alias.name for alias in node.names)
        case ast.ImportFrom():
            base = "." * node.level + (f"{node.module}." if node.module else "")
            yield from (base + alias.name for alias in node.names)
        case ast.Call(
            func=ast.Name(id="import_module" | "__import__") | ast.Attribute(attr="import_module"),
            args=[ast.Constant(value=str(name)), *_],
        ) if all(part.isidentifier() for part in name.lstrip(".").split(".")):
            yield name
        case ast.Assign(targets=[ast.Name(id="__all__")], value=ast.List(elts=items) | ast.Tuple(elts=items)):
            # `from package import *` imports the submodules listed here.
            names = (item.value for item in items if isinstance(item, ast.Constant))
            yield from (f".{name}" for name in names if isinstance(name, str) and name.isidentifier())
