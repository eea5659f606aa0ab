"""Loads a release's code, and knows what this process has really loaded."""

import importlib
import os
import platform
import re
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial, wraps
from pathlib import Path
from types import ModuleType
from typing import Any

from backstay.core.canonical import digest_bytes
from backstay.core.errors import InvalidInput, NotSent, Refused
from backstay.core.record import Record
from backstay.core.release import EntryPoint, FileDigests, Runtime, Spec, Tool
from backstay.engine.loading import pinning
from backstay.engine.loading.live_code import LiveCode
from backstay.engine.loading.pinning import Namespace, Source
from backstay.manifest.functions import describe_error, find_function, is_async
from backstay.manifest.modules import (
    SOURCE_FOLDERS,
    import_locations,
    installed_version,
    is_installed,
    module_files,
    module_names,
    same_version,
    split_top,
)
from backstay.manifest.reading import read_stored_form
from backstay.manifest.tool_types import ToolTypes, converter

Function = Callable[..., Any]
# One for the process, like sys.modules. Reentrant, since a tool's module may itself connect.
_lock = threading.RLock()
# As first seen: upgrading a package on disk doesn't change a process that has it loaded.
_version = cache(installed_version)
_RESTART = "Deploy the release's files and restart the worker. `backstay release checkout` writes them."


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


@dataclass(frozen=True, slots=True)
class LoadedTool:
    """The functions of one of a release's tools."""

    function: Function
    """Takes JSON keyword arguments. For a tool with no `python`, it raises `NotSent`."""
    is_async: bool
    reconciler: Function | None
    compensator: Function | None
    compensation_reconciler: Function | None
    types: ToolTypes


class RuntimeFacts(Record, frozen=True):
    """The versions of Python and of some packages in this process."""

    python: str
    packages: dict[str, str]


class _Mismatch(Exception):
    """Why this process can't serve a component."""


