"""The real OpenClaw, which only ever runs in a network namespace that has nothing but loopback."""

import fcntl
import json
import os
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.support.namespace import unavailable, without_network

NODE = "nodejs=24.16.0"
OPENCLAW = "openclaw@2026.9.6"

_TOOLS = Path(__file__).parents[2] / ".tools"


def installed_path():
    """A PATH with Node and OpenClaw, which are installed on first use."""
    node, package = _TOOLS / "node", _TOOLS / "openclaw"
    path = os.pathsep.join([str(node / "bin"), str(package / "node_modules/.bin"), os.environ["PATH"]])
    _TOOLS.mkdir(exist_ok=True)
    with (_TOOLS / "installed").open("a+") as record:
        fcntl.flock(record, fcntl.LOCK_EX)
        record.seek(0)
        if record.read() != f"{NODE} {OPENCLAW}":
            if not shutil.which("micromamba"):
                unavailable("OpenClaw needs Node 24, which these tests install with micromamba")
            for command in (
                ["micromamba", "create", "-y", "-q", "-p", node, "-c", "conda-forge", NODE],
                ["npm", "install", "--prefix", package, "--ignore-scripts", "--no-audit", "--no-fund", OPENCLAW],
            ):
                subprocess.run(command, env=os.environ | {"PATH": path}, check=True)
            record.truncate(0)
            record.write(f"{NODE} {OPENCLAW}")
    return path


def with_openclaw(test):
    """Runs the test where there is no network. It must take the `request` fixture."""

    def prepare(request):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("OPENCLAW_")}
        environment |= {"PATH": installed_path(), "CI": "true", "DO_NOT_TRACK": "1"}
        return environment | {f"OPENCLAW_{name}": "1" for name in ("NO_AUTO_UPDATE", "OFFLINE", "DISABLE_BONJOUR")}

    return pytest.mark.openclaw(without_network(test, prepare))


class ScriptedModel(ThreadingHTTPServer):
    """Speaks OpenAI's chat API. It makes the calls in `script`, one a reply, and then says that it is done."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Completions)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script = []
        self.requests = []
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Completions(BaseHTTPRequestHandler):
    def do_POST(self):
        model = self.server
        model.requests.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        delta, finish = {"role": "assistant", "content": "Done."}, "stop"
        if model.script and model.requests[-1].get("tools"):
            name, arguments = model.script.pop(0)
            function = {"name": name, "arguments": json.dumps(arguments)}
            call = {"index": 0, "id": f"call{len(model.requests)}", "type": "function", "function": function}
            delta, finish = {"role": "assistant", "tool_calls": [call]}, "tool_calls"
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        for choice in ({"delta": delta}, {"delta": {}, "finish_reason": finish}):
            chunk = {"id": "1", "object": "chat.completion.chunk", "choices": [{"index": 0, **choice}]}
            self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())
        self.wfile.write(b"data: [DONE]\n\n")

    def log_message(self, *args):
        pass
