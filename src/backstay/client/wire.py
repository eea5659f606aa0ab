"""How operations and errors look in HTTP. The client and the server both take it from here."""

import inspect
from functools import cache
from typing import Any, get_type_hints

import msgspec

from backstay.core.errors import BackstayError, InvalidInput, Refused, StoreUnavailable
from backstay.core.record import Record
from backstay.engine.operations import HotOperation, Operation

AnyOperation = Operation[..., Any] | HotOperation[Any, Any]

PROTOCOL_HEADER = "backstay-protocol"
"""On each of the server's own answers, which tells them from a proxy's."""


class TokenRejected(Refused, StoreUnavailable):
    """To a worker this is an outage: its writes are `BLOCKED`, and it keeps its receipts."""

    exit_status = 1


class Forbidden(Refused):
    """The token is good, but not for this agent or this operation."""


class NoSuchOperation(InvalidInput):
    pass


class TooLarge(InvalidInput):
    pass


class RateLimited(StoreUnavailable):
    """Nothing was done, so the request may be made again."""


class ServerFault(StoreUnavailable):
    """A bug in the server."""


_STATUSES: dict[type[BackstayError], int] = {
    TokenRejected: 401,
    Forbidden: 403,
    NoSuchOperation: 404,
    TooLarge: 413,
    RateLimited: 429,
    ServerFault: 500,
    InvalidInput: 400,
    StoreUnavailable: 503,
    Refused: 409,
    BackstayError: 422,
}
ERROR_OF_STATUS = {status: kind for kind, status in _STATUSES.items()}


class Problem(Record, frozen=True):
    """Why a request was not carried out."""

    error: str
    message: str
    hint: str | None = None
    details: Any = None


def problem_of(error: BackstayError) -> tuple[int, Problem]:
    status = next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)
    return status, Problem(type(error).__name__, error.message, error.hint, error.details)


def error_of(status: int, problem: Problem) -> BackstayError:
    kinds = [ERROR_OF_STATUS.get(status, BackstayError)]
    for kind in kinds:
        kinds.extend(kind.__subclasses__())
    named = (kind for kind in kinds if kind.__name__ == problem.error and kind.__init__ is BackstayError.__init__)
    return next(named, kinds[0])(problem.message, hint=problem.hint, details=problem.details)


class Shape:
    """The types of an operation's request and answer. A hot operation's request is its one record."""

    def __init__(self, operation: AnyOperation) -> None:
        hints = get_type_hints(operation.function)
        _, *parameters = inspect.signature(operation.function).parameters.values()
        self.parameters = [parameter.name for parameter in parameters]
        self.result: Any = hints["return"]
        if isinstance(operation, HotOperation):
            self.request: Any = hints[self.parameters[-1]]
        else:
            fields: list[Any] = [
                (each.name, hints[each.name], *(() if each.default is each.empty else (each.default,)))
                for each in parameters
            ]
            name = operation.name.title().replace("_", "") + "Arguments"
            # A misspelt `dry_run` must not be taken for its default.
            self.request = msgspec.defstruct(name, fields, kw_only=True, forbid_unknown_fields=True)
        self.decode_request = msgspec.json.Decoder(self.request).decode
        self.decode_result = msgspec.json.Decoder(self.result).decode


shape_of = cache(Shape)
