"""A loopback server that stands in for every destination, over HTTP and SMTP. It records requests and applies none."""

import email.policy
import re
import socket
import ssl
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from http.server import BaseHTTPRequestHandler
from io import BufferedReader
from socketserver import ThreadingTCPServer
from typing import Any, cast
from urllib.parse import urlsplit

import msgspec

from backstay.core.outcomes import is_declared, split_destination
from backstay.core.record import Record

DEFAULT_ANSWER = {"id": "probe-1", "ok": True}
MAX_REQUESTS = 1000
_BODY_KEPT = 1 << 20
_TLS_HANDSHAKE = b"\x16"
_MAIL_OVER_TLS = (465, 2465)
_REQUEST_START = re.compile(rb"[A-Z\r\n]|$")
_NOT_HTTP = "a connection that sent something other than an ordinary HTTP/1.1 request"
_GREETING = b"250-backstay\r\n250-STARTTLS\r\n250-8BITMIME\r\n250-SMTPUTF8\r\n250 AUTH PLAIN\r\n"
_REPLIES = {b"EHLO": _GREETING, b"AUTH": b"235 accepted\r\n", b"QUIT": b"221 bye\r\n"}


class Answer(Record, frozen=True):
    """A scripted response to the requests that match `request`."""

    request: str = "*"
    """`METHOD host/path`, in which `*` stands for anything."""
    status: int = 200
    json: Any = None
    text: str | None = None
    headers: dict[str, str] = {}
    drop: bool = False
    """Close the connection with no answer."""
    times: int | None = None
    """After this many, the next answer that matches takes over."""


class ReceivedRequest(Record, frozen=True):
    """A request, or a mail, that the fake API got."""

    method: str
    host: str
    port: int
    path: str
    query: str
    headers: dict[str, str]
    body: Any
    """JSON if it parses, else text. None if empty."""

    @property
    def line(self) -> str:
        """`METHOD host/path`, which is what an answer's pattern is matched against."""
        return f"{self.method} {self.host}{self.path}"


def fits(pattern: str, text: str) -> bool:
    """Says whether the text matches the pattern, in which `*` stands for anything."""
    return re.fullmatch(".*".join(map(re.escape, re.split(r"\*+", pattern))), text, re.DOTALL) is not None


class FakeApi:
    """Serves HTTP and HTTPS, both directly and as a proxy that forwards nothing, and SMTP, all on one port.

    `stop` is given a description of each connection or request that it refuses.
    """

    def __init__(self, destinations: Sequence[str], answers: Sequence[Answer], stop: Callable[[str], None]) -> None:
        self.requests: list[ReceivedRequest] = []
        self.destinations = destinations
        self.stop = stop
        self._answers = answers
        self._used: Counter[int] = Counter()
        self._lock = threading.Lock()
        self._tls = _Tls(destinations) if destinations else None
        self._server = _Server(("127.0.0.1", 0), partial(_Handler, self))
        self.port: int = self._server.server_address[1]
        self.address = f"127.0.0.1:{self.port}"
        self._closing = False
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        while not self._closing:
            self._server.handle_request()

    @property
    def certificate(self) -> str | None:
        """The certificate of the authority that was made for this server alone."""
        return self._tls.authority.cert_pem.bytes().decode() if self._tls else None

    def secure(self, connection: socket.socket) -> socket.socket:
        """Returns the connection, wrapped in TLS if the client starts a handshake."""
        if self._tls and connection.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE:
            return self._tls.default.wrap_socket(connection, server_side=True)
        return connection

    def admits(self, host: str, port: int) -> bool:
        """Says whether the host is a declared destination, and reports one that is not."""
        if not (declared := is_declared(self.destinations, host, port)):
            self.stop(f"a connection to {host}:{port}, which is not a declared destination")
        return declared

    def answer(self, received: ReceivedRequest) -> Answer:
        """Records the request, and returns the first scripted answer that matches it, or else the default."""
        with self._lock:
            if len(self.requests) >= MAX_REQUESTS:
                self.stop(f"more than {MAX_REQUESTS:,} requests")
                return Answer(drop=True)
            self.requests.append(received)
            for index, answer in enumerate(self._answers):
                if fits(answer.request, received.line) and self._used[index] != answer.times:
                    self._used[index] += 1
                    return answer
        return Answer(json=DEFAULT_ANSWER)

    def close(self) -> None:
        """Stops the server."""
        self._closing = True
        # A connection wakes the thread at once, where `shutdown` would wait for its next poll.
        socket.create_connection(("127.0.0.1", self.port)).close()
        self._thread.join()
        self._server.server_close()


class _Tls:
    def __init__(self, destinations: Sequence[str]) -> None:
        import trustme

        self.authority = trustme.CA()
        # A client that connects to an address names no server, so the first certificate lists the addresses.
        hosts = (split_destination(destination)[0] for destination in destinations)
        self.default = self._context("localhost", *(host for host in hosts if _is_address(host)))
        self.default.sni_callback = self._choose

    def _context(self, *names: str) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.authority.issue_cert(*names).configure_cert(context)
        return context

    def _choose(self, connection: ssl.SSLSocket | ssl.SSLObject, name: str | None, context: object) -> None:
        if name:
            connection.context = self._context(name)


