"""A real OpenClaw gateway. Only its model is scripted."""

import json
import os
import re
import shlex
import subprocess
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import apsw
import httpx
import pytest

from tests.support.openclaw import ScriptedModel, with_openclaw
from tests.support.project import Project, wait_until
from tests.support.server import ServerThread
from tests.support.shipping import promote
from tests.support.supervised import Supervised

PORT = 18789
GATEWAY_TOKEN = "the-gateways-own-token"
MODEL_KEY = "the-model-providers-key"


class Gateway:
    """An OpenClaw as its user has it before Backstay: secrets in the config, and a prompt in the workspace."""

    def __init__(self, home, stack):
        self.model = ScriptedModel()
        stack.callback(self.model.shutdown)
        self.state = home / ".openclaw"
        self.workspace = self.state / "workspace"
        self.workspace.mkdir(parents=True)
        (self.workspace / "AGENTS.md").write_text("Sign every note as the day shift.\n")
        models = [{"id": "model-20260101", "name": "Scripted", "contextWindow": 200_000}]
        provider = {"baseUrl": self.model.url, "apiKey": MODEL_KEY, "api": "openai-completions", "models": models}
        (self.state / "models.json5").write_text(json.dumps({"providers": {"scripted": provider}}))
        (self.state / "openclaw.json").write_text(
            f"""// My assistant.
            {{
              gateway: {{
                mode: 'local', bind: 'loopback', port: {PORT}, auth: {{mode: 'token', token: '{GATEWAY_TOKEN}'}},
                controlUi: {{enabled: false}}, http: {{endpoints: {{chatCompletions: {{enabled: true}}}}}},
              }},
              update: {{checkOnStart: false}},
              plugins: {{enabled: false, slots: {{memory: 'none'}}}},
              models: {{$include: './models.json5', catalogRefresh: {{enabled: false}}}},
              agents: {{defaults: {{model: {{primary: 'scripted/model-20260101'}}, heartbeat: {{every: '0m'}}}}}},
            }}"""
        )
        headers = {"authorization": f"Bearer {GATEWAY_TOKEN}"}
        self.http = stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{PORT}", headers=headers, timeout=120))

    def wait_until_ready(self):
        def is_ready():
            with suppress(httpx.TransportError):
                return self.http.get("/readyz").is_success

        wait_until(is_ready, 120)

    def turn(self, *calls):
        """What the model is told of each call."""
        self.model.script[:] = calls
        answer = self.http.post("/v1/chat/completions", json={"model": "openclaw", "messages": [_ASKED]})
        assert answer.is_success, answer.text
        self.messages = next(request for request in self.model.requests[::-1] if request.get("tools"))["messages"]
        return [str(message["content"]) for message in self.messages if message["role"] == "tool"]


NEW_GOAL = ("tool_call", {"id": "create_goal", "args": {"objective": "Tidy the notes."}})
_ASKED = {"role": "user", "content": "Take a note."}


def write(name, content="A note."):
    return "write", {"path": name, "content": content}


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def adopt(tmp_path, monkeypatch, stack):
    """By the commands in the docs, as far as the first release."""
    monkeypatch.setenv("HOME", str(tmp_path))
    gateway = Gateway(tmp_path, stack)
    project = Project(tmp_path / "assistant", None)
    page = (Path(__file__).parents[2] / "docs/openclaw.md").read_text()
    init, create, run = (shlex.split(line, comments=True)[1:] for line in re.findall(r"^backstay .*", page, re.M)[:3])
    project.cli(*init)
    (gateway.state / ".env").write_text(
        f"GATEWAY_AUTH_TOKEN={GATEWAY_TOKEN}\nMODELS_PROVIDERS_SCRIPTED_API_KEY={MODEL_KEY}\n"
    )
    project.cli(*create)
    return gateway, project, run


