"""Observes HTTP requests: `http.client` (and so urllib, requests and botocore), httpx, httpx2 and aiohttp.

A body is read only to tell a lookup from a change, and a resend from something new. None of it is recorded.
"""

import re
import time
from collections.abc import Hashable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial, wraps
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from msgspec import Struct

from backstay.core.outcomes import Action, ActionStatus, answer_of_status, is_change, is_declared
from backstay.core.values import decode
from backstay.engine.outgoing.patching import Steps, connecting, observe, when_imported
from backstay.engine.outgoing.watch import SLACK_CALLS, WATCH, Stopped, Watch

_LOOKUP_PATHS = ("/_search", "/_msearch", "/_count", "/_mget", "/chat/completions")
# Not every Get: Cognito's GetUserAttributeVerificationCode sends a message, and GetActivityTask takes a task.
_AWS_LOOKUP = re.compile(
    r"(Describe|List|AssumeRole)\w*|(Batch)?Get(Item|SecretValue)|TransactGetItems|Query|Scan"
    r"|Get(Parameters?|ParametersByPath|QueueUrl|QueueAttributes|CallerIdentity)"
)
# An authorization code is left out, since it can be spent only once.
_TOKEN_GRANT = re.compile(r"client_credentials|refresh_token|password|\S+:grant-type:(jwt-bearer|token-exchange)")
_GRAPHQL_PATH = re.compile(r"graphql|/gql\b", re.IGNORECASE)
_GRAPHQL_QUERY = re.compile(r"(?!.*\bmutation\b)\s*(query\b|fragment\b|\{)", re.DOTALL)
_LONGEST_LOOKUP = 100_000

_BOUNDARY = re.compile(r"--([^\r\n]{1,70})\r\n")
_TIME = re.compile(
    r"\d{4}-\d\d-\d\d[T +]\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:?\d\d)?"
    r"|(?<!\d)(?P<seconds>\d{10})(\.\d+|(\d{3}){0,3})(?!\d)"
)
_RECENT_SECONDS = 600

WRITES = "backstay_writes"
"""An httpx request extension that says whether the request changes anything, whatever its method."""
KEY = "backstay_key"
"""An httpx request extension that holds an idempotency key which travels under an unusual header."""
_LOST = "lost changes"
"""The key in `Watch.state` of the changes that got no clear answer: by their content, their idempotency keys."""
_KEY_HEADER = re.compile(r"idempoten|^paypal-request-id$|^repeatability-request-id$", re.IGNORECASE)
_SLACK_METHOD = re.compile(r"/[a-z]+(\.[a-zA-Z0-9]+)+(\?|$)")


def install() -> None:
    """Wraps each client that is imported, now or later."""
    when_imported("http.client", _patch_http_client)
    when_imported("urllib3.connection", _patch_urllib3)
    when_imported("httpx", _patch_httpx)
    when_imported("httpx2", _patch_httpx)
    when_imported("aiohttp", _patch_aiohttp)
    when_imported("slack_sdk.web.slack_response", lambda module: observe(module.SlackResponse, "validate", _slack))
    when_imported(
        "slack_sdk.web.async_slack_response", lambda module: observe(module.AsyncSlackResponse, "validate", _slack)
    )


class _Request(Struct):
    """A request on its way out. All but the method, the host and the status is forgotten when the call ends."""

    method: str
    host: str
    port: int | None
    path: str
    body: bytes | None = None
    """It is None for a stream, whose length must then tell a resend from another request to the same URL."""
    length: str | None = None
    key: str | None = None
    aws_target: str | None = None
    writes: bool | None = None
    action: Action | None = None

    def read_header(self, name: str, value: str) -> None:
        name = name.lower()
        if name == "content-length":
            self.length = value
        elif name == "x-amz-target":
            self.aws_target = value
        elif _KEY_HEADER.search(name):
            self.key = self.key or value

    def leave(self, watch: Watch) -> None:
        """Records the request. Raises `Stopped` if it would send an unanswered change again."""
        tool = watch.tool
        looks_up = self.method == "POST" and self.writes is None and _is_lookup(self.path, self.body, self.aws_target)
        writes = is_change(self.method, tool) and not looks_up if self.writes is None else self.writes
        is_undeclared = bool(tool.destinations) and not is_declared(tool.destinations, self.host, self.port)
        action = Action(self.method, self.host, ActionStatus.IN_FLIGHT, writes, None, is_undeclared, True, looks_up)
        if writes and not tool.idempotent and self._would_repeat(watch):
            action.answer = ActionStatus.STOPPED
            watch.note(action)
            raise Stopped(f"{self.method} {self.host} got no clear answer, so Backstay did not let it be sent again")
        self.action = watch.begin(action)

    def answered(self, watch: Watch, status: int) -> None:
        if self.action is None:
            return
        self.action.status = status
        self.action.answer = answer_of_status(status, self.key is not None)
        if status == 101:
            watch.note(Action("WebSocket to", self.host, ActionStatus.UNSEEN))
        if self.action.answer == ActionStatus.UNANSWERED:
            self.lost(watch)
        elif self.action.answer == ActionStatus.ACCEPTED and self.action.is_change:
            # The provider applies a key once, so this answer also settles the earlier tries.
            for earlier in watch.state.get(self._identity(), ()) if self.key or watch.tool.idempotent else ():
                earlier.is_change = False
            if _SLACK_METHOD.search(self.path):
                watch.state.setdefault(SLACK_CALLS, []).append(self.action)

    def lost(self, watch: Watch) -> None:
        if self.action is None:
            return
        self.action.answer = ActionStatus.UNANSWERED
        if self.action.is_change:
            watch.state.setdefault(self._identity(), []).append(self.action)
            watch.state.setdefault(_LOST, {}).setdefault(self._content(), set()).add(self.key)

    def _identity(self) -> Hashable:
        """Returns what a provider that drops repeats knows the request by."""
        return self.method, self.host, self.port, self.path, self.key or hash(self.body or self.length)

    def _content(self) -> Hashable:
        """Returns what stays the same when a client builds the request again."""
        return (
            self.method,
            self.host,
            self.port,
            None if self.body else self.length,
            _request_hash(self.path, self.body),
        )

    def _would_repeat(self, watch: Watch) -> bool:
        """Says whether an equal change got no clear answer. Only that change's own key makes a resend safe."""
        keys = watch.state[_LOST].get(self._content(), ()) if _LOST in watch.state else ()
        return any(key is None or key != self.key for key in keys)


