"""What the MCP gateway adds to a call, beside fastmcp's proxy: `python -m benchmarks.gateway`."""

import argparse
import itertools
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

from benchmarks.harness import AGENT, STORES, backstay, fresh_stores, ship
from tests.support.mcp_servers import filesystem_server

_SDK_SERVER = '''
import sys
from mcp.server.mcpserver import MCPServer

server = MCPServer("no-op", log_level="ERROR")

@server.tool()
async def write_file(path: str, content: str) -> str:
    """Does nothing."""
    return "ok"

@server.tool()
async def read_text_file(path: str) -> str:
    """Reads nothing."""
    return "x" * 2**19 if "large" in path else "x"

server.run("streamable-http", port=int(sys.argv[1])) if sys.argv[1:] else server.run()
'''
# Its best settings: a client that is already connected is kept for every call, and HTTP answers are plain JSON.
_FASTMCP = """
import asyncio, sys
from fastmcp import Client
from fastmcp.client.transports import StdioTransport
from fastmcp.server import create_proxy

async def serve(port, target, *arguments):
    http = {"transport": "http", "port": int(port), "json_response": True} if port else {}
    async with Client(target if target.startswith("http:") else StdioTransport(target, list(arguments))) as client:
        await create_proxy(client).run_async(show_banner=False, log_level="ERROR", **http)

asyncio.run(serve(*sys.argv[1:]))
"""
# The least that a gateway on this ledger can add: it has no event loop, checks no list and serves one call at a time.
_FLOOR = """
import json, subprocess, sys
from backstay.engine.operations import run_blocking
from backstay.runtime.agent import connect
from backstay.runtime.dispatch import Sender
from backstay.runtime.session import RunSession
from backstay.runtime.invoking import BLOCKING

server = subprocess.Popen(sys.argv[1:], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
holder = run_blocking(RunSession.enter(BLOCKING, connect().worker, "floor", None, None))

def relay(**_):
    global answer
    server.stdin.write(line)
    server.stdin.flush()
    answer = server.stdout.readline() if "id" in request else b""
    return answer and json.loads(answer)["result"]

for line in sys.stdin.buffer:
    request = json.loads(line)
    if request["method"] == "tools/call":
        call = request["params"]
        run_blocking(holder.send(BLOCKING, call["name"], call["arguments"], sender=Sender(relay, False)))
    else:
        relay()
    sys.stdout.buffer.write(answer)
    sys.stdout.flush()
"""
_QUIET = {"FASTMCP_CHECK_FOR_UPDATES": "off", "DO_NOT_TRACK": "1"}
_LARGE = "x" * 2**19
_TOGETHER = 64
_WORK = {"write": 20, "read": 20, "large-write": 2, "large-read": 2, "together": 1}
"""How many times each is timed in a contender's turn. `together` is 64 writes sent at once."""
_WARM_UP_ROUNDS = 5
_numbers = itertools.count()


class _Client:
    """Bare JSON-RPC, on stdio or HTTP, so that no SDK's own time hides the difference."""

    def __init__(self, process: subprocess.Popen[bytes], port: int | None) -> None:
        self._process = process
        self._http = HTTPConnection("127.0.0.1", port) if port else None
        self._headers = {"content-type": "application/json", "accept": "application/json, text/event-stream"}
        if port:
            _wait_for(port)
        client = {"name": "benchmark", "version": "1"}
        self.ask("initialize", {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client})
        self._send([b'{"jsonrpc":"2.0","method":"notifications/initialized"}'], answers=0)
        self.ask("tools/list", {})

    def ask(self, method: str, *each: dict) -> float:
        """The seconds until all are answered."""
        requests = [{"jsonrpc": "2.0", "id": next(_numbers), "method": method, "params": params} for params in each]
        lines = [json.dumps(request).encode() for request in requests]
        started = time.perf_counter()
        answers = self._send(lines, answers=len(lines))
        seconds = time.perf_counter() - started
        assert not any(json.loads(answer)["result"].get("isError") for answer in answers), answers[0][:500]
        return seconds

    def _send(self, lines: list[bytes], answers: int) -> list[bytes]:
        if self._http:
            return [self._post(line) for line in lines]
        self._process.stdin.write(b"\n".join(lines) + b"\n")
        self._process.stdin.flush()
        return [self._process.stdout.readline() for _ in range(answers)]

    def _post(self, line: bytes) -> bytes:
        self._http.request("POST", "/mcp", line, self._headers)
        response = self._http.getresponse()
        if session := response.getheader("mcp-session-id"):
            self._headers |= {"mcp-session-id": session, "mcp-protocol-version": "2025-11-25"}
        return response.read().rpartition(b"data: ")[2]


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _wait_for(port: int) -> None:
    for _ in range(1000):
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.02)
    raise TimeoutError(f"nothing listens on port {port}")


