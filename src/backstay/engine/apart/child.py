"""The child's side of `Apart`: one JSON line for each request, and for each answer."""

import inspect
import os
import pkgutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Awaitable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import msgspec

from backstay.core.errors import BackstayError
from backstay.core.record import Record
from backstay.core.release import Spec
from backstay.engine.loading import CodeLoader
from backstay.manifest.functions import describe_error
from backstay.manifest.modules import import_roots

if TYPE_CHECKING:
    import asyncio

MARK = b"backstay "


@dataclass(frozen=True)
class Context:
    """The release that a function is called on, and its checkout."""

    spec: Spec
    root: Path
    loader: CodeLoader


class Request(Record, frozen=True):
    function: str
    args: list[Any]


class Answer(Record, frozen=True):
    kind: Literal["started", "returned", "raised", "not_started"]
    value: Any = None
    error: str | None = None
    """The class of one of Backstay's own errors."""
    message: str = ""
    hint: str | None = None


def _serve(root: Path, parent: int) -> NoReturn:
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()

    def send(answer: Answer) -> None:
        answers.write(b"\n" + MARK + msgspec.json.encode(answer) + b"\n")
        answers.flush()

    spec = msgspec.json.decode(root.with_name("spec.json").read_bytes(), type=Spec)
    context = Context(spec, root, CodeLoader(root))
    for line in requests:
        request = msgspec.json.decode(line, type=Request)
        try:
            function = pkgutil.resolve_name(request.function)
        except Exception as error:
            send(Answer("not_started", message=f"{request.function} can't be loaded: {describe_error(error)}"))
            continue
        # First, so that the checkout wins over a newer copy of the project that is installed.
        sys.path[:0] = [folder for folder in import_roots(root) if folder not in sys.path]
        send(Answer("started"))
        try:
            result = function(context, *request.args)
            send(Answer("returned", _runner().run(_awaited(result)) if inspect.isawaitable(result) else result))
        except BackstayError as error:
            ours = next(kind for kind in type(error).__mro__ if kind.__module__ == BackstayError.__module__)
            send(Answer("raised", error.details, ours.__name__, error.message, error.hint))
        except Exception as error:
            traceback.print_exc()
            send(Answer("raised", message=describe_error(error).encode(errors="replace").decode()))
        except BaseException as error:
            # At once: a thread that the release started would hold up an ordinary exit.
            code = error.code if isinstance(error, SystemExit) else 1
            traceback.print_exc()
            os._exit(code if isinstance(code, int) else int(code is not None))
    _end()


@cache
def _runner() -> "asyncio.Runner":
    """One loop for all calls, since a module's async client is bound to the first loop that used it."""
    import asyncio

    return asyncio.Runner()


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


def _end_with(parent: int) -> None:
    if sys.platform == "win32":
        import _winapi

        _winapi.WaitForSingleObject(_winapi.OpenProcess(_winapi.SYNCHRONIZE, False, parent), _winapi.INFINITE)
    else:
        while os.getppid() == parent:
            time.sleep(0.1)
    _end()


def _end() -> NoReturn:
    if sys.platform != "win32":
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), int(sys.argv[2]))
