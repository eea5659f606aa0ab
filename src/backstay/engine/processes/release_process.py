"""Runs a release's own code in a child process, on a temporary checkout."""

import os
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

import msgspec

from backstay.child_process import DEFAULT_TIMEOUT, ChildProcess
from backstay.child_process.child import ChildRequest
from backstay.child_process.sandbox import Sandbox
from backstay.core.release import Bundle, Spec
from backstay.engine.loading import CodeLoader
from backstay.manifest.checkout import checkout_files, write_checkout
from backstay.manifest.modules import import_roots


@dataclass(frozen=True)
class Checkout:
    """The release that a function is called on, and its checkout."""

    spec: Spec
    root: Path
    loader: CodeLoader


class ReleaseProcess:
    """A checkout of a release, and a child process with the caller's network. `env` is its whole environment.

    With `read_only`, the child can change no file outside its temporary folder. `files` are the bundle's
    `checkout_files`, which a caller that starts many processes works out only once.
    """

    def __init__(
        self,
        bundle: Bundle,
        env: Mapping[str, str] | None = None,
        *,
        keep_cwd: bool = False,
        read_only: bool = False,
        files: dict[str, bytes] | None = None,
    ) -> None:
        self._bundle = bundle
        self._env = env
        self._keep_cwd = keep_cwd
        self._read_only = read_only
        self._files = files

    def __enter__(self) -> Self:
        with ExitStack() as self._exits:
            folder = tempfile.TemporaryDirectory(prefix="backstay-", ignore_cleanup_errors=True)
            self.scratch = Path(self._exits.enter_context(folder)).resolve()
            """The temporary folder that holds the checkout."""
            self.root = self.scratch / "release"
            """The checkout."""
            write_checkout(self.root, self._files or checkout_files(self._bundle))
            self.root.with_name("spec.json").write_bytes(msgspec.json.encode(self._bundle.spec))
            self._child = self._exits.enter_context(self._make_child())
            self._exits = self._exits.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._exits.close()

    def call(self, function: str, *args: Any, timeout: float = DEFAULT_TIMEOUT) -> Any:
        """Calls `function(context, *args)` in the child, as `ChildProcess.call` does."""
        context = ChildRequest(f"{__name__}:_enter_checkout", [str(self.root)])
        return self._child.call(function, *args, timeout=timeout, context=context)

    def _make_child(self) -> ChildProcess:
        env, sandbox = self._env, None
        if self._read_only:
            env = {**(os.environ if env is None else env), "TMPDIR": str(self.scratch)}
            sandbox = Sandbox([str(self.scratch)])
        return ChildProcess(self.scratch, env, None if self._keep_cwd else self.root, sandbox)


@cache
def _enter_checkout(folder: str) -> Checkout:
    root = Path(folder)
    spec = msgspec.json.decode(root.with_name("spec.json").read_bytes(), type=Spec)
    context = Checkout(spec, root, CodeLoader(root))
    # The checkout comes first, so that it wins over a newer copy of the project that is installed.
    sys.path[:0] = [path for path in import_roots(root) if path not in sys.path]
    return context
