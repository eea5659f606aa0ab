import json
import sys
from pathlib import Path

import pytest

from tests.support.gateway import RawClient, ship_tools

SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}, "then": {"type": "string"}}}


class Notes:
    """The scripted server, with the tools `add`, `find` and `wipe`, of which a release has the first two."""

    command = (sys.executable, "-S", str(Path(__file__).with_name("scripted_server.py")))
    schema = SCHEMA

    def __init__(self, project):
        self.project = project
        self.serve()

    def serve(self, **changes):
        tools = [
            {"name": name, "description": f"{name} notes", "inputSchema": SCHEMA} for name in ("find", "wipe", "add")
        ]
        self.project.write("tools.new", [tool | changes.get(tool["name"], {}) for tool in tools]).replace(
            self.project.root / "tools.json"
        )

    def ship(self, more=None, **add):
        tools = {
            "add": {"schema": SCHEMA, "description": "add notes"} | add,
            "find": {"schema": SCHEMA, "effect": "read"},
        }
        return ship_tools(self.project, tools | (more or {}))

    def client(self):
        return RawClient(self.project, *self.command)

    def lines(self):
        return (self.project.root / "received").read_text().splitlines()

    def received(self, method="tools/call"):
        return [message for message in map(json.loads, self.lines()) if message.get("method") == method]


@pytest.fixture
def notes(project):
    return Notes(project)
