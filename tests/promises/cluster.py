"""The provider that the frozen agent `eval_ops` calls."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer


class Cluster(HTTPServer):
    """Names each job after its first case, and loses the answer for the case `lost`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.environment = {"CLUSTER_URL": f"http://127.0.0.1:{self.server_port}", "CLUSTER_TOKEN": "a-test-token"}
        self.launched, self.cancelled, self.jobs_by_key = [], [], {}
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        case = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["case_ids"][0]
        self.server.launched.append(case)
        if case != "lost":
            self.answer({"job": case})

    def do_GET(self):
        self.answer(self.server.jobs_by_key.get(self.path.removeprefix("/keys/")))

    def do_DELETE(self):
        self.server.cancelled.append(self.path.removeprefix("/jobs/"))
        self.answer({})

    def answer(self, value):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *args):
        pass
