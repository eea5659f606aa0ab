"""The code of docs/recipes.md, as it is written there, against the real packages."""

import json
import os
import re
import signal
import socket
import subprocess
import textwrap
from contextlib import ExitStack, closing

import pytest

from tests.recipes.packages import ROOT, python_with, temporal_server
from tests.recipes.servers import Servers
from tests.support.namespace import without_network
from tests.support.project import wait_until

CLAUDE = ("anthropic/claude-sonnet-4-5-20250929", "anthropic/claude-haiku-4-5-20251001")
AGENTS = {
    "Your own loop": ("anthropic", CLAUDE),
    "Claude Agent SDK": ("claude-agent-sdk", CLAUDE),
    "Google ADK": ("google-adk", ("google/gemini-2.5-flash", "google/gemini-2.5-pro")),
    "CrewAI": ("crewai", ("openai/gpt-4.1-2025-04-14", "openai/gpt-4.1-mini-2025-04-14")),
}
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "OTEL_SDK_DISABLED": "true",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "CREWAI_TRACING_ENABLED": "false",
}
REFUND = {"order": "A-1", "cents": 500}
SERVE_MESSAGES = """
    import asyncio, os, sys

    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # A framework may print.
    from chat import on_message

    for line in iter(open(os.dup(0)).readline, ""):
        reply = on_message("chat", line.strip(), "Please refund me.")
        print(asyncio.run(reply) if asyncio.iscoroutine(reply) else reply, file=answers)
"""
CELERY = """
    import sys
    from jobs import queue, reply

    folders = dict.fromkeys(["data_folder_in", "data_folder_out", "control_folder"], "../broker")
    queue.conf.update(broker_url="filesystem://", broker_transport_options=folders, result_backend="file://../broker/done")
    reply.default_retry_delay = 0
    if sys.argv[1] == "work":
        queue.worker_main(["worker", "--concurrency=1", "--without-mingle", "--without-gossip"])
    else:
        print(reply.delay("Please refund me.").get(120))
"""
TEMPORAL = """
    import asyncio, sys
    from concurrent.futures import ThreadPoolExecutor
    from datetime import timedelta

    from temporalio import workflow
    from temporalio.client import Client
    from temporalio.worker import UnsandboxedWorkflowRunner, Worker

    @workflow.defn
    class Support:
        @workflow.run
        async def run(self, text: str) -> str:
            return await workflow.execute_activity("reply", text, start_to_close_timeout=timedelta(seconds=20))

    async def main():
        client = await Client.connect(sys.argv[2])
        if sys.argv[1] == "work":
            from jobs import reply

            options = {"activity_executor": ThreadPoolExecutor(4), "workflow_runner": UnsandboxedWorkflowRunner()}
            await Worker(client, task_queue="shop", workflows=[Support], activities=[reply], **options).run()
        print(await client.execute_workflow(Support.run, "Please refund me.", id="ticket", task_queue="shop"))

    asyncio.run(main())
"""
TAKES_ARGS = """
    import backstay
    from claude_agent_sdk import tool

    @tool("note", "Add a note.", {"text": str, "times": int})
    @backstay.tool(tell_model=True)
    async def note(args):
        return {"content": [{"type": "text", "text": args["text"] * args["times"]}]}
"""
CALL_NOTE = """
    import asyncio, json, backstay
    from app import note

    with backstay.connect().run("job"):
        print(json.dumps([asyncio.run(note.handler({"text": "a", "times": each})) for each in ("2", "many")]))
"""


def recipes():
    sections = re.split(r"^## (.*)\n", (ROOT / "docs/recipes.md").read_text(), flags=re.MULTILINE)[1:]
    texts = dict(zip(sections[::2], sections[1::2], strict=True))
    return {title: re.findall(r"```python\n(.*?)```", text, re.DOTALL) for title, text in texts.items()}


def with_packages(test):
    def prepare(request):
        title = request.node.callspec.params["title"]
        programs = {"RECIPE_PYTHON": str(python_with(AGENTS.get(title, AGENTS["Your own loop"])[0]))}
        return os.environ | programs | ({"RECIPE_TEMPORAL": str(temporal_server())} if title == "Temporal" else {})

    return pytest.mark.recipes(without_network(test, prepare))


class Shop(ExitStack):
    """A user's folder with one of the agents in it, shipped as the page says."""

    def __init__(self, tmp_path, title, **files):
        super().__init__()
        self.root, self.python, self.models = tmp_path / "shop", os.environ["RECIPE_PYTHON"], AGENTS[title][1]
        self.servers = self.enter_context(Servers())
        self.callback(self.servers.shutdown)
        url = self.servers.url
        self.environment = NO_TELEMETRY | {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "SHOP_URL": url}
        self.environment |= {"ANTHROPIC_BASE_URL": url, "OPENAI_BASE_URL": url, "GOOGLE_GEMINI_BASE_URL": url}
        self.environment |= {f"{maker}_API_KEY": "not-a-real-key" for maker in ("ANTHROPIC", "OPENAI", "GOOGLE")}
        (shop, chat), [app] = recipes()["The tools"], recipes()[title]
        if "async def answer" in app:
            chat = re.sub(r"\b(def|with) ", r"async \1 ", chat).replace("return ", "return await ")
        self.root.mkdir()
        for name, text in ({"shop": shop, "chat": chat, "app": app} | files).items():
            (self.root / f"{name}.py").write_text(textwrap.dedent(text))
        (tmp_path / "eval.xml").write_text("<testsuite name='refunds'><testcase name='one'/></testsuite>")

        self.backstay("init", "--from", "app", "--model", self.models[0])
        self.edit("backstay.yaml", "tools:", "prompts: {system: system.md}\ntools:")
        (self.root / "system.md").write_text("Be brief.")
        checks = self.backstay("init", "--ship")["checks"]
        assert {check["name"]: check["status"] for check in checks}["probe"] == "passed"

    def edit(self, name, old, new):
        text = (self.root / name).read_text()
        assert old in text
        (self.root / name).write_text(text.replace(old, new))

    def backstay(self, *args):
        process = self.start(self.python, "-m", "backstay", *args, "--json")
        printed = process.communicate()[0]
        assert process.returncode == 0, printed
        return json.loads(printed)

    def start(self, *command):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
        process = self.enter_context(subprocess.Popen(command, cwd=self.root, env=self.environment, **pipes))
        self.callback(lambda: process.poll() is None and os.killpg(process.pid, signal.SIGKILL))
        return process

    def served(self):
        """The model and the prompt of the latest request."""
        asked = self.servers.asked[-1]
        [model] = [number for number, name in enumerate(self.models, 1) if name.endswith(f"/{asked.model}")]
        return model, re.search(r"Be \w+\.", asked.system)[0]


