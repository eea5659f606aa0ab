"""`backstay serve`, as a process of its own."""

import base64
import json
import os
import socket
import subprocess
import sys

import pytest

from tests.support.project import cases, failure, wait_until

TELLS_ITS_ENVIRONMENT = """
    import os
    import backstay

    def find(effect):
        return backstay.Found({"parent": os.getppid(), "environment": dict(os.environ)})
"""


@pytest.fixture
def serve(project):
    def serve(*options, **environment):
        command = [sys.executable, "-m", "backstay", "serve", "--port", "0", "--json", *options]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        project.processes.append(subprocess.Popen(command, cwd=project.root, env=os.environ | environment, **pipes))
        return project.processes[-1]

    return serve


def test_replicas_reconcile_apart_from_the_store_and_announce_once(project, provider, serve, listen, monkeypatch):
    project.write("telling.py", TELLS_ITS_ENVIRONMENT)
    project.ship(launch={"reconcile": "telling:find"})
    monkeypatch.setenv("BACKSTAY_TOKEN", project.json("token", "create", "--role", "agent")["token"])
    announced = []
    hook = listen(lambda path, headers, body: announced.append(json.loads(body)["type"]) or (200, {}, b""))
    secrets = {
        "BACKSTAY_WEBHOOK_SECRET": "whsec_" + base64.b64encode(b"s" * 32).decode(),
        "DATABASE_URL": project.database_url,
    }
    if project.database_url.startswith("postgres"):
        secrets["PGPASSWORD"] = "p&ss word"
    replicas = [serve("--watch-every", "0.1", "--webhook", hook, **secrets) for _ in range(2)]
    urls = [json.loads(replica.stdout.readline())["url"] for replica in replicas]
    assert urls[0].startswith("http://127.0.0.1:")

    provider.script.append("lose")
    with project.connect(url=urls[0]) as agent, agent.run("a") as run:
        assert failure(run, "launch", cases("c-1")).outcome == "UNKNOWN"
    wait_until(lambda: announced and project.outcomes() == ["SUCCEEDED"])
    for replica in replicas:
        replica.terminate()
        replica.wait()

    receipt = project.effects()[0]["receipt"]
    assert receipt["parent"] in [replica.pid for replica in replicas]
    assert {"BACKSTAY_URL", "BACKSTAY_TOKEN", *secrets} & set(receipt["environment"]) == set()
    assert announced == ["effect.unknown"]
    assert project.sql("SELECT actor FROM events WHERE kind = 'reconciled'") == [("backstay",)]


@pytest.mark.parametrize("store_kind", ["sqlite"])
def test_what_cannot_be_served_says_why(project, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    project.describe()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in project.json("serve", "--port", taken.getsockname()[1], status=2)["hint"]
    manifest = project.root / "backstay.yaml"
    assert "certificate" in project.json("serve", "--tls", manifest, manifest, status=2)["message"]
    assert "SECRET" in project.json("serve", "--webhook", "https://hooks.invalid", status=2)["message"]
