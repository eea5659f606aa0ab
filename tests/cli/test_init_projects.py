"""`init` on projects as they are really laid out."""

import json
import subprocess
import sys
import textwrap

import pytest
from ruamel.yaml import YAML

from backstay.core.errors import InvalidInput
from backstay.core.release import Tool
from backstay.evidence.probes.guesses import sample_arguments
from backstay.integrations.init.from_python import draft_from_agent, graph_reference
from backstay.integrations.init.writing import propose_key

WITH_CONTEXT = """
    from dataclasses import dataclass

    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, ToolRuntime

    @dataclass
    class Context:
        customer_id: str
        router_model: str = "openai:gpt-4.1-mini-2025-04-14"
        model: str = "anthropic/claude-sonnet-4-6"
        embedding_model: str = "openai/text-embedding-3-small"
        system_prompt: str = 'It is {now}. Answer {{"ok": true}}.'
        router_system_prompt: str = 'Answer {"route": "a"}.'

    def block_card(runtime: ToolRuntime[Context]):
        "Block the customer's card."

    def make_graph(config):
        builder = StateGraph(MessagesState, context_schema=Context)
        return builder.add_node(ToolNode([block_card])).add_edge(START, "tools").compile()
"""
OWN_NODE = """
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph
    from pydantic import BaseModel

    @tool
    def refund(order_id: str):
        "Refund an order."

    @tool
    def unused():
        "Not offered."

    class Route(BaseModel):
        to: str

    router = ChatOpenAI(model="gpt-4.1-mini", temperature=0).with_structured_output(Route)
    TOOLS = {"refund": refund}
    llm = ChatOpenAI(model="gpt-4.1")
    with_tools = llm.bind_tools([refund])
    graph = StateGraph(MessagesState).add_node("act", lambda state: {}).add_edge(START, "act").compile()
"""


def write(root, files):
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(textwrap.dedent(text))


def test_a_langgraph_project_is_drafted_with_what_its_context_holds(backstay, tmp_path):
    config = {"graphs": {"agent": {"path": "./src/bank/graph.py:make_graph"}}, "env": ".env"}
    write(
        tmp_path, {"src/bank/__init__.py": "", "src/bank/graph.py": WITH_CONTEXT, "langgraph.json": json.dumps(config)}
    )

    done = json.loads(backstay("init", "--json").stdout)

    manifest = YAML().load(tmp_path / "backstay.yaml")
    assert manifest["entry"] == "bank.graph:make_graph"
    assert manifest["model"] == {"id": "anthropic/claude-sonnet-4-6"}
    assert manifest["models"] == {"router": {"id": "openai/gpt-4.1-mini-2025-04-14"}}
    system = {"file": "prompts/system.md", "variables": ["now"]}
    assert manifest["prompts"] == {"system": system, "router": "prompts/router.md"}
    assert done["proposed_keys"] == {"block_card": "{context.customer_id}"}
    assert manifest["tools"] == {"block_card": {"python": "bank.graph:block_card"}}


def test_a_graph_whose_own_node_calls_its_tools_is_drafted_with_each_model(tmp_path):
    write(tmp_path, {"app.py": OWN_NODE})

    manifest = draft_from_agent("app", tmp_path).manifest

    assert (manifest["entry"], list(manifest["tools"])) == ("app:graph", ["refund"])
    assert manifest["model"] == {"id": "openai/gpt-4.1"}
    assert manifest["models"] == {"router": {"id": "openai/gpt-4.1-mini", "sampling": {"temperature": 0}}}


def test_one_of_several_graphs_must_be_chosen(tmp_path):
    write(tmp_path, {"api/langgraph.json": '{"graphs": {"mail": "./src/a.py:graph", "cron": "jobs.cron:app"}}'})

    assert graph_reference("api/langgraph.json:mail", tmp_path) == "api/src/a.py:graph"
    assert graph_reference("api/langgraph.json:cron", tmp_path) == "jobs.cron:app"
    with pytest.raises(InvalidInput, match="It has: mail, cron"):
        graph_reference("api/langgraph.json", tmp_path)
    with pytest.raises(InvalidInput, match="Did you mean mail"):
        graph_reference("api/langgraph.json:mial", tmp_path)
    with pytest.raises(InvalidInput, match="my-app/graph is not a module that Python can import"):
        draft_from_agent("my-app/graph.py:graph", tmp_path)


