"""One request: whether it may leave, and what its answer proves."""

from contextlib import suppress
from fnmatch import fnmatchcase

import httpx

from backstay.core.calls import Outcome
from backstay.integrations.http.attempts import ProviderError, Uncertain, current_attempt

READ = {"backstay_writes": False}
"""As `extensions=`, marks a request that changes nothing although its method could, such as a search by POST."""
WRITE = {"backstay_writes": True}

_SAFE_METHODS = ("GET", "HEAD", "OPTIONS")
_NEVER_LEFT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout, httpx.ProxyError, httpx.UnsupportedProtocol)
# A timeout at either end, or an earlier request with this key that is still being worked on.
_UNDECIDED = (408, 409, 499)
_TRY_THERE = (307, 308)
_SEE_RESULT = 303
_CONNECT_SECONDS = 10.0
_MOST_QUOTED = 300


class Exchange:
    """One request, with each hop of its redirects."""

    def __init__(self, request: httpx.Request, key_header: str | None) -> None:
        self._attempt = attempt = current_attempt()
        self._hop = request
        self._writes: bool = request.extensions.get("backstay_writes", request.method not in _SAFE_METHODS)
        self._on_the_wire = False
        body = request.read() if isinstance(request.stream, httpx.ByteStream) else object()
        self._signature = request.method, request.url, body
        if self._writes and key_header and key_header not in request.headers:
            request.headers[key_header] = attempt.key_for(self._signature)
        # Half, so that a host which never answers is known as not sent before the tool's own deadline.
        connect = min(attempt.timeout / 2, _CONNECT_SECONDS)
        limits = {"connect": connect, "pool": connect, "read": attempt.timeout, "write": attempt.timeout}
        given = request.extensions.get("timeout", {})
        request.extensions["timeout"] = {phase: given.get(phase) or limit for phase, limit in limits.items()}

    def leaving(self, request: httpx.Request) -> None:
        attempt, before = self._attempt, self._hop
        self._hop = request
        with attempt.lock:
            # It stops the tool's other requests too, which could otherwise leave after it has been told "not sent".
            attempt.forbidden = attempt.forbidden or self._objection(before, request)
            if attempt.forbidden:
                raise attempt.error(attempt.forbidden, None, is_refusal=False)
            if self._writes:
                attempt.writes_sent += 1
                self._on_the_wire = True

    def _objection(self, before: httpx.Request, request: httpx.Request) -> str | None:
        effect, tool, url = self._attempt.effect, self._attempt.tool, request.url
        names = url.host, f"{url.host}:{url.port or (443 if url.scheme == 'https' else 80)}"
        if not any(fnmatchcase(name, pattern) for name in names for pattern in tool.destinations):
            declared = ", ".join(tool.destinations) or "none"
            return f"{url.host} is not among the destinations of {effect.tool} in {effect.release} ({declared})"
        if (before.url.scheme, url.scheme) == ("https", "http"):
            return f"a redirect leads from https to plain http, at {url.host}"
        if self._writes and (tool.effect == "read" or effect.outcome == Outcome.UNKNOWN):
            who = "a reconciler" if tool.effect == "write" else f"{effect.tool}, a read,"
            return f"{who} may not {request.method}; if the request changes nothing, pass extensions=http.READ"
        return None

    def arrived(self, response: httpx.Response) -> None:
        attempt, status = self._attempt, response.status_code
        if not self._on_the_wire:
            return
        self._on_the_wire = False
        if status in _TRY_THERE or _is_refusal(status):
            with attempt.lock:
                attempt.writes_refused += 1
        if response.is_success or status == _SEE_RESULT or _is_refusal(status):
            attempt.answered(self._signature)
        if status == _SEE_RESULT:
            self._writes = False
        elif response.is_redirect and status not in _TRY_THERE:
            # httpx would go on with a GET, whose 200 says nothing of the write.
            raise Uncertain(f"{self._name()} answered {status}, which doesn't say whether it was applied", response)

    def judge(self, response: httpx.Response) -> ProviderError | None:
        status = response.status_code
        if status < 400 and not (self._writes and status in _TRY_THERE):
            return None
        cause = f"{self._name()} answered {status}"
        if wait := response.headers.get("retry-after"):
            cause += f" (Retry-After: {wait})"
        with suppress(httpx.ResponseNotRead):
            cause = f"{cause}: {' '.join(response.text[:_MOST_QUOTED].split())}".removesuffix(": ")
        return self._attempt.error(cause, response, is_refusal=_is_refusal(status))

    def broke(self, error: httpx.RequestError) -> ProviderError:
        if self._on_the_wire and isinstance(error, _NEVER_LEFT):
            with self._attempt.lock:
                self._attempt.writes_sent -= 1
        return self._attempt.error(f"{self._name()}: {type(error).__name__}: {error}", None, is_refusal=False)

    def _name(self) -> str:
        """Without the query, which may hold a secret."""
        return f"{self._hop.method} {self._hop.url.host}{self._hop.url.path}"


def _is_refusal(status: int) -> bool:
    return 400 <= status < 500 and status not in _UNDECIDED
