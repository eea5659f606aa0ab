"""`POST /v1/agents/{agent}/{operation}`. It is plain ASGI, because every tool call comes through it twice."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Raw
from opentelemetry.trace import Span
from starlette.types import Receive, Scope, Send

from backstay.client import tracing
from backstay.client.wire import (
    BATCH,
    PROTOCOL,
    PROTOCOL_HEADER,
    AnyOperation,
    NoSuchOperation,
    Part,
    Reply,
    TokenRejected,
    TooLarge,
    check_protocols,
    problem_of,
    signature_of,
)
from backstay.control.halting import halt
from backstay.control.tokens import Token
from backstay.core.errors import InvalidInput, StoreUnavailable
from backstay.core.values import MIB, encode
from backstay.engine.fencing import clear
from backstay.engine.operations import BlockingIo, HotOperation, Role, T, run_blocking
from backstay.server.access import Access, CheckedBackend
from backstay.server.limits import MAX_BATCH_BYTES, RateLimiter, ThreadPools, check_nesting, max_body_bytes
from backstay.server.monitoring import Metrics, describe, explained, served_span
from backstay.server.openapi import all_operations
from backstay.store.commits import MAX_BATCH

_LARGE_BYTES = MIB
_LARGE_AT_ONCE = 4
"""How many large requests one token may have in progress. The others wait unread, so they take no memory."""
_AGENT_THREADS = 32
"""Some of an agent's operations wait for an equal call to end, and the request that ends it needs a thread."""
_STALLED_SECONDS = 60
_HEADERS = [
    (b"content-type", b"application/json"),
    (b"cache-control", b"no-store"),
    (b"x-content-type-options", b"nosniff"),
    (PROTOCOL_HEADER.encode(), PROTOCOL.encode()),
]
_EXTRA_HEADERS = {401: [(b"www-authenticate", b"Bearer")], 429: [(b"retry-after", b"1")]}
_decode_batch = msgspec.json.Decoder(Annotated[list[Part], msgspec.Meta(max_length=MAX_BATCH)]).decode


