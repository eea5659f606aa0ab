"""The local modules that a module imports, found without running any of them."""

import ast
import warnings
from collections.abc import Iterator
from importlib.util import resolve_name

from backstay.core.errors import InvalidInput
from backstay.core.release import FileDigests
from backstay.manifest.folder import Folder, is_virtualenv
from backstay.manifest.modules import module_files, with_parents


class LocalModules:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._paths: dict[str, str | None] = {}
        self._imports: dict[str, set[str]] = {}
        self._code: dict[str, FileDigests] = {}

    def path_of(self, name: str) -> str | None:
        if name not in self._paths:
            root = self._folder.root
            found = (path for path in module_files(name) if (root / path).is_file())
            path = next(found, None)
            self._paths[name] = None if path and is_virtualenv(root / path.partition("/")[0]) else path
        return self._paths[name]

    def code_of(self, module: str) -> FileDigests:
        """Store the module, and every local module that importing or calling it can import."""
        if module not in self._code:
            code: FileDigests = {}
            waiting = with_parents(module)
            seen = set(waiting)
            while waiting:
                name = waiting.pop()
                if path := self.path_of(name):
                    code[path] = self._folder.store(path)
                    new = self._imported_by(name, path) - seen
                    seen |= new
                    waiting += new
            self._code[module] = dict(sorted(code.items()))
        return self._code[module]

    def _imported_by(self, name: str, path: str) -> set[str]:
        if name not in self._imports:
            package = name if path.endswith("/__init__.py") else name.rpartition(".")[0]
            tree = _parse(path, self._folder.blobs[self._folder.store(path)])
            names: set[str] = set()
            for written in _written_imports(tree):
                try:
                    names.update(with_parents(resolve_name(written, package)))
                except ImportError:
                    continue  # Such an import fails when it runs, too.
            self._imports[name] = {found for found in names if self.path_of(found)}
        return self._imports[name]


def _parse(path: str, source: bytes) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source, path)
    except SyntaxError as error:
        raise InvalidInput(f"{path}, line {error.lineno or 1}, is not valid Python: {error.msg}") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise InvalidInput(f"{path} is not valid Python: {error}") from None


def _written_imports(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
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
