"""Reads the model, prompts and tools out of each framework's agent. Only that agent's framework is imported."""

import dataclasses
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

from backstay.core.errors import InvalidInput
from backstay.core.release import Schema, template_variables
from backstay.core.wording import first_few
from backstay.manifest.tool_objects import code_of, function_of_tool, is_a

_SAMPLING = ("temperature", "top_p", "top_k", "max_tokens", "seed", "frequency_penalty", "presence_penalty")
_HOSTED = "the model's provider, or the framework, runs it where no hook reaches"


class FoundTool(NamedTuple):
    """One tool of an agent. `read_only` is its framework's hint."""

    name: str
    function: Callable[..., Any] | None
    schema: Schema | None = None
    description: str = ""
    read_only: bool = False
    reference: str | None = None
    """Its `module:name`, if that is known already."""


@dataclass
class AgentParts:
    """What an agent is made of, and the lines that would connect it to Backstay."""

    change: list[str]
    """Those lines, as templates of `agent`, `tool`, `options`, and `more` (options after another argument)."""
    is_fenced: bool | None = None
    """Whether the agent has those lines already. None for plain functions, which any module may call."""
    tools: list[FoundTool] = field(default_factory=list)
    model: str | None = None
    fallbacks: list[str] = field(default_factory=list)
    sampling: dict[str, Any] = field(default_factory=dict)
    models: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The agent's other models, as a manifest has them."""
    prompts: dict[str, str] = field(default_factory=dict)
    variables: dict[str, list[str]] = field(default_factory=dict)
    """The variables of each prompt that is a template."""
    unfenced: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def inspect_agent(agent: Any, module: ModuleType, decorated: list[FoundTool]) -> AgentParts:
    """Reads an agent, or a module, list or dict of functions. `decorated` are the project's `@backstay.tool`s."""
    if decorated and not is_agent(agent):
        change = ["# Around each call of your agent:", "with backstay.connect().run(RUN_ID) as run:"]
        note = "Only functions under @backstay.tool are fenced. Any other tool of the agent runs with no record."
        return AgentParts(
            [*change, "    ...  # with the model and prompts of run.release"], tools=decorated, notes=[note]
        )
    found = _inspect(agent, module)
    known = {code_of(tool.function) for tool in found.tools if tool.function}
    found.tools += [tool for tool in decorated if tool.function and code_of(tool.function) not in known]
    return found


def _inspect(agent: Any, module: ModuleType) -> AgentParts:
    if isinstance(agent, type):
        raise _names_classes([agent])
    if is_a(agent, "Pregel"):
        return _langgraph(agent, module)
    if is_a(agent, "AbstractAgent"):
        return _pydantic_ai(agent)
    if is_a(agent, "AgentBase"):
        return _openai_agents(agent)
    return _functions(agent)


def is_agent(value: Any) -> bool:
    """Says whether this is an agent of a framework that Backstay knows."""
    return not isinstance(value, type) and is_a(value, "Pregel", "AbstractAgent", "AgentBase")


def _names_classes(classes: list[type]) -> InvalidInput:
    return InvalidInput(
        f"--from names classes ({first_few([each.__name__ for each in classes], 3)}), and a tool must be a function",
        hint="Name an agent that is already built, or put @backstay.tool on the method that each tool runs.",
    )