class Api:
    """The ASGI application that carries out one operation, or a batch of hot ones, for a token."""

    def __init__(self, access: Access, metrics: Metrics, rates: RateLimiter) -> None:
        self._access = access
        self._metrics = metrics
        self._rates = rates
        self._operations = all_operations()
        self._large_requests: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_LARGE_AT_ONCE))
        self._pools = ThreadPools(["tokens", "halts", "calls", *Role], {Role.AGENT: _AGENT_THREADS})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        agent, name = scope["path_params"]["agent"], scope["path_params"]["operation"]
        headers = {header.decode("latin-1"): value.decode("latin-1") for header, value in scope["headers"]}
        try:
            reply = await self._reply(agent, name, headers, receive)
        except Exception as error:
            reply = self._refusal(name, error)
        status, body = reply.status, bytes(reply.body)
        answer_headers = [*_HEADERS, *_EXTRA_HEADERS.get(status, ()), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": status, "headers": answer_headers})
        await send({"type": "http.response.body", "body": body})

    async def authenticate(self, headers: Mapping[str, str]) -> Token:
        """Returns the token in the `Authorization` header, or raises `TokenRejected`."""
        scheme, _, secret = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise TokenRejected("the request carries no token", hint="Send the header `Authorization: Bearer TOKEN`.")
        return self._access.recall(secret) or await self._pools["tokens"].blocking(self._access.authenticate, secret)

    async def _reply(self, agent: str, name: str, headers: dict[str, str], receive: Receive) -> Reply:
        """Answers a request. It reads the body only after it has checked the token and the role."""
        token = await self.authenticate(headers)
        check_protocols(name, server=PROTOCOL, client=headers.get(PROTOCOL_HEADER, PROTOCOL))
        backend = self._access.backend(token, agent)
        answer = self._batch if name == BATCH else self._single
        may_be_large = _declared_bytes(headers) > _LARGE_BYTES or "transfer-encoding" in headers
        if may_be_large and name != halt.name:
            async with self._large_requests[token.id]:
                return await answer(token, backend, name, headers, receive)
        return await answer(token, backend, name, headers, receive)

    async def _single(
        self, token: Token, backend: CheckedBackend, name: str, headers: dict[str, str], receive: Receive
    ) -> Reply:
        operation = self._admit(token, backend, name)
        body = await _read_body(receive, headers, max_body_bytes(operation))
        return await self._carry_out(backend, operation, body, headers if tracing.is_on() else None)

    async def _batch(
        self, token: Token, backend: CheckedBackend, name: str, headers: dict[str, str], receive: Receive
    ) -> Reply:
        backend.require(clear)
        self._rates.spend(token.id, hot=True)
        parts = _parse(name, _decode_batch, await _read_body(receive, headers, MAX_BATCH_BYTES))
        is_traced = tracing.is_on()

        async def reply_to(part: Part) -> Reply:
            try:
                operation = self._admit(token, backend, part.operation)
                if not isinstance(operation, HotOperation):
                    raise InvalidInput(f"{operation.name} can't be part of a batch")
                return await self._carry_out(backend, operation, part.request, part.trace if is_traced else None)
            except Exception as error:
                return self._refusal(part.operation, error)

        return Reply(200, Raw(encode(await asyncio.gather(*map(reply_to, parts)))))

    def _admit(self, token: Token, backend: CheckedBackend, name: str) -> AnyOperation:
        operation = self._operations.get(name)
        if operation is None:
            raise NoSuchOperation("this server has no such operation", hint="Use the server's version of Backstay.")
        backend.require(operation)
        if operation is not halt:
            self._rates.spend(token.id, hot=isinstance(operation, HotOperation))
        return operation

    async def _carry_out(
        self, backend: CheckedBackend, operation: AnyOperation, body: bytes | Raw, trace: Mapping[str, str] | None
    ) -> Reply:
        started = time.perf_counter()
        with served_span(backend.agent, operation, trace) as span:
            if isinstance(operation, HotOperation) and len(body) <= _LARGE_BYTES:
                request = _request(operation, body, span)
                answer = _answer(await backend.perform(self._pools["calls"], operation, request), span)
            else:
                pool = self._pools["halts" if operation is halt else backend.role]
                answer = await pool.blocking(_carry_out_blocking, backend, operation, body, span)
        self._metrics.answered(operation.name, time.perf_counter() - started)
        return Reply(200, answer)

    def _refusal(self, name: str, error: Exception) -> Reply:
        status, problem = problem_of(explained(error))
        self._metrics.refused(name if name in self._operations else "other", status)
        return Reply(status, Raw(encode(problem)))

    def close(self) -> None:
        """Stops the API's threads."""
        self._pools.close()


def _carry_out_blocking(backend: CheckedBackend, operation: AnyOperation, body: bytes | Raw, span: Span | None) -> Raw:
    request = _request(operation, body or b"{}", span)
    if isinstance(operation, HotOperation):
        performing: Any = backend.perform(BlockingIo(), operation, request)
        return _answer(run_blocking(performing), span)
    return _answer(backend.call(operation, **msgspec.structs.asdict(request)), span)


def _request(operation: AnyOperation, body: bytes | Raw, span: Span | None) -> Any:
    request = _parse(operation.name, signature_of(operation).decode_request, body)
    if span:
        describe(span, request)
    return request


def _answer(result: Any, span: Span | None) -> Raw:
    if span:
        describe(span, result)
    return Raw(encode(result))


def _parse(name: str, decode: Callable[[bytes | Raw], T], body: bytes | Raw) -> T:
    """Decodes a request. A `Raw` is part of a batch, whose nesting has been checked as a whole."""
    if isinstance(body, bytes):
        check_nesting(body)
    try:
        return decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidInput(f"the arguments of {name} are wrong: {str(error)[:500]}") from None


def _declared_bytes(headers: Mapping[str, str]) -> int:
    return int(headers.get("content-length", 0))


async def _read_body(receive: Receive, headers: Mapping[str, str], limit: int) -> bytes:
    chunks, size, declared = [], 0, _declared_bytes(headers)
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
