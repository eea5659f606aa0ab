"""The outside world: a job cluster on loopback that records what it really received."""

import json
import threading
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Provider:
    """Each launch takes the next behaviour from `script`, and `ok` when that is empty.

    `lose` applies it and drops the answer, `drop` does neither, `refuse` answers 400 and caches that under the
    idempotency key, and `hang` applies it and answers once `proceed` is set.
    """

    def __init__(self):
        self.requests = []
        self.jobs = []
        self.cancellations = []
        self.script = deque()
        self.proceed = threading.Event()
        self.refused_keys = set()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.provider = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def launch(self, request):
        behaviour = self.script.popleft() if self.script else "ok"
        self.requests.append(request)
        if behaviour == "refuse" or request["key"] in self.refused_keys:
            self.refused_keys.add(request["key"])
            return 400, {"error": "no capacity"}
        if behaviour == "drop":
            return None
        job = {"job": f"job-{len(self.requests)}", **request}
        self.jobs.append(job)
        if behaviour == "hang":
            self.proceed.wait(60)
        return None if behaviour == "lose" else (200, {"job": job["job"]})

    def find(self, request):
        return 200, next(({"job": job["job"]} for job in self.jobs if job["key"] == request["key"]), None)

    def cancel(self, request):
        self.cancellations.append(request)
        return 200, {"cancelled": request["job"]}

    def close(self):
        self.proceed.set()
        self._server.shutdown()
        self._server.server_close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        """A killed worker's connection breaks, as it should."""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        answer = getattr(self.server.provider, self.path.strip("/"))(request)
        if answer:
            self.send_response(answer[0])
            self.end_headers()
            self.wfile.write(json.dumps(answer[1]).encode())

    def log_message(self, *args):
        pass
