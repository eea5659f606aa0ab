"""How operations, errors and server addresses look in HTTP. The client and the server both take them from here."""

import inspect
import ipaddress
import os
import selectors
import ssl
import time
from base64 import b64encode
from collections import deque
from contextlib import suppress
from functools import cache
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any, NamedTuple, get_type_hints
from urllib.parse import SplitResult, unquote, urlsplit

import msgspec

from backstay.core.errors import BackstayError, InvalidInput, Refused, StoreUnavailable
from backstay.core.record import Record
from backstay.core.values import storable
from backstay.engine.operations import HotOperation, Operation

AnyOperation = Operation[..., Any] | HotOperation[Any, Any]

PATH = "/v1/agents/{agent}/{operation}"
BATCH = "batch"
PROTOCOL_HEADER = "backstay-protocol"
"""On each request, and on each of the server's own answers, which tells them from a proxy's."""
PROTOCOL = "3"
"""Raise it when one side would misread or ignore what the other says, as an unknown field of a record is ignored."""
_IN_EVERY_PROTOCOL = "halt"
HOW_TO_GET_A_TOKEN = "An operator makes one with `backstay token create --role ROLE`; it goes in BACKSTAY_TOKEN."
_FREE_TEXT = ("reason", "detail")


class TokenRejected(Refused, StoreUnavailable):
    """To a worker this is an outage: its writes are `BLOCKED`, and it keeps its receipts."""

    exit_status = 1


class OtherProtocol(Refused, StoreUnavailable):
    """To a worker this is an outage too."""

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
    if server != client and operation != _IN_EVERY_PROTOCOL:
        # A server of any later protocol refuses before it does anything.
        caveat = f"; it may have carried {operation} out" if server == "1" else ""
        raise OtherProtocol(
            f"the server speaks protocol {server[:10]}, and this client {client[:10]}{caveat}",
            hint="Run the same version of Backstay on both. Until then only `backstay halt` works.",
        )


def problem_of(error: BackstayError) -> tuple[int, Problem]:
    status = next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)
    return status, Problem(type(error).__name__, error.message, error.hint, error.details)


def error_of(status: int, problem: Problem) -> BackstayError:
    """Of the class that the server raised, if this process has it and it is made in the usual way."""
    general = ERROR_OF_STATUS.get(status, BackstayError)
    usual = {kind.__name__: kind for kind in _family(general) if kind.__init__ is BackstayError.__init__}
    return usual.get(problem.error, general)(problem.message, hint=problem.hint, details=problem.details)


def _family(kind: type[BackstayError]) -> list[type[BackstayError]]:
    return [kind, *(each for child in kind.__subclasses__() for each in _family(child))]


class Shape:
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
        """By name. Free text is mended, since a halt must not fail on a character in its reason."""
        named = dict(zip(self._parameters, args, strict=False)) | kwargs
        return named | {name: storable(named[name]) for name in _FREE_TEXT if isinstance(named.get(name), str)}


shape_of = cache(Shape)


_CONNECT_SECONDS = 5.0
_IDLE_SECONDS = 30.0
"""Less than servers and load balancers keep an idle connection."""
_MOST_IDLE = 32
"""A burst must not leave this process with hundreds of the server's connections."""
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class Answer(NamedTuple):
    status: int
    body: bytes
    protocol: str | None
    """None if something other than Backstay answered."""


class _Idle(NamedTuple):
    connection: HTTPConnection
    process: int
    """A forked child must not use its parent's."""
    since: float


class AnswerLost(Exception):
    """The request may have been carried out."""


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def checked_url(url: str, what: str) -> SplitResult:
    """Its errors don't repeat the URL, which may hold a secret."""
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


class Connections:
    """It follows no redirect, and uses `HTTPS_PROXY` only as a tunnel."""

    def __init__(self, url: str) -> None:
        parts = checked_url(url, "the server's URL")
        if parts.username or parts.password or parts.query or parts.fragment:
            raise InvalidInput(
                "the server's URL can hold no credentials, query or fragment", hint="The token goes in BACKSTAY_TOKEN."
            )
        self._host, self._prefix = parts.hostname or "", parts.path.rstrip("/")
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self._port = parts.port or (443 if self._tls else 80)
        self.url = f"{parts.scheme}://{parts.netloc}{self._prefix}"
        self._idle: deque[_Idle] = deque()

    def post(self, path: str, body: bytes, headers: dict[str, str], timeout: float) -> Answer:
        connection = self._reuse() or self._connect()
        try:
            connection.sock.settimeout(timeout)
            with suppress(ConnectionError):  # A server that refuses a request early has already said why.
                connection.request("POST", self._prefix + path, body, headers)
            response = connection.getresponse()
            answer = Answer(response.status, response.read(), response.getheader(PROTOCOL_HEADER))
        except BaseException as error:
            connection.close()
            if isinstance(error, OSError | HTTPException):
                raise AnswerLost(_cause(error)) from None
            raise
        if connection.sock and len(self._idle) < _MOST_IDLE:
            self._idle.append(_Idle(connection, os.getpid(), time.monotonic()))
        else:
            connection.close()
        return answer

    def _reuse(self) -> HTTPConnection | None:
        while True:
            try:
                connection, process, since = self._idle.pop()
            except IndexError:
                return None
            if process == os.getpid() and time.monotonic() - since < _IDLE_SECONDS and not _hung_up(connection):
                return connection
            connection.close()

    def _connect(self) -> HTTPConnection:
        connection = self._unconnected()
        try:
            connection.connect()
        except (OSError, HTTPException) as error:
            connection.close()
            message = f"the server at {self.url} can't be reached: {_cause(error)}"
            raise StoreUnavailable(message, hint=_how_to_connect(error)) from None
        return connection

    def _unconnected(self) -> HTTPConnection:
        if self._tls is None:
            return HTTPConnection(self._host, self._port, _CONNECT_SECONDS)
        from urllib.request import getproxies, proxy_bypass

        proxy_url = getproxies().get("https")
        if not proxy_url or is_loopback(self._host) or proxy_bypass(self._host):
            return HTTPSConnection(self._host, self._port, timeout=_CONNECT_SECONDS, context=self._tls)
        proxy = urlsplit(proxy_url if "://" in proxy_url else f"http://{proxy_url}")
        tunnel = HTTPSConnection(proxy.hostname or "", proxy.port or 80, timeout=_CONNECT_SECONDS, context=self._tls)
        login = b64encode(unquote(f"{proxy.username}:{proxy.password or ''}").encode()).decode()
        tunnel.set_tunnel(self._host, self._port, {"Proxy-Authorization": f"Basic {login}"} if proxy.username else {})
        return tunnel

    def close(self) -> None:
        while connection := self._reuse():
            connection.close()


def _hung_up(connection: HTTPConnection) -> bool:
    """An idle connection has nothing to read but its end."""
    with _Selector() as selector:
        selector.register(connection.sock, selectors.EVENT_READ)
        return bool(selector.select(0))


def _how_to_connect(error: Exception) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return "To trust a private authority, set SSL_CERT_FILE to its certificate."
    if isinstance(error, ssl.SSLError):
        return "Check BACKSTAY_URL. https:// needs `backstay serve --tls`, or a proxy that ends TLS."
    return "Nothing changed. Check BACKSTAY_URL, and that `backstay serve` is running."


def _cause(error: BaseException) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