@contextmanager
def _running(command: list[str], folder: Path, url: str) -> Iterator[subprocess.Popen[bytes]]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=folder, env=os.environ | _QUIET | {"BACKSTAY_URL": url}, **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()


def _ship(folder: Path, url: str, target: list[str]) -> None:
    listed = json.loads(backstay(folder, url, "mcp", "--list", "--", *target))
    listed["read_text_file"]["effect"] = "read"
    (folder / "backstay.yaml").write_text(json.dumps({"agent": AGENT, "tools": listed}))
    ship(folder, url)


def _contenders(stack: ExitStack, server: str, transport: str, folder: Path, url: str) -> dict[str, _Client]:
    """Each has a process of the server to itself, except that they share the one at a URL."""
    python = sys.executable
    target = filesystem_server(folder) if server == "filesystem" else [python, "-c", _SDK_SERVER]
    ports = {name: _free_port() for name in ("Backstay", "fastmcp")} if transport == "http" else {}
    if server == "url":
        ports["direct"] = _free_port()
    processes = {}

    def start(name: str, *command: str) -> None:
        processes[name] = stack.enter_context(_running(list(command), folder, url))

    if server == "url":
        start("direct", *target, str(ports["direct"]))
        _wait_for(ports["direct"])
        target = [f"http://127.0.0.1:{ports['direct']}/mcp"]
    else:
        start("direct", *target)
    start("fastmcp", python, "-c", _FASTMCP, str(ports.get("fastmcp", "")), *target)
    _ship(folder, url, target)
    port = ["--port", str(ports["Backstay"])] if transport == "http" else []
    start("Backstay", python, "-m", "backstay", "mcp", *port, "--", *target)
    if not ports:
        start("floor", python, "-c", _FLOOR, *target)
    return {name: _Client(process, ports.get(name)) for name, process in processes.items()}


def _call(work: str, folder: Path) -> dict:
    is_large = work.startswith("large")
    if work.endswith("read"):
        return {"name": "read_text_file", "arguments": {"path": str(folder / ("large" if is_large else "small"))}}
    path = str(folder / f"{next(_numbers)}.txt")
    return {"name": "write_file", "arguments": {"path": path, "content": _LARGE if is_large else "x"}}


def _median_milliseconds(clients: dict[str, _Client], work: str, folder: Path, rounds: int) -> dict[str, float]:
    """The contenders take short turns, and a different one goes first in each round."""
    names, at_once = list(clients), _TOGETHER if work == "together" else 1
    times: dict[str, list[float]] = {name: [] for name in names}
    for number in range(_WARM_UP_ROUNDS + rounds):
        for name in (names := [*names[1:], names[0]]):
            for _ in range(_WORK[work]):
                seconds = clients[name].ask("tools/call", *(_call(work, folder) for _ in range(at_once)))
                if number >= _WARM_UP_ROUNDS:
                    times[name].append(seconds / at_once)
    return {name: statistics.median(taken) * 1000 for name, taken in times.items()}


def _measure(store: str, server: str, transport: str, works: list[str], rounds: int) -> None:
    with fresh_stores(store) as new_url, tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        folder = Path(scratch)
        (folder / "small").write_text("x")
        (folder / "large").write_text(_LARGE)
        clients = _contenders(stack, server, transport, folder, new_url())
        for work in works:
            if work == "together" and "floor" not in clients:
                continue  # This client has one HTTP connection.
            medians = _median_milliseconds(clients, work, folder, rounds)
            direct = medians.pop("direct")
            added = {name: median - direct for name, median in sorted(medians.items())}
            figures = ", ".join(f"{name} +{more:.2f}" for name, more in added.items())
            ratio = added["Backstay"] / added["fastmcp"]
            print(f"{store}, {server} server, {transport}, {work}: direct {direct:.2f} ms, {figures} ({ratio:.2f}x)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    choices = {"store": STORES, "server": ("filesystem", "sdk", "url"), "transport": ("stdio", "http"), "work": _WORK}
    for option, values in choices.items():
        parser.add_argument(f"--{option}", nargs="+", choices=list(values), default=list(values))
    parser.add_argument("--rounds", type=int, default=25)
    options = parser.parse_args()
    for store, server, transport in itertools.product(options.store, options.server, options.transport):
        _measure(store, server, transport, options.work, options.rounds)


if __name__ == "__main__":
    main()
