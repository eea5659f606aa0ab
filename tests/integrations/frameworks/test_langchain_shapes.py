"""Whatever the shape of a graph, a write of the release is fenced or doesn't run."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from threading import Thread

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import dynamic_prompt, wrap_model_call
from langchain_core.messages import SystemMessage
from langchain_core.tools import StructuredTool, tool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_config
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.runtime import get_runtime
from langgraph.types import Command, RetryPolicy, interrupt
from pydantic import TypeAdapter, ValidationError

import backstay
from backstay.evidence.probes.guesses import ContextGuesses
from backstay.integrations.langchain import Backstay, _private, fence, release_prompt, serve
from backstay.manifest.functions import GIVEN_CONTEXT, as_function, takes_context
from tests.integrations.frameworks import jobs
from tests.integrations.frameworks.on_langchain import CONFIG, Scripted
from tests.integrations.frameworks.scripts import MODEL, Script
from tests.support.project import cases

A, B, C = cases("c-1"), cases("c-2"), cases("c-3")
HELLO = {"messages": "Hello."}


@pytest.fixture(params=["sqlite", "postgres"])
def store_kind(request):
    return request.param


one_store = pytest.mark.parametrize("store_kind", ["sqlite"])


@pytest.fixture
def script():
    return Script()


@pytest.fixture
def launch():
    return tool(jobs.launch)


@pytest.fixture
def fenced(project):
    return lambda graph: fence(graph, connection=project.connect(worker=False))


def chain(*nodes, **options):
    builder = StateGraph(MessagesState).add_sequence([(f"n{place}", node) for place, node in enumerate(nodes)])
    return builder.add_edge(START, "n0").compile(**{"checkpointer": InMemorySaver()} | options)


def loop(model, tools, **options):
    """A model's node, and a node that runs its calls."""
    builder = StateGraph(MessagesState).add_node("ask", lambda state: {"messages": [model.invoke(state["messages"])]})
    builder.add_node("tools", tools, **options).add_edge(START, "ask").add_conditional_edges("ask", tools_condition)
    return builder.add_edge("tools", "ask").compile(checkpointer=InMemorySaver())


def by_hand(run):
    def node(state):
        calls = state["messages"][-1].tool_calls
        return {"messages": [{"role": "tool", "content": str(run(each)), "tool_call_id": each["id"]} for each in calls]}

    return node


def shaped(shape, script, launch):
    def agent(**options):
        return create_agent(Scripted(script=script), [launch], middleware=[Backstay()], **options)

    def in_a_pool(call):
        with ThreadPoolExecutor() as pool:
            return pool.submit(launch.invoke, call["args"]).result()

    def in_a_daemon(call):
        results, config = [], get_config()
        thread = Thread(target=lambda: results.append(launch.invoke(call["args"], config)), daemon=True)
        thread.start()
        thread.join()
        return results[0]

    @entrypoint()
    def functional(state):
        messages = [state["messages"]]
        while calls := (answer := task(lambda asked: model.invoke(asked))(messages).result()).tool_calls:
            messages += [answer, *(task(lambda call: launch.invoke(call))(call).result() for call in calls)]

    model, agents = serve(Scripted(script=script), [launch], tool_choice="auto"), {"ops": agent()}
    idle, busy = create_agent(Scripted(script=Script()), [], middleware=[Backstay()]), agent()
    return {
        "a subgraph with no checkpointer": lambda: chain(agent(checkpointer=False)),
        "two agents in one node": lambda: chain(lambda state: busy.invoke(idle.invoke(state))),
        "an agent from a dict": lambda: chain(lambda state: agents["ops"].invoke(state)),
        "an agent built in the node": lambda: chain(lambda state: agent().invoke(state)),
        "an agent with its own thread": lambda: chain(
            lambda state: agent(checkpointer=InMemorySaver()).invoke(state, {"configurable": {"thread_id": "other"}})
        ),
        "a tool node built in the node": lambda: loop(model, lambda state: ToolNode([launch]).invoke(state)),
        "invoke by hand": lambda: loop(model, by_hand(lambda call: launch.invoke(call["args"]))),
        "run by hand": lambda: loop(model, by_hand(lambda call: launch.run(call["args"]))),
        "invoke with another config": lambda: loop(
            model, by_hand(lambda call: launch.invoke(call["args"], {"configurable": {}, "callbacks": []}))
        ),
        "a thread pool": lambda: loop(model, by_hand(in_a_pool)),
        "a daemon thread with the config": lambda: loop(model, by_hand(in_a_daemon)),
        "the functional API": lambda: functional,
    }[shape]()


