"""httpx clients for tools, reconcilers and compensators, whose errors say truly how an effect ended."""

import string
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

import httpx

from backstay.core.calls import Effect, Outcome
from backstay.core.errors import Failed, InvalidInput, NotSent
from backstay.core.outcomes import ActionStatus, answer_of_status, is_change, is_declared, judge
from backstay.core.release import USUAL_KEY_LIFETIME, Tool
from backstay.engine.current import SENDING, current
from backstay.engine.outgoing import WATCH, Watch
from backstay.engine.outgoing.http import KEY, WRITES

_attempts: "WeakKeyDictionary[Callable[[], Effect], _Attempt]" = WeakKeyDictionary()
_attempts_lock = threading.Lock()
__all__ = ["READ", "WRITE", "AsyncClient", "Client", "ProviderError", "Rejected", "Uncertain", "Unsent", "key_is_live"]

READ = {WRITES: False}
"""As `extensions=`, marks a request that changes nothing although its method could, such as a search by POST."""
WRITE = {WRITES: True}
"""As `extensions=`, marks a GET that changes something."""
_TRY_THERE = (307, 308)
_SEE_RESULT = 303
_CONNECT_SECONDS = 10.0
_MOST_QUOTED = 300
_TOKEN_CHARACTERS = string.ascii_letters + string.digits + "_-.+/=~%"


class ProviderError(Exception):
    """A request failed. `response` and `status` are the provider's, if it answered."""

    def __init__(self, message: str, response: httpx.Response | None = None) -> None:
        super().__init__(message)
        self.response = response
        self.status = None if response is None else response.status_code


class Unsent(ProviderError, NotSent):
    """No write of this effect has left."""


class Rejected(ProviderError, Failed):
    """The provider refused, and nothing of this effect was applied."""


class Uncertain(ProviderError):
    """Some write of this effect may have been applied."""


class _Attempt:
    """One run of a tool, which may use any number of clients, threads and tasks."""

    def __init__(self, effect: Effect, tool: Tool, timeout: float) -> None:
        self.effect = effect
        self.tool = tool
        self.timeout = timeout
        self.lock = threading.Lock()
        # A read and a reconciler have no watch of their own.
        self.watch = WATCH.get() or Watch(tool, None)
        self.forbidden: str | None = None
        """Why one of its requests was forbidden, if one was."""
        self._unanswered: dict[object, str] = {}
        self._keys_given = 0

    def key_for(self, signature: object) -> str:
        """Returns a write's idempotency key. Each has its own, but an unanswered one keeps it if it is sent again."""
        with self.lock:
            if signature not in self._unanswered:
                self._keys_given += 1
                suffix = f"-{self._keys_given}" if self._keys_given > 1 else ""
                self._unanswered[signature] = self.effect.idempotency_key + suffix
            return self._unanswered[signature]

    def answered(self, signature: object) -> None:
        """Notes that a write has a definite answer, so an equal one will get a new key."""
        with self.lock:
            self._unanswered.pop(signature, None)

    def error(self, cause: str, response: httpx.Response | None, *, is_refusal: bool) -> ProviderError:
        """Returns the error that is true of the whole effect, whichever clients the tool has used."""
        verdict = judge(self.watch.actions, "raised")
        if verdict.outcome == Outcome.UNKNOWN:
            return Uncertain(cause, response)
        # A provider may keep a refusal under its key, and only FAILED gives the next attempt a new one.
        if is_refusal or (verdict.outcome == Outcome.FAILED and verdict.cause):
            return Rejected(cause, response)
        unsent = Unsent(cause, response)
        unsent.may_retry = not self.forbidden
        return unsent


def _current_attempt() -> _Attempt:
    effect, sending = current(), SENDING.get()
    assert sending is not None
    with _attempts_lock:
        if sending.effect not in _attempts:
            spec = sending.spec
            _attempts[sending.effect] = _Attempt(effect, spec.tools[effect.tool], spec.timeout_of(effect.tool))
        return _attempts[sending.effect]


