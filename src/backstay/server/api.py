"""`POST /v1/agents/{agent}/{operation}`. It is plain ASGI, because every tool call comes through it twice."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from contextvars import copy_context
from functools import partial
from typing import Annotated, Any

import msgspec
from msgspec import Raw
from opentelemetry.trace import Span
from starlette.types import Receive, Scope, Send

from backstay.client.wire import (
    BATCH,
    PROTOCOL_HEADER,
    AnyOperation,
    NoSuchOperation,
    Part,
    Reply,
    ServerFault,
    TokenRejected,
    TooLarge,
    problem_of,
    shape_of,
)
from backstay.control.tokens import Token
from backstay.core.errors import BackstayError, InvalidInput, StoreUnavailable
from backstay.core.values import MIB, encode
from backstay.engine.async_io import AsyncIo
from backstay.engine.clearance import clear
from backstay.engine.io import BlockingIo, P, T, run_blocking
from backstay.engine.operations import HotOperation, Role
from backstay.server.access import Access, CheckedBackend
from backstay.server.limits import MAX_BATCH_BYTES, Rates, check_nesting, max_body_bytes
from backstay.server.metrics import Metrics
from backstay.server.routes import routes
from backstay.server.spans import describe, served_span
from backstay.store.commits import MAX_BATCH

log = logging.getLogger("backstay.server")

_LARGE_BYTES = MIB
_LARGE_AT_ONCE = 4
"""For each token. The bodies of the rest are not read yet, so they take no memory."""
_STALLED_SECONDS = 60
_HEADERS = [
    (b"content-type", b"application/json"),
    (b"cache-control", b"no-store"),
    (b"x-content-type-options", b"nosniff"),
    (PROTOCOL_HEADER.encode(), b"1"),
]
_EXTRA_HEADERS = {401: [(b"www-authenticate", b"Bearer")], 429: [(b"retry-after", b"1")]}
_decode_batch = msgspec.json.Decoder(Annotated[list[Part], msgspec.Meta(max_length=MAX_BATCH)]).decode


class Lane(AsyncIo):
    """A few threads for one kind of caller, so that a flood of one kind queues behind itself alone."""

    def __init__(self, name: str, threads: int) -> None:
        self.threads = ThreadPoolExecutor(threads, f"backstay-{name}")

    def blocking(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Awaitable[T]:
        return asyncio.wrap_future(self.threads.submit(copy_context().run, partial(function, *args, **kwargs)))


class Api:
    def __init__(self, access: Access, metrics: Metrics, rate: float) -> None:
        self._access = access
        self._metrics = metrics
        self.rates = Rates(rate)
        self._routes = routes()
        self._large_requests: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_LARGE_AT_ONCE))
        self._lanes = {name: Lane(name, 4) for name in ("tokens", "halts", "calls", *Role)}
        # Some of an agent's operations wait for an equal call to end, and the request that ends it needs a thread.
        self._lanes[Role.AGENT] = Lane(Role.AGENT, 32)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            reply = await self._reply(scope, receive)
        except Exception as error:
            reply = self._refusal(scope["path_params"]["operation"], error)
        status, body = reply.status, bytes(reply.body)
        headers = [*_HEADERS, *_EXTRA_HEADERS.get(status, ()), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def authenticate(self, authorization: str) -> Token:
        scheme, _, secret = authorization.partition(" ")
        if scheme.lower() != "bearer":
            raise TokenRejected("the request carries no token", hint="Send the header `Authorization: Bearer TOKEN`.")
        return self._access.recall(secret) or await self._lanes["tokens"].blocking(self._access.authenticate, secret)

    async def _reply(self, scope: Scope, receive: Receive) -> Reply:
        """A body is read only once its sender is known to be allowed."""
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        name = scope["path_params"]["operation"]
        token = await self.authenticate(headers.get("authorization", ""))
        backend = self._access.backend(token, scope["path_params"]["agent"])
        declared = int(headers.get("content-length", 0))
        large = name != "halt" and (declared > _LARGE_BYTES or "transfer-encoding" in headers)
        async with self._large_requests[token.id] if large else nullcontext():
            if name != BATCH:
                operation = self._admit(token, backend, name)
                body = await _read_body(receive, declared, max_body_bytes(operation))
                return await self._carry_out(backend, operation, body, headers)
            backend.require(clear)
            self.rates.spend(token.id, hot=True)
            parts = _parse(BATCH, _decode_batch, await _read_body(receive, declared, MAX_BATCH_BYTES))
            return Reply(200, Raw(encode(await asyncio.gather(*(self._part(token, backend, each) for each in parts)))))

    async def _part(self, token: Token, backend: CheckedBackend, part: Part) -> Reply:
        try:
            operation = self._admit(token, backend, part.operation)
            if not isinstance(operation, HotOperation):
                raise InvalidInput(f"{operation.name} can't be part of a batch")
            return await self._carry_out(backend, operation, bytes(part.request), part.trace)
        except Exception as error:
            return self._refusal(part.operation, error)

    def _admit(self, token: Token, backend: CheckedBackend, name: str) -> AnyOperation:
        operation = self._routes.get(name)
        if operation is None:
            raise NoSuchOperation("this server has no such operation", hint="Use the server's version of Backstay.")
        backend.require(operation)
        if name != "halt":
            self.rates.spend(token.id, hot=isinstance(operation, HotOperation))
        return operation

    async def _carry_out(
        self, backend: CheckedBackend, operation: AnyOperation, body: bytes, headers: dict[str, str]
    ) -> Reply:
        started = time.perf_counter()
        with served_span(backend.agent, operation, headers) as span:
            if isinstance(operation, HotOperation) and len(body) <= _LARGE_BYTES:
                request = _parse(operation.name, shape_of(operation).decode_request, body)
                describe(span, request)
                answer = _encoded(span, await backend.perform(self._lanes["calls"], operation, request))
            else:
                lane = self._lanes["halts" if operation.name == "halt" else backend.role]
                answer = await lane.blocking(_call, backend, operation, body, span)
        self._metrics.answered(operation.name, time.perf_counter() - started)
        return Reply(200, answer)

    def _refusal(self, name: str, error: Exception) -> Reply:
        status, problem = problem_of(_explained(error))
        self._metrics.refused(name if name in self._routes else "other", status)
        return Reply(status, Raw(encode(problem)))

    def close(self) -> None:
        for lane in self._lanes.values():
            lane.threads.shutdown(cancel_futures=True)


def _call(backend: CheckedBackend, operation: Any, body: bytes, span: Span | None) -> Raw:
    request = _parse(operation.name, shape_of(operation).decode_request, body or b"{}")
    describe(span, request)
    if isinstance(operation, HotOperation):
        performing: Any = backend.perform(BlockingIo(), operation, request)
        return _encoded(span, run_blocking(performing))
    return _encoded(span, backend.call(operation, **msgspec.structs.asdict(request)))


def _encoded(span: Span | None, result: Any) -> Raw:
    describe(span, result)
    return Raw(encode(result))


def _parse(name: str, decode: Callable[[bytes], T], body: bytes) -> T:
    check_nesting(body)
    try:
        return decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidInput(f"the arguments of {name} are wrong: {str(error)[:500]}") from None


async def _read_body(receive: Receive, declared: int, limit: int) -> bytes:
    chunks, size = [], 0
    while max(size, declared) <= limit:
        try:
            async with asyncio.timeout(_STALLED_SECONDS):
                message = await receive()
        except TimeoutError:
            message = {"type": "http.disconnect"}
        if message["type"] == "http.disconnect":
            raise StoreUnavailable("the request did not arrive whole, and nothing was done")
        chunks.append(message.get("body", b""))
        size += len(chunks[-1])
        if not message.get("more_body") and size <= limit:
            return b"".join(chunks)
    raise TooLarge(f"this request can be at most {limit // MIB} MiB")


def _explained(error: Exception) -> BackstayError:
    if isinstance(error, BackstayError):
        return error
    log.error("an operation failed", exc_info=error)
    return ServerFault(
        f"the server failed with {type(error).__name__}; its log has the details",
        hint="`backstay status` shows where things stand.",
    )
