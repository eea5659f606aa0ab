"""Worker processes under load, the faults that can be done to them, and the count at the end."""

import json
import multiprocessing
import os
import random
import resource
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import NamedTuple
from unittest.mock import patch
from urllib.parse import urlsplit

from backstay.client import open_backend
from backstay.control.exports import ledger_page
from backstay.control.halting import halt, resume
from backstay.control.promotion import promote
from backstay.control.rollback.plan import RollbackRequest
from backstay.control.rollback.procedure import roll_back
from backstay.control.verification import verify_ledger
from tests.faults import load
from tests.faults.proxy import CuttingProxy
from tests.faults.routes import PgBouncer, ServerProcess
from tests.support.project import AGENT, Project, schema, wait_until
from tests.support.provider import Provider

LEASE, TIMEOUT = 1, 3
_PATIENCE = 30
# A new interpreter for each of a thousand workers would spend the run on imports.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    ["tests.faults.fleet", "backstay.runtime.agent", "backstay.client.backend", "backstay.store.postgres", "apsw"]
)


class Tally(NamedTuple):
    duplicates: int = 0
    missing_from_the_ledger: int = 0
    never_received: int = 0
    cleared_after_revocation: int = 0
    runs_with_no_way_forward: int = 0
    unexpected_errors: int = 0
    ledger_problems: int = 0


class IndexedProvider(Provider):
    def __init__(self):
        self._by_key = {}
        super().__init__()

    def launch(self, request):
        self.requests.append(request)
        self._by_key[request["key"]] = receipt = {"job": request["key"]}
        return 200, receipt

    def find(self, request):
        return 200, self._by_key.get(request["key"])


