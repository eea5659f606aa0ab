"""A real `backstay mcp` process, and a client that can say anything to it."""

import json
import queue
import subprocess
import sys
import threading
from itertools import count

from tests.support.project import AGENT
from tests.support.shipping import promote

GATEWAY = [sys.executable, "-m", "backstay", "mcp"]
HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}


def ship_tools(project, tools, **manifest):
    project.write("backstay.yaml", {"agent": AGENT, "tools": tools} | manifest)
    release = project.json("release", "create", "--reason", "a test")["id"]
    project.record_eval(release)
    promote(project, release)
    return release


def ship_draft(project, draft):
    for path, content in draft.files.items():
        project.write(path, content)
    tools = draft.manifest["tools"]
    return ship_tools(project, tools | {name: tools[name] | {"effect": "read"} for name in draft.proposed_reads})


def start(project, *arguments):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    project.processes.append(subprocess.Popen([*GATEWAY, *arguments], cwd=project.root, **pipes))
    return project.processes[-1]


def text(result):
    return " ".join(part["text"] for part in result["content"])


class RawClient:
    def __init__(self, project, *server):
        self.process = start(project, "--", *server)
        self.notices = []
        self._ids = count(1)
        self._lines = queue.Queue()
        threading.Thread(target=lambda: list(map(self._lines.put, self.process.stdout)), daemon=True).start()
        self.greeting = self.ask("initialize", HELLO)["result"]
        self.notify("notifications/initialized")

    def write(self, line):
        self.process.stdin.write((line if isinstance(line, bytes) else json.dumps(line).encode()) + b"\n")
        self.process.stdin.flush()

    def read(self):
        return json.loads(self._lines.get(timeout=30))

    def notify(self, method, **params):
        self.write({"jsonrpc": "2.0", "method": method, "params": params})

    def send(self, method, params):
        self.write({"jsonrpc": "2.0", "id": (request_id := next(self._ids)), "method": method, "params": params})
        return request_id

    def answer(self):
        while "method" in (message := self.read()):
            self.notices.append(message)
        return message

    def ask(self, method, params):
        request_id = self.send(method, params)
        answer = self.answer()
        assert answer["id"] == request_id
        return answer

    def tools(self):
        return {tool["name"]: tool for tool in self.ask("tools/list", {})["result"]["tools"]}

    def begin(self, tool, **args):
        return self.send("tools/call", {"name": tool, "arguments": args})

    def call(self, tool, meta=None, **args):
        return self.ask("tools/call", {"name": tool, "arguments": args, "_meta": meta or {}})["result"]

    def hang_up(self):
        self.process.stdin.close()
        return self.process.wait(30)