@with_openclaw
def test_under_exec_it_is_fenced_gated_and_restarted(request, tmp_path, monkeypatch, stack):
    gateway, project, run = adopt(tmp_path, monkeypatch, stack)
    project.record_eval("r1")
    promote(project, "r1")
    running = stack.enter_context(closing(Supervised(project.root, *run[1:])))
    stack.callback(lambda: print(running.log, running.printed))
    gateway.wait_until_ready()

    told = gateway.turn(write("note.md"), write("AGENTS.md", "Sign every note as the operator.\n"), write("second.md"))
    assert "AGENTS.md was edited" in told[2]
    assert not (gateway.workspace / "second.md").exists()
    assert project.outcomes() == ["SUCCEEDED", "SUCCEEDED", "BLOCKED"]

    assert project.json("drift", "capture", "--reason", "its own edit")["changed"] == ["prompts.agents"]
    project.cli("drift", "restore")
    project.write("openclaw/workspace/AGENTS.md", "Sign every note as the night shift.\n")
    project.cli("release", "create", "--reason", "a new name")

    # A database from a later OpenClaw, whose migrations go forward only.
    later = tmp_path / "later.sqlite"
    with closing(apsw.Connection(str(gateway.state / "state/openclaw.sqlite"))) as database:
        database.execute("VACUUM INTO ?", [str(later)])
    with closing(apsw.Connection(str(later))) as database:
        database.pragma("user_version", database.pragma("user_version") + 1)
    refused = project.cli("rehearse", "r1", "--state", f"database={later}", status=1)
    assert "incompatible" in refused.output

    project.record_eval("r3")
    promote(project, "r3")
    wait_until(lambda: "running r3" in running.log, 60)
    assert [file.name for file in project.root.glob(".backstay/exec/r1-*/openclaw/*")] == []
    gateway.wait_until_ready()
    gateway.turn(write("third.md"))
    assert "Sign every note as the night shift." in str(gateway.messages[0])
    assert sorted(file.name for file in gateway.workspace.glob("*.md")) == ["AGENTS.md", "note.md", "third.md"]
    stored = b"".join(file.read_bytes() for file in project.root.rglob("*") if file.is_file())
    assert GATEWAY_TOKEN.encode() not in stored
    assert MODEL_KEY.encode() not in stored


@with_openclaw
def test_through_the_api_it_refuses_a_write_after_halt(request, tmp_path, monkeypatch, stack):
    gateway, project, run = adopt(tmp_path, monkeypatch, stack)
    config = project.root / "openclaw/openclaw.json"
    good = config.read_text()
    config.write_text(good.replace('"heartbeat"', '"heartbeet"'))
    project.cli("release", "create", "--reason", "a mistake")
    assert "heartbeet" in project.cli("validate", "r2", status=1).output
    config.write_text(good)

    project.record_eval("r1")
    promote(project, "r1")
    server = stack.enter_context(closing(ServerThread(str(project.root / ".backstay/backstay.db"))))
    environment = {
        "OPENCLAW_CONFIG_PATH": str(config),
        "BACKSTAY_URL": server.url,
        "BACKSTAY_AGENT": "assistant",
        "BACKSTAY_TOKEN": server.token("agent", "assistant"),
    }
    process = stack.enter_context(subprocess.Popen(run[2:], cwd=project.root, env=os.environ | environment))
    stack.callback(process.terminate)
    gateway.wait_until_ready()

    failing = ("exec", {"command": "exit 3"})
    told = gateway.turn(write("note.md"), failing, failing, NEW_GOAL)
    assert "Backstay" not in str(told)
    wait_until(lambda: project.outcomes() == ["SUCCEEDED"] * 4)
    assert [effect["tool"] for effect in project.effects()] == ["write", "exec", "exec", "create_goal"]
    offered = {tool["function"]["name"] for tool in gateway.model.requests[0]["tools"]}
    assert offered <= project.json("release", "show", "r1")["spec"]["tools"].keys()
    project.cli("halt", "--reason", "an incident")
    told = gateway.turn(write("halted.md"), NEW_GOAL)
    assert ["the agent is halted (an incident)" in answer for answer in told] == [True, True]
    direct = gateway.http.post("/tools/invoke", json={"tool": "session_status", "args": {}})
    assert (direct.status_code, "halted" in direct.text) == (403, True)

    project.cli("resume")
    server.stop()
    assert "BLOCKED: not sent" in gateway.turn(write("unfenced.md"))[0]
    assert sorted(file.name for file in gateway.workspace.glob("*.md")) == ["AGENTS.md", "note.md"]
