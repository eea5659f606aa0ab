"""Looks for channels that the watch can't see, among the objects that a tool's code refers to.

A driver written in C, a file that was already open and a queue that an older thread serves raise no event. So before a
write is called `FAILED`, this follows the names in the tool's code, and the variables of the frames that raised.
"""

import dis
import gc
import io
import os
import queue
import socket
import sys
import sysconfig
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from itertools import islice
from types import BuiltinMethodType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from backstay.engine.outgoing import databases, patching
from backstay.engine.outgoing.watch import Watch


def _packages(names: str) -> tuple[str, ...]:
    return tuple(f"{name}." for name in names.split())


# Packages that reach the outside from C or Rust, or through another thread, task or process.
# A DB-API module that isn't listed is recognised by its `paramstyle`.
_UNSEEN = _packages(
    """apsw psycopg2 MySQLdb _mysql_connector mariadb pyodbc pymssql oracledb cx_Oracle duckdb _duckdb
    aiosqlite lmdb rocksdict plyvel dbm _dbm _gdbm shelve h5py deltalake lancedb chromadb cassandra
    couchbase aerospike pylibmc glide ldap grpc google.cloud temporalio pycurl curl_cffi primp rnet confluent_kafka
    pulsar zmq pygit2 serial usb playwright mcp fastmcp ray anyio.streams.memory
    django.db tortoise pony peewee"""
)
# These count only where the tool's own code holds them. Libraries use them for their own ends.
_UNSEEN_IF_OWN = _packages(
    """ctypes cffi _cffi_backend mmap fcntl pyarrow polars multiprocessing concurrent.futures.process asyncio.queues"""
)
# Nothing inside these matters: the watch sees what they send, or they only log and trace.
_NOT_ENTERED = _packages(
    """logging loguru structlog sentry_sdk opentelemetry langsmith logfire tqdm rich httpx httpx2
    requests urllib3 aiohttp botocore boto3 stripe slack_sdk psycopg psycopg_pool asyncpg asyncio _asyncio uvloop
    concurrent.futures.thread typing backstay pydantic_core sqlalchemy.sql sqlalchemy.event sqlalchemy.orm.mapper
    sqlalchemy.orm.state sqlalchemy.orm.attributes sqlalchemy.orm.decl_api sqlalchemy.util._collections"""
)
_FRAMEWORKS = ("langchain.", "langchain_core.", "langgraph.", "pydantic_ai.", "agents.")
_FROM_FRAMEWORKS = ("deps", "context", "func", "coroutine", "function")
_WATCHED_DRIVERS = ("sqlite3.", "psycopg.", "pymysql.", "pg8000.", "sqlalchemy.")
_PLAIN = (str, bytes, int, float, bool, type(None))
_HIDES_SQLITE = object()
"""Stands for code that replaces our trace callback, or writes to a blob, which is not traced."""
_MOST_OBJECTS = 20_000
_MOST_ITEMS = 200


def adopt_connections(function: Any) -> None:
    """Starts watching the SQLite connections that a tool's code refers to, before its first call."""
    if "sqlite3" in sys.modules:
        with suppress(Exception):
            list(_Search(function).channels([function]))


def unseen_channel(watch: Watch, frames: Iterable[FrameType], errors: Iterable[BaseException]) -> str | None:
    """Names a channel that the tool may have used unseen, if there is one."""
    search = _Search(watch.function, watch.traced)
    roots: list[Any] = [watch.function, *map(type, errors)]
    for frame in frames:
        if search.is_own(frame.f_globals.get("__name__")):
            roots += [*frame.f_locals.values(), *_named_by(frame.f_code, frame.f_globals)]
    try:
        return next(search.channels(roots), None)
    except Exception:
        return "an object that could not be inspected"


class _Search:
    """A breadth-first walk. It enters the user's own functions, classes and modules, and any library's instances."""

    def __init__(self, function: Any, skipped: Iterable[int] = ()) -> None:
        self._skipped = skipped
        # A tool that is installed from a wheel is still the user's own code.
        self._package = str(getattr(function, "__module__", "")).partition(".")[0]

    def is_own(self, module: str | None) -> bool:
        return str(module).partition(".")[0] == self._package or not _is_library(module)

    def channels(self, roots: list[Any]) -> Iterator[str]:
        waiting = deque((root, True) for root in roots)
        # Printing counts as logging.
        seen: dict[int, Any] = dict.fromkeys([id(sys.stdout), id(sys.stderr), *self._skipped])
        while waiting and len(seen) < _MOST_OBJECTS:
            value, is_held_by_own = waiting.popleft()
            if type(value) in _PLAIN or id(value) in seen:
                continue
            seen[id(value)] = value
            module = _module_of(value)
            if channel := _channel(value, module, is_held_by_own):
                yield channel
            elif self.is_own(module):
                waiting += ((inner, True) for inner in _inside_own(value))
            else:
                # A container, a bound method or a decorator's wrapper belongs to whoever holds it.
                stays_own = is_held_by_own and (module in ("builtins", "functools", "types") or _is_framework(module))
                waiting += ((inner, stays_own) for inner in _inside_library(value, module))


def _module_of(value: Any) -> str:
    # `type` is used throughout, since `isinstance` and attributes would run the code of a lazy proxy.
    kind = type(value)
    if issubclass(kind, ModuleType):
        return str(vars(value).get("__name__"))
    if kind is FunctionType:
        return str(value.__globals__.get("__name__"))
    if kind is BuiltinMethodType and value.__module__:
        return str(value.__module__)
    return str((value if issubclass(kind, type) else kind).__module__)


