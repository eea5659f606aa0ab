"""The latency that the MCP gateway adds to a write, beside fastmcp's proxy: `python -m benchmarks.gateway`."""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import STORES, backstay, fresh_stores
from tests.support.mcp_servers import filesystem_server

_SDK_SERVER = '''
from mcp.server.mcpserver import MCPServer

server = MCPServer("no-op", log_level="ERROR")

@server.tool()
async def write_file(path: str, content: str) -> str:
    """Does nothing."""
    return "ok"

server.run()
'''
_PROXY = """
import sys
from fastmcp.client.transports import StdioTransport
from fastmcp.server import create_proxy

create_proxy(StdioTransport(sys.argv[1], sys.argv[2:])).run(show_banner=False, log_level="ERROR")
"""


class _Client:
    """Bare JSON-RPC lines, so that no SDK's own time hides the difference."""

    def __init__(self, command: list[str], folder: Path, url: str) -> None:
        environment = os.environ | {"BACKSTAY_URL": url, "FASTMCP_CHECK_FOR_UPDATES": "off", "DO_NOT_TRACK": "1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(command, cwd=folder, env=environment, text=True, bufsize=1, **pipes)
        self._ids = itertools.count()
        client = {"name": "benchmark", "version": "1"}
        self.ask("initialize", protocolVersion="2025-11-25", capabilities={}, clientInfo=client)
        print(json.dumps({"jsonrpc": "2.0", "method": "notifications/initialized"}), file=self.process.stdin)
        self.ask("tools/list")

    def ask(self, method: str, **params: object) -> float:
        started = time.perf_counter()
        request = {"jsonrpc": "2.0", "id": next(self._ids), "method": method, "params": params}
        print(json.dumps(request), file=self.process.stdin)
        while "method" in (answer := json.loads(self.process.stdout.readline())):
            pass
        assert not answer["result"].get("isError"), answer
        return time.perf_counter() - started


def _added_milliseconds(server: list[str], folder: Path, url: str) -> tuple[float, float]:
    backstay(folder, url, "init", "--ship", "--mcp", "--", *server)
    prefixes = ([], [sys.executable, "-m", "backstay", "mcp", "--"], [sys.executable, "-c", _PROXY])
    clients = {_Client([*prefix, *server], folder, url): [] for prefix in prefixes}
    for number, (_, (client, times), _) in enumerate(itertools.product(range(10), clients.items(), range(50))):
        arguments = {"path": str(folder / f"{number}.txt"), "content": "x"}
        times.append(client.ask("tools/call", name="write_file", arguments=arguments))
    for client in clients:
        client.process.communicate()
    direct, ours, theirs = (statistics.median(times[50:]) * 1000 for times in clients.values())
    return ours - direct, theirs - direct


def main() -> None:
    servers = {"filesystem": filesystem_server, "Python SDK": lambda _: [sys.executable, "-c", _SDK_SERVER]}
    for store in STORES:
        with fresh_stores(store) as new_url:
            for name, server in servers.items():
                with tempfile.TemporaryDirectory() as scratch:
                    ours, theirs = _added_milliseconds(server(scratch), Path(scratch), new_url())
                print(f"{store}, {name} server: adds {ours:.2f} ms, fastmcp {theirs:.2f} ms ({ours / theirs:.2f}x)")


if __name__ == "__main__":
    main()
