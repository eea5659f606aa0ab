"""An agent's operations, on a server."""

import random
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from copy import copy
from typing import Any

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
    AnswerLost,
    AnyOperation,
    Connections,
    Part,
    Problem,
    RateLimited,
    Reply,
    TokenRejected,
    check_protocols,
    error_of,
    shape_of,
)
from backstay.core.canonical import digest_bytes
from backstay.core.errors import BackstayError, Damaged, InvalidInput, StoreUnavailable
from backstay.core.release import Bundle, Release, file_damage, spec_damage
from backstay.core.values import encode
from backstay.engine.io import BlockingIo, Io, P, T, run_blocking
from backstay.engine.operations import HotOperation, Operation, Request, Role
from backstay.engine.releases import get_release
from backstay.store.commits import Committer

_WORKER_SECONDS = 15.0
"""Longer than the server waits for its store."""
_OPERATOR_SECONDS = 600.0
_SLOWEST_BYTES_A_SECOND = 100_000
_RATE_LIMIT_PATIENCE = 10.0
_LARGEST_SHARED_BYTES = 64 * 1024
_BATCH_BYTES = 768 * 1024
"""A server reads only a few of a token's requests over 1 MiB at once, and a batch should not wait behind those."""
_WORKERS_READS = ("get_release", "get_effects", "is_on_the_wire")
_decode_replies = msgspec.json.Decoder(list[Reply]).decode


class HttpBackend:
    """Safe to share between threads, event loops and forked processes."""

    def __init__(self, agent: str, url: str, token: str) -> None:
        self.agent = agent
        self._connections = Connections(url)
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
        arguments = shape_of(operation).arguments(args, kwargs)
        result: T = run_blocking(self._ask(BlockingIo(), operation, arguments))
        if isinstance(result, Release | Bundle):
            self._verify(result, arguments.get("release", ""))
        return result

    def _verify(self, loaded: Release | Bundle, name: str) -> None:
        """The server checks what it reads from its store. This checks that the same has arrived here."""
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

    def perform(self, io: Io, operation: HotOperation[Request, T], request: Request) -> Awaitable[T]:
        return self._ask(io, operation, request)

    def close(self) -> None:
        self._connections.close()

    async def _ask(self, io: Io, operation: AnyOperation, request: Any) -> Any:
        """Only a read is asked again when its answer is lost, and only once."""
        part = Part(operation.name, Raw(_encoded(request)), trace_headers())
        shared = isinstance(operation, HotOperation) and len(part.request) <= _LARGEST_SHARED_BYTES
        give_up_at, pause = time.monotonic() + _RATE_LIMIT_PATIENCE, 0.05
        may_repeat = operation.role == Role.VIEWER
        while True:
            try:
                sent = io.commit(self, part) if shared else io.blocking(self._send, part, _patience(operation))
                return _read(await sent, shape_of(operation).decode_result)
            except RateLimited:
                if time.monotonic() > give_up_at:
                    raise
                pause = min(pause * 2, 1.0)
                await io.sleep(random.uniform(0, pause))
            except AnswerLost as lost:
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
        except (BackstayError, AnswerLost) as error:
            # Later batches would only wait for the same failure.
            replies += [copy(error) for _ in parts[len(replies) :]]
        return replies

    def _send(self, part: Part, seconds: float = _WORKER_SECONDS) -> Reply:
        timeout = seconds + len(part.request) / _SLOWEST_BYTES_A_SECOND
        path, url = PATH.format(agent=self.agent, operation=part.operation), self._connections.url
        answer = self._connections.post(path, bytes(part.request), self._headers | part.trace, timeout)
        if answer.protocol:
            check_protocols(part.operation, server=answer.protocol, client=PROTOCOL)
            return Reply(answer.status, Raw(answer.body))
        if answer.status == 429:
            raise RateLimited(f"a proxy in front of {url} limits the rate of requests")
        if 300 <= answer.status < 500:
            raise StoreUnavailable(
                f"{url} answered {answer.status}, and not as a Backstay server does",
                hint="Check BACKSTAY_URL and any proxy in between. Redirects are not followed.",
            )
        raise AnswerLost(f"something other than Backstay answered {answer.status}")

    def _unanswered(self, operation: AnyOperation, lost: AnswerLost) -> StoreUnavailable:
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


def _patience(operation: AnyOperation) -> float:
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
        raise AnswerLost(f"the answer can't be read, perhaps being of another version: {error}") from None


def _encoded(request: Any) -> bytes:
    try:
        return encode(request)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(f"the request can't be sent as JSON: {error}") from None
