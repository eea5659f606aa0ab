import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from tests.support.project import AGENT


@pytest.fixture
def post(server):
    """One request as any HTTP client would make it."""
    with httpx.Client(base_url=server.url, trust_env=False) as client:

        def post(token, operation, body=None, agent=AGENT, **options):
            headers = {"Authorization": f"Bearer {token}"} if token else {}
            return client.post(f"/v1/agents/{agent}/{operation}", json=body, headers=headers, **options)

        yield post


@pytest.fixture
def listen():
    """Serves `answer(path, headers, body)` on loopback. It returns status, headers and body, or None to hang up."""
    servers = []

    def listen(answer):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                if reply := answer(self.path, self.headers, self.rfile.read(int(self.headers["Content-Length"]))):
                    self.send_response(reply[0])
                    for header in reply[1].items():
                        self.send_header(*header)
                    self.end_headers()
                    self.wfile.write(reply[2])

            def log_message(self, *args):
                pass

        servers.append(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=servers[-1].serve_forever, args=[0.01], daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].server_port}"

    yield listen
    for each in servers:
        each.shutdown()
        each.server_close()
