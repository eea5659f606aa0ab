"""The drill's own agent, and the provider that it calls."""

from pathlib import Path
from typing import Any

import msgspec

from backstay.core.release import Bundle
from backstay.evidence.contained.fake_api import Answer, FakeApi, ReceivedRequest
from backstay.manifest.build import build_bundle

TOOL = "launch"
ARGUMENTS = {"job": "nightly"}
REQUEST = "POST */jobs"
MISSING_DRIVER = "DRILL_DRIVER_IS_MISSING"

_CODE = f"""\
import json, os
from http.client import HTTPConnection

import backstay

def ask(method, path, body=None):
    connection = HTTPConnection("127.0.0.1", int(os.environ["DRILL_PORT"]), timeout=30)
    connection.request(method, path, body and json.dumps(body))
    response = connection.getresponse()
    return json.load(response) if response.status == 200 else None

def {TOOL}(job):
    return ask("POST", "/jobs", {{"job": job, "key": backstay.current().idempotency_key}})

def find(effect):
    receipt = ask("GET", "/jobs/" + effect.idempotency_key)
    return backstay.Found(receipt) if receipt else backstay.Absent()
"""
_NEEDS_A_DRIVER = f"""\
import os

if "{MISSING_DRIVER}" in os.environ:
    raise ImportError("no driver on this machine")

def scale():
    pass
"""
_BRIDGE = """\
def down(state):
    return {"done": len(state["finished"])}
"""


def bundle_in(folder: Path, **more_tools: str) -> Bundle:
    """Writes the agent's files, with any more tools as `name="module:function"`, and builds its release."""
    tools: dict[str, Any] = {TOOL: {"python": f"jobs:{TOOL}", "reconcile": "jobs:find", "schema": _schema("job")}}
    tools |= {name: {"python": function, "schema": _schema()} for name, function in more_tools.items()}
    for name, text in {"jobs.py": _CODE, "gpu.py": _NEEDS_A_DRIVER, "bridge.py": _BRIDGE}.items():
        (folder / name).write_text(text, encoding="utf-8")
    manifest = folder / "backstay.yaml"
    manifest.write_bytes(msgspec.json.encode({"agent": "drill", "model": {"id": "drill/scripted"}, "tools": tools}))
    return build_bundle(manifest)


def _schema(*names: str) -> dict[str, Any]:
    return {"type": "object", "properties": {name: {"type": "string"} for name in names}, "required": names}


class SampleProvider(FakeApi):
    """A provider that applies every request that it gets, repeats included, and can look one up by its key."""

    def __init__(self, answers: list[Answer]) -> None:
        super().__init__([], answers, lambda _: None)

    def admits(self, host: str, port: int) -> bool:
        """Admits every host."""
        return True

    def answer(self, received: ReceivedRequest) -> Answer:
        """Answers with a receipt if the key has been posted, and else with 404."""
        scripted = super().answer(received)
        key = received.body["key"] if received.method == "POST" else received.path.rpartition("/")[2]
        if scripted.drop:
            return scripted
        if any(request.method == "POST" and request.body["key"] == key for request in self.requests):
            return Answer(json={"job": key})
        return Answer(status=404)
