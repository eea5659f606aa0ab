"""The part of GitHub's REST API that the example uses, on loopback. It has one issue: octo/widgets, number 1.

`python fake_github.py PORT` serves it. Its token is `fake-token`, which belongs to `triage-bot`.
"""

import json
import re
import sys
import threading
import time
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from typing import Any
from urllib.parse import parse_qsl, urlsplit

TOKEN, LOGIN = "fake-token", "triage-bot"
Answer = tuple[int, Any, dict[str, str]]


class FakeGitHub(ThreadingHTTPServer):
    """Each write takes the next entry of `faults`: `lose` its answer, `drop` it, `limit` its rate, or a `502`."""

    def __init__(self, port: int = 0) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.issue: dict[str, Any] = {"number": 1, "state": "open", "closed_at": None, "closed_by": None}
        self.comments: list[dict[str, Any]] = []
        self.events: list[dict[str, Any]] = []
        self.faults: deque[str] = deque()
        self.lock = threading.Lock()
        self._ids = count(1000)

    def comment(self, login: str, body: str) -> dict[str, Any]:
        number = next(self._ids)
        url = f"{self.url}/octo/widgets/issues/1#issuecomment-{number}"
        self.comments.append({"id": number, "body": body, "user": {"login": login}, "html_url": url})
        return self.comments[-1]

    def set_state(self, login: str, state: str) -> None:
        if state != self.issue["state"]:
            now, user = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()), {"login": login}
            closed = state == "closed"
            self.issue |= {"state": state, "closed_at": now if closed else None, "closed_by": user if closed else None}
            self.events.append({"event": "closed" if closed else "reopened", "actor": user, "created_at": now})

    def route(self, method: str, path: str, query: dict[str, str], body: dict[str, Any]) -> Answer:
        match method, path.removeprefix("/repos/octo/widgets/issues/"):
            case "GET", "1":
                return 200, self.issue, {}
            case "GET", "1/comments":
                return self._page(self.comments, path, query)
            case "GET", "1/events":
                return self._page(self.events, path, query)
            case "PATCH", "1" if body.get("state") in ("open", "closed"):
                self.set_state(LOGIN, body["state"])
                return 200, self.issue, {}
            case "POST", "1/comments" if 0 < len(body.get("body", "")) <= 65_536:
                return 201, self.comment(LOGIN, body["body"]), {}
            case ("PATCH", "1") | ("POST", "1/comments"):
                return 422, {"message": "Validation Failed"}, {}
            case "DELETE", rest if found := [c for c in self.comments if rest == f"comments/{c['id']}"]:
                self.comments.remove(found[0])
                return 204, None, {}
        return 404, {"message": "Not Found"}, {}

    def _page(self, items: list[dict[str, Any]], path: str, query: dict[str, str]) -> Answer:
        size, page = min(int(query.get("per_page", 30)), 100), int(query.get("page", 1))
        last = -(-len(items) // size)
        pages = {"next": page + 1, "last": last} if page < last else {}
        pages |= {"prev": page - 1, "first": 1} if page > 1 else {}
        link = ", ".join(f'<{self.url}{path}?per_page={size}&page={n}>; rel="{rel}"' for rel, n in pages.items())
        return 200, items[(page - 1) * size : page * size], {"Link": link} if link else {}


class _Handler(BaseHTTPRequestHandler):
    server: FakeGitHub

    def do_GET(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        with self.server.lock:
            answer = self._answer(body)
        if answer:
            status, content, headers = answer
            self.send_response(status)
            for name, value in (headers | {"Content-Type": "application/json"}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if content is None else json.dumps(content).encode())

    do_POST = do_PATCH = do_DELETE = do_GET

    def _answer(self, body: dict[str, Any]) -> Answer | None:
        github, url = self.server, urlsplit(self.path)
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return 401, {"message": "Bad credentials"}, {}
        # The repository was once called octo/gadgets.
        if (moved := re.sub("^/repos/octo/gadgets/", "/repos/octo/widgets/", self.path)) != self.path:
            return 301 if self.command == "GET" else 307, {"message": "Moved"}, {"Location": github.url + moved}
        fault = github.faults.popleft() if github.faults and self.command != "GET" else None
        if fault == "limit":
            return 403, {"message": "You have exceeded a secondary rate limit."}, {"Retry-After": "60"}
        if fault == "drop":
            return None
        answer = github.route(self.command, url.path, dict(parse_qsl(url.query)), body)
        if fault == "502":
            return 502, {"message": "Server Error"}, {}
        return None if fault == "lose" else answer

    def log_message(self, format: str, *args: Any) -> None:
        pass


if __name__ == "__main__":
    FakeGitHub(int(sys.argv[1])).serve_forever()
