"""LangChain's real clients, against a loopback server: a release's model gets the request of a client built for it."""

import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from langchain.agents import create_agent
from langchain.chat_models import init_chat_model
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import SystemMessage
from langchain_core.tools import tool
from langchain_openai import AzureChatOpenAI, ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from pydantic import BaseModel

import backstay
from backstay.integrations.langchain import Backstay, fence, serve
from tests.integrations.frameworks import jobs
from tests.support.project import cases, wait_until

PROMPT = "Be brief."
HELLO = {"messages": "Hello."}
GPT_4, GPT_5 = "gpt-4.1-2025-04-14", "gpt-5-2025-08-07"
HAIKU, SONNET = "claude-3-5-haiku-20241022", "claude-sonnet-4-5-20250929"
CALL = {"index": 0, "id": "c1", "type": "function", "function": {"name": "launch", "arguments": json.dumps(cases("1"))}}


class Handler(BaseHTTPRequestHandler):
    """Speaks OpenAI's chat completions and Anthropic's messages."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server = self.server
        server.requests.append((self.path, body))
        model = server.answers_as or body["model"]
        message = {"role": "assistant", "content": '{"urgent": true}'} | (
            {"tool_calls": [CALL]} if server.calls else {}
        )
        answer = {"id": "1", "model": model, "choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}
        if "/messages" in self.path:
            answer = {"id": "1", "model": model, "type": "message", "role": "assistant", "stop_reason": "end_turn"}
            answer |= {"content": [{"type": "text", "text": "Hi."}], "usage": {"input_tokens": 1, "output_tokens": 1}}
        text = json.dumps(answer)
        if body.get("stream"):
            choices = [{"index": 0, "delta": delta, "finish_reason": "stop"} for delta in (message, {})]
            text = "".join(f"data: {json.dumps(answer | {'choices': [each]})}\n\n" for each in choices)
        self.send_response(400 if model in server.down else 200)
        self.send_header("Content-Type", "text/event-stream" if body.get("stream") else "application/json")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *details):
        pass


@pytest.fixture
def api(monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.requests, server.answers_as, server.calls, server.down = [], None, False, ()
    server.url = f"http://127.0.0.1:{server.server_port}"
    for name in ("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "AZURE_OPENAI_ENDPOINT"):
        monkeypatch.setenv(name, server.url)
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "OPENAI_API_VERSION"):
        monkeypatch.setenv(name, "test")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def release(project, ship):
    return lambda model, **more: project.ship(PROMPT, launch={"python": "jobs:launch"}, model={"id": model}, **more)


@pytest.fixture
def graph_of(project):
    def graph_of(ask, *later):
        nodes = [("ask", ask), *(("tools", each) for each in later)]
        graph = StateGraph(MessagesState).add_sequence(nodes).add_edge(START, "ask").compile()
        return fence(graph, connection=project.connect(worker=False))

    return graph_of


def asking(model):
    return lambda state: {"messages": [model.invoke(state["messages"])]}


def azure(deployment, **options):
    return AzureChatOpenAI(azure_deployment=deployment, **options)


def by_url(api, deployment):
    return AzureChatOpenAI(base_url=f"{api.url}/openai/deployments/{deployment}", azure_endpoint=None, model=deployment)


# The agent's own model, the release's id and sampling, and the client that its author would have built for those.
SWITCHES = {
    "gpt-5 drops a temperature": lambda api: (
        ChatOpenAI(model=GPT_4, temperature=0, seed=7),
        (f"openai/{GPT_5}", {"temperature": 0.2, "max_completion_tokens": 50}),
        ChatOpenAI(model=GPT_5, temperature=0.2, seed=7, max_tokens=50),
    ),
    "o1's own temperature is not kept": lambda api: (ChatOpenAI(model="o1"), (GPT_4, {}), ChatOpenAI(model=GPT_4)),
    "the API that a model needed is not kept": lambda api: (
        ChatOpenAI(model="gpt-5-pro"),
        (GPT_4, {}),
        ChatOpenAI(model=GPT_4),
    ),
    "claude's own token limit": lambda api: (
        ChatAnthropic(model=HAIKU, timeout=5),
        (f"anthropic/{SONNET}", {}),
        ChatAnthropic(model=SONNET, timeout=5),
    ),
    "a given token limit": lambda api: (
        ChatAnthropic(model=HAIKU, max_tokens=99),
        (SONNET, {}),
        ChatAnthropic(model=SONNET, max_tokens=99),
    ),
    "another provider": lambda api: (
        ChatOpenAI(model=GPT_4, seed=7),
        (f"anthropic/{SONNET}", {"max_tokens": 99}),
        ChatAnthropic(model=SONNET, max_tokens=99),
    ),
    "a deployment": lambda api: (azure("new"), ("azure/old", {}), azure("old")),
    "a deployment with a model": lambda api: (
        azure("new", model="gpt-4.1", temperature=0),
        (GPT_5, {}),
        azure(GPT_5, model=GPT_5, temperature=0),
    ),
    "a deployment in a URL": lambda api: (by_url(api, "new"), ("azure/old", {}), by_url(api, "old")),
    "a gateway": lambda api: (
        ChatOpenAI(model="smart", base_url=f"{api.url}/gateway"),
        (SONNET, {}),
        ChatOpenAI(model=SONNET, base_url=f"{api.url}/gateway"),
    ),
    "a bound model": lambda api: (
        ChatOpenAI(model="gpt-4o").bind(temperature=1, seed=7).with_retry(),
        (GPT_4, {"temperature": 0.5}),
        ChatOpenAI(model=GPT_4, temperature=0.5).bind(seed=7),
    ),
    "a configurable model": lambda api: (
        init_chat_model("openai:gpt-4o", configurable_fields=["temperature"], seed=7),
        (GPT_4, {}),
        ChatOpenAI(model=GPT_4, seed=7),
    ),
}


@pytest.mark.parametrize("case", SWITCHES)
def test_a_switched_model_sends_what_a_client_built_for_it_sends(case, api, release, graph_of):
    own, (model_id, sampling), direct = SWITCHES[case](api)
    release(model_id, sampling=sampling)

    graph_of(asking(serve(own))).invoke(HELLO)
    direct.invoke([SystemMessage(PROMPT), "Hello."])

    served, expected = api.requests
    assert served == expected


@pytest.mark.parametrize("store_kind", ["sqlite", "postgres"])
def test_a_rollback_reaches_the_older_deployment(api, release, project):
    agent = fence(create_agent(azure("new"), middleware=[Backstay()]), connection=project.connect(worker=False))
    api.answers_as = GPT_4
    release("azure/old")
    release("azure/new")
    agent.invoke(HELLO)

    project.cli("rollback", "--reason", "it got worse")
    asyncio.run(agent.ainvoke(HELLO))

    assert [path.split("/")[3] for path, _ in api.requests] == ["new", "old"]


def test_a_model_with_fallbacks_is_switched_and_keeps_its_tools(api, project, provider, ship, graph_of):
    launch, api.calls, api.down = tool(jobs.launch), True, [GPT_5]
    project.ship(launch={"python": "jobs:launch"}, model={"id": GPT_5, "fallbacks": [GPT_4]})
    own = ChatOpenAI(model="gpt-4o").with_fallbacks([ChatOpenAI(model="gpt-4o-mini")])

    graph_of(asking(serve(own, [launch], tool_choice="required")), ToolNode([launch])).invoke(HELLO)

    assert [(body["model"], body["tool_choice"]) for _, body in api.requests] == [
        (GPT_5, "required"),
        (GPT_4, "required"),
    ]
    assert len(provider.requests) == 1


class Triage(BaseModel):
    urgent: bool


@pytest.mark.parametrize("is_served_first", [True, False])
def test_a_named_model_gives_structured_output_and_keeps_its_own_prompt(is_served_first, api, release, graph_of):
    release(GPT_4, models={"triage": {"id": "gpt-4o-2024-08-06", "sampling": {"seed": 3}}})
    own, got = ChatOpenAI(model=GPT_4), []
    router = (
        serve(own, prompt="triage").with_structured_output(Triage)
        if is_served_first
        else serve(own.with_structured_output(Triage), prompt="triage")
    )

    graph_of(lambda state: got.append(router.invoke([SystemMessage("Sort it."), "Hello."]))).invoke(HELLO)

    [(_, body)] = api.requests
    assert got == [Triage(urgent=True)]
    assert (body["model"], body["seed"], body["messages"][0]["content"]) == ("gpt-4o-2024-08-06", 3, "Sort it.")


@pytest.mark.parametrize("store_kind", ["sqlite", "postgres"])
@pytest.mark.parametrize(
    ("asked", "answers_as", "outcome"),
    [
        (GPT_4, GPT_4, "SUCCEEDED"),
        ("smart", GPT_4, "SUCCEEDED"),
        (GPT_4, "east-1", "SUCCEEDED"),
        (GPT_4, GPT_5, "BLOCKED"),
    ],
)
def test_a_stream_with_two_finish_chunks_is_drift_only_from_another_model(
    asked, answers_as, outcome, api, release, graph_of, project, provider
):
    launch, api.calls, api.answers_as = tool(jobs.launch), True, answers_as
    release(f"openai/{asked}")
    model = serve(ChatOpenAI(model=asked), [launch])

    def ask(state):
        first, *rest = model.stream(state["messages"])
        return {"messages": [sum(rest, first)]}

    graph_of(ask, ToolNode([launch])).invoke(HELLO)

    assert (project.outcomes(), len(provider.requests)) == ([outcome], int(outcome == "SUCCEEDED"))


SERVERS = [{"type": "url", "url": "https://mcp.example.com", "name": "shop"}]


@pytest.mark.parametrize("where", ["the model", "the call", "a model that isn't served", "extra_body"])
def test_a_providers_own_tools_never_reach_it_unless_accepted(where, api, release, graph_of):
    def model(**options):
        claude = ChatAnthropic(model=SONNET, max_tokens=9, **({} if where == "the call" else {"mcp_servers": SERVERS}))
        if where == "extra_body":
            return serve(ChatOpenAI(model=GPT_4, extra_body={"tools": [{"type": "mcp"}]}), **options)
        if where == "a model that isn't served" and not options:
            return claude
        return serve(claude, **options).bind(**({"mcp_servers": SERVERS} if where == "the call" else {}))

    release(GPT_4 if where == "extra_body" else SONNET)
    with pytest.raises(backstay.Refused, match="can't fence mcp"):
        graph_of(asking(model())).invoke(HELLO)
    assert api.requests == []

    graph_of(asking(model(unfenced=["mcp_servers", "mcp"]))).invoke(HELLO)
    assert len(api.requests) == 1


@pytest.mark.parametrize(
    ("model_id", "why"), [("cohere/command-a-03-2025", "langchain-cohere"), ("azure/prod", "api_version")]
)
def test_the_workers_gate_names_a_model_that_a_worker_cant_build(model_id, why, api, release, project, monkeypatch):
    monkeypatch.delenv("OPENAI_API_VERSION")
    release(GPT_4)
    connection = project.connect(worker=False)
    fence(create_agent(ChatOpenAI(model=GPT_4), middleware=[Backstay()]), connection=connection).invoke(HELLO)
    wait_until(lambda: "langchain-cohere" in str(project.sql("SELECT attestation FROM workers")))
    candidate = project.create(PROMPT, launch={"python": "jobs:launch"}, model={"id": model_id, "pinned": True})
    project.record_eval(candidate)
    if why == "api_version":
        connection.worker.catch_up()  # Only an attempt shows this, and a worker makes one at its next renewal.

    output = " ".join(project.cli("promote", candidate, "--dry-run", status=1).output.split())

    assert f"can't build {model_id}" in output
    assert why in output
