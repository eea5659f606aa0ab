"""Calls an agent's operations on a Backstay server, over HTTP."""

import os
import random
import ssl
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from typing import Any
from urllib.request import getproxies, proxy_bypass

import httpx
import msgspec
from msgspec import Raw
from msgspec.structs import replace

from backstay.client.tracing import trace_headers
from backstay.client.wire import (
    BATCH,
    HOW_TO_GET_A_TOKEN,
    PATH,
    PROTOCOL,
    PROTOCOL_HEADER,
    AnyOperation,
    Part,
    Problem,
    RateLimited,
    Reply,
    TokenRejected,
    check_protocols,
    checked_url,
    error_of,
    is_loopback,
    signature_of,
)
from backstay.core.canonical import digest_bytes
from backstay.core.errors import BackstayError, Damaged, InvalidInput, StoreUnavailable
from backstay.core.release import Bundle, Release, file_damage, spec_damage
from backstay.core.values import encode
from backstay.engine.operations import BlockingIo, HotOperation, Io, Operation, P, RequestT, Role, T, run_blocking
from backstay.engine.releases import get_release
from backstay.store.commits import Committer

_CONNECT_SECONDS = 5.0
_IDLE_SECONDS = 30.0
"""This is less than servers and load balancers keep an idle connection."""
_MOST_IDLE = 32
"""A burst must not leave this process with hundreds of the server's connections."""
_WORKER_SECONDS = 15.0
"""This is longer than the server waits for its store."""
_OPERATOR_SECONDS = 600.0
_SLOWEST_BYTES_A_SECOND = 100_000
_RATE_LIMIT_PATIENCE = 10.0
_LARGEST_SHARED_BYTES = 64 * 1024
_BATCH_BYTES = 768 * 1024
"""A server reads only a few of a token's requests over 1 MiB at once, and a batch should not wait behind those."""
_WORKERS_READS = ("get_release", "get_effects", "is_on_the_wire")
_decode_replies = msgspec.json.Decoder(list[Reply]).decode


class _AnswerLost(Exception):
    """No usable answer came, so the request may or may not have been carried out."""


class _Connections:
    """Posts requests to one server. It never resends one, follows no redirect, and honours `HTTPS_PROXY`.

    It uses httpx's transports and not its client, which would log every request in the user's process. Each transport
    serves one request at a time: in a shared one, a thread may close as idle the connection that another has just
    taken, and a fork may copy a lock that is held.
    """

    def __init__(self, url: str) -> None:
        parts = checked_url(url, "the server's URL")
        if parts.username or parts.password or parts.query or parts.fragment:
            raise InvalidInput(
                "the server's URL can hold no credentials, query or fragment", hint="The token goes in BACKSTAY_TOKEN."
            )
        self.url = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}"
        is_tls, host = parts.scheme == "https", parts.hostname or ""
        # This trusts the system's authorities, where httpx would trust certifi's. Plain HTTP needn't load any.
        self._tls = ssl.create_default_context() if is_tls else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._proxy = None if is_loopback(host) else _proxy_for(host)
        self._idle: deque[tuple[int, httpx.HTTPTransport]] = deque()
        """The transports that are not in use, each with the id of the process that opened it."""

    def post(self, path: str, body: bytes, headers: dict[str, str], timeout: float) -> httpx.Response:
        """Raises `StoreUnavailable` if the request was never sent, and `_AnswerLost` if it may have arrived."""
        timeouts = httpx.Timeout(timeout, connect=_CONNECT_SECONDS).as_dict()
        transport = self._take_transport()
        try:
            request = httpx.Request(
                "POST", self.url + path, headers=headers, content=body, extensions={"timeout": timeouts}
            )
            response = transport.handle_request(request)
            response.read()
        except BaseException as error:
            transport.close()
            if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError | httpx.InvalidURL):
                message = f"the server at {self.url} can't be reached: {_cause(error)}"
                raise StoreUnavailable(message, hint=_how_to_connect(error)) from None
            if isinstance(error, httpx.HTTPError):
                raise _AnswerLost(_cause(error)) from None
            raise
        if len(self._idle) < _MOST_IDLE:
            self._idle.append((os.getpid(), transport))
        else:
            transport.close()
        return response

    def _take_transport(self) -> httpx.HTTPTransport:
        with suppress(IndexError):
            while True:
                process, transport = self._idle.pop()
                if process == os.getpid():
                    return transport
                transport.close()  # This closes only the forked child's copy of the socket.
        limits = httpx.Limits(keepalive_expiry=_IDLE_SECONDS)
        return httpx.HTTPTransport(verify=self._tls, proxy=self._proxy, limits=limits)

    def close(self) -> None:
        """Closes the idle connections."""
        with suppress(IndexError):
            while True:
                self._idle.pop()[1].close()


