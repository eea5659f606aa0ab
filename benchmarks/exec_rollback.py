"""Time a rollback of code under `backstay exec --listen`, against the start-up time of the same web server.

python -m benchmarks.exec_rollback [--store sqlite|postgres] [--rounds N]

Each round times uvicorn alone from its start to its first answer, and then a rollback from its commit to the first
answer of the old code. It also gives what the proxy adds to a request.
"""

import argparse
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path

from backstay.client import open_backend
from backstay.control.status import history
from benchmarks.harness import AGENT, STORES, fresh_stores
from benchmarks.rollback import backstay

APP = """
import backstay
agent = backstay.connect()
async def app(scope, receive, send):
    await send({{"type": "http.response.start", "status": 200}})
    await send({{"type": "http.response.body", "body": b"{edition}"}})
"""
UVICORN = [sys.executable, "-m", "uvicorn", "app:app", "--lifespan", "off", "--log-level", "warning"]


def ask(connection: HTTPConnection) -> str:
    connection.request("GET", "/")
    return connection.getresponse().read().decode()


def request_seconds(connection: HTTPConnection) -> float:
    times = []
    for _ in range(200):
        began = time.perf_counter()
        ask(connection)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def ship(folder: Path, url: str, edition: str) -> None:
    (folder / "app.py").write_text(APP.format(edition=edition))
    release = backstay(folder, url, "release", "create", "--reason", "a benchmark")[2]["id"]
    backstay(folder, url, "eval", "import", release, "eval.xml", "--attest")
    backstay(folder, url, "promote", release)


def start(stack: ExitStack, command: list[str], folder: Path, url: str, **options) -> subprocess.Popen:
    process = subprocess.Popen(command, cwd=folder, env=os.environ | {"BACKSTAY_URL": url}, text=True, **options)
    stack.enter_context(process)
    stack.callback(process.terminate)
    return process


def alone(folder: Path, url: str) -> tuple[float, float]:
    """Returns the server's start-up time, and the time of a request."""
    with ExitStack() as stack, socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        began = time.perf_counter()
        start(stack, [*UVICORN, "--fd", str(listener.fileno())], folder, url, pass_fds=[listener.fileno()])
        connection = stack.enter_context(closing(HTTPConnection(*listener.getsockname())))
        ask(connection)
        return time.perf_counter() - began, request_seconds(connection)


def measure(folder: Path, url: str, rounds: int) -> None:
    (folder / "backstay.yaml").write_text(f"{{agent: {AGENT}, tools: {{}}, entry: 'app:app'}}")
    (folder / "eval.xml").write_text("<testsuite name='suite'><testcase name='case'/></testsuite>")
    ship(folder, url, "good")
    with ExitStack() as stack:
        command = [sys.executable, "-m", "backstay", "exec", "--listen", "127.0.0.1:0", "--", *UVICORN]
        log = start(stack, command, folder, url, stderr=subprocess.PIPE).stderr
        port = int(re.search(r":(\d+)$", log.readline())[1])
        connection = stack.enter_context(closing(HTTPConnection("127.0.0.1", port)))
        print("start-up  rollback  difference  request alone  through exec")
        for number in range(rounds):
            ship(folder, url, f"bad{number}")
            while ask(connection) == "good":
                time.sleep(0.05)
            time.sleep(1)  # The last process is still stopping.
            start_up, direct = alone(folder, url)
            proxied = request_seconds(connection)
            rollback = threading.Thread(
                target=backstay, args=(folder, url, "rollback", "r1", "--reason", "a benchmark")
            )
            rollback.start()
            while ask(connection) != "good":
                time.sleep(0.01)
            served_at = time.time()
            rollback.join()
            with closing(open_backend(AGENT, url)) as backend:
                took = served_at - backend.call(history, ("rolled_back",))[0].facts["store_time"]
            requests = f"{direct * 1e3:11.2f} ms {proxied * 1e3:10.2f} ms"
            print(f"{start_up:6.2f} s {took:7.2f} s {took - start_up:+9.2f} s {requests}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", choices=STORES, default="sqlite")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with fresh_stores(options.store) as new_store, tempfile.TemporaryDirectory() as folder:
        measure(Path(folder), new_store(), options.rounds)


if __name__ == "__main__":
    main()
