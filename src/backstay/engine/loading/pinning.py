"""An import hook that runs the bytes that were checked, whatever is on disk or in a .pyc by then."""

import builtins
import hashlib
import os
import sys
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

from backstay.manifest.modules import import_roots, with_parents


@dataclass(eq=False)
class Source:
    """One file's content, as this process has it."""

    file: str
    digest: str
    content: bytes = b""
    builtins: dict[str, Any] | None = None
    pinned: bool = False
    """Whether Backstay chose the bytes, or found them already imported."""
    loaders: WeakSet[object] = field(default_factory=WeakSet)
    """The loaders that count on its pin."""
    companions: set["Source"] = field(default_factory=set, repr=False)
    """What it may import later, whose pins must last as long as its module does."""
    modules: list[tuple[dict[str, Any], Any]] = field(default_factory=list)
    """The namespace of each module that ran it, with the spec that it ran under."""

    def ran_as(self, module: ModuleType) -> None:
        """Notes that the module was made from this content."""
        self.modules.append((vars(module), module.__spec__))
        _by_module[module] = self

    def reloaded(self) -> bool:
        """Says whether one of its modules has been reloaded since, and so may have other code."""
        # importlib.reload gives the module a new spec.
        for namespace, spec in self.modules:  # noqa: SIM110 - a generator is slower, and every call comes here
            if namespace.get("__spec__") is not spec:
                return True
        return False


# Modules belong to the process, so these do too. A pin lasts until its module has run, or nothing needs it.
_by_module: WeakKeyDictionary[ModuleType, Source] = WeakKeyDictionary()
_pins_by_file: WeakValueDictionary[str, Source] = WeakValueDictionary()
_pins_by_name: WeakValueDictionary[str, Source] = WeakValueDictionary()
_pinned_stems: set[str] = set()
_added_to_path: set[str] = set()


def source_of(module: ModuleType) -> Source | None:
    """Returns the content that a module ran, if that is known."""
    source = _by_module.get(module)
    return None if source is None or source.reloaded() else source


def pin_of(file: str) -> Source | None:
    """Returns the content that the next import of a file will get, if it is pinned."""
    return _pins_by_file.get(file)


def pin(source: Source, path: str, loader: object) -> None:
    """Makes the next import of this file get this content."""
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    source.pinned = True
    source.loaders.add(loader)
    _pins_by_file[source.file] = source
    _pinned_stems.add(path.removesuffix(".py").removesuffix("/__init__").rpartition("/")[2])


def unpin(source: Source, loader: object) -> None:
    """Withdraws one loader's pin. The file is imported from disk again once no loader pins it."""
    source.loaders.discard(loader)
    if not source.loaders:
        _forget_pin(source)


def _forget_pin(source: Source) -> None:
    if _pins_by_file.get(source.file) is source:
        del _pins_by_file[source.file]


def file_of(module: object) -> str | None:
    """Returns a module's file, without running any of its code."""
    # Not getattr, which would make a lazy module load.
    namespace = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
    file = namespace.get("__file__")
    return file if isinstance(file, str) else None


class Namespace:
    """The module names of one project.

    A module keeps its own name, so that the user's program shares it. Where something else has that name,
    such as another project's `tools`, it is imported under a private package, and imports are sent there.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._package = "_backstay_" + hashlib.sha256(os.fsencode(root)).hexdigest()[:12]
        self._private: set[str] = set()

    def claim(self, sources: dict[str, Source], installed: Collection[Source]) -> set[str]:
        """Gives pinned sources their names. Returns the top-level names that had to become private.

        The `installed` ones were found by their names, so those can't be taken.
        """
        roots = import_roots(self._root)
        tops = {name.partition(".")[0] for name in sources}
        self._private |= {top for top in tops if f"{self._package}.{top}" in sys.modules}
        for name, source in sources.items():
            if not source.modules and source not in installed and self._is_taken(name, source.file, roots):
                self._private.add(name.partition(".")[0])
        private = tops & self._private
        if private and self._package not in sys.modules:
            spec = ModuleSpec(self._package, None, is_package=True)
            spec.submodule_search_locations = roots
            sys.modules[self._package] = module_from_spec(spec)
        waiting = {source for source in sources.values() if not source.modules}
        for name, source in sources.items():
            source.companions |= waiting
            if not source.modules:
                _pins_by_name[self.actual(name)] = source
                if private:
                    source.builtins = vars(builtins) | {"__import__": self._import}
        # Last on the path, for imports that can't be found by reading the code.
        missing = [root for root in roots if root not in sys.path]
        sys.path += missing
        _added_to_path.update(missing)
        return private

    def actual(self, name: str) -> str:
        """Returns the name under which one of the project's modules is imported."""
        return f"{self._package}.{name}" if name.partition(".")[0] in self._private else name

    def _is_taken(self, name: str, file: str, roots: list[str]) -> bool:
        top = name.partition(".")[0]
        if (other := _pinned_as(name)) and other.file != file:
            return True
        for known in with_parents(name):
            other_file = file_of(sys.modules.get(known))
            if other_file and not _is_module_file(known, other_file, roots):
                return True
        if file_of(sys.modules.get(top)):
            return False
        path = [entry for entry in sys.path if entry not in _added_to_path or sys.path.count(entry) > 1]
        spec = PathFinder.find_spec(top, path)
        if spec and spec.origin:
            return not _is_module_file(top, spec.origin, roots)
        return top in sys.stdlib_module_names

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
    ) -> ModuleType:
        if level or self.actual(name) == name:
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(self.actual(name), globals, locals, fromlist)
        return module if fromlist else sys.modules[self.actual(name.partition(".")[0])]


def _is_module_file(name: str, file: str, roots: Iterable[str]) -> bool:
    stems = [Path(root, *name.split(".")) for root in roots]
    real = os.path.realpath(file)
    return any(real == os.path.realpath(f"{stem}{end}") for stem in stems for end in (".py", "/__init__.py"))


def _pinned_as(name: str) -> Source | None:
    source = _pins_by_name.get(name)
    return source if source and pin_of(source.file) is source else None


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        if name.rpartition(".")[2] not in _pinned_stems:
            return None
        source = _pinned_as(name)
        if source is None:
            found = PathFinder.find_spec(name, path)
            source = pin_of(os.path.realpath(found.origin)) if found and found.origin else None
        return spec_from_file_location(name, source.file, loader=_Loader(name, source)) if source else None


class _Loader(SourceFileLoader):
    def __init__(self, name: str, source: Source) -> None:
        super().__init__(name, source.file)
        self._source = source

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._source.content, self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        source = self._source
        if source.builtins is not None:
            vars(module)["__builtins__"] = source.builtins
        source.ran_as(module)
        try:
            super().exec_module(module)
        except BaseException:
            source.modules.pop()
            raise
        _forget_pin(source)
