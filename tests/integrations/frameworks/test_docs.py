"""Each page's example, as a new user meets it: drafted, released and run, with the provider's real client."""

import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module
from pathlib import Path

import pytest

from backstay.core.errors import InvalidInput
from backstay.integrations.init.from_python import draft_from_agent
from tests.support.project import AGENT
from tests.support.shipping import promote

DOCS = Path(__file__).parents[3] / "docs"
CALL = {"name": "refund", "arguments": '{"order": "17", "cents": 500}'}


class OpenAi(BaseHTTPRequestHandler):
    """Asks for one refund, over either of OpenAI's APIs."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        first = len(self.server.requests) == 1
        answer = {"id": f"resp_{first}", "model": request["model"]}
        if self.path.endswith("/responses"):
            text = {"type": "output_text", "text": "Refunded.", "annotations": []}
            message = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": [text]}
            output = {"type": "function_call", "id": "fc_1", "call_id": "call_1", **CALL} if first else message
            answer |= {"object": "response", "created_at": 1, "status": "completed", "output": [output]}
        else:
            calls = {"tool_calls": [{"id": "call_1", "type": "function", "function": CALL}]}
            message = {"role": "assistant", **(calls if first else {"content": "Refunded."})}
            choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if first else "stop"}
            answer |= {"object": "chat.completion", "created": 1, "choices": [choice]}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def requests(monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), OpenAi)
    server.requests = []
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "not-a-key")
    yield server.requests
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("page", ["langchain", "pydantic-ai", "openai-agents"])
def test_the_example_runs_on_its_draft_and_is_served_the_release(page, project, requests):
    example = re.search(r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text(), re.DOTALL)[1]
    # The page shows `instructions`; the older spelling takes more work to replace.
    project.write("agent.py", example.replace('    instructions="You', '    system_prompt="You'))

    draft = draft_from_agent("agent:agent", project.root)

    assert draft.manifest["model"] == {"id": "openai/gpt-5.6-sol"}
    assert draft.manifest["tools"] == {"refund": {"python": "agent:refund"}}
    assert draft.files == {"prompts/system.md": "You handle refunds."}
    assert (draft.edits, draft.unfenced) == ({}, {})
    newer = {"agent": AGENT, "model": {"id": "openai/gpt-4o-2024-11-20"}, "sampling": {"temperature": 0.25}}
    project.write("backstay.yaml", draft.manifest | newer)
    project.write("prompts/system.md", "You handle refunds politely.")
    project.cli("release", "create", "--reason", "the draft")
    project.record_eval("r1")
    promote(project, "r1")

    ran = subprocess.run([sys.executable, "agent.py"], cwd=project.root, env=os.environ, capture_output=True, text=True)

    assert ran.stdout == "Refunded.\n", ran.stderr
    [effect] = project.effects()
    assert (effect["run"], effect["outcome"], effect["receipt"]) == ("ticket-4", "SUCCEEDED", {"refunded": "17"})
    assert (requests[0]["model"], requests[0]["temperature"]) == ("gpt-4o-2024-11-20", 0.25)
    assert re.findall(r"You handle refunds[^\"]*", json.dumps(requests[1])) == ["You handle refunds politely."]
    assert "backstay" not in json.dumps(requests).lower()


@pytest.mark.parametrize(
    ("module", "package", "extra"),
    [
        ("langchain", "langchain", "langchain"),
        ("pydantic_ai", "pydantic_ai", "pydantic-ai"),
        ("openai_agents", "agents", "openai-agents"),
    ],
)
def test_a_missing_extra_gives_the_install_command(module, package, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"backstay.integrations.{module}", raising=False)

    with pytest.raises(InvalidInput, match=re.escape(f'pip install ".[{extra}]"')):
        import_module(f"backstay.integrations.{module}")


def test_init_names_the_extra_that_an_agent_needs(project):
    project.write("app.py", "import sys\nsys.modules['agents'] = None\nimport agents")

    with pytest.raises(InvalidInput, match=re.escape('pip install ".[openai-agents]"')):
        draft_from_agent("app:agent", project.root)


def test_an_agent_that_lacks_the_lines_is_shipped_once_it_has_them_and_with_no_key(project, requests, monkeypatch):
    example = re.search(r"```python\n(.*?)```", (DOCS / "pydantic-ai.md").read_text(), re.DOTALL)[1]
    project.write("agent.py", re.sub(r".*# \d\n", "", example))

    said = project.cli("init", "--from", "agent:agent", "--ship", "--agent", AGENT, status=1).stdout

    assert "in agent.py, before it is released:\n  from backstay.integrations.pydantic_ai import Backstay" in said
    assert project.json("release", "list") == []
    project.write("agent.py", example)
    with monkeypatch.context() as laptop:
        laptop.delenv("OPENAI_API_KEY")
        checks = project.json(*said.partition("Next:\n")[2].split()[1:])["checks"]
    assert [check["name"] for check in checks if check["status"] == "waived"] == ["eval"]
    subprocess.run([sys.executable, "agent.py"], cwd=project.root, check=True)
    assert project.outcomes() == ["SUCCEEDED"]


def test_the_model_of_a_graph_is_found_inside_serve_and_a_release_waits_for_one_that_is_not(project, requests):
    graph = """
        from langchain_openai import ChatOpenAI
        from langgraph.graph import START, MessagesState, StateGraph
        from langgraph.prebuilt import ToolNode
        from backstay.integrations.langchain import fence, serve
        def refund(order: str):
            "Refund an order."
        agent = fence(StateGraph(MessagesState).add_node(ToolNode([refund])).add_edge(START, "tools").compile())
    """
    project.write("bare.py", graph)
    project.write("app.py", f"{graph}    model = serve(ChatOpenAI(model='gpt-4.1-2025-04-14'), [refund])")

    assert list(draft_from_agent("bare:agent", project.root).edits) == ["backstay.yaml"]
    draft = draft_from_agent("app:agent", project.root)
    assert (draft.manifest["model"], draft.edits) == ({"id": "openai/gpt-4.1-2025-04-14"}, {})


def test_a_module_of_functions_is_drafted_and_a_mistake_is_named(project):
    project.write(
        "shop.py", "from os.path import join\ndef get_order(id: str): ...\ndef refund(id: str): ...\ndef _x(): ..."
    )

    draft = draft_from_agent("shop", project.root)

    assert draft.manifest["tools"] == {name: {"python": f"shop:{name}"} for name in ("get_order", "refund")}
    assert draft.proposed_reads == []
    with pytest.raises(InvalidInput, match="shop has no refunds\nDid you mean refund"):
        draft_from_agent("shop:refunds", project.root)