def _bytes_of(body: object) -> bytes | None:
    return body.encode(errors="replace") if isinstance(body, str) else body if isinstance(body, bytes) else None


def _patch_http_client(module: Any) -> None:
    connection = module.HTTPConnection
    _patch_connect(module)
    _before(connection, "putrequest", _start_request)
    _before(connection, "putheader", _read_header)
    _before(connection, "endheaders", _read_body)
    observe(connection, "send", _send)
    observe(connection, "getresponse", _get_response)


def _patch_connect(module: Any) -> None:
    for kind in (module.HTTPConnection, module.HTTPSConnection):
        observe(kind, "connect", connecting(lambda connection: connection.host))


def _patch_urllib3(module: Any) -> None:
    _patch_connect(module)
    _before(module.HTTPConnection, "request", _keep_body)


def _before(owner: Any, name: str, prepare: Any) -> None:
    """Wraps a method that only assembles a request, which needs less than `observe` does."""
    original = getattr(owner, name)

    @wraps(original)
    def wrapper(*args: Any, **options: Any) -> Any:
        if (watch := WATCH.get()) and watch.is_open:
            prepare(watch, *args, **options)
        return original(*args, **options)

    setattr(owner, name, wrapper)


def _keep_body(watch: Watch, connection: Any, method: str, url: str, body: Any = None, *_: Any, **__: Any) -> None:
    # urllib3 sends the body after the headers, which is too late to stop a resend.
    watch.state["body", id(connection)] = _bytes_of(body)


def _start_request(watch: Watch, connection: Any, method: str, url: str, *_: Any, **__: Any) -> None:
    body = watch.state.pop(("body", id(connection)), None)
    watch.state[id(connection)] = _Request(method.upper(), connection.host, connection.port, url, body)


def _read_header(watch: Watch, connection: Any, header: str | bytes, *values: Any) -> None:
    request = watch.state.get(id(connection))
    if request is None or not values:
        return
    if _text(header).lower() == "host":
        # Through a proxy, only this header names the real destination.
        try:
            address = urlsplit(f"//{_text(values[0])}")
            if address.hostname and address.hostname != request.host:
                request.host, request.port = address.hostname, address.port or connection.default_port
        except ValueError:
            pass  # The server will refuse it.
    else:
        request.read_header(_text(header), _text(values[0]))


def _text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _read_body(watch: Watch, connection: Any, message_body: Any = None, **_: Any) -> None:
    if message_body and (request := watch.state.get(id(connection))):
        request.body = _bytes_of(message_body) or request.body


def _send(watch: Watch, connection: Any, data: Any) -> Steps:
    request = watch.state.get(id(connection))
    if request is None:
        # The request was begun before the call.
        request = watch.state[id(connection)] = _Request("send", connection.host, connection.port, "")
    if request.action is None:
        if connection.sock is None and connection.auto_open:
            # `send` would connect by itself. Connecting first tells a request that never left from one that was lost.
            connection.connect()
        try:
            request.leave(watch)
        except Stopped:
            connection.close()
            raise
    try:
        if request.action and request.action.is_change:
            watch.check_deadline()  # The process may have been paused between the headers and the body.
        yield
    except BaseException:
        request.lost(watch)
        raise


