"""Lets a process learn that an eval started it, even if its environment was emptied on the way.

A resource limit is inherited through every fork and exec, whatever the environment. An eval sets one that the kernel
doesn't enforce to a random number, which names a file of the eval's variables.
"""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import msgspec

from backstay.core.errors import Refused

EVAL_STORE = "BACKSTAY_EVAL_STORE"
"""Set for the command of `eval run`. This scratch store outranks any URL in the code, and no write is sent."""

_EVAL_NUMBERS = range(0x4253 << 48, 0x4254 << 48)
_is_evaluating = False
"""This process runs the eval, and has the number only to hand it down."""

if sys.platform != "win32":
    import resource

    # 10 is RLIMIT_LOCKS, which Linux has ignored since 2.4.25, and for which Python has no name.
    _LIMIT = 10 if sys.platform == "linux" else resource.RLIMIT_RSS


@contextmanager
def eval_scope(variables: Mapping[str, str]) -> Iterator[None]:
    """Makes `join_eval` give these variables to every descendant of a process that is started in the block."""
    global _is_evaluating
    if sys.platform == "win32":
        yield
        return
    number, (before, hard) = _EVAL_NUMBERS.start + int.from_bytes(os.urandom(6)), resource.getrlimit(_LIMIT)
    with os.fdopen(os.open(_file_of(number), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(msgspec.json.encode(variables))
    try:
        _is_evaluating = True
        resource.setrlimit(_LIMIT, (number, hard))
        yield
    finally:
        resource.setrlimit(_LIMIT, (before, hard))
        _is_evaluating = False
        _file_of(number).unlink(missing_ok=True)


def join_eval() -> None:
    """Restores the variables of the eval that this process descends from, if it has lost them."""
    if (
        sys.platform == "win32"
        or _is_evaluating
        or os.environ.get(EVAL_STORE)
        or (number := resource.getrlimit(_LIMIT)[0]) not in _EVAL_NUMBERS
    ):
        return
    try:
        with _file_of(number).open("rb") as file:
            if os.fstat(file.fileno()).st_uid != os.geteuid():
                raise PermissionError
            os.environ.update(msgspec.json.decode(file.read(), type=dict[str, str]))
    except OSError:
        raise Refused(
            "an eval started this process, and has ended or is out of its reach, so it may not open the real store",
            hint="Start the process again, outside `backstay eval run`.",
        ) from None


def _file_of(number: int) -> Path:
    # Not under TMPDIR, which the process may have lost too.
    return Path(f"/tmp/backstay-eval-{number:x}.json")
