"""The child's side of `ChildProcess`. It reads one JSON line for each request, and writes lines that answer it."""

import inspect
import os
import pkgutil
import signal
import sys
import threading
import traceback
from collections.abc import Awaitable
from functools import cache
from queue import SimpleQueue
from typing import IO, TYPE_CHECKING, Any, Literal, NoReturn

import msgspec

from backstay.core.errors import BackstayError
from backstay.core.record import Record

if TYPE_CHECKING:
    import asyncio

PREFIX = b"backstay "


class ChildRequest(Record, frozen=True):
    """A call of `module:function`."""

    function: str
    args: list[Any]
    context: "ChildRequest | None" = None
    """A call to make beforehand, whose result is the first argument."""


class ChildAnswer(Record, frozen=True):
    """How a request began or ended."""

    kind: Literal["started", "returned", "raised", "not_started"]
    value: Any = None
    error: str | None = None
    """The class of one of Backstay's own errors."""
    message: str = ""
    hint: str | None = None


def serve() -> NoReturn:
    """Answers requests from standard input until the parent closes it or dies."""
    # The user's code gets no input and no arguments, and what it prints goes to the log.
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    del sys.argv[1:]
    lines: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_read_until_closed, args=[requests, lines], daemon=True).start()

    def send(answer: ChildAnswer) -> None:
        answers.write(b"\n" + PREFIX + msgspec.json.encode(answer) + b"\n")
        answers.flush()

    while True:
        request = msgspec.json.decode(lines.get(), type=ChildRequest)
        try:
            function, context = pkgutil.resolve_name(request.function), request.context
            first = [pkgutil.resolve_name(context.function)(*context.args)] if context else []
        except Exception as error:
            send(ChildAnswer("not_started", message=f"{request.function} can't be loaded: {_describe(error)}"))
            continue
        send(ChildAnswer("started"))
        try:
            result = function(*first, *request.args)
            send(ChildAnswer("returned", _runner().run(_awaited(result)) if inspect.isawaitable(result) else result))
        except BackstayError as error:
            ours = next(kind for kind in type(error).__mro__ if kind.__module__ == BackstayError.__module__)
            send(ChildAnswer("raised", error.details, ours.__name__, error.message, error.hint))
        except Exception as error:
            traceback.print_exc()
            send(ChildAnswer("raised", message=_describe(error)))
        except BaseException as error:
            # An ordinary exit would wait for threads that the user's code started.
            code = error.code if isinstance(error, SystemExit) else 1
            traceback.print_exc()
            os._exit(code if isinstance(code, int) else int(code is not None))


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".encode(errors="replace").decode()


@cache
def _runner() -> "asyncio.Runner":
    """Returns one loop for all calls, since a module's async client is bound to the first loop that used it."""
    import asyncio

    return asyncio.Runner()


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


def _read_until_closed(requests: IO[bytes], lines: SimpleQueue[bytes]) -> NoReturn:
    for line in requests:
        lines.put(line)
    if sys.platform != "win32":
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)
