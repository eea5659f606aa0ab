"""`POST /v1/agents/{agent}/{operation}`. It is plain ASGI, because every tool call comes through it twice."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import Any

import msgspec
from starlette.types import Receive, Scope, Send

from backstay.client.wire import (
    PROTOCOL_HEADER,
    AnyOperation,
    NoSuchOperation,
    ServerFault,
    TokenRejected,
    TooLarge,
    problem_of,
    shape_of,
)
from backstay.control.switches import halt
from backstay.control.tokens import Token
from backstay.core.errors import BackstayError, InvalidInput
from backstay.core.values import MIB, encode
from backstay.engine.async_io import AsyncIo
from backstay.engine.io import P, T
from backstay.engine.operations import HotOperation, Role
from backstay.server.access import Access, CheckedBackend
from backstay.server.limits import Rates, check_nesting, max_body_bytes
from backstay.server.routes import routes

log = logging.getLogger("backstay.server")

_HEADERS = [
    (b"content-type", b"application/json"),
    (b"cache-control", b"no-store"),
    (b"x-content-type-options", b"nosniff"),
    (PROTOCOL_HEADER.encode(), b"1"),
]
_EXTRA_HEADERS = {401: [(b"www-authenticate", b"Bearer")], 429: [(b"retry-after", b"1")]}


class Lane(AsyncIo):
    """A few threads for one kind of caller, so that a flood of one kind queues behind itself alone."""

    def __init__(self, name: str, threads: int) -> None:
        self.threads = ThreadPoolExecutor(threads, f"backstay-{name}")

    def blocking(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Awaitable[T]:
        return asyncio.wrap_future(self.threads.submit(copy_context().run, partial(function, *args, **kwargs)))


class Api:
    def __init__(self, access: Access, rate: float) -> None:
        self._access = access
        self._rates = Rates(rate)
        self._routes = routes()
        self._lanes = {name: Lane(name, 4) for name in ("tokens", "halts", "calls", *Role)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            status, body = 200, await self._answer(scope, receive)
        except Exception as error:
            status, problem = problem_of(_explained(error))
            body = encode(problem)
        headers = [*_HEADERS, *_EXTRA_HEADERS.get(status, ()), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def authenticate(self, authorization: str) -> Token:
        scheme, _, secret = authorization.partition(" ")
        if scheme.lower() != "bearer":
            raise TokenRejected("the request carries no token", hint="Send the header `Authorization: Bearer TOKEN`.")
        return self._access.recall(secret) or await self._lanes["tokens"].blocking(self._access.authenticate, secret)

    async def _answer(self, scope: Scope, receive: Receive) -> bytes:
        headers, path = dict(scope["headers"]), scope["path_params"]
        token = await self.authenticate(headers.get(b"authorization", b"").decode("latin-1"))
        backend = self._access.backend(token, path["agent"])
        operation = self._routes.get(path["operation"])
        if operation is None:
            raise NoSuchOperation(
                "this server has no such operation", hint="Run the same version of Backstay as the server."
            )
        backend.require(operation)
        if operation is not halt:
            self._rates.spend(token.id)
        body = await _read_body(receive, int(headers.get(b"content-length", 0)), max_body_bytes(operation))
        if isinstance(operation, HotOperation):
            return encode(await backend.perform(self._lanes["calls"], operation, _decode(operation, body)))
        lane = self._lanes["halts" if operation is halt else token.role]
        return await lane.blocking(_call, backend, operation, body)

    def close(self) -> None:
        for lane in self._lanes.values():
            lane.threads.shutdown(cancel_futures=True)


def _call(backend: CheckedBackend, operation: Any, body: bytes) -> bytes:
    return encode(backend.call(operation, **msgspec.structs.asdict(_decode(operation, body))))


def _decode(operation: AnyOperation, body: bytes) -> Any:
    check_nesting(body)
    try:
        return shape_of(operation).decode_request(body or b"{}")
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidInput(f"the arguments of {operation.name} are wrong: {str(error)[:500]}") from None


async def _read_body(receive: Receive, declared: int, limit: int) -> bytes:
    chunks, size = [], 0
    while max(size, declared) <= limit:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise InvalidInput("the request was cut short")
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