@pytest.mark.parametrize(
    ("store_kind", "shape"),
    [
        *[
            (kind, shape)
            for kind in ("sqlite", "postgres")
            for shape in ("a subgraph with no checkpointer", "two agents in one node", "an agent from a dict")
        ],
        ("sqlite", "an agent built in the node"),
        ("sqlite", "an agent with its own thread"),
        ("sqlite", "a tool node built in the node"),
        ("sqlite", "invoke by hand"),
        ("sqlite", "run by hand"),
        ("sqlite", "invoke with another config"),
        ("sqlite", "a thread pool"),
        ("sqlite", "a daemon thread with the config"),
        ("sqlite", "the functional API"),
    ],
)
def test_a_halt_stops_a_write_in_any_graph(shape, script, launch, fenced, project, provider, ship):
    ship()
    script.steps = [A, lambda: project.cli("halt", "--reason", "a test"), B]

    fenced(shaped(shape, script, launch)).invoke(HELLO, CONFIG)

    assert [request["args"] for request in provider.requests] == [A]
    assert project.outcomes() == ["SUCCEEDED", "BLOCKED"]
    assert script.requests[-1].results[0].startswith("BLOCKED")


def reviewing(launch):
    """Asks a person about each call. LangGraph runs the node again from its start after each answer."""
    return by_hand(lambda call: launch.invoke(interrupt(call["args"])))


def test_a_node_that_asks_a_person_sends_each_accepted_or_edited_call_once(script, launch, fenced, provider, ship):
    ship()
    script.steps = [[A, B]]
    graph = fenced(loop(serve(Scripted(script=script), [launch]), reviewing(launch)))

    for input in (HELLO, Command(resume=A), Command(resume=C)):
        graph.invoke(input, CONFIG)

    assert [request["args"] for request in provider.requests] == [A, C]
    assert script.requests[-1].results == ["{'job': 'job-1'}", "{'job': 'job-2'}"]


def test_a_call_by_hand_that_waited_through_a_release_is_planned_again(script, launch, fenced, provider, ship):
    ship("First.")
    script.steps = [A]
    graph = fenced(loop(serve(Scripted(script=script), [launch]), reviewing(launch)))
    graph.invoke(HELLO, CONFIG)
    ship("Second.")

    graph.invoke(Command(resume=A), CONFIG)

    assert (provider.requests, script.requests[-1].prompt) == ([], "Second.")
    assert script.requests[-1].results[0].startswith("STALE")


@one_store
def test_a_call_by_hand_waits_for_its_approval_after_the_nodes_own_question(script, launch, fenced, provider, ship):
    ship(approval=True)
    script.steps = [A]
    graph = fenced(loop(serve(Scripted(script=script), [launch]), reviewing(launch)))
    graph.invoke(HELLO, CONFIG)

    [pause] = graph.invoke(Command(resume=B), CONFIG)["__interrupt__"]
    assert (pause.value["args"], provider.requests) == (B, [])

    graph.invoke(Command(resume=True), CONFIG)
    assert [request["args"] for request in provider.requests] == [B]


@one_store
def test_a_retried_node_and_equal_calls_in_one_message_send_once(script, launch, fenced, provider, ship):
    failures, run = [ConnectionError()], by_hand(lambda call: launch.invoke(call["args"]))

    def flaky(state):
        update = run(state)
        if failures:
            raise failures.pop()
        return update

    ship()
    script.steps = [[A, A]]
    retries = RetryPolicy(initial_interval=0, jitter=False)
    fenced(loop(serve(Scripted(script=script), [launch]), flaky, retry_policy=retries)).invoke(HELLO, CONFIG)

    assert len(provider.requests) == 1
    assert [result[:7] for result in script.requests[-1].results] == ["{'job':", "BLOCKED"]