def _is_address(host: str) -> bool:
    return re.fullmatch(r"(\d{1,3}\.){3}\d{1,3}|[0-9a-f]*:[0-9a-f:]+", host) is not None


class _Server(ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def handle_error(self, request: object, client_address: object) -> None:
        """Prints nothing, since a worker that is stopped breaks its connections."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, api: FakeApi, *args: Any) -> None:
        self._api = api
        super().__init__(*args)

    def setup(self) -> None:
        self.request = self._api.secure(self.request)
        super().setup()

    def handle_one_request(self) -> None:
        # A binary protocol may never send the newline that the parser waits for.
        if _REQUEST_START.match(cast(BufferedReader, self.rfile).peek(1)):
            return super().handle_one_request()
        self.close_connection = True
        return self._api.stop(_NOT_HTTP)

    def send_error(self, code: int, message: str | None = None, explain: str | None = None) -> None:
        if code != 403:
            self._api.stop(_NOT_HTTP)
        super().send_error(code, message, explain)

    def finish(self) -> None:
        super().finish()
        self.request.close()

    def do_CONNECT(self) -> None:
        host, port = split_destination(self.path)
        if not self._api.admits(host, port or 443):
            return self.send_error(403)
        self.send_response(200)
        self.end_headers()
        super().finish()
        self.setup()
        self.close_connection = False
        return None

    def do_SMTP(self) -> None:
        """Serves a mail client, whose connection the guard has announced with this request."""
        host, port = split_destination(self.path)

        def accept(mail: dict[str, Any]) -> int | None:
            answer = self._api.answer(ReceivedRequest("MAIL", host, port or 25, "", "", {}, mail))
            return None if answer.drop else answer.status

        self.close_connection = True
        self.wfile.write(b".")
        connection = self._api.secure(self.request) if port in _MAIL_OVER_TLS else self.request
        self.request = _serve_mail(connection, self._api.secure, accept)

    def _serve(self) -> None:
        absolute = not self.path.startswith("/")
        url = urlsplit(self.path if absolute else f"//{self.headers['Host']}{self.path}")
        secure = url.scheme == "https" or isinstance(self.request, ssl.SSLSocket)
        host, port, body = url.hostname or "", url.port or (443 if secure else 80), self._body()
        if not self._api.admits(host, port):
            return self.send_error(403)
        headers = {name.lower(): value for name, value in self.headers.items()}
        answer = self._api.answer(ReceivedRequest(self.command, host, port, url.path or "/", url.query, headers, body))
        if answer.drop:
            self.close_connection = True
            return None
        return self._send(answer)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = _serve

    def _send(self, answer: Answer) -> None:
        is_text = answer.text is not None
        value = {} if answer.json is None else answer.json
        content = (answer.text or "").encode() if is_text else msgspec.json.encode(value)
        if answer.status in (204, 304):
            content = b""
        headers = {"content-type": "text/plain; charset=utf-8" if is_text else "application/json"}
        headers |= {name.lower(): value for name, value in answer.headers.items()}
        self.send_response(answer.status)
        for name, text in (headers | {"content-length": str(len(content))}).items():
            self.send_header(name, text)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def _body(self) -> Any:
        if self.headers.get("Transfer-Encoding", "").lower() == "chunked":
            content = bytearray()
            while size := int(self.rfile.readline().partition(b";")[0], 16):
                content += self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
        else:
            content = bytearray(self.rfile.read(int(self.headers.get("Content-Length", 0))))
        del content[_BODY_KEPT:]
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode(content)
        return content.decode(errors="replace") or None

    def log_message(self, format: str, *args: Any) -> None:
        pass


def _serve_mail(
    connection: socket.socket,
    secure: Callable[[socket.socket], socket.socket],
    accept: Callable[[dict[str, Any]], int | None],
) -> socket.socket:
    """Serves one client, and returns its socket for the caller to close.

    `accept` is given each mail. It returns an HTTP status, or None to drop the connection with no answer.
    """
    lines = connection.makefile("rb")
    recipients: list[str] = []
    connection.sendall(b"220 backstay\r\n")
    while line := lines.readline():
        verb = line[:4].upper()
        if verb == b"STAR":
            connection.sendall(b"220 ready\r\n")
            lines.close()
            connection = secure(connection)
            lines = connection.makefile("rb")
        elif verb == b"DATA":
            connection.sendall(b"354 go on\r\n")
            content = bytearray()
            while (line := lines.readline()) not in (b".\r\n", b""):
                content += line.removeprefix(b".")
            if not line or (status := accept(_mail_summary(recipients, bytes(content)))) is None:
                break
            connection.sendall(
                b"250 ok\r\n" if status < 400 else b"550 refused\r\n" if status < 500 else b"451 later\r\n"
            )
        else:
            if verb == b"MAIL":
                recipients = []
            elif verb == b"RCPT":
                recipients.append(line.partition(b"<")[2].rpartition(b">")[0].decode(errors="replace"))
            connection.sendall(_REPLIES.get(verb, b"250 ok\r\n"))
    lines.close()
    return connection


def _mail_summary(recipients: list[str], content: bytes) -> dict[str, Any]:
    message = email.message_from_bytes(content, policy=email.policy.default)
    body = message.get_body(("plain", "html"))
    text = str(body.get_content()).replace("\r\n", "\n").strip() if body else ""
    return {"to": recipients, "subject": str(message["subject"] or ""), "text": text}
