"""A provider that answers each request as the recording says, and counts what it applied."""

import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class RecordedProvider(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.step = None
        self.last_status = None
        self.to_lose = set()
        self.lost = set()
        # Both count writes, by the id of their step.
        self.received = Counter()
        self.applied = Counter()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        step = self.server.step
        body = step.answer.encode()
        self.server.last_status = 422 if step.refused else 200
        self.send_response(self.server.last_status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        provider, step = self.server, self.server.step
        provider.received[step.id] += 1
        if not step.refused:
            provider.applied[step.id] += 1
        if step.id in provider.to_lose - provider.lost:
            provider.lost.add(step.id)
            provider.last_status = None
            self.close_connection = True
        else:
            self.do_GET()

    def log_message(self, *args):
        pass