class Fleet(ExitStack):
    """`route` is `direct`, `http` or `pgbouncer`. With `cuts`, the workers reach that through a `CuttingProxy`."""

    def __init__(self, folder, postgres=None, route="direct", *, cuts=False, workers=2, lanes=2, store=None):
        super().__init__()
        self.postgres, self.random, self._lanes = postgres, random.Random(7), lanes
        self.provider = self.enter_context(closing(IndexedProvider()))
        self.database_url = postgres.new_database() if postgres else str((store or folder) / "store" / "backstay.db")
        if postgres:
            self.callback(postgres.drop_database, self.database_url)
        variables = {"CLUSTER_URL": self.provider.url, "BACKSTAY_URL": self.database_url}
        self.enter_context(patch.dict(os.environ, variables))
        self.project = self.enter_context(closing(Project(folder / "agent", self.database_url)))
        keyed = {"python": "cluster:launch", "schema": schema(), "reconcile": "cluster:find", "key": "{case_ids}"}
        for prompt in ("One.", "Two."):
            self.project.ship(prompt, tools={"launch_keyed": keyed}, limits={"timeout": TIMEOUT})
        self.operator = self.enter_context(closing(open_backend(AGENT, self.database_url)))
        self.environment = variables | {"BACKSTAY_LEASE": str(LEASE)} | self._route(route, cuts)
        self._progress, self._surprises = (PROCESSES.RawArray("l", workers * lanes) for _ in range(2))
        self._stop = PROCESSES.RawValue("b")
        self.workers = [self._start(number) for number in range(workers)]
        self.callback(self._kill_all)
        self.wait_for_traffic()

    def _route(self, route, cuts):
        url, self.middle, variables = self.database_url, None, {}
        if route == "http":
            self.middle = self.enter_context(closing(ServerProcess(url)))
            url = self.middle.url
            variables["BACKSTAY_TOKEN"] = self.project.json("token", "create", "--role", "operator")["token"]
        elif route == "pgbouncer":
            self.middle = self.enter_context(closing(PgBouncer(self.postgres)))
            url = url.replace(f":{self.postgres.port}", f":{self.middle.port}")
        if cuts:
            port = urlsplit(url).port
            self.proxy = self.enter_context(
                closing(CuttingProxy(port, (b"COMMIT\0", b"commit_", b'"holder"', b'"token"')))
            )
            url = url.replace(f":{port}", f":{self.proxy.port}")
        return variables | {"BACKSTAY_URL": url}

    def _lanes_of(self, number):
        return range(number * self._lanes, (number + 1) * self._lanes)

    def _start(self, number):
        shared = (self._progress, self._surprises, self._stop)
        worker = PROCESSES.Process(
            target=load.work, args=(self.project.root, self.environment, self._lanes_of(number), *shared)
        )
        worker.start()
        return worker

    def _kill_all(self):
        for worker in self.workers:
            worker.kill()
            worker.join()

    def wait_for_traffic(self, requests=5):
        wanted = len(self.provider.requests) + requests
        wait_until(lambda: len(self.provider.requests) >= wanted, 60)

    def _a_busy_worker(self):
        """One that has just finished a run, so that no fault is spent on a process that is still starting."""
        before = list(self._progress)
        moved = wait_until(lambda: [lane for lane, at in enumerate(self._progress) if at != before[lane]], 60)
        time.sleep(self.random.random() / 100)
        return self.random.choice(moved) // self._lanes

    def kill(self):
        number = self._a_busy_worker()
        self.workers[number].kill()
        self.workers[number].join()
        assert self.workers[number].exitcode == -signal.SIGKILL
        self.workers[number] = self._start(number)

    def pause(self):
        """Past its lease, while a new worker takes its runs over. Then both go on, and one is killed."""
        number = self._a_busy_worker()
        paused = self.workers[number]
        os.kill(paused.pid, signal.SIGSTOP)
        try:
            self.workers[number] = self._start(number)
            time.sleep(LEASE * 1.5)
            os.kill(paused.pid, signal.SIGCONT)
            self.wait_for_traffic(20)
        finally:
            paused.kill()
            paused.join()

    def cut(self, cuts=10):
        self.proxy.share, wanted = 0.15, self.proxy.cuts + cuts
        wait_until(lambda: self.proxy.cuts >= wanted, 60)
        self.proxy.share = 0

    def stop_postgres(self):
        self.postgres.stop_hard()
        self.postgres.start()

    def kill_the_middle(self):
        self.middle.process.kill()
        self.middle.process.communicate()
        self.middle.start()

    def lock(self, seconds):
        """PostgreSQL ends a transaction that idles, so this one keeps asking."""
        until = time.monotonic() + seconds
        with self.operator.context.write() as tx:
            while time.monotonic() < until:
                tx.value("SELECT 1")
                time.sleep(0.05)

    @contextmanager
    def files_cannot_grow(self):
        """For whichever processes write the SQLite file."""
        writers = [self.middle.process] if self.middle else self.workers
        for writer in writers:
            resource.prlimit(writer.pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
        try:
            yield
        finally:
            for writer in writers:
                resource.prlimit(writer.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)

    def fill_the_disk(self):
        with self.files_cannot_grow():
            self.wait_for_failures()

    def wait_for_failures(self):
        """Until every lane gets through runs while the provider hears nothing."""
        give_up_at = time.monotonic() + 60
        while time.monotonic() < give_up_at:
            sent, before = len(self.provider.requests), list(self._progress)
            wait_until(lambda at=before: all(now > then + 1 for now, then in zip(self._progress, at, strict=True)), 60)
            if len(self.provider.requests) == sent:
                return
        raise AssertionError("the workers went on sending")

    def operate(self):
        """A halt and a rollback, each undone again."""
        self.operator.call(halt, "a test")
        time.sleep(0.02)
        self.operator.call(resume)
        roll_back(self.operator, RollbackRequest("r1"), "a test")
        self.wait_for_traffic()
        self.promote_r2()

    def promote_r2(self):
        self.operator.call(promote, "r2", ("probe", "workers"), "a test")

    def finish(self):
        """Shows that the workers recovered by themselves, stops them, retries what they left, and counts."""
        self.wait_for_traffic()
        self._stop.value = 1
        for worker in self.workers:
            worker.join(60)
        runs = {load.run_id(lane, number) for lane, end in enumerate(self._progress) for number in range(end)}
        # A worker that was killed or displaced may have been further on than its lane.
        runs |= {run for (run,) in self.project.sql("SELECT id FROM runs")}
        left = self._retry(runs)

        received = Counter(request["args"]["case_ids"][0] for request in self.provider.requests)
        rows = self.project.sql("SELECT idempotency_key, was_unknown, outcome FROM intents WHERE attempts > 0")
        recorded = {key for key, _, outcome in rows if outcome == "SUCCEEDED"}
        keys = {request["key"] for request in self.provider.requests}
        self.counts = Counter(runs=len(runs), requests=received.total(), once_unknown=sum(row[1] for row in rows))
        return Tally(
            duplicates=received.total() - len(received),
            missing_from_the_ledger=len(keys - recorded),
            never_received=len(recorded - keys) + sum(not received[e] for run in runs for e in load.effects_of(run)),
            cleared_after_revocation=self._cleared_after_revocation(),
            runs_with_no_way_forward=len(left),
            unexpected_errors=sum(self._surprises) + sum(worker.exitcode != 0 for worker in self.workers),
            ledger_problems=len(self.operator.call(verify_ledger).problems),
        )

    def _retry(self, runs):
        """Those that are left when none has finished for many leases."""
        with self.project.connect() as agent, ThreadPoolExecutor(16) as threads:
            give_up_at = time.monotonic() + _PATIENCE
            while (left := runs - self._finished()) and time.monotonic() < give_up_at:
                if any(list(threads.map(partial(load.attempt, agent), left))):
                    give_up_at = time.monotonic() + _PATIENCE
                time.sleep(0.2)
        return left

    def _finished(self):
        return {run for (run,) in self.project.sql("SELECT id FROM runs WHERE status = 'FINISHED'")}

    def _cleared_after_revocation(self):
        active, halted, count, after, more = None, False, 0, 0, True
        while more:
            page = self.operator.call(ledger_page, after)
            after, more = page.after, page.more
            for event in map(json.loads, page.lines.splitlines()):
                if event["kind"] in ("promoted", "rolled_back"):
                    active = event["facts"]["release"]
                elif event["kind"] in ("halted", "resumed"):
                    halted = event["kind"] == "halted"
                elif event["kind"] == "cleared":
                    count += halted or event["facts"]["release"] != active
        return count


def timed(name, environment, root):
    """The seconds that `halt` or `rollback` takes an operator who has a process of their own."""
    os.environ.update(environment)
    began = time.monotonic()
    if name.endswith(" command"):
        words = ["halt"] if name.startswith("halt") else ["rollback", "r1"]
        subprocess.run(
            [sys.executable, "-m", "backstay", *words, "--reason", "a test"],
            cwd=root,
            check=True,
            capture_output=True,
            start_new_session=True,
        )
    else:
        with closing(open_backend(AGENT, environment["BACKSTAY_URL"])) as backend:
            backend.call(halt, "a test") if name == "halt" else roll_back(backend, RollbackRequest("r1"), "a test")
    return time.monotonic() - began