def _proxy_for(host: str) -> httpx.Proxy | None:
    url = getproxies().get("https")
    if not url or proxy_bypass(host):
        return None
    with suppress(ValueError, httpx.InvalidURL):
        proxy = httpx.Proxy(url if "://" in url else f"http://{url}")
        if proxy.url.scheme in ("http", "https"):  # For SOCKS, httpx needs a package that may be missing.
            return proxy
    raise InvalidInput("HTTPS_PROXY is not a URL such as http://HOST:PORT")


def _how_to_connect(error: BaseException) -> str:
    cause = _socket_error(error)
    if isinstance(cause, ssl.SSLCertVerificationError):
        return "To trust a private authority, set SSL_CERT_FILE to its certificate."
    if isinstance(cause, ssl.SSLError):
        return "Check BACKSTAY_URL. https:// needs `backstay serve --tls`, or a proxy that ends TLS."
    return "Nothing changed. Check BACKSTAY_URL, and that `backstay serve` is running."


def _socket_error(error: BaseException) -> OSError | None:
    """Returns the error of the socket or of TLS, which httpcore wraps before httpx wraps that."""
    wrapped = error.__cause__.args if error.__cause__ else ()
    return next((each for each in wrapped if isinstance(each, OSError)), None)


def _cause(error: BaseException) -> str:
    return getattr(_socket_error(error), "strerror", None) or str(error) or type(error).__name__


