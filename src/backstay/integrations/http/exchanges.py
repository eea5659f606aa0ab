"""Decides whether a request may leave, and which error its answer raises."""

from contextlib import suppress

import httpx

from backstay.core.calls import Outcome
from backstay.core.hosts import is_declared
from backstay.core.outcomes import Answer, answer_of_status, is_change
from backstay.engine.outgoing.http import KEY, WRITES
from backstay.integrations.http.attempts import ProviderError, Uncertain, current_attempt

READ = {WRITES: False}
"""As `extensions=`, marks a request that changes nothing although its method could, such as a search by POST."""
WRITE = {WRITES: True}
"""As `extensions=`, marks a GET that changes something."""

_TRY_THERE = (307, 308)
_SEE_RESULT = 303
_CONNECT_SECONDS = 10.0
_MOST_QUOTED = 300


class Exchange:
    """One request, with each hop of its redirects."""

    def __init__(self, request: httpx.Request, key_header: str | None) -> None:
        self._attempt = attempt = current_attempt()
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
        attempt, before = self._attempt, self._hop
        self._hop = request
        with attempt.lock:
            # It stops the tool's other requests too, which could otherwise leave after it has been told "not sent".
            attempt.forbidden = attempt.forbidden or self._objection(before, request)
            if attempt.forbidden:
                raise attempt.error(attempt.forbidden, None, is_refusal=False)

    def _objection(self, before: httpx.Request, request: httpx.Request) -> str | None:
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
        status = response.status_code
        if status < 400 and not (self._writes and status in _TRY_THERE):
            return None
        cause = f"{self._name()} answered {status}"
        if wait := response.headers.get("retry-after"):
            cause += f" (Retry-After: {wait})"
        with suppress(httpx.ResponseNotRead):
            cause = f"{cause}: {' '.join(response.text[:_MOST_QUOTED].split())}".removesuffix(": ")
        if self._writes and status >= 400 and not self._is_refusal(status):
            return Uncertain(cause, response)
        return self._attempt.error(cause, response, is_refusal=self._is_refusal(status))

    def _is_refusal(self, status: int) -> bool:
        return status >= 400 and answer_of_status(status, self._key is not None) == Answer.REFUSED

    def broke(self, error: httpx.RequestError) -> ProviderError:
        return self._attempt.error(f"{self._name()}: {type(error).__name__}: {error}", None, is_refusal=False)

    def _name(self) -> str:
        """Without the query, which may hold a secret."""
        return f"{self._hop.method} {self._hop.url.host}{self._hop.url.path}"