def key_is_live() -> bool:
    """Whether the provider still remembers this effect's key. If not, failing to find the key proves nothing."""
    attempt = _current_attempt()
    lifetime = attempt.tool.key_lifetime or USUAL_KEY_LIFETIME
    return time.time() < attempt.effect.created_at + lifetime


def _start_of(text: str) -> str:
    """Returns the start of a response, for an error. It cuts no token in two, since half a secret escapes redaction."""
    start = text if len(text) <= _MOST_QUOTED else text[: _MOST_QUOTED + 1].rstrip(_TOKEN_CHARACTERS)
    return " ".join(start.split())


class _Exchange:
    """Decides whether a request and each of its redirects may leave, and which error its answer raises."""

    def __init__(self, request: httpx.Request, key_header: str | None) -> None:
        self._attempt = attempt = _current_attempt()
        self.watch = attempt.watch
        self._hop = request
        self._writes: bool = request.extensions.get(WRITES, is_change(request.method, attempt.tool))
        body = request.read() if isinstance(request.stream, httpx.ByteStream) else object()
        self._signature = request.method, request.url, body
        if self._writes and key_header and key_header not in request.headers:
            request.headers[key_header] = attempt.key_for(self._signature)
        self._key = request.extensions[KEY] = request.headers.get(key_header) if key_header else None
        # Half, so that a host which never answers is known as not sent before the tool's own deadline.
        connect = min(attempt.timeout / 2, _CONNECT_SECONDS)
        limits = {"connect": connect, "pool": connect, "read": attempt.timeout, "write": attempt.timeout}
        given = request.extensions.get("timeout", {})
        request.extensions["timeout"] = {phase: given.get(phase) or limit for phase, limit in limits.items()}

    def leaving(self, request: httpx.Request) -> None:
        """Raises if this hop must not be sent."""
        attempt, before = self._attempt, self._hop
        self._hop = request
        with attempt.lock:
            # It stops the tool's other requests too, which could otherwise leave after it has been told "not sent".
            attempt.forbidden = attempt.forbidden or self._reason_to_forbid(before, request)
            if attempt.forbidden:
                raise attempt.error(attempt.forbidden, None, is_refusal=False)

    def _reason_to_forbid(self, before: httpx.Request, request: httpx.Request) -> str | None:
        effect, tool, url = self._attempt.effect, self._attempt.tool, request.url
        if not is_declared(tool.destinations, url.host, url.port or (443 if url.scheme == "https" else 80)):
            declared = ", ".join(tool.destinations) or "none"
            return f"{url.host} is not among the destinations of {effect.tool} in {effect.release} ({declared})"
        if (before.url.scheme, url.scheme) == ("https", "http"):
            return f"a redirect leads from https to plain http, at {url.host}"
        if self._writes and (tool.effect == "read" or effect.outcome == Outcome.UNKNOWN):
            who = "a reconciler" if tool.effect == "write" else f"{effect.tool}, a read,"
            return f"{who} may not {request.method}; if the request changes nothing, pass extensions=http.READ"
        return None

    def arrived(self, response: httpx.Response) -> None:
        """Notes a hop's answer, and raises for a redirect that leaves a write in doubt."""
        status = response.status_code
        if not self._writes:
            return
        if response.is_success or status == _SEE_RESULT or self._is_refusal(status):
            self._attempt.answered(self._signature)
        if status == _SEE_RESULT:
            self._writes = False
        elif response.is_redirect and status not in _TRY_THERE:
            # httpx would go on with a GET, whose 200 says nothing of the write.
            raise Uncertain(f"{self._name()} answered {status}, which doesn't say whether it was applied", response)

    def judge(self, response: httpx.Response) -> ProviderError | None:
        """Returns the error that the final response stands for, if any."""
        status = response.status_code
        if status < 400 and not (self._writes and status in _TRY_THERE):
            return None
        cause = f"{self._name()} answered {status}"
        if wait := response.headers.get("retry-after"):
            cause += f" (Retry-After: {wait})"
        with suppress(httpx.ResponseNotRead):
            cause = f"{cause}: {_start_of(response.text)}".removesuffix(": ")
        if self._writes and status >= 400 and not self._is_refusal(status):
            return Uncertain(cause, response)
        return self._attempt.error(cause, response, is_refusal=self._is_refusal(status))

    def _is_refusal(self, status: int) -> bool:
        return status >= 400 and answer_of_status(status, self._key is not None) == ActionStatus.REFUSED

    def connection_error(self, error: httpx.RequestError) -> ProviderError:
        """Returns the error for a request that got no response."""
        return self._attempt.error(f"{self._name()}: {type(error).__name__}: {error}", None, is_refusal=False)

    def _name(self) -> str:
        """Names the request without its query, which may hold a secret."""
        return f"{self._hop.method} {self._hop.url.host}{self._hop.url.path}"


