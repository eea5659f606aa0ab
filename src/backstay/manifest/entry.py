"""The agent's own code, and the packages that it stands on. The entry is read, and never imported."""

import ast
from collections.abc import Iterable

from backstay.core.errors import InvalidInput
from backstay.core.release import EntryPoint
from backstay.manifest.imports import LocalModules
from backstay.manifest.mistakes import suggest
from backstay.manifest.modules import import_locations, is_installed
from backstay.manifest.packages import Suppliers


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
