"""The real OpenClaw, which only ever runs in a network namespace that has nothing but loopback."""

import fcntl
import json
import os
import shutil
import socket
import struct
import subprocess
import sys
import threading
from functools import wraps
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

NODE = "nodejs=24.16.0"
OPENCLAW = "openclaw@2026.9.6"

_ROOT = Path(__file__).parents[2]
_TOOLS = _ROOT / ".tools"
_INSIDE = "TESTS_IN_NAMESPACE"
_UNSHARE = ["unshare", "--map-root-user", "--net"]
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def _unavailable(why):
    if os.environ.get("CI") == "true":
        pytest.fail(why)
    pytest.skip(why)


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
                _unavailable("OpenClaw needs Node 24, which these tests install with micromamba")
            for command in (
                ["micromamba", "create", "-y", "-q", "-p", node, "-c", "conda-forge", NODE],
                ["npm", "install", "--prefix", package, "--ignore-scripts", "--no-audit", "--no-fund", OPENCLAW],
            ):
                subprocess.run(command, env=os.environ | {"PATH": path}, check=True)
            record.truncate(0)
            record.write(f"{NODE} {OPENCLAW}")
    return path


def with_openclaw(test):
    """Runs the test again inside the namespace, with its servers. It must take the `request` fixture."""

    @wraps(test)
    def run(request, **fixtures):
        if os.environ.get(_INSIDE):
            assert [name for _, name in socket.if_nameindex()] == ["lo"]
            return test(request, **fixtures)
        if not shutil.which("unshare") or subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
            _unavailable("OpenClaw is only run in a network namespace, and `unshare` can't make one here")
        environment = {name: value for name, value in os.environ.items() if not name.startswith("OPENCLAW_")}
        environment |= {_INSIDE: "1", "PATH": installed_path(), "CI": "true", "DO_NOT_TRACK": "1"}
        environment |= {f"OPENCLAW_{name}": "1" for name in ("NO_AUTO_UPDATE", "OFFLINE", "DISABLE_BONJOUR")}
        command = [*_UNSHARE, sys.executable, "-m", __name__, request.node.nodeid, "-q", "-p", "no:cacheprovider"]
        done = subprocess.run(command, cwd=_ROOT, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        assert "1 passed" in done.stdout
        return None

    return pytest.mark.openclaw(pytest.mark.timeout(900)(run))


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


if __name__ == "__main__":
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    sys.exit(pytest.main(sys.argv[1:]))