_EXCHANGE: ContextVar[_Exchange] = ContextVar("backstay_exchange")


@contextmanager
def _exchange(request: httpx.Request, key_header: str | None) -> Iterator[_Exchange]:
    exchange = _Exchange(request, key_header)
    token, watch_token = _EXCHANGE.set(exchange), WATCH.set(exchange.watch)
    try:
        yield exchange
    except httpx.RequestError as error:
        raise exchange.connection_error(error) from error
    finally:
        WATCH.reset(watch_token)
        _EXCHANGE.reset(token)


def _leaving(request: httpx.Request) -> None:
    _EXCHANGE.get().leaving(request)


def _arrived(response: httpx.Response) -> None:
    _EXCHANGE.get().arrived(response)


async def _aleaving(request: httpx.Request) -> None:
    _leaving(request)


async def _aarrived(response: httpx.Response) -> None:
    _arrived(response)


def _options(given: dict[str, Any]) -> dict[str, Any]:
    for transport in (given.get("transport"), *(given.get("mounts") or {}).values()):
        if transport is not None and type(transport).__module__.partition(".")[0] != "httpx":
            raise InvalidInput(
                f"{type(transport).__name__} is not one of httpx's transports, so it could send a request twice unseen",
                hint="Leave it out. `limits.retries` retries what is safe to retry, through the fence.",
            )
    return {"follow_redirects": True, "timeout": None} | given


def _install_hooks(hooks: dict[str, list[Any]], leaving: Any, arrived: Any) -> None:
    """Puts our hooks nearest the network, whatever hooks have been set since."""
    if hooks["request"][-1:] != [leaving] or hooks["response"][:1] != [arrived]:
        hooks["request"] = [*(hook for hook in hooks["request"] if hook is not leaving), leaving]
        hooks["response"] = [arrived, *(hook for hook in hooks["response"] if hook is not arrived)]


class Client(httpx.Client):
    """An `httpx.Client` whose errors say how an effect ended. It may be shared between calls and threads."""

    def __init__(self, *, key_header: str | None = "Idempotency-Key", **options: Any) -> None:
        super().__init__(**_options(options))
        self._key_header = key_header

    def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        """Sends a request as part of the current effect. Any failure raises a `ProviderError`."""
        _install_hooks(self.event_hooks, _leaving, _arrived)
        with _exchange(request, self._key_header) as exchange:
            response = super().send(request, **options)
        if error := exchange.judge(response):
            response.close()
            raise error
        return response


class AsyncClient(httpx.AsyncClient):
    """`Client`, for an `async def` tool."""

    def __init__(self, *, key_header: str | None = "Idempotency-Key", **options: Any) -> None:
        super().__init__(**_options(options))
        self._key_header = key_header

    async def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        """Sends a request as part of the current effect. Any failure raises a `ProviderError`."""
        _install_hooks(self.event_hooks, _aleaving, _aarrived)
        with _exchange(request, self._key_header) as exchange:
            response = await super().send(request, **options)
        if error := exchange.judge(response):
            await response.aclose()
            raise error
        return response
