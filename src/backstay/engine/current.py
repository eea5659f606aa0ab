"""`backstay.current()`: the effect that the calling tool or compensator is carrying out."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from msgspec import Struct

from backstay.core.calls import Effect
from backstay.core.errors import InvalidInput
from backstay.core.release import Spec


class Sending(Struct):
    """The effect that the running code is carrying out."""

    spec: Spec
    effect: Callable[[], Effect]
    """It is built on request, since most tools never ask."""
    session: Any = None
    """The `RunSession` that made the call. A child process has none."""
    has_ended: bool = False
    """The attempt is over, though a task or a thread that it started may still be running."""


SENDING: ContextVar[Sending | None] = ContextVar("backstay_sending", default=None)


def current() -> Effect:
    """Returns the effect that this tool is carrying out, with its `id` and its `idempotency_key`."""
    sending = SENDING.get()
    if sending is None:
        raise InvalidInput(
            "backstay.current() works only inside a tool that Backstay is running",
            hint="Call the tool through run.call(...). A thread that the tool starts needs contextvars.copy_context().",
        )
    return sending.effect()
