"""How operations, errors and server addresses look in HTTP. The client and the server both take them from here."""

import inspect
import ipaddress
from functools import cache
from typing import Any, get_type_hints
from urllib.parse import SplitResult, urlsplit

import msgspec

from backstay.core.errors import BackstayError, InvalidInput, Refused, StoreUnavailable
from backstay.core.record import Record
from backstay.core.values import storable
from backstay.engine.operations import HotOperation, Operation

AnyOperation = Operation[..., Any] | HotOperation[Any, Any]

PATH = "/v1/agents/{agent}/{operation}"
BATCH = "batch"
PROTOCOL_HEADER = "backstay-protocol"
"""Every request has this header. So has every answer of the server, which tells it from a proxy's."""
PROTOCOL = "3"
"""Raise it whenever one side would misread or ignore what the other says. A record's unknown field is ignored."""
_IN_EVERY_PROTOCOL = "halt"
HOW_TO_GET_A_TOKEN = "An operator makes one with `backstay token create --role ROLE`; it goes in BACKSTAY_TOKEN."
_FREE_TEXT = ("reason", "detail")


class TokenRejected(Refused, StoreUnavailable):
    """The token is missing or not valid.

    A worker treats this as an outage: its writes are `BLOCKED`, and it keeps its receipts.
    """

    exit_status = 1


class OtherProtocol(Refused, StoreUnavailable):
    """The client and the server speak different protocols. A worker treats this as an outage too."""

    exit_status = 1


class Forbidden(Refused):
    """The token is good, but not for this agent or this operation."""


class NoSuchOperation(InvalidInput):
    """The server has no operation or page of this name."""


class TooLarge(InvalidInput):
    """The request is larger than the server accepts."""


class RateLimited(StoreUnavailable):
    """The token has made too many requests. Nothing was done, so the request may be made again."""


class ServerFault(StoreUnavailable):
    """The server failed because of a bug of its own."""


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


class Part(Record, frozen=True, omit_defaults=True):
    """One hot operation of a batch. Each is checked, carried out and answered on its own."""

    operation: str
    request: msgspec.Raw
    trace: dict[str, str] = {}
    """Its trace context, as headers."""


class Reply(Record, frozen=True):
    """What the operation's own route would have answered."""

    status: int
    body: msgspec.Raw


def check_protocols(operation: str, *, server: str, client: str) -> None:
    """Raises `OtherProtocol` if the two sides differ, unless the operation is one that always works."""
    if server != client and operation != _IN_EVERY_PROTOCOL:
        # A server of any later protocol refuses before it does anything.
        caveat = f"; it may have carried {operation} out" if server == "1" else ""
        raise OtherProtocol(
            f"the server speaks protocol {server[:10]}, and this client {client[:10]}{caveat}",
            hint="Run the same version of Backstay on both. Until then only `backstay halt` works.",
        )


def problem_of(error: BackstayError) -> tuple[int, Problem]:
    """Returns the status and the body with which the server reports an error."""
    status = next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)
    return status, Problem(type(error).__name__, error.message, error.hint, error.details)


def error_of(status: int, problem: Problem) -> BackstayError:
    """Rebuilds the server's error, with its own class if this process has that and it takes the usual arguments."""
    general = ERROR_OF_STATUS.get(status, BackstayError)
    usual = {kind.__name__: kind for kind in _with_subclasses(general) if kind.__init__ is BackstayError.__init__}
    return usual.get(problem.error, general)(problem.message, hint=problem.hint, details=problem.details)


def _with_subclasses(kind: type[BackstayError]) -> list[type[BackstayError]]:
    return [kind, *(each for child in kind.__subclasses__() for each in _with_subclasses(child))]


class OperationSignature:
    """The types of an operation's request and answer. A hot operation's request is its one record."""

    def __init__(self, operation: AnyOperation) -> None:
        hints = get_type_hints(operation.function)
        _, *parameters = inspect.signature(operation.function).parameters.values()
        self._parameters = [parameter.name for parameter in parameters]
        self.untyped = {name for name, hint in hints.items() if hint is Any}
        self.result: Any = hints["return"]
        if isinstance(operation, HotOperation):
            self.request: Any = hints[self._parameters[-1]]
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

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Returns a call's arguments by name. Free text is made storable, so that no character can fail a halt."""
        named = dict(zip(self._parameters, args, strict=False)) | kwargs
        return named | {name: storable(named[name]) for name in _FREE_TEXT if isinstance(named.get(name), str)}


signature_of = cache(OperationSignature)


def is_loopback(host: str) -> bool:
    """Whether the host is `localhost` or a loopback address."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def checked_url(url: str, what: str) -> SplitResult:
    """Parses a URL that must be https, or http to loopback. No error quotes the URL, which may hold a secret."""
    try:
        parts = urlsplit(url)
        host, _ = parts.hostname, parts.port  # Reading the port is what checks it.
    except ValueError:
        host = None
    if not host or parts.scheme not in ("http", "https") or not (url.isascii() and url.isprintable()) or " " in url:
        raise InvalidInput(f"{what} is not a URL such as https://HOST:PORT")
    if parts.scheme == "http" and not is_loopback(host):
        raise InvalidInput(
            f"{what} is plain http:// to {host}, which anyone on the way could read and change",
            hint="Use https://. Plain http:// is for loopback only.",
        )
    return parts