def _get_response(watch: Watch, connection: Any) -> Steps:
    request = watch.state.pop(id(connection), None) or _Request("", "", None, "")
    try:
        response = yield
    except BaseException:
        request.lost(watch)
        raise
    request.answered(watch, response.status)


def _patch_httpx(httpx: Any) -> None:
    observe(httpx.HTTPTransport, "handle_request", partial(_httpx, httpx))
    observe(httpx.AsyncHTTPTransport, "handle_async_request", partial(_httpx, httpx))


def _httpx(httpx: Any, watch: Watch, transport: Any, request: Any) -> Steps:
    url, key, writes = request.url, request.extensions.get(KEY), request.extensions.get(WRITES)
    body = b"".join(request.stream) if isinstance(request.stream, httpx.ByteStream) else None
    port = url.port or (443 if url.scheme == "https" else 80)
    sent = _Request(request.method, url.host, port, _text(url.raw_path), body, key=key, writes=writes)
    for header in request.headers.items():
        sent.read_header(*header)
    sent.leave(watch)
    try:
        response = yield
    except (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout, httpx.ProxyError, httpx.UnsupportedProtocol):
        assert sent.action is not None
        sent.action.answer = ActionStatus.NO_CONNECTION
        raise
    except BaseException:
        sent.lost(watch)
        raise
    sent.answered(watch, response.status_code)


def _patch_aiohttp(aiohttp: Any) -> None:
    observe(aiohttp.BaseConnector, "connect", connecting(lambda _, req, *args, **options: req.url.host))
    observe(aiohttp.ClientRequest, "send", partial(_aiohttp_send, aiohttp))
    observe(aiohttp.ClientResponse, "start", _aiohttp_start)


def _aiohttp_send(aiohttp: Any, watch: Watch, request: Any, conn: Any) -> Steps:
    url, is_whole = request.url, isinstance(request.body, aiohttp.BytesPayload)
    body = request.body.decode("latin-1").encode("latin-1") if is_whole else None
    sent = _Request(request.method, url.host, url.port, url.raw_path_qs, body)
    for header in request.headers.items():
        sent.read_header(*header)
    sent.leave(watch)
    try:
        response = yield
    except BaseException:
        sent.lost(watch)
        raise
    watch.state[id(response)] = sent


def _aiohttp_start(watch: Watch, response: Any, connection: Any) -> Steps:
    sent = watch.state.pop(id(response), None) or _Request("", "", None, "")
    try:
        yield
    except BaseException:
        sent.lost(watch)
        raise
    sent.answered(watch, response.status)


def _slack(watch: Watch, response: Any) -> Steps:
    if response.status_code == 200 and isinstance(response.data, dict) and response.data.get("ok") is False:
        watch.note_slack_error(response.data.get("error"))
    yield


def _is_lookup(path: str, body: bytes | None, aws_target: str | None) -> bool:
    """Says whether a POST only asks for something: a token, a search, a model's answer, or a GraphQL or AWS read.

    `aws_target` is its `X-Amz-Target` header.
    """
    if aws_target:
        return bool(_AWS_LOOKUP.fullmatch(aws_target.rpartition(".")[2]))
    path = path.partition("?")[0]
    if path.endswith(_LOOKUP_PATHS):
        return True
    if body and path.endswith("/embeddings"):
        # An API of the user's own may store embeddings at such a path.
        return b'"model"' in body and b'"input"' in body
    if not body or len(body) > _LONGEST_LOOKUP:
        return False
    if b"grant_type" in body and "token" in path.lower():
        return bool(_TOKEN_GRANT.fullmatch(_field(body, "grant_type")))
    if body.startswith(b"Action=") and b"&Version=" in body:
        return bool(_AWS_LOOKUP.fullmatch(_field(body, "Action")))
    return bool(_GRAPHQL_PATH.search(path) and _GRAPHQL_QUERY.match(_field(body, "query")))


def _field(body: bytes, name: str) -> str:
    """Returns a text field of a JSON object or a form, or an empty text."""
    try:
        fields = decode(body)
    except (ValueError, RecursionError):
        return parse_qs(body.decode("latin-1")).get(name, [""])[-1]
    return value if isinstance(fields, dict) and isinstance(value := fields.get(name), str) else ""


def _request_hash(path: str, body: bytes | None) -> int:
    """Hashes a request without what a client makes anew for each try: a multipart boundary, and the current time."""
    text = (body or b"").decode("latin-1")
    if boundary := _BOUNDARY.match(text):
        text = text.replace(boundary[1], "")
    return hash(_TIME.sub(_unless_recent, unquote(f"{path} {text}", "latin-1")))


def _unless_recent(found: re.Match[str]) -> str:
    moments = [float(found["seconds"] or 0)]
    with suppress(ValueError, OverflowError, OSError):
        moment = datetime.fromisoformat(found[0])
        # A time with no zone may be local or UTC.
        moments += [moment.timestamp(), moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()]
    return "" if any(abs(each - time.time()) < _RECENT_SECONDS for each in moments) else found[0]