def test_a_module_that_connects_and_reads_data_as_it_is_imported_ships(backstay, tmp_path):
    desk = """
        from pathlib import Path
        import backstay
        here = Path(__file__).parent
        RATES = (here / "data/rates.json").read_text()
        SETTINGS = (here / ".env").read_text() if Path(".env").exists() else ""
        agent = backstay.connect()
        def cancel_order(order_id: str, reason: str): ...
    """
    write(tmp_path, {"desk.py": desk, "main.py": "import desk", "data/rates.json": "{}", ".env": "A=1"})

    said = backstay("init", "--from", "desk", "--entry", "main", "--model", "openai/gpt-5.6-sol", "--ship").stdout

    manifest = YAML().load(tmp_path / "backstay.yaml")
    assert (manifest["entry"], manifest["files"]) == ("main", ["data/rates.json"])
    assert 'key: "{order_id}"' in said
    assert "r1 is active" in said


def test_decorated_functions_and_methods_are_found_in_any_module_and_ship_with_probes(backstay, tmp_path):
    tools = """
        import backstay

        @backstay.tool
        def get_stock(item: str):
            return 3

        class CancelOrder:
            @staticmethod
            @backstay.tool(context="data")
            def invoke(data, order_id: str):
                return f"{order_id} is gone from {data}"

        class Mailer:
            def __init__(self, sender, retries=3):
                self.sender = sender

            @backstay.tool(name="mail")
            def send(self, to: str):
                return self.signed(to)

            def signed(self, to):
                return f"{self.sender} to {to}"
    """
    app = "from shop import tools\nSTOCK = None\ndef chat(text): ...\n"
    write(tmp_path, {"shop/__init__.py": "", "shop/tools.py": tools, "app.py": app})

    options = ("--model", "openai/gpt-5.6-sol", "--read", "get_stock", "--ship", "--json")
    done = json.loads(backstay("init", "--from", "app", *options).stdout)

    manifest = YAML().load(tmp_path / "backstay.yaml")
    assert manifest["entry"] == "app"
    assert {name: tool["python"] for name, tool in manifest["tools"].items()} == {
        "get_stock": "shop.tools:get_stock",
        "cancel_order": "shop.tools:CancelOrder.invoke",
        "mail": "shop.tools:Mailer.send",
    }
    assert YAML().load(tmp_path / "probes.yaml")["probes"]["mail"]["context"] == {"sender": "sender-1"}
    assert not done.get("unprobed")
    unconnected = "from shop.tools import *\nprint(get_stock('a'))\nMailer('me').send('you')"
    ran = subprocess.run([sys.executable, "-c", unconnected], cwd=tmp_path, capture_output=True, text=True)
    assert (ran.stdout, "mail was called outside a run, and it is a write" in ran.stderr) == ("3\n", True)


@pytest.mark.parametrize("reference", ["shop:TOOLS", "shop:Cancel", "shop"])
def test_classes_are_not_drafted_as_tools(tmp_path, reference):
    write(tmp_path, {"shop.py": "class Cancel:\n    def invoke(data, order_id): ...\nTOOLS = [Cancel]\n"})

    with pytest.raises(InvalidInput, match=r"names classes \(Cancel\), and a tool must be a function"):
        draft_from_agent(reference, tmp_path)


@pytest.mark.parametrize(
    ("name", "required", "key"),
    [
        ("cancel_pending_order", ["order_id", "reason"], "{order_id}"),
        ("return_delivered_order_items", ["order_id", "item_ids", "payment_method_id"], "{order_id}"),
        ("stripeRefund", ["chargeId", "cents"], "{chargeId}"),
        ("create_job", ["name", "requestId"], "{requestId}"),
        ("update_seat", ["confirmation_number", "new_seat"], None),
        ("get_refund", ["refund_id"], None),
        ("send_email", ["to", "thread_id"], None),
        ("refund", ["cents"], None),
    ],
)
def test_a_key_is_proposed_only_for_what_happens_once(name, required, key):
    assert propose_key(name, Tool(schema={"required": required})) == key


def test_a_probes_arguments_follow_a_reference_into_a_list_of_schemas():
    rules = [{"properties": {"size": {"type": "integer"}}}]
    schema = {"properties": {"count": {"$ref": "#/allOf/0/properties/size"}}, "required": ["count"], "allOf": rules}

    assert sample_arguments(schema) == {"count": 1}
