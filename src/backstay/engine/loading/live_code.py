"""Tells whether a module that the user's program imported is the code of a given source.

Python keeps no source, so this weighs what it does keep. A script that is still running has all its code in
a frame. Any other module has its functions and its constants, and usually the .pyc that it was loaded from.
"""

import ast
import gc
import marshal
import os
import sys
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from backstay.engine.loading.pinning import file_of

_MUTATORS = frozenset(
    {"append", "extend", "insert", "add", "update", "setdefault", "pop", "popitem", "remove", "discard"}
    | {"clear", "sort", "reverse"}
)
_NOT_LITERAL = object()
_FORKED_WITHOUT_EXEC = 0x40


class LiveCode:
    """The modules that the process has imported, found by their files."""

    def __init__(self) -> None:
        self._by_file_name: defaultdict[str, list[tuple[str, ModuleType]]] = defaultdict(list)
        self._seen: set[str] = set()

    def refresh(self) -> None:
        """Takes in the modules that were imported since the last call."""
        modules = sys.modules.copy()
        for name in modules.keys() - self._seen:
            if file := file_of(modules[name]):
                self._by_file_name[_short_name(file)].append((file, modules[name]))
        self._seen = set(modules)

    def modules(self, file: Path) -> list[ModuleType]:
        """Returns the modules that came from this file, under whatever name. The main script is first."""
        real = os.path.realpath(file)
        candidates = self._by_file_name[_short_name(str(file))] + self._by_file_name[_short_name(real)]
        found = dict.fromkeys(module for other, module in candidates if os.path.realpath(other) == real)
        return sorted(found, key=lambda module: module is not sys.modules.get("__main__"))

    def difference(self, module: ModuleType, source: bytes, *, on_disk: bool) -> str | None:
        """Returns what shows that the module did not run this source, if anything does."""
        file = str(module.__file__)
        try:
            with warnings.catch_warnings(action="ignore"):
                tree, code = ast.parse(source), compile(source, file, "exec", dont_inherit=True)
        except (SyntaxError, ValueError):
            return "the file no longer compiles"
        untouched = on_disk and _is_older_than_process(Path(file))
        if untouched and type(module.__loader__) is not SourceFileLoader:
            return None  # A hook such as pytest's has rewritten the code, so only the file's age can tell.
        if running := _running_code(module):
            return None if running == code else "the running script differs"
        cached = _cached_code(module, untouched)
        if cached is not None and cached != code:
            return "it was loaded from other bytecode"
        functions = {*self._functions[id(vars(module))], *_functions_in(vars(module).values())}
        own = [f for f in functions if f.__globals__ is vars(module) and _is_from(f.__code__, file)]
        changed = _changed_function(own, code)
        if changed is None and not untouched:
            changed = _changed_default(own, tree) or _changed_name(vars(module), tree, cached is not None)
        return changed and f"{changed} differs"

    @cached_property
    def _functions(self) -> defaultdict[int, list[FunctionType]]:
        # From the heap, because a decorator can hide a function anywhere.
        by_globals = defaultdict(list)
        for function in _functions_in(gc.get_objects()):
            by_globals[id(function.__globals__)].append(function)
        return by_globals


def _short_name(file: str) -> str:
    folder, _, name = file.rpartition(os.sep)
    return folder.rpartition(os.sep)[2] if name == "__init__.py" else name


def _functions_in(objects: Iterable[Any]) -> list[FunctionType]:
    return [item for item in objects if type(item) is FunctionType]


def _is_from(code: CodeType, file: str) -> bool:
    return Path(code.co_filename).name == Path(file).name


def _running_code(module: ModuleType) -> CodeType | None:
    for top in sys._current_frames().values():
        frame: FrameType | None = top
        while frame is not None:
            code = frame.f_code
            is_body = frame.f_globals is vars(module) and code.co_name == "<module>"
            if is_body and _is_from(code, str(module.__file__)):
                return code
            frame = frame.f_back
    return None


def _cached_code(module: ModuleType, untouched: bool) -> object:
    """Returns the code in the module's .pyc, unless Python would have passed it over."""
    path = vars(module).get("__cached__")
    if not path or type(module.__loader__) is not SourceFileLoader:
        return None
    try:
        data, status = Path(path).read_bytes(), Path(str(module.__file__)).stat()
        stamp = b"".join((int(n) & 0xFFFFFFFF).to_bytes(4, "little") for n in (status.st_mtime, status.st_size))
        taken_as_current = data[4] == 1 or data[8:16] == stamp
        kept_current = not sys.dont_write_bytecode and os.access(Path(path).parent, os.W_OK)
        if data[:4] == MAGIC_NUMBER and (taken_as_current or (kept_current and not untouched)):
            return marshal.loads(data[16:])
    except (OSError, EOFError, ValueError, IndexError):
        pass
    return None


def _is_older_than_process(file: Path) -> bool:
    """Says whether the file last changed before this process began. Only Linux can tell."""
    if sys.platform != "linux":
        return False
    try:
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        links = [path for path in (file, *file.parents) if path.is_symlink()]
        changed = max([file.stat().st_ctime, *(link.lstat().st_ctime for link in links)])
    except OSError:
        return False
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - int(fields[19]) / os.sysconf("SC_CLK_TCK")
    # A fork holds modules that are older than it is.
    return not int(fields[6]) & _FORKED_WITHOUT_EXEC and changed < time.time() - age - 0.05


def _changed_function(functions: list[FunctionType], code: CodeType) -> str | None:
    known = set(_nested_code(code))
    return min((f.__code__.co_qualname for f in functions if f.__code__ not in known), default=None)


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested_code(constant)


def _changed_default(functions: list[FunctionType], tree: ast.Module) -> str | None:
    written = {
        (node.name, (node.decorator_list[0] if node.decorator_list else node).lineno): node.args
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    }
    for function in functions:
        if args := written.get((function.__code__.co_name, function.__code__.co_firstlineno)):
            nodes = [*args.defaults, *filter(None, args.kw_defaults)]
            values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
            if len(nodes) != len(values) or any(map(_contradicts, nodes, values)):
                return f"a default of {function.__qualname__}"
    return None


def _changed_name(namespace: dict[str, Any], tree: ast.Module, bytecode_agrees: bool) -> str | None:
    """Names a function that the module lacks, or an UPPER_CASE constant that has another value."""
    writes = Counter(_written_names(tree))
    for node in tree.body:
        match node:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                if name not in namespace and not writes[name]:
                    return name
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=value)
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
            ) if name.isupper() and writes[name] == 1:
                # `CLIENT = None` is a place for the program to put something.
                if bytecode_agrees and _literal(value) in (None, ""):
                    continue
                if name not in namespace or _contradicts(value, namespace[name]):
                    return name
    return None


def _written_names(tree: ast.Module) -> Iterator[str]:
    """Yields a name each time that the code binds it or changes what it holds."""
    for node in ast.walk(tree):
        if isinstance(node, ast.alias):
            yield node.asname or node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store | ast.Del) or (
            isinstance(node, ast.Attribute) and node.attr in _MUTATORS
        ):
            while isinstance(node, ast.Attribute | ast.Subscript):
                node = node.value
            if isinstance(node, ast.Name):
                yield node.id


def _literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return _NOT_LITERAL


def _contradicts(node: ast.expr, value: Any) -> bool:
    literal = _literal(node)
    # An empty container is there to be filled.
    if literal is _NOT_LITERAL or literal in ([], {}, set()):
        return False
    return type(literal) is not type(value) or bool(literal != value)
