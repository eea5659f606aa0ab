"""Wraps a library's public entry points, now or when the library is imported."""

import inspect
import logging
import sys
from collections.abc import Callable, Generator, Sized
from contextlib import suppress
from functools import wraps
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from backstay.core.outcomes import Action, ActionStatus
from backstay.engine.outgoing.watch import WATCH, Watch, active

Steps = Generator[None, Any, None]
Observer = Callable[..., Steps]
"""A generator function that takes the watch and a call's arguments, and yields once.

The call is made at the `yield`, which gives its result or raises its error. One observer serves sync and async code.
"""


def observe(owner: Any, name: str, observer: Observer, *, also_while: Sized = ()) -> None:
    """Wraps `owner.name`. The watch is off inside it, so that a client's bytes aren't counted again as a raw socket's.

    While `also_while` is not empty, calls from outside any write are observed too, with None for the watch.
    """
    found = inspect.getattr_static(owner, name)
    original = found.__func__ if isinstance(found, classmethod) else found

    @wraps(original)
    def blocking(*args: Any, **options: Any) -> Any:
        watch = WATCH.get() and active()
        if watch is None and not also_while:
            return original(*args, **options)
        with _Observation(observer(watch, *args, **options)) as observation:
            observation.result = original(*args, **options)
        return observation.result

    @wraps(original)
    async def awaiting(*args: Any, **options: Any) -> Any:
        watch = WATCH.get() and active()
        if watch is None and not also_while:
            return await original(*args, **options)
        with _Observation(observer(watch, *args, **options)) as observation:
            observation.result = await original(*args, **options)
        return observation.result

    wrapper = awaiting if inspect.iscoroutinefunction(inspect.unwrap(original)) else blocking
    setattr(owner, name, classmethod(wrapper) if isinstance(found, classmethod) else wrapper)


class _Observation:
    """Drives an observer through one call."""

    result: Any = None

    def __init__(self, steps: Steps) -> None:
        self._steps = steps

    def __enter__(self) -> "_Observation":
        next(self._steps)
        self._token = WATCH.set(None)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # A coroutine that is collected unfinished is closed in another context.
        with suppress(ValueError):
            WATCH.reset(self._token)
        with suppress(StopIteration):
            self._steps.send(self.result) if error is None else self._steps.throw(error)


def connecting(name_host: Callable[..., str]) -> Observer:
    """Makes an observer of a client's `connect`. `name_host` is given the same arguments."""

    def observer(watch: Watch, /, *args: Any, **options: Any) -> Steps:
        try:
            yield
        except Exception as error:
            watch.connect_error = error
            watch.note(Action("connect", name_host(*args, **options), ActionStatus.NO_CONNECTION, is_change=False))
            raise

    return observer


def unobserved(watch: Watch, /, *args: Any, **options: Any) -> Steps:
    """Observes a call that talks to a server but changes nothing."""
    yield


_waiting: dict[str, Callable[[Any], None]] = {}


def when_imported(name: str, patch: Callable[[Any], None]) -> None:
    """Calls `patch` with the module, without importing it."""
    if sys.modules.get(name):
        _apply(patch, __import__(name, fromlist=["_"]))  # This waits for another thread that is importing it.
        return
    _waiting[name] = patch
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


unwatched: set[str] = set()
"""The packages that could not be wrapped. They count as channels that can't be seen."""


def _apply(patch: Callable[[Any], None], module: ModuleType) -> None:
    try:
        patch(module)
    except AttributeError as error:
        unwatched.add(module.__name__.partition(".")[0])
        logging.getLogger("backstay").warning("This version of %s can't be watched: %s", module.__name__, error)


class _Finder:
    """Lets the other finders find a module, and patches it once it has run."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        # The name is taken out meanwhile, because a tracing library's finder may ask all finders again.
        patch = _waiting.pop(name, None)
        if patch is None:
            return None
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            _waiting[name] = patch
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, patch)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, patch: Callable[[Any], None]) -> None:
        self._loader = loader
        self._patch = patch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _apply(self._patch, module)
