"""The outside world of the demo: a job cluster on loopback. Like many, it ignores idempotency keys."""

import json
import threading
from collections import Counter
from dataclasses import dataclass
from functools import partial
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, Literal

from backstay.core.record import Record


class Counts(Record, frozen=True):
    """The cluster's jobs by state, and the requests that it has had."""

    running: int
    finished: int
    cancelled: int
    launch_requests: int
    cancel_requests: int


@dataclass
class _Job:
    key: str
    state: Literal["running", "finished", "cancelled"] = "running"


class Cluster:
    """An HTTP server that launches, lists and cancels jobs."""

    def __init__(self) -> None:
        self._jobs: dict[str, _Job] = {}
        self._requests: Counter[str] = Counter()
        self._unanswered: str | None = None
        self._lock = threading.Lock()
        self._server = _Server(("127.0.0.1", 0), partial(_Handler, self))
        self.url = f"http://127.0.0.1:{self._server.server_address[1]}"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def counts(self) -> Counts:
        """Counts the jobs and the requests so far."""
        with self._lock:
            states = Counter(job.state for job in self._jobs.values())
            launches, cancellations = self._requests["POST"], self._requests["DELETE"]
        return Counts(states["running"], states["finished"], states["cancelled"], launches, cancellations)

    def finish_jobs(self) -> None:
        """Marks every running job as finished."""
        with self._lock:
            for job in self._jobs.values():
                job.state = "finished" if job.state == "running" else job.state

    def lose_answer(self, case: str) -> None:
        """Makes the next launch for this case succeed, and drop its connection with no answer."""
        self._unanswered = case

    def answer(self, method: str, path: str, body: Any) -> dict[str, Any] | None:
        """Applies one request, and returns its answer, or None to drop the connection."""
        with self._lock:
            self._requests[method] += 1
            if method == "GET":
                key = path.partition("?key=")[2]
                return {"jobs": [{"job": name} for name, job in self._jobs.items() if job.key == key]}
            if method == "DELETE":
                name = path.removeprefix("/jobs/")
                self._jobs[name].state = "cancelled"
                return {"cancelled": name}
            name = f"job-{len(self._jobs) + 1}"
            self._jobs[name] = _Job(body["key"])
            if self._unanswered in body["case_ids"]:
                self._unanswered = None
                return None
            return {"job": name}

    def close(self) -> None:
        """Stops the server."""
        self._server.shutdown()
        self._server.server_close()


class _Server(ThreadingTCPServer):
    daemon_threads = True


class _Handler(BaseHTTPRequestHandler):
    def __init__(self, cluster: Cluster, *args: Any) -> None:
        self._cluster = cluster
        super().__init__(*args)

    def _serve(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        if (answer := self._cluster.answer(self.command, self.path, body)) is not None:
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST = do_DELETE = _serve

    def log_message(self, format: str, *args: Any) -> None:
        pass