def _functions(holder: Any) -> AgentParts:
    found = AgentParts(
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
        own = [each for each in public if getattr(function_of_tool(each[1]), "__module__", None) == holder.__name__]
        # A module's classes are usually its tools' types, unless it has nothing else.
        named = [(name, value) for name, value in own if not isinstance(value, type)] or own
    elif isinstance(holder, dict):
        named = holder.items()
    elif isinstance(holder, list | tuple):
        named = [(getattr(tool, "name", None) or getattr(tool, "__name__", ""), tool) for tool in holder]
    if classes := [tool for _, tool in named if isinstance(tool, type)]:
        raise _names_classes(classes)
    found.tools = [FoundTool(name, function) for name, tool in named if (function := function_of_tool(tool))]
    return found


def _model_id(provider: str, name: str) -> str | None:
    return (f"{provider}/{name}" if provider else name) if name else None


def _sampling(setting: Callable[[str], Any]) -> dict[str, Any]:
    return {name: setting(name) for name in _SAMPLING if isinstance(setting(name), int | float)}


def _named_model(model_id: str | None, sampling: dict[str, Any]) -> dict[str, Any]:
    return {"id": model_id} | ({"sampling": sampling} if sampling else {})


def field_names(kind: Any) -> list[str]:
    """Returns the fields of a dataclass, a pydantic model or a TypedDict."""
    if not isinstance(kind, type):
        return []
    if dataclasses.is_dataclass(kind):
        return [each.name for each in dataclasses.fields(kind)]
    return list(getattr(kind, "model_fields", None) or getattr(kind, "__annotations__", ()))


def _reads_only(hints: Any) -> bool:
    hints = hints if isinstance(hints, dict) else getattr(hints, "__dict__", {})
    return any(hints.get(name) is True for name in ("readOnlyHint", "read_only_hint", "read_only"))


def _langgraph(graph: Any, module: ModuleType) -> AgentParts:
    from backstay.integrations.langchain._private import agent_parts
    from backstay.integrations.langchain.graphs import is_fenced, tool_nodes
    from backstay.integrations.langchain.invocation import hosted_name
    from backstay.integrations.langchain.models import ServedModel
    from backstay.integrations.langchain.switching import model_name
    from backstay.integrations.langchain.tools import schema_of

    tools = {name: tool for node in tool_nodes(graph) for name, tool in node.tools_by_name.items()}
    others: dict[str, Any] = {}
    values: dict[str, Any] = {}
    if parts := agent_parts(graph):
        imported, line = "Backstay", "create_agent(..., middleware=[Backstay({options})])  # first in the list"
        own, system, offered = parts
        model = _chat_model_in(own)
    else:
        imported, line = "serve", "serve(model, tools, ...{more})  # in place of model.bind_tools(tools, ...)"
        values = {name: value for name, value in vars(module).items() if not isinstance(value, type)}
        others = {name: chat for name, value in values.items() if (chat := _chat_model_in(value)) is not None}
        bindings = (values[name] for name, chat in others.items() if getattr(values[name], "bound", None) is chat)
        bound = next((each for each in bindings if each.kwargs.get("tools")), None)
        model = bound.bound if bound else next(iter(others.values()), None)
        system, offered = None, bound.kwargs["tools"] if bound else ()
        if served := next((value for value in values.values() if isinstance(value, ServedModel) and value.tools), None):
            model, offered = _chat_model_in(served), served.tools
        tools = tools or _tools_among(values.values())
    found = AgentParts(
        [f"from backstay.integrations.langchain import {imported}, fence", line, "{agent} = fence({agent})"]
    )
    found.is_fenced = is_fenced(graph)
    found.tools = [
        FoundTool(name, function_of_tool(tool), schema_of(tool), tool.description, _reads_only(tool.metadata))
        for name, tool in tools.items()
    ]
    found.unfenced = dict.fromkeys(filter(None, map(hosted_name, offered)), _HOSTED)
    if model is not None:
        if getattr(model, "mcp_servers", None):
            found.unfenced["mcp_servers"] = _HOSTED
        found.model = _model_id(*model_name(model))
        found.sampling = _sampling(lambda name: getattr(model, name, None))
    for name, other in others.items():
        named = _named_model(_model_id(*model_name(other)), _sampling(vars(other).get))
        if named["id"] and named not in (_named_model(found.model, found.sampling), *found.models.values()):
            found.models[name] = named
    if system is not None:
        found.prompts["system"] = str(system.text)
    _add_context(found, getattr(graph, "context_schema", None))
    if not parts:
        _add_module_prompts(found, values)
    if not found.prompts and not parts:
        found.notes.append(
            "The graph's prompts are in its code, so they ship with it. To change one with no deploy, move it to a "
            "file under `prompts`."
        )
    return found


def _add_module_prompts(found: AgentParts, values: dict[str, Any]) -> None:
    """Takes the system prompts that a graph's module has, and adds the edits that serve its prompts and models."""
    sources = dict.fromkeys(found.prompts, "the context's prompt")
    for name, text in values.items():
        if isinstance(text, str) and (named := re.fullmatch(r"(?:agent_|(\w+)_)?system_prompt\w*", name.lower())):
            key = named[1] or "system"
            if key not in found.prompts and text not in found.prompts.values():
                _add_prompt(found, key, text)
                sources[key] = name
    lines = []
    for name, value in values.items():
        if is_a(value, "RunnableSequence") and _chat_model_in(value) is not None:
            # With the default, the agent's system prompt would replace this model's own.
            key = name if name in found.models else None
            options = "prompt=None" + (f', model="{key}"' if key else "")
            lines.append(f"{name} = serve(model, {options})...  # in place of the model that it is built from")
    for key, source in sources.items():
        variables = "".join(f", {variable}=..." for variable in found.variables.get(key, ()))
        filled = f"{source}.format(...)" if variables else source
        lines.append(f'release_prompt("{key}"{variables})  # in place of {filled}')
    if sources:
        found.change[0] = found.change[0].replace("serve, fence", "fence, release_prompt, serve")
    found.change[-1:-1] = lines


def _add_prompt(found: AgentParts, key: str, text: str) -> None:
    found.prompts[key] = text
    with suppress(InvalidInput):  # With a stray brace, it is a plain text.
        if variables := template_variables(text):
            found.variables[key] = variables


def _chat_model_in(value: Any) -> Any:
    """Looks through `bind_tools`, `with_structured_output`, `serve` and a prompt's chain."""
    if is_a(value, "BaseChatModel") or not is_a(value, "Runnable") or is_a(value, "Pregel"):
        return value if is_a(value, "BaseChatModel") else None
    inner = value.steps if is_a(value, "RunnableSequence") else map(vars(value).get, ("bound", "runnable", "model"))
    return next((chat for each in inner if (chat := _chat_model_in(each)) is not None), None)


def _tools_among(values: Iterable[Any]) -> dict[str, Any]:
    """Finds the tools of a graph whose own node calls them: in the module's lists and dicts, or else on their own."""
    values = list(values)
    groups = [
        value.values() if isinstance(value, dict) else value for value in values if isinstance(value, list | dict)
    ]
    for candidates in ([item for group in groups for item in group], values):
        if tools := {each.name: each for each in candidates if is_a(each, "BaseTool") and not isinstance(each, type)}:
            return tools
    return {}


def _add_context(found: AgentParts, schema: Any) -> None:
    """Takes the models and prompts that a graph's runtime context has by default."""
    defaults = {name: getattr(schema, name, None) for name in field_names(schema)}
    defaults |= {name: each.default for name, each in getattr(schema, "model_fields", {}).items()}
    with suppress(Exception):  # A context with a required field can't be built, so its class has to do.
        defaults |= vars(schema())
    texts = {name: value for name, value in defaults.items() if isinstance(value, str) and value}
    taken = []
    for name in sorted(texts, key=lambda name: name not in ("model", "system_prompt")):
        if model := re.fullmatch(r"(?:(\w+)_)?(?:model|llm)(?:_name|_id)?", name):
            model_id = re.sub(r"^([\w-]+):", r"\1/", texts[name])
            if "embed" in name or model_id == found.model:
                continue
            if found.model is None:
                found.model = model_id
            else:
                found.models[model[1] or name] = _named_model(model_id, {})
        elif prompt := re.fullmatch(r"(?:(\w+?)_)??(?:system_)?(?:prompt|instructions|system_message)", name):
            key = prompt[1] or "system"
            if key in found.prompts:
                continue
            _add_prompt(found, key, texts[name])
        else:
            continue
        taken.append(name)
    if taken:
        found.notes.append(f"The draft has the defaults of {schema.__name__}'s {', '.join(taken)}.")


def _pydantic_ai(agent: Any) -> AgentParts:
    from backstay.integrations.pydantic_ai import Backstay, _private
    from backstay.integrations.pydantic_ai.models import chain_of, hosted_names, model_name

    found = AgentParts(
        [
            "from backstay.integrations.pydantic_ai import Backstay",
            "{agent} = Agent(..., capabilities=[Backstay({options})])  # beside any capabilities that it has",
        ]
    )
    agent = getattr(agent, "wrapped", agent)
    capabilities: list[Any] = []
    agent.root_capability.apply(capabilities.append)
    found.is_fenced = any(isinstance(each, Backstay) for each in capabilities)
    if isinstance(agent.model, str):
        found.model = agent.model.replace(":", "/", 1)
    elif agent.model is not None:
        ids = (_model_id(*model_name(model)) for model in chain_of(agent.model))
        found.model, *found.fallbacks = filter(None, ids)
    own = agent.model_settings if isinstance(agent.model_settings, dict) else {}
    found.sampling = _sampling({**(getattr(agent.model, "settings", None) or {}), **own}.get)
    if static := [*_private.system_prompts(agent), *_private.fixed_instructions(agent)]:
        found.prompts["system"] = "\n\n".join(static)
    found.unfenced = dict.fromkeys(hosted_names(_private.native_tools(agent)), _HOSTED)
    for toolset in agent.toolsets:
        _add_toolset(found, toolset, "")
    return found


def _add_toolset(found: AgentParts, toolset: Any, prefix: str) -> None:
    if is_a(toolset, "FunctionToolset"):
        for name, tool in toolset.tools.items():
            # Older versions of Pydantic AI have no annotations.
            schema, read_only = tool.function_schema.json_schema, _reads_only(getattr(tool, "annotations", None))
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


def _openai_agents(lead: Any) -> AgentParts:
    from backstay.integrations.openai_agents._private import agents_reached_from, is_function
    from backstay.integrations.openai_agents.models import hosted_name, is_fenced, model_name, name_in_release

    found = AgentParts(
        [
            "from backstay.integrations.openai_agents import fence",
            "{agent} = fence({agent}{more})  # after its handoffs are set, and before it is run",
        ]
    )
    found.is_fenced = is_fenced(lead)
    found.model = _model_id(*model_name(lead.model))
    found.sampling = _sampling(lambda name: getattr(lead.model_settings, name, None))
    tools = {}
    for agent in agents_reached_from(lead):
        own = _named_model(_model_id(*model_name(agent.model)), _sampling(vars(agent.model_settings).get))
        if own["id"] and own != _named_model(found.model, found.sampling) and name_in_release(agent):
            found.models[name_in_release(agent)] = own
        if isinstance(agent.instructions, str) and (name := "system" if agent is lead else name_in_release(agent)):
            found.prompts[name] = agent.instructions
        found.notes += [_unlisted(f"the MCP server {server.name}") for server in agent.mcp_servers]
        every: list[Any] = agent.tools
        for tool in every:
            if hosted := hosted_name(tool):
                found.unfenced[hosted] = _HOSTED
            elif is_function(tool):
                tools[tool.name] = FoundTool(
                    tool.name, function_of_tool(tool), tool.params_json_schema, tool.description
                )
    found.tools = list(tools.values())
    return found
