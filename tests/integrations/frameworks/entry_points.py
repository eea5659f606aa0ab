"""Drivers for the entry points that are no framework. Like a framework's, each plays a model's steps in one chat."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from uuid import uuid4

import backstay
from backstay.core.model_messages import tell
from backstay.runtime.remote_calls import begin_call, end_call
from tests.integrations.frameworks.scripts import CHAT
from tests.support.gateway import RawClient, text
from tests.support.project import schema


def play(steps, make):
    """A step is a call's arguments, a list of those to make at once, or a function to run between calls."""
    told = []
    for step in steps:
        if callable(step):
            step()
        else:
            told += make(step if isinstance(step, list) else [step])
    return told


class RunCall:
    def __init__(self, project, provider):
        self.project = project

    def say(self, *steps, message=None):
        with self.project.connect().run(CHAT, message=message or uuid4().hex) as run:
            return play(steps, lambda calls: [self._call(run, args) for args in calls])

    def _call(self, run, args):
        try:
            return json.dumps(run.call("launch", args))
        except backstay.OutcomeError as error:
            return tell(error.result)


class BeginCall:
    def __init__(self, project, provider):
        self.project, self.provider = project, provider

    def say(self, *steps):
        self.backend = self.project.connect(worker=False).worker.backend
        with ThreadPoolExecutor(9) as pool:
            return play(steps, lambda calls: list(pool.map(self._call, calls, [len(calls) > 1] * len(calls))))

    def _call(self, args, is_slow):
        begun = self.backend.call(begin_call, call := uuid4().hex, CHAT, "launch", args)
        if not begun.send:
            return json.dumps(begun.receipt) if begun.outcome == "SUCCEEDED" else begun.message
        time.sleep(is_slow * 1.0)  # The others of its step arrive meanwhile.
        connection = HTTPConnection(self.provider.url.removeprefix("http://"))
        try:
            connection.request("POST", "/launch", json.dumps({"key": begun.idempotency_key, "args": args}))
            response = connection.getresponse()
            outcome, receipt = "SUCCEEDED" if response.status == 200 else "FAILED", json.load(response)
        except ConnectionError:
            outcome, receipt = "UNKNOWN", None
        finally:
            connection.close()
        self.backend.call(end_call, call, outcome, begun.intent_id, receipt)
        return json.dumps(receipt) if outcome == "SUCCEEDED" else f"{outcome}. "


class Gateway:
    def __init__(self, project, provider):
        self.project, self.client = project, None

    def say(self, *steps):
        server = [sys.executable, "-S", str(Path(__file__).with_name("cluster_server.py")), json.dumps(schema())]
        self.client = self.client or RawClient(self.project, *server)
        self.client.tools()  # As a client does when it is told that they may have changed.
        return play(steps, self._call)

    def _call(self, calls):
        params = [{"name": "launch", "arguments": args, "_meta": {"backstay/run": CHAT}} for args in calls]
        lines = [json.dumps({"jsonrpc": "2.0", "id": uuid4().hex, "method": "tools/call", "params": p}) for p in params]
        self.client.write("\n".join(lines).encode())
        return [self._told(self.client.answer()["result"]) for _ in calls]

    def _told(self, result):
        is_the_servers_error = result.get("isError") and "_meta" not in result
        return "FAILED. " * bool(is_the_servers_error) + text(result).removeprefix("Backstay: ")


OTHERS = {"run.call": RunCall, "begin_call": BeginCall, "gateway": Gateway}
