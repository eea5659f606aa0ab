"""Real web workers behind a small balancer, and users who keep chatting with them."""

import itertools
import json
import shutil
import socket
import subprocess
import sys
import threading
from collections import Counter, defaultdict
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from tests.support.project import wait_until

_TOOL = """
import cluster

def launch(case_ids):
    return cluster.launch(case_ids=case_ids, code={edition!r})
"""


def create_edition(project, edition, **manifest):
    """Create and evaluate a release whose code and prompt both say `edition`. Returns its id and a copy to deploy."""
    project.write("web_agent.py", Path(__file__).with_name("web_agent.py").read_text())
    project.write("tools.py", _TOOL.format(edition=edition))
    release = project.create(edition, launch={"python": "tools:launch"}, **manifest)
    project.record_eval(release)
    folder = project.root.with_name(f"deployed-{edition}")
    shutil.copytree(project.root, folder, ignore=shutil.ignore_patterns("__pycache__"))
    return release, folder


def request(port, path, body=None):
    """Return the status and the answer. The status is 0 if there was no answer."""
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        try:
            connection.request("POST" if body else "GET", path, body and json.dumps(body))
            response = connection.getresponse()
            return response.status, response.read().decode()
        except (OSError, HTTPException) as error:
            return 0, repr(error)


class WebWorker:
    """A uvicorn process on the files in `folder`."""

    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port, descriptor = listener.getsockname()[1], listener.fileno()
            command = [sys.executable, "web_agent.py", str(descriptor)]
            self.process = subprocess.Popen(command, cwd=folder, pass_fds=[descriptor])

    def stop(self):
        self.process.terminate()
        self.process.wait(60)


class Balancer:
    """Takes the ready workers in turn, with no sticky sessions, and never retries. A worker has a `port`."""

    def __init__(self):
        self._ready = {}
        self._in_flight = Counter()
        self._count = itertools.count()
        self._lock = threading.Lock()
        self._closed = threading.Event()

    def add(self, worker):
        self._ready[worker] = False
        threading.Thread(target=self._probe, args=[worker], daemon=True).start()

    def remove(self, worker):
        """Send it nothing more, and wait for the requests that it has."""
        with self._lock:
            del self._ready[worker]
        wait_until(lambda: not self._in_flight[worker], 60)

    def is_ready(self, worker):
        return self._ready[worker]

    def send(self, path, body):
        with self._lock:
            ready = [worker for worker, is_ready in self._ready.items() if is_ready]
            if not ready:
                return 0, "no worker is ready"
            worker = ready[next(self._count) % len(ready)]
            self._in_flight[worker] += 1
        try:
            return request(worker.port, path, body)
        finally:
            with self._lock:
                self._in_flight[worker] -= 1

    def close(self):
        self._closed.set()

    def _probe(self, worker):
        while worker in self._ready and not self._closed.wait(0.2):
            status, _ = request(worker.port, "/ready")
            with self._lock:
                if worker in self._ready:
                    self._ready[worker] = status == 200


class Fleet:
    """Starts and stops workers as a deploy tool does. `start_worker` makes one from a folder."""

    def __init__(self, start_worker=WebWorker):
        self.balancer = Balancer()
        self.workers = []
        self._start_worker = start_worker

    def start(self, folder):
        self.workers.append(worker := self._start_worker(folder))
        self.balancer.add(worker)
        return worker

    def await_ready(self):
        wait_until(lambda: all(map(self.balancer.is_ready, self.workers)), 120)

    def stop(self, worker):
        self.balancer.remove(worker)
        self.workers.remove(worker)
        worker.stop()

    def replace(self, worker, folder):
        """One step of a rolling restart: the old worker stops once the new one is ready."""
        new = self.start(folder)
        self.await_ready()
        self.stop(worker)
        return new

    def close(self):
        self.balancer.close()
        for worker in self.workers:
            worker.stop()


class Chats:
    """Users who each send one message after another, and start a new chat after a few."""

    def __init__(self, balancer, users=3, turns=5, pause=0.05):
        self.answered = []
        """Each turn's chat, message and answer."""
        self.failures = []
        self._balancer, self._turns, self._pause = balancer, turns, pause
        self._stopping = threading.Event()
        self._threads = [threading.Thread(target=self._talk, args=[user], daemon=True) for user in range(users)]
        for thread in self._threads:
            thread.start()

    def _talk(self, user):
        for number in itertools.count():
            if self._stopping.wait(self._pause):
                return
            asked = {"chat": f"user{user}-chat{number // self._turns}", "message": f"m{number % self._turns + 1}"}
            status, text = self._balancer.send("/chat", asked)
            if status == 200:
                self.answered.append(asked | json.loads(text))
            else:
                self.failures.append((asked, status, text))

    def await_releases(self, *releases):
        """Wait until each of these releases has answered a few more turns."""
        start = len(self.answered)

        def is_done():
            counts = Counter(turn["release"] for turn in self.answered[start:])
            return self.failures or all(counts[release] >= 3 for release in releases)

        wait_until(is_done, 60)
        assert self.failures == []

    def stop(self):
        self._stopping.set()
        for thread in self._threads:
            thread.join()

    def moves(self):
        """Return each pair of releases between which a chat has moved."""
        releases = defaultdict(list)
        for turn in self.answered:
            releases[turn["chat"]].append(turn["release"])
        return {pair for chat in releases.values() for pair in itertools.pairwise(chat) if pair[0] != pair[1]}

    def faults(self, provider, editions):
        """Hold what the provider received against the answers. `editions` gives each release's edition."""
        received, parts = defaultdict(set), Counter()
        for sent in provider.requests:
            chat, message, part, prompt = sent["args"]["case_ids"]
            received[chat, message] |= {prompt, sent["args"]["code"]}
            parts[chat, message, part] += 1
        turns = {(turn["chat"], turn["message"]): turn for turn in self.answered}
        return {
            "refused or failed": self.failures,
            "mixed": [key for key, turn in turns.items() if received[key] != {editions[turn["release"]]}],
            "duplicated": [key for key, count in parts.items() if count > 1],
            "lost": [key for key in turns if not (parts[*key, "a"] and parts[*key, "b"])],
            "lost its state": [key for key, turn in turns.items() if turn["message"] != f"m{turn['turns']}"],
        }
