"""What Backstay raises, and what a tool raises to say how its request ended."""

from typing import Any, ClassVar


class BackstayError(Exception):
    """A failure with a cause that a person can read and, where there is one, the way forward."""

    exit_status: ClassVar[int] = 1

    def __init__(self, message: str, *, hint: str | None = None, details: Any = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.details = details

    def __str__(self) -> str:
        return f"{self.message}\n{self.hint}" if self.hint else self.message


class Refused(BackstayError):
    """The request was understood, but a rule forbids it. Nothing changed."""


class Damaged(Refused):
    """Something that was stored no longer matches its digest, so it was not used."""


class InvalidInput(BackstayError):
    """A file, an argument or a name is wrong. Nothing changed."""

    exit_status = 2


class StoreUnavailable(BackstayError):
    """The store can't be reached, read or written."""

    exit_status = 3


class Failed(Exception):
    """Raised by a tool when the provider definitely refused the request."""


class NotSent(Exception):
    """Raised by a tool when the request provably never left."""

    may_retry = True
    """Whether Backstay may try the call again by itself."""


class Paused(NotSent):
    """Raised by an adapter when a tool asks its framework for a pause. The framework will run it again from its start.

    The tool may have changed something first, so the outcome is `NOT_SENT` only if it was not seen to.
    """

    may_retry = False


class Unclear(Exception):
    """Raised for an error that the provider gave and the model will read.

    The effect is `UNKNOWN`, but it holds only the equal call: a different one is a correction, not a retry.
    """


def withheld(reason: str) -> NotSent:
    """Returns the error for a request that Backstay chose not to send, and so must not retry."""
    error = NotSent(reason)
    error.may_retry = False
    return error


def missing_extra(extra: str, feature: str) -> InvalidInput:
    """Returns the error for a feature whose optional dependencies are not installed."""
    return InvalidInput(
        f"{feature} needs Backstay's `{extra}` extra",
        hint=f'In a clone of Backstay, run: pip install ".[{extra}]"',
    )