class CodeLoader:
    """The code under one manifest's folder, as this process has it. Thread-safe.

    Once a file's content is established, it stands until the process ends: later edits on disk are drafts.
    `stored` gives a release's file by its digest. With it, a module that the program imported before
    connecting is recognised even if its file has been edited since.
    """

    def __init__(self, root: Path, stored: Callable[[str], bytes] | None = None, *, is_checkout: bool = False) -> None:
        self.root = root.resolve()
        self.locations = _Locations(self.root, is_checkout=is_checkout)
        self._stored = stored
        self._namespace = Namespace(self.root)
        self._sources: dict[str, Source] = {}
        self._modules: dict[str, ModuleType] = {}
        self._tools: dict[str, tuple[Tool, LoadedTool, list[Source]]] = {}

    def mismatches(self, spec: Spec) -> dict[str, str]:
        """Loads a release's code. Returns why this process can't serve each component, if there are any such."""
        reasons = {}
        with _lock:
            live = LiveCode()
            self.locations.learn(spec)
            checks: dict[str, Callable[[], object]] = {
                f"tools.{name}": partial(self._load_tool, name, tool, live) for name, tool in spec.tools.items()
            }
            if spec.entry:
                checks["entry"] = partial(self._check_entry, spec.entry, live)
            checks["contract"] = lambda: self._load(spec.contract.code, spec.contract.references(), live)
            checks["files"] = lambda: self._establish(spec.files, live)
            checks["runtime"] = lambda: _check_runtime(spec.runtime)
            for component, check in checks.items():
                try:
                    check()
                except _Mismatch as mismatch:
                    reasons[component] = str(mismatch)
        return reasons

    def tool(self, spec: Spec, name: str) -> LoadedTool:
        """Returns a tool's functions, or raises `Refused` if this process doesn't have its code."""
        if name not in spec.tools:
            raise Refused(f"the release has no tool {name}")
        if loaded := self._cached(name, spec.tools[name]):
            return loaded
        try:
            with _lock:
                self.locations.learn(spec)
                return self._load_tool(name, spec.tools[name], LiveCode())
        except _Mismatch as mismatch:
            raise _refusal(f"tools.{name}", mismatch) from None

    def contract_function(self, spec: Spec, reference: str) -> Function:
        """Returns one of the readers or checks that the release's contract names."""
        try:
            with _lock:
                self.locations.learn(spec)
                return self._load(spec.contract.code, [reference], LiveCode())[reference]
        except _Mismatch as mismatch:
            raise _refusal("contract", mismatch) from None

    def attest(self) -> FileDigests:
        """Returns the digests of the files whose content this process has established."""
        # No lock: a lease must renew while another thread waits on a slow import.
        return {path: source.digest for path, source in self._sources.copy().items() if not source.reloaded()}

    def runtime_facts(self, packages: Iterable[str] = ()) -> RuntimeFacts:
        """Returns Python's version, and that of each package (`name` or `name==version`) that is installed."""
        names = (package.partition("==")[0] for package in packages)
        return RuntimeFacts(platform.python_version(), {n: version for n in names if (version := _version(n))})

    def close(self) -> None:
        """Unpins the files that never ran. Modules that ran stay loaded."""
        with _lock:
            for source in self._sources.values():
                pinning.unpin(source, self)
            self._sources, self._modules, self._tools = {}, {}, {}

    def _cached(self, name: str, tool: Tool) -> LoadedTool | None:
        known, loaded, sources = self._tools.get(name, (None, None, ()))
        return loaded if (known is tool or known == tool) and not any(map(Source.reloaded, sources)) else None

    def _load_tool(self, name: str, tool: Tool, live: LiveCode) -> LoadedTool:
        if loaded := self._cached(name, tool):
            return loaded
        _check_packages(tool.packages)
        found = self._load(tool.code, tool.references(), live)
        function = found.get(tool.python or "", _no_function)
        try:
            taking_json = _taking_json(function)
            types = ToolTypes(function if tool.python else None, tool.schema)
        except Exception as error:
            raise _Mismatch(f"the signature of {tool.python} can't be read: {describe_error(error)}") from None
        reconciler, compensator, compensation_reconciler = (
            found.get(name or "") for name in (tool.reconcile, tool.compensate, tool.reconcile_compensation)
        )
        loaded = LoadedTool(taking_json, is_async(function), reconciler, compensator, compensation_reconciler, types)
        self._tools[name] = tool, loaded, [self._sources[path] for path in tool.code]
        return loaded

    def _check_entry(self, entry: EntryPoint, live: LiveCode) -> None:
        """Checks the entry's files. It imports none, since one may start the agent or be the module that connects."""
        _check_packages(entry.packages)
        self._establish(entry.code, live)

    def _load(self, code: FileDigests, references: list[str], live: LiveCode) -> dict[str, Function]:
        new = self._establish(code, live)
        try:
            self._claim_names(code)
            return {reference: self._function(reference, code) for reference in references}
        except _Mismatch:
            # What never ran is not loaded, so mending the files mends the worker.
            for path in new:
                if not self._sources[path].modules:
                    pinning.unpin(self._sources.pop(path), self)
            raise

    def _establish(self, files: FileDigests, live: LiveCode) -> list[str]:
        """Takes these files as this process's own, if all of them match. Returns those that are new."""
        new: dict[str, Source] = {}
        problems: list[str] = []
        for path, digest in files.items():
            source = self._sources.get(path)
            try:
                if source is None:
                    if not new and not problems:
                        live.refresh()
                    source = new[path] = self._find(path, digest, live)
                if source.reloaded():
                    raise _Mismatch(f"{path} was reloaded after it was checked")
                if source.digest != digest:
                    held = path not in new or source.modules or source.pinned
                    where = "as this process loaded it" if held else "on disk"
                    if self.locations.is_moved(path):
                        where += f" ({source.file})"
                    raise _Mismatch(f"{path}, {where}, differs from the release's")
            except _Mismatch as mismatch:
                problems.append(str(mismatch))
        if problems:
            more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
            raise _Mismatch("; ".join(problems[:3]) + more)
        for path, source in new.items():
            if path.endswith(".py") and not source.modules:
                pinning.pin(source, path, self)
        self._sources |= new
        return list(new)

    def _find(self, path: str, wanted: str, live: LiveCode) -> Source:
        """Returns what this process has for a file: the module that it imported, or else what is on disk."""
        file = self.locations.file(path)
        if not path.endswith(".py"):
            return Source(str(file), digest_bytes(_read(file, path)))
        real = os.path.realpath(file)
        # A script, or a server that loads by path, runs the folder's copy while imports find the installed one.
        modules = list(dict.fromkeys([*live.modules(file), *live.modules(self.root / path)]))
        sources = [pinning.source_of(module) or self._recognise(module, path, wanted, live) for module in modules]
        if sources:
            self._modules[path] = modules[0]
            return next((source for source in sources if source.digest != wanted), sources[0])
        if pinned := pinning.pin_of(real):
            return pinned
        content = _read(file, path)
        return Source(real, digest_bytes(content), content)

    def _recognise(self, module: ModuleType, path: str, wanted: str, live: LiveCode) -> Source:
        """Returns the source of a module that the program imported by itself."""
        file = Path(str(module.__file__))
        try:
            content = _read(file, path)
            difference = live.difference(module, content, on_disk=True)
        except _Mismatch:
            content, difference = b"", "the file is gone"
        if difference and self._stored and digest_bytes(content) != wanted:
            content = self._stored(wanted)
            difference = live.difference(module, content, on_disk=False)
        if difference:
            raise _Mismatch(f"{path} changed after this process imported it ({difference})")
        source = Source(os.path.realpath(file), digest_bytes(content), content)
        source.ran_as(module)
        return source

    def _claim_names(self, code: FileDigests) -> None:
        sources = {path: self._sources[path] for path in code if path.endswith(".py")}
        named = {name: source for path, source in sources.items() for name in module_names(path)}
        installed = {source for path, source in sources.items() if not self.locations.is_in_folder(path)}
        for top in self._namespace.claim(named, installed):
            imports_it = re.compile(rf"^\s*(from\s+|import\s+(.*,\s*)?){re.escape(top)}\b".encode(), re.MULTILINE)
            for path, source in sources.items():
                if not source.pinned and imports_it.search(source.content):
                    raise _Mismatch(f"{path} is already imported, and its {top} is not this project's")

    def _function(self, reference: str, code: FileDigests) -> Function:
        name = reference.partition(":")[0]
        path = next((path for path in module_files(name) if path in code), None)
        try:
            module = self._import(name, path) if path else importlib.import_module(name)
            return find_function(module, reference)
        except _Mismatch:
            raise
        except InvalidInput as error:
            raise _Mismatch(error.message) from None
        except (Exception, SystemExit) as error:
            if isinstance(error, FileNotFoundError) and (missing := self._inside_folder(error.filename)):
                raise _Mismatch(f"{missing} is missing, and the code reads it: list it under `files`") from None
            raise _Mismatch(f"importing {name} raised {describe_error(error)}") from None

    def _inside_folder(self, file: object) -> str | None:
        path = Path(file).resolve() if isinstance(file, str | Path) else None
        return path.relative_to(self.root).as_posix() if path and path.is_relative_to(self.root) else None

    def _import(self, name: str, path: str) -> ModuleType:
        if path not in self._modules:
            module = importlib.import_module(self._namespace.actual(name))
            source = pinning.source_of(module)
            if source is None or source.digest != self._sources[path].digest:
                raise _Mismatch(f"importing {name} gave a module other than the {path} that was checked")
            self._modules[path] = module
        return self._modules[path]


