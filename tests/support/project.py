"""A user's folder: a manifest, its files, the commands run in it and the workers started from it."""

import json
import os
import subprocess
import sys
import textwrap
import time
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import pytest
from click.testing import CliRunner

import backstay
from backstay.cli import main
from backstay.store import open_store
from tests.support.shipping import promote

AGENT = "eval-ops"
MODEL = "anthropic/claude-sonnet-4-5-20250929"
CASES = {"case_ids": {"type": "array", "items": {"type": "string"}}}


def schema(properties=CASES, required=("case_ids",)):
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


def cases(*ids):
    return {"case_ids": list(ids)}


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


def failure(run, tool, args, **options):
    """The result of a call that must not succeed."""
    with pytest.raises(backstay.OutcomeError) as raised:
        run.call(tool, args, **options)
    return raised.value.result


class Project:
    """Its tool `launch` reaches the provider. The schema is written out, so no release needs a subprocess."""

    def __init__(self, root, database_url):
        self.root = root
        self.database_url = database_url
        self.agents = []
        self.processes = []
        self.write("cluster.py", Path(__file__).with_name("cluster.py").read_text())

    def write(self, name, content):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(content) if isinstance(content, str) else json.dumps(content, indent=1))
        return path

    def describe(self, prompt="Re-run the flaky cases.", launch=None, tools=None, **manifest):
        """`launch` overrides that tool's settings; a setting of None is left out."""
        tool = {"python": "cluster:launch", "schema": schema(), "reconcile": "cluster:find"}
        tool |= {"compensate": "cluster:cancel", "owner": "eval-infra"} | (launch or {})
        tools = {"launch": {name: value for name, value in tool.items() if value is not None}} | (tools or {})
        self.write("system.md", prompt)
        base = {"agent": AGENT, "model": {"id": MODEL}, "prompts": {"system": "system.md"}, "tools": tools}
        self.write("backstay.yaml", base | manifest)

    def create(self, *prompt, **manifest):
        self.describe(*prompt, **manifest)
        return self.json("release", "create", "--reason", "a test")["id"]

    def record_eval(self, release, *, passing=True):
        body = "" if passing else "<failure message='wrong job'/>"
        report = f"<testsuite name='reruns'><testcase name='flaky case'>{body}</testcase></testsuite>"
        self.cli("eval", "import", release, self.write("../report.xml", report), "--attest", status=int(not passing))

    def ship(self, *prompt, **manifest):
        """A new release, evaluated and active."""
        release = self.create(*prompt, **manifest)
        self.record_eval(release)
        promote(self, release)
        return release

    def set_policy(self, **policy):
        return self.json("policy", "set", self.write("../policy.yaml", policy))

    def cli(self, *args, status=0):
        with chdir(self.root):
            result = CliRunner().invoke(main, [str(arg) for arg in args], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    def json(self, *args, status=0):
        return json.loads(self.cli(*args, "--json", status=status).stdout)

    def effects(self, *filters):
        return self.json("effects", *filters)

    def outcomes(self):
        return [effect["outcome"] for effect in self.effects()]

    def run_status(self, run_id):
        return next(run["status"] for run in self.json("runs", "list") if run["id"] == run_id)

    def connect(self, **options):
        """A worker of its own each time, as another process would have."""
        with patch.dict("backstay.runtime.agent._workers", clear=True):
            self.agents.append(backstay.connect(AGENT, manifest=self.root, **options))
        return self.agents[-1]

    def spawn(self, code, *, cwd=None, **environment):
        """A real worker process, in which `agent` is connected."""
        script = f"import backstay, sys\nagent = backstay.connect({AGENT!r})\n{textwrap.dedent(code)}"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, "-u", "-c", script]
        self.processes.append(subprocess.Popen(command, cwd=cwd or self.root, env=os.environ | environment, **pipes))
        return self.processes[-1]

    def crash(self, code, at, **environment):
        """Runs a worker that is killed inside its tool, and returns what it printed."""
        process = self.spawn(code, DIE_AT=at, **environment)
        printed = process.communicate(timeout=60)[0]
        assert process.returncode == -9
        return printed

    def sql(self, statement, **params):
        """Goes behind Backstay's back, as someone with access to the database could."""
        store = open_store(self.database_url)
        try:
            with store.write(AGENT, "a test") as tx:
                reads = statement.startswith("SELECT")
                return tx.rows(statement, **params) if reads else tx.execute(statement, **params)
        finally:
            store.close()

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()
            process.stdout.close()
            process.stdin.close()
        for agent in self.agents:
            agent.close()
            agent.worker.disconnect()