@pytest.mark.parametrize("title", [*AGENTS, "Celery", "Temporal"])
def test_a_recipe_takes_at_most_ten_lines_after_its_imports(title):
    [code] = recipes()[title]
    assert len([line for line in code.splitlines() if line and not line.startswith(("import ", "from "))]) <= 10


@pytest.mark.parametrize("title", AGENTS)
@with_packages
def test_an_agent_is_served_each_release_and_fenced(request, title, tmp_path):
    with Shop(tmp_path, title, serve=SERVE_MESSAGES) as shop:
        servers, agent = shop.servers, shop.start(shop.python, "serve.py")

        def send(message, **call):
            servers.script.append(REFUND | call)
            print(message, file=agent.stdin, flush=True)
            assert agent.stdout.readline() == "Done.\n"
            return servers.asked[-1].last

        assert "refund-1" in send("first")
        assert "refund-1" in send("first")
        assert "Already done" in send("first", order="a-1")
        assert (servers.refunds, shop.served()) == ([REFUND], (1, "Be brief."))

        shop.edit("system.md", "brief", "kind")
        shop.edit("backstay.yaml", *shop.models)
        shop.backstay("release", "create", "--reason", "kinder")
        for release in ("r1", "r2"):
            shop.backstay("eval", "import", release, "../eval.xml", "--attest")
        is_unpinned = shop.models[0].startswith("google/")
        shop.backstay("promote", "r2", *(["--waive", "pinned", "--reason", "Gemini has no pins"] * is_unpinned))
        assert ("refund-2" in send("second"), shop.served()) == (True, (2, "Be kind."))

        shop.backstay("rollback", "--reason", "too kind")
        assert ("refund-3" in send("third"), shop.served()) == (True, (1, "Be brief."))

        shop.backstay("halt", "--reason", "an incident")
        assert "BLOCKED. The call was not sent" in send("fourth")
        assert len(servers.refunds) == 3


@pytest.mark.parametrize("title", ["Claude Agent SDK"])
@with_packages
def test_a_handler_that_takes_one_dict_has_the_schema_and_the_answers_of_its_sdk(request, title, tmp_path):
    with Shop(tmp_path, title, app=TAKES_ARGS, call=CALL_NOTE) as shop:
        sent, refused = json.loads(shop.start(shop.python, "call.py").communicate()[0])

    assert sent == {"content": [{"type": "text", "text": "aa"}]}
    assert (refused["is_error"], refused["content"][0]["text"][:8]) == (True, "BLOCKED.")


@pytest.mark.parametrize("title", ["Celery", "Temporal"])
@with_packages
def test_a_workers_retries_refund_once_after_an_error_and_after_a_kill(request, title, tmp_path):
    [jobs], queue = recipes()[title], {"Celery": CELERY, "Temporal": TEMPORAL}[title]
    with Shop(tmp_path, "Your own loop", jobs=jobs, serve=queue) as shop:
        (tmp_path / "broker/done").mkdir(parents=True)
        address = start_temporal(shop) if title == "Temporal" else ""
        workers = [shop.start(shop.python, "serve.py", "work", address)]

        def kill():
            if title == "Celery":  # Its parent notices, and puts the task back.
                children = subprocess.check_output(["ps", "-o", "pid=", "--ppid", str(workers[0].pid)])
                os.kill(int(children), signal.SIGKILL)
            else:
                workers[0].kill()
                workers.append(shop.start(shop.python, "serve.py", "work", address))

        shop.servers.script.extend([REFUND, lambda: None, REFUND, kill, REFUND])
        assert shop.start(shop.python, "serve.py", "ask", address).communicate()[0] == "Done.\n"

        assert (shop.servers.refunds, len(shop.servers.asked)) == ([REFUND], 6)
        assert ("refund-1" in shop.servers.asked[-1].last, shop.served()) == (True, (1, "Be brief."))


def start_temporal(shop):
    """The namespace is this test's own, so the server's usual port is free."""
    shop.start(os.environ["RECIPE_TEMPORAL"], "server", "start-dev", "--headless", "--ip", "127.0.0.1")

    def is_listening():
        with closing(socket.socket()) as probe:
            return probe.connect_ex(("127.0.0.1", 7233)) == 0

    wait_until(is_listening, 120)
    health = [os.environ["RECIPE_TEMPORAL"], "operator", "namespace", "describe", "--address", "127.0.0.1:7233"]
    wait_until(lambda: shop.start(*health).wait() == 0, 120)
    return "127.0.0.1:7233"
