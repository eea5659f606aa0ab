"""The demo's project: a copy of the example agent, with its store, its workers and the cluster."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from backstay.child_process.sandbox import UNCONTAINED, why_unavailable
from backstay.core.errors import BackstayError, InvalidInput
from backstay.core.record import Record
from backstay.demo.cluster import Cluster

_EXAMPLE = Path(__file__).with_name("example")


class CommandStep(Record, frozen=True, tag="command"):
    """A command that the demo ran, and what it printed."""

    command: str
    status: int
    output: list[str]


class DemoProject:
    """Runs real commands and workers in a temporary folder. With `keep`, the folder and its store are left there."""

    def __init__(self, keep: Path | None = None) -> None:
        self._keep = keep
        self._workers: dict[str, subprocess.Popen[str]] = {}

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            folder = self._keep or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="backstay-demo-")))
            folder.mkdir(parents=True, exist_ok=True)
            if any(folder.iterdir()):
                raise InvalidInput(f"{folder} is not empty", hint="Give --keep a new or empty folder.")
            self.folder = folder.resolve()
            self.cluster = Cluster()
            stack.callback(self.cluster.close)
            stack.callback(self._stop_workers)
            self.env = self._environment()
            self.put("common")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def put(self, version: str, pattern: str = "*") -> None:
        """Edits the agent: copies that version's files over those in the folder."""
        for path in filter(Path.is_file, (_EXAMPLE / version).glob(pattern)):
            (self.folder / path.name).write_bytes(path.read_bytes())

    def backstay(self, arguments: str, *, status: int = 0) -> CommandStep:
        """Runs the real command, which must end with this status."""
        words = [sys.executable if word == "python" else word for word in shlex.split(arguments)]
        done = subprocess.run(
            [sys.executable, "-m", "backstay", *words],
            cwd=self.folder,
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
        )
        if done.returncode != status:
            raise BackstayError(f"`backstay {arguments}` ended with {done.returncode}, not {status}", hint=done.stdout)
        return CommandStep(f"backstay {arguments}", status, done.stdout.splitlines())

    def serve(self, port: int) -> tuple[subprocess.Popen[str], str]:
        """Starts the real server on the story's store. Returns it, and the link that signs in to its console."""
        command = [sys.executable, "-m", "backstay", "serve", "--port", str(port), "--json"]
        server = subprocess.Popen(command, cwd=self.folder, env=self.env, stdout=subprocess.PIPE, encoding="utf-8")
        self._stack.enter_context(server)
        self._stack.callback(server.terminate)
        said = json.loads((server.stdout and server.stdout.readline()) or "{}")
        if "link" not in said:
            raise InvalidInput(said.get("message", "the demo's server ended early"), hint=said.get("hint"))
        return server, said["link"]

    def start_worker(self, name: str, folder: str = ".") -> None:
        """Starts the example agent in that folder, and waits until it has connected."""
        self._workers[name] = subprocess.Popen(
            [sys.executable, "agent.py"],
            cwd=self.folder / folder,
            env=self.env | {"BACKSTAY_WORKER": name},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            encoding="utf-8",
        )
        self._read_line(name)

    def work(self, name: str, night: str, first: int, last: int) -> str:
        """Hands a worker a run for each of these suites, and returns what it said."""
        print(night, first, last, file=self._workers[name].stdin, flush=True)
        return self._read_line(name)

    def stop_worker(self, name: str) -> None:
        """Closes a worker's input so that it ends, and kills it if it doesn't."""
        worker = self._workers.pop(name)
        with suppress(subprocess.TimeoutExpired):
            worker.communicate(timeout=10)
        worker.kill()
        worker.wait()

    def _read_line(self, name: str) -> str:
        said = self._workers[name].stdout
        if not (said and (line := said.readline())):
            raise BackstayError(f"the demo's {name} ended early")
        return line.rstrip()

    def _stop_workers(self) -> None:
        for name in list(self._workers):
            self.stop_worker(name)

    def _environment(self) -> dict[str, str]:
        """Returns the commands' environment, without the caller's store, token, proxies or telemetry."""
        env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("BACKSTAY_", "OTEL_")) and not name.lower().endswith("_proxy")
        }
        store = str(self.folder / ".backstay" / "backstay.db")
        ours = {"BACKSTAY_URL": store, "BACKSTAY_ACTOR": "demo", "PYTHONIOENCODING": "utf-8", "no_proxy": "*"}
        # The demo runs only its own example, which is safe on a machine that can't contain it.
        ours |= {UNCONTAINED: "1"} if why_unavailable() else {}
        return env | ours | {"CLUSTER_URL": self.cluster.url, "CLUSTER_TOKEN": "not-a-real-token"}
