"""Kept-alive connections to one server, which say whether a request that failed may have arrived."""

import ipaddress
import os
import selectors
import ssl
import time
from base64 import b64encode
from collections import deque
from contextlib import suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit

from backstay.client.wire import PROTOCOL_HEADER
from backstay.core.errors import InvalidInput, StoreUnavailable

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
