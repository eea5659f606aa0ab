"""Runs a release's own code in a child process, on a temporary checkout."""

import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

import msgspec

from backstay.child_process import DEFAULT_TIMEOUT, ChildProcess
from backstay.child_process.child import Request
from backstay.core.release import Bundle, Spec
from backstay.engine.loading import CodeLoader
from backstay.manifest.checkout import checkout
from backstay.manifest.modules import import_roots


@dataclass(frozen=True)
class Context:
    """The release that a function is called on, and its checkout."""

    spec: Spec
    root: Path
    loader: CodeLoader


class ReleaseProcess:
    """A checkout of a release, and a child process that is not contained. `env` is the child's whole environment."""

    def __init__(self, bundle: Bundle, env: Mapping[str, str] | None = None, *, keep_cwd: bool = False) -> None:
        self._bundle = bundle
        self._env = env
        self._keep_cwd = keep_cwd

    def __enter__(self) -> Self:
        self._folder = tempfile.TemporaryDirectory(prefix="backstay-", ignore_cleanup_errors=True)
        self.scratch = Path(self._folder.name).resolve()
        """The temporary folder that holds the checkout."""
        self.root = self.scratch / "release"
        """The checkout."""
        try:
            checkout(self._bundle, self.root)
            self.root.with_name("spec.json").write_bytes(msgspec.json.encode(self._bundle.spec))
            self._child = self._make_child()
        except BaseException:
            self._clean_up()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self._child.stop()
        self._clean_up()

    def call(self, function: str, *args: Any, timeout: float = DEFAULT_TIMEOUT) -> Any:
        """Calls `function(context, *args)` in the child, as `ChildProcess.call` does."""
        context = Request(f"{__name__}:_enter_checkout", [str(self.root)])
        return self._child.call(function, *args, timeout=timeout, context=context)

    def _make_child(self) -> ChildProcess:
        return ChildProcess(self.scratch, self._env, None if self._keep_cwd else self.root)

    def _clean_up(self) -> None:
        self._folder.cleanup()


@cache
def _enter_checkout(folder: str) -> Context:
    root = Path(folder)
    spec = msgspec.json.decode(root.with_name("spec.json").read_bytes(), type=Spec)
    context = Context(spec, root, CodeLoader(root))
    # The checkout comes first, so that it wins over a newer copy of the project that is installed.
    sys.path[:0] = [path for path in import_roots(root) if path not in sys.path]
    return context
