"""An agent's operations, on a server."""

import random
import time
from collections.abc import Awaitable
from typing import Any

import msgspec

from backstay.client.connections import AnswerLost, Connections
from backstay.client.wire import AnyOperation, Problem, RateLimited, TokenRejected, error_of, shape_of
from backstay.core.errors import InvalidInput, StoreUnavailable
from backstay.core.values import encode, storable
from backstay.engine.io import Io, P, T
from backstay.engine.operations import HotOperation, Operation, Request, Role

_WORKER_SECONDS = 15.0
"""Longer than the server waits for its store."""
_OPERATOR_SECONDS = 600.0
_RATE_LIMIT_PATIENCE = 10.0


class HttpBackend:
    """Safe to share between threads, event loops and forked processes."""

    def __init__(self, agent: str, url: str, token: str) -> None:
        self.agent = agent
        self._connections = Connections(url)
        token = token.strip()
        if not (token and token.isascii() and token.isprintable()):
            raise TokenRejected(
                f"the server at {self._connections.url} needs a token, and BACKSTAY_TOKEN holds none",
                hint="An operator makes one with `backstay token create --role ROLE`.",
            )
        self._headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}

    def call(self, operation: Operation[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        arguments = dict(zip(shape_of(operation).parameters, args, strict=False)) | kwargs
        result: T = self._ask(operation, arguments)
        return result

    def perform(self, io: Io, operation: HotOperation[Request, T], request: Request) -> Awaitable[T]:
        return io.blocking(self._ask, operation, request)

    def close(self) -> None:
        self._connections.close()

    def _ask(self, operation: AnyOperation, request: Any) -> Any:
        body = _encoded(request)
        give_up_at, pause = time.monotonic() + _RATE_LIMIT_PATIENCE, 0.05
        may_repeat = operation.role == Role.VIEWER
        while True:
            try:
                return self._exchange(operation, body)
            except RateLimited:
                if time.monotonic() > give_up_at:
                    raise
                time.sleep(random.uniform(0, pause := min(pause * 2, 1.0)))
            except AnswerLost as lost:
                if not may_repeat:
                    raise self._unanswered(operation, lost) from None
                may_repeat = False

    def _exchange(self, operation: AnyOperation, body: bytes) -> Any:
        timeout = _WORKER_SECONDS + len(body) / 1e6 if operation.role == Role.AGENT else _OPERATOR_SECONDS
        answer = self._connections.post(f"/v1/agents/{self.agent}/{operation.name}", body, self._headers, timeout)
        if not answer.from_backstay:
            if answer.status == 429:
                raise RateLimited(f"a proxy in front of {self._connections.url} limits the rate of requests")
            if 300 <= answer.status < 500:
                raise StoreUnavailable(
                    f"{self._connections.url} answered {answer.status}, and not as a Backstay server does",
                    hint="Check BACKSTAY_URL and any proxy in between. Redirects are not followed.",
                )
            raise AnswerLost(f"something other than Backstay answered {answer.status}")
        try:
            if answer.status == 200:
                return shape_of(operation).decode_result(answer.body)
            raise error_of(answer.status, msgspec.json.decode(answer.body, type=Problem))
        except msgspec.DecodeError as error:
            raise AnswerLost(f"the answer can't be read, perhaps being of another version: {error}") from None

    def _unanswered(self, operation: AnyOperation, lost: AnswerLost) -> StoreUnavailable:
        message = f"the server at {self._connections.url} gave no answer to {operation.name} ({lost})"
        if isinstance(operation, HotOperation) or operation.role == Role.VIEWER:
            return StoreUnavailable(message)
        return StoreUnavailable(
            f"{message}; it may have taken effect, so it was not repeated",
            hint="`backstay status` shows where things stand. Look before you run it again.",
        )


def _encoded(request: Any) -> bytes:
    try:
        try:
            return encode(request)
        except UnicodeEncodeError:
            # A shell passes bytes that are no UTF-8 as lone surrogates, and a halt must not fail on its reason.
            fields = request if isinstance(request, dict) else msgspec.structs.asdict(request)
            return encode({name: storable(each) if isinstance(each, str) else each for name, each in fields.items()})
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(f"the request can't be sent as JSON: {error}") from None