@one_store
def test_code_that_calls_a_tool_gets_its_value_or_an_exception(launch, fenced, project, provider, ship):
    got, helper = [], StructuredTool.from_function(lambda: "helped", name="helper", description="Help.")

    def first(state):
        got.extend([launch.invoke(A), helper.invoke({})])
        interrupt("Go on?")

    def second(state):
        got.append(launch.invoke(B))
        project.cli("halt", "--reason", "a test")
        launch.invoke(C)

    ship()
    graph = fenced(chain(first, second))
    graph.invoke(HELLO, CONFIG)
    with pytest.raises(backstay.OutcomeError, match="BLOCKED"):
        graph.invoke(Command(resume="yes"), CONFIG)

    assert got == [{"job": "job-1"}, "helped"] * 2 + [{"job": "job-2"}]
    assert [request["args"] for request in provider.requests] == [A, B]


@one_store
def test_a_tool_outside_the_graph_runs_as_before_even_between_its_chunks(fenced, project, ship):
    ship()
    launch, got = StructuredTool.from_function(lambda case_ids: "ran", name="launch", description="Launch."), []

    for _ in fenced(chain(lambda state: {})).stream(HELLO, CONFIG):
        got.append(launch.invoke(A))

    assert (got, project.outcomes()) == (["ran"], [])


@one_store
@pytest.mark.parametrize("inner", ["an agent", "the tool"])
def test_a_write_inside_a_read_is_fenced(inner, script, launch, fenced, project, provider, ship):
    helper = Script()
    agent = create_agent(Scripted(script=helper), [launch], middleware=[Backstay()])

    @tool
    def delegate(case_ids: list[str]):
        """Delegate."""
        return str(agent.invoke(HELLO) if inner == "an agent" else launch.invoke(B))

    ship(tool={"delegate": {"effect": "read", "schema": convert_to_openai_tool(delegate)["function"]["parameters"]}})
    script.tool, script.steps, helper.steps = "delegate", [A], [B]

    fenced(create_agent(Scripted(script=script), [delegate], middleware=[Backstay()])).invoke(HELLO, CONFIG)

    assert [request["args"] for request in provider.requests] == [B]
    assert [effect["outcome"] for effect in project.effects() if effect["tool"] == "launch"] == ["SUCCEEDED"]


class OwnInvoke(StructuredTool):
    def invoke(self, input, config=None):
        return self.func(**input)


@one_store
@pytest.mark.parametrize("offered", ["a function", "a schema", "a bound schema", "its own invoke", "its func"])
def test_a_write_that_would_get_round_the_fence_doesnt_run(offered, script, launch, fenced, provider, ship):
    model, schema = Scripted(script=script), convert_to_openai_tool(launch)
    served, run = {
        "a function": lambda: (serve(model, [jobs.launch]), jobs.launch),
        "a schema": lambda: (serve(model, [schema]), jobs.launch),
        "a bound schema": lambda: (serve(model.bind(tools=[schema])), jobs.launch),
        "its own invoke": lambda: (serve(model, [OwnInvoke.from_function(jobs.launch)]), jobs.launch),
        "its func": lambda: (serve(model, [launch]), launch.func),
    }[offered]()
    ship()
    script.steps = [A]

    with pytest.raises(backstay.Refused, match="can't fence"):
        fenced(loop(served, by_hand(lambda call: run(**call["args"])))).invoke(HELLO, CONFIG)

    assert provider.requests == []