@cache
def _is_library(module: str | None) -> bool:
    package = str(module).partition(".")[0]
    if package in sys.stdlib_module_names or package == "backstay":
        return True
    path = getattr(sys.modules.get(str(module)) or sys.modules.get(package), "__file__", None) or ""
    return "site-packages" in path or "dist-packages" in path or path.startswith(sysconfig.get_path("purelib"))


def _is_framework(module: str) -> bool:
    return f"{module}.".startswith(_FRAMEWORKS)


def _channel(value: Any, module: str, is_held_by_own: bool) -> str | None:
    kind, name, package = type(value), f"{module}.", module.partition(".")[0]
    if name.startswith(_UNSEEN) or package in patching.unwatched:
        return package
    if "paramstyle" in getattr(sys.modules.get(package), "__dict__", ()) and not name.startswith(_WATCHED_DRIVERS):
        return package if _is_library(module) else None
    if (sqlite3 := sys.modules.get("sqlite3")) and issubclass(kind, sqlite3.Connection):
        was_watched = databases.is_watched(value)
        databases.adopt(value)
        return None if was_watched else "a SQLite connection"
    if issubclass(kind, threading.Thread) and value.is_alive():
        return None if value in (threading.current_thread(), threading.main_thread()) else "an older thread"
    if _is_open_for_writing(value):
        return "an open file or pipe"
    if package == "uvloop" and kind.__name__.endswith("Transport"):
        return "one of uvloop's sockets"
    if not is_held_by_own:
        return None
    if value is _HIDES_SQLITE:
        return "a SQLite connection"
    if driver := _driver_inside(package):
        return f"{driver} (through {package})"
    if name.startswith(_UNSEEN_IF_OWN):
        return "a queue" if package == "asyncio" else package
    if issubclass(kind, queue.Queue | queue.SimpleQueue):
        return "a queue"
    if value is os.write or (kind is BuiltinMethodType and issubclass(type(value.__self__), socket.socket)):
        return "an open file or socket"
    return None


@cache
def _driver_inside(package: str) -> str | None:
    """Names a driver that can't be watched and that the installed library imports."""
    if package in sys.stdlib_module_names or f"{package}.".startswith((*_NOT_ENTERED, *_FRAMEWORKS, "sqlalchemy.")):
        return None
    modules = [module for name, module in sys.modules.copy().items() if name.partition(".")[0] == package]
    for module in filter(None, modules) if _is_library(package) else ():
        for value in list(vars(module).values()):
            if f"{(inner := _module_of(value))}.".startswith(_UNSEEN) and not inner.startswith("anyio."):
                return inner.partition(".")[0]
    return None


def _is_open_for_writing(value: Any) -> bool:
    if not issubclass(type(value), io.IOBase):
        return False
    try:
        return bool(value.writable() and value.fileno() > 2)
    except (OSError, ValueError):
        return False  # It is closed, or only in memory.


def _inside_own(value: Any) -> list[Any]:
    kind = type(value)
    if kind is FunctionType:
        return [*_named_by(value.__code__, value.__globals__), *_captured_by(value)]
    if issubclass(kind, type):
        return [*vars(value).values(), *value.__bases__]
    return [] if issubclass(kind, ModuleType) else _referents(value)


def _inside_library(value: Any, module: str) -> list[Any]:
    kind = type(value)
    if kind is FunctionType:
        return _captured_by(value) if "__wrapped__" in vars(value) else []
    if issubclass(kind, type | ModuleType | FrameType | BaseException) or f"{module}.".startswith(_NOT_ENTERED):
        return []
    if _is_framework(module):
        # A framework's context leads to its checkpointer and its model, which the tool doesn't use.
        return [getattr(value, name, None) for name in _FROM_FRAMEWORKS]
    return _referents(value)


def _captured_by(function: FunctionType) -> list[Any]:
    return [function.__closure__, function.__defaults__, function.__kwdefaults__, vars(function)]


def _referents(value: Any) -> list[Any]:
    # Of a large collection only the first items are looked at. It holds data, or many things of one kind.
    if type(value) in (dict, list, tuple, set, frozenset, deque):
        try:
            return list(islice(value.values() if type(value) is dict else value, _MOST_ITEMS))
        except RuntimeError:
            pass  # Another thread changed it meanwhile.
    return gc.get_referents(value)[:_MOST_ITEMS]


def _named_by(code: CodeType, namespace: dict[str, Any]) -> Iterator[Any]:
    """Yields the globals, the attributes of modules and the imports that the code names."""
    if "set_trace_callback" in code.co_names or "blobopen" in code.co_names:
        yield _HIDES_SQLITE
    for is_import, (first, *attributes) in _names_in(code):
        value = sys.modules.get(first) if is_import else namespace.get(first)
        if is_import and isinstance(value, ModuleType) and not _is_library(first):
            yield from (vars(value).get(name) for name in code.co_names)
        for attribute in attributes:
            if issubclass(type(value), ModuleType) and attribute in vars(value):
                value = vars(value)[attribute]
        yield value


@lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> list[tuple[bool, list[str]]]:
    """Lists each import, and each global with the attributes that follow it, as in `os.path.join`."""
    names: list[tuple[bool, list[str]]] = []
    chain: list[str] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "IMPORT_NAME"):
            names.append((instruction.opname == "IMPORT_NAME", chain := [instruction.argval]))
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"):
            chain.append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            chain = []
    return names + [name for inner in code.co_consts if isinstance(inner, CodeType) for name in _names_in(inner)]