class HttpBackend:
    """An agent's operations on a server. It is safe to share between threads, event loops and forked processes."""

    def __init__(self, agent: str, url: str, token: str) -> None:
        self.agent = agent
        self._connections = _Connections(url)
        token = token.strip()
        if not (token and token.isascii() and token.isprintable()):
            raise TokenRejected(
                f"the server at {self._connections.url} needs a token, and BACKSTAY_TOKEN holds none",
                hint=HOW_TO_GET_A_TOKEN,
            )
        self._headers = {
            "Authorization": f"Bearer {token}",
            "Content-Type": "application/json",
            PROTOCOL_HEADER: PROTOCOL,
        }
        # Concurrent callers share a request, just as they share a commit in a store.
        self.committer = Committer(self._send_together)

    def call(self, operation: Operation[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Calls an operation, and waits for its result."""
        arguments = signature_of(operation).arguments(args, kwargs)
        result: T = run_blocking(self._ask(BlockingIo(), operation, arguments))
        if isinstance(result, Release | Bundle):
            self._verify(result, arguments.get("release", ""))
        return result

    def _verify(self, loaded: Release | Bundle, name: str) -> None:
        """Checks that a release has arrived intact. The server has checked only what it read from its store."""
        if isinstance(loaded, Release):
            damage = spec_damage(loaded)
        else:
            release = replace(self.call(get_release, name), spec=loaded.spec)
            intact = {digest for digest, content in loaded.blobs.items() if digest_bytes(content) == digest}
            damage = spec_damage(release) or file_damage(release, intact)
        if damage:
            raise Damaged(
                f"as {self._connections.url} sent it, {damage.message}",
                hint="Run the same version of Backstay here as on the server, and check any proxy in between.",
            )

    def perform(self, io: Io, operation: HotOperation[RequestT, T], request: RequestT) -> Awaitable[T]:
        """Calls a hot operation, in a request that concurrent callers may share."""
        return self._ask(io, operation, request)

    def close(self) -> None:
        """Closes the idle connections."""
        self._connections.close()

    async def _ask(self, io: Io, operation: AnyOperation, request: Any) -> Any:
        """Sends a request, and waits out a rate limit. If the answer is lost, only a read is sent again, once."""
        part = Part(operation.name, Raw(_encoded(request)), trace_headers())
        shared = isinstance(operation, HotOperation) and len(part.request) <= _LARGEST_SHARED_BYTES
        give_up_at, pause = time.monotonic() + _RATE_LIMIT_PATIENCE, 0.05
        may_repeat = operation.role == Role.VIEWER
        while True:
            try:
                sent = io.commit(self, part) if shared else io.blocking(self._send, part, _timeout_for(operation))
                return _read(await sent, signature_of(operation).decode_result)
            except RateLimited:
                if time.monotonic() > give_up_at:
                    raise
                pause = min(pause * 2, 1.0)
                await io.sleep(random.uniform(0, pause))
            except _AnswerLost as lost:
                if not may_repeat:
                    raise self._unanswered(operation, lost) from None
                may_repeat = False

    def _send_together(self, parts: Sequence[Part]) -> Sequence[Reply | Exception]:
        replies: list[Reply | Exception] = []
        try:
            for batch in _batches(parts):
                if len(batch) == 1:
                    replies.append(self._send(batch[0]))
                else:
                    replies += _read(self._send(Part(BATCH, Raw(encode(batch)))), _decode_replies)
        except (BackstayError, _AnswerLost) as error:
            # Later batches would only wait for the same failure.
            replies += [copy(error) for _ in parts[len(replies) :]]
        return replies

    def _send(self, part: Part, seconds: float = _WORKER_SECONDS) -> Reply:
        timeout = seconds + len(part.request) / _SLOWEST_BYTES_A_SECOND
        path, url = PATH.format(agent=self.agent, operation=part.operation), self._connections.url
        answer = self._connections.post(path, bytes(part.request), self._headers | part.trace, timeout)
        status = answer.status_code
        if protocol := answer.headers.get(PROTOCOL_HEADER):
            check_protocols(part.operation, server=protocol, client=PROTOCOL)
            return Reply(status, Raw(answer.content))
        if status == 429:
            raise RateLimited(f"a proxy in front of {url} limits the rate of requests")
        if 300 <= status < 500:
            raise StoreUnavailable(
                f"{url} answered {status}, and not as a Backstay server does",
                hint="Check BACKSTAY_URL and any proxy in between. Redirects are not followed.",
            )
        raise _AnswerLost(f"something other than Backstay answered {status}")

    def _unanswered(self, operation: AnyOperation, lost: _AnswerLost) -> StoreUnavailable:
        message = f"the server at {self._connections.url} gave no answer to {operation.name} ({lost})"
        if isinstance(operation, HotOperation) or operation.role == Role.VIEWER:
            return StoreUnavailable(message)
        return StoreUnavailable(
            f"{message}; it may have taken effect, so it was not repeated",
            hint="`backstay status` shows where things stand. Look before you run it again.",
        )


def _batches(parts: Sequence[Part]) -> Iterator[list[Part]]:
    batch: list[Part] = []
    size = 0
    for part in parts:
        if size + len(part.request) > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(part)
        size += len(part.request)
    yield batch


def _timeout_for(operation: AnyOperation) -> float:
    of_a_worker = operation.role == Role.AGENT or operation.name in _WORKERS_READS
    return _WORKER_SECONDS if of_a_worker else _OPERATOR_SECONDS


def _read(reply: Reply | Exception, decode: Callable[[Raw], T]) -> T:
    if isinstance(reply, Exception):
        raise reply
    try:
        if reply.status == 200:
            return decode(reply.body)
        raise error_of(reply.status, msgspec.json.decode(reply.body, type=Problem))
    except msgspec.DecodeError as error:
        raise _AnswerLost(f"the answer can't be read, perhaps being of another version: {error}") from None


def _encoded(request: Any) -> bytes:
    try:
        return encode(request)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(f"the request can't be sent as JSON: {error}") from None