@one_store
@pytest.mark.parametrize("node", ["a tool node", "by hand"])
def test_a_decorated_function_is_fenced_once(node, script, fenced, project, provider, ship):
    source = "import backstay, cluster\n@backstay.tool\ndef launch(case_ids: list[str]):\n    'Launch.'\n"
    project.write("decorated_jobs.py", source + "    return cluster.launch(case_ids=case_ids)\n")
    ship(python="decorated_jobs:launch")
    worker = project.connect().worker
    function = worker.attester.loader.tool(worker.served("r1").release.spec, "launch").function
    tools = ToolNode([function]) if node == "a tool node" else by_hand(lambda call: function(**call["args"]))
    script.steps = [A]

    fenced(loop(serve(Scripted(script=script), [function]), tools)).invoke(HELLO, CONFIG)

    assert (len(provider.requests), project.outcomes()) == (1, ["SUCCEEDED"])


@one_store
def test_a_hosted_tool_that_later_middleware_adds_is_refused(script, fenced, ship):
    @wrap_model_call
    def add(request, handler):
        return handler(request.override(tools=[*request.tools, {"type": "web_search"}]))

    def run(**options):
        namesake = StructuredTool.from_function(lambda: "", name="web_search", description="Search.")
        fenced(create_agent(Scripted(script=script), [namesake], middleware=[Backstay(**options), add])).invoke(HELLO)

    ship()
    with pytest.raises(backstay.Refused, match="web_search"):
        run()
    assert script.requests == []

    run(unfenced=["web_search"])
    assert len(script.requests) == 1


@dataclass
class Shop:
    shop: str


def ship_template(project, text):
    prompts = {"system": {"file": "system.md", "variables": ["shop", "now"]}}
    project.ship(text, launch={"python": "jobs:launch"}, model={"id": MODEL}, prompts=prompts)


@one_store
@pytest.mark.parametrize(
    ("dynamic", "added"),
    [(None, ""), (lambda request: f"{request.system_prompt} Hi.", " Hi."), (lambda request: "Hi.", "\n\nHi.")],
)
def test_a_template_is_filled_and_a_dynamic_prompt_builds_on_it(dynamic, added, script, fenced, project, ship):
    ship_template(project, "{shop} at {now}.")
    middleware = [Backstay(variables=lambda context: {"now": "noon"}), *([dynamic_prompt(dynamic)] if dynamic else [])]

    fenced(create_agent(Scripted(script=script), middleware=middleware)).invoke(HELLO, context=Shop("Acme"))

    assert script.requests[0].prompt == f"Acme at noon.{added}"


@one_store
def test_a_nodes_own_prompt_follows_the_release_in_the_middle_of_a_turn(script, launch, fenced, project, ship):
    served = serve(Scripted(script=script)).bind_tools([launch])

    class Model:
        def invoke(self, messages):
            return served.invoke([SystemMessage(release_prompt(shop="Acme", now="noon") + " Hi."), *messages])

    ship_template(project, "{shop} at {now}.")
    script.steps = [lambda: ship_template(project, "At {now}, {shop}."), A]

    fenced(loop(Model(), ToolNode([launch]))).invoke(HELLO, CONFIG)

    assert [request.prompt for request in script.requests] == ["Acme at noon. Hi.", "At noon, Acme. Hi."]


def test_a_tool_that_asks_its_graph_for_its_context_runs_outside_one():
    async def search(query: str):
        return query, get_runtime().context.shop

    function = as_function(search, "agent:search")
    token = GIVEN_CONTEXT.set({"shop": "Acme"})
    assert (asyncio.run(function(query="hats")), takes_context(function)) == (("hats", "Acme"), True)
    GIVEN_CONTEXT.reset(token)
    with pytest.raises(AttributeError, match="context has no field shop"):
        asyncio.run(function(query="hats"))


def test_a_probe_gives_a_number_where_a_client_validates_the_context():
    guesses = ContextGuesses({})
    guesses.learn("the call's context has no field max_results")
    with pytest.raises(ValidationError) as refusal:
        TypeAdapter(int).validate_python("max_results-1")

    assert guesses.learn(str(refusal.value)) == {"max_results": 1}


def test_a_version_whose_private_parts_have_changed_is_refused(monkeypatch):
    monkeypatch.setattr(_private, "local_read", lambda state: None)
    _private.check.cache_clear()

    with pytest.raises(backstay.Refused, match="can't fence langchain-core"):
        fence(chain(lambda state: {}))
