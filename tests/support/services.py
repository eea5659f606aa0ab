"""An HTTP API and a mail server on loopback, which record what they receive, and a way to watch one function."""

import inspect
import json
import socket
import socketserver
import ssl
import threading
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from backstay.core.release import Tool
from backstay.engine.operations import run_blocking
from backstay.engine.outgoing import WATCH, Watch
from backstay.engine.outgoing.conclusion import conclude
from backstay.runtime.invoking import BLOCKING


def watched(function, renew=None, **settings):
    """Runs a function as a write's tool, with no store, and returns the conclusion. With `renew` it is overdue."""
    tool = Tool(schema={}, **settings)
    token = WATCH.set(watch := Watch(tool, function, renew=renew))
    try:
        ending = run_blocking(BLOCKING.invoke(function, inspect.iscoroutinefunction(function), 30))
    finally:
        WATCH.reset(token)
    # A slip in a test's tool must not pass for the error that it means to raise.
    if isinstance(ending.error, NameError | AttributeError | TypeError | AssertionError | ImportError):
        raise ending.error
    return conclude(tool, watch, ending.value, ending.error)


def outcome(function, **settings):
    return watched(function, **settings).outcome


class Api:
    """Answers with the next step of `script`, or else as the path's last part says: a status, or `lose` for none."""

    def __init__(self, certificate=None):
        self.got = []
        self.script = deque()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.api = self
        if certificate:
            certificate.configure_cert(context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
            self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        self.port = self._server.server_port
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{self.port}"
        self._deaf = socket.socket()
        self._deaf.bind(("127.0.0.1", 0))
        self.closed_port = self._deaf.getsockname()[1]
        self.down = f"http://127.0.0.1:{self.closed_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    @property
    def changes(self):
        return [path for method, path in self.got if method != "GET"]

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        self._deaf.close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        """Clients hang up, as they should."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def do_POST(self):
        api = self.server.api
        self.rfile.read(int(self.headers.get("content-length", 0)))
        api.got.append((self.command, self.path))
        step = api.script.popleft() if api.script else self.path.partition("?")[0].rpartition("/")[2]
        status, body = step if isinstance(step, tuple) else (step, {"id": "re_1", "ok": True})
        if status == "lose":
            self.close_connection = True
            return
        content = json.dumps(body).encode()
        self.send_response(int(status) if str(status).isdigit() else 200)
        self.send_header("location", "/200")
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_PUT = do_DELETE = do_POST

    def log_message(self, *args):
        pass


class MailServer:
    """Refuses the recipient `nobody`, rejects a mail that says `spam`, and hangs up on one that says `lose`."""

    def __init__(self):
        self.got = []
        self._server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), _MailHandler)
        self._server.daemon_threads = True
        self._server.got = self.got
        self.port = self._server.server_address[1]
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class _MailHandler(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"220 ready\r\n")
        for line in self.rfile:
            reply = b"221" if line[:4].upper() == b"QUIT" else b"550" if b"nobody" in line else b"250"
            if line[:4].upper() == b"DATA":
                self.wfile.write(b"354 go on\r\n")
                text = b"".join(iter(self.rfile.readline, b".\r\n"))
                if b"spam" in text:
                    reply = b"554"
                else:
                    self.server.got.append(text)
                if b"lose" in text:
                    return
            self.wfile.write(reply + b" so\r\n")
