"""What a live agent of each framework is made of. No framework is imported unless the agent is of it."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

from backstay.core.release import Schema
from backstay.manifest.frameworks import behind, is_a

_SAMPLING = ("temperature", "top_p", "top_k", "max_tokens", "seed", "frequency_penalty", "presence_penalty")
_HOSTED = "the model's provider, or the framework, runs it where no hook reaches"


class FoundTool(NamedTuple):
    name: str
    function: Callable[..., Any] | None
    schema: Schema | None = None
    description: str = ""
    read_only: bool = False


@dataclass
class Found:
    change: list[str]
    """Templates, of `agent`, `tool`, `options`, and `more` for options after another argument."""
    is_fenced: bool | None = None
    """Whether those lines are in. None for plain functions, which any module may call."""
    tools: list[FoundTool] = field(default_factory=list)
    model: str | None = None
    fallbacks: list[str] = field(default_factory=list)
    sampling: dict[str, Any] = field(default_factory=dict)
    prompts: dict[str, str] = field(default_factory=dict)
    unfenced: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def survey(agent: Any, module: ModuleType) -> Found:
    if agent is module:
        agents = [value for value in vars(module).values() if not isinstance(value, type) and _is_agent(value)]
        agent = agents[-1] if agents else agent
    if is_a(agent, "Pregel"):
        return _langgraph(agent, module)
    if is_a(agent, "AbstractAgent"):
        return _pydantic_ai(agent)
    if is_a(agent, "AgentBase"):
        return _openai_agents(agent)
    return _functions(agent)


def _is_agent(value: Any) -> bool:
    return is_a(value, "Pregel", "AbstractAgent", "AgentBase")


def _functions(holder: Any) -> Found:
    found = Found(
        [
            "# In your agent's Python:",
            "import backstay",
            "with backstay.connect().run(RUN_ID) as run:",
            '    run.call("{tool}", ARGUMENTS)  # in place of {tool}(**ARGUMENTS)',
        ]
    )
    named: Iterable[tuple[str, Any]] = ()
    if isinstance(holder, ModuleType):
        public = ((name, value) for name, value in vars(holder).items() if name[0] != "_" and name != "main")
        own = (each for each in public if getattr(behind(each[1]), "__module__", None) == holder.__name__)
        named = ((name, value) for name, value in own if not isinstance(value, type))
    elif isinstance(holder, dict):
        named = holder.items()
    elif isinstance(holder, list | tuple):
        named = ((getattr(tool, "name", None) or getattr(tool, "__name__", ""), tool) for tool in holder)
    found.tools = [FoundTool(name, function) for name, tool in named if (function := behind(tool))]
    return found


def _model_id(provider: str, name: str) -> str | None:
    return (f"{provider}/{name}" if provider else name) if name else None


def _sampling(setting: Callable[[str], Any]) -> dict[str, Any]:
    return {name: setting(name) for name in _SAMPLING if isinstance(setting(name), int | float)}


def _reads_only(hints: Any) -> bool:
    hints = hints if isinstance(hints, dict) else getattr(hints, "__dict__", {})
    return any(hints.get(name) is True for name in ("readOnlyHint", "read_only_hint", "read_only"))


def _langgraph(graph: Any, module: ModuleType) -> Found:
    from backstay.integrations.langchain.graphs import is_fenced, tool_nodes
    from backstay.integrations.langchain.models import Served, hosted_name, model_name
    from backstay.integrations.langchain.tools import schema_of

    tools = {name: tool for node in tool_nodes(graph) for name, tool in node.tools_by_name.items()}
    function = getattr(getattr(graph.nodes.get("model"), "bound", None), "func", None)
    made = inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}
    if "default_tools" in made:
        imported, line = "Backstay", "create_agent(..., middleware=[Backstay({options})])  # first in the list"
        model, system, offered = made["model"], made["system_message"], made["default_tools"]
    else:
        imported, line = "serve", "serve(model, tools{more})  # in place of model.bind_tools(tools)"
        values = [value for value in vars(module).values() if not isinstance(value, type)]
        bound = next((value for value in values if is_a(getattr(value, "bound", None), "BaseChatModel")), None)
        model = bound.bound if bound else next((value for value in values if is_a(value, "BaseChatModel")), None)
        system, offered = None, bound.kwargs.get("tools", ()) if bound else ()
        if served := next((value for value in values if isinstance(value, Served)), None):
            model, offered = served.model, served.tools
    found = Found([f"from backstay.integrations.langchain import {imported}, fence", line, "{agent} = fence({agent})"])
    found.is_fenced = is_fenced(graph)
    found.tools = [
        FoundTool(name, behind(tool), schema_of(tool), tool.description, _reads_only(tool.metadata))
        for name, tool in tools.items()
    ]
    found.unfenced = dict.fromkeys(filter(None, map(hosted_name, offered)), _HOSTED)
    if model is not None:
        found.model = _model_id(*model_name(model))
        found.sampling = _sampling(lambda name: getattr(model, name, None))
    if system is not None:
        found.prompts["system"] = str(system.text)
    elif imported == "serve":
        found.notes.append("A graph's own prompt can't be read. To release it, put it in a file under prompts.system.")
    return found


def _pydantic_ai(agent: Any) -> Found:
    from backstay.integrations.pydantic_ai.capability import Backstay, hosted_names, model_name

    found = Found(
        ["from backstay.integrations.pydantic_ai import Backstay", "Agent(..., capabilities=[Backstay({options})])"]
    )
    agent = getattr(agent, "wrapped", agent)
    capabilities: list[Any] = []
    agent.root_capability.apply(capabilities.append)
    found.is_fenced = any(isinstance(each, Backstay) for each in capabilities)
    if isinstance(agent.model, str):
        found.model = agent.model.replace(":", "/", 1)
    elif agent.model is not None:
        ids = (_model_id(*model_name(model)) for model in getattr(agent.model, "models", [agent.model]))
        found.model, *found.fallbacks = filter(None, ids)
    own = agent.model_settings if isinstance(agent.model_settings, dict) else {}
    found.sampling = _sampling({**(getattr(agent.model, "settings", None) or {}), **own}.get)
    texts = [*agent._system_prompts, *(each.instruction for each in agent._instructions if each.name is None)]
    if static := [text for text in texts if isinstance(text, str)]:
        found.prompts["system"] = "\n\n".join(static)
    found.unfenced = dict.fromkeys(hosted_names(agent._cap_native_tools), _HOSTED)
    for toolset in agent.toolsets:
        _add_toolset(found, toolset, "")
    return found


def _add_toolset(found: Found, toolset: Any, prefix: str) -> None:
    if is_a(toolset, "FunctionToolset"):
        for name, tool in toolset.tools.items():
            schema, read_only = tool.function_schema.json_schema, _reads_only(tool.annotations)
            found.tools.append(FoundTool(prefix + name, tool.function, schema, tool.description or "", read_only))
    elif is_a(toolset, "ExternalToolset"):
        found.unfenced |= {prefix + tool.name: "it runs outside the agent" for tool in toolset.tool_defs}
    elif is_a(toolset, "PrefixedToolset"):
        _add_toolset(found, toolset.wrapped, f"{prefix}{toolset.prefix}_")
    elif is_a(toolset, "WrapperToolset", "CombinedToolset"):
        for inner in getattr(toolset, "toolsets", None) or filter(None, [getattr(toolset, "wrapped", None)]):
            _add_toolset(found, inner, prefix)
    else:
        found.notes.append(_unlisted(toolset.label))


def _unlisted(source: str) -> str:
    return f"The tools of {source} are known only when it runs. Add each, with its schema, or the model won't see it."


def _openai_agents(lead: Any) -> Found:
    from agents._run_state_agent_identity import _iter_agent_graph

    from backstay.integrations.openai_agents.models import hosted_name, model_name, prompt_name
    from backstay.integrations.openai_agents.runner import is_fenced

    found = Found(["from backstay.integrations.openai_agents import fence", "{agent} = fence({agent}{more})"])
    found.is_fenced = is_fenced(lead)
    found.model = _model_id(*model_name(lead.model))
    found.sampling = _sampling(lambda name: getattr(lead.model_settings, name, None))
    tools = {}
    for agent in _iter_agent_graph(lead):
        if (model := _model_id(*model_name(agent.model))) and model not in (found.model, *found.fallbacks):
            found.fallbacks.append(model)
        if isinstance(agent.instructions, str) and (name := "system" if agent is lead else prompt_name(agent)):
            found.prompts[name] = agent.instructions
        found.notes += [_unlisted(f"the MCP server {server.name}") for server in agent.mcp_servers]
        every: list[Any] = agent.tools
        for tool in every:
            if hosted := hosted_name(tool):
                found.unfenced[hosted] = _HOSTED
            elif is_a(tool, "FunctionTool") and not tool._is_agent_tool:
                tools[tool.name] = FoundTool(tool.name, behind(tool), tool.params_json_schema, tool.description)
    found.tools = list(tools.values())
    return found