class _Locations:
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
        """Says whether the file is somewhere other than at its own path in the manifest's folder."""
        return split_top(path)[0] in self._moved

    def is_in_folder(self, path: str) -> bool:
        """Says whether the file's package lies in the manifest's folder, in either layout."""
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


def _read(file: Path, path: str) -> bytes:
    try:
        return read_stored_form(file)
    except InvalidInput as error:
        raise _Mismatch(error.message.replace(str(file), path)) from None


def _no_function(**args: Any) -> Any:
    raise NotSent("the tool has no `python` function: call it through `backstay mcp`")


def _taking_json(function: Function) -> Function:
    convert = converter(function)
    if convert is None:
        return function

    @wraps(function)
    def call(**args: Any) -> Any:
        try:
            converted = convert(args)
        except Exception as error:
            # The tool never ran, so this must not count as an unknown effect.
            raise NotSent(f"the arguments don't fit the tool's signature: {error}") from error
        return function(**converted)

    @wraps(function)
    async def acall(**args: Any) -> Any:
        return await call(**args)

    return acall if is_async(function) else call


def _check_runtime(runtime: Runtime) -> None:
    have = platform.python_version()
    if runtime.python and not f"{'.'.join(map(str, sys.version_info[:3]))}.".startswith(f"{runtime.python}."):
        raise _Mismatch(f"the release needs Python {runtime.python}, and this is {have}")
    _check_packages(runtime.packages)


def _check_packages(pins: list[str]) -> None:
    problems = []
    for pin in pins:
        name, _, wanted = pin.partition("==")
        have = _version(name)
        if have is None or not same_version(have, wanted):
            problems.append(f"the release needs {pin}, and {have or 'none'} is installed")
    if problems:
        raise _Mismatch("; ".join(problems))


def _refusal(component: str, mismatch: _Mismatch) -> Refused:
    return Refused(
        f"this process can't serve {component}: {mismatch}", hint=_RESTART, details={component: str(mismatch)}
    )
